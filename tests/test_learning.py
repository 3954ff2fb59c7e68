"""Short versions of `benchmarks/returns.py`. Each bound is well above what an untrained policy gets."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from benchmarks.returns import TASKS
from tests.checks import extra, long, slow
from tests.envs import MIXED
from vecrt import learning
from vecrt.learning.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("one_torch_thread")

INLINE = {"vector_kwargs": {"num_workers": 0}}


def score(folder, name, steps, episodes=32, seed=0, **hyperparameters):
    arguments = dict(TASKS[name].arguments)
    arguments["hyperparameters"] = arguments.get("hyperparameters", {}) | hyperparameters
    learning.train(out=folder, steps=steps, seed=seed, **INLINE, **arguments)
    return learning.evaluate(folder, episodes, num_workers=0)["mean_return"]


@extra
@pytest.mark.parametrize(
    ("name", "steps", "episodes", "least", "hyperparameters"),
    [
        ("cartpole", 8000, 16, 150, {}),
        pytest.param("blackjack", 6000, 3000, -0.13, {}, marks=slow),
        pytest.param("minigrid", 14_000, 16, 0.5, {}, marks=slow),
        pytest.param("shortest-path", 3000, 100, -4, {"epochs": 4}, marks=slow),
        # At random, -1200.
        pytest.param("sac-pendulum", 8000, 32, -400, {"hidden_sizes": [64, 64]}, marks=long),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_task_is_learned(tmp_path, name, steps, episodes, least, hyperparameters):
    assert score(tmp_path, name, steps, episodes, **hyperparameters) > least


@long
def test_hopper_hops(tmp_path):
    """Standing still gets 165, and a lunge 300.

    At too high a rate the entropy falls below 1, and it stalls.
    """
    assert score(tmp_path, "hopper", 100_000, 16) > 500
    assert RunFolder(tmp_path).read_checkpoint()["metrics"]["train/entropy"][-1] > 2.5


@extra
def test_dqn_learns(tmp_path):
    """On CartPole, since Acrobot's first reward takes tens of thousands of steps to find."""
    learning.train("CartPole-v1", tmp_path, algo="dqn", steps=10_000, **INLINE)
    assert learning.evaluate(tmp_path, 16, num_workers=0)["mean_return"] > 200


@slow
def test_a_graph_policy_carries_over_to_larger_graphs(tmp_path):
    assert score(tmp_path, "hub", 4000, epochs=4) > 3
    assert learning.evaluate(tmp_path, 32, env_kwargs={"sizes": (20, 30)})["mean_return"] > 2.5


class Echo(gymnasium.Env):
    """Shows a sign, and `delay` steps later pays up to 1 for the action that goes with it."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, action_space, answers, delay=0):
        self.action_space, self.delay = action_space, delay
        self.answers = [spaces.flatten(action_space, answer).astype(float) for answer in answers]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.left = self.np_random.integers(2), self.delay
        return np.float32([2 * self.sign - 1]), {}

    def step(self, action):
        assert action in self.action_space
        self.left -= 1
        errors = np.abs(spaces.flatten(self.action_space, action) - self.answers[self.sign])
        reward = 1 - errors.sum() / np.abs(self.answers[0] - self.answers[1]).sum()
        return np.float32([0]), reward * (self.left < 0), self.left < 0, False, {}


def echo(folder, steps, algo, hyperparameters, *arguments):
    settings = {"steps": steps, "algo": algo, "hyperparameters": hyperparameters}
    learning.train(lambda: Echo(*arguments), folder, **settings, **INLINE)
    return learning.evaluate(folder, 64, env=lambda: Echo(*arguments), num_workers=0)["mean_return"]


@extra
@pytest.mark.parametrize(("memory", "low", "high"), [("gru", 1, 1), ("lstm", 1, 1), (None, 0.3, 0.7)])
def test_only_memory_can_recall(tmp_path, memory, low, high):
    assert low <= echo(tmp_path, 3000, "ppo", {"memory": memory}, spaces.Discrete(2), [0, 1], 3) <= high


@extra
def test_every_part_of_a_mixed_action_is_learned(tmp_path):
    space = spaces.Dict([(key, sub) for key, sub in MIXED.items() if key != "wide"])
    answers = [
        {"bits": np.int8([0, 1]), "gear": np.int8([-1]), "more": (5, np.float32([1]))},
        {"bits": np.int8([1, 0]), "gear": np.int8([1]), "more": (7, np.float32([3]))},
    ]
    # Until the deviation has shrunk, clipping makes it pay to aim past the Box's answer.
    settings = {"rollout_steps": 32, "learning_rate": 0.005}
    assert echo(tmp_path, 8000, "ppo", settings, space, answers) > 0.97  # One wrong bit costs an eighth.


def test_sac_learns(tmp_path):
    settings = {"hidden_sizes": [32], "learning_starts": 100, "learning_rate": 0.01, "batch_size": 64}
    assert echo(tmp_path, 700, "sac", settings, spaces.Box(0, 10, (1,)), np.float32([[2], [7]])) > 0.9
