"""Replies that have come, and whose rows have not been handed out yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecrt.batching.ragged import Codec
from vecrt.batching.records import Block


@dataclass(slots=True)
class Arrival:
    """Rows of one lane's reply, with what came in its message.

    Attributes:
        pieces: For each ragged leaf, the values of `rows`.
        blocks: Infos, by the rows' numbers. They may cover other rows too.
    """

    lane: int
    rows: np.ndarray
    pieces: Sequence[Any] = ()
    blocks: Sequence[Block] = ()

    def split(self, count: int, codecs: Sequence[Codec]) -> tuple["Arrival", "Arrival"]:
        """Return the first `count` rows, and the rest."""
        parts = []
        for positions in (range(count), range(count, len(self.rows))):
            pieces = [codec.select(piece, list(positions)) for codec, piece in zip(codecs, self.pieces)]
            parts.append(Arrival(self.lane, self.rows[positions.start : positions.stop], pieces, self.blocks))
        return parts[0], parts[1]


def contents(arrivals: Sequence[Arrival], size: int) -> tuple[list[Sequence[Any]], list[Block]]:
    """The ragged leaves and the infos of a batch of these arrivals, on a board of `size` rows."""
    pieces, blocks, start = [], list[Block](), 0
    for arrival in arrivals:
        if arrival.pieces:
            pieces.append(arrival.pieces)
        if arrival.blocks:
            places = np.full(size, -1)
            places[arrival.rows] = np.arange(start, start + len(arrival.rows))
            moved = [block.renumber(places) for block in arrival.blocks]
            blocks += [block for block in moved if len(block.envs)]
        start += len(arrival.rows)
    return pieces, blocks
