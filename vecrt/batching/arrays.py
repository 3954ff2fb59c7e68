"""The few things that vecrt does alike to NumPy arrays and to tensors, without importing torch."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def to_numpy(value: Any) -> np.ndarray:
    """A tensor of any framework and device. NumPy has no bfloat16, which float32 holds exactly."""
    if type(value) is np.ndarray and value.dtype.kind != "V":
        return value
    is_short = "bfloat16" in str(getattr(value, "dtype", ""))
    if is_tensor(value):
        value = (value.float() if is_short else value).detach().cpu()
    return np.asarray(value, np.float32 if is_short else None)


def copy_of(array: Any) -> Any:
    return array.detach().clone() if is_tensor(array) else array.copy()


def converted_like(array: Any, model: Any) -> Any:
    """Return `array` as a tensor on the device of `model` if that is one, and otherwise for NumPy."""
    if not is_tensor(model):
        return to_numpy(array)
    return sys.modules["torch"].as_tensor(array, device=model.device).detach()


def widened(array: Any, other: Any) -> Any:
    """Return `array` in a dtype that also holds the values of `other`. It is not copied if it has one."""
    if is_tensor(array):
        return array.to(sys.modules["torch"].promote_types(array.dtype, other.dtype))
    return array.astype(np.promote_types(array.dtype, other.dtype), copy=False)


def concatenated(*parts: Any) -> Any:
    if is_tensor(parts[0]):
        return sys.modules["torch"].cat(parts)
    return np.concatenate(parts)


def map_tree(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the leaves of values that are nested alike in dicts, tuples and lists."""
    first = trees[0]
    if isinstance(first, dict):
        if any(not isinstance(tree, dict) or tree.keys() != first.keys() for tree in trees):
            raise ValueError(f"expected a dict with the keys {list(first)}")
        return {key: map_tree(function, *[tree[key] for tree in trees]) for key in first}
    if isinstance(first, tuple | list):
        if any(not isinstance(tree, tuple | list) or len(tree) != len(first) for tree in trees):
            raise ValueError(f"expected a tuple of {len(first)}")
        parts = [map_tree(function, *items) for items in zip(*trees)]
        return first._make(parts) if hasattr(first, "_make") else type(first)(parts)
    return None if first is None else function(*trees)
