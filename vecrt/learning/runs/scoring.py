"""What envs report about their own episodes, by one rule for training and for evaluations."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from vecrt.acting.episode import Episode
from vecrt.batching import events
from vecrt.vector.stepping import latest_events

Reports = dict[str, list[float]]  # By metric, one value for each episode.

SUCCESS = "success_rate"
# `RecordEpisodeStatistics` reports when the game is over, whatever the wrappers above it call an episode.
_METRICS = {"episode.r": "env_return", "episode.l": "env_length", "is_success": SUCCESS, "success": SUCCESS}


def find(infos: dict[Any, Any], path: str) -> tuple[Any, Any]:
    """The values under a key, or under a path such as "episode.r", and which rows have one. Or two Nones."""
    if path in infos:
        return infos[path], infos.get(f"_{path}")
    head, dot, rest = path.partition(".")
    if dot and isinstance(infos.get(head), dict):
        return find(infos[head], rest)
    return None, None


def _is_number(value: Any) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf"


class Scorer:
    """Gathers what episodes report. An episode's value for a metric is the last that its infos had.

    An episode that has no value is left out, except from the success rate: many envs report success only when
    it is true. There the episode gets NaN, which `mean_of` reads as a failure.
    """

    def __init__(self, keys: Sequence[str] = ()) -> None:
        self.paths = [*_METRICS.items(), *[(key, f"info/{key}") for key in keys]]
        self._reports: Reports = {}

    def add(self, last: dict[str, float], task: str | None = None) -> None:
        """Count an episode, by its last value for each metric. A `task` also gets a metric for its return."""
        if task is not None and "env_return" in last:
            last = last | {f"env_return/{task}": last["env_return"]}
        for name, value in ({SUCCESS: math.nan} | last).items():
            if name == SUCCESS or not math.isnan(value):
                self._reports.setdefault(name, []).append(value)

    def add_infos(self, last: dict[Any, Any]) -> None:
        """Count an episode, by the last value of each key of its infos."""
        numbers = {}
        for path, name in self.paths:
            value, _ = find(last, path)
            if _is_number(value):
                numbers[name] = float(value)
        self.add(numbers)

    def take(self) -> Reports:
        reports = self._reports
        self._reports = {}
        return reports


def is_reported(values: Iterable[float]) -> bool:
    return not all(map(math.isnan, values))


def mean_of(name: str, values: Collection[float]) -> float:
    counted = [value for value in values if name != SUCCESS or not math.isnan(value)]
    return sum(counted) / len(values) if values else math.nan


def summarize(episodes: Sequence[Episode], seats: Sequence[int] | None = None) -> dict[str, Any]:
    """The result of an evaluation. It counts the agents that played, or else each episode's seat."""
    scorer = Scorer()
    returns = []
    for number, episode in enumerate(episodes):
        if not isinstance(episode.last, list):
            returns.append(episode.total_reward)
            scorer.add_infos(episode.last)
            continue
        players = np.flatnonzero(episode.played).tolist() if seats is None else [seats[number]]
        returns.append(float(np.mean(episode.total_reward[players])) if len(players) else 0.0)
        for agent in players:
            scorer.add_infos(episode.last[agent])
    lengths = [episode.length for episode in episodes]
    return {
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "mean_length": float(np.mean(lengths)),
        "episodes": len(episodes),
        "returns": returns,
        "lengths": lengths,
        **{name: mean_of(name, values) for name, values in scorer.take().items() if is_reported(values)},
    }


class InfoLog(VectorWrapper):
    """Feeds a `Scorer` from the steps of training.

    Attributes:
        latest: By metric, each row's last value in its present episode. NaN stands for none yet.
    """

    def __init__(
        self, envs: VectorEnv[Any, Any, Any], keys: Sequence[str], task_of_row: Sequence[str] | None
    ) -> None:
        super().__init__(envs)
        self._task_of_row = task_of_row
        self.scorer = Scorer(keys)
        self.latest: dict[str, np.ndarray] = {}
        self.is_cancelled = False  # Another thread may set it.
        self._keys = keys

    def step(self, actions: Any) -> Any:
        if self.is_cancelled:
            raise InterruptedError("the run is closing")
        result = self.env.step(actions)
        _, _, terminated, truncated, infos = result
        ended = terminated | truncated
        if "final_info" in infos:
            self._read(infos["final_info"], np.True_)
            self._read(infos, ~ended)
            self._finish(ended)
            self._read(infos, ended)  # These are from the reset.
        else:
            if infos:
                self._read(infos, np.True_)
            self._finish(ended)
        return result

    def _finish(self, ended: np.ndarray) -> None:
        rows = ended.nonzero()[0].tolist()
        found = latest_events(self.env) if rows else None
        for row in rows:
            if found is None or not found[row] & events.LOST:
                last = {name: float(values[row]) for name, values in self.latest.items()}
                self.scorer.add(last, self._task_of_row[row] if self._task_of_row else None)
            for values in self.latest.values():
                values[row] = np.nan

    def _read(self, infos: dict[Any, Any], rows: Any) -> None:
        for path, name in self.scorer.paths:
            if found := self._numbers(infos, path, rows):
                given, numbers = found
                self.latest.setdefault(name, np.full(self.num_envs, np.nan))[given] = numbers

    def _numbers(self, infos: dict[Any, Any], path: str, rows: Any) -> tuple[np.ndarray, np.ndarray] | None:
        values, given = find(infos, path)
        if values is None or given is None:
            return None
        given = given & rows
        if isinstance(values, np.ndarray) and values.ndim == 1:
            if values.dtype.kind in "biuf" or all(map(_is_number, values[given])):
                return given, values[given].astype(np.float64)
        if path in self._keys:
            raise ValueError(f"`log_info` names {path!r}, which is not one number in each env's info")
        return None
