"""A GRU or an LSTM between the encoder and the heads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vecrt.learning.networks.tensors import as_tensor


class Recurrent(nn.Module):
    """A state is one row of `width` numbers: for an LSTM, its output and its cell side by side."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self._is_lstm = kind == "lstm"
        self.layer: Any = (nn.LSTM if self._is_lstm else nn.GRU)(inputs, size)
        self.width = 2 * size if self._is_lstm else size

    def step(self, features: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each row takes one step. Returns the outputs and the new states."""
        layer = self.layer
        weights = layer.weight_ih_l0, layer.weight_hh_l0, layer.bias_ih_l0, layer.bias_hh_l0
        if not self._is_lstm:
            states = torch.gru_cell(features, states, *weights)
            return states, states
        pair = torch.lstm_cell(features, states.chunk(2, 1), *weights)
        return pair[0], torch.cat(pair, 1)

    def forward(self, features: Tensor, states: Tensor, lengths: np.ndarray) -> Tensor:
        """The rows are sequences of these `lengths`, one after another. Only this layer sees padding."""
        count = len(lengths)
        longest = int(lengths.max())
        times = np.arange(len(features)) - (lengths.cumsum() - lengths).repeat(lengths)
        places = as_tensor(times * count + np.arange(count).repeat(lengths), features.device)
        padded = features.new_zeros(longest * count, features.shape[1]).index_copy(0, places, features)
        first = (
            tuple(each.contiguous() for each in states[None].chunk(2, 2)) if self._is_lstm else states[None]
        )
        outputs, _ = self.layer(padded.view(longest, count, -1), first)
        return outputs.flatten(0, 1).index_select(0, places)
