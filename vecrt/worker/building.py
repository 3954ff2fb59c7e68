"""From what a factory returns to a worker's record of that env, and to its description for the caller."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from gymnasium.vector import AutoresetMode

from vecrt.batching.leaves import find_leaves
from vecrt.batching.spaces import SpaceSharer
from vecrt.worker import snapshots
from vecrt.worker.factories import Factory
from vecrt.worker.kinds import layers
from vecrt.worker.record import Record, record_for


class Description(NamedTuple):
    """What a worker reports about each env that it has built."""

    kind: str
    size: int
    row_spaces: list[tuple[Any, Any]]  # Of observations and of actions, for each agent or for all rows.
    reward_space: Any
    agents: tuple[Any, ...]
    signature: str
    is_async: bool
    takes_turns: bool
    has_mask_method: bool


class Builder:
    """Its worker sets the public attributes before the first env is built.

    Attributes:
        async_places: Of the envs that have an async `step`, `reset` or `close`.
    """

    def __init__(self, has_threads: bool) -> None:
        self.factories: Sequence[Factory] = ()
        self.agents = "rows"
        self.mode = AutoresetMode.NEXT_STEP
        self.pads = False
        self.async_places: set[int] = set()
        self._has_threads = has_threads

    def record_for(self, index: int, env: Any) -> Record:
        if inspect.iscoroutine(env):
            env.close()
            raise TypeError("a factory cannot be async: return the env, and await what it needs in `reset`")
        if self._wrap_async_methods(env):
            self.async_places.add(index)
        record = record_for(index, env, self.agents, self.mode, self.pads)
        for observation_space, action_space in record.kind.row_spaces:
            find_leaves(observation_space, "observation")  # These refuse a space that is too deep.
            find_leaves(action_space, "action")
        return record

    def _wrap_async_methods(self, env: Any) -> bool:
        """Let code that is not async call them, as Gymnasium's wrappers do. Returns if there are any."""
        if isinstance(env, type):
            return False
        found = [
            (layer, name)
            for layer in layers(env)
            for name in ("step", "reset", "close")
            if _is_async(getattr(layer, name, None))
        ]
        if not found:
            return False
        if self._has_threads:
            raise ValueError(
                f"`{found[0][1]}` is async, so the envs all wait at the same time already: leave out "
                "`threads_per_worker`, and give calls that block to `asyncio.to_thread`"
            )
        from vecrt.worker.executors.coroutines import Blocking  # Only these envs need asyncio.

        for layer, name in found:
            setattr(layer, name, Blocking(layer, name))
        return True

    def describe(self, records: Sequence[Record]) -> list[Description]:
        kinds = [record.kind for record in records]
        share = SpaceSharer().share
        return [
            Description(
                kind=kind.name,
                size=kind.size,
                row_spaces=[(share(seen), share(done)) for seen, done in kind.row_spaces],
                reward_space=kind.reward_space,
                agents=kind.agents,
                signature=snapshots.signature(kind),
                is_async=index in self.async_places,
                takes_turns=kind.takes_turns,
                has_mask_method=kind.has_mask_method(),
            )
            for index, kind in enumerate(kinds)
        ]


def _is_async(method: Any) -> bool:
    """Also under a decorator that passes the coroutine on."""
    return inspect.iscoroutinefunction(method) or inspect.iscoroutinefunction(inspect.unwrap(method))


def find_twice_built(records: Sequence[Record]) -> list[tuple[int, int]]:
    """Pairs of places whose factories returned the same env."""
    first_places: dict[int, int] = {}
    pairs = []
    for record in records:
        env = record.kind.env
        first = first_places.setdefault(id(getattr(env, "unwrapped", env)), record.index)
        if first != record.index:
            pairs.append((first, record.index))
    return pairs
