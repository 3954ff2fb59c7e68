"""Episode statistics in the infos, for batches that other libraries' wrappers cannot follow."""

from time import perf_counter

import numpy as np

from vecrt.acting.counting import EpisodeCounter
from vecrt.batching import events
from vecrt.batching.batch import Batch, row_numbers
from vecrt.batching.flags import FlagWriter


class EpisodeStatistics:
    """Adds `infos["episode"]`, as `RecordEpisodeStatistics` does. It must see every result."""

    def __init__(self, counter: EpisodeCounter, flags: FlagWriter, size: int) -> None:
        self._counter = counter
        self._flags = flags
        self._began = np.full(size, perf_counter())

    def add(self, batch: Batch) -> None:
        ended = batch.terminated | batch.truncated
        totals = self._counter.add(batch.rows, batch.rewards[None], ended[None], batch.events[None])
        rows, now, is_complete = row_numbers(batch.rows), perf_counter(), totals.is_complete[0]
        values = {"r": totals.returns[0], "l": totals.lengths[0], "t": now - self._began[rows]}
        for column in values.values():
            column[~is_complete] = 0
        self._flags.add(batch.infos, "episode", values, is_complete)
        self._began[rows[events.has(batch.events, events.FRESH)]] = now

    def stop_clocks(self) -> None:
        """Results have gone by unseen, so the seconds of the present episodes are not known."""
        self._began[:] = np.nan
