"""Measuring a run's return, afterwards and during training."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vecrt.learning.agents.agent import Agent
from vecrt.learning.architecture import ArchitectureFactory
from vecrt.learning.runs import names, seeding, watching
from vecrt.learning.runs.folder import BEST, is_finite
from vecrt.learning.runs.loading import Stored
from vecrt.learning.runs.parts import Envs, Parts, listed
from vecrt.learning.runs.run import Loop, Run, saving_if_possible
from vecrt.learning.runs.tasks import Tasks, spaces_of
from vecrt.learning.runs.trials import MAX_STEPS, Trial, load_opponent, rank_of
from vecrt.supervisor.checks import check_count
from vecrt.vector.episodes import run_episodes
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.registry import Wrapper, factory_for

# Fixed, and not taken from the machine's cores: a batch's size can change a network's last digits.
_MOST_ENVS = 16
# Far from the seeds of training and from the default seeds of `evaluate`, so that `evaluate` is a fair test.
_SEED_IN_TRAINING = 2**30 + 2**29


def evaluate(
    run: str | os.PathLike[str],
    episodes: int = 100,
    *,
    seed: int = 0,
    max_steps: int = MAX_STEPS,
    num_envs: int | None = None,
    num_workers: int | None = None,
    trust: bool = False,
    best: bool = False,
    sample: bool = False,
    opponent: str | os.PathLike[str] | None = None,
    video: str | os.PathLike[str] | None = None,
    wrapper: Sequence[Wrapper | str] | Wrapper | str = (),
    env: Envs | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper | str] | None = None,
    architecture: ArchitectureFactory | str | None = None,
    algo: type[Agent] | str | None = None,
) -> dict[str, Any]:
    """Play `episodes` episodes with a run's best actions. Episode k starts from the seed `seed + k`.

    Returns "mean_return", "std_return", "mean_length", "episodes", and the lists "returns" and "lengths".
    Envs that report them add "env_return", "env_length" and "success_rate". With several agents, an
    episode's return is the mean of those that played. Against an opponent it is the agent's own, and there
    are "wins", "draws" and "losses", and "win_rate", "draw_rate" and "loss_rate". A run of several envs plays
    `episodes` of each, and has each one's result in "tasks".

    Args:
        max_steps: An episode is cut after these.
        num_envs: By default as many as the run had, and at most 16.
        trust: Let the run name any function as its env.
        best: Take the best checkpoint of `eval_every`, and not the last.
        sample: Draw the actions from the policy.
        opponent: Who plays the other seats: "random", "self", or a run or its best.safetensors. By default
            the run's own, or else "random" in a turn-based game. Each seat is played equally often.
        video: A folder for one video of each episode.
        wrapper: One or several to add, outside the run's own.

    The last five arguments replace the run's own.
    """
    check_count("episodes", episodes, 1, optional=False)
    check_count("seed", seed, 0, optional=False)
    check_count("max_steps", max_steps, 1, optional=False)
    check_count("num_envs", num_envs, 1)
    if video is not None and not any(map(callable, listed(env))):
        env_kwargs = {"render_mode": "rgb_array", **(env_kwargs or {})}
    parts = Parts(
        env=env,
        eval_env_kwargs=env_kwargs,
        eval_wrappers=wrappers,
        architecture=architecture,
        algo=algo,
        trust=trust,
    )
    stored = Stored(run, best, parts)
    added = [each if callable(each) else names.load_wrapper(each) for each in listed(wrapper)]
    tasks = stored.tasks().changed(lambda factory: factory_for(factory, added, {}))
    count = min(episodes * len(tasks), num_envs or min(stored.settings.num_envs, _MOST_ENVS))
    stored.classes()  # This imports torch, so that `seeded` seeds torch's generator too.
    with seeding.seeded(seed), tasks.build(max(count, len(tasks)), num_workers=num_workers) as envs:
        agent = stored.agent(spaces_of(envs))
        agent.reseed(seed)
        agent.progress = 1.0  # DQN samples with its final epsilon.
        trial = Trial(
            agent=agent,
            opponent=load_opponent(opponent or stored.settings.opponent, stored.settings, envs),
            tasks=tasks,
            seeds=range(seed, seed + episodes),
            max_steps=max_steps,
            sample=sample,
            video=video,
        )
        return trial.run(envs)


class Evaluator:
    """The callback behind `eval_every`.

    The best agent has the highest return, by the env's count if it has one, or the most wins less losses.
    """

    def __init__(self, loop: Loop, tasks: Tasks, vector_kwargs: dict[str, Any]) -> None:
        self._loop = loop
        self._tasks = tasks
        self._vector_kwargs = vector_kwargs
        self._steps = loop.metrics.steps
        self._check_envs()

    @functools.cached_property
    def _best(self) -> float:
        folder = self._loop.folder
        if not (folder.path / BEST).exists():
            return -math.inf
        return float(folder.read_checkpoint(BEST)["best"]["score"])

    def _check_envs(self) -> None:
        """An env that cannot be evaluated fails now, and not in mid-run."""
        settings = self._loop.settings
        if settings.eval_in_place:
            if settings.eval_env_kwargs or settings.eval_wrappers is not None:
                raise ValueError(
                    "`eval_in_place` takes the run's own envs, so it has no env settings of its own"
                )
            self._get_ready(self._loop.trainer.resting_envs())
            return
        try:
            with self._envs(1) as envs:
                self._get_ready(envs)
                found = envs.single_observation_space.shape
                wanted = self._loop.agent.spaces.observation.shape
        except Exception as error:
            error.add_note("This is an env for `eval_every`. If no other can exist, pass `eval_in_place`.")
            raise
        if found != wanted:
            raise ValueError(f"the env for evaluations has observations of the shape {found}, not {wanted}")

    def _get_ready(self, envs: AsyncVectorEnv) -> None:
        run_episodes(envs, self._loop.agent, [])
        with seeding.seeded(_SEED_IN_TRAINING):  # Building a network draws numbers.
            self._opponent = load_opponent(self._loop.settings.opponent, self._loop.settings, envs)

    @contextlib.contextmanager
    def _envs(self, count: int) -> Iterator[AsyncVectorEnv]:
        loop = self._loop
        if loop.settings.eval_in_place:
            with loop.trainer.lend_envs() as envs, watching.evaluating(envs, loop.learned):
                yield envs
            return
        loop.trainer.resting_envs()  # No other thread may work while workers are forked.
        tasks = watching.watched(self._tasks, loop.learned, evaluates=True)
        with (
            seeding.seeded(_SEED_IN_TRAINING),
            tasks.build(max(count, len(tasks)), **self._vector_kwargs) as envs,
        ):
            yield envs

    def __call__(self, run: Run) -> None:
        loop = self._loop
        settings = self._loop.settings
        before = self._steps
        self._steps = run.steps
        assert settings.eval_every
        is_due = run.steps // settings.eval_every != before // settings.eval_every
        is_last = run.steps >= settings.steps
        if not is_due and not is_last:
            return
        seeds = range(_SEED_IN_TRAINING, _SEED_IN_TRAINING + settings.eval_episodes)
        trial = Trial(agent=run.agent, opponent=self._opponent, tasks=self._tasks, seeds=seeds)
        with self._envs(min(len(seeds) * len(self._tasks), settings.num_envs, _MOST_ENVS)) as envs:
            result = trial.run(envs)
        for task, own in result.get("tasks", {}).items():
            for name in own.keys() & {"mean_return", "env_return", "win_rate"}:
                run.log(f"eval/{name}/{task}", own[name])
        for name, value in result.items():
            if isinstance(value, float):
                run.log(f"eval/{name}", value)
        state = loop.policy_state()
        score = rank_of(result)
        if score > self._best and is_finite(state):
            best = {"score": np.asarray(score), "steps": np.asarray(run.steps)}
            with saving_if_possible(loop.folder):
                loop.folder.write_checkpoint(state | {"best": best}, BEST)
                self._best = score
