"""The arrays that a rollout is written into, step by step."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from vecrt.batching import arrays
from vecrt.batching.batch import RowIndex, row_numbers

Allocate = Callable[[Hashable, tuple[int, ...], Any], np.ndarray]
Key = tuple[Any, ...]  # What is recorded, such as ("rewards",) or ("extras", "log_probs").


class Piece(NamedTuple):
    """Values of some rows that fit no array. `steps` is one number for all of them, or one for each."""

    key: Key
    steps: int | np.ndarray
    rows: np.ndarray
    values: Any


def _in_own_memory(key: Hashable, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.empty(shape, dtype)


class Recording:
    """The results of `size` rows at the times 0 to `steps`, and the actions taken at those times.

    Attributes:
        columns: Arrays or tensors of shape (steps + 1, size, ...). Each is made at its first use, by
            `allocate` if it is an array. Those of the observations have `spare` more steps.
        pieces: All else: ragged leaves, final observations, infos and objects.
    """

    def __init__(self, steps: int, size: int, spare: int = 0, allocate: Allocate = _in_own_memory) -> None:
        self.steps = steps
        self.size = size
        self.columns: dict[Key, Any] = {}
        self.pieces: list[Piece] = []
        self._spare = spare
        self._allocate = allocate

    def write(self, key: Key, steps: int | slice | np.ndarray, rows: RowIndex, values: Any) -> None:
        """Copy one entry of `values` for each of `rows`."""
        column = self.columns.get(key)
        if column is None or column.dtype != values.dtype or column.shape[2:] != values.shape[1:]:
            column = self.column_for(key, values)
            values = arrays.widened(arrays.converted_like(values, column), column)
        column[steps, rows] = values

    def column_for(self, key: Key, values: Any) -> Any:
        """Return the column `key`, made or widened so that it can hold the rows of `values`."""
        old = self.columns.get(key)
        if old is not None:
            if tuple(old.shape[2:]) != tuple(values.shape[1:]):
                raise ValueError(
                    f"{_describe(key)} changed in shape within a rollout, from {tuple(old.shape[2:])} to "
                    f"{tuple(values.shape[1:])} for each row"
                )
            values = arrays.widened(old[0, :0], arrays.converted_like(values, old))
            if values.dtype == old.dtype:
                return old
        length = self.steps + 1 + (self._spare if key[0] == "observations" else 0)
        shape = (length, self.size, *values.shape[1:])
        column = (
            values.new_empty(shape) if arrays.is_tensor(values) else self._allocate(key, shape, values.dtype)
        )
        if old is not None:
            with np.errstate(invalid="ignore"):  # Its later steps hold anything.
                column[...] = old
        self.columns[key] = column
        return column

    def keep(self, key: Key, steps: int | np.ndarray, rows: RowIndex, values: Any) -> None:
        """Add a piece. `values` is not copied."""
        self.pieces.append(Piece(key, steps, row_numbers(rows), values))


def _describe(key: Key) -> str:
    if key[0] == "extras":
        return f"the policy's extras[{key[1]!r}]"
    return "the policy's actions" if key[0] == "actions" else f"the {key[0]}"
