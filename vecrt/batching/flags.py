"""Copies of vecrt's own flags, in the infos that the user gets."""

from typing import Any

import numpy as np

from vecrt.batching import events
from vecrt.batching.batch import Batch

_AGENT_FLAGS = ("alive", "terminated", "truncated")
FLAG_NAMES = ("restarted", "autoreset", *_AGENT_FLAGS)


class FlagWriter:
    """Adds values to infos, and overwrites nothing.

    Once an env has had an info of the same name, vecrt's value is under "vecrt_" and that name, for good.
    With `marks_autoreset`, "autoreset" marks the rows of the envs whose episode has just ended.
    """

    def __init__(self, marks_autoreset: bool) -> None:
        self._marks_autoreset = marks_autoreset
        self._taken: set[str] = set()

    def add_flags(self, batch: Batch) -> None:
        infos = batch.infos
        if events.any_restarted(batch.events):
            self._add_flag(infos, "restarted", events.has(batch.events, events.RESTARTED))
        elif infos:
            self.watch(infos, "restarted")
        if batch.agent_flags:
            self.add_agent_flags(batch)
            if self._marks_autoreset:
                self._add_flag(infos, "autoreset", events.has(batch.events, events.OVER))

    def add_agent_flags(self, batch: Batch) -> None:
        for name, values in zip(_AGENT_FLAGS, batch.agent_flags):
            self.add(batch.infos, name, values, np.ones(len(values), np.bool_))

    def _add_flag(self, infos: Any, name: str, flags: np.ndarray) -> None:
        self.add(infos, name, flags, flags.copy())

    def add(self, infos: Any, name: str, values: Any, mask: np.ndarray) -> None:
        """Give the rows in `mask` their entry of `values`, which is an array or a dict of arrays."""
        self.watch(infos, name)
        key = f"vecrt_{name}" if name in self._taken else name
        if isinstance(infos, list):
            for row in np.flatnonzero(mask).tolist():
                infos[row][key] = _entry(values, row)
        elif mask.any():
            infos[key] = values
            infos[f"_{key}"] = mask

    def watch(self, infos: Any, name: str) -> None:
        """Take note if an env has an info of this name."""
        if name in infos or (isinstance(infos, list) and any(name in info for info in infos)):
            self._taken.add(name)


def _entry(values: Any, row: int) -> Any:
    if isinstance(values, dict):
        return {key: column[row].tolist() for key, column in values.items()}
    return values[row].tolist()
