"""Dividing a batch of actions among envs, each of which gets what `SyncVectorEnv` would give it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecrt.batching.arrays import is_tensor, to_numpy
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf, children


def checked_leaves(layout: Layout, actions: Any, n: int) -> list[Any]:
    """Return each leaf of a batch of actions as something that can be sliced, or raise."""
    parts = []
    for leaf, part in zip(layout.leaves, layout.split(actions)):
        if type(part) is np.ndarray and part.dtype.kind != "V":
            pass
        elif isinstance(leaf, ArrayLeaf) and hasattr(part, "__array__"):
            part = to_numpy(part)
        elif isinstance(leaf, ArrayLeaf) and isinstance(part, list | tuple):
            part = [to_numpy(each)[()] if is_tensor(each) else each for each in part]
        elif isinstance(part, str | dict | set | frozenset):
            raise TypeError(f"{leaf.name}: expected a list with one action for each env, got {part!r:.80}")
        try:
            if not isinstance(part, np.ndarray | list | tuple):
                part = list(part)
            count = len(part)
        except TypeError:
            raise TypeError(
                f"{leaf.name}: expected one action for each of {n} envs, got {part!r:.80}"
            ) from None
        if count != n:
            raise ValueError(f"{leaf.name}: expected {n} actions, one for each env, got {count}")
        parts.append(part)
    return parts


def unbatch(space: spaces.Space[Any], batch: Any, n: int) -> Sequence[Any]:
    """Return one sample for each row."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return batch
    keys = [key for key, _ in children(space)]
    parts = [unbatch(sub, batch[key], n) for key, sub in children(space)]
    rows = list(zip(*parts)) if parts else [()] * n
    return [dict(zip(keys, row)) for row in rows] if isinstance(space, spaces.Dict) else rows
