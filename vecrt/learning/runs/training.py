"""Training into a run folder."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

from vecrt.learning.agents.agent import Agent, State
from vecrt.learning.architecture import ArchitectureFactory
from vecrt.learning.runs.config import configured
from vecrt.learning.runs.evaluation import Evaluator
from vecrt.learning.runs.folder import RunFolder
from vecrt.learning.runs.metrics import Metrics, steps_done
from vecrt.learning.runs.run import Callback, Loop
from vecrt.learning.runs.settings import Parts, Settings, validated
from vecrt.learning.runs.trainers import Job, LocalTrainer, Trainer
from vecrt.supervisor.options import check_count
from vecrt.vector.registry import Wrapper
from vecrt.worker.factories import Factory

logger = logging.getLogger("vecrt")

_MAY_CHANGE = ("steps", "device", "eval_every", "eval_episodes", "log_info")


def train(
    env: str | Factory | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    algo: Literal["ppo", "dqn", "sac"] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    num_envs: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper | str] | None = None,
    hyperparameters: dict[str, Any] | None = None,
    mask_key: str | None = None,
    architecture: ArchitectureFactory | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    log_info: Sequence[str] | None = None,
    callbacks: Sequence[Callback] = (),
    stop_after: int | None = None,
    resume: bool | None = None,
    exact_resume: bool | None = None,
    progress: bool = False,
    _trainer: Callable[[Job], Trainer] = LocalTrainer,
) -> Agent:
    """Train on an env id, or on what a function makes, and return the agent.

    The run is saved in `out` every 30 seconds, at the end, and when an error or Ctrl-C stops it.

    Args:
        config: A TOML file with any of these arguments. Those that are passed here win.
        algo: "ppo", the default, "dqn" or "sac".
        steps: Env steps in all, 100,000 by default. Training ends with the update that reaches them.
        seed: 0 by default.
        num_envs: 8 by default.
        wrappers: Functions, classes, or text such as "TimeLimit(max_episode_steps=50)".
        hyperparameters: Fields of `NetworkParameters`, and of the algorithm's parameters.
        mask_key: The key, of the info or of a Dict observation, that says which actions are legal.
        architecture: A subclass of `Architecture`, or its `module:Class`. `TorchArchitecture` by default.
        vector_kwargs: For `AsyncVectorEnv`, such as `num_workers` or `max_restarts`. They are not stored.
        eval_every: Steps between evaluations on `eval_episodes` episodes, 16 by default. The best is kept.
        log_info: Info keys whose last value in each episode goes into the metrics.
        callbacks: Functions that get a `Run` after each update.
        stop_after: Pause after this many more steps. The schedules still follow `steps`.
        resume: Go on with the run in `out`, or start it if there is none.
        exact_resume: `resume`, with the envs, the random numbers and the replay buffer as they were.
        progress: Show a progress bar.
    """
    arguments = dict(locals())
    for name in ("config", "callbacks", "progress", "_trainer"):
        del arguments[name]
    given = configured(config, arguments)
    for name in {"env", "out"} - given.keys():
        raise TypeError(f"`train` needs `{name}`, as an argument or in the config")
    folder, is_exact = RunFolder(given.pop("out")), bool(given.pop("exact_resume", False))
    resume, stop_after = given.pop("resume", False) or is_exact, given.pop("stop_after", None)
    vector_kwargs = given.pop("vector_kwargs", {})
    if vector_kwargs and vector_kwargs.get("device") is not None:
        raise ValueError("the learners move batches themselves: set the hyperparameter `device` instead")
    parts = Parts(*[given.pop(field.name, None) for field in dataclasses.fields(Parts)])
    check_count("stop_after", stop_after, 1)
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"`callbacks` must be a list of functions of a `Run`, got {callbacks!r:.80}")
    if is_exact and _trainer is not LocalTrainer:
        raise ValueError("`exact_resume` is for one machine: on Ray the order of rollouts is not repeatable")
    if isinstance(given.get("log_info"), str):
        given["log_info"] = [given["log_info"]]
    given |= parts.described()
    with folder.claimed(resume) as is_old:
        settings = _resumed(folder, given) if is_old else validated(Settings, given).spelled_out()
        state, *rest = _stored(folder, settings, is_exact) if is_old else ({},)
        job = Job(
            *(parts.factory(settings), parts.network(settings), settings.parameters(), settings.num_envs),
            *(vector_kwargs or {}, steps_done(state), settings.log_info),
        )
        with (
            contextlib.closing(_trainer(job)) as trainer,
            contextlib.closing(Metrics(folder, settings, state)) as metrics,
        ):
            loop = Loop(trainer, folder, settings, metrics, is_exact)
            if is_old:
                trainer.agent.set_state(state)
            if rest:
                loop.take_up(*rest)
            elif is_exact and isinstance(trainer, LocalTrainer):
                trainer.get_transient()  # An env that has no snapshots fails now, and not at the first save.
            evaluators = [Evaluator(folder, settings, job)] if settings.eval_every else []
            if not is_old:
                folder.write_checkpoint(trainer.agent.get_state())  # First, so that every run has one.
            folder.write_settings(settings)
            if stop_after:
                loop.last_step = metrics.steps + stop_after
            loop.run([*evaluators, *callbacks], progress)
            for key in settings.log_info:
                if f"info/{key}" not in metrics.latest():
                    logger.warning("`log_info` names %r, but no finished episode had that in its infos", key)
    return trainer.agent


def _stored(folder: RunFolder, settings: Settings, is_exact: bool) -> tuple[Any, ...]:
    """The run's state, and for an exact resume the arguments of `Loop.take_up`."""
    state: State = folder.read_checkpoint()
    done = steps_done(state)
    if settings.steps < done and settings.steps != folder.read_settings().steps:
        raise ValueError(
            f"the run in {folder.path} has done {done} steps already, and `steps` counts those too: "
            f"got {settings.steps}"
        )
    if is_exact:
        if (exact := folder.read_exact()) and steps_done(exact[0]) >= done:
            return exact
        if done:
            logger.warning("this resume is not exact: %s was last saved without exact_resume", folder.path)
    return (state,)


def _resumed(folder: RunFolder, given: dict[str, Any]) -> Settings:
    stored = folder.read_settings()
    fields = dataclasses.asdict(stored) | given
    for name in ("hyperparameters", "env_kwargs"):
        fields[name] = getattr(stored, name) | fields[name]
    settings = validated(Settings, fields)
    _check_unchanged(folder, vars(stored), {**vars(settings), "hyperparameters": stored.hyperparameters})
    settings = settings.spelled_out()
    _check_unchanged(folder, stored.hyperparameters, settings.hyperparameters)
    return settings


def _check_unchanged(folder: RunFolder, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name, value in wanted.items():
        if name not in _MAY_CHANGE and value != stored[name]:
            raise ValueError(
                f"the run in {folder.path} has {name}={stored[name]!r}, so it cannot resume with {value!r}"
            )
