"""First-ready batches from more envs than a batch holds."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from vecrt.acting.policy import AnyPolicy
from vecrt.batching import arrays
from vecrt.batching.batch import Batch, StepResult, row_numbers
from vecrt.batching.rollouts import Rollout
from vecrt.board import reading
from vecrt.board.protocol import PAUSE, RESET, RESTORE, STEP, Order, lane_of_env
from vecrt.supervisor.checks import check_count
from vecrt.supervisor.options import Options
from vecrt.system.clock import SLICE, RunningClock
from vecrt.vector import arguments
from vecrt.vector.arguments import Indices, ResetOptions, Seeds
from vecrt.vector.base import Base, supervised
from vecrt.vector.queues import Question
from vecrt.vector.sources import FirstReady, Source
from vecrt.vector.statistics import EpisodeStatistics
from vecrt.vector.turns import Turns
from vecrt.worker.errors import WaitTimeout
from vecrt.worker.factories import Factory


class Pool(Base):
    """Steps each env as soon as it has an action, and returns the first `batch_size` rows that are ready.

    It follows EnvPool's convention: `infos["env_id"]` has each row's number, from 0 to `num_envs`, and the
    first result of an env is its reset, with reward 0. Envs are handed out in the order in which they became
    ready, so none starves, and an env's rows come together. `observation_space` and `action_space` describe
    one batch. Several threads may use it at once.

    With `episode_statistics`, `infos["episode"]` has the return "r", length "l" and seconds "t" of the
    episodes that end. The other keywords are those of `AsyncVectorEnv`.
    """

    _drains_failed_calls = True
    _is_pool = True
    _turns: Turns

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
        keywords["copy"] = True  # Other envs write their next results while the caller has a batch.
        self._open(factories, Options.of(num_workers=num_workers, **keywords), slots=2)
        self._statistics = None
        if episode_statistics:
            self._statistics = EpisodeStatistics(self._runner.counter, self._flags, self.num_envs)
            self._runner.counts_steps = True
        # The dispatcher's count of sends at the last batch, and that batch's ids. Ids that come straight
        # back need no checks.
        self._last_handed = (-1, b"")

    def _batch_size(self) -> int:
        self.batch_size = size = self._wanted_size or self.num_envs
        sizes = sorted(set(np.diff(self._plan.edges).tolist()))
        if size > self.num_envs:
            raise ValueError(f"`batch_size` is {size}, but there are only {self.num_envs} envs")
        if size < self.num_envs and (len(sizes) > 1 or size % sizes[0]):
            raise ValueError(
                f"an env's rows come together, so every env needs as many, and `batch_size` must be a "
                f"multiple of that: got {size}, for envs of {' or '.join(map(str, sizes))} rows"
            )
        return size

    @supervised
    def async_reset(self, seed: Seeds = None, options: ResetOptions = None, env_id: Any = None) -> None:
        """Reset every env, and drop the steps that are under way. `recv` returns the first observations.

        With `env_id` it resets only those envs, in place of their next action; lists then go by them.
        """
        if env_id is None:
            resets = self._reset_payloads(range(self._count), seed, options)
            self._note_full_reset(resets)
            self._renew_all(RESET, self._note_seeds(resets))
            if self._checks_twins:
                self._check_no_twins()
        else:
            rows, envs = self._waiting_rows(env_id)
            resets = self._reset_payloads(envs.tolist(), seed, options)
            self._give(rows, envs, RESET, self._note_seeds(resets))

    @supervised
    def restore(self, states: Sequence[Any], indices: Indices = None) -> None:
        """As `async_reset`, with states from `snapshot`."""
        chosen = self._checked_states(states, indices)
        if indices is None:
            self._renew_all(RESTORE, self._note_states(chosen))
        else:
            rows, envs = self._waiting_rows(self._board.rows_of(np.array(sorted(chosen), np.intp)))
            self._give(rows, envs, RESTORE, self._note_states(chosen))

    def _renew_all(self, task: int, payloads: dict[int, bytes]) -> None:
        self._discard_pending("async_reset")
        self._was_reset = True
        self._dispatcher.send_all(task, payloads, renews_all=True)
        self._runner.note_renewal(np.arange(self.num_envs), task)

    @supervised
    def send(self, actions: Any, env_id: Iterable[int]) -> None:
        """Give the rows `env_id` one action each. They must have come from `recv`, and have none yet."""
        rows, envs = self._waiting_rows(env_id)
        dispatcher = self._dispatcher
        if self._is_manual:
            self._refuse_ended(rows[dispatcher.latest("ended", rows)], "with async_reset(env_id=ids)")
        payloads = dispatcher.put_actions(actions, rows, len(rows))
        if len(rows) == self.batch_size == self.num_envs and dispatcher.is_aligned:
            dispatcher.send_all(STEP, payloads)
        else:
            dispatcher.send(envs, STEP, payloads)
        self._runner.note_steps(rows)
        self._note_step()

    def _waiting_rows(self, env_id: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and their envs."""
        self._check_running()
        if arrays.is_tensor(env_id):
            env_id = arrays.to_numpy(env_id)
        is_array = type(env_id) is np.ndarray and env_id.dtype == np.int32
        if is_array and (self._dispatcher.sends, env_id.tobytes()) == self._last_handed:
            rows = env_id.astype(np.intp).ravel()
        else:
            rows = np.array(arguments.choose(env_id, self.num_envs), np.intp)
            if len(np.unique(rows)) != len(rows):
                raise ValueError(f"`env_id` names an env twice: {rows.tolist()}")
            if others := rows[~self._dispatcher.with_caller[rows]].tolist():
                raise ValueError(
                    f"envs {others} are not waiting for an action: send only to envs from `recv`"
                )
        if self._count == self.num_envs:
            return rows, rows
        envs = row_numbers(self._dispatcher.envs_of(rows))
        if not np.array_equal(rows, self._board.rows_of(envs)):
            raise ValueError(
                "`env_id` must have all the rows of an env together and in order, as `recv` gives them"
            )
        return rows, envs

    def _give(self, rows: np.ndarray, envs: np.ndarray, task: int, payloads: dict[int, bytes]) -> None:
        self._dispatcher.send(envs, task, payloads)
        self._runner.note_renewal(rows, task)

    @supervised
    def recv(self, timeout: float | None = None, min_rows: int | None = None) -> StepResult:
        """Return the next batch. After a `TimeoutError` nothing is lost, and it can be called again.

        With `min_rows` it returns what is ready, from that many rows up to `batch_size`.
        """
        if min_rows is not None:
            check_count("min_rows", min_rows, 1)
            if min_rows > self.batch_size:
                raise ValueError(f"`min_rows` is {min_rows}, but batch_size is only {self.batch_size}")
        self._check_running()
        dispatcher = self._dispatcher
        batch = self._next_batch(min_rows or self.batch_size, timeout)
        if batch is None:
            self._supervisor.end()
            raise WaitTimeout(f"The call to `recv` has timed out after {timeout} second(s).")
        if self._plan.reward_space is not None and self._board.reward_form[0] == reading.UNSETTLED:
            self._board.reward_form[0] = reading.VECTORS  # A pool's resets come with rewards.
        if self._statistics:
            self._statistics.add(batch)
        infos = batch.infos
        if "env_id" in infos:  # `send` needs that name.
            infos["own_env_id"] = infos.pop("env_id")
            infos["_own_env_id"] = infos.pop("_env_id")
        infos["env_id"] = ids = row_numbers(batch.rows).astype(np.int32)
        self._last_handed = dispatcher.sends, ids.tobytes()
        return self._result(batch)

    def _next_batch(self, least: int, timeout: float | None) -> Batch | None:
        dispatcher = self._dispatcher
        if dispatcher.is_whole and least == self.num_envs:
            return dispatcher.receive(least, timeout)
        if dispatcher.arrived < least:
            if not self._wait_for_rows(least, math.inf if timeout is None else timeout):
                return None
        elif dispatcher.arrived < self.batch_size:
            dispatcher.collect(0)
        return dispatcher.receive(min(dispatcher.arrived, self.batch_size))

    def _wait_for_rows(self, least: int, timeout: float) -> bool:
        dispatcher, clock = self._dispatcher, RunningClock()

        def is_ready() -> bool:
            return dispatcher.arrived >= least

        left = timeout
        try:
            while True:
                if dispatcher.rows_away < least:
                    self._check_may_fill(least, is_bounded=timeout < math.inf)
                self._turns.wait_once(dispatcher.collect, is_ready, left)
                self._check_running()
                if is_ready():
                    return True
                left = timeout - clock()
                if left <= 0:
                    return False
        finally:
            if self._turns.starved:
                self._turns.starved.discard(threading.current_thread())

    def _check_may_fill(self, least: int, is_bounded: bool) -> None:
        """Too few envs have a task. Only another thread could change that."""
        if self._turns.has_other_users() or (is_bounded and threading.active_count() > 1):
            self._turns.starved.add(threading.current_thread())
            return
        self._supervisor.end()
        waiting = self.num_envs - self._dispatcher.rows_away
        raise RuntimeError(
            f"`recv` could never be filled: {waiting} of the {self.num_envs} envs are waiting for `send`, "
            f"and it needs {least}. To take fewer, pass `min_rows`. To wait for a thread that has not used "
            "the pool yet, pass a `timeout`"
        )

    def step(self, actions: Any, env_id: Iterable[int]) -> StepResult:
        """`send`, then `recv`."""
        self.send(actions, env_id)
        return self.recv()

    @supervised
    def rollout(
        self, policy: AnyPolicy, steps: int, *, mask_key: str | None = None, info_keys: Sequence[str] = ()
    ) -> Rollout:
        """Take `steps` steps with every env, as `AsyncVectorEnv.rollout` does in the caller.

        The policy gets the first `batch_size` rows that are ready, and fewer towards the end. The rollout
        starts from the results that `recv` would have returned next. Afterwards `recv` returns the
        observations at which it stopped, with reward 0 and no flag.
        """
        request = self._runner.request(policy, steps, mask_key, info_keys)
        self._check_running()
        self._prepare_masks(mask_key)
        dispatcher = self._dispatcher
        dispatcher.finish_tasks()
        if self._is_manual:
            self._supervisor.end()
            ended = dispatcher.latest("ended", slice(0, self.num_envs))
            self._refuse_ended(ended.nonzero()[0], "with async_reset(env_id=ids)")
        if dispatcher.rows_away:
            batch = dispatcher.receive(dispatcher.rows_away)
            if batch and self._statistics:
                self._statistics.add(batch)
        rollout = self._runner.rollout_in_caller(request, self._source())
        self._after_acting()
        return rollout

    def _source(self) -> Source:
        dispatcher = self._dispatcher
        if self.batch_size == self.num_envs and dispatcher.is_aligned and not dispatcher.has_env_lanes:
            return super()._source()
        return FirstReady(self._supervisor, self._dispatcher, self._note_step, self.batch_size)

    def _after_acting(self) -> None:
        self._dispatcher.send(slice(0, self._count), PAUSE, {})
        if self._statistics:
            self._statistics.stop_clocks()

    def _check_running(self) -> None:
        if self._runner.is_running:
            raise RuntimeError("the pool cannot be stepped while vecrt is running a policy on it")
        if self._supervisor.needs_reset or not self._was_reset:
            self._check_in_step()
            raise ResetNeeded("call `async_reset` first")

    def _ask(self, call: str, envs: list[int], make: Callable[[list[int]], Order]) -> tuple[Any, ...]:
        """With env lanes, a call waits only for the envs that it is about, and holds up only those."""
        dispatcher = self._dispatcher
        if not dispatcher.has_env_lanes or self._supervisor.needs_reset or not self._was_reset:
            return super()._ask(call, envs, make)
        question = self._put_question(envs, make)
        while not question.is_over():
            self._turns.wait_once(dispatcher.collect, question.is_over, SLICE)
            self._check_in_step()
        self._supervisor.end()
        return self._read_answers(envs, question)

    def _put_question(self, envs: list[int], make: Callable[[list[int]], Order]) -> Question:
        return self._dispatcher.ask(self._orders(envs, make, self._env_lanes))

    def _read_answers(self, envs: list[int], question: Question) -> tuple[Any, ...]:
        if question.is_dropped:
            raise RuntimeError("another thread has reset all envs, so the call may not have reached them all")
        for _, answer in sorted(question.answers.items()):
            if isinstance(answer, BaseException):
                raise answer
        return self._results(envs, question.answers, self._env_lanes)

    @property
    def _env_lanes(self) -> range:
        return range(lane_of_env(0), lane_of_env(self._count))

    def _require_idle(self, call: str) -> None:
        if self._supervisor.needs_reset or not self._was_reset:
            self._dispatcher.drop_tasks()
        else:
            self._dispatcher.finish_tasks()

    def _discard_pending(self, call: str) -> None:
        if self._runner.is_running:
            raise RuntimeError(f"`{call}` cannot be called while vecrt is running a policy on this pool")
        self._supervisor.demand_reset("a reset did not get to its end")  # Until its orders are out.
        self._dispatcher.drop_tasks()

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the envs and end the workers, as `AsyncVectorEnv.close` does."""
        self._shut_down(timeout, terminate)
