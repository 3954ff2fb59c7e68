"""`check_snapshots`, with which an author tests an env or its hooks."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vecrt.supervisor.checks import check_count
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.worker.factories import Factory

_PARTS = ("observation", "reward", "terminated", "truncated", "info")
_SNAPSHOTS = 6


class _Step(NamedTuple):
    actions: Any
    result: dict[str, Any]


def check_snapshots(
    env_fn: Factory,
    *,
    steps: int = 200,
    seed: int = 0,
    policy: Callable[[Any, dict[str, Any]], Any] | None = None,
    **keywords: Any,
) -> None:
    """Raise unless an env goes on exactly as before after each restore, in its own worker and in another.

    It takes snapshots along one run, and plays the rest of the run again from each. A difference is an
    `AssertionError` that names the step and the value. An env that has no snapshots gives their `TypeError`.

    Args:
        env_fn: Makes the env, with its wrappers.
        steps: The length of the run.
        policy: Gives the actions for a batch of observations and its infos. By default they are random.
        keywords: For `AsyncVectorEnv`, such as `agents="dict"`.
    """
    check_count("steps", steps, 1, optional=False)
    with contextlib.ExitStack() as stack:
        source, other = (stack.enter_context(AsyncVectorEnv([env_fn], **keywords)) for _ in range(2))
        source.action_space.seed(seed)
        observations, infos = source.reset(seed=seed)
        times = {0, *np.geomspace(1, steps, _SNAPSHOTS, endpoint=False).astype(int).tolist()}
        states, run = {}, []
        for time in range(steps):
            if time in times:
                states[time] = source.snapshot(), _frame(source)
            actions = policy(observations, infos) if policy else source.action_space.sample()
            run.append(_Step(copy.deepcopy(actions), _step(source, actions)))
            observations, infos = run[-1].result["observation"], run[-1].result["info"]

        other.reset(seed=seed + 1)
        for time, (state, frame) in states.items():
            for envs, where in (source, "the same env"), (other, "an env in another worker"):
                envs.restore(state)
                found = next(_differences(_frame(envs), frame, "the rendered frame"), None)
                if found := found or _first_difference(envs, run, time):
                    raise AssertionError(
                        f"after the state of step {time} was restored into {where}, {found}. Some state lies "
                        "outside the env's attributes, or `snapshot_state` leaves it out"
                    )


def _frame(envs: AsyncVectorEnv) -> Any:
    return envs.render()[0] if envs.render_mode in ("rgb_array", "ansi") else None


def _step(envs: AsyncVectorEnv, actions: Any) -> dict[str, Any]:
    result = dict(zip(_PARTS, envs.step(actions)))
    if isinstance(statistics := result["info"].get("episode"), dict):
        statistics.pop("t", None)  # The seconds that `RecordEpisodeStatistics` reports.
    return result


def _first_difference(envs: AsyncVectorEnv, run: list[_Step], start: int) -> str | None:
    for time, step in enumerate(run[start:], start + 1):
        result = _step(envs, step.actions)
        for name in _PARTS:
            if found := next(_differences(result[name], step.result[name], name), None):
                return f"in step {time} {found}"
    return None


def _differences(actual: Any, expected: Any, name: str) -> Iterator[str]:
    is_objects = isinstance(expected, np.ndarray) and expected.dtype == object
    if type(actual) is not type(expected):
        yield f"{name} was {actual!r:.200} and not {expected!r:.200}"
    elif isinstance(expected, dict):
        for key in {**expected, **actual}:
            yield from _differences(actual.get(key), expected.get(key), f"{name}[{key!r}]")
    elif (is_objects or isinstance(expected, tuple | list)) and len(actual) == len(expected):
        for position, pair in enumerate(zip(actual, expected)):
            yield from _differences(pair[0], pair[1], f"{name}[{position}]")
    elif type(expected).__eq__ is object.__eq__ and expected is not None:
        yield from _differences(getattr(actual, "__dict__", None), getattr(expected, "__dict__", None), name)
    elif isinstance(expected, np.ndarray) and actual.shape == expected.shape and expected.size > 1:
        is_nan = (actual != actual) & (expected != expected)
        if len(places := np.argwhere((actual != expected) & ~is_nan)):
            place = tuple(places[0].tolist())
            yield f"{name}{list(place)} was {actual[place]} and not {expected[place]}"
    elif not _is_equal(actual, expected):
        yield f"{name} was {actual!r:.200} and not {expected!r:.200}"


def _is_equal(actual: Any, expected: Any) -> bool:
    try:
        np.testing.assert_array_equal(actual, expected)
    except AssertionError:
        return False
    return True
