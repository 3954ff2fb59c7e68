"""What it takes to replace an env: a budget, a history, and what the new env inherits."""

import logging
from collections.abc import Iterable
from time import monotonic
from typing import Any

import numpy as np

from vecrt.batching import columns
from vecrt.supervisor.backend import Backend
from vecrt.vector.options import Options
from vecrt.worker.board import Board
from vecrt.worker.protocol import Order, Replacement

logger = logging.getLogger("vecrt")

_MEMORY_CHECK_SECONDS = 0.01


class Ledger:
    """For each env: its seed, its set attributes, its last good observation and its restarts."""

    def __init__(self, board: Board, max_restarts: int) -> None:
        n = len(board.envs)
        self.seeds: list[int | None] = [None] * n
        self.attributes: list[dict[str, bytes]] = [{} for _ in range(n)]
        self.restarts = [0] * n
        self._board = board
        self._max_restarts = max_restarts
        self._replaced = [0] * n
        self._history: list[tuple[range, str]] = []
        self._slots = np.full(n, -1)
        self._messages: list[tuple[bytes, int]] = [(b"", 0)] * n

    def remember(self, span: range, order: Order, message: Any) -> None:
        """Note where the observations of a finished order are."""
        if order.envs is None:
            self._slots[span.start : span.stop] = order.slot
        else:
            self._slots[order.envs] = order.slots
        if self._board.codecs:
            kept = bytes(message)
            for position, env in enumerate(order.envs or span):
                self._messages[env] = kept, position

    def has_observation(self, env: int) -> bool:
        return bool(self._slots[env] >= 0)

    def charge(self, envs: range, cause: str, error: BaseException) -> bool:
        """Count a restart of `envs`. If the budget is spent, add the history to `error` instead."""
        if max(self.restarts[env] for env in envs) >= self._max_restarts:
            past = [text for span, text in self._history if span.start < envs.stop and envs.start < span.stop]
            if past:
                lines = "\n".join(f"  {number}. {text}" for number, text in enumerate(past, 1))
                error.add_note(f"max_restarts={self._max_restarts} is spent. Earlier restarts:\n{lines}")
            return False
        for env in envs:
            self.restarts[env] += 1
        self._history.append((envs, cause.partition("\n")[0]))
        used = max(self.restarts[env] for env in envs)
        logger.warning("restart %d of %d: %s", used, self._max_restarts, cause)
        return True

    def replacements(self, envs: Iterable[int]) -> dict[int, Replacement]:
        return {
            env: Replacement(self._observation(env), self._seed(env), self.attributes[env]) for env in envs
        }

    def _seed(self, env: int) -> int | None:
        self._replaced[env] += 1
        if self.seeds[env] is None:
            return None
        sequence = np.random.SeedSequence(self.seeds[env], spawn_key=(env, self._replaced[env]))
        # From the upper half of what 32-bit signed seeds allow, away from the small ones that users pick.
        return int(sequence.generate_state(1)[0]) >> 2 | 1 << 30

    def _observation(self, env: int) -> Any:
        if not self.has_observation(env):
            return None
        board = self._board
        fixed = [array[env].copy() for array in board.slots[self._slots[env]]]
        ragged = []
        if board.codecs:
            message, position = self._messages[env]
            found = columns.read_header(message)[0]
            ragged = [codec.decode(column, message)[position] for codec, column in zip(board.codecs, found)]
        return board.layout.build(board.layout.interleave(fixed, ragged))


class Recycler:
    """Decides when a worker has run for long enough, or grown too large."""

    def __init__(self, backend: Backend, options: Options) -> None:
        self._backend = backend
        self._options = options
        self._steps = [0.0] * len(backend.spans)
        self._next_checks = [0.0] * len(backend.spans)
        for worker in range(len(backend.spans)):
            if reason := self._too_large(worker):
                raise ValueError(f"a new worker is already past the limit: {reason}")

    def due(self, worker: int, order: Order) -> bool:
        """Whether to replace the worker in place of this step. If not, the step is counted."""
        span = self._backend.spans[worker]
        steps, limit = self._steps[worker], self._options.recycle_steps
        reason = None
        if limit and steps >= limit:
            reason = f"it has run recycle_steps={limit} steps"
        elif steps >= 2 and monotonic() > self._next_checks[worker]:  # A reset and a real step come first.
            self._next_checks[worker] = monotonic() + _MEMORY_CHECK_SECONDS
            reason = self._too_large(worker)
        if reason is None:
            self._steps[worker] += len(order.envs or span) / len(span)
            return False
        logger.info("recycling worker %d: %s", worker, reason)
        self._steps[worker] = 0
        return True

    def _too_large(self, worker: int) -> str | None:
        limit = self._options.recycle_bytes
        if limit and (used := self._backend.inspect(worker)[1]) > limit:
            return f"it holds {used} bytes, and recycle_bytes={limit}"
        return None
