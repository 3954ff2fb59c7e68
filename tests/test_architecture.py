import numpy as np
import pytest
import torch
from gymnasium import spaces

import vecrt
from examples.numpy_architecture import Linear
from tests.envs import GRAPH, box
from vecrt.learning import (
    DQN,
    PPO,
    AgentParameters,
    DQNParameters,
    NetworkParameters,
    PPOParameters,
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
    "nodes": (GRAPH, CHOICE, {"node_actions": True}),
    "ignored": (spaces.Dict(a=box(2), b=spaces.Dict(words=spaces.Text(3))), CHOICE, {"ignore": ("b.words",)}),
}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def parameters(algorithm=PPOParameters, **network):
    return AgentParameters(algorithm=algorithm(), network_wrappers={"main": NetworkParameters(**network)})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_the_contract_holds(name, device):
    observation, action, network = CASES[name]
    for algorithm in (PPOParameters, DQNParameters) if name in ("tuple", "nodes") else (PPOParameters,):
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
    assert (agent._choose(graphs, None).reshape(20, 3) < [1, 2, 9]).all()
    masks = np.tile(np.eye(12, dtype=bool)[[0, 1, 5]], (20, 1))
    assert agent._choose(graphs, masks).tolist() == [0, 1, 5] * 20
    assert agent.act(graphs, masks).tolist() == [3, 4, 8] * 20
