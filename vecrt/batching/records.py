"""Infos as binary records. Infos with the same keys and types share a form, which is pickled only once."""

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from vecrt.batching import pickling

# A form has one (key, kind, detail) field per item. The detail is a scalar's type, an array's dtype and
# shape, or a dict's form.
SCALAR, ARRAY, DICT, OBJECT = range(4)
Form = tuple[tuple[Any, int, Any], ...]
Record = tuple[int, bytes, bytes, list[bytes] | None]  # env, pickled form, numbers, pickled objects
Group = tuple[bytes, bytes, list[Any]]  # The records of one form, joined.

_STRUCT_CODES: dict[type, str] = {
    **{int: "q", float: "d", bool: "?", np.bool_: "?", np.float32: "f", np.float64: "d"},
    **{np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q"},
    **{np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q"},
}
_pack_env = struct.Struct("=q").pack
_CACHED_FORMS = 1024  # Bounded, since keys and shapes may differ in every step.


class InfoWriter:
    """Collects the infos of one step. Each is copied when it is added, so an env may reuse its dict."""

    # By the keys and types of a flat info: its pickled form, and the function that packs its values.
    _flat: ClassVar[dict[tuple[Any, ...], tuple[bytes, Any]]] = {}

    def __init__(self) -> None:
        self.records: list[Record] = []

    def add(self, env: int, info: dict[Any, Any]) -> None:
        values = info.values()
        signature = (*info, *map(type, values))
        known = self._flat.get(signature)
        if known is not None:
            # A flat dict of numbers, as MuJoCo and Atari send, costs one call into C.
            pickled, pack = known
            try:
                self.records.append((env, pickled, pack(env, *values), None))
                return
            except struct.error:
                pass  # An int beyond 64 bits becomes an object below.
        numbers = [_pack_env(env)]
        objects: list[bytes] = []
        form = _flatten(info, numbers, objects, "info")
        pickled = _pickle_form(form)
        self.records.append((env, pickled, b"".join(numbers), objects))
        if all(kind == SCALAR and detail in _STRUCT_CODES for _, kind, detail in form):
            if len(self._flat) >= _CACHED_FORMS:
                self._flat.clear()
            codes = "".join(_STRUCT_CODES[detail] for _, _, detail in form)
            self._flat[signature] = pickled, struct.Struct("=q" + codes).pack

    def add_batch(self, rows: np.ndarray, infos: dict[Any, Any], path: tuple[Any, ...] = ()) -> None:
        """Add infos that are in Gymnasium's layout already, with one block for each key of numbers."""
        for key, values in infos.items():
            if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
                continue
            mask = infos.get(f"_{key}", np.ones(len(rows), np.bool_))
            if not mask.any():
                continue
            is_column = isinstance(values, np.ndarray) and values.shape[:1] == rows.shape
            if isinstance(values, dict):
                self._add_block(rows[mask], path, (key, DICT, ()), [])
                self.add_batch(rows, values, (*path, key))
            elif is_column and values.dtype.kind in "biufc" and key != "final_obs":
                field = key, ARRAY, (values.dtype, values.shape[1:])
                self._add_block(rows[mask], path, field, [values[mask]])
            else:
                for position in mask.nonzero()[0]:
                    info = {key: values[position] if is_column else values}
                    for name in reversed(path):
                        info = {name: info}
                    self.add(int(rows[position]), info)

    def _add_block(
        self, rows: np.ndarray, path: tuple[Any, ...], field: Any, columns: list[np.ndarray]
    ) -> None:
        for name in reversed(path):
            field = name, DICT, (field,)
        form = _pickle_form((field,))
        block = np.empty(len(rows), compile_form(form)[1])
        for name, column in zip(block.dtype.names or (), [rows, *columns]):
            block[name] = column
        self.records.append((int(rows[0]), form, block.tobytes(), None))

    def discard(self, rows: slice) -> None:
        """Forget what was added for these rows."""
        self.records = [record for record in self.records if not rows.start <= record[0] < rows.stop]

    def finish(self) -> list[Group]:
        """Return the records joined by form, as built-in values, and start afresh."""
        records, self.records = self.records, []
        groups: dict[bytes, tuple[list[bytes], list[Any]]] = {}
        for _, form, numbers, objects in records:
            if form not in groups:
                groups[form] = [], []
            all_numbers, all_objects = groups[form]
            all_numbers.append(numbers)
            if objects:
                all_objects.append(objects)
        return [(form, b"".join(numbers), objects) for form, (numbers, objects) in groups.items()]


def renumbered(records: Sequence[Record], shift: int) -> list[Record]:
    """Return the same infos, for the rows that lie `shift` further on."""
    moved: list[Record] = []
    for row, form, numbers, objects in records:
        block = np.frombuffer(numbers, compile_form(form)[1]).copy()
        block["env"] += shift
        moved.append((row + shift, form, block.tobytes(), objects))
    return moved


def _flatten(info: dict[Any, Any], numbers: list[bytes], objects: list[bytes], name: str) -> Form:
    form: list[tuple[Any, int, Any]] = []
    for key, value in info.items():
        kind = type(value)
        if key != "final_obs":  # Gymnasium never batches that one.
            if isinstance(value, dict):
                form.append((key, DICT, _flatten(value, numbers, objects, f"{name}[{key!r}]")))
                continue
            if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                form.append((key, ARRAY, (value.dtype, value.shape)))
                numbers.append(np.asarray(value).tobytes())
                continue
            if kind in _STRUCT_CODES or isinstance(value, np.inexact | np.longlong | np.ulonglong):
                if kind is not int or -(2**63) <= value < 2**63:
                    form.append((key, SCALAR, kind))
                    numbers.append(np.array(value, kind).tobytes())
                    continue
        form.append((key, OBJECT, None))
        try:
            objects.append(pickling.dumps_reply(value))
        except Exception as error:
            raise TypeError(f"{name}[{key!r}] cannot be pickled: {error}") from error
    return tuple(form)


@functools.lru_cache(_CACHED_FORMS)
def _pickle_form(form: Form) -> bytes:
    return pickling.dumps_reply(form)


class Block(NamedTuple):
    """Records of one form. `fields` has, for each key, its kind, its detail and where its values are."""

    fields: dict[Any, tuple[int, Any, Any]]
    envs: np.ndarray
    numbers: np.ndarray
    objects: list[list[bytes]]

    def values(self, key: Any) -> list[Any]:
        """The values under `key`, one per record, as they were sent."""
        kind, detail, place = self.fields[key]
        if kind == DICT:
            return self._replace(fields=place).dicts()
        if kind == OBJECT:
            return [_load_object(key, objects[place]) for objects in self.objects]
        column = self.numbers[place]
        if kind == ARRAY:
            return [column[index, ...].copy() for index in range(len(column))]
        return list(column) if issubclass(detail, np.generic) else column.tolist()

    def dicts(self) -> list[dict[Any, Any]]:
        columns = {key: self.values(key) for key in self.fields}
        return [{key: column[index] for key, column in columns.items()} for index in range(len(self.envs))]

    def renumber(self, positions: np.ndarray) -> "Block":
        """Move env `i` to `positions[i]`, and drop it if that is negative."""
        envs = positions[self.envs]
        kept = (envs >= 0).nonzero()[0]
        objects = [self.objects[index] for index in kept] if self.objects else []
        return Block(self.fields, envs[kept], self.numbers[kept], objects)


# A flat info of numbers, as the compiled core writes it to the board. Each key is the character of its
# type, its text and a zero byte.
SHARED_INFO = np.dtype([("size", np.int64), ("keys", np.uint8, 248), ("values", np.uint8, (16, 8))])
_PYTHON_TYPES: dict[str, type] = {"x": int, "y": float, "z": bool}


def read_shared(infos: np.ndarray) -> list[Block]:
    """Read one `SHARED_INFO` for each row of a batch, as one block per form."""
    by_keys: dict[bytes, list[int]] = {}
    keys = infos["keys"]
    for row, size in enumerate(infos["size"].tolist()):
        if size:
            by_keys.setdefault(keys[row, :size].tobytes(), []).append(row)
    blocks = []
    for text, rows in by_keys.items():
        fields, dtype = _shared_form(text)
        blocks.append(Block(fields, np.array(rows), infos[rows].view(dtype), []))
    return blocks


@functools.lru_cache(_CACHED_FORMS)
def _shared_form(text: bytes) -> tuple[dict[Any, Any], np.dtype[Any]]:
    items = text[:-1].decode().split("\0")
    kinds = [_PYTHON_TYPES.get(item[0]) or np.dtype(item[0]).type for item in items]
    names = [f"c{position}" for position in range(len(items))]
    start = SHARED_INFO.itemsize - SHARED_INFO["values"].itemsize
    offsets = list(range(start, start + 8 * len(items), 8))
    dtype = np.dtype({"names": names, "formats": kinds, "offsets": offsets, "itemsize": SHARED_INFO.itemsize})
    return {item[1:]: (SCALAR, kind, name) for item, kind, name in zip(items, kinds, names)}, dtype


def _load_object(key: Any, pickled: bytes) -> Any:
    try:
        return pickling.loads(pickled)
    except Exception as error:
        raise TypeError(f"the info under {key!r} cannot be unpickled: {error}") from error


def read_blocks(groups: list[Group]) -> list[Block]:
    """Read what one or more writers finished, as one block per form."""
    by_form: dict[bytes, tuple[list[bytes], list[Any]]] = {}
    for form, numbers, objects in groups:
        if form not in by_form:
            by_form[form] = [], []
        all_numbers, all_objects = by_form[form]
        all_numbers.append(numbers)
        all_objects.extend(objects)
    blocks = []
    for form, (chunks, objects) in by_form.items():
        fields, dtype = compile_form(form)
        records = np.frombuffer(b"".join(chunks), dtype)
        blocks.append(Block(fields, records["env"], records, objects))
    return blocks


@functools.lru_cache(_CACHED_FORMS)
def compile_form(pickled: bytes) -> tuple[dict[Any, Any], np.dtype[Any]]:
    """Return a `Block`'s fields, and the dtype of its records."""
    columns: list[Any] = [("env", np.int64)]
    objects = 0

    def place(form: Form) -> Iterator[tuple[Any, Any]]:
        nonlocal objects
        for key, kind, detail in form:
            if kind == DICT:
                yield key, (kind, None, dict(place(detail)))
            elif kind == OBJECT:
                yield key, (kind, None, objects)
                objects += 1
            else:
                name = f"c{len(columns)}"
                columns.append((name, *detail) if kind == ARRAY else (name, detail))
                yield key, (kind, detail, name)

    return dict(place(pickling.loads(pickled))), np.dtype(columns)
