"""Playing a list of episodes, each on whichever env comes free."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
from gymnasium.vector import AutoresetMode
from rich.console import Console
from rich.progress import Progress

from vecrt.acting.episode import Episode, Scenario
from vecrt.acting.loop import act_until_done
from vecrt.acting.policy import AnyPolicy, check_policy
from vecrt.board import protocol
from vecrt.supervisor.checks import check_count
from vecrt.vector import arguments
from vecrt.vector.arguments import Indices
from vecrt.vector.base import Base, supervised
from vecrt.vector.playing import EpisodesJob, Rules
from vecrt.vector.video import Videos


def run_episodes(
    envs: Base,
    policy: AnyPolicy,
    episodes: Iterable[Scenario],
    *,
    indices: Indices = None,
    max_steps: int | None = None,
    mask_key: str | None = None,
    record: bool = False,
    video: str | os.PathLike[str] | None = None,
    on_error: Literal["raise", "record"] = "raise",
    on_episode: Callable[[Episode], Any] | None = None,
    progress: bool = False,
) -> list[Episode]:
    """Play each (seed, options) of `episodes` once, and return the results in their order.

    On a vector env the policy gets the whole batch, and its actions for envs that are left over are dropped.
    On a pool it gets up to `batch_size` rows. An episode that is lost in a restart starts again.

    Args:
        indices: Only these envs play. That is for envs that differ.
        max_steps: An episode is cut after these.
        mask_key: Where `context.masks` come from: a key of the info or of a Dict observation, or
            "action_masks" for that method of the envs.
        record: Keep each episode's observations, actions and rewards.
        video: A folder for one video of each episode.
        on_error: With "record", an episode in which the env raises, crashes or hangs comes back with its
            `error`, and the others go on. That spends none of `max_restarts`.
        on_episode: It gets each `Episode` as it ends.
    """
    _check_envs(envs)
    check_policy(policy)
    players = frozenset(envs._choose(indices))
    if not players:
        raise ValueError("`indices` is empty, so no env could play")
    scenarios = _checked_scenarios(episodes)
    check_count("max_steps", max_steps, 1)
    if on_error not in ("raise", "record"):
        raise ValueError(f"`on_error` must be 'raise' or 'record', got {on_error!r}")
    if on_episode is not None and not callable(on_episode):
        raise TypeError(f"`on_episode` must be a function of an Episode, got {on_episode!r:.80}")
    envs._runner.check_mask_key(mask_key)
    with contextlib.ExitStack() as stack:
        videos = None
        if video is not None:
            videos = stack.enter_context(contextlib.closing(Videos(envs, video, len(scenarios))))
        if not scenarios:
            return []
        bar = Progress(console=Console(stderr=True), disable=not progress, auto_refresh=False)
        task = stack.enter_context(bar).add_task("episodes", total=len(scenarios))

        def announce(episode: Episode) -> None:
            bar.update(task, advance=1, refresh=progress)
            if on_episode is not None:
                on_episode(episode)

        rules = Rules(
            players, max_steps, records=record, skips_failures=on_error == "record", on_episode=announce
        )
        return _play(envs, policy, mask_key, scenarios, rules, videos)


@supervised
def _play(
    envs: Base,
    policy: AnyPolicy,
    mask_key: str | None,
    scenarios: list[Scenario],
    rules: Rules,
    videos: Videos | None,
) -> list[Episode]:
    runner = envs._runner
    envs._discard_pending("run_episodes")
    envs._prepare_masks(mask_key)
    runner.forget(slice(0, envs.num_envs))
    actor, source = runner.actor(policy, mask_key), envs._source()
    job = EpisodesJob(envs, source, scenarios, rules, videos)

    def play() -> None:
        job.start()
        envs._was_reset = True
        act_until_done(source, actor, job)
        _leave_at_rest(envs)

    runner.run(play, keeper=job)
    envs._after_acting()
    return [job.results[number] for number in range(len(scenarios))]


def _leave_at_rest(envs: Base) -> None:
    """Take in what envs with no episode still owe, and make up for the same-step autoresets."""
    dispatcher = envs._dispatcher
    if dispatcher.rows_away:
        dispatcher.receive(dispatcher.rows_away)
    if envs.autoreset_mode is AutoresetMode.SAME_STEP:
        ended = dispatcher.latest("ended", slice(0, envs.num_envs))
        if ended.any():
            tasks = np.where(ended[list(envs._plan.edges[:-1])], protocol.STEP, protocol.PAUSE)
            dispatcher.send(slice(0, dispatcher.count), tasks, {})
            dispatcher.receive(envs.num_envs)


def _check_envs(envs: Any) -> None:
    if not isinstance(envs, Base):
        raise TypeError(
            f"expected a vecrt AsyncVectorEnv, RayVectorEnv, Pool or RayPool, got {type(envs).__name__}: "
            "wrap each env instead of the vector env"
        )
    envs._supervisor.check_open()
    if not envs.agents and envs.num_envs > envs._count:
        raise ValueError(
            "a batched env cannot reset single rows, so it cannot play or evaluate given episodes"
        )


def _checked_scenarios(episodes: Iterable[Scenario]) -> list[Scenario]:
    scenarios = list(episodes)
    for number, scenario in enumerate(scenarios):
        is_pair = isinstance(scenario, tuple | list) and len(scenario) == 2
        if not is_pair or not (scenario[1] is None or hasattr(scenario[1], "keys")):
            raise TypeError(f"`episodes[{number}]` must be (seed, options), got {scenario!r:.80}")
        check_count(f"episodes[{number}][0]", scenario[0], 0)
        if scenario[1] is not None:
            arguments.pickled(f"episodes[{number}][1]", scenario[1])
    return scenarios
