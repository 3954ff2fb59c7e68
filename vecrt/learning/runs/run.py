"""A run in progress: its loop, its saves, and what callbacks see of it."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from rich import progress as bars
from rich.console import Console

from vecrt.learning.agents.agent import Agent, State
from vecrt.learning.agents.off_policy import OffPolicyAgent
from vecrt.learning.runs import seeding, watching
from vecrt.learning.runs.folder import RUN_SECTIONS, RunFolder, is_finite
from vecrt.learning.runs.interrupts import deferred_signals
from vecrt.learning.runs.metrics import Metrics, steps_done
from vecrt.learning.runs.schedule import Schedule
from vecrt.learning.runs.settings import Settings
from vecrt.learning.runs.trainers import LocalTrainer, Trainer

logger = logging.getLogger("vecrt")

_SAVE_SECONDS = 30.0


class Run:
    """What a callback gets after each update.

    Attributes:
        agent: The agent that is being trained.
        folder: The path of the run folder.
    """

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop
        self.agent: Agent = loop.agent
        self.folder: Path = loop.folder.path

    @property
    def steps(self) -> int:
        """The env steps taken so far, including those before a resume."""
        return self._loop.metrics.steps

    @property
    def metrics(self) -> dict[str, float]:
        """The present values of the columns of `metrics.csv`."""
        return self._loop.metrics.latest()

    @property
    def envs(self) -> Any:
        """The vector env, for `set_attr`, `get_attr`, `call` and `apply`. Do not step or reset it.

        With `max_lag`, reading this waits for the rollout that is under way.
        """
        return self._loop.trainer.resting_envs()

    def log(self, name: str, value: float) -> None:
        """Add a number to the metrics of this step."""
        self._loop.metrics.log(name, value)

    def save(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Save the run now.

        Args:
            folder: A new folder that gets a copy of the run. By default the run is saved in its own folder.
        """
        if folder is None:
            return self._loop.save()
        copy = RunFolder(folder)
        with copy.claimed(resume=False):
            copy.write_checkpoint(self._loop.state())
            copy.write_settings(self._loop.settings)

    def stop(self) -> None:
        """Save and return after this update. The run can be resumed."""
        self._loop.last_step = 0


