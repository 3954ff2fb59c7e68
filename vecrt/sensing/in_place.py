"""How an env gets its own slice of the batch to draw into."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from vecrt.batching.layout import Layout


class InPlaceEnv(gymnasium.Env[Any, Any]):
    """An env that draws its observation into `observation_buffer()` and returns that."""

    _vecrt_target: Any = None
    _vecrt_layout: Layout | None = None

    def observation_buffer(self) -> Any:
        """Return arrays shaped like an observation, with None for leaves that have no fixed size.

        Under vecrt the first call in a `step` or `reset` gives this env's slice of the batch, so that
        returning it copies nothing; any other call gives new arrays. The contents are arbitrary: write
        every value. Copy what you want to keep beyond the next step.
        """
        target = self._vecrt_target
        if target is not None:
            self._vecrt_target = None
            return target
        layout = self._vecrt_layout
        if layout is None or layout.space is not self.observation_space:
            layout = self._vecrt_layout = Layout(self.observation_space)
        return blank(layout, [np.empty(leaf.shape, leaf.dtype) for leaf in layout.fixed])


def aim(env: InPlaceEnv, target: Any) -> None:
    """Have `env` draw into `target`, for the length of one step or reset. None ends that."""
    env._vecrt_target = target


def blank(layout: Layout, arrays: list[np.ndarray]) -> Any:
    """Nest one array per array leaf, for an env to fill."""
    return layout.build(layout.interleave(arrays, [None] * len(layout.ragged)))


# The `step` and `reset` methods that are known to pass an observation on without changing or keeping it.
_TRANSPARENT = {
    getattr(wrapper, method)
    for method in ("step", "reset")
    for wrapper in (
        gymnasium.Wrapper,
        gymnasium.ActionWrapper,
        gymnasium.RewardWrapper,
        wrappers.OrderEnforcing,
        wrappers.PassiveEnvChecker,
        wrappers.RecordEpisodeStatistics,
        wrappers.TimeLimit,
    )
}


def find_in_place(env: gymnasium.Env[Any, Any]) -> InPlaceEnv | None:
    """Return the inner env if it draws in place and every wrapper around it leaves observations alone."""
    space = env.observation_space
    while isinstance(env, gymnasium.Wrapper):
        if any(getattr(method, "__func__", None) not in _TRANSPARENT for method in (env.step, env.reset)):
            return None
        env = env.env
    return env if isinstance(env, InPlaceEnv) and env.observation_space is space else None
