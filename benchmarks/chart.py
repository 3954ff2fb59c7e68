"""The chart of `benchmarks.throughput`."""

from pathlib import Path

from matplotlib.figure import Figure

_OURS, _THEIRS = "#1565c0", "#9e9e9e"
_BARS = {
    "Limit": ("bare loops (the limit)", "#424242"),
    "Lockstep": ("bare loops in lockstep", "#6f6f6f"),
    "vecrt, caller steps": ("vecrt, caller_steps", "#64a5e8"),
    "vecrt": ("vecrt", _OURS),
    "Sync": ("Gymnasium Sync", _THEIRS),
    "Async, best": ("Gymnasium Async", _THEIRS),
    "SB3": ("SB3 SubprocVecEnv", _THEIRS),
    "Tianshou": ("Tianshou Shmem", _THEIRS),
    "TorchRL": ("TorchRL ParallelEnv", _THEIRS),
    "EnvPool": ("EnvPool (own C++ envs)", "#cfcfcf"),
}


def draw(ratios: dict[str, dict[str, float | None]], hardware: str, path: Path) -> None:
    """One panel for each workload."""
    figure = Figure((1.5 * len(ratios) + 2, 3.5), layout="constrained")
    panels = figure.subplots(1, len(ratios), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (name, own) in zip(panels, ratios.items()):
        labels, colours = zip(*_BARS.values())
        bars = panel.barh(labels, [own.get(runner) or 0 for runner in _BARS], color=colours)
        texts = ["" if key not in own else f"{own[key]:.2f}" if own[key] else "fails" for key in _BARS]
        panel.bar_label(bars, texts, padding=2, fontsize=8)
        panel.set_title(name, fontsize=10)
        panel.set_xticks([])
        panel.margins(x=0.3)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(f"Env steps per second, relative to Gymnasium's SyncVectorEnv ({hardware})")
    figure.savefig(path, dpi=110)
