"""An update stays on its device, and a captured one equals a plain one."""

import functools
import os
import warnings

import numpy as np
import pytest
from torch.overrides import TorchFunctionMode

import vecrt
from tests.checks import assert_same, run_script
from vecrt import learning
from vecrt.learning.networks import capturing

CASES = {
    "ppo": (learning.PPO, "CartPole-v1"),
    "dqn": (learning.DQN, "CartPole-v1"),
    "sac": (learning.SAC, "Pendulum-v1"),
}
READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "nonzero",
    "__array__",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}
algorithms = pytest.mark.parametrize("name", CASES)


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in READS
        return function(*args, **(kwargs or {}))


def agent_and_experience(name, effort=1, architecture=learning.TorchArchitecture, device="cpu"):
    kind, env = CASES[name]
    own = {"epochs": effort} if name == "ppo" else {"updates_per_step": effort / 8, "learning_starts": 0}
    network = learning.NetworkParameters(batch_size=16, hidden_sizes=(8,), device=device)
    parameters = learning.AgentParameters(
        algorithm=kind.parameters_class(rollout_steps=32, **own), network_wrappers={"main": network}
    )
    with vecrt.make_vec(env, 2, "sync") as envs:
        agent = kind(
            architecture,
            parameters,
            learning.SpacesDefinition(envs.single_observation_space, envs.single_action_space),
        )
        return agent, agent.collect(learning.Collector(envs, seed=0))


@algorithms
@pytest.mark.parametrize("effort", [1, 4])
def test_an_update_reads_from_the_device_once(name, effort):
    agent, experience = agent_and_experience(name, effort)
    with Reads() as reads:
        assert agent.learn([experience])
    assert reads.count == 1


class ThroughNumPy(learning.TorchArchitecture):
    def train_on_batch(self, inputs, targets):
        assert isinstance(targets[0], np.ndarray)
        return super().train_on_batch(inputs, targets)


class Plain(learning.TorchArchitecture):
    def capture(self, step, networks, state=()):
        return step


def assert_equal_updates(first, second):
    for progress in (0.0, 0.5, 0.9):  # The learning rate changes.
        first[0].progress = second[0].progress = progress
        assert first[0].learn([first[1]]) == pytest.approx(second[0].learn([second[1]]), rel=1e-3, abs=1e-4)
    for section, arrays in first[0].get_state().items():
        for name, array in arrays.items():
            np.testing.assert_allclose(array, second[0].get_state()[section][name], rtol=1e-3, atol=1e-4)


@algorithms
def test_samples_in_tensors_teach_what_samples_in_numpy_do(name):
    assert_equal_updates(agent_and_experience(name), agent_and_experience(name, architecture=ThroughNumPy))


@algorithms
def test_a_step_that_cannot_be_captured_warns_once_and_loses_nothing(name):
    class Failing(learning.TorchArchitecture):
        def _can_be_captured(self):
            return True  # On the CPU.

    with pytest.warns(UserWarning, match="cannot capture") as caught:
        assert_equal_updates(agent_and_experience(name), agent_and_experience(name, architecture=Failing))
    assert sum("cannot capture" in str(each.message) for each in caught) == 1


@pytest.mark.gpu
@algorithms
def test_a_captured_update_equals_a_plain_one(name):
    captured, plain = (
        agent_and_experience(name, 2, kind, "cuda") for kind in (learning.TorchArchitecture, Plain)
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "vecrt cannot capture")
        assert_equal_updates(captured, plain)
    assert isinstance(captured[0]._step, capturing.CapturedStep) and captured[0]._step._graphs


@pytest.mark.gpu
@algorithms
def test_a_cuda_run_repeats_resumes_exactly_and_opens_without_a_gpu(name, tmp_path, monkeypatch):
    own = {"rollout_steps": 16, "device": "cuda"} | ({} if name == "ppo" else {"learning_starts": 32})
    train = functools.partial(
        learning.train, CASES[name][1], algo=name, steps=200, num_envs=2, hyperparameters=own
    )
    whole = train(tmp_path / "whole").get_state()
    assert_same(train(tmp_path / "again").get_state(), whole)
    train(tmp_path / "parts", exact_resume=True, stop_after=80)
    assert_same(train(tmp_path / "parts", exact_resume=True).get_state(), whole)
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    source = """
        import sys
        from vecrt import learning
        print(learning.evaluate(sys.argv[1], 2, num_workers=0)["episodes"])
    """
    assert run_script(tmp_path, source, str(tmp_path / "whole")).split() == ["2"]
