"""`AsyncVectorEnv` and `Pool` with their workers on Ray actors."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from gymnasium.vector import AutoresetMode

from vecrt.batching.spaces import ObservationMode
from vecrt.cluster.backend import RayBackend
from vecrt.cluster.placement import MISSING_MODULE, Needs
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.options import Options, check_factories
from vecrt.vector.pool import Pool
from vecrt.worker.factories import Factory


class RayVectorEnv(AsyncVectorEnv):
    """Steps envs on the cluster that `ray.init()` or `RAY_ADDRESS` names, in lockstep.

    Args:
        num_actors: By default as many as the cluster's nodes fit, at most one per env.
        cpus_per_actor: An actor with several runs that many shared-memory workers.
        gpus_per_actor: Ray sets `CUDA_VISIBLE_DEVICES` for the envs.
        resources: Custom resources that each actor needs.
        runtime_env: Ray's, for the actors.
        placement_timeout: Seconds to wait for room, at the start and after a node is lost.

    The other arguments are those of `AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Iterable[Factory],
        num_actors: int | None = None,
        *,
        cpus_per_actor: float = 1,
        gpus_per_actor: float = 0,
        resources: dict[str, float] | None = None,
        runtime_env: dict[str, Any] | None = None,
        placement_timeout: float = 10.0,
        copy: bool = True,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        graphs: Literal["instances", "packed"] = "instances",
        step_timeout: float | None = None,
        max_restarts: int = 0,
        recycle_steps: int | None = None,
        recycle_bytes: int | None = None,
    ) -> None:
        factories = check_factories(env_fns)
        needs = Needs(num_actors, cpus_per_actor, gpus_per_actor, resources, runtime_env, placement_timeout)
        limits = step_timeout, max_restarts, max_concurrency, recycle_steps, recycle_bytes
        options = Options(AutoresetMode(autoreset_mode), observation_mode, graphs, *limits)
        with _backend(len(factories), needs, options, hurry=False) as backend:
            self._start(factories, backend, options, copy)


class RayPool(Pool):
    """A `Pool` on Ray actors. Further keywords are those of `RayVectorEnv` that a `Pool` or Ray takes."""

    def __init__(
        self,
        env_fns: Iterable[Factory],
        batch_size: int | None = None,
        num_actors: int | None = None,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        graphs: Literal["instances", "packed"] = "instances",
        step_timeout: float | None = None,
        max_restarts: int = 0,
        recycle_steps: int | None = None,
        recycle_bytes: int | None = None,
        **placement: Any,
    ) -> None:
        factories = check_factories(env_fns)
        limits = step_timeout, max_restarts, None, recycle_steps, recycle_bytes
        options = Options(AutoresetMode(autoreset_mode), "same", graphs, *limits)
        with _backend(len(factories), Needs(num_actors, **placement), options, hurry=True) as backend:
            self._start(factories, backend, options, batch_size)


@contextlib.contextmanager
def _backend(n: int, needs: Needs, options: Options, hurry: bool) -> Iterator[RayBackend]:
    backend = RayBackend(n, needs, options, hurry)
    try:
        yield backend
    except BaseException as error:
        backend.close(0)
        if isinstance(error, ImportError):
            error.msg = f"{error.msg} on a Ray node. {MISSING_MODULE}"
        raise
