"""A `gymnasium.vector.VectorEnv` that steps its envs in worker processes, in lockstep."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import logger
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv

from vecrt.batching import columns, pickling, rollouts
from vecrt.batching.batch import StepResult
from vecrt.batching.spaces import ObservationMode
from vecrt.board.protocol import KEEP, PAUSE, RESET, RESTORE, STEP, Order, request
from vecrt.supervisor.options import Options, check_count
from vecrt.vector import arguments, lending
from vecrt.vector.arguments import Indices, ResetOptions, Seeds
from vecrt.vector.base import Base, supervised
from vecrt.worker import policies
from vecrt.worker.errors import WaitTimeout
from vecrt.worker.factories import Factory


class AsyncVectorEnv(Base, VectorEnv[Any, Any, np.ndarray]):
    """Gymnasium's `AsyncVectorEnv`, with many envs a worker and every space in shared memory.

    With the same seeds and actions its results equal those of `SyncVectorEnv`. A factory may also return a
    PettingZoo `ParallelEnv` or a `gymnasium.vector.VectorEnv`, which then owns several rows of the batch.

    Args:
        env_fns: Functions that each make an env. Each is called once, in its worker.
        shared_memory: Accepted for compatibility; shared memory is always used.
        copy: If true, observations are the caller's for ever. If false, arrays are views that are valid
            until the next step or reset.
        context: The start method. The default forks, unless that cannot work.
        daemon: The workers' flag. Envs may start processes either way.
        worker: Refused.
        observation_mode: "same", "different", or the batched and the single space.
        autoreset_mode: When an env whose episode has ended is reset.
        max_concurrency: The most envs that step or reset at one time.
        num_workers: Worker processes; by default the usable cores, at most one per env. With 0 the envs
            step in the caller.
        caller_steps: The caller steps a share itself, in place of one worker. That share has no crash
            isolation and no timeout.
        graphs: "instances" for tuples of `GraphInstance`, "packed" for a `GraphBatch`.
        agents: "rows" gives each agent of a multi-agent env a row, and "dict" gives Dicts by agent.
        worker_env: Environment variables for the workers, or a function from a worker's number to them.
        worker_init: Called with its number in each worker, before the factories.
        calm_openmp: Keep torch's idle threads off the workers' cores while steps come often.
        step_timeout: Seconds after which one env's step or reset counts as hung.
        max_restarts: How often each env may be rebuilt after it crashed, hung or raised.
        recycle_steps: Replace a worker after this many steps.
        recycle_bytes: Replace a worker that has gained this much resident memory.
    """

    def __init__(
        self,
        env_fns: Iterable[Factory],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        **keywords: Any,
    ) -> None:
        if worker is not None:
            raise ValueError(
                "`worker` is not supported: it is tied to Gymnasium's private pipe protocol, which vecrt "
                "does not use. Put the logic in an env wrapper, or choose an `autoreset_mode`."
            )
        self.env_fns = arguments.check_factories(env_fns)
        self.shared_memory, self.copy, self.context, self.daemon = shared_memory, copy, context, daemon
        self.worker, self.observation_mode, self.max_concurrency = worker, observation_mode, max_concurrency
        names = "copy", "context", "daemon", "observation_mode", "max_concurrency"
        options = Options.of(
            autoreset_mode=autoreset_mode, **{name: vars(self)[name] for name in names}, **keywords
        )
        self._open(self.env_fns, options, lending.SLOTS)
        # A restart reads the last slot, so the caller must not be able to edit it.
        self._lender = lending.Lender(self._board, self._supervisor.backend.file, copy or options.replaces)
        self._rows = slice(0, self.num_envs)
        self._slot = 0
        self._usual = dict.fromkeys(range(self.num_workers), Order())
        slots = range(lending.SLOTS)
        self._all_step = [
            [np.array([STEP, x, last], np.uint8).repeat(self._count).tobytes() for x in slots]
            for last in slots
        ]
        self._is_manual = options.autoreset_mode is AutoresetMode.DISABLED
        self._timeout: tuple[int, float] | None = (
            None  # Of the last wait, with its submission, if it ran out.
        )
        self._tally = rollouts.Tally(np.zeros(self.num_envs, np.bool_))
        self._has_stepped = False  # Since the tally was last brought up to date.

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    def step(self, actions: Any, mask: np.ndarray | None = None) -> StepResult:
        """Step every env, or those in `mask`.

        Returns observations, rewards, terminations, truncations and infos.

        An env outside the mask keeps its observation, with reward 0 and no flag.
        """
        before = self._supervisor.submissions
        try:
            self.step_async(actions) if mask is None else self.step_async(actions, mask)
            return self.step_wait()
        except BaseException:
            self._give_up(before)
            raise

    # These two spell out what `supervised` does, which saves a twentieth of a cheap step.

    def step_async(self, actions: Any, mask: np.ndarray | None = None) -> None:
        supervisor = self._supervisor
        try:
            if not supervisor.begin():
                self._settle("step_async", drops=True)
                self._check_in_step()
            tasks = None
            if mask is not None:
                self._check_in_step(was_reset=True)
                tasks = np.where(self._env_mask("mask", mask), STEP, PAUSE)
            if self._is_manual:
                self._check_none_ended(tasks)
            sent = self._board.put_actions(actions, self._rows, self.num_envs)
            orders = (
                self._advance(self._board.divide_sent(sent, range(self._count)), 1) if sent else self._usual
            )
            self._submit(tasks, orders, "step")
        except Exception:
            supervisor.check_open()
            raise
        self._has_stepped = True
        self._pulse()
        supervisor.end()

    def step_wait(self, timeout: float | None = None) -> StepResult:
        supervisor = self._supervisor
        supervisor.begin()
        try:
            result = self._read(self._wait("step", timeout))
        except Exception:
            supervisor.check_open()
            raise
        supervisor.end()
        return result

    def _submit(
        self, tasks: Any, orders: dict[int, Order], activity: str | None, resets: bool = False
    ) -> None:
        """With no `tasks`, every env steps."""
        last = self._slot
        self._supervisor.is_in_doubt = True
        self._slot = slot = self._lender.slot_after(last) if self._lender.is_needed else last ^ 1
        self._board.cells[:] = self._all_step[last][slot]
        if tasks is not None:
            self._board.tasks[:] = tasks
        self._supervisor.submit(orders, activity, resets)

    def _wait(self, activity: str, timeout: float | None) -> dict[int, Any]:
        supervisor = self._supervisor
        if supervisor.activity != activity:
            raise NoAsyncCallError(
                f"Calling `{activity}_wait` without any prior call to `{activity}_async`.", activity
            )
        if (replies := supervisor.wait(True, timeout)) is None:
            self._timeout = supervisor.submissions, timeout or 0
            supervisor.end()
            raise WaitTimeout(f"The call to `{activity}_wait` has timed out after {timeout} second(s).")
        return replies

    def _read(self, replies: dict[int, Any]) -> StepResult:
        leaves = self._lender.leaves(self._slot) if self._lender.is_needed else None
        messages = [message for _, message in sorted(replies.items()) if message]
        return self._result(self._reader.read_replies(self._slot, self._rows, messages, leaves))

    def _give_up(self, before: int) -> None:
        """After an interrupt between the two halves of a call, nobody will wait for its results."""
        if self._supervisor.activity and self._supervisor.submissions != before:
            self._supervisor.is_in_doubt = True

    def _advance(self, payloads: dict[int, bytes], steps: int) -> dict[int, Order]:
        return {
            worker: request(
                "advance",
                {env: payloads[env] for env in span if env in payloads},
                bool(steps),
                observes=True,
                steps=steps,
            )
            for worker, span in enumerate(self._supervisor.spans)
        }

    def _env_mask(self, name: str, mask: Any) -> np.ndarray:
        alive = self._board.columns["alive"][self._slot] if self._plan.kind == "rows" else np.True_
        return arguments.env_mask(name, mask, self._plan, ~alive)

    def _check_none_ended(self, tasks: Any) -> None:
        ended = self._board.columns["ended"][self._slot]
        if ended.any():
            stepping = np.repeat(
                np.broadcast_to(tasks is None or tasks == STEP, self._count), np.diff(self._plan.edges)
            )
            self._refuse_ended((ended & stepping).nonzero()[0], "with options={'reset_mask': mask}")

    def reset(
        self, *, seed: Seeds = None, options: ResetOptions = None, mask: np.ndarray | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `mask` or `options["reset_mask"]`.

        An integer seeds env i with `seed + i`, and a `SeedSequence` gives each an independent stream. A list
        of seeds or of options has one entry for each env.
        """
        before = self._supervisor.submissions
        try:
            self.reset_async(seed, options) if mask is None else self.reset_async(seed, options, mask)
            return self.reset_wait()
        except BaseException:
            self._give_up(before)
            raise

    @supervised
    def reset_async(
        self, seed: Seeds = None, options: ResetOptions = None, mask: np.ndarray | None = None
    ) -> None:
        name = "mask"
        if mask is None and hasattr(options, "keys") and "reset_mask" in (options or ()):
            options, name = dict(options or ()), "options['reset_mask']"  # type: ignore[arg-type]
            mask = options.pop("reset_mask")
        resets = self._reset_payloads(range(self._count), seed, options)
        self._settle("reset_async", drops=True)
        if mask is not None or name != "mask":
            chosen = self._env_mask(name, mask)
            if not chosen.any():
                raise ValueError(
                    f"`{name}` must contain a boolean array with at least one True value, got "
                    f"reset_mask={mask}"
                )
            resets = {env: reset for env, reset in resets.items() if chosen[env]}
        self._check_may_keep(resets)
        self._renew(RESET, self._note_seeds(resets), "reset")

    @supervised
    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        return self._read(self._wait("reset", timeout))[::4]

    @supervised
    def restore(self, states: Sequence[Any], indices: Indices = None) -> Any:
        """Put states from `snapshot` into every env, or into those in `indices`. Returns all observations."""
        payloads = self._checked_states(states, indices)
        self._settle("restore", drops=True)
        self._check_may_keep(payloads)
        self._renew(RESTORE, payloads, None)
        return self._read(self._supervisor.wait() or {})[0]

    def _check_may_keep(self, renewed: dict[int, Any]) -> None:
        if len(renewed) < self._count:
            self._check_in_step(was_reset=True)

    def _renew(self, task: int, payloads: dict[int, bytes], activity: str | None) -> None:
        chosen = np.isin(np.arange(self._count), list(payloads))
        tally = self._current_tally()
        self._submit(np.where(chosen, task, KEEP), self._advance(payloads, 0), activity, bool(chosen.all()))
        self._was_reset = True
        rows = np.repeat(chosen, np.diff(self._plan.edges))
        tally.restart(rows)
        tally.whole[rows] = task == RESET

    def _current_tally(self) -> rollouts.Tally:
        if self._has_stepped:
            ended = self._board.columns["ended"][self._slot]
            self._tally, self._has_stepped = rollouts.Tally(ended.copy()), False
        return self._tally

    @supervised
    def rollout(self, policy: Callable[[Any], Any], steps: int) -> rollouts.Rollout:
        """Take `steps` steps, with `policy(observations)` running in each worker on that worker's envs.

        The policy is pickled anew in each call. With autoreset disabled, an env that ends is reset at once.
        """
        check_count("steps", steps, 1, optional=False)
        if not callable(policy):
            raise TypeError(f"`policy` must be a function from observations to actions, got {policy!r:.80}")
        if self._is_manual and self._plan.kind == "batched":
            raise ValueError(
                "a batched env whose autoreset is disabled cannot be reset row by row in a rollout"
            )
        pickled = arguments.pickled("policy", policy, policies.dumps)
        order = request("roll", pickled, steps, observes=True, steps=steps)
        self._settle("rollout", drops=True)
        self._check_in_step(was_reset=True)
        if self._is_manual:
            self._check_none_ended(None)
        tally = self._current_tally()
        self._submit(None, dict.fromkeys(self._usual, order), None)
        replies = sorted((self._supervisor.wait() or {}).items())
        shares = [pickling.loads(columns.read_header(message)[2]) for _, message in replies]
        return tally.count(rollouts.side_by_side(self._board.layout, shares))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @supervised
    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        orders = self._orders(self._choose(None), self._call_order(name, args, kwargs))
        self._settle("call_async")
        self._supervisor.submit(orders, "call")

    @supervised
    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._results(self._choose(None), self._wait("call", timeout))

    def _settle(self, call: str, drops: bool = False) -> None:
        """A call that moves the envs on `drops` a step that timed out.

        Any other leaves it to be waited for.
        """
        supervisor, patience = self._supervisor, None
        waiting = supervisor.activity
        if (
            waiting
            and self._timeout
            and self._timeout[0] == supervisor.submissions
            and (drops or waiting == "call")
        ):
            patience = self._timeout[1]
        # Workers may also still be busy with a call that failed in another worker.
        if (waiting and patience is None) or not supervisor.drain(patience):
            raise AlreadyPendingCallError(
                f"Calling `{call}` while waiting for a pending call to `{waiting}` to complete.",
                waiting or "",
            )

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        """Close the envs, and end the workers and every process that the envs started.

        The envs get `timeout` seconds, 4 by default and none with `terminate`. It is safe in any state.
        """
        super().close(timeout=timeout, terminate=terminate)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        if (lender := vars(self).pop("_lender", None)) is None:
            return
        waiting = self._supervisor.activity if self._supervisor.is_sound else None
        has_timed_out = self._timeout and self._timeout[0] == self._supervisor.submissions
        try:
            if waiting and not has_timed_out and not self._lists_infos:
                logger.warn(f"Calling `close` while waiting for a pending call to `{waiting}` to complete.")
        finally:
            self._shut_down(timeout, terminate, finish=bool(waiting) and not has_timed_out)
            lender.close()

    def __del__(self) -> None:
        """Older Gymnasium closes here, also in a forked child. The finalizer does it in the owner alone."""
