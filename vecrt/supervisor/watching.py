"""Reading a worker's `Progress`: whether it hangs, and which envs may be to blame."""

import re

import numpy as np

from vecrt.worker import progress
from vecrt.worker.progress import ACTIVE, CLOSE_SECONDS, EXECUTOR, INDEX, PHASE, THREAD, Progress

_CANCEL_SECONDS = 1.0  # An event loop gets this much longer, in which to cancel the coroutine itself.
_MOST_NAMES = 8


class Watchdog:
    """`now` is the time of a `RunningClock`."""

    def __init__(self, span: range, status: Progress, step_timeout: float | None) -> None:
        self._span = span
        self._cells = status.cells
        self._table = status.env_table()
        self._step_timeout = step_timeout
        self._seen: object = None
        self._since = 0.0
        self._seen_table: np.ndarray | None = None
        self._envs_since = np.zeros(len(span))
        self._overdue: list[int] = []

    def seconds_in_place(self, now: float, orders_done: list[int]) -> float:
        """For how long the worker itself has been where it is."""
        place = orders_done, self._cells[: progress.JOURNAL].tolist()
        if self._seen != place:
            self._seen, self._since = place, now
        return now - self._since

    def find_hang(self, now: float, waited: float) -> str | None:
        """Say how it hangs, if it does. `waited` is from `seconds_in_place`."""
        limit, phase = self._step_timeout, self._cells[PHASE]
        too_slow = f"hung past step_timeout={limit} s"
        if limit is not None and phase > progress.IDLE and waited >= limit:
            return too_slow
        if phase in progress.CLOSING and waited >= CLOSE_SECONDS:
            return f"hung for {CLOSE_SECONDS} s"
        if not self._cells[EXECUTOR]:
            return None
        phases, waits = self._envs_in_place(now)
        if self._cells[EXECUTOR] == progress.ON_LOOP:
            waits -= _CANCEL_SECONDS
        if limit is not None:
            self._overdue = np.flatnonzero((phases > progress.CLOSE) & (waits >= limit)).tolist()
            if self._overdue:
                return too_slow
        self._overdue = np.flatnonzero((phases == progress.CLOSE) & (waits >= CLOSE_SECONDS)).tolist()
        return f"hung for {CLOSE_SECONDS} s" if self._overdue else None

    def _envs_in_place(self, now: float) -> tuple[np.ndarray, np.ndarray]:
        """Each env's phase, and for how long it has been there."""
        table = self._table.copy()
        has_moved = slice(None) if self._seen_table is None else (table != self._seen_table).any(axis=1)
        self._envs_since[has_moved] = now
        self._seen_table = table
        return table[:, PHASE], now - self._envs_since

    def suspects(self, stacks: str) -> dict[int, int]:
        """The phases of the envs that may have caused a crash or a hang. `stacks` is the worker's log."""
        cells, phases = self._cells, self._table[:, PHASE]
        if cells[PHASE] not in (progress.START, progress.IDLE, progress.POLICY):
            return {self._span[cells[INDEX]]: cells[PHASE]}
        places = self._overdue
        if cells[ACTIVE] and (not places or cells[ACTIVE] - 1 in places):
            places = [cells[ACTIVE] - 1]
        elif cells[EXECUTOR] == progress.ON_THREADS and not places:
            is_busy = (phases != progress.START) & (phases != progress.IDLE)
            crashed = re.search(r"Current thread (0x[0-9a-f]+)", stacks)
            has_crashed = is_busy & (self._table[:, THREAD] == (int(crashed[1], 16) if crashed else 0))
            places = np.flatnonzero(has_crashed if has_crashed.any() else is_busy).tolist()
        return {self._span[place]: int(phases[place]) for place in places}

    def describe(self, suspects: dict[int, int]) -> str:
        """The end of a sentence about what the worker did."""
        if not suspects:
            phase = self._cells[PHASE]
            return progress.NAMES[phase] if phase == progress.IDLE else f"during {progress.NAMES[phase]}"
        names = [f"env {env} was in {progress.NAMES[phase]}" for env, phase in suspects.items()]
        more = f", among {len(names)} that were busy" if len(names) > _MOST_NAMES else ""
        return f"while {' and '.join(names[:_MOST_NAMES])}{more}"

    def stacks_of(self, suspects: dict[int, int], stacks: str) -> str:
        """Leave out the threads of the other envs."""
        if self._cells[EXECUTOR] != progress.ON_THREADS or not suspects:
            return stacks
        threads = {int(self._table[env - self._span.start, THREAD]) for env in list(suspects)[:_MOST_NAMES]}
        kept = []
        for paragraph in stacks.split("\n\n"):
            found = re.search(r"hread (0x[0-9a-f]+)", paragraph)
            if not found or int(found[1], 16) in threads:
                kept.append(paragraph)
        return "\n\n".join(kept)
