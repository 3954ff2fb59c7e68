"""An env in a worker fares as it would in a process of its own."""

import concurrent.futures
import copy
import itertools
import os
import threading
import time
from unittest import mock

import gymnasium
import numpy as np
import pytest

import vecrt
from tests.checks import assert_matches_sync, assert_same, needs_fork, run_script
from tests.envs import GRAPH, Counter, Sampler, Scripted


def test_each_env_has_the_whole_time_to_close(context, tmp_path, caplog):
    class Saves(Counter):
        def close(self):
            time.sleep(0.25)
            (tmp_path / str(self.name)).touch()

    fns = [lambda name=name: Saves(name) for name in range(10)]
    vecrt.AsyncVectorEnv(fns, num_workers=1, context=context).close(timeout=1.5)
    assert len(list(tmp_path.iterdir())) == 10 and not caplog.text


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


def test_what_has_to_be_cut_off_at_close_is_named(caplog):
    class Stuck(Counter):
        def close(self):
            if self.name == 1:
                time.sleep(99)
            if self.name == 3:
                threading.Thread(target=time.sleep, args=(99,)).start()

    envs = vecrt.AsyncVectorEnv([lambda name=name: Stuck(name) for name in range(6)], num_workers=2)
    envs.close(timeout=1)
    assert caplog.messages == [
        "the `close` of env 1 took more than 1 s, so it was cut off, and env 2 was not closed",
        "threads of env 3 to env 5 ran for more than 1 s after `close`, so they were cut off",
    ]
    assert not any(process.is_alive() for process in envs.processes)


@needs_fork
def test_a_forked_child_cannot_move_its_parents_envs_and_nobody_can_copy_them():
    with vecrt.AsyncVectorEnv([Counter]) as envs:
        envs.reset()
        if (child := os.fork()) == 0:
            try:
                envs.step(np.array([0]))
            except vecrt.WorkerError as error:
                os._exit(0 if "the process that built it" in str(error) else 2)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.deepcopy(envs)
        assert envs.step(np.array([0]))[0].tolist() == [[0, 0, 1]]


@needs_fork
def test_an_enum_of_the_script_is_the_same_class_in_a_forked_worker(tmp_path):
    source = """
        import enum, gymnasium, vecrt
        Level = enum.Enum("Level", "EASY HARD")
        class Game(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(4)
            def reset(self, *, seed=None, options=None):
                return int(options["level"] is Level.HARD), {"level": Level.EASY}
        gymnasium.register("Game-v0", entry_point=Game)
        with vecrt.make_vec("Game-v0", 2, vector_kwargs={"context": "fork"}) as envs:
            observations, infos = envs.reset(options={"level": Level.HARD})
        print(observations.tolist(), infos["level"][0] is Level.EASY)
    """
    assert run_script(tmp_path, source) == "[1, 1] True\n"


def test_a_restart_decodes_the_last_ragged_values_once(monkeypatch):
    with vecrt.AsyncVectorEnv([lambda: Sampler(GRAPH)] * 16, num_workers=1, max_restarts=1) as envs:
        last = envs.reset(seed=0)[0]
        envs.processes[0].kill()
        opened = mock.Mock(wraps=envs._board.open_reply)
        monkeypatch.setattr(envs._board, "open_reply", opened)
        assert_same(envs.step([0] * 16)[0], last)
        assert opened.call_count == 2  # For the restart, and for the step's own result.


def test_a_wrapper_that_is_put_in_during_a_reset_takes_effect():
    def make():
        env, resets = gymnasium.make("CartPole-v1"), itertools.count(1)
        reset = env.unwrapped.reset

        def swapping(**arguments):
            if next(resets) in (2, 4):
                env.env = gymnasium.wrappers.TransformReward(env.env, lambda reward: 2 * reward)
            return reset(**arguments)

        env.unwrapped.reset = swapping
        return env

    assert_matches_sync(vecrt.AsyncVectorEnv([make]), [make], steps=80, act=lambda _: np.array([1]))


@pytest.mark.parametrize("value, dtype", [(70_000, np.float16), (70_000.0, np.float16), (1e300, np.float32)])
def test_a_number_that_is_too_large_for_its_float_is_refused(value, dtype):
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), dtype)
    with vecrt.AsyncVectorEnv([lambda: Scripted(space, [[np.inf, 0.5], [1, value]])]) as envs:
        assert envs.reset()[0].tolist() == [[np.inf, 0.5]]
        with pytest.raises(ValueError, match=f"expected {np.dtype(dtype)} values, got {str(value)[:2]}"):
            envs.step([0])
