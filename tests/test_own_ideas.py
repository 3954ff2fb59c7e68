"""What a researcher changes: losses, algorithms, first weights, envs in mid-run, and when to collect."""

import functools
import json
import threading

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn
from typer.testing import CliRunner

from examples.a2c import A2C, Network
from examples.auxiliary_loss import Rebuilding
from tests.checks import assert_same, run_script, slow
from tests.envs import Sampler
from vecrt import learning
from vecrt.cli import app
from vecrt.learning.runs import comparing
from vecrt.learning.runs.folder import RunFolder

INLINE = {"vector_kwargs": {"num_workers": 0}}
SMALL = {"rollout_steps": 16, "hidden_sizes": [8], "epochs": 1}
BOX = spaces.Box(-1, 1, (4,))


def train(out, env="CartPole-v1", **settings):
    return learning.train(
        env, out, **{"steps": 64, "num_envs": 2, "hyperparameters": SMALL} | INLINE | settings
    )


def history(out):
    return RunFolder(out).read_checkpoint()["metrics"]


def test_an_added_loss_trains_its_module_and_is_in_the_metrics(tmp_path):
    agent = train(tmp_path, architecture=Rebuilding)
    untrained = learning.PPO(Rebuilding, agent.parameters, agent.spaces)
    assert not torch.equal(agent.network.model.decoder.weight, untrained.network.model.decoder.weight)
    wanted = {"rebuilding_loss", "explained_variance", "clip_fraction", "learning_rate"}
    assert {f"train/{name}" for name in wanted} <= history(tmp_path).keys()


def test_an_algorithm_of_ones_own_is_stored_resumed_and_evaluated(tmp_path):
    train(tmp_path, algo=A2C, architecture=Network, hyperparameters={"value_coefficient": 0.25})
    stored = json.loads((tmp_path / "run.json").read_text())
    assert (stored["algo"], stored["versions"]["gymnasium"]) == ("examples.a2c:A2C", gymnasium.__version__)
    agent = train(tmp_path, resume=True, steps=128, hyperparameters={})
    assert type(agent) is A2C and agent.settings.value_coefficient == 0.25
    assert learning.evaluate(tmp_path, 2, num_workers=0)["episodes"] == 2


def test_a_run_starts_from_anothers_agent(tmp_path):
    first = train(tmp_path / "first", hyperparameters=SMALL | {"activation": "relu"})
    second = train(
        tmp_path / "second", init_from=tmp_path / "first", seed=1, hyperparameters={"learning_rate": 1e-30}
    )
    for own, theirs in zip(second.network.get_weights(), first.network.get_weights(), strict=True):
        np.testing.assert_allclose(own, theirs, atol=1e-20)
    assert second.network.network_parameters.activation == "relu"
    assert (
        second.normalizer.moments["0"].rows
        == history(tmp_path / "first")["steps"][-1] + history(tmp_path / "second")["steps"][-1]
    )
    with pytest.raises(ValueError, match="has activation='relu'"):
        train(tmp_path / "third", init_from=tmp_path / "first", hyperparameters={"activation": "tanh"})


@pytest.mark.parametrize("max_lag", [0, 1])
def test_a_callback_changes_the_envs(max_lag, tmp_path):
    def shorten_episodes(run):
        run.envs.set_attr("_max_episode_steps", 2)

    settings = {"steps": 400, "max_lag": max_lag, "vector_kwargs": {"num_workers": 1}, "eval_every": 200}
    train(tmp_path, callbacks=[shorten_episodes], eval_episodes=1, **settings)
    assert history(tmp_path)["mean_length"][-1] == 2


def test_a_lagged_rollout_is_one_update_old_and_repeats(tmp_path):
    acted_with = []

    class Noting(learning.PPO):
        def collect(self, collector):
            acted_with.append(self.network.get_weights())
            return super().collect(collector)

    learned = []
    settings = {"steps": 150, "max_lag": 1, "vector_kwargs": {"num_workers": 2}}
    agent = train(
        tmp_path / "a",
        algo=Noting,
        callbacks=[lambda run: learned.append(run.agent.network.get_weights())],
        **settings,
    )
    assert_same(acted_with[0], acted_with[1])
    assert_same(acted_with[2:5], learned[:3])
    assert_same(train(tmp_path / "b", **settings).network.get_weights(), agent.network.get_weights())
    assert not [thread for thread in threading.enumerate() if "vecrt-collect" in thread.name]


