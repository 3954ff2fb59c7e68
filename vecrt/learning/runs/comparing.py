"""One metric of several runs, with those that differ only in their seed taken together."""

import dataclasses
import json
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from vecrt.learning.runs.folder import RunFolder, replacing
from vecrt.learning.runs.settings import Settings

_NO_DIFFERENCE = ("seed", "versions", "later_versions", "log_info", "eval_every", "eval_episodes", "device")
_POINTS = 200


class Group(NamedTuple):
    """`values` has a row for each of `seeds`, at the `steps` that all of them have reached."""

    label: str
    seeds: list[int]
    steps: np.ndarray
    values: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.values.mean(0)

    @property
    def deviation(self) -> np.ndarray:
        """The sample standard deviation over the seeds. It is NaN if there is only one seed."""
        return self.values.std(0, ddof=1) if len(self.seeds) > 1 else np.full(len(self.steps), np.nan)


def compare(runs: Sequence[str | os.PathLike[str]], metric: str | None = None) -> tuple[str, list[Group]]:
    """Return the metric's name, and the groups. A folder that is no run stands for the runs in it."""
    found = [path.resolve() for run in runs for path in _runs_in(Path(run))]
    folders = [RunFolder(path) for path in dict.fromkeys(found)]
    histories = [folder.read_checkpoint().get("metrics", {}) for folder in folders]
    if not metric:
        metric = "env_return" if all("env_return" in history for history in histories) else "mean_return"
    # For each description of a run, as JSON: the steps and the values of each seed.
    members: dict[str, dict[int, tuple[np.ndarray, np.ndarray]]] = {}
    for folder, history in zip(folders, histories):
        is_there = ~np.isnan(history.get(metric, np.zeros(0)))
        if not is_there.any():
            raise ValueError(
                f"{folder.path} has no values of {metric!r}; its metrics are: {', '.join(history)}"
            )
        settings = folder.read_settings()
        described = _described(settings, folder.path)
        if settings.seed in members.get(json.dumps(described), {}):
            # Two runs with the same settings and seed must differ in something that is not stored.
            described["folder"] = str(folder.path)
        by_seed = members.setdefault(json.dumps(described), {})
        by_seed[settings.seed] = (history["steps"][is_there], history[metric][is_there])
    labels = _labels([json.loads(key) for key in members])
    return metric, [_group(label, curves) for label, curves in zip(labels, members.values())]


def _runs_in(path: Path) -> list[Path]:
    found = [path] if RunFolder(path).has_run else [each.parent for each in sorted(path.glob("*/run.json"))]
    if not found:
        raise FileNotFoundError(f"there is no run in {path}, nor in the folders in it")
    return found


def _described(settings: Settings, path: Path) -> dict[str, Any]:
    fields = dataclasses.asdict(settings)
    fields |= fields.pop("hyperparameters") | {"env": settings.env_title}
    stored_names = [
        *settings.env_names,
        fields["architecture"],
        fields["algo"],
        *fields["wrappers"],
        *fields["env_kwargs"].values(),
    ]
    if None in stored_names:
        fields["folder"] = path.parent.name  # What has no name cannot be told apart otherwise.
    return {name: value for name, value in sorted(fields.items()) if name not in _NO_DIFFERENCE}


def _labels(groups: list[dict[str, Any]]) -> list[str]:
    """Name each group by its env, its algorithm, and the settings that differ among groups of that pair."""
    labels = []
    for own in groups:
        alike = [each for each in groups if (each["env"], each["algo"]) == (own["env"], own["algo"])]
        differences = [
            f"{name}={value}"
            for name, value in own.items()
            if any(other.get(name) != value for other in alike)
        ]
        labels.append(" ".join([own["env"], own["algo"] or "custom algorithm", *differences]))
    return labels


def _group(label: str, curves: dict[int, tuple[np.ndarray, np.ndarray]]) -> Group:
    first = max(steps[0] for steps, _ in curves.values())
    last = min(steps[-1] for steps, _ in curves.values())
    # Seeds end their updates a few steps apart, so a metric that was logged once needs some slack.
    if first > last * 1.05:
        raise ValueError(
            f"the runs of {label} have no steps in common: one ends at {last:g}, one begins at {first:g}"
        )
    steps = np.linspace(min(first, last), last, _POINTS)
    seeds = sorted(curves)
    values = np.array([np.interp(steps, *curves[seed]) for seed in seeds])
    return Group(label=label, seeds=seeds, steps=steps, values=values)


def table(metric: str, groups: Sequence[Group]) -> str:
    rows = [["runs", "seeds", "steps", metric, "deviation", "lowest", "highest"]]
    for group in groups:
        last = group.values[:, -1]
        figures = group.mean[-1], group.deviation[-1], last.min(), last.max()
        shown = ["-" if np.isnan(figure) else f"{figure:.5g}" for figure in figures]
        rows.append([group.label, str(len(group.seeds)), f"{group.steps[-1]:.0f}", *shown])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = []
    for label, *cells in rows:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths[1:])]
        lines.append("  ".join([label.ljust(widths[0]), *aligned]))
    return "\n".join(lines)


def plot(metric: str, groups: Sequence[Group], path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    lines = []
    for group in groups:
        lines += axes.plot(group.steps, group.mean, marker="o", markevery=[-1])
        low = group.mean - group.deviation
        high = group.mean + group.deviation
        axes.fill_between(group.steps, low, high, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    labels = [textwrap.fill(group.label, 70, max_lines=3) for group in groups]
    for text in axes.legend(lines, labels).get_texts():
        text.set_parse_math(False)
    axes.set_xlabel("env steps")
    axes.set_ylabel(f"{metric}: mean and deviation over seeds", parse_math=False)
    axes.grid(alpha=0.3)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix.removeprefix(".") or "png", dpi=120)
