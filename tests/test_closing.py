"""Nothing is lost when an env is closed, and nothing that it started is left."""

import atexit
import concurrent.futures
import ctypes
import logging.handlers
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import vecrt
from tests.checks import assert_all_end, extra, is_running, needs_linux, needs_signals, start_script
from tests.envs import Counter, fault, hang_holding_the_gil


def test_each_env_has_the_whole_time_to_close(context, tmp_path, caplog):
    class Saves(Counter):
        def close(self):
            time.sleep(0.25)
            (tmp_path / str(self.name)).touch()

    fns = [lambda name=name: Saves(name) for name in range(10)]
    vecrt.AsyncVectorEnv(fns, num_workers=1, context=context).close(timeout=1.5)
    assert len(list(tmp_path.iterdir())) == 10
    assert not caplog.text


def test_what_an_envs_threads_still_have_to_write_survives_close(context, tmp_path):
    def save(number):
        time.sleep(0.1)
        (tmp_path / str(number)).touch()

    class Logs(Counter):
        writer = None

        def step(self, action):
            self.writer = self.writer or concurrent.futures.ThreadPoolExecutor(1)
            self.writer.submit(save, self.t)
            return super().step(action)

    with vecrt.AsyncVectorEnv([Logs], context=context) as envs:
        envs.reset()
        for _ in range(5):
            envs.step([0])
    assert len(list(tmp_path.iterdir())) == 5


@needs_signals
def test_a_close_that_hangs_is_cut_off_and_named_and_the_next_env_is_closed(tmp_path, caplog):
    class Stuck(Counter):
        def close(self):
            if self.name == 0:
                time.sleep(99)
            if self.name == 3:
                threading.Thread(target=time.sleep, args=(99,)).start()
            if self.name == 4:
                hang_holding_the_gil()
            (tmp_path / str(self.name)).touch()

    envs = vecrt.AsyncVectorEnv([lambda name=name: Stuck(name) for name in range(6)], num_workers=3)
    envs.close(timeout=1)
    assert sorted(caplog.messages) == [
        "the `close` of env 0 took more than 1 s, so it was cut off",
        "the `close` of env 4 took more than 1 s, so it was cut off, and env 5 was not closed",
        "threads of env 2 to env 3 ran for more than 1 s after `close`, so they were cut off",
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "3"]
    assert not any(process.is_alive() for process in envs.processes)


ENCODER = "import sys, time; text = sys.stdin.read(); time.sleep(0.5); open(sys.argv[1], 'a').write(text)"


class Recording(Counter):
    """Its encoder writes the file only after its input has closed, and `close` does not see to that."""

    def __init__(self, path):
        super().__init__()
        self.encoder = subprocess.Popen(
            [sys.executable, "-Sc", ENCODER, path], stdin=subprocess.PIPE, bufsize=0
        )
        self.encoder.stdin.write(b"frame")


@pytest.mark.parametrize("restart", [{}, {"max_restarts": 1}, {"recycle_steps": 1}], ids=str)
def test_an_envs_child_has_time_to_finish(tmp_path, caplog, restart):
    with vecrt.AsyncVectorEnv([lambda: Recording(tmp_path / "video")], **restart) as envs:
        envs.reset()
        envs.step([0])
        envs.step(fault(1, 0, "raise") if restart else [0])
    assert (tmp_path / "video").read_text() == "frame" * (2 if restart else 1)
    assert "ended" not in caplog.text


def test_a_worker_ends_as_a_python_program_does(tmp_path, context):
    class Untidy(Counter):
        def __init__(self):
            super().__init__()
            os.chdir(tmp_path)
            Untidy.log = open("log", "w")
            Untidy.log.write("never flushed")
            buffering = logging.handlers.MemoryHandler(99, target=logging.FileHandler("records"))
            logging.getLogger("untidy").addHandler(buffering)
            logging.getLogger("untidy").warning("buffered")
            atexit.register(Path("handled").touch)

    atexit.register(callers_handler := (tmp_path / "callers").touch)
    try:
        vecrt.AsyncVectorEnv([Untidy], context=context).close()
    finally:
        atexit.unregister(callers_handler)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["handled", "log", "records"]
    assert (tmp_path / "records").read_text() == "buffered\n"
    assert (tmp_path / "log").read_text() == "never flushed"


class Simulated(Counter):
    """Starts a simulator in a session of its own, at once or in its first step, and cannot close it."""

    def __init__(self, is_late=False):
        super().__init__()
        self.simulator = None if is_late else self.launch()

    def launch(self):
        command = [sys.executable, "-Sc", "import time; time.sleep(100)"]
        return subprocess.Popen(command, start_new_session=True).pid

    def step(self, action):
        self.simulator = self.simulator or self.launch()
        return super().step(action)

    def close(self):
        if self.t:
            raise ConnectionError("the link is down")


class Daemonized(Simulated):
    """Native code starts it, with no environment, and its parent ends at once."""

    def launch(self):
        libc = ctypes.CDLL(None)
        line = ctypes.create_string_buffer(32)
        libc.popen.restype = ctypes.c_void_p
        shell = ctypes.c_void_p(libc.popen(b"env -i setsid sleep 100 >/dev/null & echo $!", b"r"))
        libc.fgets(line, 32, shell)
        libc.pclose(shell)
        return int(line.value)


KINDS = [Simulated, lambda: Simulated(is_late=True), pytest.param(Daemonized, marks=needs_linux)]


@extra
@pytest.mark.parametrize("make", KINDS, ids=["early", "late", "daemonized"])
def test_a_restart_ends_the_envs_processes_and_spares_its_neighbours(make, caplog):
    envs = vecrt.AsyncVectorEnv([make] * 3, num_workers=1, max_restarts=2)
    envs.reset()
    envs.step([0] * 3)
    first = envs.get_attr("simulator")
    envs.step(fault(3, 1, "raise"))
    assert list(map(is_running, first)) == [True, False, True]
    envs.step(fault(3, 0, "kill"))
    assert not any(map(is_running, first))
    envs.reset()
    envs.step([0] * 3)
    last = envs.get_attr("simulator")
    envs.close(timeout=0.5)
    assert_all_end(last)
    assert f"(pid {last[2]}) of env 2" in caplog.messages[-1]
    assert "so they were ended" in caplog.messages[-1]


@needs_signals
def test_nothing_is_left_if_the_caller_is_killed(tmp_path):
    source = """
        import time, vecrt
        from tests.test_closing import Simulated
        envs = vecrt.AsyncVectorEnv([lambda: Simulated(is_late=True)] * 2)
        envs.reset()
        envs.step([0, 0])
        print("ready", flush=True)
        time.sleep(100)
    """
    caller = start_script(tmp_path, source)
    assert caller.stdout.readline() == "ready\n"
    pids = [child.pid for child in psutil.Process(caller.pid).children(recursive=True)]
    caller.kill()
    assert_all_end(pids)
    caller.communicate()


def test_another_vector_envs_processes_are_left_alone():
    with vecrt.AsyncVectorEnv([Simulated]) as other:
        vecrt.AsyncVectorEnv([Simulated]).close(terminate=True)
        assert is_running(other.get_attr("simulator")[0])
        other.close(terminate=True)
