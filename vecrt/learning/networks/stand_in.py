"""A small policy's work, for timing envs beside it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import nn

from vecrt.batching.layout import Layout

_WIDTH = 256


def stand_in(space: Space[Any], rows: int) -> Callable[[Any], Any]:
    """A 256 x 256 perceptron on the first numbers of each observation, with torch's threads as they are."""
    layout = Layout(space)
    inputs = np.zeros((rows, _WIDTH), np.float32)
    position = layout.leaves.index(layout.fixed[0]) if layout.fixed else None
    width = min(_WIDTH, int(np.prod(layout.fixed[0].shape))) if layout.fixed else 1
    network = nn.Sequential(
        nn.Linear(width, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, 4)
    )

    def forward(observations: Any) -> Any:
        if position is not None:
            inputs[:, :width] = layout.split(observations)[position].reshape(rows, -1)[:, :width]
        with torch.inference_mode():
            return network(torch.from_numpy(inputs[:, :width])).numpy()

    return forward
