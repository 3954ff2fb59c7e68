"""An env in a worker fares as it would in a process of its own."""

import copy
import itertools
import os
from unittest import mock

import gymnasium
import numpy as np
import pytest

import vecrt
from tests.checks import assert_matches_sync, assert_same, needs_fork
from tests.envs import GRAPH, Counter, Sampler, Scripted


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
        env = gymnasium.make("CartPole-v1")
        resets = itertools.count(1)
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
