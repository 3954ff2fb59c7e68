"""What the Stable-Baselines3 adapter asks of an env. Apart from it, so that workers need not import torch."""

from collections.abc import Callable
from typing import Any

import gymnasium

from vecrt.worker.kinds import layers


def make(factory: Callable[[], Any]) -> Any:
    env = factory()
    if any(base.__module__ == "gym.core" for base in type(env).__mro__):
        from stable_baselines3.common.vec_env.patch_gym import _patch_env

        return _patch_env(env)
    return env


def get(name: str, env: Any) -> Any:
    if isinstance(env, gymnasium.Env):
        return env.get_wrapper_attr(name)
    owner = next((layer for layer in layers(env) if hasattr(layer, name)), env)
    return getattr(owner, name, None) if name == "render_mode" else getattr(owner, name)


def has(name: str, env: Any) -> bool:
    return any(hasattr(layer, name) for layer in layers(env))


def call(name: str, args: Any, kwargs: Any, env: Any) -> Any:
    return get(name, env)(*args, **kwargs)


def is_wrapped(wrapper: type, env: Any) -> bool:
    return any(isinstance(layer, wrapper) for layer in layers(env)[:-1])
