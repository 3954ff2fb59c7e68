"""A `gymnasium.vector.VectorEnv` that steps its envs in worker processes, in lockstep."""

from collections.abc import Iterable
from time import monotonic
from typing import Any, Literal

import numpy as np
from gymnasium import logger
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.async_vector_env import AsyncState

from vecrt.batching import columns
from vecrt.batching.actions import checked_leaves
from vecrt.batching.infos import batch_records
from vecrt.batching.spaces import ObservationMode
from vecrt.supervisor.backend import Backend
from vecrt.supervisor.local import LocalBackend
from vecrt.supervisor.supervisor import CLOSE_SECONDS
from vecrt.vector import lending
from vecrt.vector.base import Client, Seeds
from vecrt.vector.options import Options, check_factories, local_backend
from vecrt.worker.board import ACTION_DTYPES
from vecrt.worker.errors import WaitTimeout
from vecrt.worker.factories import Factory
from vecrt.worker.protocol import DTYPE_SHIFT, SLOT_SHIFT, STEP, STEP_SENT, Order, Reset

StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]

_IDLE, _STEPPING = AsyncState.DEFAULT, AsyncState.WAITING_STEP


class AsyncVectorEnv(Client, VectorEnv[Any, Any, np.ndarray]):
    """Gymnasium's `AsyncVectorEnv`, with many envs a worker and every space in shared memory.

    With the same seeds and actions its results equal those of `SyncVectorEnv`.

    Args:
        env_fns: Functions that each make an env. Each is called once, in its worker.
        shared_memory: Accepted for compatibility; shared memory is always used.
        copy: If true, observations are the caller's for ever. If false, arrays are views that are valid
            until the next step or reset.
        context: The start method. The default forks when that is safe, and otherwise starts clean.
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
        step_timeout: Seconds after which one env's step or reset counts as hung.
        max_restarts: How often each env may be rebuilt after it crashed, hung or raised.
        recycle_steps: Replace a worker after this many steps.
        recycle_bytes: Replace a worker whose resident memory passes this size.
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
        *,
        num_workers: int | None = None,
        caller_steps: bool = False,
        graphs: Literal["instances", "packed"] = "instances",
        step_timeout: float | None = None,
        max_restarts: int = 0,
        recycle_steps: int | None = None,
        recycle_bytes: int | None = None,
    ) -> None:
        if worker is not None:
            raise ValueError(
                "`worker` is not supported: it is tied to Gymnasium's private pipe protocol, which vecrt "
                "does not use. Put the logic in an env wrapper, or choose an `autoreset_mode`."
            )
        factories = check_factories(env_fns)
        options = Options(
            AutoresetMode(autoreset_mode),
            observation_mode,
            graphs,
            step_timeout,
            max_restarts,
            max_concurrency,
            recycle_steps,
            recycle_bytes,
        )
        self.shared_memory, self.context, self.daemon, self.worker = shared_memory, context, daemon, worker
        backend = local_backend(len(factories), options, num_workers, caller_steps, context, daemon)
        self._start(factories, backend, options, copy)

    def _start(self, factories: list[Factory], backend: Backend, options: Options, copy: bool) -> None:
        self.env_fns, self.copy = factories, copy
        self.observation_mode, self.max_concurrency = options.observation_mode, options.max_concurrency
        self._open(factories, backend, options, lending.SLOTS, len(factories))
        board = self._fleet.board
        fd = backend.file.fd if isinstance(backend, LocalBackend) else None
        # A restart reads the last slot, so the caller must not be able to edit it.
        self._lender = lending.Lender(board, fd, copy or options.replaces)
        self._state = _IDLE
        self._timed_out: tuple[AsyncState, float] | None = None
        self._was_reset = False
        self._manual = options.autoreset_mode is AutoresetMode.DISABLED
        self._workers = range(len(backend.spans))
        # For each dtype of actions: their place on the board, and the orders for each slot.
        self._routes: dict[np.dtype[Any], tuple[np.ndarray, list[dict[int, Order]]]] = {}
        self._action_shape = None if board.action_shape is None else (self.num_envs, *board.action_shape)

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `options["reset_mask"]`. An integer seeds env i with `seed + i`."""
        self.reset_async(seed, options)
        return self.reset_wait()

    def reset_async(self, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        self._settle("reset_async")
        if options is None or "reset_mask" not in options:
            self._start_reset(self._resets(seed, options))
            return
        options = dict(options)
        mask = _checked_mask(options.pop("reset_mask"), self.num_envs)
        if not mask.all():
            self._check_in_step()
            if not self._was_reset:
                raise ResetNeeded("the first reset must cover every env, but `reset_mask` leaves some out")
        self._start_reset({env: reset for env, reset in self._resets(seed, options).items() if mask[env]})

    def _start_reset(self, resets: dict[int, Reset]) -> None:
        previous = self._lender.slot
        self._post_reset(resets, self._lender.advance(), previous)
        self._state, self._was_reset = AsyncState.WAITING_RESET, True

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        self._wait(AsyncState.WAITING_RESET, timeout)
        return self._read()

    def step(self, actions: Any) -> StepResult:
        """Step every env. Returns observations, rewards, terminations, truncations and infos."""
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        fleet = self._fleet
        if self._state is not _IDLE or fleet.pending or fleet.broken or fleet.needs_reset or self._timed_out:
            self._settle("step_async")
            self._check_in_step()
        if self._manual:
            self._check_no_env_ended()
        route = self._routes.get(actions.dtype) if type(actions) is np.ndarray else None
        if route is not None and actions.shape == self._action_shape:
            route[0][...] = actions
            fleet.post(route[1][self._lender.advance()])
        else:
            fleet.post(self._route(actions))
        self._state = _STEPPING

    def _route(self, actions: Any) -> dict[int, Order]:
        """Check any form of actions, and return their orders."""
        layout, fleet = self._action_layout, self._fleet
        leaves = checked_leaves(layout, actions, self.num_envs)
        array = leaves[0] if self._action_shape else None
        if type(array) is np.ndarray and array.shape == self._action_shape and array.dtype in ACTION_DTYPES:
            if array.dtype not in self._routes:
                code = ACTION_DTYPES.index(array.dtype)
                words = [STEP | slot << SLOT_SHIFT | code << DTYPE_SHIFT for slot in range(lending.SLOTS)]
                orders = [dict.fromkeys(self._workers, Order(word)) for word in words]
                self._routes[array.dtype] = fleet.board.actions(code), orders
            place, orders = self._routes[array.dtype]
            place[...] = array
            return orders[self._lender.advance()]
        messages = []
        for span in fleet.spans:
            encoder = columns.Encoder()
            share = layout.build([leaf[span.start : span.stop] for leaf in leaves])
            # Joined now, since the order may be sent again after the caller has changed its arrays.
            messages.append([b"".join(encoder.finish((encoder.column([share]), None, None)))])
        word = STEP_SENT | self._lender.advance() << SLOT_SHIFT
        return {worker: Order(word, parts) for worker, parts in enumerate(messages)}

    def _check_no_env_ended(self) -> None:
        board = self._fleet.board
        if board.terminated.any() or board.truncated.any():
            ended = (board.terminated | board.truncated).nonzero()[0].tolist()
            raise AssertionError(  # The type that `SyncVectorEnv` raises.
                f"autoreset is disabled and the episodes of envs {ended} have ended: reset them first, "
                "with options={'reset_mask': mask}"
            )

    def step_wait(self, timeout: float | None = None) -> StepResult:
        if self._state is _STEPPING and timeout is None and not self.closed:
            self._state = _IDLE
            self._fleet.collect_all()
        else:
            self._wait(_STEPPING, timeout)
        observations, infos = self._read()
        board = self._fleet.board
        return observations, board.rewards.copy(), board.terminated.copy(), board.truncated.copy(), infos

    def _read(self) -> tuple[Any, dict[str, Any]]:
        board, replies = self._fleet.board, self._fleet.replies
        layout = board.layout
        if not any(replies.values()):
            return layout.build(self._lender.arrays()), self._batch_infos([])
        records, found = [], []
        for worker in self._workers:
            if message := replies[worker]:
                own, groups = columns.read_header(message)
                records += groups
                found.append((own, message))
        parts = self._lender.arrays()
        if board.codecs:
            ragged = [
                codec.join([codec.decode(own[position], message) for own, message in found])
                for position, codec in enumerate(board.codecs)
            ]
            parts = layout.interleave(parts, ragged)
        return layout.build(parts), self._batch_infos(records)

    def _batch_infos(self, records: list[Any]) -> Any:
        return batch_records(records, self.num_envs) if records else {}

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._settle("call_async")
        self._fleet.post(self._orders(self._choose(None), self._call_order(name, args, kwargs)))
        self._state = AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        self._wait(AsyncState.WAITING_CALL, timeout)
        return self._results(self._choose(None), self._fleet.replies)

    def _wait(self, state: AsyncState, timeout: float | None) -> None:
        if self._state is not state or self.closed:
            self._check_open()
            self._fleet.check()
            if self._timed_out is None or self._timed_out[0] is not state:
                name = state.value
                raise NoAsyncCallError(
                    f"Calling `{name}_wait` without any prior call to `{name}_async`.", name
                )
        self._state, self._timed_out = _IDLE, None
        if not self._fleet.collect(timeout):
            assert timeout is not None
            self._timed_out = state, timeout
            raise WaitTimeout(f"The call to `{state.value}_wait` has timed out after {timeout} second(s).")

    def _settle(self, call: str) -> None:
        self._check_open()
        self._fleet.check()
        waiting, patience = self._timed_out or (self._state, None)
        # Workers may still be busy with a call that timed out, or that failed in another worker. Its
        # results are dropped, so that they are never taken for those of a later call.
        if self._state is not _IDLE or not self._fleet.drain(patience):
            raise AlreadyPendingCallError(
                f"Calling `{call}` while waiting for a pending call to `{waiting.value}` to complete.",
                waiting.value,
            )
        self._timed_out = None

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        """Close the envs, and end the workers and every process that the envs started.

        The envs get `timeout` seconds, 4 by default and none with `terminate`. It is safe in any state.
        """
        super().close(timeout=timeout, terminate=terminate)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        if not hasattr(self, "_lender"):
            return
        grace = 0.0 if terminate else CLOSE_SECONDS if timeout is None else timeout
        deadline = monotonic() + grace
        try:
            if self._state is not _IDLE:
                logger.warn(
                    f"Calling `close` while waiting for a pending call to `{self._state.value}` to complete."
                )
                self._fleet.finish(grace / 2)
        finally:
            self._shut_down(max(0.0, deadline - monotonic()))
            self._lender.close()
            self._routes.clear()
            del self._lender

    def __del__(self) -> None:
        """Older Gymnasium closes here, also in a forked child. The finalizer does it in the owner alone."""


def _checked_mask(mask: Any, n: int) -> np.ndarray:
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"`options['reset_mask']` must be a numpy array, got {type(mask)}")
    if mask.shape != (n,):
        raise ValueError(f"`options['reset_mask']` must have shape `({n},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"`options['reset_mask']` must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise ValueError(
            "`options['reset_mask']` must contain a boolean array with at least one True value, "
            f"got reset_mask={mask}"
        )
    return mask
