"""What a vector env and a pool have in common: a supervisor, the spaces, and calls on the envs."""

import errno
import functools
import multiprocessing.util
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, Self, TypeVar, cast

import numpy as np
from gymnasium import Space
from gymnasium.error import ResetNeeded
from gymnasium.spaces import Dict
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from vecrt import tensors
from vecrt.batching import arrays, events, pickling, spaces
from vecrt.batching.batch import Batch, StepResult
from vecrt.batching.flags import FlagWriter
from vecrt.batching.holding import held_by
from vecrt.batching.leaves import ArrayLeaf
from vecrt.batching.packing import packed_space
from vecrt.board.board import Board
from vecrt.board.protocol import LANES, Order, request
from vecrt.supervisor import stats
from vecrt.supervisor.backend import Backend
from vecrt.supervisor.local import local_backend
from vecrt.supervisor.options import Options
from vecrt.supervisor.supervisor import Supervisor
from vecrt.system import native, openmp
from vecrt.vector import arguments, twins
from vecrt.vector.arguments import Indices, ResetOptions, Seeds
from vecrt.vector.dispatcher import Dispatcher
from vecrt.vector.lending import Lender
from vecrt.vector.runner import PolicyRunner
from vecrt.vector.sources import AllAtOnce, Source
from vecrt.vector.turns import OneThread, Turns
from vecrt.worker.factories import Factory
from vecrt.worker.progress import CLOSE_SECONDS
from vecrt.worker.snapshots import Snapshot

_Method = TypeVar("_Method", bound=Callable[..., Any])
_MASK_METHOD_KEYS = ("action_masks", "action_mask")
_LIMIT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM, errno.EFBIG)


