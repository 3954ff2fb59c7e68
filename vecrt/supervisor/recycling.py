"""Replacing workers that have run for long enough, or grown too large."""

import logging
from time import monotonic

from gymnasium.vector import AutoresetMode

from vecrt.supervisor.backend import Backend
from vecrt.supervisor.options import Options

_MEMORY_CHECK_SECONDS = 0.01


class Recycler:
    def __init__(self, backend: Backend, options: Options) -> None:
        self._backend = backend
        self._options = options
        self._steps = [0.0] * len(backend.spans)
        self._least = [1] * len(backend.spans)
        self._next_checks = [0.0] * len(backend.spans)
        for worker in range(len(backend.spans)):
            if reason := self._too_large(worker):
                raise ValueError(f"a new worker is already past the limit: {reason}")

    def due(self, worker: int, steps: float) -> bool:
        """Whether to replace the worker before these steps. If not, they are counted."""
        done, limit, reason = self._steps[worker], self._options.recycle_steps, None
        if done < self._least[worker]:
            pass
        elif limit and done >= limit:
            reason = f"it has run recycle_steps={limit} steps"
        elif monotonic() > self._next_checks[worker]:
            self._next_checks[worker] = monotonic() + _MEMORY_CHECK_SECONDS
            reason = self._too_large(worker)
        self._steps[worker] += steps
        if reason:
            logging.getLogger("vecrt").info("recycling worker %d: %s", worker, reason)
            # A new worker gets to take a real step, which under next-step autoreset follows a reset.
            self._steps[worker] = max(0, steps - 1)
            self._least[worker] = 2 if self._options.autoreset_mode is AutoresetMode.NEXT_STEP else 1
        return bool(reason)

    def _too_large(self, worker: int) -> str | None:
        limit = self._options.recycle_bytes
        if limit and (used := self._backend.inspect(worker)[1]) > limit:
            return f"it holds {used} bytes, and recycle_bytes={limit}"
        return None