def test_an_envs_error_comes_out_of_a_lagged_run(tmp_path):
    def broken(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        train(tmp_path, wrappers=[broken], max_lag=1, vector_kwargs={"num_workers": 1})


def test_schedules_go_on_from_where_they_were(tmp_path):
    settings = {
        "algo": "dqn",
        "resume": True,
        "hyperparameters": {"learning_starts": 10, "hidden_sizes": [8], "rollout_steps": 4},
    }
    train(tmp_path, steps=200, **settings)
    done = len(history(tmp_path)["steps"])
    train(tmp_path, steps=600, **settings)
    epsilons, rates = (
        history(tmp_path)[name][done - 1 :] for name in ("train/epsilon", "train/learning_rate")
    )
    assert epsilons == pytest.approx(0.05)
    assert rates[1] == pytest.approx(rates[0]) and rates.max() > 5e-4 and rates[-1] < 1e-4


def test_one_seed_gives_one_result_and_leaves_the_callers_generators(tmp_path):
    class Dropping(learning.TorchArchitecture):
        def build_encoder(self):
            return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5))

    def noisy(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: reward + np.random.rand())

    results = []
    for workers in (0, 2):
        torch.manual_seed(workers)
        np.random.seed(workers)
        agent = train(
            tmp_path / str(workers),
            architecture=Dropping,
            wrappers=[noisy],
            vector_kwargs={"num_workers": workers},
        )
        results.append(agent.network.get_weights())
        assert np.random.rand() == np.random.RandomState(workers).rand()
    assert_same(*results)


def test_overrides_and_hooks_are_called(tmp_path):
    calls = []

    class Hooked(learning.TorchArchitecture):
        def build_model(self):
            model = super().build_model()
            model.values.register_forward_hook(lambda *_: calls.append("hook"))
            return model

        def apply_gradients(self, gradients, scaler=1.0):
            calls.append("apply")
            super().apply_gradients(gradients, scaler)

    weights = train(tmp_path / "own", architecture=Hooked).network.get_weights()
    assert set(calls) == {"hook", "apply"}
    for own, plain in zip(weights, train(tmp_path / "plain").network.get_weights(), strict=True):
        np.testing.assert_allclose(own, plain, atol=1e-5)


def test_a_shared_layer_moves_once_in_a_target():
    class Sharing(learning.TorchArchitecture):
        def build_encoder(self):
            return nn.Sequential(*[nn.Linear(4, 4)] * 3)

    parameters = learning.AgentParameters(algorithm=learning.DQNParameters())
    agent = learning.DQN(Sharing, parameters, learning.SpacesDefinition(BOX, spaces.Discrete(2)))
    agent.network.set_weights([np.ones_like(each) for each in agent.network.get_weights()])
    for move in (
        functools.partial(agent.target.follow, agent.network),
        functools.partial(agent.target.set_weights, agent.network.get_weights()),
    ):
        agent.target.set_weights([np.zeros_like(each) for each in agent.network.get_weights()])
        move(0.25)
        assert all((each == 0.25).all() for each in agent.target.get_weights())


class Backwards(learning.TorchArchitecture):
    def get_action_gradients(self, inputs):
        return -super().get_action_gradients(inputs)


class IgnoresMasks(learning.TorchArchitecture):
    def accumulate_gradients(self, inputs, targets):
        return super().accumulate_gradients(inputs, targets._replace(masks=None))


class ForgetsItsOptimizer(learning.TorchArchitecture):
    def get_optimizer_state(self):
        return {}


