"""Training into a run folder."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from vecrt.batching.layout import Layout
from vecrt.learning import pictures
from vecrt.learning.agents.agent import Agent
from vecrt.learning.architecture import ArchitectureFactory
from vecrt.learning.runs import seeding, starting, watching
from vecrt.learning.runs.config import configured
from vecrt.learning.runs.evaluation import Evaluator
from vecrt.learning.runs.folder import RunFolder
from vecrt.learning.runs.metrics import Metrics, steps_done
from vecrt.learning.runs.parts import Envs, Parts
from vecrt.learning.runs.run import Callback, Loop, Start
from vecrt.learning.runs.settings import Settings
from vecrt.learning.runs.trainers import Job, LocalTrainer, Trainer, on_one_machine
from vecrt.learning.runs.versions import with_versions
from vecrt.supervisor.checks import check_count
from vecrt.vector.registry import Wrapper

logger = logging.getLogger("vecrt")


def train(
    env: Envs | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    algo: type[Agent] | str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    num_envs: int | None = None,
    pad: bool | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper | str] | None = None,
    hyperparameters: dict[str, Any] | None = None,
    mask_key: str | None = None,
    architecture: ArchitectureFactory | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    eval_env_kwargs: dict[str, Any] | None = None,
    eval_wrappers: Sequence[Wrapper | str] | None = None,
    eval_in_place: bool | None = None,
    opponent: str | os.PathLike[str] | None = None,
    log_info: Sequence[str] | None = None,
    init_from: str | os.PathLike[str] | None = None,
    max_lag: int | None = None,
    callbacks: Sequence[Callback] = (),
    stop_after: int | None = None,
    resume: bool | None = None,
    exact_resume: bool | None = None,
    save_replay: bool | None = None,
    trust: bool = False,
    progress: bool = False,
    _trainer: Callable[[Job], Trainer] = on_one_machine,
) -> Agent:
    """Train on an env id, on what a function makes, or on a list of those, and return the agent.

    The run is saved in `out` every 30 seconds, at the end, and when an error or Ctrl-C stops it.

    Args:
        config: A TOML file with any of these arguments. Those that are passed here win.
        algo: "ppo", the default, "dqn" or "sac". Or a subclass of `Agent`, or its `module:Class`.
        steps: Env steps in all, 100,000 by default. Training ends with the update that reaches them.
        seed: 0 by default.
        num_envs: 8 by default.
        pad: Pad the spaces of envs or agents that differ.
        wrappers: Functions, classes, or text such as "TimeLimit(max_episode_steps=50)".
        hyperparameters: Fields of `NetworkParameters`, and of the algorithm's parameters.
        mask_key: The key, of the info or of a Dict observation, that says which actions are legal.
        architecture: A subclass of `Architecture`, or its `module:Class`. `TorchArchitecture` by default.
        vector_kwargs: For `AsyncVectorEnv`, such as `num_workers` or `max_restarts`. They are not stored.
        eval_every: Steps between evaluations on `eval_episodes` episodes, 16 by default. The best is kept.
        eval_env_kwargs: They go over `env_kwargs` in evaluations, and `eval_wrappers` replace `wrappers`.
        eval_in_place: Evaluate on the run's own envs, for a simulator that can exist only once.
        opponent: Who plays the other seats in evaluations, as for `evaluate`.
        init_from: A run, or its best.safetensors, whose agent this one starts from.
        max_lag: With 1, the envs collect the next rollout while the agent learns. 0 by default.
        log_info: Info keys whose last value in each episode goes into the metrics.
        callbacks: Functions that get a `Run` after each update.
        stop_after: Pause after this many more steps. The schedules still follow `steps`.
        resume: Go on with the run in `out`, or start it if there is none.
        exact_resume: `resume`, with the envs and the random numbers as they were.
        save_replay: False leaves the replay buffer out of the run folder.
        trust: Let the config name any function as its env.
        progress: Show a progress bar.
    """
    arguments = dict(locals())
    for name in ("config", "callbacks", "progress", "_trainer"):
        del arguments[name]
    request = _read_request(configured(config, arguments), callbacks, _trainer)
    folder = request.folder

    with contextlib.ExitStack() as stack:
        is_resumed = stack.enter_context(folder.claimed(request.resume))
        settings, start = _starting_point(request, is_resumed)
        if settings.eval_in_place and _trainer is not on_one_machine:
            raise ValueError("`eval_in_place` is for one machine: on Ray the run's envs are on the actors")
        job = _make_job(request, settings, start, is_resumed)

        stack.enter_context(seeding.seeded(settings.seed, job.first_step))
        trainer = stack.enter_context(contextlib.closing(_trainer(job)))
        settings = settings.with_parameters(trainer.agent.parameters)  # Some defaults depend on the env.
        metrics = stack.enter_context(contextlib.closing(Metrics(folder, settings, start.state)))
        _log_pictures(trainer.agent, progress)
        loop = Loop(trainer, folder, settings, metrics, start)
        if request.is_exact and not start.exact and isinstance(trainer, LocalTrainer):
            trainer.get_transient()  # An env that has no snapshots fails now, and not at the first save.
        if settings.eval_every:
            evaluator = Evaluator(loop, request.parts.eval_tasks(settings), request.vector_kwargs)
            callbacks = [evaluator, *callbacks]

        if is_resumed:
            starting.retire_best(folder, settings, job.first_step)
        else:
            folder.write_checkpoint(loop.policy_state())  # Before the settings, so that every run has one.
        folder.write_settings(settings)

        if request.stop_after:
            loop.last_step = metrics.steps + request.stop_after
        loop.run(callbacks, progress)
        _warn_of_unseen_keys(settings.log_info, metrics)
    return trainer.agent


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Request:
    """The arguments of `train`. `fields` are for the run's `Settings`; the rest hold for this call only."""

    folder: RunFolder
    fields: dict[str, Any]
    parts: Parts
    resume: bool
    is_exact: bool
    saves_replay: bool
    stop_after: int | None
    max_lag: int | None
    vector_kwargs: dict[str, Any]


