"""Launching, replacing and ending actors."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import ray
from ray._private.state import state as cluster_state

from vecrt.cluster.host import Host
from vecrt.cluster.placement import Placement

_MISSING_MODULE = (
    "Install the module on every node, or send it along with "
    "runtime_env={'working_dir': ...}, {'py_modules': [...]} or {'pip': [...]}."
)
_FALSE_STARTS = 5  # Replacements in a row that may fail to start, before one counts as a restart.
_DRAINED = (3, 4)  # A node's death reasons AUTOSCALER_DRAIN_PREEMPTED and AUTOSCALER_DRAIN_IDLE.


@dataclass(eq=False)
class Actor:
    """`birth` is its first call. A replacement is a new `Actor` with the same `index`."""

    index: int
    handle: Any
    birth: Any
    is_replacement: bool


class Departure(NamedTuple):
    """Why an actor is gone. Only a "failure" spends a restart.

    A "false start" is a replacement that Ray put on a dead node, before it had noticed the death.
    """

    cause: str
    kind: Literal["failure", "drain", "false start"]


class Actors:
    """One `Host` for each place of `placement`. Number `index` is built from `setup_of(index)`."""

    def __init__(self, placement: Placement, setup_of: Callable[[int], bytes]) -> None:
        self._class: Any = ray.remote(Host)
        self._placement = placement
        self._setup_of = setup_of
        self._latest: dict[int, Actor] = {}
        self._false_starts = [0] * placement.count

    def launch(self, index: int) -> Actor:
        """Start an actor, in place of the earlier one if there is any."""
        earlier = self._latest.get(index)
        if earlier:
            ray.kill(earlier.handle)
        handle = self._placement.launch(self._class, index, self._setup_of(index))
        self._latest[index] = Actor(index, handle, handle.node.remote(), is_replacement=earlier is not None)
        return self._latest[index]

    def lose(self, actor: Actor, error: BaseException) -> Departure:
        ray.kill(actor.handle)  # It may only be out of reach, and must not hold its bundle.
        cause = " ".join(line.strip() for line in str(error).splitlines() if not line.startswith("\t"))
        if "No module named" in cause:
            cause += f"\n{_MISSING_MODULE}"
        try:
            node = ray.get(actor.birth, timeout=1)
        except ray.exceptions.RayError:
            if actor.is_replacement and self._false_starts[actor.index] < _FALSE_STARTS:
                self._false_starts[actor.index] += 1
                return Departure(cause, "false start")
            node = None
        self._false_starts[actor.index] = 0
        is_drained = getattr(error, "preempted", False) or _is_drained(node)
        return Departure(cause, "drain" if is_drained else "failure")

    def end(self) -> None:
        """Kill them all, and free their room."""
        actors, self._latest = list(self._latest.values()), {}
        if self._placement.connected:
            with contextlib.suppress(ray.exceptions.RayError):
                for actor in actors:
                    ray.kill(actor.handle)
                self._placement.release()


def explain_missing_module(error: ImportError) -> None:
    """Add to an error from an actor how a module gets to the nodes."""
    error.msg = f"{error.msg} on a Ray node. {_MISSING_MODULE}"


def _is_drained(node: str | None) -> bool:
    """The connection ends before Ray notices the node's death, so it may still count as draining."""
    if not ray.util.client.ray.is_connected() and node in cluster_state.get_draining_nodes():
        return True
    return any(each.get("DeathReason") in _DRAINED for each in ray.nodes() if each["NodeID"] == node)