@pytest.mark.parametrize(
    ("kind", "parameters", "action"),
    [
        (Backwards, learning.AgentParameters(algorithm=learning.SACParameters()), BOX),
        (IgnoresMasks, learning.AgentParameters(mask_key="mask"), spaces.Discrete(3)),
        (ForgetsItsOptimizer, None, BOX),
    ],
)
def test_the_contract_catches_a_wrong_architecture(kind, parameters, action):
    with pytest.raises(AssertionError):
        learning.check_architecture(kind, parameters, learning.SpacesDefinition(BOX, action))


@pytest.mark.parametrize(
    ("space", "parts", "line"),
    [
        (spaces.Box(-np.inf, np.inf, (2, 5, 5)), "", "is a table"),
        (spaces.Box(0, 1, (8, 8, 111), np.bool_), "", "8 x 8 with 111 channels, divided by 1"),
        (spaces.Box(0, 1, (10, 10, 4), np.uint8), "", "10 x 10 with 4 channels, divided by 1"),
        (spaces.Box(0, 255, (3, 40, 40)), "", "40 x 40 with 3 channels, divided by 255"),
        (spaces.Box(0, 1, (6, 6, 6)), "table", "is a table"),
        (spaces.Box(0, 1, (5, 6, 6)), "channels_last", "5 x 6 with 6 channels, divided by 1"),
    ],
)
def test_the_log_says_what_each_box_is_taken_for(space, parts, line, tmp_path, caplog):
    with caplog.at_level("INFO", "vecrt"):
        train(
            tmp_path,
            functools.partial(Sampler, space),
            steps=1,
            hyperparameters=SMALL | ({"parts": parts} if parts else {}),
        )
    assert caplog.messages[0].endswith(line)


class Choice(gymnasium.Env):
    """One step: say which of two numbers it shows."""

    action_space = spaces.Discrete(2)

    def __init__(self, numbers):
        self.numbers, self.observation_space = numbers, spaces.Box(0, 1e10, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        return np.array([self.numbers[self.answer]]), {}

    def step(self, action):
        return np.array([self.numbers[0]]), float(action == self.answer), True, False, {}


@pytest.mark.parametrize("numbers", [(20.0, 40.0), (1e9, 1e9 + 1)])
def test_the_first_rollout_is_normalized_and_precise(numbers, tmp_path):
    env = functools.partial(Choice, numbers)
    train(tmp_path, env, steps=1, num_envs=8, hyperparameters={"rollout_steps": 256})
    assert learning.evaluate(tmp_path, 20, env=env, num_workers=0)["mean_return"] == 1


@pytest.mark.parametrize(("reward_clip", "is_clipped"), [(None, False), (10, True)])
def test_a_rare_large_reward_is_clipped_only_if_asked(reward_clip, is_clipped):
    rewards = iter([1000.0] + [0.0] * 1000)
    wrapper = functools.partial(gymnasium.wrappers.TransformReward, func=lambda _: next(rewards))
    envs = gymnasium.vector.SyncVectorEnv([lambda: wrapper(Choice((0.0, 1.0)))])
    parameters = learning.AgentParameters(
        algorithm=learning.PPOParameters(rollout_steps=800, reward_clip=reward_clip)
    )
    definition = learning.SpacesDefinition(envs.single_observation_space, envs.single_action_space)
    samples = (
        learning.PPO(learning.TorchArchitecture, parameters, definition)
        .collect(learning.Collector(envs))
        .samples
    )
    assert samples.targets.returns.max() == pytest.approx(10 if is_clipped else 20, abs=0.1)


def test_a_file_alone_calls_no_function_that_is_not_known_to_make_an_env(tmp_path):
    train(tmp_path / "run", "tests.envs:small_sampler")
    with pytest.raises(ValueError, match="--trust"):
        learning.evaluate(tmp_path / "run", 1, num_workers=0)
    assert learning.evaluate(tmp_path / "run", 1, num_workers=0, trust=True)["episodes"] == 1
    marker = tmp_path / "marker"
    (tmp_path / "config.toml").write_text(f'env = "os:mkdir"\n[env_kwargs]\npath = "{marker.as_posix()}"')
    with pytest.raises(ValueError, match="--trust"):
        learning.train(out=tmp_path / "other", config=tmp_path / "config.toml")
    assert not marker.exists()


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "x = {{ {} = 1 }}"])
def test_a_config_with_a_deep_key_is_refused(form, tmp_path):
    (tmp_path / "config.toml").write_text(form.format("a" + ' . "b".c' * 6000))
    with pytest.raises(ValueError, match="at most 32 parts"):
        learning.train(config=tmp_path / "config.toml")


