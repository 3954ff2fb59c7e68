"""Room for actors: one bundle each in a placement group, which Ray moves when a node is lost."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from vecrt.cluster.connection import connect
from vecrt.vector.options import check_count
from vecrt.worker.errors import WorkerError

FALSE_STARTS = 5  # Replacements in a row that may fail to start, before one counts as a restart.
MISSING_MODULE = (
    "Install the module on every node, or send it along with "
    "runtime_env={'working_dir': ...}, {'py_modules': [...]} or {'pip': [...]}."
)


@dataclass(frozen=True)
class Needs:
    """What the user asked for. `RayVectorEnv` describes the fields."""

    num_actors: int | None = None
    cpus_per_actor: float = 1
    gpus_per_actor: float = 0
    resources: dict[str, float] | None = None
    runtime_env: dict[str, Any] | None = None
    placement_timeout: float = 10.0

    def __post_init__(self) -> None:
        check_count("num_actors", self.num_actors, 1)
        for name in ("cpus_per_actor", "placement_timeout"):
            if not getattr(self, name) > 0:
                raise ValueError(f"`{name}` must be above 0, got {getattr(self, name)!r}")

    @property
    def bundle(self) -> dict[str, float]:
        amounts = {"CPU": self.cpus_per_actor, "GPU": self.gpus_per_actor, **(self.resources or {})}
        return {name: amount for name, amount in amounts.items() if amount}

    @property
    def cores(self) -> int:
        return max(1, int(self.cpus_per_actor))


class Placement:
    """Reserves room for `count` actors, at most `most`."""

    def __init__(self, needs: Needs, most: int) -> None:
        connect()
        self._needs, self._job = needs, _job()
        self.count = min(most, needs.num_actors or max(1, self._fitting()))
        self._group = placement_group([needs.bundle] * self.count, strategy="SPREAD")
        self._homeless_since: float | None = None
        try:
            if not self._group.wait(needs.placement_timeout):
                raise RuntimeError(self._no_room(f"{self.count} actors"))
        except BaseException:
            self.release()
            raise

    @property
    def connected(self) -> bool:
        """Ask before calling Ray, which would start a cluster of its own if it has been shut down."""
        return ray.is_initialized() and self._job == _job()

    def _fitting(self) -> int:
        """By what the nodes have. Ray's count of what is free lags behind a group that was just removed."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        bundle = self._needs.bundle.items()
        return sum(min(int(node.get(name, 0) / amount) for name, amount in bundle) for node in nodes)

    def _no_room(self, what: str) -> str:
        needs, available = self._needs, ray.available_resources()
        free = {name: available.get(name, 0) for name in needs.bundle}
        return (
            f"after {needs.placement_timeout} s the cluster has no room for {what} of {needs.bundle}; "
            f"free in all: {free}. Add nodes, lower "
            "num_actors or the resources per actor, or raise placement_timeout if the cluster grows by itself"
        )

    def launch(self, actor_class: Any, index: int, *args: Any) -> Any:
        """Start an actor in bundle `index`, as soon as that has a node."""
        needs = self._needs
        return actor_class.options(
            num_cpus=needs.cpus_per_actor,
            num_gpus=needs.gpus_per_actor,
            resources=needs.resources,
            runtime_env=needs.runtime_env,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
        ).remote(*args)

    def check_room(self) -> None:
        """Call this while waiting for a new actor. It raises once a bundle has had no node for too long."""
        if placement_group_table(self._group)["state"] == "CREATED":
            self._homeless_since = None
        elif self._homeless_since is None:
            self._homeless_since = monotonic()
        elif monotonic() - self._homeless_since > self._needs.placement_timeout:
            raise WorkerError(self._no_room("the replacement of a lost actor"))

    def found_room(self) -> None:
        self._homeless_since = None

    def release(self, actors: Sequence[Any] = (), grace: float = 0) -> None:
        """Give `actors` `grace` seconds to close. Then free the room, which ends every actor in it."""
        if not self.connected:
            return
        with contextlib.suppress(ray.exceptions.RayError):
            try:
                if actors and grace:
                    ray.wait(
                        [actor.close.remote(grace) for actor in actors],
                        num_returns=len(actors),
                        timeout=grace,
                    )
            finally:
                remove_placement_group(self._group)


def _job() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def never_ran(birth: Any) -> bool:
    """Whether a lost actor failed its first call, `__ray_ready__`, and so never got to any env.

    Ray puts a replacement on a dead node until it notices the death. That is not one more failure.
    """
    try:
        ray.get(birth, timeout=1)
    except ray.exceptions.RayError:
        return True
    return False


def explain_loss(what: str, error: BaseException) -> WorkerError:
    cause = " ".join(line.strip() for line in str(error).splitlines() if not line.startswith("\t"))
    advice = f"\n{MISSING_MODULE}" if "No module named" in cause else ""
    return WorkerError(f"{what} was lost: {cause}{advice}")
