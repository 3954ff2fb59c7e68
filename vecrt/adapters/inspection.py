"""What the Stable-Baselines3 adapter asks of an env. Apart from it, so that workers need not import torch."""

from typing import Any

import gymnasium


def get(name: str, env: gymnasium.Env[Any, Any]) -> Any:
    return env.get_wrapper_attr(name)


def has(name: str, env: gymnasium.Env[Any, Any]) -> bool:
    return env.has_wrapper_attr(name)


def call(name: str, args: Any, kwargs: Any, env: gymnasium.Env[Any, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def is_wrapped(wrapper: type, env: Any) -> bool:
    return isinstance(env, gymnasium.Wrapper) and (isinstance(env, wrapper) or is_wrapped(wrapper, env.env))
