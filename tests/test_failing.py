"""Real processes and real signals, under fork and under a clean start."""

import gc
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest
from gymnasium.error import ResetNeeded

import vecrt
from tests.checks import IS_WINDOWS, assert_all_end, extra, start_script
from tests.envs import Counter, Scripted, Stubborn, counters, fail, fault


@pytest.fixture
def envs(make_envs, context):
    with make_envs(counters(4), num_workers=2, context=context) as envs:
        envs.reset()
        yield envs


def text_of(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def error_of(kind, function, *args, **kwargs):
    """Return the text of the error, which must come within 2 seconds."""
    started = time.monotonic()
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    assert time.monotonic() - started < 2
    return text_of(caught.value)


def test_a_constructor_raises(make_envs, envs, context, tmp_path):
    def make_broken_env():
        (tmp_path / "failed_at").write_text(str(time.time()))
        fail("raise")

    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(ZeroDivisionError) as caught:
        make_envs([Counter, Counter, make_broken_env], context=context)
    seconds_since_failure = time.time() - float((tmp_path / "failed_at").read_text())
    assert seconds_since_failure < (10 if IS_WINDOWS else 2)  # There the other workers may still be starting.
    text = text_of(caught.value)
    assert "env 2" in text
    assert "in fail" in text
    assert set(psutil.Process().children(recursive=True)) <= before


def test_reset_raises(envs):
    text = error_of(ZeroDivisionError, envs.reset, options={"fault": "raise", "env": 2})
    assert "env 2, in reset" in text
    assert "in fail" in text


def test_step_raises_and_no_old_results_follow(envs):
    actions = fault(4, 2, "raise") + fault(4, 0, "sleep")
    text = error_of(ZeroDivisionError, envs.step, actions)
    assert "env 2, in step" in text
    assert "in fail" in text
    with pytest.raises(ResetNeeded, match="the simulator broke"):
        envs.step([0] * 4)
    assert envs.reset()[0].tolist() == [[env, 1, 0] for env in range(4)]
    assert envs.step([0] * 4)[0].tolist() == [[env, 1, 1] for env in range(4)]


def test_an_exception_that_cannot_be_pickled(envs):
    assert "left and right (env 1" in error_of(Stubborn, envs.step, fault(4, 1, "stubborn"))


def test_an_info_that_cannot_be_pickled(make_envs, context):
    fns = [Scripted, lambda: Scripted(info={"outer": {"lock": threading.Lock()}})]
    with make_envs(fns, context=context) as envs:
        envs.reset()
        text = error_of(TypeError, envs.step, [0, 0])
    assert "info['outer']['lock'] cannot be pickled" in text
    assert "env 1" in text


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("kill", ["code 15" if IS_WINDOWS else "SIGKILL"]),
        ("segfault", ["access violation" if IS_WINDOWS else "SIGSEGV", "in fail"]),
        ("exit", ["code 7"]),
        ("sys.exit", ["code 9"]),
    ],
)
def test_a_worker_dies(envs, kind, words):
    text = error_of(vecrt.WorkerError, envs.step, fault(4, 3, kind))
    assert all(word in text for word in [*words, "env 3 was in step"]), text
    assert "cannot go on" in error_of(vecrt.WorkerError, envs.reset)


def test_a_worker_is_killed_between_steps(envs):
    os.kill(envs.processes[0].pid, signal.SIGTERM)
    assert_all_end([envs.processes[0].pid])
    text = error_of(vecrt.WorkerError, envs.step, [0] * 4)
    assert "env 0 to env 1" in text
    assert ("code 15" if IS_WINDOWS else "SIGTERM") in text


def test_a_hang_in_native_code_says_where(make_envs, context):
    with make_envs(counters(2), context=context, step_timeout=0.3) as envs:
        envs.reset()
        text = error_of(TimeoutError, envs.step, fault(2, 1, "hang"))
    assert "env 1 was in step" in text
    assert "hang_holding_the_gil" in text


