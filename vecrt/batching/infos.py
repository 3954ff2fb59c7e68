"""Blocks of info records, batched in Gymnasium's layout: an array and a `_key` mask for each key."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecrt.batching.records import ARRAY, DICT, SCALAR, Block, Group, compile_form, read_blocks


def batch_infos(blocks: Sequence[Block], n: int) -> dict[Any, Any]:
    """Return what `SyncVectorEnv` would, except where it would lose a value."""
    holders: dict[Any, list[Block]] = {}
    for block in blocks if len(blocks) == 1 else sorted(blocks, key=lambda block: block.envs[0]):
        for key in block.fields:
            holders.setdefault(key, []).append(block)
    infos: dict[Any, Any] = {}
    masks: dict[tuple[int, ...], np.ndarray] = {}
    for key, found in holders.items():
        infos[key] = _batch_values(key, found, n)
        mask = masks.get(identity := tuple(map(id, found)))
        if mask is None:
            mask = masks[identity] = np.zeros(n, np.bool_)
            for block in found:
                mask[block.envs] = True
        infos.setdefault(f"_{key}", mask.copy())
    return infos


def batch_records(groups: list[Group], n: int) -> dict[Any, Any]:
    """`batch_infos` of what writers have finished."""
    forms, numbers, _ = zip(*groups)
    plain = _plain_batcher(forms[0], n) if forms.count(forms[0]) == len(forms) else None
    return (plain and plain(b"".join(numbers))) or batch_infos(read_blocks(groups), n)


@functools.lru_cache(64)
def _plain_batcher(form: bytes, n: int) -> Callable[[bytes], dict[Any, Any] | None] | None:
    """For the usual step, in which every env sends one record of the same numbers."""
    fields, dtype = compile_form(form)
    for key, (kind, detail, _) in fields.items():
        if kind not in (SCALAR, ARRAY) or detail is np.bool_ or f"_{key}" in fields:
            return None
    columns = [(key, f"_{key}", place) for key, (_, _, place) in fields.items()]
    every_env, new_mask = np.arange(n, dtype=np.int64).tobytes(), np.ones(n, np.bool_).copy

    def batch(numbers: bytes) -> dict[Any, Any] | None:
        records = np.frombuffer(numbers, dtype)
        if records["env"].tobytes() != every_env:
            return None
        infos = {}
        for key, mask_key, place in columns:
            infos[key] = records[place].copy()
            infos[mask_key] = new_mask()
        return infos

    return batch


def list_infos(blocks: Sequence[Block], n: int) -> list[dict[Any, Any]]:
    """Return one dict per env, with the values as they were sent."""
    infos: list[dict[Any, Any]] = [{} for _ in range(n)]
    for block in blocks:
        for env, info in zip(block.envs.tolist(), block.dicts()):
            infos[env].update(info)
    return infos


def _batch_values(key: Any, blocks: list[Block], n: int) -> Any:
    kind, detail, _ = blocks[0].fields[key]
    if kind == DICT and all(block.fields[key][0] == DICT for block in blocks):
        return batch_infos([block._replace(fields=block.fields[key][2]) for block in blocks], n)
    # Gymnasium boxes `np.bool_`, which is no `np.number`.
    if (kind == SCALAR or kind == ARRAY) and detail is not np.bool_:
        columns = [column for block in blocks if (column := _as_numbers(block, key)) is not None]
        dtype = _common_dtype(columns) if len(columns) == len(blocks) else None
        if dtype is not None:
            batch = np.zeros((n, *columns[0].shape[1:]), dtype)
            for block, column in zip(blocks, columns):
                batch[block.envs] = column
            return batch
    pairs = [pair for block in blocks for pair in zip(block.envs.tolist(), block.values(key))]
    if key != "final_obs" and _are_like_arrays([value for _, value in pairs]):
        batch = np.zeros((n, *pairs[0][1].shape), np.result_type(*{value.dtype for _, value in pairs}))
        for env, value in pairs:
            batch[env, ...] = value
        return batch
    batch = np.full(n, None, object)
    for env, value in pairs:
        batch[env] = value
    return batch


def _as_numbers(block: Block, key: Any) -> np.ndarray | None:
    """Gymnasium also stores a list or an `IntEnum` in the array that the first env's numbers began."""
    kind, _, place = block.fields[key]
    if kind == SCALAR or kind == ARRAY:
        return block.numbers[place]
    values = block.values(key)
    if not all(isinstance(value, int | float | list | tuple) for value in values):
        return None
    try:
        column = np.array(values)
    except ValueError:
        return None
    return column if column.dtype.kind in "biufc" else None


def _common_dtype(columns: list[np.ndarray]) -> np.dtype[Any] | None:
    """The first env's dtype, as in Gymnasium, if every value survives it; else a wider one, or None."""
    first = columns[0]
    if len(columns) == 1:
        return first.dtype
    if any(column.shape[1:] != first.shape[1:] for column in columns):
        return None
    for dtype in (first.dtype, np.result_type(*columns)):
        if all(column.dtype == dtype or _survives(column, dtype) for column in columns):
            return dtype
    return None


def _survives(column: np.ndarray, dtype: np.dtype[Any]) -> bool:
    with warnings.catch_warnings(action="ignore"):
        cast = column.astype(dtype)
        back = cast.astype(column.dtype)
    return np.array_equal(cast, column, equal_nan=True) and np.array_equal(back, column, equal_nan=True)


def _are_like_arrays(values: list[Any]) -> bool:
    """Whether these are arrays of strings, dates or objects that Gymnasium stacks."""
    first = values[0]
    return all(
        isinstance(value, np.ndarray)
        and value.shape == first.shape
        and value.dtype.kind == first.dtype.kind
        and value.dtype.kind not in "biufc"
        for value in values
    )
