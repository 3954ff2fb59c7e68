"""What a vector env and a pool have in common: calls on the envs, and what goes into and out of a step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.spaces import Dict

from vecrt.batching import arrays, events, pickling
from vecrt.batching.batch import Batch, StepResult
from vecrt.batching.holding import held_by
from vecrt.batching.leaves import ArrayLeaf
from vecrt.board.protocol import Order, request
from vecrt.vector import arguments, twins
from vecrt.vector.arguments import Indices, ResetOptions, Seeds
from vecrt.vector.owner import WorkerOwner
from vecrt.vector.sources import AllAtOnce, Source
from vecrt.worker.snapshots import Snapshot

_Method = TypeVar("_Method", bound=Callable[..., Any])
_MASK_METHOD_KEYS = ("action_masks", "action_mask")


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


class Base(WorkerOwner):
    """A subclass calls `_open`, and implements `_require_idle` and `_discard_pending`."""

    _was_reset = False
    _checks_twins = False  # Whether the reset that is under way is to be checked for twins.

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
            attributes.pop(name, None)  # A restart sets them in the order in which they were last set.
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
        """A restart does not repeat calls, so its warning names those that may have changed an env."""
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
        pickled: dict[int, bytes | None] = {}
        for env, given in zip(envs, arguments.option_list(options, len(envs))):
            pickled[env] = None if given is None else arguments.pickled("options", given)

        def make_order(own: list[int]) -> Order:
            return request("set_options", own, [pickled[env] for env in own])

        self._ask("set_reset_options", envs, make_order)
        for env, value in pickled.items():
            self._supervisor.histories[env].options = value

    @supervised
    def snapshot(self, indices: Indices = None) -> tuple[Any, ...]:
        """Return a picklable state of every env, or of those in `indices`, for `restore`."""
        self._check_has_results()
        envs = self._choose(indices)
        states = []
        for env, state in zip(envs, self._ask("snapshot", envs, lambda own: request("snapshot", own))):
            if state.attributes is not None:  # Only the caller knows what `set_attr` has given.
                state = state._replace(attributes=dict(self._supervisor.histories[env].attributes))
            states.append(state)
        return tuple(states)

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
            self._held_by_call[call] = held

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
        """A reply is a list of pickles, one for each env of its order. Return the values, as `envs` go."""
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
        observations = self._device.observations(self._board.layout, observations)
        return observations, rewards, terminated, truncated, infos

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
        seeds = arguments.seed_list(seed, envs, self._plan)
        resets = {}
        for env, own_seed, own_options in zip(envs, seeds, arguments.option_list(options, len(envs))):
            payload = arguments.pickled("options", self._reset_arguments(own_seed, own_options))
            resets[env] = own_seed, payload
        return resets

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
