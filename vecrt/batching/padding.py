"""One space that holds several, and the way of values into it and out of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from vecrt.batching.empty import empty_sample
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf, Path, children, describe
from vecrt.batching.masks import choices_of, has_choices, mask_width
from vecrt.batching.spaces import same_space

MASK, TASK, LABEL = "action_mask", "task", "label"

Space = spaces.Space[Any]


def covering_space(found: Sequence[Space], root: str, path: Path = (), is_partial: bool = False) -> Space:
    """The smallest space that holds all of `found`. `is_partial` says that some envs lack this part."""
    first: Any = found[0]
    for other in found:
        if _family(other) is not _family(first):
            raise TypeError(f"{describe(root, path)} cannot be padded: it is {first} and also {other}")
    if isinstance(first, spaces.Dict | spaces.Tuple):
        by_key: dict[Any, list[Space]] = {}
        for space in found:
            for key, part in children(space):  # type: ignore[arg-type]
                by_key.setdefault(key, []).append(part)
        parts = {
            key: covering_space(own, root, (*path, key), is_partial or len(own) < len(found))
            for key, own in by_key.items()
        }
        if isinstance(first, spaces.Dict):
            return spaces.Dict(list(parts.items()))
        return spaces.Tuple(parts.values())
    if isinstance(first, spaces.Box):
        return _covering_box(found, holds_zeros=root == "observation", is_partial=is_partial)
    if all(same_space(first, other) for other in found):
        return first
    if isinstance(first, spaces.MultiBinary):
        return spaces.MultiBinary(_largest_shape(found))
    if isinstance(first, spaces.Discrete | spaces.MultiDiscrete):
        return _covering_choices(found)
    other = next(other for other in found if not same_space(first, other))
    raise TypeError(f"{describe(root, path)} cannot be padded: it is {first} and also {other}")


def _family(space: Space) -> type:
    known = spaces.Dict, spaces.Tuple, spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
    return next((kind for kind in known if isinstance(space, kind)), Space)


def _largest_shape(found: Sequence[Any]) -> tuple[int, ...]:
    """A shape with fewer axes counts as ending in axes of length 1."""
    axes = max(len(space.shape) for space in found)
    shapes = [(*space.shape, *[1] * (axes - len(space.shape))) for space in found]
    return tuple(map(max, zip(*shapes)))


def _corner(shape: tuple[int, ...], axes: int) -> tuple[Any, ...]:
    """The index of the part of a padded array that has `shape`."""
    return (*[slice(length) for length in shape], *[0] * (axes - len(shape)), ...)


def _extremes(found: Sequence[Any], lows: Sequence[Any], highs: Sequence[Any], dtype: Any) -> tuple[Any, Any]:
    """For each element, the lowest and the highest bound of the spaces that have it, or else of any."""
    shape = _largest_shape(found)
    # A Box with no elements has no bounds.
    lowest = min((np.min(low) for low in lows if np.size(low)), default=0)
    highest = max((np.max(high) for high in highs if np.size(high)), default=0)
    low, high = np.full(shape, highest, dtype), np.full(shape, lowest, dtype)
    is_used = np.zeros(shape, np.bool_)
    for space, own_low, own_high in zip(found, lows, highs):
        corner = _corner(space.shape, len(shape))
        low[corner] = np.minimum(low[corner], own_low)
        high[corner] = np.maximum(high[corner], own_high)
        is_used[corner] = True
    low[~is_used], high[~is_used] = lowest, highest
    return low, high


def _covering_box(found: Sequence[Any], holds_zeros: bool, is_partial: bool) -> spaces.Box:
    dtype = np.result_type(*[space.dtype for space in found])
    low, high = _extremes(found, [space.low for space in found], [space.high for space in found], dtype)
    if holds_zeros:
        is_always_there = np.full(low.shape, not is_partial)
        for space in found:
            is_there = np.zeros(low.shape, np.bool_)
            is_there[_corner(space.shape, low.ndim)] = True
            is_always_there &= is_there
        zero = dtype.type(0)
        low = np.where(is_always_there, low, np.minimum(low, zero))
        high = np.where(is_always_there, high, np.maximum(high, zero))
    return spaces.Box(low, high, dtype=dtype.type)


def _covering_choices(found: Sequence[Any]) -> Space:
    counts, starts = zip(*[choices_of(space) or () for space in found])
    ends = [np.int64(start) + count for count, start in zip(counts, starts)]
    start, end = _extremes(found, starts, ends, np.int64)
    if isinstance(found[0], spaces.Discrete):
        return spaces.Discrete(int(end - start), start=int(start))
    return spaces.MultiDiscrete(end - start, start=start)


def _has_mask(space: Space) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def _without_mask(space: Any) -> Space:
    if not _has_mask(space):
        return space
    return spaces.Dict([(key, part) for key, part in children(space) if key != MASK])


def plan_padding(
    tasks: Sequence[tuple[Space, Space]], task_of_row: Sequence[int], label_of_row: tuple[int, ...] | None
) -> "PaddingPlan":
    observation_spaces, action_spaces = zip(*tasks)
    action_space = covering_space(action_spaces, "action")
    aligns_masks = len(tasks) > 1 and has_choices(action_space) and any(map(_has_mask, observation_spaces))
    if aligns_masks:
        rest: Any = covering_space(list(map(_without_mask, observation_spaces)), "observation")
        mask = spaces.Box(0, 1, (mask_width(action_space),), np.int8)
        observation_space: Space = spaces.Dict([*children(rest), (MASK, mask)])
    else:
        observation_space = covering_space(observation_spaces, "observation")
    return PaddingPlan(
        observation_space=observation_space,
        action_space=action_space,
        tasks=tuple(tasks),
        task_of_row=tuple(task_of_row),
        label_of_row=label_of_row,
        aligns_masks=aligns_masks,
    )


def with_label(space: Space, labels: int) -> spaces.Dict:
    """The space of observations that also have one of that many labels."""
    parts = children(space) if isinstance(space, spaces.Dict) else [("observation", space)]
    if LABEL in dict(parts):
        raise ValueError(f"the observation has a part named {LABEL!r}, so it cannot be given a label")
    return spaces.Dict([*parts, (LABEL, spaces.Discrete(labels))])


@dataclass(frozen=True)
class PaddingPlan:
    """Which spaces each row really has.

    Attributes:
        tasks: The distinct pairs of an observation space and an action space.
        task_of_row: Positions in `tasks`.
        label_of_row: What each row's observation has under "label", if it has that.
        aligns_masks: The observation's "action_mask" is laid out like the padded actions.
    """

    observation_space: Space  # Without the label.
    action_space: Space
    tasks: tuple[tuple[Space, Space], ...]
    task_of_row: tuple[int, ...]
    label_of_row: tuple[int, ...] | None
    aligns_masks: bool


def _filler(leaf: Any) -> Any:
    """What stands for a part that an env lacks."""
    if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
        return np.array(leaf.space.start, leaf.dtype)
    return empty_sample(leaf.space)


class Padding:
    """Between the spaces of one row and the padded ones.

    Attributes:
        mask: The actions that the row has.
    """

    def __init__(self, plan: PaddingPlan, task: int, label: int | None) -> None:
        observation_space, action_space = plan.tasks[task]
        self._task = task
        self._label = label
        self._aligns_masks = plan.aligns_masks
        self._observes_mask = plan.aligns_masks and _has_mask(observation_space)
        self._observations = Layout(
            _without_mask(observation_space) if plan.aligns_masks else observation_space
        )
        self._padded_observations = Layout(plan.observation_space)
        self._actions = Layout(action_space, "action")
        self._padded_actions = Layout(plan.action_space, "action")
        self._own_actions = {leaf.path: leaf for leaf in self._actions.leaves}
        self._own_places, self._unused_places = self._find_own_places()
        self.mask = self._make_mask()
        self._latest_mask = self.mask  # An info that has none leaves the last one in force.
        self._fillers = [_filler(leaf) for leaf in self._padded_observations.leaves]
        positions = {leaf.path: at for at, leaf in enumerate(self._padded_observations.leaves)}
        self._positions = [positions[leaf.path] for leaf in self._observations.leaves]

    def _find_own_places(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two sets of places in a padded mask, and set `_mask_width`.

        The first has the place of each entry of the row's own mask. The second has the first value of each
        choice that the row lacks: such a choice is dropped, so one legal value is enough.
        """
        own_places: dict[Path, list[int]] = {}
        unused: list[int] = []
        offset = 0
        for leaf in self._padded_actions.leaves:
            padded = choices_of(leaf.space)
            if padded is None:
                continue
            counts, starts = (np.broadcast_to(each, np.shape(padded[0])).astype(np.int64) for each in padded)
            firsts = offset + (counts.cumsum() - counts.ravel()).reshape(counts.shape)
            offset += int(counts.sum())
            is_unused = np.ones(counts.shape, np.bool_)
            own_leaf = self._own_actions.get(leaf.path)
            if own_leaf is not None and (own := choices_of(own_leaf.space)):
                own_counts, own_starts = own
                corner = _corner(np.shape(own_counts), counts.ndim)
                is_unused[corner] = False
                begins = firsts[corner] + np.int64(own_starts) - starts[corner]
                ranges = zip(np.ravel(begins).tolist(), np.ravel(own_counts).astype(np.int64).tolist())
                own_places[leaf.path] = [at for begin, count in ranges for at in range(begin, begin + count)]
            unused += firsts[is_unused].tolist()
        self._mask_width = offset
        places = [at for leaf in self._actions.leaves for at in own_places.get(leaf.path, [])]
        return np.array(places, np.intp), np.array(unused, np.intp)

    def _make_mask(self) -> np.ndarray:
        if self._mask_width:
            return self._padded_mask(True)
        parts = []  # There are only real numbers, so the mask has one entry for each number.
        for leaf in self._padded_actions.fixed:
            is_own = np.zeros(leaf.shape, np.bool_)
            parts.append(is_own)
            if own := self._own_actions.get(leaf.path):
                is_own[_corner(own.space.shape or (), is_own.ndim)] = True
        return np.concatenate([part.ravel() for part in parts]) if parts else np.zeros(0, np.bool_)

    def _padded_mask(self, own_mask: Any) -> np.ndarray:
        mask = np.zeros(self._mask_width, np.bool_)
        mask[self._unused_places] = True
        mask[self._own_places] = own_mask
        return mask

    def result(self, observation: Any, info: Any) -> tuple[Any, dict[Any, Any]]:
        info = self.info(info)  # First, since the padded observation may show its mask.
        return self._observation(observation), info

    def _observation(self, value: Any) -> Any:
        padded_leaves = self._padded_observations.leaves
        parts = list(self._fillers)
        mask = self._latest_mask
        if self._observes_mask:
            mask = self._with_own_mask(value[MASK])
            value = {key: part for key, part in value.items() if key != MASK}
        for leaf, position, part in zip(
            self._observations.leaves, self._positions, self._observations.split(value)
        ):
            padded = padded_leaves[position]
            if isinstance(leaf, ArrayLeaf) and isinstance(padded, ArrayLeaf):
                own = leaf.cast(part, leaf.shape)
                part = parts[position].astype(padded.dtype)
                part[_corner(leaf.shape, part.ndim)] = own
                if own.dtype.kind in "iu" and part.dtype.kind == "f" and (abs(own) > 2**53).any():
                    raise ValueError(f"{leaf.name}: padding would round {own!r:.60} to another env's floats")
            parts[position] = part
        observation = self._padded_observations.build(parts)
        if self._aligns_masks:
            observation[MASK] = mask.astype(np.int8)
        if self._label is None:
            return observation
        is_dict = isinstance(self._padded_observations.space, spaces.Dict)
        if is_dict:
            return {**observation, LABEL: self._label}
        return {"observation": observation, LABEL: self._label}

    def info(self, own: dict[Any, Any] | None) -> dict[Any, Any]:
        """With the mask and the task. An env's own mask is padded, and its own task gets another name."""
        info = dict(own or {})
        if TASK in info:
            info[f"own_{TASK}"] = info[TASK]
        info[TASK] = self._task
        if MASK in info:
            self._latest_mask = self._with_own_mask(info[MASK])
        info[MASK] = self._latest_mask
        return info

    def _with_own_mask(self, given: Any) -> np.ndarray:
        own = np.hstack(given) if isinstance(given, tuple) else np.ravel(given)
        width = len(self._own_places)
        if len(own) > width or not ((own == 0) | (own == 1)).all():
            raise ValueError(f"{MASK}: expected a mask of {width} actions, each 0 or 1, got {given!r:.80}")
        return self._padded_mask(np.pad(own.astype(np.bool_), (0, width - len(own))))

    def action(self, padded: Any) -> Any:
        """The row's own part of an action."""
        parts = self._padded_actions.split(padded)
        by_path = {leaf.path: (leaf, part) for leaf, part in zip(self._padded_actions.leaves, parts)}
        return self._actions.build([_own_part(leaf, *by_path[leaf.path]) for leaf in self._actions.leaves])


def _own_part(leaf: Any, padded_leaf: Any, value: Any) -> Any:
    if not isinstance(leaf, ArrayLeaf):
        return value
    if leaf.shape != padded_leaf.shape:
        if np.shape(value) != padded_leaf.shape:
            raise ValueError(
                f"{leaf.name}: expected the padded shape {padded_leaf.shape}, got {np.shape(value)}"
            )
        value = np.asarray(value)[_corner(leaf.shape, len(padded_leaf.shape))].copy()
    if choices := choices_of(leaf.space):
        counts, starts = choices
        if np.any(value < starts) or np.any(value >= starts + counts):
            raise ValueError(
                f"{leaf.name}: this env does not have the action {value}, since its own space is "
                f"{leaf.space}. infos[{MASK!r}] marks those that it has"
            )
    if leaf.dtype != padded_leaf.dtype:
        value = leaf.cast(value, leaf.shape)[()]
    return value
