"""Carries out orders on a group of envs, wherever the group lives."""

from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any, NamedTuple

import numpy as np

from vecrt.batching import columns, pickling
from vecrt.batching.actions import unbatch
from vecrt.batching.spaces import share_equal
from vecrt.system import linux as system
from vecrt.worker import progress, protocol
from vecrt.worker.board import Board, Plan
from vecrt.worker.errors import Failure
from vecrt.worker.factories import Factories
from vecrt.worker.group import Group
from vecrt.worker.protocol import DONE, DTYPE_SHIFT, FAILED, KIND_MASK, SLOT_SHIFT, Replacement, Reset


class Description(NamedTuple):
    """What a worker reports once it has built its envs."""

    observation_spaces: list[Any]
    action_spaces: list[Any]
    metadata: dict[str, Any]
    render_mode: str | None


class Server:
    """One worker. Its public methods but `handle` and `close` are what `protocol.request` can name."""

    def __init__(
        self,
        span: range,
        factories: Factories,
        open_board: Callable[[Plan], Board],
        status: progress.Progress,
    ) -> None:
        self._span = span
        self._factories = factories
        self._open_board = open_board
        self._progress = status
        self._loaded: list[Any] = []
        self._group = Group(span, self._loaded, status)
        self._board: Board | None = None
        self._steps: dict[
            int, tuple[np.ndarray, int]
        ] = {}  # By word: the actions on the board, and the slot.
        self._call = ""
        self._probe = _WaitProbe() if len(span) > 1 else None

    def handle(self, word: int, message: Any) -> tuple[int, list[Any]]:
        """Return the reply's word and message."""
        try:
            if self._probe is None and word in self._steps:
                actions, slot = self._steps[word]
                reply = DONE, self._group.step(actions.copy(), slot)  # An env may keep or edit its action.
            elif self._probe is None or word & KIND_MASK == protocol.CALL:
                reply = DONE, self._carry_out(word, message)
            else:
                parts, waits = self._probe.measure(self._carry_out, word, message)
                if waits is not None:
                    self._probe = None
                reply = DONE | (protocol.MOSTLY_WAITS if waits else 0), parts
        except Exception as error:
            phase, index = self._progress.cells
            env = None if phase in (progress.START, progress.IDLE) else self._span[index]
            call = self._call if phase == progress.CALL else progress.NAMES[phase]
            reply = FAILED, [pickling.dumps_reply((phase, Failure.capture(error, env, call)))]
        self._progress.cells[0] = progress.IDLE  # Not after a `SystemExit`, whose report needs the phase.
        return reply

    def _carry_out(self, word: int, message: Any) -> list[Any]:
        kind = word & KIND_MASK
        if kind == protocol.STEP:
            assert self._board is not None
            actions = self._board.actions(word >> DTYPE_SHIFT & 0xFF)[self._board.rows(self._span)]
            slot = word >> SLOT_SHIFT & KIND_MASK
            self._steps[word] = actions, slot
            return self._group.step(actions.copy(), slot)
        if kind == protocol.STEP_SENT:
            assert self._board is not None
            column, envs, slots = columns.read_header(message)
            values = columns.decode(column, message)
            if envs is not None:
                return self._group.step_some([env - self._span.start for env in envs], slots, values)
            unbatched = unbatch(self._board.plan.action_space, values[0], len(self._span))
            return self._group.step(unbatched, word >> SLOT_SHIFT & KIND_MASK)
        self._progress.mark(progress.START, 0)  # Unpickling may import, which is not a hang.
        method, args = pickling.loads(message)
        return getattr(self, method)(*args)

    def build(self) -> list[Any]:
        self._loaded[:] = self._factories.load()
        for index in range(len(self._span)):
            self._group.build(index)
        envs = self._group.envs
        description = Description(
            share_equal([env.observation_space for env in envs]),
            share_equal([env.action_space for env in envs]),
            dict(envs[0].metadata),
            envs[0].render_mode,
        )
        return [pickling.dumps(description)]

    def attach(self, plan: Plan) -> list[Any]:
        self._board = self._open_board(plan)
        self._group.attach(self._board)
        return []

    def reset(self, resets: dict[int, Reset], slot: int, previous: int) -> list[Any]:
        local = {env - self._span.start: reset for env, reset in resets.items()}
        return self._group.reset(local, slot, previous)

    def call(self, envs: list[int], name: str, arguments: bytes) -> list[Any]:
        results = []
        for env in self._visit(envs, name):
            attribute = env.get_wrapper_attr(name)
            if callable(attribute):
                args, kwargs = pickling.loads(arguments)
                attribute = attribute(*args, **kwargs)
            results.append(pickling.dumps_reply(attribute))
        return [pickling.dumps_reply(results)]

    def apply(self, envs: list[int], function: Callable[[Any], Any]) -> list[Any]:
        results = [pickling.dumps_reply(function(env)) for env in self._visit(envs, "a call")]
        return [pickling.dumps_reply(results)]

    def set(self, envs: list[int], name: str, values: list[bytes]) -> list[Any]:
        for env, value in zip(self._visit(envs, f"set_attr({name!r})"), values):
            env.set_wrapper_attr(name, pickling.loads(value))
        return []

    def _visit(self, envs: list[int], call: str) -> Any:
        self._call = call
        for env in envs:
            self._progress.mark(progress.CALL, env - self._span.start)
            yield self._group.for_call(env - self._span.start)

    def restore(
        self, plan: Plan, replacements: dict[int, Replacement], word: int, message: bytes, resume: bool
    ) -> list[Any]:
        """Rebuild envs, then finish the order (`word`, `message`) in which they were lost."""
        if self._board is None:
            self._loaded[:] = self._factories.load()
            self.attach(plan)
        self._group.rebuild({env - self._span.start: value for env, value in replacements.items()})
        parts = self._group.resume() if resume else None
        return self._carry_out(word, message) if parts is None else parts

    def close(self) -> None:
        self._group.close()


class _WaitProbe:
    """Finds out, over the first steps, whether the envs mostly wait."""

    def __init__(self) -> None:
        self._totals = np.zeros(3)
        self._steps = 0

    def measure(self, function: Callable[..., list[Any]], *args: Any) -> tuple[list[Any], bool | None]:
        """Call `function`. The second result is None until there is a verdict."""
        before = self._clocks()
        result = function(*args)
        self._totals += self._clocks() - before
        self._steps += 1
        wall, cpu, sleeps = self._totals
        if self._steps < 3 or (wall < 0.01 and self._steps < 20):
            return result, None
        # A worker that is short of cores also uses little of its time, but it does not sleep.
        return result, bool(cpu < wall / 2 and sleeps >= 1.5 * self._steps)

    @staticmethod
    def _clocks() -> np.ndarray:
        return np.array([perf_counter(), thread_time(), system.sleeps()])
