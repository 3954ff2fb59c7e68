"""Messages of values that have no fixed size, laid out as columns.

A message is its array bytes, then a header that describes them, then the header's length. Values come
back as they were sent, down to their types and dtypes, because `SyncVectorEnv` does not cast ragged
leaves either. Only a type that no Gymnasium space produces is pickled.
"""

import marshal
import operator
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from vecrt.batching import pickling
from vecrt.batching.compiled import core

# A column describes a list of values. It is one of the kinds below, followed by that kind's fields.
Column = tuple[Any, ...]

_PLAIN, _ARRAYS, _SCALARS, _GRAPHS, _TUPLES, _LISTS, _DICTS, _MIXED, _PICKLED = range(9)
_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_ALIGNMENT = 16
_shape_of, _dtype_of, _size_of = map(operator.attrgetter, ("shape", "dtype", "nbytes"))


class Encoder:
    """Builds one message. It refers to the arrays it is given, so send it before they change."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._size = 0

    def finish(self, header: Any) -> list[Any]:
        """Return the message as buffers. `header` holds columns, in built-in containers and scalars."""
        text = marshal.dumps(header)
        return [*self._parts, text + len(text).to_bytes(8, "little")]

    def pickled(self, values: Sequence[Any]) -> Column:
        return _PICKLED, pickling.dumps(list(values))

    def column(self, values: Sequence[Any]) -> Column:
        """Add `values` to the message, and return their description for the header."""
        if core and (measured := core.measure(values)):
            return self._like_arrays(values, *measured)
        kinds = set(map(type, values))
        if kinds <= _PLAIN_TYPES:
            return _PLAIN, list(values)
        if len(kinds) > 1:
            return self._mixed(values, list(map(type, values)))
        kind = kinds.pop()
        if kind is np.ndarray:
            return self._arrays(values)
        if kind is GraphInstance:
            return _GRAPHS, [self.column(field) for field in zip(*values)]
        if kind is tuple or kind is list:
            items = self.column(list(chain.from_iterable(values)))
            return _TUPLES if kind is tuple else _LISTS, list(map(len, values)), items
        if kind is dict:
            return self._dicts(values)
        if issubclass(kind, np.generic) and np.dtype(kind).kind in "biufc":
            return _SCALARS, self._arrays([np.array(values, kind)])
        return self.pickled(values)

    def _arrays(self, values: Sequence[np.ndarray]) -> Column:
        first = values[0]
        dtype = first.dtype
        # Through sets, the loop is over the few shapes that occur and not over the arrays.
        forms = {(len(shape), shape[1:]) for shape in set(map(_shape_of, values))}
        if len(forms) > 1 or len(set(map(_dtype_of, values))) > 1:
            return self._mixed(values, [(value.dtype, value.ndim, value.shape[1:]) for value in values])
        if dtype.kind not in "biufc":
            return self.pickled(values)
        lengths = list(map(len, values)) if first.ndim else len(values)
        arrays = [np.asarray(value, order="C") for value in values]
        return self._like_arrays(arrays, lengths, sum(map(_size_of, values)))

    def _like_arrays(self, arrays: Sequence[np.ndarray], lengths: list[int] | int, size: int) -> Column:
        self._parts += arrays
        return _ARRAYS, arrays[0].dtype.str, arrays[0].shape[1:], lengths, self._advance(size)

    def block(self, array: np.ndarray) -> Column:
        """Add one array of numbers, several times as fast as `column` does. `view` reads it."""
        self._parts.append(np.ascontiguousarray(array))
        return array.shape, array.dtype.str, self._advance(array.nbytes)

    def _advance(self, size: int) -> int:
        """Count the `size` bytes that were just added, and return where they start."""
        start = self._size
        if padding := -size % _ALIGNMENT:
            self._parts.append(bytes(padding))
        self._size += size + padding
        return start

    def _dicts(self, values: Sequence[dict[Any, Any]]) -> Column:
        keys = list(map(tuple, values))
        if keys.count(keys[0]) != len(keys):
            return self._mixed(values, keys)
        fields = [self.column([value[key] for value in values]) for key in keys[0]]
        return _DICTS, len(values), self.column(keys[0]), fields

    def _mixed(self, values: Sequence[Any], forms: Sequence[Any]) -> Column:
        """Make one column for each distinct form. A value's tag is the number of its column."""
        numbers = {form: number for number, form in enumerate(dict.fromkeys(forms))}
        tags = [numbers[form] for form in forms]
        groups: list[list[Any]] = [[] for _ in numbers]
        for tag, value in zip(tags, values):
            groups[tag].append(value)
        return _MIXED, tags, [self.column(group) for group in groups]


def read_header(message: Any) -> Any:
    size = int.from_bytes(message[-8:], "little")
    return marshal.loads(message[-8 - size : -8])


def view(block: Column, message: Any) -> np.ndarray:
    shape, dtype, start = block
    return np.ndarray(shape, dtype, message, start)


def decode(column: Column, message: Any, copy: bool = True) -> list[Any]:
    """Return a column's values. Without `copy`, its arrays are views of `message`."""
    kind = column[0]
    if kind == _ARRAYS:
        _, dtype, tail, lengths, start = column
        are_scalars = isinstance(lengths, int)  # Arrays with no axes have a count in place of lengths.
        block = np.ndarray((lengths if are_scalars else sum(lengths), *tail), dtype, message, start)
        if copy:
            block = block.copy()
        if are_scalars:
            return [block[index, ...] for index in range(lengths)]
        if core and (arrays := core.cut(block, lengths)):
            return arrays
        return _cut(block, lengths)
    if kind == _GRAPHS:
        fields = [decode(field, message, copy) for field in column[1]]
        # Three times as fast as the named tuple's own constructor.
        return list(map(tuple.__new__, repeat(GraphInstance), zip(*fields)))
    if kind == _PLAIN:
        return column[1]
    if kind == _SCALARS:
        return list(decode(column[1], message, copy=False)[0])
    if kind == _TUPLES or kind == _LISTS:
        _, lengths, items = column
        lists = _cut(decode(items, message, copy), lengths)
        return lists if kind == _LISTS else list(map(tuple, lists))
    if kind == _DICTS:
        _, count, key_column, field_columns = column
        keys = decode(key_column, message)
        fields = [decode(field, message, copy) for field in field_columns]
        rows: Iterator[tuple[Any, ...]] = zip(*fields) if keys else repeat((), count)
        return [dict(zip(keys, row)) for row in rows]
    if kind == _MIXED:
        _, tags, group_columns = column
        groups = [iter(decode(group, message, copy)) for group in group_columns]
        return [next(groups[tag]) for tag in tags]
    return pickling.loads(column[1])


def _cut(items: Any, lengths: list[int]) -> list[Any]:
    """Cut `items` into consecutive slices of the given lengths."""
    stop = 0
    return [items[stop : (stop := stop + length)] for length in lengths]
