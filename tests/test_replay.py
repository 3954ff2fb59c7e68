"""The replay buffer, against the transitions that went into it."""

import errno
import functools
import logging

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.checks import assert_same, slow
from tests.envs import counters
from vecrt import learning
from vecrt.learning.runs.folder import RunFolder

INLINE = {"vector_kwargs": {"num_workers": 0}}


def filled(envs, rollouts, **algorithm):
    parameters = learning.AgentParameters(algorithm=learning.DQNParameters(learning_starts=0, **algorithm))
    definition = learning.SpacesDefinition(envs.single_observation_space, spaces.Discrete(1))
    agent, collector = (
        learning.DQN(learning.TorchArchitecture, parameters, definition),
        learning.Collector(envs, 0),
    )
    for _ in range(rollouts):
        agent.replay.add(agent.collect(collector).samples)
    return agent.replay


def draw(replay, return_steps):
    drawn = replay.sample(400, return_steps, np.random.default_rng(0))
    return drawn._make(None if each is None else each.numpy() for each in drawn)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("rollout_steps", [1, 3])
def test_rewards_are_summed_across_rollouts_and_up_to_the_end_of_an_episode(mode, rollout_steps):
    """A counter observes (name, episode, step) and pays 1 a step."""
    envs = SyncVectorEnv(counters(1, length=3), autoreset_mode=mode)
    replay = filled(envs, 120 // rollout_steps, rollout_steps=rollout_steps, gamma=0.5, buffer_size=48)
    drawn = draw(replay, return_steps=2)
    found = set(zip(drawn.observations[:, 2], drawn.next_observations[:, 2], drawn.rewards, drawn.discounts))
    assert found == {(0, 2, 1.5, 0.25), (1, 3, 1.5, 0), (2, 3, 1, 0)}
    assert len(replay) == 48 and np.ptp(drawn.observations[:, 1]) == 15


class Film(gymnasium.Env):
    """A frame is filled with its step."""

    observation_space, action_space = spaces.Box(0, 255, (40, 40), np.uint8), spaces.Discrete(1)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros((40, 40), np.uint8), {}

    def step(self, action):
        self.steps += 1
        return np.full((40, 40), self.steps, np.uint8), 0.0, self.steps == self.length, False, {}


def stacked(length):
    return gymnasium.wrappers.FrameStackObservation(Film(length), 4)


@pytest.mark.parametrize(("length", "most_frames_a_step"), [(200, 1.3), (3, 3)])
@slow
@pytest.mark.usefixtures("one_torch_thread")
def test_a_stack_keeps_each_frame_once(length, most_frames_a_step):
    replay = filled(SyncVectorEnv([functools.partial(stacked, length)] * 2), 100, buffer_size=1000)
    drawn = draw(replay, return_steps=1)
    steps = drawn.observations[:, -1, 0, 0].astype(int)
    expected = np.maximum(0, steps[:, None] + np.arange(-3, 2))
    assert (drawn.observations == expected[:, :4, None, None]).all()
    assert (drawn.next_observations == expected[:, 1:, None, None]).all()
    assert replay.nbytes < 1000 * 40 * 40 * most_frames_a_step


def test_a_buffer_that_memory_cannot_hold_is_refused_at_the_start(tmp_path):
    with pytest.raises(MemoryError, match="lower `buffer_size`"):
        learning.train(
            functools.partial(stacked, 9),
            tmp_path,
            algo="dqn",
            hyperparameters={"buffer_size": 10**10},
            **INLINE,
        )


@pytest.mark.parametrize("env", ["CartPole-v1", "tests.envs:small_sampler"])
def test_a_resume_keeps_the_buffer_with_no_pickle(env, tmp_path):
    train = functools.partial(learning.train, env, tmp_path, algo="dqn", num_envs=2, resume=True, **INLINE)
    first = train(steps=100).replay
    with np.load(tmp_path / "replay.npz", allow_pickle=False) as stored:
        assert stored["counts"][0] == len(first) >= 100
    assert_same(train().replay.get_state(), first.get_state())
    assert len(train(steps=200).replay) >= 200


def test_the_checkpoint_stands_if_the_buffer_does_not_fit(tmp_path, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", full)
    with caplog.at_level(logging.WARNING):
        learning.train("CartPole-v1", tmp_path, algo="dqn", steps=100, **INLINE)
    assert "not the replay buffer" in caplog.text
    assert RunFolder(tmp_path).read_checkpoint()["metrics"]["steps"][-1] >= 100
