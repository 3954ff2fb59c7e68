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
        self._fewest_steps = [1] * len(backend.spans)
        self._reasons: list[str | None] = [None] * len(backend.spans)
        self._next_checks = [0.0] * len(backend.spans)
        for worker in range(len(backend.spans)):
            if reason := self._too_large(worker):
                raise ValueError(f"a new worker is already past the limit: {reason}")

    def is_due(self, worker: int) -> bool:
        """Whether the worker is to be replaced. That stays true until it has been."""
        done, limit = self._steps[worker], self._options.recycle_steps
        if self._reasons[worker] is None and done >= self._fewest_steps[worker]:
            if limit and done >= limit:
                self._reasons[worker] = f"it has run recycle_steps={limit} steps"
            elif monotonic() > self._next_checks[worker]:
                self._next_checks[worker] = monotonic() + _MEMORY_CHECK_SECONDS
                self._reasons[worker] = self._too_large(worker)
        return self._reasons[worker] is not None

    def count(self, worker: int, steps: float) -> None:
        self._steps[worker] += steps

    def start_anew(self, worker: int, steps: float) -> None:
        """Count for a new worker. The first of its order's `steps` only reports the replacement."""
        logging.getLogger("vecrt").info("recycling worker %d: %s", worker, self._reasons[worker])
        self._reasons[worker] = None
        self._steps[worker] = steps - 1
        # A new worker gets to take a real step, which under next-step autoreset follows a reset.
        self._fewest_steps[worker] = 2 if self._options.autoreset_mode is AutoresetMode.NEXT_STEP else 1

    def _too_large(self, worker: int) -> str | None:
        limit = self._options.recycle_bytes
        if not limit:
            return None
        _, used = self._backend.inspect(worker)
        if used > limit:
            return f"it holds {used} bytes, and recycle_bytes={limit}"
        return None
