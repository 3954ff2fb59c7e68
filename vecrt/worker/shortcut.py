"""Stepping past the two wrappers of `gymnasium.make` that only check an env's first steps."""

import functools
from collections.abc import Callable
from typing import Any

from gymnasium import Wrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

# Every name that each `step` may use. A patched one, or that of a later Gymnasium that does more, has others.
_NAMES = {
    Wrapper: {"env", "step"},
    TimeLimit: {"env", "step", "_elapsed_steps", "_max_episode_steps"},
    OrderEnforcing: {"step", "super", "_has_reset", "ResetNeeded"},
    PassiveEnvChecker: {
        *("env", "step", "checked_step", "checked_data_reuse", "_previous_data"),
        *("env_step_passive_checker", "env_data_reuse_passive_checker"),
    },
}
_READY = ("_has_reset", "checked_step", "checked_data_reuse")


class _Twin:
    """Shares a `TimeLimit`'s attributes, but for `env`. So the wrappers themselves stay as they are."""

    __slots__ = ("__dict__", "env", "links")
    env: Any
    links: list[tuple[dict[str, Any], Any]]  # The attributes of each wrapper that is passed, and its `env`.


def _is_known(kind: type) -> bool:
    """Whether the `step` of this class of Gymnasium's is the one that the shortcut was written for."""
    code = getattr(vars(kind).get("step"), "__code__", None)
    if not code:
        return False
    return code.co_qualname == f"{kind.__name__}.step" and set(code.co_names) <= _NAMES[kind]


def _is_plain(layer: Any, *kinds: type) -> bool:
    return type(layer) in kinds and "step" not in vars(layer) and _is_known(type(layer))


def _step(env: Any, action: Any) -> Any:
    return env.step(action)  # Looked up each time, since an env may replace its own.


def shortcut(env: Any) -> Callable[[Any], Any] | None:
    """A function that does what `env.step` does, or None while those wrappers still have work.

    It saves three calls, which is a tenth of a step of CartPole.
    """
    if not _is_plain(env, TimeLimit) or not _is_known(Wrapper):
        return functools.partial(_step, env)
    twin = _Twin()
    twin.__dict__ = vars(env)
    twin.env = env.env
    twin.links = [(vars(env), env.env)]
    while _is_plain(twin.env, OrderEnforcing, PassiveEnvChecker):
        if not all(vars(twin.env).get(name, True) for name in _READY):
            return None
        twin.links.append((vars(twin.env), twin.env.env))
        twin.env = twin.env.env
    return TimeLimit.step.__get__(twin)


def follow_changes(step: Callable[[Any], Any]) -> None:
    """Call after a reset. If the reset put other wrappers in, `step` skips no wrapper from now on."""
    twin = getattr(step, "__self__", None)
    if type(twin) is _Twin:
        for attributes, inner in twin.links:
            if attributes["env"] is not inner:
                twin.env = vars(twin)["env"]
                return
