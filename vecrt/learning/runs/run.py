"""A run in progress: its loop, its saves, and what callbacks see of it."""

import contextlib
import logging
import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from rich import progress as bars
from rich.console import Console

from vecrt.learning.agents.agent import Agent, State
from vecrt.learning.runs.folder import RunFolder, is_finite
from vecrt.learning.runs.interrupts import deferred_signals
from vecrt.learning.runs.metrics import Metrics
from vecrt.learning.runs.settings import Settings
from vecrt.learning.runs.trainers import LocalTrainer, Trainer

logger = logging.getLogger("vecrt")

_SAVE_SECONDS = 30.0


class Run:
    """What a callback gets after each update.

    Attributes:
        agent: The one that is being trained.
        folder: The run's.
    """

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop
        self.agent: Agent = loop.agent
        self.folder: Path = loop.folder.path

    @property
    def steps(self) -> int:
        return self._loop.metrics.steps

    @property
    def metrics(self) -> dict[str, float]:
        """The present values of the columns of `metrics.csv`."""
        return self._loop.metrics.latest()

    def log(self, name: str, value: float) -> None:
        """Add a number to the metrics of this step."""
        self._loop.metrics.log(name, value)

    def save(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Save the run now, or a copy of it in a new `folder`."""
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


class Loop:
    """With `is_exact` it saves only between updates, where its whole state is known."""

    def __init__(
        self, trainer: Trainer, folder: RunFolder, settings: Settings, metrics: Metrics, is_exact: bool
    ) -> None:
        self.agent, self.folder, self.settings, self.metrics = trainer.agent, folder, settings, metrics
        self.last_step = settings.steps
        self._trainer, self._is_exact = trainer, is_exact
        self._is_between = True
        self._next_save = monotonic() + _SAVE_SECONDS

    def state(self) -> State:
        state = self.agent.get_state()
        if not is_finite(state):
            raise FloatingPointError(
                f"the weights are no longer finite, so {self.folder.path} keeps its last good checkpoint: "
                "lower learning_rate"
            )
        return state | self.metrics.get_state()

    def save(self) -> None:
        began, state = monotonic(), self.state()
        if self._is_exact:
            assert isinstance(self._trainer, LocalTrainer)
            self.folder.write_exact((state, self._trainer.get_transient(), _generators()))
        self.folder.write_checkpoint(state)
        self.metrics.publish()
        self._next_save = monotonic() + max(_SAVE_SECONDS, 10 * (monotonic() - began))

    def take_up(self, transient: Any, generators: Any) -> None:
        assert isinstance(self._trainer, LocalTrainer)
        self._trainer.set_transient(transient)
        random.setstate(generators["random"])
        np.random.set_state(generators["numpy"])
        if "torch" in generators:
            torch = sys.modules["torch"]
            torch.set_rng_state(generators["torch"])
            torch.cuda.set_rng_state_all(generators["cuda"][: torch.cuda.device_count()])

    def run(self, callbacks: Sequence[Callback], progress: bool) -> None:
        with contextlib.ExitStack() as stack:
            for network in self.agent.networks.values():
                stack.enter_context(network.process_settings())
            while True:
                with deferred_signals(self._is_exact) as signals:
                    self._go_and_save(callbacks, progress, signals)
                if not signals:  # Otherwise their handlers have run, and have let it live.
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
        metrics, total, run = self.metrics, self.settings.steps, Run(self)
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
                self._is_between, self.agent.progress = False, metrics.steps / total
                try:
                    metrics.add(self._trainer.update())
                except FloatingPointError as error:
                    error.args = (f"{self.settings.env or 'training'}: {error}",)
                    raise
                self._is_between = True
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


def _generators() -> dict[str, Any]:
    """The global ones, which dropout and envs in this process may use."""
    states = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        states |= {"torch": torch.get_rng_state(), "cuda": on_gpus}
    return states


def _summary(latest: dict[str, float]) -> str:
    score = latest.get("env_return", latest["mean_return"])
    return f"return {'-' if math.isnan(score) else f'{score:.4g}'}, {latest['steps_per_second']:,.0f} steps/s"
