"""Whether an env with its wrappers gives vectors as rewards."""

import contextlib
import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from vecrt.batching import pickling

_UNDECLARED = object()


def find_reward_space(layers: list[Any]) -> spaces.Box | None:
    """Returns None for plain numbers. `layers` has the wrappers, outermost first, and then the env."""
    for depth, layer in enumerate(layers):
        if type(layer).__name__ == "LinearReward":  # MO-Gymnasium's, which gives one number.
            return None
        space = getattr(layer, "reward_space", _UNDECLARED)
        if space is None:
            return None
        if isinstance(space, spaces.Box):
            is_number = not space.shape or _makes_one_number(layers[:depth], space)
            return None if is_number else space
    return None


def _makes_one_number(wrappers: list[Any], space: spaces.Box) -> bool:
    """Try copies of the reward wrappers, since they may learn from what they see."""
    reward: Any = np.ones(space.shape, space.dtype)
    with contextlib.suppress(Exception):  # Then the first rewards decide.
        for wrapper in reversed(wrappers):
            if isinstance(wrapper, gymnasium.RewardWrapper):
                alone: Any = copy.copy(wrapper)
                alone.env = None
                reward = pickling.loads(pickling.dumps(alone)).reward(reward)
        return np.ndim(reward) == 0
    return False
