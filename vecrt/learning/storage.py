"""Where a learner keeps its samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf
from vecrt.system import native


class Storage:
    """NumPy's arrays. An `Architecture` may have a subclass for its own, such as tensors on a GPU.

    Attributes:
        module: It has `where`, `concatenate`, `tanh`, `exp`, `clip`, `amin` and the like for those arrays.
    """

    module: Any = np

    def put(self, array: np.ndarray) -> Any:
        """Turn a NumPy array into one of this storage. The result may share the memory of `array`."""
        return array

    def get(self, array: Any) -> np.ndarray:
        """Turn an array of this storage into a NumPy array, which may share its memory."""
        return array

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return an uninitialized array of this storage. `dtype` is NumPy's."""
        return np.empty(shape, dtype)

    def cast(self, array: Any, dtype: Any) -> Any:
        """Return `array` with the NumPy `dtype`, without a copy if it has that already."""
        return array.astype(dtype, copy=False)

    def read(self, numbers: Sequence[Any]) -> list[float]:
        """Fetch many single numbers at once."""
        return [float(number) for number in numbers]

    def free_bytes(self) -> int:
        """Return how much memory is free where this storage keeps its arrays."""
        return native.usable_memory()

    def put_batch(self, layout: Layout, batch: Any) -> Any:
        """`put` each array of a batch. Leaves that have no fixed size stay as they are."""
        pairs = zip(layout.leaves, layout.split(batch))
        return layout.build([self.put(part) if isinstance(leaf, ArrayLeaf) else part for leaf, part in pairs])
