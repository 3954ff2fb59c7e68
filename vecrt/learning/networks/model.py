"""An encoder with the heads that an algorithm needs."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vecrt.learning.agents.actions import ILLEGAL
from vecrt.learning.parameters import NetworkParameters


class Perceptron(nn.Module):
    """Hidden layers and a last linear one, whose weights start at the scale `gain`."""

    def __init__(self, inputs: int, outputs: int, gain: float, settings: NetworkParameters) -> None:
        super().__init__()
        sizes = [inputs, *settings.hidden_sizes, outputs]
        layers = [nn.Linear(*pair) for pair in zip(sizes, sizes[1:])]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, gain if layer is layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
        self.layers = nn.ModuleList(layers)
        self._activation = getattr(torch, settings.activation)
        # Calling a module costs about as much as a small layer's arithmetic.
        self._weights = [(layer.weight, layer.bias) for layer in layers]

    def forward(self, values: Tensor) -> Tensor:
        for weight, bias in self._weights[:-1]:
            values = self._activation(functional.linear(values, weight, bias))
        return functional.linear(values, *self._weights[-1])


class Model(nn.Module):
    """Returns `Architecture.predict`'s outputs. `scores` is the name of the one that has `width` columns."""

    def __init__(
        self, encoder: nn.Module, example: Any, scores: str, width: int, settings: NetworkParameters
    ):
        super().__init__()
        self.encoder = encoder
        self._name, self._width, self._per_node = scores, width, settings.node_actions
        with torch.no_grad():
            features, graph = self.eval()._encode(example)
        size, gain = features.shape[1], 1.0 if scores == "q_values" else 0.01
        if self._per_node and graph is None:
            raise ValueError("`node_actions` needs an observation with exactly one Graph that is not ignored")
        inputs, outputs = (size + graph[0].shape[1], 1) if self._per_node else (size, width)
        self.scores = Perceptron(inputs, outputs, gain, settings)
        self.values = None if scores == "q_values" else Perceptron(size, 1, 1.0, settings)
        self.log_stds = nn.Parameter(torch.zeros(width)) if scores == "means" else None

    def _encode(self, inputs: Any) -> tuple[Tensor, Any]:
        encoded = self.encoder(inputs)
        return encoded if isinstance(encoded, tuple) else (encoded, None)

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        features, graph = self._encode(inputs)
        scores = self._score_nodes(features, *graph) if self._per_node else self.scores.forward(features)
        outputs = {self._name: scores}
        if self.values is not None:
            outputs["values"] = self.values.forward(features).squeeze(1)
        if self.log_stds is not None:
            outputs["log_stds"] = self.log_stds.expand_as(scores)
        return outputs

    def _score_nodes(self, features: Tensor, nodes: Tensor, offsets: Tensor) -> Tensor:
        """Column k is the score of each graph's node k, and illegal where there is none."""
        counts = offsets.diff()
        if counts.max() > self._width:
            raise ValueError(
                f"a graph has {int(counts.max())} nodes, but there are only {self._width} actions"
            )
        scores = self.scores.forward(torch.cat([nodes, features.repeat_interleave(counts, 0)], 1))
        present = torch.arange(self._width, device=counts.device) < counts[:, None]
        return scores.new_full(present.shape, ILLEGAL).masked_scatter(present, scores)
