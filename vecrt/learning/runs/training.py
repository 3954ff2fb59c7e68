"""Training into a run folder."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, Literal

import numpy as np
from rich import progress as bars
from rich.console import Console

from vecrt.learning.agents.agent import Agent
from vecrt.learning.architecture import ArchitectureFactory
from vecrt.learning.runs.folder import RunFolder
from vecrt.learning.runs.metrics import Metrics
from vecrt.learning.runs.settings import Parts, Settings, validated
from vecrt.learning.runs.trainers import Job, LocalTrainer, Trainer
from vecrt.vector.registry import Wrapper
from vecrt.worker.factories import Factory

_SAVE_SECONDS = 30.0


def train(
    env: str | Factory,
    out: str | os.PathLike[str],
    *,
    algo: Literal["ppo", "dqn"] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    num_envs: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper | str] | None = None,
    hyperparameters: dict[str, Any] | None = None,
    mask_key: str | None = None,
    architecture: ArchitectureFactory | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    resume: bool = False,
    progress: bool = False,
    _trainer: Callable[[Job], Trainer] = LocalTrainer,
) -> Agent:
    """Train on an env id, or on what a function makes, and return the agent.

    The run is saved in `out` every 30 seconds, at the end, and when an error or Ctrl-C stops it.

    Args:
        algo: "ppo", the default, or "dqn".
        steps: Env steps in all, 100,000 by default. Training ends with the update that reaches them.
        seed: 0 by default.
        num_envs: 8 by default.
        wrappers: Functions, classes, or text such as "TimeLimit(max_episode_steps=50)".
        hyperparameters: Fields of `NetworkParameters`, and of `PPOParameters` or `DQNParameters`.
        mask_key: The info key under which envs say which actions are legal.
        architecture: A subclass of `Architecture`, or its `module:Class`. `TorchArchitecture` by default.
        vector_kwargs: For `AsyncVectorEnv`, such as `num_workers` or `max_restarts`. They are not stored.
        resume: Go on with the run in `out`. It keeps its settings, but for `steps` and the `device`.
        progress: Show a progress bar.
    """
    parts = Parts(env, env_kwargs, wrappers, architecture)
    given = {"algo": algo, "steps": steps, "seed": seed, "num_envs": num_envs, "mask_key": mask_key}
    given = {name: value for name, value in given.items() if value is not None} | parts.described()
    folder = RunFolder(out)
    if resume:
        settings = _resumed(folder, given, hyperparameters or {})
    else:
        settings = validated(Settings, {**given, "hyperparameters": hyperparameters or {}}).spelled_out()
    factory, network = parts.factory(settings), parts.network(settings)
    with folder.claimed(new=not resume):
        state = folder.read_checkpoint() if resume else {}
        history = state.pop("metrics", {})
        done = int(history["steps"].max(initial=0)) if history else 0
        if settings.steps < done and settings.steps != folder.read_settings().steps:
            raise ValueError(
                f"the run in {folder.path} has done {done} steps already, and `steps` counts those too: "
                f"got {settings.steps}"
            )
        job = Job(factory, network, settings.parameters(), settings.num_envs, vector_kwargs or {}, done)
        with contextlib.closing(_trainer(job)) as trainer:
            if resume:
                trainer.agent._load_state(state)
            else:
                folder.write_checkpoint(trainer.agent._state())  # First, so that every run has one.
            folder.write_settings(settings)
            with (
                contextlib.closing(Metrics(folder, settings.steps, history)) as metrics,
                trainer.agent.network._in_charge(),
            ):
                _run(trainer, folder, metrics, settings, progress)
    return trainer.agent


def _resumed(folder: RunFolder, given: dict[str, Any], hyperparameters: dict[str, Any]) -> Settings:
    stored = folder.read_settings()
    fields = dataclasses.asdict(stored) | given
    fields["hyperparameters"] = stored.hyperparameters | hyperparameters
    fields["env_kwargs"] = stored.env_kwargs | fields["env_kwargs"]
    settings = validated(Settings, fields)
    _check_unchanged(folder, vars(stored), {**vars(settings), "hyperparameters": stored.hyperparameters})
    settings = settings.spelled_out()
    _check_unchanged(folder, stored.hyperparameters, settings.hyperparameters)
    return settings


def _check_unchanged(folder: RunFolder, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name, value in wanted.items():
        if name not in ("steps", "device") and value != stored[name]:
            raise ValueError(
                f"the run in {folder.path} has {name}={stored[name]!r}, so it cannot resume with {value!r}"
            )


def _run(trainer: Trainer, folder: RunFolder, metrics: Metrics, settings: Settings, progress: bool) -> None:
    def save() -> bool:
        state = trainer.agent._state()
        # A run that has diverged keeps its last good checkpoint.
        if finite := all(np.isfinite(array).all() for array in state["weights"].values()):
            folder.write_checkpoint({**state, "metrics": metrics.columns()})
            metrics.publish(f"{settings.env or 'custom env'}, {settings.algo.upper()}")
        return finite

    columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(), "{task.description}"
    next_save = monotonic() + _SAVE_SECONDS
    try:
        with bars.Progress(
            *columns, console=Console(stderr=True), disable=not progress, refresh_per_second=2
        ) as bar:
            task = bar.add_task("", total=settings.steps, completed=metrics.steps)
            while metrics.steps < settings.steps:
                trainer.agent.progress = metrics.steps / settings.steps
                metrics.add(*trainer.update())
                text = "return {mean_return:.4g}, {steps_per_second:,.0f} steps/s".format(**metrics.latest)
                bar.update(task, completed=min(metrics.steps, settings.steps), description=text)
                if monotonic() > next_save:
                    save()
                    next_save = monotonic() + _SAVE_SECONDS
    finally:
        saved = save()
    if not saved:
        raise FloatingPointError(
            f"the weights are no longer finite, so {folder.path} keeps its last good checkpoint: "
            "lower learning_rate"
        )
