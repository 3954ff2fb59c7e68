"""Collecting transitions from a vector env, in any autoreset mode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from vecrt.batching.concatenation import join, stack, take
from vecrt.batching.layout import Layout
from vecrt.batching.packing import GraphPacker
from vecrt.learning.actions import first_masks, read_masks


@dataclass(frozen=True)
class Rollout:
    """T steps of N envs. Each observation is stored once, and the (T, N) arrays point at its row.

    Attributes:
        observations: One batch, with graphs packed. Step t of env i began at row `t * N + i`.
        masks: The legal actions for each row, or None.
        next_rows: The row that each step led to: the final observation, if it ended an episode.
        valid: False for the steps that are no transitions: resets, and steps lost in a restart.
        episode_returns: Those of the episodes that ended, as are `episode_lengths`.
    """

    observations: Any
    masks: np.ndarray | None
    next_rows: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    episode_returns: np.ndarray
    episode_lengths: np.ndarray

    def advantages(self, values: np.ndarray, gamma: float, gae_lambda: float) -> np.ndarray:
        """Generalized advantage estimates, (T, N), from one value per row. Invalid steps get 0."""
        now = values[: self.valid.size].reshape(self.valid.shape)
        later = np.where(self.terminated, 0.0, values[self.next_rows])
        advantages = np.where(self.valid, self.rewards + gamma * later - now, 0.0)
        carried = gamma * gae_lambda * (self.valid & ~self.terminated & ~self.truncated)
        for t in range(len(advantages) - 2, -1, -1):
            advantages[t] += carried[t] * advantages[t + 1]
        return advantages


def lost_in_restart(truncated: np.ndarray, infos: dict[str, Any]) -> np.ndarray | bool:
    """A lost step is truncated. That tells the flag from an env's own info of the same name."""
    flags = infos.get("restarted")
    return isinstance(flags, np.ndarray) and flags.dtype == np.bool_ and flags.ndim == 1 and flags & truncated


class Collector:
    """Resets `envs` with `seed`, and then takes up each rollout where the last one stopped."""

    def __init__(
        self, envs: VectorEnv[Any, Any, Any], seed: int | None = None, mask_key: str | None = None
    ) -> None:
        if not getattr(envs.unwrapped, "copy", True):
            raise ValueError("rollouts keep the observations, so the vector env needs copy=True")
        self._envs = envs
        self._mode = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._layout = layout = Layout(envs.single_observation_space)
        self._packers = {
            position: GraphPacker(leaf.space, leaf.name)
            for position, leaf in enumerate(layout.leaves)
            if isinstance(leaf.space, spaces.Graph)
        }
        self._key = mask_key
        n = envs.num_envs
        observations, infos = envs.reset(seed=seed)
        self._observations = self._packed(observations)
        self._masks = None if mask_key is None else first_masks(infos, mask_key, envs.single_action_space, n)
        self._resetting = np.zeros(n, np.bool_)
        self._returns, self._lengths = np.zeros(n), np.zeros(n, np.int64)

    def collect(
        self,
        act: Callable[[Any, np.ndarray | None], np.ndarray],
        steps: int,
        for_env: Callable[[np.ndarray], Any] = np.asarray,
    ) -> Rollout:
        """Take `steps` steps. `act(observations, masks)` is stored, and the envs get `for_env` of it."""
        envs, n = self._envs, self._envs.num_envs
        seen, finals = [(self._observations, self._masks)], []
        actions = []
        rewards = np.zeros((steps, n))
        terminated, truncated, lost = np.zeros((3, steps, n), np.bool_)
        for t in range(steps):
            actions.append(act(*seen[-1]))
            observations, rewards[t], terminated[t], truncated[t], infos = envs.step(for_env(actions[-1]))
            lost[t] = lost_in_restart(truncated[t], infos)
            latest = self._packed(observations), self._read_masks(infos, seen[-1][1])
            if self._mode is not AutoresetMode.NEXT_STEP and (ended := terminated[t] | truncated[t]).any():
                final, latest = self._end_episodes(ended, infos, seen[-1][1], *latest)
                finals.append(final)
            seen.append(latest)
        self._observations, self._masks = seen[-1]
        ended = terminated | truncated
        next_rows = np.arange(n, (steps + 1) * n).reshape(steps, n)
        valid = ~lost
        if self._mode is AutoresetMode.NEXT_STEP:
            valid &= ~np.vstack([self._resetting, ended[:-1]])
            self._resetting = ended[-1]
        else:
            next_rows[ended] = (steps + 1) * n + np.arange(ended.sum())
        batches, masks = zip(*seen, *finals)
        return Rollout(
            join(self._layout, batches),
            None if self._key is None else np.concatenate(masks),
            next_rows,
            np.stack(actions),
            rewards,
            terminated,
            truncated,
            valid,
            *self._episodes(rewards, ended, valid),
        )

    def _end_episodes(
        self, ended: np.ndarray, infos: dict[str, Any], earlier_masks: Any, observations: Any, masks: Any
    ) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        """Return the final observations and masks of the envs that ended, then those to go on from."""
        if self._mode is AutoresetMode.SAME_STEP:
            final = stack(self._layout, infos["final_obs"][ended], packed=True)
            final_masks = self._read_masks(infos["final_info"], earlier_masks)
        else:
            final, final_masks = take(self._layout, observations, ended.nonzero()[0]), masks
            observations, infos = self._envs.reset(options={"reset_mask": ended})
            observations, masks = self._packed(observations), self._read_masks(infos, masks)
        return (final, None if final_masks is None else final_masks[ended]), (observations, masks)

    def _episodes(self, rewards: np.ndarray, ended: np.ndarray, valid: np.ndarray) -> tuple[Any, Any]:
        """The returns and lengths of the episodes that ended, but not by a restart."""
        totals = []
        for gains, carried in ((rewards * valid, self._returns), (valid, self._lengths)):
            # The sums so far, minus what they were at each env's latest end.
            sums = np.vstack([np.zeros_like(carried), carried + gains.cumsum(0)])
            ends = np.where(ended, np.arange(1, len(sums))[:, None], 0)
            latest = np.maximum.accumulate(np.vstack([np.zeros_like(ends[0]), ends]))
            bases = np.take_along_axis(sums, latest, 0)
            totals.append((sums[1:] - bases[:-1])[ended & valid])
            carried[:] = sums[-1] - bases[-1]
        return totals[0], totals[1]

    def _read_masks(self, infos: dict[str, Any], masks: Any) -> np.ndarray | None:
        return None if self._key is None else read_masks(infos, self._key, masks)

    def _packed(self, observations: Any) -> Any:
        if not self._packers:
            return observations
        parts = self._layout.split(observations)
        for position, pack in self._packers.items():
            if isinstance(parts[position], tuple):
                parts[position] = pack(parts[position])
        return self._layout.build(parts)
