"""One module for each kind of leaf. Each turns a batch into `size` features a row."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from vecrt.batching.concatenation import join, stack
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import Leaf
from vecrt.learning.networks.tensors import as_tensor, pool, to_tensors
from vecrt.learning.parameters import NetworkParameters
from vecrt.learning.pictures import Picture, guess, lies_under, path_of
from vecrt.system.extras import needed

WIDTH = 64
_EMBEDDING = 16


class Flat(nn.Module):
    def __init__(self, space: spaces.Space[Any]) -> None:
        super().__init__()
        self.size = math.prod(space.shape or ())

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(values.shape[0], self.size).float()


class Embedded(nn.Module):
    """A learned vector for each value of each part of a Discrete or MultiDiscrete."""

    shifts: Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        shifts = counts.cumsum() - counts - np.ravel(space.start).astype(np.int64)
        self.register_buffer("shifts", torch.from_numpy(shifts), persistent=False)
        self.table = nn.Embedding(int(counts.sum()), _EMBEDDING)
        nn.init.normal_(self.table.weight, std=0.3)
        self.size = _EMBEDDING * len(counts)

    def forward(self, values: Tensor) -> Tensor:
        return self.table(values.reshape(values.shape[0], len(self.shifts)).long() + self.shifts).flatten(1)


class Convolved(nn.Module):
    """A convolutional network for a picture."""

    def __init__(self, space: spaces.Box, picture: Picture) -> None:
        super().__init__()
        shape = space.shape
        sides = picture.sides
        # Axis 0 is the batch's, so each axis of the space is one further on.
        channel_axes = [axis + 1 for axis in range(len(shape)) if axis not in sides]
        side_axes = [axis + 1 for axis in sides]
        self._order = [0, *channel_axes, *side_axes]
        height, width = (shape[axis] for axis in sides)
        channels = math.prod(shape) // (height * width)
        self._shape = channels, height, width
        self._scale = picture.scale
        layers: list[nn.Module]
        if min(height, width) >= 36:  # The network of Mnih et al., 2015.
            layers = [nn.Conv2d(channels, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
            layers += [nn.Conv2d(64, 64, 3), nn.ReLU()]
            self.size = 512
        else:  # Small ones are often grids of codes that use little of their range, hence the norm.
            layers = [nn.Conv2d(channels, 16, 3, bias=False), nn.GroupNorm(1, 16), nn.ReLU()]
            layers += [nn.Conv2d(16, 32, 3), nn.ReLU()]
            self.size = WIDTH
        _, out_channels, out_height, out_width = nn.Sequential(*layers)(torch.zeros(1, *self._shape)).shape
        pooled_height = min(out_height, 8)
        pooled_width = min(out_width, 8)
        if max(out_height, out_width) > 8:
            layers.append(nn.AdaptiveAvgPool2d((pooled_height, pooled_width)))
        features = out_channels * pooled_height * pooled_width
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, self.size), nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        images = images.permute(self._order).reshape(images.shape[0], *self._shape)
        if self.training and min(self._shape[1:]) >= 36:  # A gradient step then takes a third less time.
            images = images.contiguous(memory_format=torch.channels_last)
        return self.layers(images.float() * self._scale)


class Pooled(nn.Module):
    """A Sequence, as a set: its items are encoded alike and pooled, and its length is added."""

    def __init__(self, space: spaces.Sequence, name: str, settings: NetworkParameters) -> None:
        super().__init__()
        self._stacked = space.stack
        self.items = Joined(space.feature_space, f"{name}[...]", settings)
        self.layer = nn.Linear(self.items.size, WIDTH)
        self.size = 2 * WIDTH + 1

    def forward(self, sequences: Sequence[Any]) -> Tensor:
        layout = self.items.layout
        device = self.layer.weight.device
        if self._stacked:
            lengths = np.array([len(layout.split(sequence)[0]) for sequence in sequences])
            batch = join(layout, sequences)
        else:
            lengths = np.array([len(sequence) for sequence in sequences])
            batch = stack(layout, list(chain.from_iterable(sequences)), packed=True)
        item_features, _ = self.items(to_tensors(layout, batch, device))
        items = self.layer(item_features).relu()
        pooled = pool(items, as_tensor(np.arange(len(lengths)).repeat(lengths), device), len(lengths))
        return torch.cat([pooled, as_tensor(np.log1p(lengths, dtype=np.float32), device)[:, None]], 1)


class Joined(nn.Module):
    """Any space: the features of its leaves side by side, and those of the nodes if it has one graph.

    `pictures` is given for the observation itself, whose parts `settings` may name.
    """

    def __init__(
        self,
        space: spaces.Space[Any],
        name: str,
        settings: NetworkParameters,
        pictures: Sequence[Picture | None] | None = None,
    ) -> None:
        super().__init__()
        self.layout = Layout(space, name)
        ignore = None if pictures is None else settings.ignore
        pictures = pictures or [guess(leaf.space, settings.guess_by) for leaf in self.layout.leaves]
        paths = [path_of(leaf) for leaf in self.layout.leaves]
        self._positions = list(range(len(paths)))
        for ignored in ignore or ():
            covered = [at for at, leaf in enumerate(self.layout.leaves) if lies_under(leaf, ignored)]
            if not covered:
                raise ValueError(f"`ignore` names {ignored!r}, but the observation has the parts {paths}")
            self._positions = [at for at in self._positions if at not in covered]
        if not self._positions:
            raise ValueError(f"nothing is left of the {name} to encode")
        modules = []
        for position in self._positions:
            try:
                modules.append(_encoder_for(self.layout.leaves[position], pictures[position], settings))
            except TypeError as error:
                if ignore is None:
                    raise
                path = paths[position]
                advice = f"leave it out with ignore=[{path!r}] (--set ignore={path}), or " if path else ""
                raise TypeError(f"{error}: {advice}override TorchArchitecture.build_encoder") from None
        self.leaves = nn.ModuleList(modules)
        self.size = sum(module.size for module in modules)

    def forward(self, batch: Any) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """Return the features, and if there is exactly one graph, its (node features, node offsets)."""
        parts = self.layout.split(batch)
        encoders = self.leaves._modules.values()
        features = []
        graphs = []
        for position, encoder in zip(self._positions, encoders):
            encoded = encoder(parts[position])
            if isinstance(encoded, tuple):  # Only a graph's encoder returns more than features.
                graph_features, nodes_and_offsets = encoded
                features.append(graph_features)
                graphs.append(nodes_and_offsets)
            else:
                features.append(encoded)
        joined = features[0] if len(features) == 1 else torch.cat(features, 1)  # `cat` would copy even one.
        only_graph = graphs[0] if len(graphs) == 1 else None
        return joined, only_graph


def _encoder_for(leaf: Leaf, picture: Picture | None, settings: NetworkParameters) -> Any:
    space = leaf.space
    if isinstance(space, spaces.Box) and picture:
        return Convolved(space, picture)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return Flat(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Embedded(space)
    if isinstance(space, spaces.Sequence):
        return Pooled(space, leaf.name, settings)
    if isinstance(space, spaces.Graph):
        with needed("torch", "Graph"):  # torch-geometric takes seconds to import.
            from vecrt.learning.networks.graphs import MessagePassing

        edges = None if space.edge_space is None else Joined(space.edge_space, f"{leaf.name}.edges", settings)
        nodes = Joined(space.node_space, f"{leaf.name}.nodes", settings)
        return MessagePassing(nodes, edges, settings.graph_layers, WIDTH)
    raise TypeError(f"{leaf.name} is a {type(space).__name__}, which has no encoder")
