"""Vector envs from registered ids."""

import contextlib
import copy
import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, VectorizeMode

from vecrt.supervisor.backend import divide
from vecrt.supervisor.checks import check_count
from vecrt.supervisor.local import count_workers
from vecrt.supervisor.options import Options
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.worker.factories import Factory

Wrapper = Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    **env_kwargs: Any,
) -> AsyncVectorEnv:
    """`gymnasium.make_vec`, but the default mode is "async". `vector_kwargs` go to `AsyncVectorEnv`.

    "sync" steps the envs in the caller. "vector_entry_point" gives each worker one batched env with its share
    of the rows. `id` may be `module:Id`, which imports the module first.
    """
    spec = copy.deepcopy(id if isinstance(id, EnvSpec) else _find_spec(id))
    kwargs, spec.kwargs = spec.kwargs, {}
    num_envs = kwargs.pop("num_envs", num_envs)
    mode = kwargs.pop("vectorization_mode", vectorization_mode) or VectorizeMode.ASYNC
    vector_kwargs = kwargs.pop("vector_kwargs", vector_kwargs) or {}
    wrappers = kwargs.pop("wrappers", wrappers) or ()
    kwargs |= env_kwargs
    check_count("num_envs", num_envs, 1, optional=False)
    if mode not in (modes := [each.value for each in VectorizeMode]) and not isinstance(mode, VectorizeMode):
        raise ValueError(f"Invalid vectorization mode: {mode!r}, valid modes: {modes}")
    mode = VectorizeMode(mode)
    source = id if isinstance(id, str) and not kwargs.keys() - env_kwargs.keys() else copy.copy(spec)
    if mode is VectorizeMode.VECTOR_ENTRY_POINT:
        if wrappers or spec.vector_entry_point is None:
            problem = "takes no wrappers" if wrappers else f"needs one, and {spec.id} has none"
            raise gymnasium.error.Error(f"the mode `vector_entry_point` {problem}")
        workers = count_workers(num_envs, Options.of(**vector_kwargs))
        factories: list[Factory] = [
            functools.partial(gymnasium.make_vec, source, len(share), mode, **kwargs)
            for share in divide(range(num_envs), workers)
        ]
    else:
        factories = [functools.partial(_make, source, tuple(wrappers), kwargs)] * num_envs
    in_caller: dict[str, Any] = {"num_workers": 0} if mode is VectorizeMode.SYNC else {}
    envs = AsyncVectorEnv(factories, **in_caller | vector_kwargs)
    given = {"num_envs": num_envs != 1 and num_envs, "vector_kwargs": vector_kwargs, "wrappers": wrappers}
    spec.kwargs = kwargs | {"vectorization_mode": mode.value} | {name: x for name, x in given.items() if x}
    envs.spec = spec
    return envs


def _find_spec(id: str) -> EnvSpec:
    if not isinstance(id, str):
        raise gymnasium.error.Error(f"Invalid id type: {type(id)}. Expected `str` or `EnvSpec`")
    module, _, id = id.rpartition(":")
    if module:
        importlib.import_module(module)
    namespace, name, version = registration.parse_env_id(id)
    if version is None:
        version = registration.find_highest_version(namespace, name)
    full_id = registration.get_env_id(namespace, name, version)
    return gymnasium.spec(full_id)  # For an unknown env it raises, with the closest names.


def factory_for(
    id: str | EnvSpec | Factory, wrappers: Sequence[Wrapper], env_kwargs: dict[str, Any]
) -> Factory:
    """Return a factory for an id, a function or `module:function`.

    An unknown name fails before any worker starts.
    """
    return functools.partial(
        _make, find_factory(id) if isinstance(id, str) else id, tuple(wrappers), env_kwargs
    )


def find_factory(name: str) -> str | Factory:
    """Return a registered id as it is, and for `module:function` the function."""
    try:
        _find_spec(name)
    except gymnasium.error.Error:
        found = None
        with contextlib.suppress(AttributeError, ValueError):
            found = pkgutil.resolve_name(name) if ":" in name else None
        if not callable(found):
            raise
        return found
    return name


def _make(id: str | EnvSpec | Factory, wrappers: Sequence[Wrapper], env_kwargs: dict[str, Any]) -> Any:
    env = id(**env_kwargs) if callable(id) else gymnasium.make(id, **env_kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env
