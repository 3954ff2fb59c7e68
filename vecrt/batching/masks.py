"""Legal actions, as envs report them in their infos or in a Dict observation."""

from typing import Any

import numpy as np
from gymnasium import spaces

from vecrt.batching import arrays, events
from vecrt.batching.batch import Batch
from vecrt.batching.layout import Layout

_MOST_CHOICES = 256  # An integer Box with a wider range is a rounded real number.


def choices_of(space: Any) -> tuple[Any, Any] | None:
    """For a leaf of actions: how many values each element has, and the first of them.

    It is None for real numbers, for a Box with no elements, and for all that is no array.
    """
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return counts, space.start
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2), np.zeros(space.shape)
    if not isinstance(space, spaces.Box) or space.low.size == 0:
        return None
    counts = space.high.astype(np.float64) - space.low.astype(np.float64) + 1
    is_real = np.dtype(space.dtype).kind == "f" or counts.max() > _MOST_CHOICES
    return None if is_real else (counts, space.low)


def has_choices(action_space: spaces.Space[Any]) -> bool:
    """Whether a mask can apply to any part of the actions."""
    return any(choices_of(leaf.space) for leaf in Layout(action_space, "action").leaves)


def mask_width(action_space: spaces.Space[Any]) -> int:
    """A mask has the values of all choices side by side."""
    found = [choices_of(leaf.space) for leaf in Layout(action_space, "action").leaves]
    width = sum(int(np.sum(choices[0])) for choices in found if choices)
    if not width:
        raise ValueError(f"`mask_key` needs Discrete or MultiDiscrete actions, got {action_space}")
    return width


class MaskReader:
    """Finds the masks of each batch. They are in the observation if that is a Dict with `key`.

    Attributes:
        latest: For each row. An info that has no mask leaves the last one in force.
    """

    def __init__(
        self,
        key: str,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        latest: np.ndarray | None,
        stale: np.ndarray,
    ) -> None:
        self._key = key
        self._is_observed = isinstance(observation_space, spaces.Dict) and key in observation_space.spaces
        self.latest = np.ones((len(stale), mask_width(action_space)), np.bool_)
        self._is_unknown = np.ones(len(stale), np.bool_)
        if latest is not None:
            self.latest[~stale] = latest[~stale]
            self._is_unknown = stale.copy()

    def take_up(self, latest: np.ndarray) -> None:
        self.latest = latest
        self._is_unknown[:] = False

    def read(self, batch: Batch) -> np.ndarray:
        """Return the masks of the batch's observations, as a new array."""
        if self._is_observed:
            return self._from_observations(batch.observations)
        self._before = self.latest[batch.rows].copy()
        masks = read_masks(batch.infos, self._key, self._before)
        if batch.reset_infos:
            masks = read_masks(batch.reset_infos, self._key, masks)
        if self._key not in batch.infos and self._key not in (batch.reset_infos or ()):
            self._check_known(batch)
        absent_at_reset = events.IDLE | events.RESET  # Such an agent keeps no mask of an earlier episode.
        masks[batch.events & absent_at_reset == absent_at_reset] = True
        self._is_unknown[batch.rows] = False
        self.latest[batch.rows] = masks
        return masks

    def _check_known(self, batch: Batch) -> None:
        needs_mask = ~events.has(batch.events, events.IDLE | events.LOST)
        if (self._is_unknown[batch.rows] & needs_mask).any():
            known = [name for name in batch.infos if not str(name).startswith("_")]
            raise ValueError(
                f"`mask_key` is {self._key!r}, but that is no key of the observation, and the info from the "
                f"last `reset` or `step` has the keys {known}"
            )

    def read_final(self, batch: Batch, ended: np.ndarray, finals: Any) -> np.ndarray:
        """After `read`, return the masks of `finals`, the final observations of the rows that `ended`."""
        if self._is_observed:
            return self._from_observations(finals)
        return read_masks(batch.infos.get("final_info", {}), self._key, self._before)[ended]

    def _from_observations(self, observations: Any) -> np.ndarray:
        values = observations[self._key]
        parts = [arrays.to_numpy(part) for part in (values if isinstance(values, tuple) else [values])]
        masks = np.hstack([part.reshape(len(part), -1) for part in parts])
        if masks.shape[1] != self.latest.shape[1] or not _is_binary(masks):
            raise ValueError(
                f"observation[{self._key!r}]: expected a mask of {self.latest.shape[1]} actions, each 0 or "
                f"1, got {masks[0]!r:.80}"
            )
        return masks.astype(np.bool_)


def read_masks(infos: dict[str, Any], key: str, masks: np.ndarray) -> np.ndarray:
    """Return `masks` with the rows of the envs whose info has `key`. A short mask is padded with false."""
    masks = masks.copy()
    if key not in infos:
        return masks
    values, envs = infos[key], infos[f"_{key}"].nonzero()[0]
    if values.dtype != object and values.shape == masks.shape and _is_binary(values):
        masks[envs] = values[envs]
        return masks
    for env in envs:
        mask = np.hstack(values[env]) if isinstance(values[env], tuple) else np.asarray(values[env])
        if mask.ndim != 1 or len(mask) > masks.shape[1] or not _is_binary(mask):
            raise ValueError(
                f"info[{key!r}] of env {env}: expected a mask of up to {masks.shape[1]} actions, "
                f"each 0 or 1, got {values[env]!r:.80}"
            )
        masks[env] = False
        masks[env, : len(mask)] = mask
    return masks


def _is_binary(mask: np.ndarray) -> bool:
    """A list of the legal actions would otherwise pass for a mask."""
    return mask.dtype == np.bool_ or (mask.dtype.kind in "iuf" and bool(((mask == 0) | (mask == 1)).all()))
