"""Noticing batched envs that ignore their seeds, and would fill a batch with the same episodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Rows that differ in this many fractions were drawn at random, and do not agree with another env's by chance.
_RANDOM_VALUES = 6


def check_no_twins(
    leaves: list[np.ndarray], edges: Sequence[int], ask_seeds: Callable[[], Sequence[Any]]
) -> None:
    """`leaves` has the arrays of the first observations. `ask_seeds` returns each env's `seed_taken`."""
    blocks = [[leaf[start:stop] for leaf in leaves] for start, stop in zip(edges, edges[1:])]
    shortest = min(np.diff(edges))
    earlier: dict[bytes, int] = {}
    seeds: Sequence[Any] = ()
    for env, block in enumerate(blocks):
        twin = earlier.setdefault(b"".join(leaf[:shortest].tobytes() for leaf in block), env)
        if twin == env or not leaves:
            continue
        seeds = seeds or ask_seeds()
        is_unknown = seeds[env] is None
        if _looks_random(block) if is_unknown else seeds[env] == seeds[twin]:
            raise ValueError(
                f"the batched envs {twin} and {env} ignore the seeds that `reset` gives them, and start with "
                "the same observations, so their rows would be twins. Give each factory a seed of its own, "
                "at least its number of rows apart, or have `reset` pass its seed to `super().reset`"
            )


def seed_taken(env: Any) -> Any:
    """In the worker: the seed that a batched env or its first env has noted, if it has noted any."""
    inner = env.unwrapped
    if isinstance(config := getattr(inner, "config", None), dict) and "seed" in config:  # EnvPool's.
        return repr([config["seed"], config.get("env_seed")])
    if type(getattr(inner, "envs", None)) is list:
        inner = getattr(inner.envs[0], "unwrapped", inner)
    return getattr(inner, "_np_random_seed", None)


def _looks_random(block: list[np.ndarray]) -> bool:
    varying = [leaf[:, (leaf != leaf[0]).any(axis=0)] for leaf in block if leaf.dtype.kind == "f"]
    return sum(len(np.unique(values[values % 1 != 0])) for values in varying) >= _RANDOM_VALUES
