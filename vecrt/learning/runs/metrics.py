"""The history of a run: kept in its checkpoint, and shown as CSV, for TensorBoard and as a curve."""

import csv
import io
import math
from collections import deque
from collections.abc import Sequence
from time import monotonic

import numpy as np
from matplotlib.figure import Figure
from tensorboardX import SummaryWriter

from vecrt.learning.agents.agent import Experience
from vecrt.learning.runs.folder import RunFolder

_COLUMNS = ["steps", "seconds", "steps_per_second", "episodes", "mean_return", "mean_length"]
_MOST_ROWS = 1000  # For each stretch of training; updates share a row when there are more.
_WINDOW = 100


class Metrics:
    """Counts steps and episodes. Returns and lengths are means over the last 100 episodes."""

    def __init__(self, folder: RunFolder, total: int, saved: dict[str, np.ndarray]) -> None:
        self._folder = folder
        self._interval = total / _MOST_ROWS
        self.rows = [dict(zip(saved, row)) for row in zip(*[column.tolist() for column in saved.values()])]
        self._last = self.rows[-1] if self.rows else dict.fromkeys(_COLUMNS, 0.0)
        self.steps, self._episodes = int(self._last["steps"]), int(self._last["episodes"])
        self._began = monotonic() - self._last["seconds"]
        self._returns: deque[float] = deque(maxlen=_WINDOW)
        self._lengths: deque[float] = deque(maxlen=_WINDOW)
        self._losses: dict[str, float] = {}
        # TensorBoard then hides what a killed trainer logged after its last checkpoint.
        self._board = SummaryWriter(str(folder.path.absolute() / "tensorboard"), purge_step=self.steps + 1)

    @property
    def latest(self) -> dict[str, float]:
        return self._last

    def add(self, experiences: Sequence[Experience], losses: dict[str, float]) -> None:
        for experience in experiences:
            self.steps += experience.transitions
            self._episodes += len(experience.episode_returns)
            self._returns.extend(experience.episode_returns.tolist())
            self._lengths.extend(experience.episode_lengths.tolist())
        self._losses = {f"train/{name}": value for name, value in losses.items()}
        if self.steps - self._last["steps"] >= self._interval:
            self._add_row()

    def _add_row(self) -> None:
        seconds = monotonic() - self._began
        rate = (self.steps - self._last["steps"]) / (seconds - self._last["seconds"])
        means = [sum(each) / len(each) if each else math.nan for each in (self._returns, self._lengths)]
        self._last = dict(zip(_COLUMNS, [self.steps, seconds, rate, self._episodes, *means])) | self._losses
        self.rows.append(self._last)
        for name, value in self._last.items():
            if name != "steps" and not math.isnan(value):
                self._board.add_scalar(name, value, self.steps)

    def columns(self) -> dict[str, np.ndarray]:
        """The history up to now."""
        if self.steps > self._last["steps"]:
            self._add_row()
        names = _COLUMNS + sorted({name for row in self.rows for name in row} - set(_COLUMNS))
        return {name: np.array([row.get(name, math.nan) for row in self.rows], np.float64) for name in names}

    def publish(self, title: str) -> None:
        columns = self.columns()
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(columns)
        for row in zip(*columns.values()):
            writer.writerow(["" if math.isnan(value) else f"{value:.12g}" for value in row])
        self._folder.write("metrics.csv", text.getvalue().encode())
        self._board.flush()
        figure = Figure(figsize=(7, 4))
        axes = figure.subplots()
        axes.plot(columns["steps"], columns["mean_return"])
        axes.set(xlabel="env steps", ylabel=f"return, mean of {_WINDOW} episodes")
        axes.set_title(title, parse_math=False)
        axes.grid(alpha=0.3)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=100)
        self._folder.write("curve.png", image.getvalue())

    def close(self) -> None:
        self._board.close()
