"""The thread behind an `AsyncPool`. It alone uses the pool, so that the event loop never waits for it."""

import asyncio
import contextlib
import copy
import enum
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.error import ClosedEnvironmentError

from vecrt.batching import events
from vecrt.batching.actions import unbatch
from vecrt.batching.batch import row_numbers
from vecrt.board import protocol
from vecrt.board.protocol import LANES, Order
from vecrt.system.clock import SLICE
from vecrt.vector.pool import Pool
from vecrt.vector.queues import Payloads, Question
from vecrt.worker.errors import WorkerError


class Verb(enum.Enum):
    """The task pickles each argument itself, since it may change the original before the relay gets to it."""

    RESET = enum.auto()  # With the result of `_reset_payloads`.
    STEP = enum.auto()  # With the result of `ActionArea.pack`.
    CALL = enum.auto()  # With the result of `_call_order`.
    CANCEL = enum.auto()  # The env's present step or reset. Only this overtakes the env's other commands.
    RELEASE = enum.auto()


@dataclass(slots=True)
class Command:
    verb: Verb
    env: int
    argument: Any = None
    future: "asyncio.Future[Any] | None" = None


_Outcome = tuple["asyncio.Future[Any]", Any, BaseException | None]


class Relay:
    """Carries out commands, and settles their futures. It is also the supervisor's `EpisodeKeeper`.

    Args:
        on_free: It gets each env that is ready for a new holder.
    """

    skips_failures = True

    def __init__(self, pool: Pool, on_free: Callable[[int], None]) -> None:
        self._pool = pool
        self._supervisor = pool._supervisor
        self._dispatcher = pool._dispatcher
        self._on_free = on_free
        self._inbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._commands: dict[int, deque[Command]] = {}  # By env. The first is under way.
        self._questions: dict[int, Question] = {}
        self._tasks: dict[int, int] = {}  # By env, those that are about to be sent.
        self._payloads: Payloads = {}
        self._outcomes: list[_Outcome] = []
        self._errors: dict[int, BaseException] = {}  # By env, the one that its next result stands for.
        # By held env that has begun an episode: how often it had been replaced by then.
        self._playing: dict[int, int] = {}
        self._replaced_before_reset: dict[int, int] = {}
        self._sent: set[int] = set()  # The envs whose worker has their task, or has just answered it.
        self._parked: list[int] = []  # Free envs whose worker waits to be recycled.
        self._failure: BaseException | None = None  # After it, nothing works.
        self._closing: dict[str, Any] = {}
        pool._was_reset = True
        self._supervisor.set_episode_keeper(self)
        self._thread = threading.Thread(target=self._run, name="vecrt-async-pool", daemon=True)
        self._thread.start()

    def submit(self, command: Command | None) -> None:
        """From any thread. None closes the pool."""
        self._inbox.put(command)
        self._supervisor.backend.wake()

    def close(self, **keywords: Any) -> None:
        """From another thread. It returns once the pool is closed."""
        self._closing = keywords
        self.submit(None)
        self._thread.join()

    def _run(self) -> None:
        is_open = True
        while is_open:
            commands = [] if self._commands else [self._inbox.get()]
            while not self._inbox.empty():
                commands.append(self._inbox.get())
            is_open = None not in commands
            for command in filter(None, commands):
                self._accept(command)
            try:
                if not is_open:
                    raise ClosedEnvironmentError("the AsyncPool was closed")
                self._advance()
            except Exception as error:
                self._fail_all(error)
            self._deliver()
        self._pool.close(**self._closing)

    def _accept(self, command: Command) -> None:
        if command.verb is Verb.CANCEL:
            if self._failure is None:
                self._supervisor.cancel(protocol.lane_of_env(command.env))
            return
        commands = self._commands.setdefault(command.env, deque())
        commands.append(command)
        if len(commands) == 1:
            self._start(command)

    def _start(self, command: Command) -> None:
        try:
            if command.verb is Verb.RELEASE:
                self._release(command.env)
                self._finish(command.env)
            elif self._failure is not None:
                raise self._failure
            elif command.verb is Verb.STEP:
                self._start_step(command.env, command.argument)
            elif command.verb is Verb.RESET:
                self._start_reset(command.env, command.argument)
            else:
                self._start_call(command.env, command.argument)
        except Exception as error:
            self._finish(command.env, error=error)

    def _start_step(self, env: int, action: bytes) -> None:
        self._pool._board.actions.mark_packed(env)
        self._payloads[env] = action
        self._tasks[env] = protocol.STEP_ONLY

    def _start_reset(self, env: int, resets: dict[int, tuple[Any, bytes]]) -> None:
        self._payloads |= self._pool._note_seeds(resets)
        self._tasks[env] = protocol.RESET
        self._playing.pop(env, None)
        self._replaced_before_reset[env] = self._supervisor.histories[env].replaced
        self._pool._runner.counter.restart(slice(env, env + 1))

    def _start_call(self, env: int, make_order: Callable[[list[int]], Order]) -> None:
        if self._dispatcher.has_env_lanes:
            self._questions[env] = self._pool._put_question([env], make_order)
        else:
            self._finish_call(env, lambda: self._pool._ask("call", [env], make_order))

    def _finish(self, env: int, result: Any = None, error: BaseException | None = None) -> None:
        """The env's present command is over, so its next one starts."""
        commands = self._commands[env]
        future = commands.popleft().future
        if future is not None:
            self._outcomes.append((future, result, error))
        if commands:
            self._start(commands[0])
        else:
            del self._commands[env]

    def _advance(self) -> None:
        """Send the new tasks, and wait for a result or a new command."""
        dispatcher = self._dispatcher
        if self._failure is not None:
            return
        self._supervisor.end()
        self._supervisor.begin()
        if self._tasks:
            envs, tasks = np.array(list(self._tasks)), np.array(list(self._tasks.values()))
            dispatcher.send(envs, tasks, self._payloads)
            self._tasks, self._payloads = {}, {}
        has_work = self._outcomes or dispatcher.arrived or not self._inbox.empty()
        dispatcher.collect(0 if has_work else SLICE, once=True)
        if dispatcher.arrived:
            self._take_results()
        for env in [env for env, question in self._questions.items() if question.is_over()]:
            self._take_answer(env)

    def _take_results(self) -> None:
        pool = self._pool
        batch = self._dispatcher.receive(self._dispatcher.arrived)
        assert batch is not None
        if pool._statistics:
            pool._statistics.add(batch)
        observations, rewards, _, _, infos = pool._result(batch)
        envs = row_numbers(batch.rows).tolist()
        results = zip(
            unbatch(pool.single_observation_space, observations, len(envs)),
            rewards.tolist() if rewards.ndim == 1 else rewards,
            batch.terminated.tolist(),
            batch.truncated.tolist(),
            infos,
        )
        for env, found, result in zip(envs, batch.events.tolist(), results):
            self._sent.discard(env)
            if found & events.LOST:
                self._playing.pop(env, None)
                self._finish(env, error=self._errors.pop(env, None) or self._loss(env))
                continue
            if found & events.RESTARTED:
                self._playing[env] = self._supervisor.histories[env].replaced
            elif found & events.RESET:
                self._playing[env] = self._replaced_before_reset[env]
            self._finish(env, result)

    def _loss(self, env: int) -> WorkerError:
        cause = self._supervisor.histories[env].last_rebuild_reason
        return WorkerError(f"the episode of env {env} was lost with its worker, so reset the env: {cause}")

    def _take_answer(self, env: int) -> None:
        self._finish_call(env, lambda: self._pool._read_answers([env], self._questions.pop(env)))

    def _finish_call(self, env: int, get_answers: Callable[[], tuple[Any, ...]]) -> None:
        """A new env knows nothing of the holder's episode, so its answer would be a wrong one."""
        result, failure = None, None
        try:
            (result,) = get_answers()
        except Exception as error:
            failure = error
        if env in self._playing and self._playing[env] != self._supervisor.histories[env].replaced:
            result, failure = None, self._loss(env)
        self._finish(env, result, failure)

    def _release(self, env: int) -> None:
        """A worker that is due for recycling gets no new episode until it has finished all that it has."""
        self._playing.pop(env, None)
        parked, self._parked = [*self._parked, env], []
        for each in parked:
            worker = self._pool._lane_of[each] // LANES
            is_due = self._failure is None and self._supervisor.is_due(worker)
            if is_due and self.has_episode_running(self._supervisor.spans[worker]):
                self._parked.append(each)
            else:
                self._on_free(each)

    def _fail_all(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._tasks, self._questions = {}, {}
        for env in list(self._commands):
            self._finish(env, error=error)

    def _deliver(self) -> None:
        """One wake-up of the event loop settles all futures that are ready."""
        by_loop: dict[asyncio.AbstractEventLoop, list[_Outcome]] = {}
        for outcome in self._outcomes:
            by_loop.setdefault(outcome[0].get_loop(), []).append(outcome)
        self._outcomes = []
        for loop, outcomes in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(_settle, outcomes)

    def has_episode_running(self, envs: range) -> bool:
        """An episode runs from the moment at which its reset goes to the worker."""
        return any(env in self._playing or env in self._sent for env in envs)

    def note_sent(self, envs: Sequence[int]) -> None:
        self._sent.update(envs)

    def skip_failed(self, suspects: Sequence[int], error: BaseException) -> None:
        for env in suspects:
            self._errors[env] = error if len(suspects) == 1 else copy.copy(error)

    def report(self, envs: Sequence[int], error: BaseException) -> None:
        """Every task gets such an error."""


def _settle(outcomes: list[_Outcome]) -> None:
    for future, result, error in outcomes:
        if future.done():  # It was cancelled.
            continue
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(RuntimeError(error) if isinstance(error, StopIteration) else error)
