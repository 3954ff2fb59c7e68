"""Several of the caller's threads on one pool or vector env, and batches of fewer rows."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from gymnasium.error import ClosedEnvironmentError

import vecrt
from tests.envs import Counter, counters
from tests.waiting import Shell


def test_min_rows_lets_a_finite_list_of_episodes_end(make_pool):
    lengths, seen = [2, 5, 20], [0, 0, 0]
    factories = [lambda length=length: Counter(length=length) for length in lengths]
    with make_pool(factories, batch_size=2, autoreset_mode="Disabled") as pool:
        pool.async_reset()
        while seen != lengths:
            observations, _, terminated, _, infos = pool.recv(min_rows=1)
            assert 1 <= len(observations) <= 2
            for env, observation in zip(infos["env_id"], observations):
                seen[env] = observation[2]
            going = infos["env_id"][~terminated]
            pool.send([0] * len(going), going)
        with pytest.raises(RuntimeError, match="could never be filled"):
            pool.recv(min_rows=1)
        with pytest.raises(ValueError, match="batch_size is only 2"):
            pool.recv(min_rows=3)


def test_min_rows_returns_all_that_is_ready(make_pool):
    with make_pool(counters(5), batch_size=4) as pool:
        pool.async_reset()
        pool.get_attr("t")  # It waits for the resets.
        assert [len(pool.recv(min_rows=1)[1]) for _ in range(2)] == [4, 1]


def test_one_thread_sends_while_another_receives(tmp_path):
    with vecrt.Pool([Shell] * 2, batch_size=1, num_workers=2) as pool, ThreadPoolExecutor() as threads:
        pool.async_reset()
        pool.recv()
        pool.recv()
        received = threads.submit(pool.recv)  # Nothing has been sent yet.
        time.sleep(0.1)
        pool.send([f"await {tmp_path}/a"], [0])
        time.sleep(0.1)
        pool.send(["ls"], [1])
        assert received.result(10)[0] == (["ls"],)
        (tmp_path / "a").touch()
        assert pool.recv()[4]["env_id"].tolist() == [0]


def test_many_threads_lose_no_step(make_pool):
    seen = [[] for _ in range(8)]

    def play():
        for _ in range(150):
            observations, *_, infos = pool.recv(timeout=30, min_rows=1)
            for env, observation in zip(infos["env_id"], observations):
                seen[env].append(observation[2])
            assert pool.get_attr("name", infos["env_id"][:1]) == (infos["env_id"][0],)
            pool.send([0] * len(observations), infos["env_id"])

    with make_pool(counters(8), batch_size=3, num_workers=2) as pool, ThreadPoolExecutor() as threads:
        pool.async_reset()
        for future in [threads.submit(play) for _ in range(4)]:
            future.result(60)
    assert sum(map(len, seen)) >= 600
    assert all(steps == list(range(len(steps))) for steps in seen)


def test_closing_ends_every_threads_wait():
    with ThreadPoolExecutor() as threads:
        with vecrt.Pool([Shell], batch_size=1) as pool:
            pool.async_reset()
            pool.recv()
            waits = [threads.submit(pool.recv) for _ in range(2)]
            time.sleep(0.2)
        assert [type(each.exception(10)) for each in waits] == [ClosedEnvironmentError] * 2


def test_lockstep_refuses_a_second_thread_and_loses_nothing(tmp_path):
    class Signalling(Shell):
        def waits(self, command):
            (tmp_path / "began").touch()
            return super().waits(command)

    with vecrt.AsyncVectorEnv([Signalling]) as envs:
        envs.reset()
        first = threading.Thread(target=envs.step, args=([f"await {tmp_path}/a"],))
        first.start()
        while not (tmp_path / "began").exists():
            time.sleep(0.01)
        for call in (lambda: envs.step(["ls"]), envs.reset, lambda: envs.get_attr("history"), envs.step_wait):
            with pytest.raises(RuntimeError, match="another thread"):
                call()
        (tmp_path / "a").touch()
        first.join()
        assert envs.step(["ls"])[0] == ([f"await {tmp_path}/a", "ls"],)
