"""Blocks of info records, batched in Gymnasium's layout: an array and a `_key` mask for each key."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecrt.batching.records import ARRAY, DICT, SCALAR, Block


def batch_infos(blocks: Sequence[Block], n: int) -> dict[Any, Any]:
    """Return what `SyncVectorEnv` would, except where it would lose a value."""
    holders: dict[Any, list[Block]] = {}
    if len(blocks) != 1:
        blocks = sorted(blocks, key=lambda block: block.envs[0])
    for block in blocks:
        for key in block.fields:
            holders.setdefault(key, []).append(block)
    infos: dict[Any, Any] = {}
    masks: dict[tuple[int, ...], np.ndarray] = {}
    for key, found in holders.items():
        infos[key] = _batch_values(key, found, n)
        identity = tuple(map(id, found))  # Keys that the same blocks hold have the same mask.
        mask = masks.get(identity)
        if mask is None:
            mask = masks[identity] = np.zeros(n, np.bool_)
            for block in found:
                mask[block.envs] = True
        infos.setdefault(f"_{key}", mask.copy())
    return infos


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
    is_exact = column.dtype.kind in "biufc" and np.array_equal(
        column.astype(object), np.array(values, object)
    )
    return column if is_exact or (column.dtype.kind == "f" and np.isnan(column).any()) else None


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
