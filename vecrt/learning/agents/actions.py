"""From a network's outputs to an env's actions."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ARRAY_SPACES
from vecrt.batching.masks import choices_of

Outputs = dict[str, np.ndarray]

ILLEGAL = -1e8  # The score of an illegal action. It is finite, so that no NaN arises.
LOG_ROOT_TAU = 0.5 * math.log(math.tau)


def apply_masks(scores: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    return scores if masks is None else np.where(masks, scores, np.float32(ILLEGAL))


class Part(NamedTuple):
    """One leaf of the action space. Its value is `offset` + `scale` x its `columns` of a flat action."""

    space: Any
    columns: slice
    offset: np.ndarray
    scale: np.ndarray | None = None  # None for choices.
    is_bounded: bool = True
    limits: Any = None  # The result of `bounds`.

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """As floats that the space's dtype can hold."""
        low, high = (np.ravel(each).astype(np.float64) for each in (self.space.low, self.space.high))
        return low, high if self.space.dtype.kind == "f" else np.minimum(high, 2.0**63 - 1024)

    def value(self, actions: np.ndarray) -> np.ndarray:
        values = actions[:, self.columns]
        if self.scale is None:
            values = values.astype(np.int64, copy=False) + self.offset
        else:
            low, high = self.limits
            values = np.minimum(np.maximum(self.offset + self.scale * values, low), high)
            if self.space.dtype.kind != "f":
                values = values.round()
        return values.reshape(len(values), *self.space.shape).astype(self.space.dtype, copy=False)


def _choices(space: Any, name: str) -> tuple[Any, Any] | None:
    """The number of values of each element and the first of them, or None for real numbers."""
    if not isinstance(space, ARRAY_SPACES):
        raise TypeError(
            "the learners take Discrete, MultiDiscrete, MultiBinary and Box actions, and Dicts and Tuples of "
            f"those, but {name} is {space}"
        )
    return choices_of(space)


class Actions:
    """An action as a learner sees it: first its choices, counted from 0, and then its real numbers.

    The choices' logits lie side by side. Where a real number has both bounds, -1 and 1 stand for them.

    Attributes:
        sizes: The number of values of each choice. `logits` is their sum.
        reals: The number of real numbers.
    """

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.layout = Layout(space, "action")
        found = [_choices(leaf.space, leaf.name) for leaf in self.layout.leaves]
        self.sizes: list[int] = []
        for counts, _ in filter(None, found):
            self.sizes += [int(size) for size in np.ravel(counts)]
        self.logits = sum(self.sizes)
        self.reals = 0
        choices = 0
        self.parts: list[Part] = []
        for leaf, own in zip(self.layout.leaves, found):
            box: Any = leaf.space
            width = math.prod(box.shape)
            if own:
                _, first_values = own
                columns = slice(choices, choices + width)
                self.parts.append(Part(space=box, columns=columns, offset=np.ravel(first_values).astype(int)))
                choices += width
                continue
                continue
            low = np.ravel(box.low)
            high = np.ravel(box.high)
            # Some envs spell "no bound" as the largest float, and Gymnasium's integer Boxes always do.
            bounded = np.maximum(np.abs(low), np.abs(high), dtype=np.float64) < 1e30
            bounded &= np.ravel(box.bounded_below & box.bounded_above)
            low = np.where(bounded, low, -1.0)
            high = np.where(bounded, high, 1.0)
            start = len(self.sizes) + self.reals
            columns = slice(start, start + width)
            part = Part(
                space=box,
                columns=columns,
                offset=(high + low) / 2,
                scale=(high - low) / 2,
                is_bounded=bool(bounded.all()),
            )
            self.parts.append(part._replace(limits=part.bounds()))
            self.reals += width
        self._is_one_number = isinstance(space, spaces.Discrete)
        self._edges = np.cumsum(self.sizes)[:-1]

    def choose(
        self, outputs: Outputs, masks: np.ndarray | None, rng: np.random.Generator | None
    ) -> np.ndarray:
        """Sample, or take the likeliest action if there is no `rng`."""
        columns = []
        if self.sizes:
            scores = apply_masks(outputs["logits"], masks)
            if rng is not None:
                scores = scores + rng.gumbel(size=scores.shape)
            if self._is_one_number:
                return scores.argmax(1)
            columns.append(np.stack([part.argmax(1) for part in np.split(scores, self._edges, 1)], 1))
        if self.reals:
            reals = outputs["means"]
            if rng is not None:
                reals = reals + np.exp(outputs["log_stds"]) * rng.standard_normal(reals.shape, np.float32)
            columns.append(reals)
        return np.hstack(columns, dtype=np.float32) if len(columns) > 1 else columns[0]

    def log_probs(self, outputs: Outputs, masks: np.ndarray | None, actions: np.ndarray) -> np.ndarray:
        if self._is_one_number:  # The usual case, which is in every step, needs no splitting.
            logits = apply_masks(outputs["logits"], masks)
            return logits[np.arange(len(actions)), actions] - np.logaddexp.reduce(logits, 1)
        actions = actions.reshape(len(actions), len(self.sizes) + self.reals)
        total = np.zeros(len(actions), np.float32)
        parts = np.split(apply_masks(outputs["logits"], masks), self._edges, 1) if self.sizes else []
        for logits, chosen in zip(parts, actions.T):
            shifted = logits - logits.max(1, keepdims=True)
            total += shifted[np.arange(len(chosen)), chosen.astype(int)] - np.log(np.exp(shifted).sum(1))
        if self.reals:
            deviations = (actions[:, len(self.sizes) :] - outputs["means"]) * np.exp(-outputs["log_stds"])
            total += (-0.5 * deviations**2 - outputs["log_stds"] - LOG_ROOT_TAU).sum(1)
        return total

    def for_env(self, actions: np.ndarray) -> Any:
        if self._is_one_number and actions.dtype == self.parts[0].space.dtype and actions.ndim == 1:
            return actions + self.parts[0].offset
        actions = actions.reshape(len(actions), len(self.sizes) + self.reals)
        return self.layout.build([part.value(actions) for part in self.parts])


def squash(outputs: dict[str, Any], noise: Any, xp: Any) -> tuple[Any, Any]:
    """SAC's actions, which are the tanh of a Gaussian's sample, and their log-probabilities.

    `xp` is the module of the arrays.
    """
    raw = outputs["means"] + xp.exp(outputs["log_stds"]) * noise
    log_slopes = 2 * (math.log(2) - xp.logaddexp(raw, -raw))
    return xp.tanh(raw), (-0.5 * noise**2 - outputs["log_stds"] - LOG_ROOT_TAU - log_slopes).sum(1)