def test_close_is_bounded_while_an_env_hangs(envs):
    envs.step_async(fault(4, 1, "hang"))
    error_of(TimeoutError, envs.step_wait, 0.1)
    started = time.monotonic()
    envs.close()
    assert time.monotonic() - started < 6
    assert not any(process.is_alive() for process in envs.processes)


CALLER = """
    import os, signal, sys, threading, psutil, vecrt
    from tests.envs import fault
    from tests.test_starting import Parent
    envs = vecrt.AsyncVectorEnv([Parent] * 2, context=sys.argv[1], num_workers=2)
    envs.reset()
    print(*[child.pid for child in psutil.Process().children(recursive=True)], flush=True)
    if sys.argv[2] == "interrupt" and sys.platform == "win32":  # It has no console to send Ctrl-C through.
        threading.Thread(target=lambda: (os.read(0, 1), signal.raise_signal(signal.SIGINT))).start()
    if sys.argv[2] != "forget":
        envs.step(fault(2, 0, "hang" if sys.argv[2] == "kill" else "sleep"))
        while True:
            envs.step(fault(2, 0, "sleep"))
"""


@extra
@pytest.mark.parametrize("end", ["interrupt", "kill", "forget"])
def test_the_caller_ends_without_closing(tmp_path, context, end):
    (temporary := tmp_path / "temporary").mkdir()
    folder = temporary if IS_WINDOWS else "/dev/shm"
    shared = set(os.listdir(folder))
    environment = {"TMPDIR": str(temporary)}
    caller = start_script(
        tmp_path, CALLER, context, end, start_new_session=True, env=environment, stdin=subprocess.PIPE
    )
    pids = list(map(int, caller.stdout.readline().split()))
    time.sleep(0.2)
    if end == "interrupt" and IS_WINDOWS:
        print(file=caller.stdin, flush=True)
    elif end == "interrupt":
        os.killpg(caller.pid, signal.SIGINT)  # As a terminal does.
    elif end == "kill":
        caller.kill()
    caller.wait(10)
    assert_all_end(pids)
    errors = caller.communicate(timeout=5)[1]
    if end != "kill":  # The envs leave processes that never end.
        errors, _, ended = errors.partition("these processes ran for more than 4 s after `close`")
        assert ended.count("pid") == 4 or IS_WINDOWS
    if end == "interrupt":
        assert errors.count("Traceback") == 1, errors
        assert errors.endswith("KeyboardInterrupt\n"), errors
    else:
        assert errors == ""
    assert set(os.listdir(folder)) <= shared
    assert not os.listdir(temporary)


def test_dropping_the_last_reference_ends_the_workers(make_envs, context):
    pids = [process.pid for process in make_envs(counters(2), context=context).processes]
    gc.collect()
    assert_all_end(pids)


@extra
def test_closed_vector_envs_hold_nothing(tmp_path, context):
    """A script, since it counts all the files, mappings and children of the process."""
    source = """
        import os, sys, psutil, vecrt
        from tests.envs import counters
        me, kept = psutil.Process(), []
        for count in range(1, int(sys.argv[2]) + 1):
            with vecrt.AsyncVectorEnv(counters(1), context=sys.argv[1]) as envs:
                kept.append((envs, envs.reset(), envs.step([0])))
            if count in (5, int(sys.argv[2])):
                if sys.platform == "win32":  # A file stays for as long as it is open or mapped.
                    print(len(os.listdir()), len(me.children(recursive=True)))
                    continue
                maps = me.memory_maps(grouped=False)
                shared = [each for each in maps if "vecrt" in each.path and "s" in each.perms]
                print(me.num_fds(), len(shared), len(me.children(recursive=True)))
    """
    count = 200 if context == "fork" else 12
    script = start_script(tmp_path, source, context, count, env={"TMPDIR": str(tmp_path)})
    out, _ = script.communicate()
    early, late = out.splitlines()
    assert early == late


def test_an_idle_vector_env_uses_no_core(envs):
    envs.step([0] * 4)
    time.sleep(0.1)
    workers = [psutil.Process(process.pid) for process in envs.processes]
    before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
    time.sleep(1)
    assert sum(sum(worker.cpu_times()[:2]) for worker in workers) - before < 0.02
