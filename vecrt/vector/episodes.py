"""Playing a list of episodes, each on whichever env comes free."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode
from rich.console import Console
from rich.progress import Progress

from vecrt.batching.rollouts import restart_flags
from vecrt.supervisor.options import check_count
from vecrt.vector.lockstep import AsyncVectorEnv

Scenario = tuple[int | None, dict[str, Any] | None]


class Episode(NamedTuple):
    """`info` is the last step's.

    With several agents as rows, it and `total_reward` have one entry for each.
    """

    total_reward: Any
    length: int
    terminated: bool
    info: Any


def run_episodes(
    envs: AsyncVectorEnv,
    policy: Callable[[Any], Any],
    episodes: Iterable[Scenario],
    *,
    max_steps: int | None = None,
    progress: bool = False,
) -> list[Episode]:
    """Play each (seed, options) of `episodes` once, and return the results in their order.

    `policy(observations)` gets the whole batch; its actions for envs that are left over are dropped. An
    episode is cut after `max_steps`, and one that is lost in a restart starts again.
    """
    if not callable(policy):
        raise TypeError(f"`policy` must be a function from observations to actions, got {policy!r:.80}")
    return play(envs, lambda observations, *_: policy(observations), episodes, max_steps, progress)


def play(
    envs: AsyncVectorEnv,
    act: Callable[[Any, np.ndarray], Any],
    episodes: Iterable[Scenario],
    max_steps: int | None,
    progress: bool = False,
    watch: Callable[[dict[str, Any], np.ndarray], None] | None = None,
) -> list[Episode]:
    """`act` also learns which rows begin an episode.

    `watch` gets all infos, and the episode of each env or -1.
    """
    scenarios = _checked(envs, episodes)
    check_count("max_steps", max_steps, 1)
    count = len(envs.env_fns)
    width = envs.num_envs // count
    left, results = deque(range(len(scenarios))), dict[int, Episode]()
    playing, lengths = np.full(count, -1), np.zeros(count, np.int64)
    totals: list[Any] = [0.0] * count
    is_first, starts, acting = True, np.ones(envs.num_envs, np.bool_), np.ones(envs.num_envs, np.bool_)
    with Progress(console=Console(stderr=True), disable=not progress, auto_refresh=False) as bar:
        task = bar.add_task("episodes", total=len(scenarios))
        while len(results) < len(scenarios):
            begun = np.zeros(count, np.bool_)
            for env in (playing < 0).nonzero()[0][: len(left)]:
                playing[env], lengths[env], totals[env], begun[env] = left.popleft(), 0, 0.0, True
            if begun.any():
                # The first reset covers every env. Those that are left over borrow the first options.
                seeds, options = zip(*[scenarios[k] if k >= 0 else (None, scenarios[0][1]) for k in playing])
                observations, infos = envs.reset(seed=seeds, options=options, mask=begun | is_first)
                is_first, starts = False, starts | np.repeat(begun, width)
                acting = infos["alive"] if width > 1 else acting
                if watch:
                    watch(infos, np.where(begun, playing, -1))
            actions = act(observations, starts)
            observations, rewards, terminated, truncated, infos = envs.step(actions, mask=playing >= 0)
            starts = terminated | truncated | ~acting
            acting = infos["alive"] if width > 1 else acting
            if watch:
                watch(infos, playing)
            flags = (
                terminated,
                truncated,
                restart_flags(infos) & truncated,
                _alive(envs, infos, terminated | truncated),
            )
            ended, cut, lost, alive = (x.reshape(count, width).sum(1) > 0 for x in flags)
            for env in (playing >= 0).nonzero()[0].tolist():
                rows = env if width == 1 else slice(env * width, (env + 1) * width)
                totals[env] = totals[env] + rewards[rows].astype(np.float64)
                lengths[env] += 1
                if lost[env]:
                    left.appendleft(int(playing[env]))
                elif not alive[env] or lengths[env] == max_steps:
                    found = [_info_of(envs, infos, row) for row in range(env * width, (env + 1) * width)]
                    total = totals[env] if np.ndim(totals[env]) else float(totals[env])
                    is_end = bool(not alive[env] and ended[env] and not (cut[env] and width > 1))
                    results[int(playing[env])] = Episode(
                        total, int(lengths[env]), is_end, found if found[1:] else found[0]
                    )
                    bar.update(task, advance=1, refresh=progress)
                else:
                    continue
                playing[env] = -1
    return [results[number] for number in range(len(scenarios))]


def _checked(envs: Any, episodes: Iterable[Scenario]) -> list[Scenario]:
    if not isinstance(envs, AsyncVectorEnv):
        raise TypeError(
            f"expected a vecrt AsyncVectorEnv or RayVectorEnv, got {type(envs).__name__}: wrap each env "
            "instead of the vector env"
        )
    if not envs.agents and envs.num_envs > len(envs.env_fns):
        raise ValueError(
            "a batched env cannot reset single rows, so it cannot play or evaluate given episodes"
        )
    scenarios = list(episodes)
    for number, scenario in enumerate(scenarios):
        is_pair = isinstance(scenario, tuple | list) and len(scenario) == 2
        if not is_pair or not (scenario[1] is None or hasattr(scenario[1], "keys")):
            raise TypeError(f"`episodes[{number}]` must be (seed, options), got {scenario!r:.80}")
        check_count(f"episodes[{number}][0]", scenario[0], 0)
    return scenarios


def _alive(envs: AsyncVectorEnv, infos: dict[str, Any], ended: np.ndarray) -> np.ndarray:
    if envs.num_envs == len(envs.env_fns):
        return ~ended
    return infos["alive"] & ~infos.get("autoreset", np.False_)


def _info_of(envs: AsyncVectorEnv, infos: dict[str, Any], row: int) -> dict[Any, Any]:
    own = _row_of(infos, row)
    return own.get("final_info", own) if envs.autoreset_mode is AutoresetMode.SAME_STEP else own


def _row_of(infos: dict[Any, Any], row: int) -> dict[Any, Any]:
    return {
        key: _row_of(values, row) if isinstance(values, dict) else values[row]
        for key, values in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][row]
    }
