"""From a network's outputs to an env's actions."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from vecrt.batching.masks import read_masks

Outputs = dict[str, np.ndarray]

ILLEGAL = -1e8  # The score of an illegal action. It is finite, so that no NaN arises.


def apply_masks(scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    return scores if masks is None else np.where(masks, scores, np.float32(ILLEGAL))


class Categorical:
    """Discrete and MultiDiscrete actions, counted from 0. The logits of the parts lie side by side."""

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        self._space = space
        self.sizes: list[int] = np.ravel(
            space.n if isinstance(space, spaces.Discrete) else space.nvec
        ).tolist()
        self.width = sum(self.sizes)
        self._single = isinstance(space, spaces.Discrete)
        self._edges = np.cumsum(self.sizes)[:-1]

    def choose(
        self, outputs: Outputs, masks: np.ndarray | None, rng: np.random.Generator | None
    ) -> np.ndarray:
        """Sample, or take the likeliest action if there is no `rng`."""
        scores = apply_masks(outputs["logits"], masks)
        if rng is not None:
            scores = scores + rng.gumbel(size=scores.shape)
        if self._single:
            return scores.argmax(1)
        return np.stack([part.argmax(1) for part in np.split(scores, self._edges, 1)], 1)

    def log_probs(self, outputs: Outputs, masks: np.ndarray | None, actions: np.ndarray) -> np.ndarray:
        total = np.zeros(len(actions), np.float32)
        parts = np.split(apply_masks(outputs["logits"], masks), self._edges, 1)
        for logits, chosen in zip(parts, actions.reshape(len(actions), len(parts)).T):
            shifted = logits - logits.max(1, keepdims=True)
            total += shifted[np.arange(len(chosen)), chosen] - np.log(np.exp(shifted).sum(1))
        return total

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        space: Any = self._space
        return (actions.reshape(-1, *space.shape) + space.start).astype(space.dtype, copy=False)


class Gaussian:
    """Box actions, flat. Where the Box has both bounds, -1 and 1 stand for them."""

    def __init__(self, space: spaces.Box) -> None:
        self._space = space
        self.width = math.prod(space.shape)
        # Some envs spell "no bound" as the largest float.
        bounded = np.maximum(np.abs(space.low), np.abs(space.high), dtype=np.float64) < 1e30
        low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
        self._middle, self._half = (high + low) / 2, (high - low) / 2

    def choose(
        self, outputs: Outputs, masks: np.ndarray | None, rng: np.random.Generator | None
    ) -> np.ndarray:
        means = outputs["means"]
        if rng is None:
            return means
        return means + np.exp(outputs["log_stds"]) * rng.standard_normal(means.shape, np.float32)

    def log_probs(self, outputs: Outputs, masks: np.ndarray | None, actions: np.ndarray) -> np.ndarray:
        deviations = (actions - outputs["means"]) * np.exp(-outputs["log_stds"])
        return (-0.5 * deviations**2 - outputs["log_stds"] - 0.5 * math.log(2 * math.pi)).sum(1)

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        space = self._space
        scaled = self._middle + self._half * actions.reshape(-1, *space.shape)
        return np.minimum(np.maximum(scaled, space.low), space.high).astype(space.dtype)


def distribution_for(space: spaces.Space[Any]) -> Categorical | Gaussian:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Categorical(space)
    if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f":
        return Gaussian(space)
    raise TypeError(f"the learners take Discrete, MultiDiscrete and float Box actions, got {space}")


def first_masks(infos: dict[str, Any], key: str, space: spaces.Space[Any], n: int) -> np.ndarray:
    """Return the masks after a reset of all `n` envs."""
    distribution = distribution_for(space)
    if not isinstance(distribution, Categorical):
        raise ValueError(f"`mask_key` needs Discrete or MultiDiscrete actions, got {space}")
    if key not in infos:
        known = [name for name in infos if not str(name).startswith("_")]
        raise ValueError(f"`mask_key` is {key!r}, but the info from `reset` has the keys {known}")
    return read_masks(infos, key, np.ones((n, distribution.width), np.bool_))
