"""Launching, replacing and ending actors, for the vector env and for training alike."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import psutil
import ray

from vecrt.cluster.placement import Needs, Placement
from vecrt.system import native
from vecrt.worker.errors import WorkerError

MISSING_MODULE = (
    "Install the module on every node, or send it along with "
    "runtime_env={'working_dir': ...}, {'py_modules': [...]} or {'pip': [...]}."
)
CLEAN_START = "forkserver" if "forkserver" in native.START_METHODS else "spawn"  # An actor has Ray's threads.
_FALSE_STARTS = 5  # Replacements in a row that may fail to start, before one counts as a restart.
_DRAINED = (3, 4)  # A node's death reasons AUTOSCALER_DRAIN_PREEMPTED and AUTOSCALER_DRAIN_IDLE.


class Resident:
    """The base of an actor class, which also has `close(grace)`."""

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()


@contextlib.contextmanager
def users_variables() -> Iterator[None]:
    """Hide the OMP_NUM_THREADS that Ray sets where the user has set none, so that workers divide it."""
    rays = (
        None if "OMP_NUM_THREADS" in psutil.Process().environ() else os.environ.pop("OMP_NUM_THREADS", None)
    )
    try:
        yield
    finally:
        if rays is not None:
            os.environ["OMP_NUM_THREADS"] = rays


@dataclass(eq=False)
class Actor:
    """`birth` is its first call. A replacement is a new `Actor` with the same `index`."""

    index: int
    handle: Any
    birth: Any
    generation: int
    false_starts: int


class Loss(NamedTuple):
    """Only a "failure" spends a restart.

    A "false start" is a replacement that Ray put on a dead node, before it had noticed the death.
    """

    error: WorkerError
    kind: Literal["failure", "drain", "false start"]


class Actors:
    """`count` actors of one class, where number `index` is built from `arguments(index)`."""

    def __init__(
        self, actor_class: type, arguments: Callable[[int], tuple[Any, ...]], needs: Needs, most: int
    ) -> None:
        self._class: Any = ray.remote(actor_class)
        self._arguments = arguments
        self.placement = Placement(needs, most)
        self.count = self.placement.count
        self._latest: dict[int, Actor] = {}
        self._false_starts = [0] * self.count

    def launch(self, index: int) -> Actor:
        """Start an actor, in place of the earlier one if there is any."""
        earlier = self._latest.get(index)
        if earlier:
            ray.kill(earlier.handle)
        handle = self.placement.launch(self._class, index, *self._arguments(index))
        generation = earlier.generation + 1 if earlier else 0
        self._latest[index] = Actor(
            index, handle, handle.node.remote(), generation, self._false_starts[index]
        )
        return self._latest[index]

    def lose(self, actor: Actor, what: str, error: BaseException) -> Loss:
        ray.kill(actor.handle)  # It may only be out of reach, and must not hold its bundle.
        cause = " ".join(line.strip() for line in str(error).splitlines() if not line.startswith("\t"))
        advice = f"\n{MISSING_MODULE}" if "No module named" in cause else ""
        loss = WorkerError(f"{what} was lost: {cause}{advice}")
        try:
            node = ray.get(actor.birth, timeout=1)
        except ray.exceptions.RayError:
            if actor.generation and actor.false_starts < _FALSE_STARTS:
                self._false_starts[actor.index] += 1
                return Loss(loss, "false start")
            node = None
        self._false_starts[actor.index] = 0
        reasons = [each.get("DeathReason") for each in ray.nodes() if each["NodeID"] == node]
        is_drained = getattr(error, "preempted", False) or any(reason in _DRAINED for reason in reasons)
        return Loss(loss, "drain" if is_drained else "failure")

    def close(self, grace: float, turns: int = 1) -> None:
        """Give the actors that have started `grace` seconds for each of `turns` things that they close.

        Then end them all, and free their room.
        """
        actors, self._latest = list(self._latest.values()), {}
        if not self.placement.connected:
            return
        with contextlib.suppress(ray.exceptions.RayError):
            try:
                born = (
                    ray.wait([actor.birth for actor in actors], num_returns=len(actors), timeout=0)[0]
                    if actors
                    else []
                )
                if calls := [
                    actor.handle.close.remote(grace) for actor in actors if grace and actor.birth in born
                ]:
                    ray.wait(calls, num_returns=len(calls), timeout=grace * turns)
            finally:
                for actor in actors:
                    ray.kill(actor.handle)
                self.placement.release()
