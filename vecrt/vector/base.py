"""What a vector env and a pool have in common: a fleet, its spaces, and calls on its envs."""

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector.utils import batch_space
from multiprocess.util import Finalize

from vecrt.batching import pickling, spaces
from vecrt.batching.layout import Layout
from vecrt.batching.packing import packed_space
from vecrt.supervisor import stats
from vecrt.supervisor.backend import Backend
from vecrt.supervisor.supervisor import Fleet
from vecrt.vector.options import Options
from vecrt.worker.factories import Factory
from vecrt.worker.protocol import CALL, SLOT_SHIFT, Order, Reset, request

Indices = int | Iterable[int] | None
Seeds = int | Sequence[int | None] | None


class Client:
    """The caller's side of a fleet. Subclasses decide when envs step and how results are batched."""

    closed = False
    num_envs: int
    single_observation_space: Space[Any]
    single_action_space: Space[Any]
    observation_space: Space[Any]
    action_space: Space[Any]

    def _open(
        self, factories: list[Factory], backend: Backend, options: Options, slots: int, batch_size: int
    ) -> None:
        self._fleet = fleet = Fleet(factories, backend, options)
        # Unlike `atexit`, this runs before `multiprocess` joins its children, and never in a forked child.
        self._finalizer = Finalize(self, fleet.close, exitpriority=10)
        try:
            found = fleet.start(slots)
            plan = fleet.board.plan
            self.single_observation_space = plan.observation_space
            self.single_action_space = plan.action_space
            self.action_space = batch_space(plan.action_space, batch_size)
            mode = options.observation_mode
            batched = spaces.batched_observation_space(found.observation_spaces[:batch_size], mode)
            self.observation_space = packed_space(plan.observation_space, batched) if plan.packed else batched
        except BaseException:
            self.closed = True
            self._finalizer()
            raise
        self.num_envs = len(factories)
        self.autoreset_mode = options.autoreset_mode
        self.metadata = {**found.metadata, "autoreset_mode": options.autoreset_mode}
        self.render_mode = found.render_mode
        self._processes = backend.processes()
        self._action_layout = Layout(plan.action_space, "actions")
        self._worker_of = [worker for worker, span in enumerate(fleet.spans) for _ in span]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()  # type: ignore[attr-defined]

    @property
    def num_workers(self) -> int:
        """Into how many groups the envs are divided, counting one that the caller steps."""
        return len(self._fleet.spans)

    @property
    def processes(self) -> list[Any]:
        """The worker processes on this machine."""
        return self._processes if self._fleet.broken else self._fleet.backend.processes()

    def stats(self) -> list[stats.WorkerStats]:
        """Time, restarts and memory for each worker."""
        self._check_open()
        return stats.measure(self._fleet)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read the attribute if it is not callable."""
        return self._call(None, name, args, kwargs)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """Read an attribute of every env, or of those in `indices`. As in Gymnasium, a method is called."""
        return self._call(indices, name, (), {})

    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """Set an attribute of every env, or of those in `indices`. A list or tuple has one value per env.

        An env that is rebuilt gets its value again.
        """
        self._check_open()
        envs = self._choose(indices)
        if not isinstance(values, list | tuple):
            values = [values] * len(envs)
        if len(values) != len(envs):
            raise ValueError(
                "Values must be a list or tuple with length equal to the number of environments. "
                f"Got `{len(values)}` values for {len(envs)} environments."
            )
        pickled = dict(zip(envs, map(pickling.dumps, values)))
        self._ask("set_attr", envs, lambda own: request("set", own, name, [pickled[env] for env in own]))
        self._fleet.replies.clear()  # A pool would take them for those of its next steps.
        assert self._fleet.ledger is not None
        for env, value in pickled.items():
            attributes = self._fleet.ledger.attributes[env]
            attributes.pop(name, None)  # They are applied again in the order in which they were set.
            attributes[name] = value

    def _call(self, indices: Indices, name: str, args: Any, kwargs: Any) -> tuple[Any, ...]:
        envs = self._choose(indices)
        return self._results(envs, self._ask("call_async", envs, self._call_order(name, args, kwargs)))

    def _apply(self, indices: Indices, function: Callable[[Any], Any]) -> tuple[Any, ...]:
        """Return `function(env)` for each env, run in its worker."""
        envs = self._choose(indices)
        return self._results(envs, self._ask("call_async", envs, lambda own: request("apply", own, function)))

    @staticmethod
    def _call_order(name: str, args: Any, kwargs: Any) -> Callable[[list[int]], Order]:
        if name in ("reset", "step", "close"):
            raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        arguments = pickling.dumps((args, kwargs))
        return lambda own: request("call", own, name, arguments)

    def _ask(self, call: str, envs: list[int], make: Callable[[list[int]], Order]) -> dict[int, Any]:
        """Send each worker `make(its envs)`, and return the replies."""
        self._settle(call)
        self._fleet.post(self._orders(envs, make))
        self._fleet.collect(None)
        return self._fleet.replies

    def _settle(self, call: str) -> None:
        """Bring every worker to rest and clear the replies, or raise if `call` cannot be made now."""
        raise NotImplementedError

    def _orders(self, envs: list[int], make: Callable[[list[int]], Order]) -> dict[int, Order]:
        shares: dict[int, list[int]] = {}
        for env in envs:
            shares.setdefault(self._worker_of[env], []).append(env)
        return {worker: make(own) for worker, own in shares.items()}

    def _results(self, envs: list[int], replies: dict[int, Any]) -> tuple[Any, ...]:
        results = {worker: iter(pickling.loads(replies.pop(worker))) for worker in list(replies)}
        return tuple(pickling.loads(next(results[self._worker_of[env]])) for env in envs)

    def _choose(self, indices: Indices) -> list[int]:
        if indices is None:
            return list(range(self.num_envs))
        envs = [operator.index(env) for env in (indices if isinstance(indices, Iterable) else [indices])]
        for env in envs:
            if not 0 <= env < self.num_envs:
                raise IndexError(f"there is no env {env}: the envs are 0 to {self.num_envs - 1}")
        return envs

    def _seed_list(self, seed: Seeds) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, numbers.Integral):
            seed = range(int(seed), int(seed) + self.num_envs)
        if not isinstance(seed, Sequence | np.ndarray):
            raise TypeError(f"`seed` must be an integer, a list of them or None, got {seed!r}")
        if len(seed) != self.num_envs:
            raise ValueError(
                "If seeds are passed as a list the length must match "
                f"num_envs={self.num_envs} but got length={len(seed)}."
            )
        return [int(value) if isinstance(value, np.integer) else value for value in seed]

    def _resets(self, seed: Seeds, options: dict[str, Any] | None) -> dict[int, Reset]:
        pickled = None if options is None else pickling.dumps(options)
        return {env: (own, pickled) for env, own in enumerate(self._seed_list(seed))}

    def _post_reset(self, resets: dict[int, Reset], slot: int, previous: int) -> None:
        fleet = self._fleet
        assert fleet.ledger is not None
        for env, (seed, _) in resets.items():
            if seed is not None:
                fleet.ledger.seeds[env] = seed
        orders = {}
        for worker, span in enumerate(fleet.spans):
            own = {env: resets[env] for env in span if env in resets}
            parts = request("reset", own, slot, previous).parts
            orders[worker] = Order(CALL | slot << SLOT_SHIFT, parts)
        fleet.needs_reset = None
        fleet.post(orders)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError(
                f"Trying to operate on `{type(self).__name__}`, after a call to `close()`."
            )

    def _check_in_step(self) -> None:
        if self._fleet.needs_reset:
            raise ResetNeeded(
                f"the envs are out of step, so reset all of them. The cause: {self._fleet.needs_reset}"
            )

    def _shut_down(self, grace: float) -> None:
        self._processes = self.processes
        self.closed = True
        self._finalizer.cancel()
        self._fleet.close(grace)
