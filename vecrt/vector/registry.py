"""Vector envs from registered ids."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.options import check_count
from vecrt.worker.factories import Factory

Wrapper = Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    *,
    wrappers: Sequence[Wrapper] | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    **env_kwargs: Any,
) -> AsyncVectorEnv:
    """Return an `AsyncVectorEnv` of `num_envs` envs, each `gymnasium.make(id, **env_kwargs)` in `wrappers`.

    `id` may be `module:Id`, which imports the module first. `vector_kwargs` go to `AsyncVectorEnv`.
    """
    check_count("num_envs", num_envs, 1, optional=False)
    envs = AsyncVectorEnv([factory_for(id, wrappers or (), env_kwargs)] * num_envs, **(vector_kwargs or {}))
    envs.spec = id if isinstance(id, EnvSpec) else gymnasium.registry.get(id.rpartition(":")[2])
    return envs


def factory_for(
    id: str | EnvSpec | Factory, wrappers: Sequence[Wrapper], env_kwargs: dict[str, Any]
) -> Factory:
    """Return a factory for an id or a function. An unknown id fails here, before any worker starts."""
    if isinstance(id, str):
        module, _, name = id.rpartition(":")
        if module:
            importlib.import_module(module)
        if not any(known == name or known.startswith(f"{name}-v") for known in gymnasium.registry):
            gymnasium.spec(name)  # Raises, with the closest names.
    return functools.partial(_make, id, tuple(wrappers), env_kwargs)


def _make(id: str | EnvSpec | Factory, wrappers: Sequence[Wrapper], env_kwargs: dict[str, Any]) -> Any:
    env = id(**env_kwargs) if callable(id) else gymnasium.make(id, **env_kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env
