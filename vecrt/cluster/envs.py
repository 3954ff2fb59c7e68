"""`AsyncVectorEnv`, `Pool` and `AsyncPool` with their workers on Ray actors."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar

from vecrt.cluster.actors import explain_missing_module
from vecrt.cluster.backend import RayBackend
from vecrt.cluster.placement import Needs, Placement
from vecrt.supervisor.options import Options
from vecrt.vector.async_pool import AsyncPool
from vecrt.vector.base import Base
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.pool import Pool
from vecrt.worker.factories import Factory


class _OnRay(Base):
    _first_ready: ClassVar[bool]

    def _take_placement(self, num_actors: int | None, keywords: dict[str, Any]) -> dict[str, Any]:
        """Returns the other keywords."""
        for name in ("num_workers", "caller_steps"):
            if name in keywords:
                raise TypeError(f"`{name}` has no meaning on Ray: pass num_actors and cpus_per_actor")
        names = [field.name for field in dataclasses.fields(Needs) if field.name in keywords]
        self._needs = Needs(num_actors, **{name: keywords.pop(name) for name in names})
        return keywords

    def _backend(self, factories: list[Factory], options: Options) -> RayBackend:
        return RayBackend(Placement(self._needs, len(factories)), factories, options, self._first_ready)

    def _open(self, factories: list[Factory], options: Options, slots: int) -> None:
        try:
            super()._open(factories, options, slots)
        except ImportError as error:
            explain_missing_module(error)
            raise


class RayVectorEnv(_OnRay, AsyncVectorEnv):
    """Steps envs on the cluster that `ray.init()` or `RAY_ADDRESS` names, in lockstep.

    Args:
        num_actors: By default as many as are free, in the enclosing placement group if there is one.
        cpus_per_actor: An actor with several runs that many shared-memory workers. 1 by default.
        gpus_per_actor: Ray sets `CUDA_VISIBLE_DEVICES` for the envs.
        resources: Custom resources that each actor needs.
        runtime_env: Ray's, for the actors.
        placement_timeout: Seconds to wait for room, at the start and after a node is lost. 10 by default.
        direct: False sends steps through Ray calls, and opens no port.
        encrypt: False leaves the direct connection unencrypted, for large observations on a trusted network.
        ports: Those on which actors may listen for the direct connection. By default any.

    The other keywords are those of `AsyncVectorEnv`, but for `num_workers` and `caller_steps`.
    """

    _first_ready = False

    def __init__(self, env_fns: Iterable[Factory], num_actors: int | None = None, **keywords: Any) -> None:
        super().__init__(env_fns, **self._take_placement(num_actors, keywords))


class RayPool(_OnRay, Pool):
    """A `Pool` on Ray actors. The keywords are those of `Pool` and `RayVectorEnv`."""

    _first_ready = True

    def __init__(
        self,
        env_fns: Iterable[Factory],
        batch_size: int | None = None,
        num_actors: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(env_fns, batch_size, **self._take_placement(num_actors, keywords))


class _RayPoolOfSingles(RayPool):
    _lists_infos = True


class RayAsyncPool(AsyncPool):
    """An `AsyncPool` on Ray actors. The keywords are those of `RayPool`."""

    _pool_class = _RayPoolOfSingles
