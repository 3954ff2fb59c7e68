"""Callers as people have them: with settings, threads, queues, signals, terminals and pools."""

import functools
import multiprocessing
import operator
import os
import random
import textwrap
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecrt
from tests.checks import extra, needs_linux, run_script
from tests.envs import Counter, Sampler, Scripted
from vecrt.system import cgroups

pytestmark = needs_linux

PRELUDE = """
import multiprocessing, os, signal, sys, threading, time, warnings
import gymnasium, numpy as np, psutil, vecrt
from tests.envs import Counter, Scripted, counters
def info_of(function, n=2, **options):
    with vecrt.AsyncVectorEnv([lambda: Scripted(info=lambda: {"x": function()})] * n, **options) as envs:
        envs.reset()
        return envs.step([0] * n)[4]["x"].tolist()
"""


@pytest.fixture
def run(tmp_path):
    return lambda source, *args: run_script(tmp_path, PRELUDE + textwrap.dedent(source), *args)


@extra
def test_envs_and_their_replacements_see_the_caller_as_it_was(run):
    """A script, since it changes logging, torch and a module for good, and leaves a thread running."""
    pytest.importorskip("torch")
    source = """
        import logging, string, torch
        threading.Thread(target=time.sleep, args=(99,), daemon=True).start()
        logging.basicConfig(stream=sys.stdout, level="INFO", format="%(message)s")
        logging.getLogger("vecrt").disabled = True
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(2)
        torch.ones(600, 600).tanh()
        string.digits = "patched"
        os.environ["MODE"] = "first"
        level = multiprocessing.Value("i", 0)
        def report(env):
            logging.info("%s %s %s %d", string.digits, os.environ["MODE"], torch.ones(1).dtype, level.value)
        def make():
            env = Counter()
            env.report = report
            return env
        with vecrt.AsyncVectorEnv([make], max_restarts=1) as envs:
            string.digits = "later"
            os.environ["MODE"] = "later"
            level.value = 5  # Shared memory, so the envs do see this.
            envs.call("report", None)
            envs.processes[0].kill()
            envs.call("report", None)
        assert torch.get_num_threads() == 2
    """
    assert run(source) == "patched first torch.float64 5\n" * 2


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_queues_managers_and_values_of_the_standard_library(context, capfd, caplog):
    library = multiprocessing.get_context("fork" if context == "fork" else "spawn")
    received = []

    class Talks(Counter):
        def __init__(self, name):
            super().__init__(name)
            self.table = table
            self.queue = queue
            self.value = value

        def step(self, action):
            return *super().step(action)[:4], {"x": self.table[self.name] + self.value.value}

        def close(self):
            for _ in range(200):
                self.queue.put(bytes(1000))

    def receive():
        for _ in range(400):
            received.append(queue.get(timeout=30))

    with multiprocessing.get_context("fork").Manager() as manager:
        table = manager.dict({0: 10, 1: 11})
        queue = library.Queue()
        value = library.Value("i", 7)
        reader = threading.Thread(target=receive)
        with vecrt.AsyncVectorEnv([lambda: Talks(0), lambda: Talks(1)], context=context) as envs:
            envs.reset()
            for _ in range(300):
                *_, infos = envs.step([0, 0])
                assert infos["x"].tolist() == [10 + 7, 11 + 7]
            reader.start()
        reader.join()
    assert len(received) == 400
    assert capfd.readouterr() == ("", "")
    assert caplog.messages == []


def test_one_env_object_behind_every_factory_is_refused():
    env = Counter()
    with pytest.raises(ValueError, match="same object.*num_workers"):
        vecrt.AsyncVectorEnv([lambda: env] * 2, num_workers=1)
    with vecrt.AsyncVectorEnv([lambda: env] * 2, num_workers=2) as envs:
        envs.reset()
        assert envs.step([0, 0])[0][:, 2].tolist() == [1, 1]


