"""How each ragged leaf travels from a group of envs to its place in a batch."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import utils

from vecrt.batching.columns import Column, Encoder, decode, view
from vecrt.batching.graphs import GraphBatch
from vecrt.batching.leaves import RAGGED_SPACES, Leaf
from vecrt.batching.packing import GraphPacker

_graph_fields = attrgetter(*GraphBatch.__slots__)


class Codec:
    """Graph, Sequence, Text and OneOf values, and those of envs with no spaces, batched as a tuple."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf

    def encode(self, values: Sequence[Any], encoder: Encoder) -> Column:
        return encoder.column(values)

    def decode(self, column: Column, message: Any) -> Any:
        """Return a piece of a batch, indexed by env. It may refer to `message` until it is joined."""
        return decode(column, message)

    def select(self, piece: Any, positions: list[int]) -> Any:
        return [piece[position] for position in positions]

    def join(self, pieces: Sequence[Any]) -> Any:
        return tuple(chain.from_iterable(pieces))

    def batch(self, values: Sequence[Any]) -> Any:
        """Batch values that do not have to travel."""
        return self.join([values])


class CustomCodec(Codec):
    """The values of a space that vecrt does not know: pickled, and batched by Gymnasium's rules for it."""

    def encode(self, values: Sequence[Any], encoder: Encoder) -> Column:
        try:
            return encoder.pickled(values)
        except Exception as error:
            raise TypeError(f"{self.leaf.name} cannot be pickled: {error}") from error

    def join(self, pieces: Sequence[Any]) -> Any:
        items = super().join(pieces)
        out: Any = utils.create_empty_array(self.leaf.space, len(items))
        return utils.concatenate(self.leaf.space, items, out)


class PackedCodec(Codec):
    """Graphs that are packed where they are made, so that the caller joins one batch per group."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        assert isinstance(leaf.space, spaces.Graph)
        self._pack = GraphPacker(leaf.space, leaf.name)

    def encode(self, values: Sequence[Any], encoder: Encoder) -> Column:
        fields = _graph_fields(self._pack(values))
        # An array becomes a block, which is a tuple. Any other field becomes a column, marked by a list.
        return tuple(
            [
                encoder.block(field) if type(field) is np.ndarray else [encoder.column([field])]
                for field in fields
            ]
        )

    def decode(self, column: Column, message: Any) -> GraphBatch:
        fields = [
            view(field, message) if type(field) is tuple else decode(field[0], message, copy=False)[0]
            for field in column
        ]
        return GraphBatch(*fields)

    def select(self, piece: GraphBatch, positions: list[int]) -> GraphBatch:
        return piece[positions]

    def join(self, pieces: Sequence[GraphBatch]) -> GraphBatch:
        return GraphBatch.concatenate(pieces)

    def batch(self, values: Sequence[Any]) -> GraphBatch:
        return self._pack(values)


def codec_for(leaf: Leaf, packed: bool) -> Codec:
    if packed and isinstance(leaf.space, spaces.Graph):
        return PackedCodec(leaf)
    return Codec(leaf) if isinstance(leaf.space, RAGGED_SPACES) else CustomCodec(leaf)
