"""The history of a run, which its checkpoint keeps."""

import functools
import math
from collections import defaultdict, deque
from time import monotonic

import numpy as np

from vecrt.learning.agents.agent import State
from vecrt.learning.runs import publishing
from vecrt.learning.runs.folder import RunFolder
from vecrt.learning.runs.scoring import SUCCESS, is_reported, mean_of
from vecrt.learning.runs.settings import ALGORITHMS, Settings
from vecrt.learning.runs.tensorboard import EventLog
from vecrt.learning.runs.trainers import Update

_COLUMNS = ["steps", "seconds", "steps_per_second", "episodes", "mean_return", "mean_length"]
_MOST_ROWS = 1000  # For each stretch of training; updates share a row when there are more.
_WINDOW = 100


def steps_done(state: State) -> int:
    return int(state["metrics"]["steps"].max(initial=0)) if "metrics" in state else 0


def _algorithm(settings: Settings) -> str:
    name = settings.algo or "custom algorithm"
    return name.upper() if name in ALGORITHMS else name


def _rows_of(columns: dict[str, np.ndarray]) -> list[dict[str, float]]:
    lists = [column.tolist() for column in columns.values()]
    return [dict(zip(columns, row)) for row in zip(*lists)]


class Metrics:
    """Counts steps and episodes. A figure of episodes is the mean over the last 100."""

    def __init__(self, folder: RunFolder, settings: Settings, state: State) -> None:
        self._folder = folder
        self._title = f"{settings.env_title}, {_algorithm(settings)}"
        self._interval = settings.steps / _MOST_ROWS
        self._rows = _rows_of(state.get("metrics", {}))
        self._last = self._rows[-1] if self._rows else dict.fromkeys(_COLUMNS, 0.0)
        self.steps = int(self._last["steps"])
        self._episodes = int(self._last["episodes"])
        self._began = monotonic() - self._last["seconds"]
        self._windows: dict[str, deque[float]] = defaultdict(functools.partial(deque, maxlen=_WINDOW))
        for name in ("mean_return", "mean_length"):  # A run of format 1 has only the means.
            self._windows[name].extend([self._last[name]] * min(self._episodes, _WINDOW))
        for name, values in state.get("windows", {}).items():
            self._windows[name] = deque(values.tolist(), _WINDOW)
        self._has_success = SUCCESS in self._last
        self._losses: dict[str, float] = {}
        self._logged: dict[str, float] = {}  # Since the last row.
        shown = {name: getattr(settings, name) for name in ("algo", "steps", "seed", "num_envs")}
        shown["env"] = settings.env_title
        self._events = EventLog(
            folder.path.absolute() / "tensorboard", shown | settings.hyperparameters, self.steps
        )

    def add(self, update: Update) -> None:
        for experience, reports, _ in update.collected:
            self.steps += experience.transitions
            self._episodes += len(experience.episode_returns)
            self._windows["mean_return"].extend(experience.episode_returns.tolist())
            self._windows["mean_length"].extend(experience.episode_lengths.tolist())
            for name, values in reports.items():
                self._windows[name].extend(values)
                if name == SUCCESS and not self._has_success:
                    self._has_success = is_reported(values)
        self._losses = {f"train/{name}": value for name, value in update.losses.items()}

    def log(self, name: str, value: float) -> None:
        if not isinstance(name, str) or not name or name in _COLUMNS:
            raise ValueError(f"a metric needs a name that is none of {_COLUMNS}, got {name!r}")
        self._logged[name] = float(value)

    def latest(self) -> dict[str, float]:
        seconds = monotonic() - self._began
        steps = self.steps - self._last["steps"]
        gap = seconds - self._last["seconds"]
        rate = steps / gap if steps and gap > 0 else self._last["steps_per_second"]
        means = {name: mean_of(name, each) for name, each in self._windows.items()}
        if not self._has_success:
            means.pop(SUCCESS, None)
        counts = dict(zip(_COLUMNS, [self.steps, seconds, rate, self._episodes]))
        return counts | means | self._losses | self._logged

    def end_update(self, is_last: bool = False) -> None:
        """Add a row to the history, if one is due."""
        gap = self.steps - self._last["steps"]
        if gap and (is_last or self._logged or gap >= self._interval):
            self._last = self.latest()
            self._rows.append(self._last)
            self._events.add(self._last)
        elif self._logged and self._rows:  # After a save in the same update.
            self._last |= self._logged
            self._events.add({"steps": self.steps, **self._logged})
        self._logged = {}

    def get_state(self) -> State:
        self.end_update(is_last=True)
        windows = {name: np.array(values, np.float64) for name, values in self._windows.items()}
        return {"metrics": self._columns(), "windows": windows}

    def _columns(self) -> dict[str, np.ndarray]:
        names = _COLUMNS + sorted({name for row in self._rows for name in row} - set(_COLUMNS))
        return {name: np.array([row.get(name, math.nan) for row in self._rows], np.float64) for name in names}

    def publish(self) -> None:
        self._events.flush()
        columns = self._columns()
        self._folder.write("metrics.csv", publishing.as_csv(columns))
        self._folder.write("curve.png", publishing.as_curve(columns, self._title, _WINDOW))

    def close(self) -> None:
        self._events.close()
