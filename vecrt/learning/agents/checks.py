"""Checking what goes into an agent, and what comes out of its updates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf
from vecrt.learning.agents.actions import Actions
from vecrt.learning.agents.normalization import Moments, Normalizer
from vecrt.learning.architecture import Losses
from vecrt.learning.storage import Storage

_LARGEST = float(np.finfo(np.float32).max)


def checked_batch(
    layout: Layout, normalizer: Normalizer, actions: Actions, observations: Any, masks: Any, starts: Any
) -> Any:
    parts = layout.split(observations)
    rows = None
    for position, leaf in enumerate(layout.leaves):
        if not normalizer.is_used(leaf):
            continue
        if isinstance(leaf, ArrayLeaf):
            parts[position] = part = np.asarray(parts[position])
            if not part.ndim or part.shape[1:] != leaf.shape or rows not in (None, len(part)):
                shape = ", ".join(map(str, ("rows" if rows is None else rows, *leaf.shape)))
                raise ValueError(f"{leaf.name}: expected a batch of shape ({shape}), got {part.shape}")
        rows = len(parts[position])
    if masks is not None:
        # One mask may stand for all the rows.
        if np.shape(masks) not in ((rows, actions.logits), (actions.logits,), (1, actions.logits)):
            raise ValueError(f"`masks` must have the shape {(rows, actions.logits)}, got {np.shape(masks)}")
    if starts is not None and np.shape(starts) != (rows,):
        raise ValueError(f"`starts` must have the shape {(rows,)}, got {np.shape(starts)}")
    return layout.build(parts)


def states_at(initial: np.ndarray, last: np.ndarray | None, starts: Any) -> np.ndarray:
    """The `last` states of a batch, with the `initial` one where an episode starts."""
    if starts is None:
        raise ValueError(
            "this agent has memory, so it needs `starts`: true for each row that begins an episode"
        )
    starts = np.asarray(starts, np.bool_)
    states = np.tile(initial, (len(starts), 1))
    if not starts.all():
        if last is None or len(last) != len(starts):
            raise ValueError("`starts` must be all true for the first batch, and when its size changes")
        states[~starts] = last[~starts]
    return states


def check_rewards(rewards: np.ndarray) -> None:
    if rewards.ndim > 2:
        raise ValueError(
            f"the learners need one number as each reward, got the shape {rewards.shape[2:]}: add a wrapper "
            'that weighs its parts, or for agents use agents="rows", with pad=True if their spaces differ'
        )
    bad = np.argwhere(~(np.abs(rewards) <= _LARGEST))  # Written so that NaN counts too.
    if len(bad):
        step, env = bad[0]
        raise FloatingPointError(
            f"env {env} returned the reward {rewards[step, env]}, which is NaN or infinite, or too "
            "large for a float32"
        )


def check_moments(layout: Layout, moments: dict[str, Moments]) -> None:
    for position, found in moments.items():
        if not (np.abs(found.mean) <= _LARGEST).all() or not np.isfinite(found.variance).all():
            name = layout.leaves[int(position)].name
            raise FloatingPointError(f"{name} is NaN or infinite, or too large for a float32")


def mean_losses(steps: Sequence[Losses], storage: Storage) -> dict[str, float]:
    """The mean of each named number over `steps`. This is an update's only read from the device."""
    columns: dict[str, list[Any]] = {}
    for step in steps:
        named = {"loss": step.total, "gradient_norm": step.gradient_norm, **step.losses, **step.extras}
        for name, value in named.items():
            columns.setdefault(name, []).append(value)
    numbers = iter(storage.read([value for column in columns.values() for value in column]))
    means = {name: sum(next(numbers) for _ in column) / len(column) for name, column in columns.items()}
    if not np.isfinite(means["loss"]):
        raise FloatingPointError(
            f"the loss is {means['loss']}: check the observations, or lower learning_rate"
        )
    return means
