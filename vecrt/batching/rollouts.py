"""Consecutive steps of a vector env, as transitions."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecrt.batching import arrays


@dataclass(frozen=True)
class Rollout:
    """T steps of N rows. Each observation is stored once, and the (T, N) arrays point at its row.

    If the vector env has a `device`, the arrays are tensors there. Infos and episode figures stay NumPy.

    In a turn-based game, a row's step t is its t-th transition from one of its turns to the next. A row's
    transitions come first, and the row's other steps are not valid.

    Attributes:
        observations: One batch, with graphs packed. Step t of row i began at its row `t * N + i`.
        masks: The legal actions for each row of `observations`, or None.
        next_rows: The row of `observations` that each step led to: the final one, if it ended an episode.
        valid: False for the steps that are no transitions: resets, steps lost in a restart, and those of
            absent agents.
        episode_returns: The return of each episode that ended.
        episode_lengths: The length of each episode that ended.
        episode_rows: The row in which each of those episodes was played.
        starts: True where a step began at the first observation of an episode.
        first_state: The policy's state at step 0, with a first axis of N.
        extras: What the policy's decisions had, each (T, N, ...).
        infos: For each of `info_keys`, what each step reported, (T, N, ...). The mask under the same key with
            a leading underscore tells which steps had it.
    """

    observations: Any
    masks: Any
    next_rows: Any
    actions: Any
    rewards: Any
    terminated: Any
    truncated: Any
    valid: Any
    episode_returns: np.ndarray
    episode_lengths: np.ndarray
    starts: Any = None
    first_state: Any = None
    extras: dict[str, Any] = field(default_factory=dict)
    infos: dict[str, Any] = field(default_factory=dict)
    episode_rows: np.ndarray | None = None

    def advantages(self, values: Any, gamma: float, gae_lambda: float) -> Any:
        """Generalized advantage estimates, (T, N), from one value for each row of `observations`.

        Args:
            values: The value estimates, as an array or a tensor.
            gamma: The discount for each step.
            gae_lambda: From 0, for one-step errors, to 1, for whole returns.

        Returns:
            The advantages, which are 0 for steps that are not valid. They are a tensor if `values` is one.
        """
        fields = values, self.next_rows, self.rewards, self.terminated, self.truncated, self.valid
        estimates, next_rows, rewards, terminated, truncated, valid = map(arrays.to_numpy, fields)
        now = estimates[: valid.size].reshape(valid.shape)
        later = np.where(terminated, 0.0, estimates[next_rows].reshape(valid.shape))
        advantages = np.where(valid, rewards + gamma * later - now, 0.0)
        carried = gamma * gae_lambda * (valid & ~terminated & ~truncated)
        for t in range(len(advantages) - 2, -1, -1):
            advantages[t] += carried[t] * advantages[t + 1]
        return values.new_tensor(advantages) if arrays.is_tensor(values) else advantages
