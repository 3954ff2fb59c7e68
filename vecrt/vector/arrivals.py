"""Replies that have come, and whose rows have not been handed out yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecrt.batching.ragged import Codec
from vecrt.batching.records import Block, Group, read_blocks


@dataclass(slots=True)
class Arrival:
    """Rows of one lane's reply, with what came in its message.

    Attributes:
        pieces: For each ragged leaf, the values of `rows`.
        groups: The infos of `rows`, not yet read. Those of many arrivals are read together.
        blocks: After a split, the infos by the rows' numbers. They cover other rows too.
    """

    lane: int
    rows: np.ndarray
    pieces: Sequence[Any] = ()
    groups: Sequence[Group] = ()
    blocks: Sequence[Block] = ()

    def split(self, count: int, codecs: Sequence[Codec]) -> tuple["Arrival", "Arrival"]:
        """Return the first `count` rows, and the rest."""
        parts = []
        blocks = self.blocks or read_blocks(list(self.groups))
        for positions in (range(count), range(count, len(self.rows))):
            pieces = [codec.select(piece, list(positions)) for codec, piece in zip(codecs, self.pieces)]
            rows = self.rows[positions.start : positions.stop]
            parts.append(Arrival(self.lane, rows, pieces, blocks=blocks))
        return parts[0], parts[1]


def contents(arrivals: Sequence[Arrival], rows: np.ndarray, size: int) -> tuple[list[Any], list[Block]]:
    """The ragged leaves and the infos of a batch of these arrivals, on a board of `size` rows."""
    pieces = []
    groups: list[Group] = []
    blocks: list[Block] = []
    start = 0
    for arrival in arrivals:
        if arrival.pieces:
            pieces.append(arrival.pieces)
        groups += arrival.groups
        if arrival.blocks:
            blocks += _moved(arrival.blocks, arrival.rows, start, size)
        start += len(arrival.rows)
    if groups:
        blocks += _moved(read_blocks(groups), rows, 0, size)
    return pieces, blocks


def _moved(blocks: Sequence[Block], rows: np.ndarray, start: int, size: int) -> list[Block]:
    """The infos of `rows` alone, by their places in a batch in which they begin at `start`."""
    places = np.full(size, -1)
    places[rows] = np.arange(start, start + len(rows))
    moved = [block.renumber(places) for block in blocks]
    return [block for block in moved if len(block.envs)]
