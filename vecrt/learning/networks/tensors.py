"""From a vector env's batch to what a torch module takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from vecrt.batching.graphs import GraphBatch
from vecrt.batching.layout import Layout
from vecrt.batching.packing import GraphPacker
from vecrt.learning.storage import Storage


def as_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    array = np.asarray(array, order="C")
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())  # Ray's are read-only.
    return tensor if device.type == "cpu" else tensor.to(device)


def to_tensors(layout: Layout, batch: Any, device: torch.device) -> Any:
    """Arrays become tensors and graphs a torch-geometric `Batch`. Other leaves stay as they are."""
    parts = layout.split(batch)
    for position, (leaf, part) in enumerate(zip(layout.leaves, parts)):
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            parts[position] = as_tensor(part, device)
        elif isinstance(leaf.space, spaces.Graph):
            packed = part if isinstance(part, GraphBatch) else GraphPacker(leaf.space, leaf.name)(part)
            graphs = packed.to_pyg()
            parts[position] = graphs if device.type == "cpu" else graphs.to(device)
    return layout.build(parts)


def pool(items: torch.Tensor, owners: torch.Tensor, rows: int) -> torch.Tensor:
    """The mean and the maximum of each row's items, side by side; zero for a row that has none."""
    index = owners[:, None].expand_as(items)
    empty = items.new_zeros(rows, items.shape[1])
    return torch.cat(
        [empty.scatter_reduce(0, index, items, how, include_self=False) for how in ("mean", "amax")], 1
    )


class TensorStorage(Storage):
    module = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def put(self, array: np.ndarray) -> torch.Tensor:
        return as_tensor(array, self._device)

    def get(self, array: torch.Tensor) -> np.ndarray:
        return array.numpy(force=True)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> torch.Tensor:
        return torch.empty(shape, dtype=_torch_dtype(dtype), device=self._device)

    def cast(self, array: torch.Tensor, dtype: Any) -> torch.Tensor:
        return array.to(_torch_dtype(dtype))

    def read(self, numbers: Sequence[Any]) -> list[float]:
        tensors = [number for number in numbers if isinstance(number, torch.Tensor)]
        fetched = iter(torch.stack(tensors).tolist() if tensors else ())
        return [next(fetched) if isinstance(number, torch.Tensor) else float(number) for number in numbers]

    def free_bytes(self) -> int:
        if self._device.type != "cuda":
            return super().free_bytes()
        free, _total = torch.cuda.mem_get_info(self._device)
        return free


def _torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
