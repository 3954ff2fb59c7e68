"""Consecutive steps of a vector env, as transitions."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from vecrt.batching.concatenation import join, stack, take
from vecrt.batching.graphs import map_features
from vecrt.batching.layout import Layout
from vecrt.batching.masks import read_masks
from vecrt.batching.packing import GraphPacker


@dataclass(frozen=True)
class Rollout:
    """T steps of N envs. Each observation is stored once, and the (T, N) arrays point at its row.

    Attributes:
        observations: One batch, with graphs packed. Step t of env i began at row `t * N + i`.
        masks: The legal actions for each row, or None.
        next_rows: The row that each step led to: the final observation, if it ended an episode.
        valid: False for the steps that are no transitions: resets, steps lost in a restart, and those of
            absent agents.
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


class View(NamedTuple):
    """What a policy acts on. `acting` is true for each row whose next action will be used."""

    observations: Any
    masks: Any
    acting: np.ndarray
    rebuilt: Any = False  # The rows that were rebuilt just after their episode had ended.


class Frame(NamedTuple):
    """One step. `final` has the observations and masks of the rows that ended and were reset at once."""

    actions: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    final: tuple[Any, Any] | None
    view: View


def restart_flags(infos: dict[str, Any]) -> Any:
    """`infos["restarted"]`, unless that is plainly an env's own info of the same name."""
    flags = infos.get("restarted")
    return isinstance(flags, np.ndarray) and flags.dtype == np.bool_ and flags.ndim == 1 and flags


class Recorder:
    """Turns a vector env's results into frames, and those into a `Rollout`.

    `has_agents` if rows are agents.
    """

    def __init__(self, layout: Layout, mode: AutoresetMode, has_agents: bool, mask_key: str | None = None):
        self._layout, self._mode, self._has_agents, self._key = layout, mode, has_agents, mask_key
        self._packers = {
            position: GraphPacker(leaf.space, leaf.name)
            for position, leaf in enumerate(layout.leaves)
            if isinstance(leaf.space, spaces.Graph)
        }

    def view(self, observations: Any, infos: dict[str, Any], masks: Any, acting: np.ndarray) -> View:
        if self._packers:
            parts = self._layout.split(observations)
            for position, pack in self._packers.items():
                if isinstance(parts[position], tuple):
                    parts[position] = pack(parts[position])
            observations = self._layout.build(parts)
        return View(observations, self._masks(infos, masks), infos["alive"] if self._has_agents else acting)

    def frame(self, before: View, actions: Any, result: tuple[Any, ...]) -> Frame:
        observations, rewards, terminated, truncated, infos = result
        ended, valid, final = terminated | truncated, before.acting, None
        acting = ~ended if self._mode is AutoresetMode.NEXT_STEP else np.ones(len(ended), np.bool_)
        view = self.view(observations, infos, before.masks, acting)
        if (flags := restart_flags(infos)) is not False:
            # A lost step is truncated. In a batched env, a row that had just ended waits a step for the rest.
            valid = valid & ~(flags & (truncated | before.rebuilt))
            view = view._replace(rebuilt=flags & ~before.acting)
        if self._mode is not AutoresetMode.NEXT_STEP and ended.any():
            if self._mode is AutoresetMode.SAME_STEP:
                last = stack(self._layout, infos["final_obs"][ended], packed=True)
                masks = self._masks(infos["final_info"], before.masks)
            else:
                last, masks = take(self._layout, view.observations, ended.nonzero()[0]), view.masks
            final = last, None if masks is None else masks[ended]
        return Frame(actions, rewards, terminated, truncated, valid, final, view)

    def _masks(self, infos: dict[str, Any], masks: Any) -> np.ndarray | None:
        return None if self._key is None else read_masks(infos, self._key, masks)

    def rollout(self, first: View, frames: Sequence[Frame]) -> Rollout:
        """Its episodes are for a `Tally` to fill in."""
        actions, *columns, finals, views = zip(*frames)
        rewards, terminated, truncated, valid = map(np.stack, columns)
        batches, masks = zip(*[view[:2] for view in (first, *views)], *filter(None, finals))
        return Rollout(
            join(self._layout, batches),
            None if self._key is None else np.concatenate(masks),
            _next_rows((terminated | truncated) & (self._mode is not AutoresetMode.NEXT_STEP)),
            map_features(lambda *parts: np.stack(parts), *actions),
            *(rewards, terminated, truncated, valid, np.zeros(0), np.zeros(0, np.int64)),
        )


def _next_rows(has_final: np.ndarray) -> np.ndarray:
    steps, n = has_final.shape
    rows = np.arange(n, (steps + 1) * n).reshape(steps, n)
    rows[has_final] = (steps + 1) * n + np.arange(has_final.sum())
    return rows


def side_by_side(layout: Layout, shares: Sequence[Rollout]) -> Rollout:
    """Join the rollouts of neighbouring envs, which have no masks."""
    begins, leads, has_final, start = [], [], [], 0
    for share in shares:
        steps, n = share.valid.shape
        begins.append(start + np.arange((steps + 1) * n).reshape(steps + 1, n))
        leads.append(start + share.next_rows)
        has_final.append(share.next_rows >= (steps + 1) * n)
        start += int(share.next_rows.max()) + 1
    order = np.concatenate([np.hstack(begins).ravel(), np.hstack(leads)[np.hstack(has_final)]])
    columns: dict[str, Any] = {
        name: map_features(lambda *parts: np.concatenate(parts, 1), *[getattr(each, name) for each in shares])
        for name in ("actions", "rewards", "terminated", "truncated", "valid")
    }
    observations = take(layout, join(layout, [share.observations for share in shares]), order)
    return dataclasses.replace(
        shares[0], observations=observations, next_rows=_next_rows(np.hstack(has_final)), **columns
    )


class Tally:
    """The return and length so far of each row's episode. One whose start was not seen is not `whole`."""

    def __init__(self, whole: np.ndarray) -> None:
        self.whole = whole
        self.lengths = np.zeros(len(whole), np.int64)
        self.returns: np.ndarray = np.zeros(len(whole))

    def count(self, rollout: Rollout) -> Rollout:
        """Return `rollout` with the episodes that ended in it, but not by a restart."""
        ended, valid = rollout.terminated | rollout.truncated, rollout.valid
        if self.returns.shape != rollout.rewards.shape[1:]:
            self.returns = np.zeros(rollout.rewards.shape[1:])
        gains = rollout.rewards.astype(np.float64)
        gains[~valid] = 0
        returns, lengths = [self.returns[:0]], [self.lengths[:0]]
        for t, has_end in enumerate(ended.any(1).tolist()):
            self.returns += gains[t]
            self.lengths += valid[t]
            if has_end:
                counted = ended[t] & valid[t] & self.whole
                returns.append(self.returns[counted])
                lengths.append(self.lengths[counted])
                self.restart(ended[t])
        return dataclasses.replace(
            rollout, episode_returns=np.concatenate(returns), episode_lengths=np.concatenate(lengths)
        )

    def restart(self, rows: np.ndarray) -> None:
        self.returns[rows], self.lengths[rows], self.whole[rows] = 0, 0, True
