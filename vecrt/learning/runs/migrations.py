"""Reading the `exact-resume.zip` of vecrt 0.2, whose pickles name two classes that are gone."""

import pickle
from typing import Any, NamedTuple

import numpy as np

from vecrt.acting.counting import EpisodeCounter
from vecrt.acting.state import Carried
from vecrt.batching import events
from vecrt.batching.batch import Batch


class View(NamedTuple):
    """Where a collector stood. `acting` is true for each row whose next action would be used."""

    observations: Any
    masks: np.ndarray | None
    acting: np.ndarray
    rebuilt: Any


class Tally:
    """Each row's episode so far. One whose start was not seen is not `whole`."""

    whole: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "vecrt.batching.rollouts" and name in ("View", "Tally"):
            return View if name == "View" else Tally
        return super().find_class(module, name)


def collector_transient(values: tuple[Any, ...], mask_key: str | None, has_agents: bool) -> tuple[Any, ...]:
    """Return a `Collector.transient` of any version in today's form."""
    if not isinstance(values[0], View):
        return values
    view, tally, starts, agents_carried = values
    size = len(starts)
    found = starts * np.uint8(events.FRESH | events.VOID) | ~view.acting * np.uint8(events.IDLE)
    no_flags = np.zeros(size, np.bool_)
    last = Batch(slice(0, size), view.observations, np.zeros(size), no_flags, no_flags, found, {})
    counter = EpisodeCounter(size, has_agents)
    counter.take_up(tally.returns, np.where(tally.whole, tally.lengths, np.nan))
    return last, counter, Carried(stale=no_flags.copy(), mask_key=mask_key, masks=view.masks), agents_carried