Callback = Callable[[Run], Any]


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where a run begins or goes on.

    Attributes:
        state: The checkpoint's, or that of `init_from`. It is empty for a new agent.
        exact: What an exact resume adds to `state`: the trainer's transient state, and the global generators.
        is_watched: False if the envs' snapshots come from a run of format 2, and so have no `Watch`.
    """

    state: State
    schedule: Schedule
    exact: tuple[Any, Any] | None = None
    is_watched: bool = True
    is_exact: bool = False
    saves_replay: bool = True


class Loop:
    """Runs the updates and the saves.

    For an exact resume it saves only between updates, where the run's whole state is known.
    """

    def __init__(
        self, trainer: Trainer, folder: RunFolder, settings: Settings, metrics: Metrics, start: Start
    ) -> None:
        self.agent = trainer.agent
        self.folder = folder
        self.settings = settings
        self.metrics = metrics
        self.trainer = trainer
        self.learned = watching.from_state(start.state)
        self.last_step = settings.steps
        self._schedule = start.schedule
        self._is_watched = start.is_watched
        self._is_exact = start.is_exact
        self._saves_replay = start.saves_replay
        self._is_between = True
        self._exact_steps = steps_done(start.state)  # Of the last exact save that was tried.
        self._next_save = monotonic() + _SAVE_SECONDS
        if start.state:
            self.agent.set_state(start.state)
        if start.exact:
            assert isinstance(trainer, LocalTrainer)
            transient, generators = start.exact
            trainer.set_transient(transient)
            seeding.set_generators(generators)
        elif isinstance(self.agent, OffPolicyAgent) and metrics.steps:
            self._load_replay(self.agent)

    def _load_replay(self, agent: OffPolicyAgent) -> None:
        if arrays := self.folder.read_replay():
            agent.replay.set_state(arrays)
        else:
            logger.warning("%s has no replay buffer, so training goes on with an empty one", self.folder.path)

    def policy_state(self) -> State:
        """All that it takes to act."""
        state = self.agent.get_state()
        for name in state:
            if name in RUN_SECTIONS or "/" in name:
                raise ValueError(f"an agent's state cannot have a section named {name!r}")
        return state | watching.to_state(self.learned)

    def state(self) -> State:
        state = self.policy_state()
        if not is_finite(state):
            raise FloatingPointError(
                f"the weights are no longer finite, so {self.folder.path} keeps its last good checkpoint: "
                "lower learning_rate"
            )
        return state | self.metrics.get_state() | self._schedule.to_state()

    def save(self) -> None:
        """The checkpoint comes first, and stands if the larger files do not fit."""
        began = monotonic()
        state = self.state()
        checkpoint = dict(state)
        if self._is_exact:
            checkpoint["exact"] = {"earlier_steps": np.asarray(self._exact_steps)}
        self.folder.write_checkpoint(checkpoint)
        self._exact_steps = self.metrics.steps
        self.metrics.publish()
        if self._is_exact:
            assert isinstance(self.trainer, LocalTrainer)
            self.folder.write_exact(
                (state, self.trainer.get_transient(), seeding.get_generators(), self._is_watched)
            )
        if isinstance(self.agent, OffPolicyAgent) and self._saves_replay:
            try:
                self.folder.write_replay(self.agent.replay.get_state())
            except OSError as error:
                logger.warning("the checkpoint is saved, but not the replay buffer: %s", error)
        # Saving takes at most about a tenth of the time.
        self._next_save = monotonic() + max(_SAVE_SECONDS, 10 * (monotonic() - began))

    def _update(self) -> None:
        self._is_between = False
        self.agent.progress = self._schedule.progress(self.metrics.steps)
        self.agent.rate_share = self._schedule.rate_share(self.metrics.steps)
        try:
            update = self.trainer.update()
        except FloatingPointError as error:
            error.args = (f"{self.settings.env_title if self.settings.env else 'training'}: {error}",)
            raise
        self.metrics.add(update)
        by_env = [learned for collected in update.collected for learned in collected.learned]
        if pooled := watching.pooled(by_env):
            self.learned = pooled
        self._is_between = True

    def run(self, callbacks: Sequence[Callback], progress: bool) -> None:
        with contextlib.ExitStack() as stack:
            for network in self.agent.networks.values():
                stack.enter_context(network.process_settings())
            while True:
                with deferred_signals(self._is_exact) as signals:
                    self._go_and_save(callbacks, progress, signals)
                # After a signal we get here only if its handler let the process live, so training goes on.
                if not signals:
                    return

    def _go_and_save(self, callbacks: Sequence[Callback], progress: bool, signals: list[int]) -> None:
        try:
            self._go(callbacks, progress, signals)
        except BaseException:
            if self._is_between or not self._is_exact:
                try:
                    self.save()
                except Exception as error:  # The first error is the one to show.
                    logger.warning("the last checkpoint stands, since no new one was saved: %s", error)
            raise
        self.save()

    def _go(self, callbacks: Sequence[Callback], progress: bool, signals: list[int]) -> None:
        metrics = self.metrics
        total = self.settings.steps
        run = Run(self)
        columns = (
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            "{task.description}",
        )
        with bars.Progress(
            *columns, console=Console(stderr=True), disable=not progress, refresh_per_second=2
        ) as bar:
            task = bar.add_task("", total=total, completed=metrics.steps)
            while metrics.steps < min(total, self.last_step) and not signals:
                self._update()
                for callback in callbacks:
                    callback(run)
                metrics.end_update()
                if progress:
                    bar.update(task, completed=min(metrics.steps, total), description=_summary(run.metrics))
                if monotonic() > self._next_save:
                    self._next_save = monotonic() + _SAVE_SECONDS
                    with saving_if_possible(self.folder):
                        self.save()


@contextlib.contextmanager
def saving_if_possible(folder: RunFolder) -> Iterator[None]:
    """A disk that is full for a while must not end a run."""
    try:
        yield
    except OSError as error:
        logger.warning("training goes on, but %s could not be saved: %s", folder.path, error)


def _summary(latest: dict[str, float]) -> str:
    score = latest.get("env_return", latest["mean_return"])
    shown = "-" if math.isnan(score) else f"{score:.4g}"
    return f"return {shown}, {latest['steps_per_second']:,.0f} steps/s"
