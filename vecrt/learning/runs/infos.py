"""What envs report about their own episodes, in their infos."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from vecrt.batching import events
from vecrt.vector.stepping import latest_events

Reports = dict[str, list[float]]  # By metric, one value for each episode.

# `RecordEpisodeStatistics` reports when the game is over, whatever the wrappers above it call an episode.
_STATISTICS = {"env_return": "episode.r", "env_length": "episode.l"}
_SUCCESS = {"is_success": "success_rate", "success": "success_rate"}


def find(infos: dict[Any, Any], path: str) -> tuple[Any, Any]:
    """The values under a key, or under a path such as "episode.r", and which rows have one. Or two Nones."""
    if path in infos:
        return infos[path], infos.get(f"_{path}")
    head, dot, rest = path.partition(".")
    return find(infos[head], rest) if dot and isinstance(infos.get(head), dict) else (None, None)


def own_reports(info: dict[Any, Any]) -> dict[str, float]:
    """The metrics in the info of one episode's last step."""
    paths = {path: name for name, path in _STATISTICS.items()} | _SUCCESS
    found = {name: value for path, name in paths.items() if _is_number(value := find(info, path)[0])}
    return {name: float(value) for name, value in found.items()}


def _is_number(value: Any) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf"


class InfoLog(VectorWrapper):
    """Keeps the envs' episode statistics, and each episode's last value for success and `keys`."""

    def __init__(self, envs: VectorEnv[Any, Any, Any], keys: Sequence[str]) -> None:
        super().__init__(envs)
        self._keys = keys
        self._names = [*_SUCCESS.items(), *[(key, f"info/{key}") for key in keys]]
        self.latest: dict[str, np.ndarray] = {}  # By metric and row. NaN stands for none yet.
        self._reports: Reports = {}

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        infos, ended = result[4], result[2] | result[3]
        if "final_info" in infos:  # The rest of these rows' infos are from the reset.
            self._read(infos["final_info"], np.True_)
            self._read(infos, ~ended)
        elif infos:
            self._read(infos, np.True_)
        if self.latest and ended.any():
            found = latest_events(self.env)
            counted = ended if found is None else ended & ~events.has(found, events.LOST)
            for name, values in self.latest.items():
                self._report(name, values[counted & ~np.isnan(values)])
                values[ended] = np.nan
        return result

    def _read(self, infos: dict[Any, Any], rows: Any) -> None:
        for name, path in _STATISTICS.items() if "episode" in infos else ():
            if found := self._numbers(infos, path, rows):
                self._report(name, found[1])
        for path, name in self._names:
            if found := self._numbers(infos, path, rows):
                self.latest.setdefault(name, np.full(self.num_envs, np.nan))[found[0]] = found[1]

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

    def _report(self, name: str, values: np.ndarray) -> None:
        if len(values):
            self._reports.setdefault(name, []).extend(values.tolist())

    def take(self) -> Reports:
        reports, self._reports = self._reports, {}
        return reports
