"""`Architecture` in PyTorch."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from vecrt.batching.concatenation import stack
from vecrt.batching.layout import Layout
from vecrt.learning.agents.actions import Actions
from vecrt.learning.agents.normalization import is_image
from vecrt.learning.architecture import Architecture, Inputs, Losses
from vecrt.learning.networks.encoders import Joined
from vecrt.learning.networks.losses import loss_for
from vecrt.learning.networks.model import Model
from vecrt.learning.networks.tensors import as_tensor, to_tensors

_SMALL = 128 * 100_000  # Rows in a batch, times parameters.


class TorchArchitecture(Architecture):
    """An encoder that is built from the observation space, with heads for the actions, trained by Adam.

    Attributes:
        model: The `torch.nn.Module`. Its trained parameters are views of one flat tensor, so that
            clipping and an optimizer step take one operation each, whatever the number of layers.
    """

    def build_encoder(self) -> nn.Module:
        """Override to supply your own module, which returns a (batch, features) tensor.

        It gets the batch nested as the space is, with tensors for arrays and a torch-geometric `Batch` for
        graphs. For `node_actions` it returns `features, (node_features, graphs.ptr)`.
        """
        settings = self.network_parameters
        return Joined(self.spaces.observation, "observation", settings.graph_layers, settings.ignore)

    def get_model(self) -> list[np.ndarray]:
        if self.optimizer is None:
            self._layout = Layout(self.spaces.observation)
            self.device = self._choose_device()
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.ap.seed)
                self.model = self._build_model().to(self.device)
            self._trained = [tensor for tensor in self.model.parameters() if tensor.requires_grad]
            self._flat = torch.cat([tensor.detach().reshape(-1) for tensor in self._trained])
            for tensor, view in zip(self._trained, self._views(self._flat)):
                tensor.data = view
            self._weights = list(self.model.state_dict().values())
            self._accumulated = torch.zeros_like(self._flat)
            self.optimizer = torch.optim.Adam([self._flat], self.learning_rate, eps=1e-5, fused=True)
        return self.get_weights()

    def _is_heavy(self) -> bool:
        return any(
            is_image(leaf.space) or isinstance(leaf.space, spaces.Graph) for leaf in self._layout.leaves
        )

    @contextlib.contextmanager
    def process_settings(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        if not self._is_heavy() and self.batch_size * len(self._flat) < _SMALL:
            torch.set_num_threads(1)  # Others would gain nothing, and spin on the workers' cores.
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def _choose_device(self) -> torch.device:
        name = self.network_parameters.device
        if name == "auto":  # A small perceptron runs faster where its inputs are.
            name = "cuda" if self._is_heavy() and torch.cuda.is_available() else "cpu"
        if name.startswith("cuda") and not torch.cuda.is_available():
            raise ValueError(f"`device` is {name!r}, but torch finds no CUDA device")
        return torch.device(name)

    def _build_model(self) -> Model:
        actions, heads = Actions(self.spaces.action), self.ap.algorithm.heads
        self._sizes, head = actions.sizes, heads.get(self.network_wrapper_name, heads["main"])
        if self.network_parameters.node_actions and not isinstance(self.spaces.action, spaces.Discrete):
            raise ValueError(f"`node_actions` needs Discrete actions, got {self.spaces.action}")
        encoder = self.build_encoder()
        space = copy.deepcopy(self.spaces.observation)  # Sampling must not move the user's generator.
        example = stack(self._layout, [space.sample(), space.sample()], packed=True)
        example = to_tensors(self._layout, example, torch.device("cpu"))
        return Model(encoder, example, head, actions, self.network_parameters)

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split([tensor.numel() for tensor in self._trained])
        return [part.view_as(tensor) for part, tensor in zip(parts, self._trained)]

    def _forward(self, inputs: Any, training: bool) -> dict[str, torch.Tensor]:
        if self.model.training != training:
            self.model.train(training)
        if not isinstance(inputs, Inputs):
            return self.model(to_tensors(self._layout, inputs, self.device))
        states, actions = map(self._as_tensor, (inputs.states, inputs.actions))
        observations = to_tensors(self._layout, inputs.observations, self.device)
        return self.model(observations, states, inputs.lengths, actions)

    def _as_tensor(self, array: Any) -> Any:
        return array if array is None or torch.is_tensor(array) else as_tensor(array, self.device)

    def get_initial_state(self) -> np.ndarray:
        if self.model.memory is None:
            return super().get_initial_state()
        return np.zeros(self.model.memory.width, np.float32)

    def get_action_gradients(self, inputs: Inputs) -> np.ndarray:
        actions = self._as_tensor(inputs.actions).requires_grad_()
        values = self._forward(inputs._replace(actions=actions), training=False)["q_values"]
        return torch.autograd.grad(values.amin(1).sum(), actions)[0].numpy(force=True)

    def predict(self, inputs: Any) -> dict[str, np.ndarray]:
        with torch.inference_mode():
            outputs = self._forward(inputs, training=False)
        return {name: tensor.numpy(force=True).copy() for name, tensor in outputs.items()}

    @property
    def accumulated_gradients(self) -> list[np.ndarray]:  # type: ignore[override]
        """Copies, one for each trained parameter."""
        return [view.numpy() for view in self._views(self._accumulated.to("cpu", copy=True))]

    def accumulate_gradients(self, inputs: Any, targets: Any) -> Losses:
        outputs = self._forward(inputs, training=True)
        targets = targets._make(map(self._as_tensor, targets))
        total, parts, extras = loss_for(targets)(outputs, targets, self._sizes, self.variables)
        gradients = torch.autograd.grad(total, self._trained, materialize_grads=True)
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
        norm, limit = torch.linalg.vector_norm(flat).item(), self.network_parameters.max_grad_norm
        self._accumulated.add_(flat, alpha=limit / norm if limit is not None and norm > limit else 1.0)
        return Losses(total.item(), _numbers(parts), norm, _numbers(extras))

    def reset_accumulated_gradients(self) -> None:
        self._accumulated.zero_()

    def apply_gradients(self, gradients: Sequence[np.ndarray], scaler: float = 1.0) -> None:
        _check_shapes("gradients", gradients, self._trained)
        flat = np.concatenate([np.ravel(gradient) for gradient in gradients])
        self._step(as_tensor(flat, self.device).to(self._flat.dtype) * scaler)

    def train_on_batch(self, inputs: Any, targets: Any) -> Losses:
        result = self.accumulate_gradients(inputs, targets)
        self._step(self._accumulated)  # The gradients never leave the device.
        self.reset_accumulated_gradients()
        return result

    def _step(self, gradient: torch.Tensor) -> None:
        self.optimizer.param_groups[0]["lr"] = self.variables["learning_rate"]
        self._flat.grad = gradient
        self.optimizer.step()

    def get_weights(self) -> list[np.ndarray]:
        return [tensor.to("cpu", copy=True).numpy() for tensor in self._weights]

    def set_weights(self, weights: Sequence[np.ndarray], rate: float = 1.0) -> None:
        _check_shapes("weights", weights, self._weights)
        for own, array in zip(self._weights, weights):
            given = torch.tensor(array, dtype=own.dtype, device=self.device)
            if rate == 1 or not own.is_floating_point():
                own.copy_(given)
            else:
                own.lerp_(given, rate)

    def get_optimizer_state(self) -> dict[str, np.ndarray]:
        state = self.optimizer.state.get(self._flat, {})
        return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in state.items()}

    def set_optimizer_state(self, state: dict[str, np.ndarray]) -> None:
        tensors = {0: {name: torch.tensor(array) for name, array in state.items()}} if state else {}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": tensors})


def _numbers(tensors: dict[str, torch.Tensor]) -> dict[str, float]:
    return {name: tensor.item() for name, tensor in tensors.items()}


def _check_shapes(what: str, arrays: Sequence[np.ndarray], tensors: Sequence[torch.Tensor]) -> None:
    if len(arrays) != len(tensors):
        raise ValueError(
            f"these {what} are for another network: expected {len(tensors)} arrays, got {len(arrays)}"
        )
    for index, (array, tensor) in enumerate(zip(arrays, tensors)):
        if np.shape(array) != tensor.shape:
            raise ValueError(
                f"these {what} are for another network: expected array {index} to have the shape "
                f"{tuple(tensor.shape)}, got {np.shape(array)}"
            )
