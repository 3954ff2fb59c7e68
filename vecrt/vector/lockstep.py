"""A `gymnasium.vector.VectorEnv` that steps its envs in worker processes, in lockstep."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import logger
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv

from vecrt.acting.policy import AnyPolicy
from vecrt.batching.batch import Batch, StepResult
from vecrt.batching.rollouts import Rollout
from vecrt.batching.spaces import ObservationMode
from vecrt.board.protocol import KEEP, PAUSE, RESET, RESTORE, STEP
from vecrt.supervisor.options import Options
from vecrt.vector import arguments, lending
from vecrt.vector.arguments import Indices, ResetOptions, Seeds
from vecrt.vector.base import Base, supervised
from vecrt.vector.sources import Halves
from vecrt.vector.turns import OneThread
from vecrt.worker.errors import WaitTimeout
from vecrt.worker.factories import Factory


class _Timeout(NamedTuple):
    """A wait that ran out."""

    submissions: int  # The supervisor's count at that time, which tells whether orders have gone out since.
    seconds: float


class AsyncVectorEnv(Base, VectorEnv[Any, Any, np.ndarray]):
    """Gymnasium's `AsyncVectorEnv`, with many envs a worker and every space in shared memory.

    With the same seeds and actions its results equal those of `SyncVectorEnv`. A factory may also return a
    PettingZoo env or a `gymnasium.vector.VectorEnv`, which then owns several rows of the batch.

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
        threads_per_worker: For envs that wait: that many of a worker's envs may do so at one time. Each
            env stays on one thread. Envs with `async def` methods need no threads.
        caller_steps: The caller steps a share itself, in place of one worker. That share has no crash
            isolation and no timeout.
        device: Batches come as torch tensors on this device, such as "cuda" or "cpu".
        graphs: "instances" for tuples of `GraphInstance`, "packed" for a `GraphBatch`.
        agents: "rows" gives each agent of a multi-agent env a row, and "dict" gives Dicts by agent.
        pad: Pad the spaces of envs or agents that differ. `infos["action_mask"]` marks the actions that a
            row has, and `infos["task"]` numbers the distinct spaces.
        labels: A number for each env, which its observations then have under "label".
        worker_env: Environment variables for the workers, or a function from a worker's number to them.
        worker_init: Called with its number in each worker, before the factories.
        calm_openmp: Keep torch's idle threads off the workers' cores while steps come often.
        step_timeout: Seconds after which one env's step or reset counts as hung.
        max_restarts: How often each env may be rebuilt after it crashed, hung or raised.
        recycle_steps: Replace a worker after this many steps.
        recycle_bytes: Replace a worker that has gained this much resident memory.
    """

    _turns: OneThread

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
        # Gymnasium's class has these attributes.
        self.shared_memory = shared_memory
        self.copy = copy
        self.context = context
        self.daemon = daemon
        self.worker = worker
        self.observation_mode = observation_mode
        self.max_concurrency = max_concurrency
        options = Options.of(
            copy=copy,
            context=context,
            daemon=daemon,
            observation_mode=observation_mode,
            autoreset_mode=autoreset_mode,
            max_concurrency=max_concurrency,
            **keywords,
        )
        slots = 2 if options.uses_cuda else lending.SLOTS  # Pinned slots are never lent.
        self._open(self.env_fns, options, slots)
        self._rows = slice(0, self.num_envs)
        # As in Gymnasium, `step` goes through the `step_async` and `step_wait` of a subclass.
        has_own_async = type(self).step_async is not AsyncVectorEnv.step_async
        has_own_wait = type(self).step_wait is not AsyncVectorEnv.step_wait
        self._steps_in_one = not (has_own_async or has_own_wait or self._is_manual)
        self._last_timeout: _Timeout | None = None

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
        # This spells out what `supervised` does, which saves a tenth of a cheap step.
        supervisor, lock = self._supervisor, self._turns.lock
        if not lock.acquire(False):
            raise self._turns.refusal()
        try:
            if mask is not None or not self._steps_in_one or not supervisor.begin():
                return self._step_async_and_wait(actions, mask)
            self._note_step()
            result = self._dispatcher.step_all(actions)
            self._runner.has_manual_steps = True
            if isinstance(result, Batch):
                result = self._result(result)
            elif self._device:
                result = self._on_device(result)
            supervisor.end()
        except Exception:
            supervisor.check_open()
            raise
        finally:
            lock.release()
        return result

    def _step_async_and_wait(self, actions: Any, mask: np.ndarray | None) -> StepResult:
        before = self._supervisor.submissions
        try:
            if mask is None:  # A subclass written for Gymnasium has no `mask`.
                self.step_async(actions)
            else:
                self.step_async(actions, mask)
            return self.step_wait()
        except BaseException:
            self._supervisor.give_up(before)
            raise

    @supervised
    def step_async(self, actions: Any, mask: np.ndarray | None = None) -> None:
        if not self._supervisor.is_ready_to_step:
            self._require_idle("step_async", discard_pending=True)
            self._check_in_step()
        tasks: np.ndarray | int = STEP
        if mask is not None:
            self._check_has_results()
            tasks = np.where(self._env_mask("mask", mask), STEP, PAUSE)
        if self._is_manual:
            self._check_none_ended(tasks)
        payloads = self._dispatcher.put_actions(actions, self._rows, self.num_envs)
        self._dispatcher.send_all(tasks, payloads, "step")
        if mask is None:
            self._runner.has_manual_steps = True
        else:
            self._runner.note_steps(np.equal(tasks, STEP)[self._dispatcher.env_of_row])
        self._note_step()

    @supervised
    def step_wait(self, timeout: float | None = None) -> StepResult:
        if self._supervisor.activity != "step":
            raise _no_call("step")
        batch = self._dispatcher.receive_all(timeout)
        if batch is None:
            raise self._timed_out("step", timeout)
        return self._result(batch)

    def _timed_out(self, activity: str, timeout: float | None) -> WaitTimeout:
        self._last_timeout = _Timeout(self._supervisor.submissions, timeout or 0)
        self._supervisor.end()
        return WaitTimeout(f"The call to `{activity}_wait` has timed out after {timeout} second(s).")

    def _timed_out_after(self) -> float | None:
        """If a wait for the latest orders ran out, its timeout."""
        last = self._last_timeout
        if last is None or last.submissions != self._supervisor.submissions:
            return None
        return last.seconds

    def _env_mask(self, name: str, mask: Any) -> np.ndarray:
        alive = self._dispatcher.latest("alive", self._rows) if self._plan.kind == "rows" else np.True_
        return arguments.env_mask(name, mask, self._plan, ~alive)

    def _check_none_ended(self, tasks: np.ndarray | int) -> None:
        ended = self._dispatcher.latest("ended", self._rows)
        if ended.any():
            is_stepping = np.broadcast_to(tasks == STEP, self._count)[self._dispatcher.env_of_row]
            self._refuse_ended((ended & is_stepping).nonzero()[0], "with options={'reset_mask': mask}")

    def reset(
        self, *, seed: Seeds = None, options: ResetOptions = None, mask: np.ndarray | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `mask` or `options["reset_mask"]`.

        An integer seeds env i with `seed + i`, and a `SeedSequence` gives each an independent stream. A list
        of seeds or of options has one entry for each env.
        """
        return self._turns.run(self._reset_async_and_wait, seed, options, mask)

    def _reset_async_and_wait(self, seed: Seeds, options: ResetOptions, mask: np.ndarray | None) -> Any:
        before = self._supervisor.submissions
        try:
            if mask is None:
                self.reset_async(seed, options)
            else:
                self.reset_async(seed, options, mask)
            return self.reset_wait()
        except BaseException:
            self._supervisor.give_up(before)
            raise

    @supervised
    def reset_async(
        self, seed: Seeds = None, options: ResetOptions = None, mask: np.ndarray | None = None
    ) -> None:
        name = None if mask is None else "mask"  # How the user gave the mask, if there is one.
        if mask is None and hasattr(options, "keys") and "reset_mask" in (options or ()):
            name = "options['reset_mask']"
            options = dict(options or ())  # type: ignore[arg-type]
            mask = options.pop("reset_mask")
        resets = self._reset_payloads(range(self._count), seed, options)
        self._require_idle("reset_async", discard_pending=True)
        if name is not None:
            chosen = self._env_mask(name, mask)
            if not chosen.any():
                raise ValueError(
                    f"`{name}` must contain a boolean array with at least one True value, got "
                    f"reset_mask={mask}"
                )
            resets = {env: reset for env, reset in resets.items() if chosen[env]}
        self._check_may_keep(resets)
        self._note_full_reset(resets)
        self._renew(RESET, self._note_seeds(resets), "reset")

    @supervised
    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        if self._supervisor.activity != "reset":
            raise _no_call("reset")
        batch = self._dispatcher.receive_all(timeout)
        if batch is None:
            raise self._timed_out("reset", timeout)
        if self._checks_twins:
            self._check_no_twins()
        observations, _, _, _, infos = self._result(batch)
        return observations, infos

    @supervised
    def restore(self, states: Sequence[Any], indices: Indices = None) -> Any:
        """Put states from `snapshot` into every env, or into those in `indices`. Returns all observations."""
        chosen = self._checked_states(states, indices)
        self._require_idle("restore", discard_pending=True)
        self._check_may_keep(chosen)
        self._renew(RESTORE, self._note_states(chosen), None)
        batch = self._dispatcher.receive_all()
        assert batch is not None
        observations, _, _, _, _ = self._result(batch)
        return observations

    def _check_may_keep(self, renewed: dict[int, Any]) -> None:
        """The envs that are not reset or restored keep their last results, so they must have some."""
        if len(renewed) < self._count:
            self._check_has_results()

    def _renew(self, task: int, payloads: dict[int, bytes], activity: str | None) -> None:
        """Have the envs in `payloads` do `task`, which is a reset or a restore."""
        chosen = np.isin(np.arange(self._count), list(payloads))
        tasks = np.where(chosen, task, KEEP)
        self._dispatcher.send_all(tasks, payloads, activity, renews_all=bool(chosen.all()))
        self._was_reset = True
        self._runner.note_renewal(chosen[self._dispatcher.env_of_row], task)

    @supervised
    def rollout(
        self,
        policy: AnyPolicy,
        steps: int,
        *,
        where: Literal["workers", "caller"] | None = None,
        overlap: bool | None = None,
        mask_key: str | None = None,
        info_keys: Sequence[str] = (),
    ) -> Rollout:
        """Take `steps` steps with a function of the observations, or a `vecrt.Policy`.

        With autoreset disabled, an env that ends is reset at once.

        Args:
            where: In the "workers", a copy of the policy acts on each worker's envs. That is the default,
                unless there is a `device` or `overlap`.
            overlap: In the caller, the envs with even numbers step while the policy has those with odd ones,
                and the other way round. It is the default if batches are on a GPU.
            mask_key: Where `context.masks` come from: a key of the info, or of a Dict observation.
            info_keys: The infos to keep as `rollout.infos`.
        """
        request = self._runner.request(policy, steps, mask_key, info_keys)
        if where not in ("workers", "caller", None):
            raise ValueError(f"`where` must be 'workers' or 'caller', got {where!r}")
        if where == "workers" and overlap:
            raise ValueError("`overlap` is for a policy in the caller: in the workers, nobody waits anyway")
        self._discard_pending("rollout")
        self._check_has_results()
        if self._is_manual:
            self._check_none_ended(STEP)
        self._prepare_masks(mask_key)
        if where == "workers" or (where is None and not overlap and self._device is None):
            return self._runner.rollout_in_workers(request)
        if overlap is None:
            overlap = self._device is not None and self._device.is_gpu
        source = self._source()
        if overlap and self._count > 1:
            source = Halves(self._supervisor, self._dispatcher, self._note_step)
        return self._runner.rollout_in_caller(request, source)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @supervised
    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        orders = self._orders(self._choose(None), self._call_order(name, args, kwargs), self._lane_of)
        self._require_idle("call_async")
        self._supervisor.submit(orders, "call")
        self._note_call(f"call({name!r})", self._choose(None))

    @supervised
    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        if self._supervisor.activity != "call":
            raise _no_call("call")
        replies = self._supervisor.wait(True, timeout)
        if replies is None:
            raise self._timed_out("call", timeout)
        return self._results(self._choose(None), replies, self._lane_of)

    def _discard_pending(self, call: str) -> None:
        self._require_idle(call, discard_pending=True)

    def _require_idle(self, call: str, discard_pending: bool = False) -> None:
        """Wait until the workers are idle, or raise if an `_async` call is pending.

        If the last wait timed out, `discard_pending=True` throws that step away.
        """
        if self._runner.is_running:
            if discard_pending:
                raise RuntimeError(f"`{call}` cannot be called while vecrt is running a policy on these envs")
            self._dispatcher.finish_tasks()
            return
        waiting = self._supervisor.activity
        patience = None
        if waiting and (discard_pending or waiting == "call"):
            patience = self._timed_out_after()
        # Workers may also still be busy with a call that failed in another worker.
        if (waiting and patience is None) or not self._dispatcher.drop_tasks(patience):
            raise AlreadyPendingCallError(
                f"Calling `{call}` while waiting for a pending call to `{waiting}` to complete.",
                waiting or "",
            )

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        """Close the envs, and end the workers and every process that the envs started.

        Each env gets `timeout` seconds, 4 by default and none with `terminate`, and then their threads and
        their processes do. It is safe in any state.
        """
        super().close(timeout=timeout, terminate=terminate)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        if "_lender" not in vars(self):  # It is closed, or was never opened.
            return
        waiting = self._supervisor.activity if self._supervisor.is_sound else None
        has_timed_out = self._timed_out_after() is not None
        try:
            if waiting and not has_timed_out and not self._lists_infos:
                logger.warn(f"Calling `close` while waiting for a pending call to `{waiting}` to complete.")
        finally:
            self._shut_down(timeout, terminate, finish=bool(waiting) and not has_timed_out)

    def __del__(self) -> None:
        """Older Gymnasium closes here, also in a forked child. The finalizer does it in the owner alone."""


def _no_call(activity: str) -> NoAsyncCallError:
    return NoAsyncCallError(
        f"Calling `{activity}_wait` without any prior call to `{activity}_async`.", activity
    )
