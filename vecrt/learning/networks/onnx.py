"""`Agent.act` as one torch module, and that as ONNX."""

import copy
import logging
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf, Leaf
from vecrt.learning.agents.actions import ILLEGAL, Actions, Part
from vecrt.learning.agents.agent import Agent
from vecrt.learning.agents.normalization import CLIP, Scale
from vecrt.learning.networks.architecture import TorchArchitecture


def _name(root: str, leaf: Leaf) -> str:
    return ".".join(map(str, (root, *leaf.path)))


class _Policy(nn.Module):
    """Takes the `examples`' values in their order, and returns those of `outputs`."""

    def __init__(self, agent: Agent, network: TorchArchitecture, wrapper: Scale | None) -> None:
        super().__init__()
        self.model = copy.deepcopy(network.model)
        for parameter in self.model.parameters():
            parameter.data = parameter.data.clone()  # They were views of one tensor.
        self._layout = Layout(network.spaces.observation)
        self.actions = Actions(network.spaces.action)
        self._is_squashed = agent.parameters.algorithm.heads["main"] == "actor"
        self._scales = {
            position: (torch.tensor(mean), torch.tensor(factor))
            for position, mean, factor in agent.normalizer.scales
        }
        self._wrapper = (
            None if wrapper is None else (torch.tensor(wrapper.mean), torch.tensor(wrapper.factor))
        )
        self._used = {
            position: leaf
            for position, leaf in enumerate(self._layout.leaves)
            if agent.normalizer.is_used(leaf)
        }
        examples = {}
        for leaf in self._used.values():
            if not isinstance(leaf, ArrayLeaf):
                raise TypeError(
                    f"{leaf.name} is a {type(leaf.space).__name__}, which has no fixed size, so this policy "
                    "cannot be exported: use `load_agent`"
                )
            examples[_name("observation", leaf)] = np.array(
                [copy.deepcopy(leaf.space).sample()] * 3, leaf.dtype
            )
        self.outputs = [_name("action", leaf) for leaf in self.actions.layout.leaves]
        if agent.parameters.mask_key is not None:
            examples["mask"] = np.ones((3, self.actions.logits), np.bool_)
        if network.network_parameters.memory:
            examples["state"] = np.tile(network.get_initial_state(), (3, 1))
            self.outputs.append("next_state")
        self.examples = {name: torch.from_numpy(array) for name, array in examples.items()}

    def observations(self, inputs: Iterable[Any]) -> Any:
        parts = dict(zip(self._used, inputs))
        return self._layout.build([parts.get(at) for at in range(len(self._layout.leaves))])

    def wrapped(self, observations: Tensor) -> Tensor:
        """As the run's `NormalizeObservation` would return them."""
        if not self._wrapper:
            return observations
        mean, factor = self._wrapper
        return ((observations.double() - mean) * factor).float()

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        named = dict(zip(self.examples, inputs))
        parts = dict(zip(self._used, inputs))
        if self._wrapper:
            parts[0] = self.wrapped(parts[0])
        for position, (mean, scale) in self._scales.items():
            parts[position] = ((parts[position].to(mean.dtype) - mean) * scale).float().clamp(-CLIP, CLIP)
        outputs = self.model(self.observations(parts.values()), named.get("state"))
        sizes = self.actions.sizes
        choices = None
        if sizes:
            scores = outputs["logits" if "logits" in outputs else "q_values"]
            if "mask" in named:
                scores = torch.where(named["mask"], scores, ILLEGAL)
            choices = torch.stack([each.argmax(1) for each in scores.split(sizes, 1)], 1)
        reals = outputs["means"].tanh() if self._is_squashed else outputs.get("means")
        actions = [self._value(part, choices, reals) for part in self.actions.parts]
        return [*actions, outputs["states"]] if "state" in named else actions

    def _value(self, part: Part, choices: Any, reals: Any) -> Tensor:
        """As `Part.value`."""
        if part.scale is None:
            values = choices[:, part.columns] + torch.from_numpy(part.offset)
        else:
            start, stop = (at - len(self.actions.sizes) for at in (part.columns.start, part.columns.stop))
            offset, scale, low, high = map(torch.tensor, (part.offset, part.scale, *part.bounds()))
            values = torch.minimum(torch.maximum(offset + scale * reals[:, start:stop], low), high)
            values = values if part.space.dtype.kind == "f" else values.round()
        return values.reshape(-1, *part.space.shape).to(getattr(torch, part.space.dtype.name))


def _check_faithful(policy: _Policy, agent: Agent) -> None:
    arrays = [tensor.numpy() for tensor in policy.examples.values()]
    arrays[0] = policy.wrapped(torch.from_numpy(arrays[0])).numpy()
    expected = agent.act(policy.observations(arrays), starts=np.ones(len(arrays[0]), np.bool_))
    with torch.no_grad():
        found = policy(list(policy.examples.values()))
    if not all(np.allclose(*pair, atol=1e-4) for pair in zip(policy.actions.layout.split(expected), found)):
        raise TypeError(
            f"{type(agent.network).__name__} does not act as its `model` does, so it cannot be exported: "
            "move what its `predict` adds into that module"
        )


def to_onnx(agent: Agent, wrapper: Scale | None, metadata: dict[str, str]) -> bytes:
    """`wrapper` is applied to the observations first."""
    if not isinstance(agent.network, TorchArchitecture):
        raise TypeError(
            f"only a TorchArchitecture can be exported, and this is a {type(agent.network).__name__}"
        )
    policy = _Policy(agent, agent.network, wrapper).eval()
    examples = list(policy.examples.values())
    rows = torch.export.Dim("rows")
    _check_faithful(policy, agent)
    log = logging.getLogger("torch.onnx")
    level = log.level
    try:
        log.setLevel(logging.ERROR)  # The exporter talks of its own workings.
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                policy,
                (examples,),
                input_names=list(policy.examples),
                output_names=policy.outputs,
                dynamic_shapes=([{0: rows}] * len(examples),),
                dynamo=True,
                verbose=False,
            )
    finally:
        log.setLevel(level)
    assert program is not None
    for given in program.model.graph.inputs:
        if given.shape is None or isinstance(given.shape[0], int):
            raise TypeError("the encoder fixes the batch size: in it, write x.shape[0] in place of len(x)")
    program.model.metadata_props.update(metadata)
    return program.model_proto.SerializeToString()
