"""The plain way from arrays to tensors, which is the same for every device."""

import dataclasses
from typing import Any

import numpy as np
import torch

from vecrt.batching.arrays import map_tree
from vecrt.batching.graphs import GraphBatch
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf
from vecrt.batching.rollouts import Rollout
from vecrt.board.board import Board
from vecrt.tensors.pinned import PinnedBoard

_STAY_AS_THEY_ARE = ("observations", "episode_returns", "episode_lengths", "episode_rows", "infos")


class Device:
    """On the CPU a tensor shares the memory of its array."""

    def __init__(self, name: str) -> None:
        try:
            self.device = torch.empty(0, device=name).device  # "cuda" becomes the present GPU, for good.
        except (AssertionError, RuntimeError) as error:
            raise ValueError(f"`device` is {name!r}, which torch cannot use here: {error}") from error
        self.name = name
        self.is_gpu = self.device.type != "cpu"

    def pin(self, board: Board) -> PinnedBoard:
        return PinnedBoard(board.buffer, board.leaves, self.device)

    def tensor(self, array: Any) -> Any:
        """An array of anything but numbers stays as it is."""
        if not isinstance(array, torch.Tensor):
            array = np.asarray(array)
            if array.dtype.kind not in "biufc":
                return array
            if not (array.flags.c_contiguous and array.flags.writeable):
                array = array.copy()
            array = torch.from_numpy(array)
        return array if array.device == self.device else array.to(self.device)

    def tree(self, values: Any) -> Any:
        return map_tree(self.tensor, values)

    def observations(self, layout: Layout, batch: Any) -> Any:
        """Array leaves become tensors, and packed graphs a torch-geometric `Batch`."""
        parts = layout.split(batch)
        for position, leaf in enumerate(layout.leaves):
            if isinstance(leaf, ArrayLeaf):
                parts[position] = self.tensor(parts[position])
            elif isinstance(parts[position], GraphBatch):
                graphs = parts[position].to_pyg()
                parts[position] = graphs.to(self.device) if self.is_gpu else graphs
        return layout.build(parts)

    def rollout(self, layout: Layout, rollout: Rollout) -> Rollout:
        names = [field.name for field in dataclasses.fields(rollout) if field.name not in _STAY_AS_THEY_ARE]
        fields = {name: self.tree(getattr(rollout, name)) for name in names}
        return dataclasses.replace(
            rollout, observations=self.observations(layout, rollout.observations), **fields
        )