@pytest.mark.parametrize("context", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("error::UserWarning")
def test_global_generators_differ_between_workers_and_repeat_after_seeding(context, capfd, caplog):
    torch = pytest.importorskip("torch")

    def seed(number):
        np.random.seed(number)
        random.seed(number)
        torch.manual_seed(number)

    def draw():
        return np.array([np.random.random(), random.random(), torch.rand(1).item()])

    def draw_in_two_envs():
        fns = [lambda: Scripted(info=lambda: {"draw": draw()})] * 2
        with vecrt.AsyncVectorEnv(fns, context=context) as envs:
            envs.reset()
            *_, infos = envs.step([0, 0])
        return infos["draw"]

    unseeded = np.array([draw_in_two_envs(), draw_in_two_envs()])
    without_torch = unseeded[..., :2]
    assert len(np.unique(without_torch)) == 8  # 2 runs x 2 envs x 2 generators

    seed(1)
    first = draw_in_two_envs()
    seed(1)
    assert draw_in_two_envs().tolist() == first.tolist()
    seed(2)
    second = draw_in_two_envs()
    assert len(np.unique([first, second])) == 12  # 2 seeds x 2 envs x 3 generators

    # The envs have not moved the caller's generators.
    after_the_envs = draw()
    seed(2)
    assert after_the_envs.tolist() == draw().tolist()
    assert capfd.readouterr() == ("", "")
    assert caplog.messages == []


def test_an_envs_child_may_touch_the_terminal(run):
    """A script, since the caller forks itself onto a terminal of its own."""
    source = """
        import pty, subprocess
        pid, terminal = pty.fork()
        if pid == 0:
            signal.alarm(20)
            os._exit(sum(info_of(lambda: subprocess.run(["stty", "-echo"]).returncode)))
        _, status = os.waitpid(pid, 0)
        assert status == 0, status
    """
    assert run(source) == ""


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_workers_and_helpers_outlive_the_signals_that_the_caller_handles(run, context):
    """A script, since the caller and all its children get the signals."""
    source = """
        with vecrt.AsyncVectorEnv(counters(2), context=sys.argv[1], max_restarts=1) as envs:
            envs.reset()
            for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
                signal.signal(number, lambda *_: print("handled", flush=True))
                for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                    process.send_signal(number)
            time.sleep(0.3)
            *_, infos = envs.step([0, 0])
            assert infos == {}, infos
            sys.stderr = open(os.devnull, "w")  # For the restart's warning.
            envs.processes[0].terminate()
            envs.processes[0].join()
            *_, infos = envs.step([0, 0])
            assert infos["restarted"].tolist() == [True, False]
    """
    assert run(source, context) == "handled\n" * 3


@extra
def test_inside_process_pools_whose_parent_has_used_it(run, tmp_path):
    """A script, since the pools fork the caller, and must end with nothing on stderr."""
    # In a module, since the pool of `multiprocess` cannot send a script's function on Python 3.15.
    trial = "def trial(context): return info_of(lambda: 3, context=context, max_restarts=1)"
    (tmp_path / "trials.py").write_text(PRELUDE + trial)
    source = """
        import multiprocess
        from trials import trial
        trial("forkserver")
        for library in (multiprocessing, multiprocess):
            with library.get_context("fork").Pool(1) as pool:
                assert pool.map(trial, [None, "forkserver"]) == [[3, 3], [3, 3]]
    """
    assert run(source) == ""


def test_starting_leaves_the_main_module_alone(run):
    source = """
        main = sys.modules["__main__"]
        seen = set()
        stop = threading.Event()
        def watch():
            while not stop.is_set():
                seen.add(sys.modules["__main__"])
                time.sleep(0.0002)
        threading.Thread(target=watch).start()
        found = [info_of(lambda: 1, n=1, context=context) for context in (None, "forkserver", "spawn")]
        stop.set()
        assert found == [[1], [1], [1]], found
        assert seen == {main}, seen
    """
    assert run(source) == ""


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("sys.modules['jax._src.xla_bridge'] = types.SimpleNamespace(_backends={'cpu': 0})", "JAX is in use"),
        ("sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)", "GPU context"),
        ("threading.Thread(target=hold, daemon=True).start(); time.sleep(0.1)", "waited for a thread"),
    ],
    ids=["jax", "gpu", "lock"],
)
def test_where_a_fork_cannot_work_workers_start_clean_with_one_warning(run, tmp_path, setup, reason):
    """A script, since it fakes what is imported, or holds a lock until it exits."""
    (tmp_path / "fussy.py").write_text(
        "import sys, threading\nfrom tests.envs import Counter\nlock = threading.Lock()\n"
        "def make():\n    assert 'torch.cuda' not in sys.modules\n    with lock:\n        return Counter()\n"
    )
    source = f"""
        import types, fussy
        def hold():
            with fussy.lock:
                time.sleep(99)
        {setup}
        with warnings.catch_warnings(record=True, action="always") as caught:
            with vecrt.AsyncVectorEnv([fussy.make] * 2) as envs:
                _, infos = envs.reset()
        assert infos == {{}}
        text = " ".join(str(each.message) for each in caught if each.category is UserWarning)
        assert text.count("starts workers clean") == 1, text
        assert {reason!r} in text, text
    """
    assert run(source) == ""


