"""Checking that the envs' spaces agree, and batching them."""

from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import spaces
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from vecrt.batching.leaves import children

ObservationMode = str | tuple[spaces.Space[Any], spaces.Space[Any]]


def same_space(a: Any, b: Any) -> bool:
    """Equality that also holds between two processes' copies of a custom space with no `__eq__`."""
    if isinstance(a, spaces.Dict | spaces.Tuple) and type(a) is type(b):
        left, right = dict(children(a)), dict(children(b))
        return left.keys() == right.keys() and all(same_space(left[key], right[key]) for key in left)
    if type(a).__eq__ is object.__eq__:
        return (type(a).__qualname__, a.shape, a.dtype) == (type(b).__qualname__, b.shape, b.dtype)
    return a is b or bool(a == b)


class SpaceSharer:
    """Replaces a space by an equal one that it has seen, so that it is pickled and compared once."""

    _MOST_KEPT = 8

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def share(self, space: Any) -> Any:
        for kept in self._kept:
            if kept is space or (type(kept) is type(space) and same_space(kept, space)):
                return kept
        if len(self._kept) < self._MOST_KEPT:
            self._kept.append(space)
        return space


def _first_misfit(found: Sequence[Any], single: Any, fits: Callable[[Any, Any], bool]) -> int | None:
    checked = set()
    for index, space in enumerate(found):
        if id(space) not in checked and not fits(single, space):
            return index
        checked.add(id(space))
    return None


def _same_form(a: Any, b: Any) -> bool:
    return same_space(a, b) or is_space_dtype_shape_equiv(a, b)


def single_action_space(found: Sequence[Any], any_bounds: bool) -> spaces.Space[Any]:
    fits = _same_form if any_bounds else same_space
    index = _first_misfit(found, found[0], fits)
    if index is not None:
        raise RuntimeError(
            f"Some environments have an action space different from `{found[0]}`: "
            f"env {index} has `{found[index]}`. All action spaces must be equal, unless you pass "
            "pad=True."
        )
    return found[0]


def single_observation_space(found: Sequence[Any], mode: ObservationMode) -> spaces.Space[Any]:
    single = mode[1] if isinstance(mode, tuple) else found[0]
    if mode == "same":
        if (index := _first_misfit(found, single, same_space)) is not None:
            raise RuntimeError(
                "AsyncVectorEnv(..., observation_mode='same') however some of the sub-environments "
                f"observation spaces are not equivalent: env 0 has `{single}`, env {index} has "
                f"`{found[index]}`. If this is intentional, use `observation_mode='different'` instead, "
                "or pad=True if their shapes differ."
            )
    elif (index := _first_misfit(found, single, _same_form)) is not None:
        raise RuntimeError(
            "AsyncVectorEnv(..., observation_mode='different' or custom space) however the sub-environment's "
            f"observation spaces do not share a common shape and dtype: expected those of `{single}`, "
            f"env {index} has `{found[index]}`. To pad them to one shape, pass pad=True."
        )
    return single


def batched_observation_space(found: Sequence[Any], mode: ObservationMode) -> spaces.Space[Any]:
    if isinstance(mode, tuple):
        return mode[0]
    return batch_space(found[0], len(found)) if mode == "same" else batch_differing_spaces(list(found))
