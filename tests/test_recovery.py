"""Recovery invents nothing, and loses nothing that had happened."""

import os
import signal
import subprocess
import threading
import time

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, Error

import vecrt
from tests.checks import needs_linux, needs_signals
from tests.envs import Counter, Scripted, counters, fail, fault


def test_an_env_that_is_replaced_after_its_end_does_not_end_again(make_envs):
    with make_envs(counters(1, length=2), max_restarts=1) as envs:
        envs.reset()
        assert [envs.step([0])[2].item() for _ in range(2)] == [False, True]
        envs.processes[0].kill()
        observations, _, terminated, truncated, infos = envs.step([0])
        assert observations.tolist() == [[0, 0, 0]]
        assert infos["restarted"][0]
        assert not terminated | truncated
        assert envs.step([0])[0].tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("kind", ["raise", "kill"])
def test_a_finished_step_arrives_when_its_same_step_autoreset_fails(make_envs, kind):
    class Once(Counter):
        def reset(self, **kwargs):
            return fail(kind) if self.episode == 0 else super().reset(**kwargs)

    with make_envs([lambda: Once(length=1)], autoreset_mode="SameStep", max_restarts=1) as envs:
        envs.reset()
        observations, rewards, terminated, truncated, infos = envs.step([0])
    assert observations.tolist() == [[0, 0, 0]]
    assert infos["final_obs"][0].tolist() == [0, 0, 1]
    assert (rewards[0], terminated[0], truncated[0], infos["restarted"][0]) == (1, True, False, True)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_info_of_a_failed_step_never_arrives(make_envs, workers):
    fns = [lambda: Scripted(observations=[0, "bad"], info={"score": 7})] * 2
    with make_envs(fns, num_workers=workers, max_restarts=1) as envs:
        envs.reset()
        assert set(envs.step(np.zeros(2, int))[4]) == {"restarted", "_restarted"}


def test_a_failed_env_that_hangs_in_close_costs_one_restart(make_envs):
    class Stuck(Counter):
        def close(self):
            time.sleep(99 * self.t)

    with make_envs([Stuck], step_timeout=0.3, max_restarts=1) as envs:
        envs.reset()
        envs.step([0])
        assert envs.step(fault(1, 0, "raise"))[4]["restarted"][0]
        assert envs.stats()[0].restarts == 1


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [({"seed": -5}, Error), ({"options": {"fault": "raise", "env": 0}}, ZeroDivisionError)],
)
def test_the_callers_mistake_is_raised_and_costs_one_restart(make_envs, arguments, kind):
    with make_envs(counters(1), max_restarts=5) as envs:
        with pytest.raises(kind):
            envs.reset(**arguments)
        assert envs.stats()[0].restarts == 1
        envs.reset(seed=0)
        assert envs.step([0])[0][0, 2] == 1


def test_repeated_failures_back_off(make_envs):
    class Broken(Counter):
        def reset(self, **kwargs):
            fail("raise")

    with make_envs([Broken], max_restarts=4) as envs:
        started = time.monotonic()
        with pytest.raises(ZeroDivisionError):
            envs.reset(seed=0)
        assert time.monotonic() - started >= 0.1 + 0.2 + 0.4
        assert envs.stats()[0].restarts == 4


def test_recycling_after_every_step_still_makes_progress(make_envs):
    with make_envs(counters(1), recycle_steps=1) as envs:
        envs.reset()
        assert [envs.step([0])[1].item() for _ in range(7)] == [1, 0, 0, 1, 0, 0, 1]


def test_only_a_workers_own_growth_counts(make_envs):
    ballast = [np.ones(200 << 20, np.uint8)]
    with make_envs(counters(1, pause=0.005), recycle_bytes=150 << 20, max_restarts=1) as envs:
        envs.reset()
        ballast.append(np.ones(200 << 20, np.uint8))
        envs.processes[0].kill()
        assert sum("restarted" in envs.step([0])[4] for _ in range(20)) == 1


@needs_signals
def test_time_in_which_the_job_was_suspended_does_not_count():
    class Works(Counter):
        def step(self, action):
            end = time.process_time() + 0.2
            while time.process_time() < end:
                pass
            return super().step(action)

    with vecrt.AsyncVectorEnv([Works], step_timeout=1.2) as envs:
        envs.reset()
        pids = f"{os.getpid()} {envs.processes[0].pid}"
        with subprocess.Popen(f"sleep 0.1; kill -STOP {pids}; sleep 1.5; kill -CONT {pids}", shell=True):
            assert [envs.step([0])[0][0, 2] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("restarts", [0, 1])
def test_closing_from_another_thread_in_mid_step(make_envs, restarts):
    envs = make_envs(counters(2, pause=30), max_restarts=restarts)
    envs.reset()
    closer = threading.Timer(0.2, envs.close, [1])
    closer.start()
    with pytest.raises(ClosedEnvironmentError):
        envs.step([0, 0])
    closer.join()
    assert not any(process.is_alive() for process in envs.processes)


def test_a_call_does_not_drop_a_step_that_timed_out(make_envs):
    with make_envs(counters(1, pause=0.2)) as envs:
        envs.reset()
        envs.step_async([0])
        with pytest.raises(TimeoutError):
            envs.step_wait(0.01)
        time.sleep(0.4)
        with pytest.raises(AlreadyPendingCallError):
            envs.get_attr("t")
        assert envs.step_wait()[0].tolist() == [[0, 0, 1]]


@needs_linux
def test_a_caller_that_ignores_sigchld_still_learns_of_a_death():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with vecrt.AsyncVectorEnv(counters(1)) as envs:
            envs.reset()
            with pytest.raises(vecrt.WorkerError, match="is gone while env 0 was in step"):
                envs.step(fault(1, 0, "exit"))
    finally:
        signal.signal(signal.SIGCHLD, before)
