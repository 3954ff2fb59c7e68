"""What the benchmark scripts share: timing runners in turns, and printing ratios beside their targets."""

import argparse
import contextlib
import platform
import statistics
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from vecrt.cli.timing import Runner, calls_per_second, median_ratio, take_turns
from vecrt.system import native

Rates = dict[str, list[float]]


class Calls:
    """A `Runner` of a function that does `steps` env steps in each call."""

    def __init__(
        self, call: Callable[[], object], steps: int = 1, close: Callable[[], object] | None = None
    ) -> None:
        self._call = call
        self._steps = steps
        self._close = close

    def close(self) -> None:
        if self._close is not None:
            self._close()

    def run(self, seconds: float) -> float:
        return self._steps * calls_per_second(self._call, seconds)


def compare(builders: Mapping[str, Callable[[], Runner]], rounds: int = 21, seconds: float = 0.2) -> Rates:
    with contextlib.ExitStack() as stack:
        runners = {name: stack.enter_context(contextlib.closing(build())) for name, build in builders.items()}
        return take_turns(runners, rounds, seconds)


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(values, method="inclusive")
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def judge(
    label: str,
    rates: Sequence[float],
    others: Sequence[float],
    target: float | None = None,
    most: bool = False,
) -> None:
    """Print the ratio of `rates` to `others`, which should be at least `target`, or at `most` that."""
    ratios = spread([rate / other for rate, other in zip(rates, others)])
    if target is None:
        print(f"{label}: {ratios}")
        return
    ratio = median_ratio(rates, others)
    met = ratio <= target if most else ratio >= target
    print(f"{label}: {ratios}; target {target} or {'less' if most else 'more'}: {'met' if met else 'MISSED'}")


def show(rates: Rates) -> None:
    print("  per second:", "; ".join(f"{name} {statistics.median(own):,.0f}" for name, own in rates.items()))


def faster(rates: Rates, *names: str) -> list[float]:
    return max((rates[name] for name in names), key=statistics.median)


def hardware(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.processor())
    versions = [f"{package} {version(package)}" for package in ("gymnasium", "numpy", *packages)]
    machine = f"{native.usable_cores()} cores of {name}, {platform.system()}"
    return ", ".join([machine, f"Python {platform.python_version()}", *versions])


def run_parts(description: str | None, *parts: Callable[..., None], **defaults: str) -> None:
    """The `main` of a script with several parts: it runs those that the command line names, or all.

    Each of `defaults` is an option, which every part gets as a keyword.
    """
    known = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", default=list(known), help=" ".join(known))
    for option, default in defaults.items():
        parser.add_argument(f"--{option}", default=default)
    options = vars(parser.parse_args())
    names = options.pop("parts")
    if unknown := set(names) - set(known):
        parser.error(f"no such part: {', '.join(unknown)}")
    print(hardware())
    for name in names:
        known[name](**options)