def test_seeds_are_trained_and_compared(tmp_path):
    command = ["train", "CartPole-v1", "--steps", "200", "--num-workers", "0", "--set", "rollout_steps=16"]
    for name, more in (("a", []), ("b", ["--set", "epochs=1"])):
        done = CliRunner().invoke(
            app, [*command, *more, "--seeds", "0,1", "--out", str(tmp_path / name)], catch_exceptions=False
        )
        assert done.exit_code == 0
    metric, groups = comparing.compare([tmp_path / "a", tmp_path / "b"], "train/entropy")
    assert [(group.label, group.seeds) for group in groups] == [
        ("CartPole-v1 ppo epochs=10", [0, 1]),
        ("CartPole-v1 ppo epochs=1", [0, 1]),
    ]
    last = [history(tmp_path / "b" / seed)[metric][-1] for seed in ("seed0", "seed1")]
    assert groups[1].mean[-1] == pytest.approx(np.mean(last), rel=1e-3)
    done = CliRunner().invoke(app, ["compare", str(tmp_path / "a"), "--out", str(tmp_path / "plot.png")])
    assert "mean_return" in done.stdout and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@slow
@pytest.mark.parametrize(
    ("missing", "architecture"),
    [
        ("torch", "examples.numpy_architecture:Linear"),
        ("torch_geometric", "vecrt.learning:TorchArchitecture"),
    ],
)
def test_a_run_needs_only_what_its_network_needs(missing, architecture, tmp_path):
    source = f"""
        import sys
        sys.modules["{missing}"] = None
        from vecrt import learning
        learning.train("CartPole-v1", sys.argv[1], steps=10, architecture="{architecture}", eval_every=10)
        print(learning.evaluate(sys.argv[1], 2)["episodes"])
    """
    assert run_script(tmp_path, source, str(tmp_path / "run")).split() == ["2"]


class Counting(learning.PPO):
    """It counts its updates, and notes in the samples what count it collected with."""

    updates = 0

    def prepare(self, rollout, notes):
        return super().prepare(rollout, notes), self.updates

    def update(self, samples):
        self.seen = samples[0][1]
        self.updates += 1
        return super().update([each for each, _ in samples])

    def get_state(self):
        return super().get_state() | {"own": {"updates": np.array(self.updates)}}

    def set_state(self, state):
        super().set_state(state)
        self.updates = int(state["own"]["updates"])


def test_a_copy_that_collects_has_all_of_an_algorithms_state_and_cannot_change_it(tmp_path):
    class CountingInPrepare(Counting):
        def prepare(self, rollout, notes):
            self.updates += 1
            return super().prepare(rollout, notes)

    settings = {"steps": 150, "max_lag": 1, "vector_kwargs": {"num_workers": 1}}
    agent = train(tmp_path / "right", algo=Counting, **settings)
    assert agent.seen == agent.updates - 2 > 0
    with pytest.raises(ValueError, match="changed its 'own' while collecting"):
        train(tmp_path / "wrong", algo=CountingInPrepare, **settings)


def test_a_variable_is_set_and_read_by_the_keyword_name():
    definition = learning.SpacesDefinition(BOX, spaces.Discrete(2))
    network = learning.PPO(learning.TorchArchitecture, learning.AgentParameters(), definition).network
    network.set_variable_value(name="clip_range", value=0.3)
    assert network.get_variable_value(name="clip_range") == 0.3


@slow
def test_a_box_of_bools_is_exported(tmp_path):
    space = spaces.Box(0, 1, (6,), np.bool_)
    env = functools.partial(Sampler, space)
    agent = train(tmp_path / "run", env)
    learning.export(tmp_path / "run", tmp_path / "policy.onnx", env=env)
    observations = np.eye(6, dtype=np.bool_)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert_same(session.run(None, {"observation": observations})[0], agent.act(observations))
