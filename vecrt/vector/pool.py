"""First-ready batches from more envs than a batch holds."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from vecrt.batching.batch import StepResult
from vecrt.batching.records import Block, read_blocks
from vecrt.board.protocol import RESET, RESTORE, STEP, Order, request
from vecrt.supervisor.clock import RunningClock
from vecrt.supervisor.options import Options, check_count
from vecrt.vector import arguments
from vecrt.vector.arguments import Indices, ResetOptions, Seeds
from vecrt.vector.base import Base, supervised
from vecrt.vector.lending import Lender
from vecrt.vector.statistics import EpisodeStatistics
from vecrt.worker.errors import WaitTimeout
from vecrt.worker.factories import Factory


@dataclass
class _Arrival:
    """One reply. Its rows from position `taken` on have not been handed out yet."""

    rows: np.ndarray
    pieces: Sequence[Any] = ()
    blocks: Sequence[Block] = ()
    taken: int = 0


class Pool(Base):
    """Steps each env as soon as it has an action, and returns the first `batch_size` rows that are ready.

    It follows EnvPool's convention: `infos["env_id"]` has each row's number, from 0 to `num_envs`, and the
    first result of an env is its reset, with reward 0. Envs are handed out in the order in which they became
    ready, so none starves, and an env's rows come together. `observation_space` and `action_space` describe
    one batch.

    With `episode_statistics`, `infos["episode"]` has the return "r", length "l" and seconds "t" of the
    episodes that end. The other keywords are those of `AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Iterable[Factory],
        batch_size: int | None = None,
        num_workers: int | None = None,
        *,
        episode_statistics: bool = False,
        **keywords: Any,
    ) -> None:
        factories = arguments.check_factories(env_fns)
        check_count("batch_size", batch_size, 1)
        self._wanted_size = batch_size
        self._open(factories, Options.of(num_workers=num_workers, **keywords), 2)
        self._lender = Lender(self._board, self._supervisor.backend.file, True)
        self._is_manual = self.autoreset_mode is AutoresetMode.DISABLED
        self._env_of = np.repeat(np.arange(self._count), np.diff(self._plan.edges))
        self._statistics = EpisodeStatistics(self._plan) if episode_statistics else None
        self._clear()

    def _batch_size(self) -> int:
        self.batch_size = size = self._wanted_size or self.num_envs
        sizes = sorted(set(np.diff(self._plan.edges).tolist()))
        if size > self.num_envs:
            raise ValueError(f"`batch_size` is {size}, but there are only {self.num_envs} envs")
        if size < self.num_envs and (sizes[1:] or size % sizes[0]):
            raise ValueError(
                f"an env's rows come together, so every env needs as many, and `batch_size` must be a "
                f"multiple of that: got {size}, for envs of {' or '.join(map(str, sizes))} rows"
            )
        return size

    def _clear(self) -> None:
        """A row waits for an action, has a task queued, is with its worker, or has arrived."""
        self._waiting = np.zeros(self.num_envs, np.bool_)
        self._queued_bytes = bytearray(self._count)
        self._queued = np.frombuffer(self._queued_bytes, np.uint8)  # Each env's task.
        self._payloads: dict[int, bytes] = {}
        self._arrivals: deque[_Arrival] = deque()
        self._ready = self._idle = 0  # The rows that have arrived, and those that wait.
        self._handed = b""  # The last batch's rows, while all of them wait.

    @supervised
    def async_reset(self, seed: Seeds = None, options: ResetOptions = None, env_id: Any = None) -> None:
        """Reset every env, and drop the steps that are under way. `recv` returns the first observations.

        With `env_id` it resets only those envs, in place of their next action; lists then go by them.
        """
        if env_id is None:
            resets = self._reset_payloads(range(self._count), seed, options)
            self._renew_all(RESET, self._note_seeds(resets))
        else:
            rows, envs = self._waiting_rows(env_id)
            resets = self._reset_payloads(envs.tolist(), seed, options)
            self._give(rows, envs, RESET, self._note_seeds(resets))

    @supervised
    def restore(self, states: Sequence[Any], indices: Indices = None) -> None:
        """As `async_reset`, with states from `snapshot`."""
        payloads = self._checked_states(states, indices)
        if indices is None:
            self._renew_all(RESTORE, payloads)
        else:
            self._give(
                *self._waiting_rows(np.isin(self._env_of, list(payloads)).nonzero()[0]), RESTORE, payloads
            )

    def _renew_all(self, task: int, payloads: dict[int, bytes]) -> None:
        supervisor = self._supervisor
        supervisor.demand_reset("a reset did not get to its end")  # Until its orders are out.
        supervisor.drain()
        supervisor.is_in_doubt = True
        self._clear()
        self._was_reset, self._idle = True, self.num_envs
        self._give(np.arange(self.num_envs), np.arange(self._count), task, payloads, resets=True)

    @supervised
    def send(self, actions: Any, env_id: Iterable[int]) -> None:
        """Give the rows `env_id` one action each. They must have come from `recv`, and have none yet."""
        rows, envs = self._waiting_rows(env_id)
        board = self._board
        if self._is_manual:
            self._refuse_ended(
                rows[board.columns["ended"][self._slots_of(rows), rows]], "with async_reset(env_id=ids)"
            )
        sent = board.put_actions(actions, rows, len(rows))
        self._pulse()
        self._give(rows, envs, STEP, board.divide_sent(sent, envs.tolist()) if sent else {})

    def _waiting_rows(self, env_id: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and their envs."""
        self._check_running()
        if type(env_id) is np.ndarray and env_id.dtype == np.int32 and env_id.tobytes() == self._handed:
            rows = env_id.astype(np.intp).ravel()
        else:
            rows = np.array(arguments.choose(env_id, self.num_envs), np.intp)
            if len(np.unique(rows)) != len(rows):
                raise ValueError(f"`env_id` names an env twice: {rows.tolist()}")
            if others := rows[~self._waiting[rows]].tolist():
                raise ValueError(
                    f"envs {others} are not waiting for an action: send only to envs from `recv`"
                )
        if self._count == self.num_envs:
            return rows, rows
        owners, edges = self._env_of[rows], self._plan.edges
        envs = owners[np.diff(owners, prepend=-1) != 0]
        if not np.array_equal(rows, [row for env in envs for row in range(edges[env], edges[env + 1])]):
            raise ValueError(
                "`env_id` must have all the rows of an env together and in order, as `recv` gives them"
            )
        return rows, envs

    def _give(
        self, rows: Any, envs: Any, task: int, payloads: dict[int, bytes], resets: bool = False
    ) -> None:
        self._supervisor.is_in_doubt = True
        self._waiting[rows], self._queued[envs], self._handed = False, task, b""
        self._idle -= len(rows)
        self._payloads.update(payloads)
        if self._statistics and task != STEP:
            self._statistics.restart(rows, task == RESET)
        if self._dispatch(resets):
            self._receive(0)  # A worker that has finished can take its new tasks now.
            self._dispatch()

    def _dispatch(self, resets: bool = False) -> bool:
        """Give idle workers their queued tasks. Returns whether some are left."""
        supervisor, board, orders, is_left = self._supervisor, self._board, {}, False
        for worker, span in enumerate(supervisor.spans):
            start, stop = span.start, span.stop
            if not (count := len(span) - self._queued_bytes.count(0, start, stop)):
                continue
            if supervisor.is_busy(worker):
                is_left = True
                continue
            tasks, slots = self._queued[start:stop], board.slots[start:stop]
            steps = self._queued_bytes.count(STEP, start, stop) / len(span)
            board.tasks[start:stop], board.previous[start:stop] = tasks, slots
            slots ^= 1 if count == len(span) else tasks != 0  # Each env alternates between two.
            tasks[:] = 0
            own = (
                {env: self._payloads.pop(env) for env in span if env in self._payloads}
                if self._payloads
                else {}
            )
            orders[worker] = (
                request("advance", own, bool(steps), observes=True, steps=steps)
                if own
                else Order(steps=steps)
            )
        if orders:
            supervisor.submit(orders, resets=resets)
        return is_left

    @supervised
    def recv(self, timeout: float | None = None) -> StepResult:
        """Return the next batch. After a `TimeoutError` nothing is lost, and it can be called again."""
        self._check_running()
        if self.num_envs - self._idle < self.batch_size:
            raise RuntimeError(
                f"`recv` could never be filled: {self._idle} of the {self.num_envs} envs are waiting "
                f"for `send`, and batch_size is {self.batch_size}"
            )
        self._supervisor.is_in_doubt = True
        clock = None if timeout is None else RunningClock(longest=timeout)
        if self._ready >= self.batch_size and any(self._queued_bytes):
            self._receive(0)
            self._dispatch()
        while self._ready < self.batch_size:
            arrived = self._receive(None if clock is None or timeout is None else max(0.0, timeout - clock()))
            self._dispatch()
            if not arrived:
                self._supervisor.end()
                raise WaitTimeout(f"The call to `recv` has timed out after {timeout} second(s).")
        return self._take()

    def step(self, actions: Any, env_id: Iterable[int]) -> StepResult:
        """`send`, then `recv`."""
        self.send(actions, env_id)
        return self.recv()

    def _receive(self, timeout: float | None) -> bool:
        """Queue the replies that are there, after waiting up to `timeout` for one."""
        board, spans = self._board, self._supervisor.spans
        replies = self._supervisor.wait(False, timeout) or {}
        for worker, message in replies.items():
            own = board.rows(spans[worker])
            tasks = board.tasks[own] if self._count == self.num_envs else board.tasks[self._env_of[own]]
            arrival = _Arrival(tasks.nonzero()[0] + own.start)
            if message:
                # A copy, since the worker may get another order before these rows are handed out.
                arrival.pieces, records = board.open_reply(bytes(message))
                arrival.blocks = read_blocks(records)
            self._arrivals.append(arrival)
            self._ready += len(arrival.rows)
        return bool(replies)

    def _take(self) -> StepResult:
        board, missing = self._board, self.batch_size
        parts, pieces, blocks = [], [], []
        while missing:
            arrival = self._arrivals[0]
            parts.append(chosen := arrival.rows[arrival.taken : arrival.taken + missing])
            if arrival.pieces:
                positions = list(range(arrival.taken, arrival.taken + len(chosen)))
                pieces.append([codec.select(x, positions) for codec, x in zip(board.codecs, arrival.pieces)])
            if arrival.blocks:
                places = np.full(self.num_envs, -1)
                places[chosen] = np.arange(len(chosen)) + self.batch_size - missing
                blocks += [moved for block in arrival.blocks if len((moved := block.renumber(places)).envs)]
            missing -= len(chosen)
            arrival.taken += len(chosen)
            if arrival.taken == len(arrival.rows):
                self._arrivals.popleft()
        rows = np.concatenate(parts) if parts[1:] else parts[0]
        self._ready, self._idle = self._ready - len(rows), self._idle + len(rows)
        self._waiting[rows] = True
        result = self._result(self._reader.read(self._slots_of(rows), rows, pieces, blocks))
        result[4]["env_id"] = ids = rows.astype(np.int32)
        self._handed = ids.tobytes()
        if self._statistics:
            self._statistics.add(rows, result, board.columns["ended"][self._slots_of(rows), rows])
        return result

    def _slots_of(self, rows: np.ndarray) -> np.ndarray:
        return self._board.slots[rows if self._count == self.num_envs else self._env_of[rows]]

    def _check_running(self) -> None:
        if self._supervisor.needs_reset or not self._was_reset:
            self._check_in_step()
            raise ResetNeeded("call `async_reset` first")

    def _settle(self, call: str) -> None:
        supervisor = self._supervisor
        if supervisor.needs_reset or not self._was_reset:
            supervisor.drain()
            return
        supervisor.is_in_doubt = True
        self._dispatch()
        while not supervisor.is_idle:
            self._receive(None)
            self._dispatch()

    def _ask(self, *args: Any) -> tuple[Any, ...]:
        try:
            return super()._ask(*args)
        except Exception:
            if self._supervisor.is_sound:  # The other workers must be free again before they get steps.
                self._supervisor.drain()
            raise

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the envs and end the workers, as `AsyncVectorEnv.close` does."""
        if (lender := vars(self).pop("_lender", None)) is not None:
            self._shut_down(timeout, terminate)
            lender.close()
