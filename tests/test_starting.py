"""Awkward factories, callers and machines."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import threadpoolctl
from gymnasium import spaces

import vecrt
from tests.checks import IS_WINDOWS, ROOT, assert_all_end, extra, run_script
from tests.envs import Counter, Scripted, counters
from vecrt.system import native


@extra
def test_threaded_torch_in_the_caller_and_the_env(tmp_path):
    """A script, since the workers of later tests would be forked from a caller with torch's threads."""
    pytest.importorskip("torch")
    source = """
        import torch, vecrt
        from tests.envs import Scripted
        def work():
            torch.set_num_threads(2)
            return {"sum": float((torch.ones(400, 400) @ torch.ones(400, 400)).exp2().isinf().sum())}
        work()
        with vecrt.AsyncVectorEnv([lambda: Scripted(info=work)] * 2) as envs:
            envs.reset()
            *_, infos = envs.step([0, 0])
        assert infos["sum"].tolist() == [400 * 400, 400 * 400]
    """
    assert run_script(tmp_path, source) == ""


def test_factories_run_once_in_their_workers_and_in_parallel(tmp_path, context):
    def make():
        with open(tmp_path / "calls", "a") as file:
            print(os.getpid(), file=file)
        deadline = time.monotonic() + 20
        while len((tmp_path / "calls").read_text().split()) < 3:  # Only all three together get past.
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return Counter()

    with vecrt.AsyncVectorEnv([make] * 3, num_workers=3, context=context) as envs:
        pids = sorted(process.pid for process in envs.processes)
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == pids


class Parent(Counter):
    def __init__(self):
        super().__init__()
        context = multiprocessing.get_context("spawn" if IS_WINDOWS else "fork")
        self.barrier = context.Barrier(2)
        child = context.Process(target=self.barrier.wait, args=(100,))
        child.start()
        while not self.barrier.n_waiting:  # A child that loses its parent while it starts prints an error.
            time.sleep(0.01)
        self.children = (
            child.pid,
            subprocess.Popen(
                [sys.executable, "-Sc", "import time; time.sleep(100)"], start_new_session=True
            ).pid,
        )


@pytest.mark.parametrize("terminate", [False, True])
def test_an_envs_processes_end_with_the_worker(context, terminate):
    envs = vecrt.AsyncVectorEnv([Parent] * 2, context=context)
    children = np.ravel(envs.get_attr("children")).tolist()
    envs.close(timeout=0.5, terminate=terminate)
    assert_all_end(children)


def math_threads():
    pools = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
    return {"pools": pools, "variable": os.environ["OMP_NUM_THREADS"]}


def test_math_threads_are_capped_in_workers_unless_the_user_set_them(context, monkeypatch):
    def report():
        n = native.usable_cores()
        with vecrt.AsyncVectorEnv([lambda: Scripted(info=math_threads)] * n, context=context) as envs:
            envs.reset()
            return envs.step([0] * n)[4]

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    before = threadpoolctl.threadpool_info()
    infos = report()
    assert (infos["pools"][0], infos["variable"][0]) == (1, "1")
    assert threadpoolctl.threadpool_info() == before
    assert "OMP_NUM_THREADS" not in os.environ
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert report()["variable"][0] == "3"


@pytest.mark.parametrize(("workers", "pause", "expected"), [(2, 0.01, 1), (4, 0.01, 0), (2, 0, 0)])
def test_waiting_envs_that_share_a_worker_get_one_warning(workers, pause, expected):
    with vecrt.AsyncVectorEnv(counters(4, pause=pause), num_workers=workers) as envs:
        envs.reset()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(25):
                envs.step([0] * 4)
    assert ["num_workers" in str(warning.message) for warning in caught] == [True] * expected


@extra
def test_observations_larger_than_dev_shm():
    """A script, since it needs a mount namespace with a small /dev/shm."""
    if subprocess.run("unshare --mount true", shell=True, capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    source = """if True:
        import gymnasium, numpy as np, vecrt
        from tests.envs import Scripted
        space = gymnasium.spaces.Box(0, 1, (2**24,), np.uint8)
        with vecrt.AsyncVectorEnv([lambda: Scripted(space, [np.ones(2**24, np.uint8)])] * 4) as envs:
            envs.reset()
            observations, *_ = envs.step([0] * 4)
            assert observations.sum() == 4 * 2**24
    """
    shell = 'mount -t tmpfs -o size=8m tmpfs /dev/shm && exec "$0" -c "$1"'
    command = ["unshare", "--mount", "sh", "-c", shell, sys.executable, source]
    subprocess.run(command, cwd=ROOT, check=True)


def huge():
    space = spaces.MultiBinary(2**42)
    return Scripted(space)


@pytest.mark.parametrize(
    ("fns", "options", "kind", "text"),
    [
        ([huge] * 2, {}, MemoryError, "GiB of memory are available"),
        ([], {}, ValueError, "at least one env"),
        ([Counter()], {}, TypeError, r"env_fns\[0\]` must be a function"),
        ([lambda: None], {}, TypeError, "must return an env"),
        ([Counter], {"num_workers": -1}, ValueError, "num_workers"),
        ([Counter], {"graphs": "flat"}, ValueError, "graphs"),
        ([Counter], {"step_timeout": 0}, ValueError, "step_timeout"),
        ([Scripted, lambda: Scripted(spaces.Discrete(9))], {}, RuntimeError, r"env 1 has `Discrete\(9\)`"),
    ],
)
def test_bad_arguments_name_their_cause(fns, options, kind, text):
    with pytest.raises(kind, match=text):
        vecrt.AsyncVectorEnv(fns, **options)


def test_built_in_a_thread_that_ends_and_two_at_once(context):
    built = []
    thread = threading.Thread(target=lambda: built.append(vecrt.AsyncVectorEnv(counters(2), context=context)))
    thread.start()
    thread.join()
    with vecrt.AsyncVectorEnv(counters(3), context=context) as second:
        with built[0] as first:
            time.sleep(0.1)
            first.reset()
            second.reset()
            assert first.step([0, 0])[0].tolist() == [[0, 0, 1], [1, 0, 1]]
        assert second.step([0, 0, 0])[0][:, 2].tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("error")
def test_the_warning_about_waiting_envs_breaks_nothing_as_an_error():
    with vecrt.AsyncVectorEnv([lambda: Counter(pause=0.005)] * 2, num_workers=1) as envs:
        envs.reset()
        with pytest.raises(UserWarning, match="num_workers"):
            for _ in range(25):
                envs.step([0, 0])
        assert envs.step([0, 0])[0][:, 2].tolist() == list(envs.get_attr("t"))