def _read_request(
    given: dict[str, Any], callbacks: Sequence[Callback], make_trainer: Callable[[Job], Trainer]
) -> _Request:
    """Check the arguments before anything is written, and take out of `given` what is not a setting."""
    for name in ("env", "out"):
        if name not in given:
            raise TypeError(f"`train` needs `{name}`, as an argument or in the config")
    folder = RunFolder(given.pop("out"))
    is_exact = bool(given.pop("exact_resume", False))
    resume = given.pop("resume", False) or is_exact
    stop_after = given.pop("stop_after", None)
    vector_kwargs = dict(given.pop("vector_kwargs", {}))
    max_lag = given.pop("max_lag", None)
    saves_replay = given.pop("save_replay", True)
    parts = Parts(**{field.name: given.pop(field.name, None) for field in dataclasses.fields(Parts)})

    check_count("stop_after", stop_after, 1)
    check_count("max_lag", max_lag, 0)
    if vector_kwargs.get("device") is not None:
        raise ValueError("the learners move batches themselves: set the hyperparameter `device` instead")
    if "labels" in vector_kwargs:
        raise ValueError("`train` gives the labels itself: pass it a list of envs")
    if "pad" in vector_kwargs:  # Padding changes the agent's spaces, so the run must store it.
        given["pad"] = vector_kwargs.pop("pad")
    if "opponent" in given:
        given["opponent"] = os.fspath(given["opponent"])
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"`callbacks` must be a list of functions of a `Run`, got {callbacks!r:.80}")
    if is_exact and make_trainer is not on_one_machine:
        raise ValueError("`exact_resume` is for one machine: on Ray the order of rollouts is not repeatable")
    if is_exact and max_lag:
        raise ValueError(
            "`exact_resume` cannot save the rollout that `max_lag` keeps under way: use `resume`"
        )
    if isinstance(given.get("log_info"), str):
        given["log_info"] = [given["log_info"]]
    return _Request(
        folder=folder,
        fields=given | parts.described(),
        parts=parts,
        resume=resume,
        is_exact=is_exact,
        saves_replay=saves_replay,
        stop_after=stop_after,
        max_lag=max_lag,
        vector_kwargs=vector_kwargs,
    )


def _starting_point(request: _Request, is_resumed: bool) -> tuple[Settings, Start]:
    if is_resumed:
        settings, start = starting.resumed_run(
            request.folder, request.fields, request.parts, request.is_exact
        )
    else:
        settings, start = starting.new_run(request.fields, request.parts)
    start = dataclasses.replace(start, is_exact=request.is_exact, saves_replay=request.saves_replay)
    return with_versions(settings, steps_done(start.state)), start


def _make_job(request: _Request, settings: Settings, start: Start, is_resumed: bool) -> Job:
    algorithm = request.parts.algorithm(settings)
    tasks = request.parts.tasks(settings)
    if start.is_watched:
        tasks = watching.watched(tasks, watching.from_state(start.state))
    architecture = request.parts.network(settings)
    parameters = settings.parameters(algorithm)
    parameters_for_games = None
    if not is_resumed:  # A resumed run has stored the defaults that it began with.
        parameters_for_games = settings.parameters_for_games(request.fields.get("hyperparameters", ()))
    return Job(
        tasks=tasks,
        architecture=architecture,
        algorithm=algorithm,
        parameters=parameters,
        num_envs=settings.num_envs,
        vector_kwargs=request.vector_kwargs,
        first_step=steps_done(start.state),
        log_info=settings.log_info,
        max_lag=request.max_lag,
        parameters_for_games=parameters_for_games,
    )


def _warn_of_unseen_keys(keys: Sequence[str], metrics: Metrics) -> None:
    for key in keys:
        if f"info/{key}" not in metrics.latest():
            logger.warning("`log_info` names %r, but no finished episode had that in its infos", key)


def _log_pictures(agent: Agent, is_shown: bool) -> None:
    for line in pictures.describe(Layout(agent.spaces.observation), agent.network.network_parameters):
        logger.info("%s", line)
        if is_shown:
            print(line, file=sys.stderr)
