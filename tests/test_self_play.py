"""Training on turn-based games, and on envs or agents whose spaces differ."""

import json

import numpy as np
import pytest

from tests.checks import extra
from tests.games import Knockout
from tests.test_padding import Rotating
from vecrt import learning
from vecrt.acting.episode import Episode
from vecrt.learning.runs.matches import count_outcomes

TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"
BOTH = ["CartPole-v1", "Acrobot-v1"]
SHORT = {"steps": 200, "num_envs": 2, "hyperparameters": {"rollout_steps": 32}}


def header_of(run):
    return (run / "metrics.csv").read_text().splitlines()[0].split(",")


@extra
@pytest.mark.parametrize(
    ("algo", "own"), [("ppo", {}), ("ppo", {"memory": "gru"}), ("dqn", {"learning_starts": 20})]
)
def test_a_game_trains_and_resumes_with_legal_moves_alone(tmp_path, algo, own):
    settings = SHORT | {"algo": algo, "hyperparameters": {"rollout_steps": 32, **own}}
    learning.train(Knockout, tmp_path, eval_every=100, eval_episodes=3, **settings)
    learning.train(Knockout, tmp_path, **settings | {"steps": 300}, resume=True)
    result = learning.evaluate(tmp_path, 7, best=True)
    assert result["wins"] + result["draws"] + result["losses"] == result["episodes"] == 9
    assert "eval/win_rate" in header_of(tmp_path)


@extra
def test_an_exact_resume_of_a_game_equals_one_run(tmp_path):
    whole = learning.train(Knockout, tmp_path / "whole", **SHORT)
    learning.train(Knockout, tmp_path / "parts", exact_resume=True, stop_after=60, **SHORT)
    resumed = learning.train(Knockout, tmp_path / "parts", exact_resume=True, **SHORT)
    assert all(map(np.array_equal, whole.network.get_weights(), resumed.network.get_weights()))


@extra
def test_a_run_against_itself_wins_as_often_as_it_loses(tmp_path):
    learning.train(TICTACTOE, tmp_path, **SHORT)
    result = learning.evaluate(tmp_path, 6, opponent=tmp_path)
    assert result["wins"] == result["losses"] and result["mean_return"] == 0
    assert "wins" not in learning.evaluate(tmp_path, 2, opponent="self")
    with pytest.raises(FileNotFoundError, match="earlier.safetensors"):
        learning.evaluate(tmp_path, 2, opponent=tmp_path / "earlier.safetensors")


def test_a_win_is_the_highest_return():
    def game(*returns):
        return Episode(
            total_reward=np.array(returns),
            length=1,
            terminated=True,
            seed=0,
            options=None,
            info=[],
            last=[],
            played=[True] * 3,
        )

    result = count_outcomes(
        [game(2, 1, 0), game(2, 1, 0), game(1, 1, 0), game(-1, -2, -3)], seats=[0, 1, 1, 0]
    )
    assert (result["wins"], result["draws"], result["losses"]) == (2, 1, 1)


@extra
def test_a_list_of_envs_reports_each_ones_return(tmp_path):
    learning.train(BOTH, tmp_path, pad=True, eval_every=1000, eval_episodes=1, **SHORT | {"steps": 1100})
    assert json.loads((tmp_path / "run.json").read_text())["env"] == BOTH
    assert {"mean_return/CartPole-v1", "mean_return/Acrobot-v1", "eval/mean_return/Acrobot-v1"} <= {
        *header_of(tmp_path)
    }
    tasks = learning.evaluate(tmp_path, 2, max_steps=5)["tasks"]
    assert (tasks["CartPole-v1"]["returns"], tasks["Acrobot-v1"]["returns"]) == ([5, 5], [-5, -5])
    with pytest.raises(ValueError, match=r"pad=True and labels=\[0, 1\]"):
        learning.load_env(tmp_path)


def test_padded_agents_have_labels_that_tell_them_apart(tmp_path):
    agent = learning.train("mpe2.simple_speaker_listener_v4:parallel_env", tmp_path, pad=True, **SHORT)
    assert agent.spaces.observation["label"].n == 2
    assert learning.evaluate(tmp_path, 1)["lengths"] == [25]


def test_training_takes_masks_from_action_masks(tmp_path):
    learning.train(Rotating, tmp_path, mask_key="action_masks", **SHORT)
    assert learning.evaluate(tmp_path, 4)["mean_return"] == 3


@pytest.mark.parametrize(
    ("env", "settings", "text"),
    [
        (BOTH, {}, "pad=True"),
        (BOTH, {"pad": True, "num_envs": 1}, "at least 2"),
        (BOTH, {"pad": True, "wrappers": ["NormalizeObservation"]}, "cannot keep the moments"),
        ("CartPole-v1", {"opponent": "random", "eval_every": 10}, "several agents"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, env, settings, text):
    with pytest.raises((ValueError, RuntimeError), match=text):
        learning.train(env, tmp_path, **SHORT | settings)
