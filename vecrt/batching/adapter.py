"""Bounded writes into one slice of an array."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np


class WriteAdapter:
    """Writes into a flat array, a list or one row of a batch, from an offset.

    A write outside the slice or at a negative index raises `IndexError` and changes nothing.
    Slices are never clipped.
    """

    __slots__ = ("_array", "_flat", "_start", "_size")

    def __init__(self) -> None:
        self.set_target([])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no target, since each write is aimed anew."""
        return WriteAdapter, ()

    def set_target(
        self,
        array: np.ndarray | list[Any],
        offset: int = 0,
        batch_index: int | None = None,
        *,
        size: int | None = None,
    ) -> None:
        """Direct later writes to a slice of `array`.

        Args:
            array: The array or list to write into.
            offset: Where the slice starts on the last axis: a value of a vector, a channel of an image.
            batch_index: If given, the target is this row of `array`.
            size: The slice's length on the last axis. By default it runs to the end.

        Raises:
            IndexError: The row or the slice lies outside `array`.
        """
        if not isinstance(array, np.ndarray | list):
            raise TypeError(f"the target must be a NumPy array or a list, got {type(array).__name__}")
        target: Any = array
        if batch_index is not None:
            _check(batch_index, len(array), "batch_index")
            target = array[batch_index] if isinstance(array, list) else array[batch_index, ...]
        shape = (len(target),) if isinstance(target, list) else target.shape
        width = shape[-1] if shape else 1
        stop = width if size is None else offset + size
        if not 0 <= offset <= stop <= width:
            raise IndexError(f"offset {offset} and size {size} do not fit a target of shape {shape}")
        self._array: np.ndarray | None = None
        self._flat: Any = target
        self._start, self._size = offset, stop - offset
        if isinstance(target, list):
            return
        self._array = target[..., offset:stop] if shape else target
        if len(shape) != 1:
            # One index counts in row-major order: through the whole row, or through a bounded slice.
            if size is None:
                whole = target
            else:
                whole = self._array
                self._start = 0
            self._flat = whole.reshape(-1) if whole.flags.c_contiguous else whole.flat
            self._size = whole.size - self._start

    @property
    def array(self) -> np.ndarray:
        """The slice as a view, for code that draws into an array."""
        if self._array is None:
            raise TypeError("the target is a list, which takes one index and has no array view")
        return self._array

    def __setitem__(self, key: Any, value: Any) -> None:
        """`writer[i]`, `writer[a:b]`, `writer[h, w, c]` with indices or slices, or `writer[...]`."""
        if key is Ellipsis and self._array is not None:
            self._array[...] = value
        elif isinstance(key, tuple):
            array = self.array
            if len(key) != array.ndim:
                raise IndexError(f"{len(key)} indices for a target of shape {array.shape}")
            for axis, (index, size) in enumerate(zip(key, array.shape)):
                _check(index, size, f"axis {axis}: index")
            array[key] = value
        elif key is Ellipsis or isinstance(key, slice):
            key = slice(None) if key is Ellipsis else key
            _check(key, self._size, "index")
            start, stop, step = key.indices(self._size)
            if not isinstance(self._flat, np.ndarray):
                # A list would change its length, and a flat iterator would repeat or drop values.
                count = len(range(start, stop, step))
                value = np.broadcast_to(np.asarray(value, dtype=object), (count,)).tolist()
            self._flat[self._start + start : self._start + stop : step] = value
        else:
            _check(key, self._size, "index")
            self._flat[self._start + key] = value

    def add_range(self, values: Iterable[Any], write_offset: int = 0) -> None:
        """Write `values` from `offset + write_offset`. There is no cursor: each call starts there."""
        items = values.reshape(-1) if isinstance(values, np.ndarray) else list(values)
        self[write_offset : write_offset + len(items)] = items


def _check(index: Any, size: int, what: str) -> None:
    if isinstance(index, slice):
        start = 0 if index.start is None else index.start
        stop = size if index.stop is None else index.stop
        inside = 0 <= start <= stop <= size and (index.step is None or index.step > 0)
    else:
        inside = 0 <= operator.index(index) < size
    if not inside:
        raise IndexError(f"{what} {index} is outside a slice of size {size}")
