import numpy as np
import pytest
import torch
from gymnasium import spaces

import vecrt
from examples.numpy_architecture import Linear
from tests.checks import tiers
from tests.envs import GRAPH, MIXED, box
from vecrt.learning import (
    DQN,
    PPO,
    AgentParameters,
    DQNParameters,
    NetworkParameters,
    PPOParameters,
    PPOTargets,
    SACParameters,
    SpacesDefinition,
    TorchArchitecture,
    check_architecture,
)

CHOICE = spaces.Discrete(10)
CASES = {
    "box": (box(4), box(2), {}),
    "image": (spaces.Box(0, 255, (2, 40, 40), np.uint8), CHOICE, {}),
    "grid": (spaces.Box(0, 9, (7, 7, 3), np.uint8), spaces.MultiDiscrete([2, 3]), {}),
    "tuple": (spaces.Tuple([spaces.Discrete(4, start=-1), spaces.MultiDiscrete([2, 3]), box()]), CHOICE, {}),
    "sequences": (spaces.Tuple([spaces.Sequence(box(2)), spaces.Sequence(box(2), stack=True)]), CHOICE, {}),
    "graph": (
        spaces.Dict(graph=spaces.Graph(spaces.Discrete(3), None), bits=spaces.MultiBinary(2)),
        box(1),
        {},
    ),
    "gru": (box(3), CHOICE, {"memory": "gru"}),
    "lstm": (GRAPH, box(1), {"memory": "lstm"}),
    "mixed": (box(3), MIXED, {}),
    "nodes": (GRAPH, CHOICE, {"node_actions": True}),
    "ignored": (spaces.Dict(a=box(2), b=spaces.Dict(words=spaces.Text(3))), CHOICE, {"ignore": ("b.words",)}),
}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def parameters(algorithm=PPOParameters, **network):
    return AgentParameters(algorithm=algorithm(), network_wrappers={"main": NetworkParameters(**network)})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", tiers(CASES, "box", "tuple", "gru", "mixed", "ignored"))
def test_the_contract_holds(name, device):
    observation, action, network = CASES[name]
    others = {
        "tuple": [DQNParameters],
        "nodes": [DQNParameters],
        "box": [SACParameters],
        "graph": [SACParameters],
    }
    for algorithm in (PPOParameters, *others.get(name, ())):
        settings = parameters(algorithm, device=device, **network)
        check_architecture(TorchArchitecture, settings, SpacesDefinition(observation, action))


def test_the_contract_test_finds_a_fault():
    class Forgetful(Linear):
        def apply_gradients(self, gradients, scaler=1.0):
            super().apply_gradients(gradients)

    with pytest.raises(AssertionError, match="multiplies by its scaler"):
        check_architecture(Forgetful, parameters(learning_rate=0.1))


def test_names_and_variables():
    network = TorchArchitecture(parameters(batch_size=7), SpacesDefinition(box(1), CHOICE), "main/online")
    assert (network.network_wrapper_name, network.full_name, network.batch_size) == (
        "main",
        "agent/main/online",
        7,
    )
    network.set_variable_value("clip_range", 0.3)
    assert network.get_variable_value("clip_range") == 0.3
    network.set_variable_value((seen := []).append, 5)
    assert seen == [5]


def test_a_leaf_with_no_encoder_is_named_with_a_way_out():
    with pytest.raises(TypeError, match=r"observation\['b'\]\['words'\] is a Text.*--set ignore=b.words"):
        PPO(TorchArchitecture, parameters(), SpacesDefinition(CASES["ignored"][0], CHOICE))


def test_a_module_of_ones_own():
    class Own(TorchArchitecture):
        def build_encoder(self):
            return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.ReLU())

    check_architecture(Own)
    assert Own(parameters(), SpacesDefinition(box(4), CHOICE)).get_model()[0].shape == (5, 4)


@pytest.mark.parametrize(("kind", "algorithm"), [(PPO, PPOParameters), (DQN, DQNParameters)])
def test_only_legal_actions_are_chosen(kind, algorithm):
    action_space = spaces.Discrete(12, start=3)
    agent = kind(
        TorchArchitecture, parameters(algorithm, node_actions=True), SpacesDefinition(GRAPH, action_space)
    )
    graphs = vecrt.concatenate(GRAPH, [GRAPH.sample(num_nodes=size) for size in (1, 2, 9)] * 20)
    assert (agent.act(graphs, sample=True).reshape(20, 3) < [4, 5, 12]).all()
    masks = np.tile(np.eye(12, dtype=bool)[[0, 1, 5]], (20, 1))
    assert agent.act(graphs, masks, sample=True).tolist() == [3, 4, 8] * 20
    assert agent.act(graphs, masks).tolist() == [3, 4, 8] * 20


def test_each_row_has_its_own_deviation():
    class Varying(TorchArchitecture):
        def get_model(self):
            weights = super().get_model()
            self.model.register_forward_hook(lambda _, inputs, out: out | {"log_stds": inputs[0][:, :2]})
            return weights

    network, inputs = Varying(parameters(), SpacesDefinition(box(2), box(2))), np.float32([[0, 0], [1, -2]])
    network.get_model()
    means, zeros = network.predict(inputs)["means"], np.zeros(2, np.float32)
    log_probs = np.float32(-inputs.sum(1) - np.log(2 * np.pi))
    extras = network.accumulate_gradients(inputs, PPOTargets(means, log_probs, zeros, zeros)).extras
    assert extras == pytest.approx(
        {"kl": 0, "clip_fraction": 0, "entropy": np.log(2 * np.pi * np.e) - 0.5}, abs=1e-6
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(4),), r"observation: expected a batch of shape \(rows, 4\), got \(4,\)"),
        ((np.zeros((3, 1)),), r"got \(3, 1\)"),
        ((np.zeros((3, 4)), np.ones((3, 1), bool)), r"`masks` must have the shape \(3, 10\)"),
        ((np.zeros((3, 4)),), "needs `starts`"),
    ],
)
def test_act_refuses_what_it_would_have_to_guess(arguments, message):
    with pytest.raises(ValueError, match=message):
        PPO(TorchArchitecture, parameters(memory="gru"), SpacesDefinition(box(4), CHOICE)).act(*arguments)


def test_an_architecture_with_no_memory_says_so():
    with pytest.raises(TypeError, match="Linear has no memory"):
        PPO(Linear, parameters(memory="gru"), SpacesDefinition(box(4), CHOICE))
