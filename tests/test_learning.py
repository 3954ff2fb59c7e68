"""Short versions of `benchmarks/returns.py`. Each bound is well above what an untrained policy gets."""

import pytest

from benchmarks.returns import TASKS
from vecrt import learning


def score(folder, name, steps, episodes=32, **hyperparameters):
    arguments = dict(TASKS[name].arguments)
    arguments["hyperparameters"] = arguments.get("hyperparameters", {}) | hyperparameters
    learning.train(out=folder, steps=steps, vector_kwargs={"num_workers": 0}, **arguments)
    return learning.evaluate(folder, episodes, num_workers=0)["mean_return"]


@pytest.mark.parametrize(
    ("name", "steps", "episodes", "least", "hyperparameters"),
    [
        ("cartpole", 8000, 16, 150, {}),
        ("blackjack", 6000, 3000, -0.13, {}),
        ("hopper", 16_000, 16, 170, {}),
        ("minigrid", 14_000, 16, 0.5, {}),
        ("shortest-path", 3000, 100, -4, {"epochs": 4}),
    ],
    ids=["cartpole", "blackjack", "hopper", "minigrid", "shortest-path"],
)
def test_ppo_learns(tmp_path, name, steps, episodes, least, hyperparameters):
    assert score(tmp_path, name, steps, episodes, **hyperparameters) > least


def test_dqn_learns(tmp_path):
    """On CartPole, since Acrobot's first reward takes tens of thousands of steps to find."""
    learning.train("CartPole-v1", tmp_path, algo="dqn", steps=10_000, vector_kwargs={"num_workers": 0})
    assert learning.evaluate(tmp_path, 16, num_workers=0)["mean_return"] > 200


def test_a_graph_policy_carries_over_to_larger_graphs(tmp_path):
    assert score(tmp_path, "hub", 4000, epochs=4) > 3
    assert learning.evaluate(tmp_path, 32, env_kwargs={"sizes": (20, 30)})["mean_return"] > 2.5
