"""Training and evaluation report what the agent really scores."""

import functools
import socket

import gymnasium
import numpy as np
import onnxruntime
import pettingzoo
import pytest
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd

from tests.checks import extra, slow
from vecrt import learning
from vecrt.learning.runs.folder import RunFolder

INLINE = {"vector_kwargs": {"num_workers": 0}}
QUICK = {"num_envs": 2, "hyperparameters": {"rollout_steps": 40, "hidden_sizes": [8], "epochs": 1}}


def last_metrics(env, out, **settings):
    seen = []
    learning.train(
        env, out, callbacks=[lambda run: seen.append(run.metrics)], **{"steps": 1} | QUICK | INLINE | settings
    )
    return seen[-1]


class Sign(gymnasium.Env):
    """One step: say whether the number is 10 or 30."""

    observation_space, action_space = spaces.Box(0, 40, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        return np.float32([10 + 20 * self.answer]), {}

    def step(self, action):
        return np.float32([20]), float(action == self.answer), True, False, {}


@pytest.fixture(scope="module")
def normalized(tmp_path_factory):
    out = tmp_path_factory.mktemp("normalized")
    settings = {"steps": 3000, "num_envs": 8, "hyperparameters": {}, "eval_every": 3000}
    return out, last_metrics(Sign, out, wrappers=["NormalizeObservation"], **settings)


@extra
def test_an_evaluation_has_the_wrappers_moments_and_holds_them_still(normalized):
    out, metrics = normalized
    assert metrics["eval/mean_return"] == 1
    for best in (False, True):
        assert learning.evaluate(out, 16, env=Sign, best=best, num_workers=0)["mean_return"] == 1
    env = learning.load_env(out, env=Sign)
    assert len({env.reset()[0].item() for _ in range(30)}) == 2
    with pytest.raises(ValueError, match="behind NormalizeObservation"):
        learning.evaluate(out, 1, env=Sign, wrappers=[], num_workers=0)


@slow
def test_an_export_has_the_wrappers_moments(normalized, tmp_path):
    learning.export(normalized[0], tmp_path / "policy.onnx", env=Sign)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(None, {"observation": np.float32([[10], [30]])})[0].tolist() == [0, 1]


def test_a_resume_goes_on_from_the_wrappers_moments(tmp_path):
    counts = []
    for steps in (40, 80):
        last_metrics(Sign, tmp_path, wrappers=["NormalizeObservation"], steps=steps, resume=True)
        counts.append(round(learning.load_env(tmp_path, env=Sign).get_wrapper_attr("obs_rms").count))
    assert counts == [41, 82]


class OnePlayer(pettingzoo.ParallelEnv):
    """Of four possible agents only "b" plays."""

    metadata, render_mode = {}, None

    def __init__(self):
        self.possible_agents = list("abcd")

    def observation_space(self, agent):
        return spaces.Box(0, 200, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = ["b"]
        return {"b": np.float32([100])}, {"b": {}}

    def step(self, actions):
        self.agents = []
        return {"b": np.float32([100])}, {"b": 1.0}, {"b": True}, {"b": False}, {"b": {"is_success": True}}


def test_agents_that_never_play_count_nowhere(tmp_path):
    metrics = last_metrics(OnePlayer, tmp_path)
    result = learning.evaluate(tmp_path, 4, env=OnePlayer, num_workers=0)
    assert [each[name] for each in (metrics, result) for name in ("mean_return", "success_rate")] == [1] * 4
    agent = learning.load_agent(
        tmp_path, learning.SpacesDefinition(spaces.Box(0, 200, (1,)), spaces.Discrete(2))
    )
    assert agent.normalizer.moments["0"].mean == 100


class Goal(gymnasium.Env):
    """Every fourth episode succeeds. It says so only then, and two steps before its end."""

    observation_space = action_space = spaces.Discrete(2)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.steps, self.episodes = 0, self.episodes + 1
        return 0, {}

    def step(self, action):
        self.steps += 1
        succeeds = self.steps == 2 and self.episodes % 4 == 0
        return 0, 1.0, self.steps == 4, False, {"is_success": True} if succeeds else {}


def test_success_counts_over_all_episodes(tmp_path):
    assert last_metrics(Goal, tmp_path)["success_rate"] == 0.25
    assert learning.evaluate(tmp_path, 8, env=Goal, num_workers=0)["success_rate"] == 0.25


def test_episodes_that_an_outer_limit_cuts_count_in_the_envs_own_return(tmp_path):
    wrappers = ["RecordEpisodeStatistics", "ClipReward(max_reward=0.5)", "TimeLimit(max_episode_steps=3)"]
    metrics = last_metrics(Goal, tmp_path, wrappers=wrappers)
    assert (metrics["mean_return"], metrics["env_return"]) == (1.5, 3)
    assert learning.evaluate(tmp_path, 2, env=Goal, num_workers=0)["env_return"] == 3
    assert learning.evaluate(tmp_path, 2, env=Goal, num_workers=0, max_steps=2)["env_return"] == 2


@slow
@pytest.mark.parametrize("in_place", [False, True])
def test_an_evaluation_plays_whole_games_where_a_life_is_an_episode(in_place, tmp_path):
    lives = "stable_baselines3.common.atari_wrappers"
    wrappers = ["RecordEpisodeStatistics", f"{lives}:EpisodicLifeEnv", f"{lives}:FireResetEnv"]
    settings = {
        "env_kwargs": {"obs_type": "ram"},
        "eval_every": 1,
        "eval_episodes": 2,
        "eval_in_place": in_place,
    }
    metrics = last_metrics("ale_py:ALE/Breakout-v5", tmp_path, wrappers=wrappers, **settings)
    assert metrics["eval/env_length"] > 100  # A life takes 25 steps at least, and a game has five.
    env = learning.load_env(tmp_path)
    env.reset(seed=0)
    while not (result := env.step(0))[2]:
        pass
    assert result[4]["lives"] == 0 and "episode" in result[4]


class Simulator(gymnasium.Wrapper):
    def __init__(self, port):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.server = socket.create_server(("127.0.0.1", port))

    def close(self):
        self.server.close()


def test_a_simulator_that_can_exist_only_once_is_evaluated(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = functools.partial(Simulator, probe.getsockname()[1])
    settings = {"num_envs": 1, "steps": 100, "eval_every": 30, "eval_episodes": 3}
    with pytest.raises(OSError, match="eval_in_place"):
        last_metrics(env, tmp_path / "refused", **settings)
    assert last_metrics(env, tmp_path / "run", eval_in_place=True, **settings)["eval/mean_return"] >= 8
    assert learning.evaluate(tmp_path / "run", 5, env=env, num_workers=1)["episodes"] == 5


def test_evaluations_have_env_settings_of_their_own(tmp_path):
    settings = {"eval_every": 1, "eval_env_kwargs": {"max_episode_steps": 3}}
    settings["eval_wrappers"] = ["ClipReward(max_reward=0.5)"]
    metrics = last_metrics("CartPole-v1", tmp_path, **settings)
    assert metrics["mean_return"] > 8 and metrics["eval/mean_return"] == 1.5
    assert learning.evaluate(tmp_path, 2, num_workers=0)["returns"] == [1.5, 1.5]


def test_a_resume_with_another_env_for_evaluations_begins_a_new_contest(tmp_path):
    for steps, limit in ((1, 5), (100, 2)):
        settings = {"steps": steps, "eval_every": 1, "eval_env_kwargs": {"max_episode_steps": limit}}
        last_metrics("CartPole-v1", tmp_path, resume=True, **settings)
    paths = sorted(tmp_path.glob("best*"))
    assert [RunFolder(tmp_path).read_checkpoint(path.name)["best"]["score"] for path in paths] == [5, 2]


def test_an_env_that_is_rebuilt_keeps_its_wrappers_moments(tmp_path):
    settings = {"steps": 400, "vector_kwargs": {"num_workers": 1, "recycle_steps": 300}}
    last_metrics(Sign, tmp_path, wrappers=["NormalizeObservation"], **settings)
    assert learning.load_env(tmp_path).get_wrapper_attr("obs_rms").count > 350  # Of 400 observations.


class NormalizeParts(gymnasium.ObservationWrapper):
    """It keeps a dict of moments, as wrappers for Dict observations do."""

    def __init__(self, env):
        super().__init__(env)
        self.obs_rms = {"arm/angle": RunningMeanStd(shape=(1,))}

    def observation(self, observation):
        self.obs_rms["arm/angle"].update(observation[None])
        return observation


def test_a_dict_of_moments_is_kept(tmp_path):
    last_metrics(Sign, tmp_path, wrappers=[NormalizeParts])
    moments = learning.load_env(tmp_path).get_wrapper_attr("obs_rms")["arm/angle"]
    assert round(moments.count) == 41 and 15 < moments.mean < 25
