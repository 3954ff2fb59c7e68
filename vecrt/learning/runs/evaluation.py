"""Loading a run, and measuring its return."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecrt.acting.policy import Context, Policy
from vecrt.learning.agents.agent import Agent
from vecrt.learning.architecture import ArchitectureFactory, SpacesDefinition
from vecrt.learning.runs import names
from vecrt.learning.runs.folder import BEST, CHECKPOINT, RunFolder, is_finite
from vecrt.learning.runs.infos import own_reports
from vecrt.learning.runs.run import Run, saving_if_possible
from vecrt.learning.runs.settings import Parts, Settings, make_agent
from vecrt.learning.runs.trainers import Job
from vecrt.supervisor.options import check_count
from vecrt.vector.episodes import run_episodes
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.registry import Wrapper, factory_for
from vecrt.worker.factories import Factory

# Fixed, since the size of a batch can change a network's outputs in the last digit.
_ENVS = 16
_MAX_STEPS = 100_000
# Away from the seeds of training and from those that `evaluate` starts with, so that it is a fair test.
_SEED_IN_TRAINING = 2**30 + 2**29


def load_agent(
    run: str | os.PathLike[str],
    spaces: SpacesDefinition,
    *,
    architecture: ArchitectureFactory | str | None = None,
    device: str = "auto",
    best: bool = False,
) -> Agent:
    """Return a run's agent, for envs that have `spaces`. `agent.act(observations)` gives its actions."""
    folder = RunFolder(run)
    settings = folder.read_settings()
    settings = dataclasses.replace(settings, hyperparameters={**settings.hyperparameters, "device": device})
    state = folder.read_checkpoint(BEST if best else CHECKPOINT)
    agent = make_agent(Parts(architecture=architecture).network(settings), settings.parameters(), spaces)
    agent.set_state(state)
    return agent


def evaluate(
    run: str | os.PathLike[str],
    episodes: int = 100,
    *,
    seed: int = 0,
    max_steps: int = _MAX_STEPS,
    num_workers: int | None = None,
    best: bool = False,
    sample: bool = False,
    video: str | os.PathLike[str] | None = None,
    wrapper: Sequence[Wrapper | str] | Wrapper | str = (),
    env: str | Factory | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper | str] | None = None,
    architecture: ArchitectureFactory | str | None = None,
) -> dict[str, Any]:
    """Play `episodes` episodes with a run's best actions. Episode k starts from the seed `seed + k`.

    Returns "mean_return", "std_return", "mean_length", "episodes", and the lists "returns" and "lengths".
    Envs that report them add "env_return", "env_length" and "success_rate". With several agents, an
    episode's return is the mean of theirs.

    Args:
        max_steps: An episode is cut after these.
        best: Take the best checkpoint of `eval_every`, and not the last.
        sample: Draw the actions from the policy.
        video: A folder for one video of each episode.
        wrapper: One or several to add, outside the run's own.

    The last four arguments replace the run's own.
    """
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0), ("max_steps", max_steps, 1)):
        check_count(name, value, least, optional=False)
    settings = RunFolder(run).read_settings()
    if video is not None and not callable(env):
        env_kwargs = {"render_mode": "rgb_array", **(env_kwargs or {})}
    added = [wrapper] if isinstance(wrapper, str) or callable(wrapper) else wrapper
    factory = Parts(env, env_kwargs, wrappers).factory(settings)
    factory = factory_for(factory, [x if callable(x) else names.load_wrapper(x) for x in added], {})
    with _envs(factory, episodes, {"num_workers": num_workers}) as envs:
        spaces = SpacesDefinition(envs.single_observation_space, envs.single_action_space)
        agent = load_agent(run, spaces, architecture=architecture, best=best)
        agent.reseed(seed)
        agent.progress = 1.0  # DQN samples with its final epsilon.
        return _score(agent, envs, range(seed, seed + episodes), max_steps, sample, video)


def _envs(factory: Factory, episodes: int, keywords: dict[str, Any]) -> AsyncVectorEnv:
    return AsyncVectorEnv([factory] * min(episodes, _ENVS), graphs="packed", **keywords)


class _Scored(Policy):
    """An agent on a vector env, where it gets the whole batch each time and keeps its own memory."""

    def __init__(self, agent: Agent, sample: bool) -> None:
        self._agent = agent
        self._sample = sample

    def act(self, observations: Any, context: Context) -> Any:
        starts = context.starts | ~context.active
        return self._agent.act(observations, context.masks, starts=starts, sample=self._sample)


def _score(
    agent: Agent,
    envs: AsyncVectorEnv,
    seeds: range,
    max_steps: int = _MAX_STEPS,
    sample: bool = False,
    video: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    scenarios = [(seed, None) for seed in seeds]
    results = run_episodes(
        envs,
        _Scored(agent, sample),
        scenarios,
        max_steps=max_steps,
        mask_key=agent.parameters.mask_key,
        video=video,
    )
    returns = np.array([np.mean(each.total_reward) for each in results])
    lengths = [each.length for each in results]
    reports = [own_reports(each.info[0] if isinstance(each.info, list) else each.info) for each in results]
    own = {name: [each[name] for each in reports if name in each] for report in reports for name in report}
    return {
        "mean_return": float(returns.mean()),
        "std_return": float(returns.std()),
        "mean_length": float(np.mean(lengths)),
        "episodes": len(results),
        "returns": returns.tolist(),
        "lengths": lengths,
        **{name: float(np.mean(values)) for name, values in own.items()},
    }


class Evaluator:
    """The callback behind `eval_every`.

    The best agent has the highest return, by the env's count if it has one.
    """

    def __init__(self, folder: RunFolder, settings: Settings, job: Job) -> None:
        self._folder, self._settings, self._job, self._steps = folder, settings, job, job.first_step
        with _envs(job.factory, 1, job.vector_kwargs) as envs:
            run_episodes(envs, dict, [])  # An env that cannot be evaluated fails now, and not in mid-run.
        is_there = (folder.path / BEST).exists()
        self._best = float(folder.read_checkpoint(BEST)["best"]["score"]) if is_there else -math.inf

    def __call__(self, run: Run) -> None:
        settings, before, self._steps = self._settings, self._steps, run.steps
        assert settings.eval_every
        if run.steps // settings.eval_every == before // settings.eval_every and run.steps < settings.steps:
            return
        with _envs(self._job.factory, settings.eval_episodes, self._job.vector_kwargs) as envs:
            result = _score(
                run.agent, envs, range(_SEED_IN_TRAINING, _SEED_IN_TRAINING + settings.eval_episodes)
            )
        for name, value in result.items():
            if isinstance(value, float):
                run.log(f"eval/{name}", value)
        state, score = run.agent.get_state(), result.get("env_return", result["mean_return"])
        if score > self._best and is_finite(state):
            best = {"score": np.asarray(score), "steps": np.asarray(run.steps)}
            with saving_if_possible(self._folder):
                self._folder.write_checkpoint(state | {"best": best}, BEST)
                self._best = score
