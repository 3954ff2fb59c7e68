"""Room for actors: bundles of the enclosing placement group, or of a new one."""

import contextlib
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util import (
    get_current_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from vecrt.cluster.connection import connect
from vecrt.cluster.packages import Packages
from vecrt.supervisor.checks import check_count
from vecrt.worker.errors import WorkerError

_LAG_SECONDS = 1.0  # Ray's count of what is free follows a change within this.
_START_SECONDS = 60.0


@dataclass(frozen=True)
class Needs:
    """What the user asked for. `RayVectorEnv` describes the fields."""

    num_actors: int | None = None
    cpus_per_actor: float = 1
    gpus_per_actor: float = 0
    resources: dict[str, float] | None = None
    runtime_env: dict[str, Any] | None = None
    placement_timeout: float = 10.0
    direct: bool = True
    encrypt: bool = True
    ports: Sequence[int] | None = None

    def __post_init__(self) -> None:
        check_count("num_actors", self.num_actors, 1)
        for name in ("cpus_per_actor", "placement_timeout"):
            if not getattr(self, name) > 0:
                raise ValueError(f"`{name}` must be above 0, got {getattr(self, name)!r}")
        if self.ports is not None and not _are_ports(self.ports):
            raise ValueError(f"`ports` must be a list or range of port numbers, got {self.ports!r:.80}")

    @property
    def bundle(self) -> dict[str, float]:
        amounts = {"CPU": self.cpus_per_actor, "GPU": self.gpus_per_actor, **(self.resources or {})}
        return {name: amount for name, amount in amounts.items() if amount}

    @property
    def cores(self) -> int:
        return max(1, int(self.cpus_per_actor))

    def fitting(self, amounts: dict[str, float], suffix: str = "") -> int:
        """How many actors fit into `amounts`, in which the names of the resources end with `suffix`."""
        shares = [amounts.get(name + suffix, 0) / amount for name, amount in self.bundle.items()]
        return int(min(shares) + 1e-9)  # In floats, 0.3 / 0.1 is just under 3.


def _are_ports(ports: Any) -> bool:
    if not isinstance(ports, Sequence) or not ports:
        return False
    return all(isinstance(port, int) and 0 < port < 2**16 for port in ports)


def bundles(
    num_actors: int,
    *,
    cpus_per_actor: float = 1,
    gpus_per_actor: float = 0,
    resources: dict[str, float] | None = None,
    driver: dict[str, float] | None = None,
) -> list[dict[str, float]]:
    """What a Ray Tune trial must reserve.

    The first bundle is for the trial's own code, and has one CPU by default. Then each actor has one.
    """
    check_count("num_actors", num_actors, 1, optional=False)
    needs = Needs(num_actors, cpus_per_actor, gpus_per_actor, resources)
    return [{"CPU": 1} if driver is None else driver, *[needs.bundle for _ in range(num_actors)]]


class Placement:
    """Reserves room for `count` actors, at most `most`."""

    def __init__(self, needs: Needs, most: int) -> None:
        connect()
        self.needs = needs
        self._job = _job()
        self._packages = Packages(needs.runtime_env)
        self._deadline = time.monotonic() + needs.placement_timeout
        self._homeless_since: float | None = None
        self._group: Any = get_current_placement_group()
        self._is_own = self._group is None
        wanted = needs.num_actors and min(most, needs.num_actors)
        try:
            self._places = self._reserve(wanted, most) if self._is_own else self._borrow(wanted, most)
        except BaseException:
            self.release()
            raise
        self.count = len(self._places)

    def _reserve(self, wanted: int | None, most: int) -> list[int]:
        count = wanted or self._choose_count(most)
        self._make_group(count)
        return list(range(count))

    def _make_group(self, count: int) -> None:
        self._group = placement_group([self.needs.bundle] * count, strategy="SPREAD")
        if not self._group.wait(max(_LAG_SECONDS, self._deadline - time.monotonic())):
            raise RuntimeError(self._no_room(f"{count} actors"))

    def _choose_count(self, most: int) -> int:
        def capacity() -> int:
            rooms = [self.needs.fitting(node["Resources"]) for node in ray.nodes() if node["Alive"]]
            return min(most, sum(rooms))

        def free() -> int:
            return min(capacity(), self.needs.fitting(ray.available_resources()))

        had_to_wait = not capacity()
        if had_to_wait:  # A pending group makes an autoscaler add nodes. They tend to come together.
            self._make_group(1)
            self.release()
            _wait(lambda: capacity() == most, min(self._deadline, time.monotonic() + 3 * _LAG_SECONDS))
        is_settled = _wait(lambda: capacity() == most or not _is_scaling_up(), self._deadline)
        _wait(lambda: free() == capacity(), time.monotonic() + _LAG_SECONDS)
        count = free()
        if 0 < count < most and (count < capacity() or had_to_wait or not is_settled):
            why = "other work holds the rest" if count < capacity() else "it may still be scaling up"
            actors = "1 actor" if count == 1 else f"{count} actors"
            warnings.warn(
                f"vecrt takes {actors}, which is all that the cluster has free; "
                f"{why}. Pass num_actors to wait for a number of your choice.",
                stacklevel=2,
            )
        return max(1, count)

    def _borrow(self, wanted: int | None, most: int) -> list[int]:
        """A bundle for each actor, among those of the enclosing group that have room."""

        def free() -> list[int]:
            amounts, indices = ray.available_resources(), range(self._group.bundle_count)
            rooms = [
                self.needs.fitting(amounts, f"_group_{index}_{self._group.id.hex()}") for index in indices
            ]
            # The last bundles first, since the first is usually the caller's own.
            places = []
            for turn in range(max(rooms)):
                places += [index for index in reversed(indices) if rooms[index] > turn]
            return places

        time.sleep(_LAG_SECONDS / 2)
        if not _wait(lambda: len(free()) >= (wanted or 1), self._deadline):
            raise RuntimeError(
                f"the enclosing placement group has no room for {wanted or 1} more actors of "
                f"{self.needs.bundle}: its bundles are {self._group.bundle_specs}. Reserve "
                "vecrt.cluster.bundles(n), where n counts the actors of all vector envs in it, and give each "
                "its num_actors"
            )
        return free()[: wanted or most]

    @property
    def connected(self) -> bool:
        """Ask before calling Ray, which would start a cluster of its own if it has been shut down."""
        return ray.is_initialized() and self._job == _job()

    def _no_room(self, what: str) -> str:
        needs, available = self.needs, ray.available_resources()
        free = {name: available.get(name, 0) for name in needs.bundle}
        return (
            f"after {needs.placement_timeout} s the cluster has no room for {what} of {needs.bundle}; "
            f"free in all: {free}. Add nodes, lower num_actors or the resources per actor, or raise "
            "placement_timeout if the cluster grows by itself. A vector env takes all that is free by "
            "default: to leave room for a second one, give the first a smaller num_actors"
        )

    def launch(self, actor_class: Any, index: int, *args: Any) -> Any:
        """Start actor number `index`, as soon as its bundle has a node."""
        needs = self.needs
        self._packages.renew()
        return actor_class.options(
            num_cpus=needs.cpus_per_actor,
            num_gpus=needs.gpus_per_actor,
            resources=needs.resources,
            runtime_env=self._packages.runtime_env,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, self._places[index]),
        ).remote(*args)

    def check_room(self) -> None:
        """Call this while waiting for a new actor. It raises once that has had no place for too long."""
        is_placed = placement_group_table(self._group)["state"] == "CREATED"
        # In a group that is not ours, something else may have taken the bundle.
        patience = self.needs.placement_timeout + _START_SECONDS * is_placed
        if is_placed and self._is_own:
            self._homeless_since = None
        elif self._homeless_since is None:
            self._homeless_since = time.monotonic()
        elif time.monotonic() - self._homeless_since > patience:
            raise WorkerError(self._no_room("the replacement of a lost actor"))

    def found_room(self) -> None:
        self._homeless_since = None

    def release(self) -> None:
        if self._is_own and self._group is not None and self.connected:
            with contextlib.suppress(ray.exceptions.RayError):
                remove_placement_group(self._group)
            self._group = None


def _wait(holds: Callable[[], bool], deadline: float) -> bool:
    while not holds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _is_scaling_up() -> bool:
    from ray.autoscaler.v2.sdk import get_cluster_status

    with contextlib.suppress(Exception):  # Ray Client cannot ask.
        status = get_cluster_status(ray.get_runtime_context().gcs_address, timeout=2)
        return bool(status.pending_nodes or status.pending_launches)
    return False


def _job() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()