@pytest.mark.filterwarnings("error::UserWarning")
def test_refused_system_calls_are_worked_around(monkeypatch, capfd, caplog):
    from vecrt.system import linux  # Other systems cannot import it.

    def refuse(*args):
        raise PermissionError

    monkeypatch.setattr(linux.libc, "memfd_create", lambda *args: -1, raising=False)
    monkeypatch.setattr(linux.libc, "madvise", lambda *args: -1)
    monkeypatch.setattr(linux.fcntl, "fcntl", refuse)
    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with vecrt.AsyncVectorEnv([lambda: Scripted(info={"x": 4})] * 2) as envs:
        envs.reset()
        *_, infos = envs.step([0, 0])
    assert infos["x"].tolist() == [4, 4]
    assert capfd.readouterr() == ("", "")
    assert caplog.messages == []


def test_a_low_limit_on_open_files_is_named(run):
    """A script, since a process cannot raise its hard limit again."""
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
        try:
            vecrt.AsyncVectorEnv(counters(16), num_workers=16)
        except OSError as error:
            text = str(error)
        assert "24 open files (ulimit -n)" in text, text
        assert psutil.Process().children() == []
    """
    assert run(source) == ""


@pytest.mark.parametrize("depth", [100, 200])
def test_deeply_nested_spaces(depth):
    def make():
        space = spaces.Discrete(1)
        for _ in range(depth):
            space = spaces.Tuple([space])
        env = Sampler(spaces.Discrete(1))
        env.observation_space = space
        return env

    if depth > 100:
        with pytest.raises(ValueError, match="limit of 100 levels"):
            vecrt.AsyncVectorEnv([make])
        return
    with vecrt.AsyncVectorEnv([make]) as envs:
        leaf = functools.reduce(operator.getitem, [0] * depth, envs.reset()[0])
    assert np.ravel(leaf).tolist() == [0]


@pytest.mark.parametrize(
    ("own", "files", "cores", "memory"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, [2], []),
        (
            "0::/a",
            {"a/memory.max": "900", "a/memory.current": "500", "a/memory.stat": "inactive_file 200"},
            [],
            [600],
        ),
        (
            "3:cpu,cpuacct:/job",
            {"cpu/job/cpu.cfs_quota_us": "50000", "cpu/job/cpu.cfs_period_us": "100000"},
            [1],
            [],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, [], []),
        (
            "4:memory:/a/b",
            {"memory/a/memory.limit_in_bytes": "90", "memory/a/memory.usage_in_bytes": "9"},
            [],
            [81],
        ),
    ],
)
def test_cgroup_limits(tmp_path, own, files, cores, memory):
    for name, text in {**files, "own": own}.items():
        os.makedirs((tmp_path / name).parent, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroups.core_limits(tmp_path, tmp_path / "own")) == cores
    assert list(cgroups.memory_left(tmp_path, tmp_path / "own")) == memory


@extra
def test_calming_openmp_changes_no_result_and_ends_with_the_steps(run):
    """A script, since it counts all the threads of the process."""
    pytest.importorskip("torch")
    source = """
        import torch
        torch.set_num_threads(2)
        work = lambda: torch.arange(1e6).sin().sum().item()
        for calm in (True, False):
            with vecrt.AsyncVectorEnv(counters(2), calm_openmp=calm) as envs:
                envs.reset()
                expected = work()
                before = psutil.Process().num_threads()
                most = 0
                for _ in range(100):
                    envs.step([0, 0])
                    assert work() == expected and torch.get_num_threads() == 2
                    most = max(most, psutil.Process().num_threads())
                time.sleep(1)
                assert (most > before) == calm
                assert psutil.Process().num_threads() == before
    """
    assert run(source) == ""


@pytest.mark.parametrize("library", [vecrt, gymnasium])
def test_a_spec_from_either_library_builds_the_same_envs(library):
    first = library.make_vec(
        "CartPole", 3, "sync", {}, [gymnasium.wrappers.RecordEpisodeStatistics], max_episode_steps=5
    )
    with vecrt.make_vec(first.spec) as again:
        assert again.get_attr("_max_episode_steps") == (5, 5, 5)
        assert again.get_attr("episode_count") == (0, 0, 0)
        assert again.spec.id == "CartPole-v1"
        assert again.processes == []
    first.close()
