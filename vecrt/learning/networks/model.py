"""An encoder with the heads that an algorithm needs."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vecrt.learning.agents.actions import ILLEGAL, Actions
from vecrt.learning.networks.memory import Recurrent
from vecrt.learning.parameters import Head, NetworkParameters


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

    def forward(self, values: Tensor) -> Tensor:
        *hidden, last = self.layers._modules.values()
        for layer in hidden:
            values = self._activation(layer(values))
        return last(values)


class Model(nn.Module):
    """Returns `Architecture.predict`'s outputs for a `head`, and the "features"."""

    def __init__(
        self, encoder: nn.Module, example: Any, head: Head, actions: Actions, settings: NetworkParameters
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self._head = head
        self._logits = actions.logits
        self._reals = actions.reals
        self._per_node = settings.node_actions
        # The example shows the encoder's sizes. In eval mode it leaves running statistics alone.
        self.eval()
        with torch.no_grad():
            features, graph = self._encode(example)
        if self._per_node and graph is None:
            raise ValueError("`node_actions` needs an observation with exactly one Graph that is not ignored")

        size = features.shape[1]
        self.memory: Recurrent | None = None
        if settings.memory:
            self.memory = Recurrent(settings.memory, size, settings.memory_size)
            size += settings.memory_size
        self.feature_size = size

        if head == "critic":
            critics = [Perceptron(size + self._reals, 1, gain=1.0, settings=settings) for _ in range(2)]
            self.critics = nn.ModuleList(critics)
            return
        self.scores = self._build_scores(graph, settings)
        self.values: Perceptron | None = None
        self.log_stds: nn.Parameter | None = None
        if head == "policy":
            self.values = Perceptron(size, 1, gain=1.0, settings=settings)
            if self._reals:
                self.log_stds = nn.Parameter(torch.zeros(self._reals))

    def _build_scores(self, graph: Any, settings: NetworkParameters) -> Perceptron:
        """The layers that give the logits or the Q-values, and then the numbers for real actions."""
        gain = 1.0 if self._head == "q_values" else 0.01  # A new policy should prefer no action.
        if self._per_node:
            nodes, _ = graph
            return Perceptron(self.feature_size + nodes.shape[1], 1, gain, settings)
        per_real = 2 if self._head == "actor" else 1  # An actor predicts a log_std beside each mean.
        return Perceptron(self.feature_size, self._logits + self._reals * per_real, gain, settings)

    def _encode(self, inputs: Any) -> tuple[Tensor, Any]:
        """Return the features, and the graph's (node features, node offsets) or None."""
        encoded = self.encoder(inputs)
        return encoded if isinstance(encoded, tuple) else (encoded, None)

    def forward(
        self, inputs: Any, states: Tensor | None = None, lengths: Any = None, actions: Any = None
    ) -> dict[str, Tensor]:
        """The arguments are the fields of `Inputs`."""
        features, graph = self._encode(inputs)
        outputs = {}
        if self.memory is not None:
            if states is None:
                raise ValueError(
                    "a network with `memory` takes `Inputs` with states, and this algorithm gave none"
                )
            if lengths is None:
                recalled, outputs["states"] = self.memory.step(features, states)
            else:
                recalled = self.memory(features, states, lengths)
            features = torch.cat([features, recalled], 1)
        outputs["features"] = features
        if self._head == "critic":
            joined = torch.cat([features, actions], 1)
            return outputs | {"q_values": torch.cat([critic(joined) for critic in self.critics], 1)}
        scores = self._score_nodes(features, *graph) if self._per_node else self.scores(features)
        if self._head == "actor":
            return outputs | {
                "means": scores[:, : self._reals],
                "log_stds": scores[:, self._reals :].clamp(-20, 2),
            }
        if self.values is None:
            return outputs | {"q_values": scores}
        if self._logits:
            outputs["logits"] = scores[:, : self._logits] if self._reals else scores
        if self.log_stds is not None:
            outputs["means"] = scores[:, self._logits :] if self._logits else scores
            outputs["log_stds"] = self.log_stds.expand_as(outputs["means"])
        return outputs | {"values": self.values(features).squeeze(1)}

    def _score_nodes(self, features: Tensor, nodes: Tensor, offsets: Tensor) -> Tensor:
        """Column k is the score of each graph's node k, and illegal where there is none."""
        counts = offsets.diff()
        if counts.max() > self._logits:
            raise ValueError(
                f"a graph has {int(counts.max())} nodes, but there are only {self._logits} actions"
            )
        scores = self.scores(torch.cat([nodes, features.repeat_interleave(counts, 0)], 1))
        present = torch.arange(self._logits, device=counts.device) < counts[:, None]
        return scores.new_full(present.shape, ILLEGAL).masked_scatter(present, scores)
