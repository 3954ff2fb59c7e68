"""Time `step` and snapshots under this checkout and under another, such as that of the last release.

git worktree add ../last 9d9a290 && (cd ../last && python setup.py build_ext --inplace)
python -m benchmarks.against ../last
"""

import argparse
import functools
import subprocess
import sys
from pathlib import Path

from benchmarks.report import compare, hardware, judge
from benchmarks.workloads import WORKLOADS

_SERVE = """
import sys
import vecrt, vecrt._core
from benchmarks.workloads import WORKLOADS
from vecrt.cli.timing import Stepper

workload = WORKLOADS[sys.argv[1]]
runner = Stepper(vecrt.AsyncVectorEnv([workload.factory] * workload.num_envs))
for line in sys.stdin:
    print(runner.run(float(line)), flush=True)
runner.close()
"""


_SERVE_SNAPSHOTS = """
import sys
import vecrt, vecrt._core
from vecrt.cli.timing import calls_per_second

with vecrt.make_vec(sys.argv[1], 8) as envs:
    envs.reset(seed=0)
    for _ in range(5):
        envs.step(envs.action_space.sample())
    for line in sys.stdin:
        print(calls_per_second(lambda: envs.restore(envs.snapshot()), float(line)), flush=True)
"""


class InCheckout:
    """A `Runner` in a process that imports vecrt from `folder`."""

    def __init__(self, folder: Path, workload: str, source: str = _SERVE) -> None:
        command = [sys.executable, "-c", source, workload]
        self._process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.run(0)

    def run(self, seconds: float) -> float:
        print(seconds, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, help="a checkout with its core built")
    parser.add_argument(
        "workloads", nargs="*", default=[""], help="the start of their names, such as Pong, or snapshots"
    )
    arguments = parser.parse_args()
    print(hardware())
    folders = {"this": Path(__file__).parent.parent, "other": arguments.other}
    for name in WORKLOADS:
        if name.startswith(tuple(arguments.workloads)):
            builders = {label: functools.partial(InCheckout, path, name) for label, path in folders.items()}
            rates = compare(builders, rounds=61, seconds=0.08)
            judge(f"{name}: this checkout / the other", rates["this"], rates["other"], 0.97)
    if "snapshots".startswith(tuple(arguments.workloads)):
        compare_snapshots(folders)


def compare_snapshots(folders: dict[str, Path]) -> None:
    for env_id in ("CartPole-v1", "HalfCheetah-v5"):
        builders = {
            x: functools.partial(InCheckout, path, env_id, _SERVE_SNAPSHOTS) for x, path in folders.items()
        }
        rates = compare(builders, rounds=31, seconds=0.15)
        label = f"{env_id} x 8, time of a snapshot and restore: this checkout / the other"
        judge(label, rates["other"], rates["this"], 1.5, most=True)


if __name__ == "__main__":
    main()