def supervised(method: _Method) -> _Method:
    """Run a public method in its thread's turn, between the supervisor's `begin` and `end`."""

    def run(self: "Base", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        supervisor = self._supervisor
        supervisor.begin()
        try:
            result = method(self, *args, **kwargs)
        except Exception:
            supervisor.check_open()  # Another thread may have closed it under this one.
            raise
        supervisor.end()
        return result

    @functools.wraps(method)
    def call(self: "Base", /, *args: Any, **kwargs: Any) -> Any:
        self._supervisor.check_owner()
        return self._turns.run(run, self, args, kwargs)

    return cast(_Method, call)


class Base:
    """A subclass calls `_open`, and implements `_require_idle` and `_discard_pending`."""

    _any_bounds: ClassVar[bool] = False  # Whether the envs' action spaces may differ in their bounds.
    _lists_infos: ClassVar[bool] = False  # One dict for each row, in place of Gymnasium's layout.
    _is_pool: ClassVar[bool] = False
    _turns: OneThread | Turns
    closed = False
    num_envs: int
    single_observation_space: Space[Any]
    single_action_space: Space[Any]
    observation_space: Space[Any]
    action_space: Space[Any]
    render_mode: str | None
    metadata: dict[str, Any]

    def _backend(self, factories: list[Factory], options: Options) -> Backend:
        return local_backend(factories, options)

    def _batch_size(self) -> int:
        return self.num_envs

    def _require_idle(self, call: str) -> None:
        """Bring every worker to rest, or raise if `call` cannot be made now."""
        raise NotImplementedError

    def _discard_pending(self, call: str) -> None:
        """The same before a reset of all envs, which has no use for results that are under way."""
        raise NotImplementedError

    def _source(self) -> Source:
        """How a policy in the caller gets its batches."""
        return AllAtOnce(self._supervisor, self._dispatcher, self._note_step)

    def _after_acting(self) -> None:
        """A policy has been run, and every env is with the caller."""

    @property
    def _drains_failed_calls(self) -> bool:
        """Whether the workers must be free again after a call has failed in one, since steps may follow."""
        return self._runner.is_running

    def _open(self, factories: list[Factory], options: Options, slots: int) -> None:
        self.closed = True
        self._held: dict[str, list[Any]] = {}
        try:
            self._supervisor = Supervisor(self._backend(factories, options), options, type(self).__name__)
            self._turns = Turns(self._supervisor) if self._is_pool else OneThread()
            # Unlike `atexit`, this also runs at the end of a pool's child, and never in a mere fork.
            self._finalizer = multiprocessing.util.Finalize(self, self._supervisor.close, exitpriority=20)
            self._describe(options, *self._supervisor.start(slots, self._any_bounds))
        except BaseException as error:
            vars(self).pop("_lender", None)
            if hasattr(self, "_finalizer"):
                self._finalizer()
            if isinstance(error, OSError) and error.errno in _LIMIT_ERRORS:
                error.strerror = (
                    f"{error.strerror}. This process is limited to "
                    f"{native.describe_limits() or 'what is free'}: raise the limit, or use fewer workers or "
                    "envs"
                )
            raise
        self._note_step = openmp.SpinLimiter(options.calm_openmp and bool(self._processes)).note_step
        self.closed = False

    def _describe(
        self, options: Options, found: list[Any], metadata: dict[str, Any], render_mode: Any
    ) -> None:
        self._board: Board = self._supervisor.board
        self._plan = plan = self._board.plan
        # A restart reads the last slot, so the caller must not be able to edit it.
        copies = options.copy or options.replaces
        self._lender = Lender(self._board, self._supervisor.backend.file, copies, may_lend=plan.slots > 2)
        self._device = tensors.open_device(options.device)  # Only now: CUDA does not survive a fork.
        self._pinned = self._device.pin(self._board) if self._device and options.uses_cuda else None
        if self._pinned:
            self._unpin = multiprocessing.util.Finalize(self, self._pinned.close, exitpriority=21)
        self._dispatcher = Dispatcher(
            self._supervisor, self._lender, self._pinned, self._lists_infos, self._is_pool
        )
        self._runner = PolicyRunner(self._supervisor, self._dispatcher, self._device)
        self._is_manual = options.autoreset_mode is AutoresetMode.DISABLED
        self._flags = FlagWriter(plan.marks_autoreset)
        self.num_envs, self.agents = plan.edges[-1], plan.agents
        self._count, self._signatures = len(found), [own.signature for own in found]
        self._lane_of = [LANES * worker for worker, span in enumerate(self._supervisor.spans) for _ in span]
        self.single_observation_space, self.single_action_space = plan.observation_space, plan.action_space
        size = self._batch_size()
        self.action_space = batch_space(plan.action_space, size)
        by_row = [
            plan.observation_space if plan.padding else own.row_spaces[0][0]
            for own in found
            for _ in range(own.size)
        ]
        self._has_mask_methods = all(own.has_mask_method for own in found)
        batched = spaces.batched_observation_space(by_row[:size], options.observation_mode)
        self.observation_space = packed_space(plan.observation_space, batched) if plan.packed else batched
        if plan.reward_space is not None:
            self.reward_space = self.single_reward_space = plan.reward_space
        self.autoreset_mode = options.autoreset_mode
        self.metadata = {**metadata, "autoreset_mode": options.autoreset_mode}
        self.render_mode = render_mode
        self._processes = self._supervisor.backend.processes()
        self._was_reset = self._checks_twins = False

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"it holds the {type(self).__name__} itself, which cannot be copied: keep what is needed of "
            "that, such as a space, in a variable of its own"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()  # type: ignore[attr-defined]

    @property
    def num_workers(self) -> int:
        """Into how many groups the envs are divided, counting one that the caller steps."""
        return len(self._supervisor.spans)

    @property
    def processes(self) -> list[Any]:
        """The worker processes on this machine."""
        return self._supervisor.backend.processes() or self._processes

    def stats(self) -> list[stats.WorkerStats]:
        """Time, restarts and memory for each worker."""
        self._supervisor.check_open()
        return stats.measure(self._supervisor)

    @supervised
    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read the attribute if it is not callable."""
        results = self._ask("call_async", self._choose(None), self._call_order(name, args, kwargs))
        self._note_call(f"call({name!r})", self._choose(None))
        return results

    @supervised
    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """Read an attribute of every env, or of those in `indices`. As in Gymnasium, a method is called."""
        return self._ask("call_async", self._choose(indices), self._call_order(name, (), {}))

    @supervised
    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """Set an attribute of every env, or of those in `indices`. A list or tuple has one value per env.

        An env that is rebuilt gets its value again.
        """
        envs = self._choose(indices)
        values = arguments.value_list(values, len(envs))
        pickled = dict(zip(envs, map(pickling.dumps, values)))
        self._ask("set_attr", envs, lambda own: request("set", own, name, [pickled[env] for env in own]))
        for env, value in pickled.items():
            attributes = self._supervisor.histories[env].attributes
            attributes.pop(name, None)
            attributes[name] = value

    @supervised
    def apply(self, function: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        """Return `function(env)` for every env, or for those in `indices`. It runs in the workers."""
        if not callable(function):
            raise TypeError(f"`apply` takes a function of an env, got {function!r:.80}")
        pickled = arguments.pickled("function", function)
        self._hold("apply", pickled)
        envs = self._choose(indices)
        results = self._ask("apply", envs, lambda own: request("apply", own, pickled))
        self._note_call(f"apply({getattr(function, '__name__', type(function).__name__)})", envs)
        return results

    def _prepare_masks(self, key: Any) -> None:
        """If `action_masks()` gives the masks, have the envs put what it returns into their infos."""
        space, histories = self._plan.observation_space, self._supervisor.histories
        is_observed = isinstance(space, Dict) and key in space.spaces
        if key not in _MASK_METHOD_KEYS or is_observed or not self._has_mask_methods:
            return
        if histories[0].mask_key != key:
            was_reset = self._was_reset and not self._supervisor.needs_reset
            self._ask(
                "mask_key", self._choose(None), lambda own: request("report_masks", own, key, was_reset)
            )
            for history in histories:
                history.mask_key = key

    def _note_call(self, call: str, envs: list[int]) -> None:
        if call != "call('render')":
            for env in envs:
                self._supervisor.histories[env].calls.add(call)

    @supervised
    def set_reset_options(self, options: ResetOptions, indices: Indices = None) -> None:
        """Give every later autoreset these `options`: a dict, a list of one for each env, or None."""
        if self._plan.kind == "batched":
            raise ValueError("a batched env resets its own rows, so its autoresets cannot be given options")
        if not isinstance(options, list | tuple | None) and not hasattr(options, "keys"):
            raise TypeError(f"`options` must be a dict, a list of them or None, got {options!r:.80}")
        envs = self._choose(indices)
        values = [
            x if x is None else arguments.pickled("options", x)
            for x in arguments.option_list(options, len(envs))
        ]
        pickled = dict(zip(envs, values))
        self._ask(
            "set_reset_options", envs, lambda own: request("set_options", own, [pickled[x] for x in own])
        )
        for env, value in pickled.items():
            self._supervisor.histories[env].options = value

    @supervised
    def snapshot(self, indices: Indices = None) -> tuple[Any, ...]:
        """Return a picklable state of every env, or of those in `indices`, for `restore`."""
        self._check_has_results()
        envs = self._choose(indices)
        states = self._ask("snapshot", envs, lambda own: request("snapshot", own))
        given = [dict(self._supervisor.histories[env].attributes) for env in envs]
        return tuple(
            x if x.attributes is None else x._replace(attributes=own) for x, own in zip(states, given)
        )

    def _checked_states(self, states: Sequence[Any], indices: Indices) -> dict[int, Snapshot]:
        envs = self._choose(indices)
        if isinstance(states, Snapshot):
            states = [states] * len(envs)
        if not isinstance(states, Sequence) or len(states) != len(envs):
            raise ValueError(f"`states` must have one state for each of {len(envs)} envs, got {states!r:.80}")
        if len(set(envs)) != len(envs):
            raise ValueError(f"`indices` names an env twice: {envs}")
        for env, state in zip(envs, states):
            if not isinstance(state, Snapshot):
                raise TypeError(f"expected a state from `snapshot` for env {env}, got {state!r:.80}")
            if state.signature != self._signatures[env]:
                raise ValueError(
                    f"this is a state of {state.signature}, but env {env} is {self._signatures[env]}"
                )
        return dict(zip(envs, states))

    def _note_states(self, states: dict[int, Snapshot]) -> dict[int, bytes]:
        """A restore undoes a later `set_attr`, which a restart must not bring back."""
        for env, state in states.items():
            if state.attributes is not None:
                self._supervisor.histories[env].attributes = dict(state.attributes)
        return {env: state.data for env, state in states.items()}

    def _call_order(self, name: str, args: Any, kwargs: Any) -> Callable[[list[int]], Order]:
        if name in ("reset", "step", "close"):
            raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        pickled = pickling.dumps((args, kwargs))
        self._hold(name, pickled)
        return lambda own: request("call", own, name, pickled)

    def _hold(self, call: str, pickled: bytes) -> None:
        """An env may keep a reference into Ray's store, so that lives until the same call passes others."""
        if held := held_by(pickled):
            self._held[call] = held

    def _ask(self, call: str, envs: list[int], make: Callable[[list[int]], Order]) -> tuple[Any, ...]:
        """Send each worker `make(its envs)`, and return each env's result."""
        orders = self._orders(envs, make, self._lane_of)
        self._require_idle(call)
        self._supervisor.submit(orders)
        try:
            return self._results(envs, self._supervisor.wait() or {}, self._lane_of)
        except Exception:
            if self._supervisor.is_sound and self._drains_failed_calls:
                self._supervisor.drain()
            raise

    @staticmethod
    def _orders(
        envs: list[int], make: Callable[[list[int]], Order], lane_of: Sequence[int]
    ) -> dict[int, Order]:
        shares: dict[int, list[int]] = {}
        for env in envs:
            shares.setdefault(lane_of[env], []).append(env)
        return {lane: make(own) for lane, own in shares.items()}

    def _results(self, envs: list[int], replies: dict[int, Any], lane_of: Sequence[int]) -> tuple[Any, ...]:
        results = {lane: iter(pickling.loads(message)) for lane, message in replies.items()}
        found = [next(results[lane_of[env]]) for env in envs]
        try:
            return tuple(map(pickling.loads, found))
        except Exception:
            self._supervisor.end()  # Only this call has failed.
            raise

    def _result(self, batch: Batch) -> StepResult:
        """A batch as the user gets it."""
        if batch.infos or batch.agent_flags or events.any_restarted(batch.events):
            self._flags.add_flags(batch)
        result = batch.observations, batch.rewards, batch.terminated, batch.truncated, batch.infos
        return self._on_device(result) if self._device else result

    def _on_device(self, result: StepResult) -> StepResult:
        assert self._device is not None
        observations, rewards, terminated, truncated, infos = result
        rewards, terminated, truncated = map(self._device.tensor, (rewards, terminated, truncated))
        return (
            self._device.observations(self._board.layout, observations),
            rewards,
            terminated,
            truncated,
            infos,
        )

    def _on_host(self, observations: Any) -> Any:
        """A batch whose array leaves may have come as tensors from the pinned board, for NumPy."""
        layout = self._board.layout
        parts = zip(layout.leaves, layout.split(observations))
        return layout.build([arrays.to_numpy(x) if isinstance(leaf, ArrayLeaf) else x for leaf, x in parts])

    def _choose(self, indices: Indices) -> list[int]:
        return arguments.choose(indices, self._count)

    def _reset_payloads(
        self, envs: Sequence[int], seed: Seeds, options: ResetOptions
    ) -> dict[int, tuple[Any, bytes]]:
        """By env: its seed, and the arguments of its reset."""
        pairs = zip(
            envs, arguments.seed_list(seed, envs, self._plan), arguments.option_list(options, len(envs))
        )
        return {
            env: (own, arguments.pickled("options", self._reset_arguments(own, x))) for env, own, x in pairs
        }

    def _reset_arguments(self, seed: Any, options: Any) -> dict[str, Any]:
        return {"seed": seed, "options": options}

    def _note_seeds(self, resets: dict[int, tuple[Any, bytes]]) -> dict[int, bytes]:
        for env, (seed, _) in resets.items():
            if seed is not None:
                self._supervisor.histories[env].seed = seed
        return {env: payload for env, (_, payload) in resets.items()}

    def _note_full_reset(self, resets: dict[int, tuple[Any, bytes]]) -> None:
        """The first one is checked for twins, unless the caller asks for those by giving a seed twice."""
        seeds = [repr(seed) for seed, _ in resets.values() if seed is not None]
        is_first = not self._was_reset and len(resets) == self._count
        may_have_twins = self._plan.kind == "batched" and self._count > 1 and len(set(seeds)) == len(seeds)
        self._checks_twins = may_have_twins and (is_first or self._checks_twins)

    def _check_no_twins(self) -> None:
        """After a reset of all envs. It raises again after each reset that gives twins."""
        self._dispatcher.finish_tasks()
        rows = slice(0, self.num_envs)
        leaves = [self._dispatcher.latest(number, rows) for number in range(len(self._board.leaves))]
        ask = pickling.dumps(twins.seed_taken)
        twins.check_no_twins(
            leaves,
            self._plan.edges,
            lambda: self._ask("reset", self._choose(None), lambda own: request("apply", own, ask)),
        )
        self._checks_twins = False

    def _check_in_step(self) -> None:
        """Raise if a failure or an interrupt has left the envs in need of a reset."""
        if cause := self._supervisor.needs_reset:
            raise ResetNeeded(f"the envs are out of step, so reset all of them. The cause: {cause}")

    def _check_has_results(self) -> None:
        """As `_check_in_step`, and also raise before the first reset."""
        self._check_in_step()
        if not self._was_reset:
            raise ResetNeeded("the envs have not been reset yet, and the first reset must cover all of them")

    def _refuse_ended(self, rows: np.ndarray, how: str) -> None:
        if len(rows):
            raise AssertionError(  # The type that `SyncVectorEnv` raises.
                f"autoreset is disabled and the episodes of envs {rows.tolist()} have ended: reset them "
                f"first, {how}"
            )

    def _shut_down(self, timeout: float | None, terminate: bool, finish: bool = False) -> None:
        lender = vars(self).pop("_lender", None)
        if lender is None:  # It is closed, or was never opened.
            return
        self._processes = self.processes
        self.closed = True
        grace = CLOSE_SECONDS if timeout is None else timeout
        self._supervisor.close(0.0 if terminate else grace, finish)
        self._finalizer.cancel()
        if self._pinned:
            self._unpin()
        del self._board, self._dispatcher, self._runner, self._pinned
        lender.close()
