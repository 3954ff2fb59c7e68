"""Checking what users pass to the vector classes. Nothing here changes anything."""

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from pickle import PicklingError
from typing import Any

import numpy as np

from vecrt.batching import arrays, pickling
from vecrt.board.plan import Plan
from vecrt.worker.factories import Factory

Indices = int | Iterable[int] | None
Seeds = int | Sequence[int | None] | np.random.SeedSequence | None
ResetOptions = dict[str, Any] | Sequence[dict[str, Any] | None] | None


def check_factories(env_fns: Iterable[Factory]) -> list[Factory]:
    if not isinstance(env_fns, Iterable):
        raise TypeError(f"`env_fns` must be a list of functions that each make an env, got {env_fns!r:.80}")
    factories = list(env_fns)
    if not factories:
        raise ValueError("`env_fns` is empty: at least one env is needed")
    for index, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(f"`env_fns[{index}]` must be a function that makes an env, got {factory!r:.80}")
    return factories


def choose(indices: Indices, count: int) -> list[int]:
    if indices is None:
        return list(range(count))
    envs = [operator.index(env) for env in (indices if isinstance(indices, Iterable) else [indices])]
    for env in envs:
        if not 0 <= env < count:
            raise IndexError(f"there is no env {env}: the envs are 0 to {count - 1}")
    return envs


def seed_list(seed: Seeds, envs: Sequence[int], plan: Plan) -> list[Any]:
    """One for each of `envs`."""
    if seed is None:
        return [None] * len(envs)
    if isinstance(seed, numbers.Integral):
        return [int(seed) + (plan.edges[env] if plan.kind == "batched" else env) for env in envs]
    if isinstance(seed, np.random.SeedSequence):
        # The children that `spawn` would give next. Calling it would change the user's object.
        keys = [(*seed.spawn_key, seed.n_children_spawned + env) for env in envs]
        children = [
            np.random.SeedSequence(seed.entropy, spawn_key=key, pool_size=seed.pool_size) for key in keys
        ]
        return [int(child.generate_state(1)[0]) for child in children]
    if not isinstance(seed, Sequence | np.ndarray):
        raise TypeError(f"`seed` must be an integer, a list of them, a SeedSequence or None, got {seed!r}")
    if len(seed) != len(envs):
        raise ValueError(
            f"If seeds are passed as a list the length must match num_envs={len(envs)} but got "
            f"length={len(seed)}."
        )
    return [int(value) if isinstance(value, np.integer) else value for value in seed]


def option_list(options: ResetOptions, count: int) -> list[Any]:
    if not isinstance(options, list | tuple):
        return [options] * count
    if len(options) != count:
        raise ValueError(f"a list of `options` needs one entry for each of {count} envs, got {len(options)}")
    for position, own in enumerate(options):
        if own is not None and not hasattr(own, "keys"):
            raise TypeError(f"`options[{position}]` must be a dict or None, got {own!r:.80}")
    return list(options)


def value_list(values: Any, count: int) -> list[Any]:
    """For `set_attr`. A list or tuple has one value for each env, and anything else is given to all."""
    if not isinstance(values, list | tuple):
        return [values] * count
    if len(values) != count:
        raise ValueError(
            "Values must be a list or tuple with length equal to the number of environments. "
            f"Got `{len(values)}` values for {count} environments."
        )
    return list(values)


def pickled(name: str, value: Any, dumps: Callable[[Any], bytes] = pickling.dumps) -> bytes:
    try:
        return dumps(value)
    except (PicklingError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"`{name}` cannot be pickled, so it cannot reach the workers: {error}") from error


def env_mask(name: str, mask: Any, plan: Plan, idle: Any) -> np.ndarray:
    """Turn a mask of rows into one of envs. It may leave out those rows of an env that are `idle`."""
    n, starts = plan.edges[-1], plan.edges[:-1]
    if arrays.is_tensor(mask):
        mask = arrays.to_numpy(mask)
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"`{name}` must be a numpy array, got {type(mask)}")
    if mask.shape not in ((n,), (len(starts),)):
        raise ValueError(f"`{name}` must have shape `({n},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"`{name}` must have `dtype=np.bool_`, got {mask.dtype}")
    if len(mask) == len(starts):
        return mask
    chosen = np.logical_or.reduceat(mask, starts)
    is_split = chosen & ~np.logical_and.reduceat(mask | idle, starts)
    if is_split.any():
        env = is_split.argmax()
        raise ValueError(
            f"`{name}` has only some of the rows {plan.edges[env]} to {plan.edges[env + 1] - 1}, which "
            f"belong to one {'batched' if plan.kind == 'batched' else 'multi-agent'} env: it takes all of "
            "them or none"
        )
    return chosen
