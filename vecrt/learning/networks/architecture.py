"""`Architecture` in PyTorch."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from vecrt.batching.arrays import map_tree
from vecrt.batching.concatenation import stack
from vecrt.batching.layout import Layout
from vecrt.learning import losses
from vecrt.learning.agents.actions import Actions
from vecrt.learning.architecture import Architecture, Inputs, Losses, Step
from vecrt.learning.networks.capturing import CapturedStep
from vecrt.learning.networks.encoders import Joined
from vecrt.learning.networks.model import Model
from vecrt.learning.networks.optimizer import take_step
from vecrt.learning.networks.tensors import TensorStorage, as_tensor, to_tensors
from vecrt.learning.pictures import find_pictures
from vecrt.learning.storage import Storage

# A subclass that overrides one of these expects it to be called, and with NumPy's arrays.
_NUMPY_METHODS = (
    *("predict", "get_action_gradients", "accumulate_gradients", "reset_accumulated_gradients"),
    *("apply_gradients", "apply_and_reset_gradients", "train_on_batch", "get_weights", "set_weights"),
)
_SMALL = 128 * 100_000  # Rows in a batch, times parameters.


class TorchArchitecture(Architecture):
    """An encoder that is built from the observation space, with heads for the actions, trained by Adam.

    Attributes:
        model: The `torch.nn.Module`. Its trained parameters are views of one flat tensor, so that
            clipping and an optimizer step take one operation each, whatever the number of layers.
        choice_sizes: The number of values of each choice in an action.
    """

    def build_encoder(self) -> nn.Module:
        """Override to supply your own module, which returns a (batch, features) tensor.

        It gets the batch nested as the space is, with tensors for arrays and a torch-geometric `Batch` for
        graphs. For `node_actions` it returns `features, (node_features, graphs.ptr)`.
        """
        settings = self.network_parameters
        pictures = find_pictures(Layout(self.spaces.observation), settings)
        return Joined(self.spaces.observation, "observation", settings, pictures)

    def build_model(self) -> nn.Module:
        """The encoder with its heads. Override it to add modules, which are then trained and saved too.

        The model's `feature_size` is the width of what its heads get.
        """
        actions = Actions(self.spaces.action)
        heads = self.ap.algorithm.heads
        head = heads.get(self.network_wrapper_name, heads["main"])
        if self.network_parameters.node_actions and not isinstance(self.spaces.action, spaces.Discrete):
            raise ValueError(f"`node_actions` needs Discrete actions, got {self.spaces.action}")
        encoder = self.build_encoder()
        space = copy.deepcopy(self.spaces.observation)  # Sampling must not move the user's generator.
        example = stack(self._layout, [space.sample(), space.sample()], packed=True)
        example = to_tensors(self._layout, example, torch.device("cpu"))
        return Model(encoder, example, head, actions, self.network_parameters)

    def loss(self, outputs: dict[str, Any], targets: Any) -> losses.Result:
        """Return the total of a batch, and its parts by name, which go into the metrics.

        `outputs` has those of `predict` as tensors, the "features" that the heads got, and the normalized
        "observations". The fields of `targets` are tensors too, and say which loss this is.
        """
        if hasattr(targets, "advantages"):
            return losses.ppo_loss(outputs, targets, self.choice_sizes, self.variables)
        if hasattr(targets, "slopes"):
            return losses.actor_loss(outputs, targets)
        if hasattr(targets, "returns") and hasattr(targets, "actions"):
            return losses.dqn_loss(outputs, targets)
        if hasattr(targets, "returns"):
            return losses.critic_loss(outputs, targets)
        raise TypeError(f"there is no loss for targets with the fields {targets._fields}: override `loss`")

    def get_model(self) -> list[np.ndarray]:
        if self.optimizer is None:
            self._layout = Layout(self.spaces.observation)
            self.choice_sizes = Actions(self.spaces.action).sizes
            self.device = self._choose_device()
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.ap.seed)
                self.model: Any = self.build_model().to(self.device)
            self._flatten_parameters()
            self._build_optimizer()
            self._takes_numpy = self._overrides(*_NUMPY_METHODS)
        return self.get_weights()

    def _flatten_parameters(self) -> None:
        self._trained = [tensor for tensor in self.model.parameters() if tensor.requires_grad]
        self._flat = torch.cat([tensor.detach().reshape(-1) for tensor in self._trained])
        for tensor, view in zip(self._trained, self._views(self._flat)):
            tensor.data = view
        self._accumulated = torch.zeros_like(self._flat)
        named = list(self.model.state_dict(keep_vars=True).values())
        self._weights = [tensor.detach() for tensor in named]
        # A layer that is used twice has two names.
        first_places: dict[int, int] = {}
        for place, tensor in enumerate(named):
            first_places.setdefault(id(tensor), place)
        self._distinct = sorted(first_places.values())
        untrained = first_places.keys() - set(map(id, self._trained))
        self._untrained = [self._weights[place] for place in self._distinct if id(named[place]) in untrained]

    def _build_optimizer(self) -> None:
        """Its state and, on a GPU, its rate are tensors that stay in place, as a captured step needs."""
        is_cuda = self.device.type == "cuda"
        rate: Any = torch.tensor(self.learning_rate, device=self.device) if is_cuda else self.learning_rate
        self.optimizer = torch.optim.Adam([self._flat], rate, eps=1e-5, fused=True, capturable=is_cuda)
        self.optimizer.state[self._flat] = {
            "step": torch.zeros((), device=self.device),
            "exp_avg": torch.zeros_like(self._flat),
            "exp_avg_sq": torch.zeros_like(self._flat),
        }
        self._rate = self.learning_rate

    def _is_heavy(self) -> bool:
        has_graphs = any(isinstance(leaf.space, spaces.Graph) for leaf in self._layout.leaves)
        return has_graphs or any(find_pictures(self._layout, self.network_parameters))

    def _overrides(self, *names: str) -> bool:
        return any(
            name in vars(self) or getattr(type(self), name) is not getattr(TorchArchitecture, name)
            for name in names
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

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split([tensor.numel() for tensor in self._trained])
        return [part.view_as(tensor) for part, tensor in zip(parts, self._trained)]

    def _forward(self, inputs: Any, training: bool) -> dict[str, Any]:
        if self.model.training != training:
            self.model.train(training)
        if not isinstance(inputs, Inputs):
            observations = to_tensors(self._layout, inputs, self.device)
            outputs = self.model(observations)
        else:
            states, actions = map(self._as_tensor, (inputs.states, inputs.actions))
            observations = to_tensors(self._layout, inputs.observations, self.device)
            outputs = self.model(observations, states, inputs.lengths, actions)
        if training:
            outputs["observations"] = observations
        else:
            outputs.pop("features", None)
        return outputs

    def _as_tensor(self, array: Any) -> Any:
        return array if array is None or isinstance(array, torch.Tensor) else as_tensor(array, self.device)

    def get_initial_state(self) -> np.ndarray:
        if self.model.memory is None:
            return super().get_initial_state()
        return np.zeros(self.model.memory.width, np.float32)

    def predict(self, inputs: Any) -> dict[str, np.ndarray]:
        with torch.inference_mode():
            outputs = self._forward(inputs, training=False)
        return {name: tensor.numpy(force=True).copy() for name, tensor in outputs.items()}

    def get_action_gradients(self, inputs: Inputs) -> np.ndarray:
        return self._action_gradients(inputs).numpy(force=True)

    def _action_gradients(self, inputs: Inputs) -> torch.Tensor:
        actions = self._as_tensor(inputs.actions).detach().requires_grad_()
        values = self._forward(inputs._replace(actions=actions), training=False)["q_values"]
        return torch.autograd.grad(values.amin(1).sum(), actions)[0]

    @property
    def accumulated_gradients(self) -> list[np.ndarray]:  # type: ignore[override]
        """Copies, one for each trained parameter."""
        return [view.numpy() for view in self._views(self._accumulated.to("cpu", copy=True))]

    def _clipped_gradient(self, inputs: Any, targets: Any) -> tuple[torch.Tensor, Losses]:
        """Return the flat gradient of the batch's loss, and the losses. Nothing is read from the device."""
        outputs = self._forward(inputs, training=True)
        result = self.loss(outputs, targets._make(map(self._as_tensor, targets)))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError(f"`loss` must return the total and a dict of its parts, got {result!r:.80}")
        total, parts = result
        gradients = torch.autograd.grad(total, self._trained, materialize_grads=True)
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
        norm = torch.linalg.vector_norm(flat)
        limit = self.network_parameters.max_grad_norm
        if limit is not None:
            flat.div_((norm / limit).clamp_(min=1))  # With no `if` on the norm, which would read the device.
        found = Losses(total=total.detach(), losses={}, gradient_norm=norm, extras={})
        for name, part in parts.items():
            number = part.detach() if isinstance(part, torch.Tensor) else part
            if getattr(number, "ndim", 0):
                raise ValueError(f"the part {name!r} of the loss must be one number, such as its mean")
            if name.endswith("_loss"):
                found.losses[name] = number
            else:
                found.extras[name] = number
        return flat, found

    def accumulate_gradients(self, inputs: Any, targets: Any) -> Losses:
        gradient, found = self._clipped_gradient(inputs, targets)
        self._accumulated.add_(gradient)
        return map_tree(float, found)

    def reset_accumulated_gradients(self) -> None:
        self._accumulated.zero_()

    def apply_gradients(self, gradients: Sequence[np.ndarray], scaler: float = 1.0) -> None:
        _check_shapes("gradients", gradients, self._trained)
        flat = np.concatenate([np.ravel(gradient) for gradient in gradients])
        self._step(as_tensor(flat, self.device).to(self._flat.dtype) * scaler)

    def _step(self, gradient: torch.Tensor) -> None:
        self._update_rate()
        self._flat.grad = gradient
        take_step(self.optimizer)

    def _update_rate(self) -> None:
        group = self.optimizer.param_groups[0]
        rate = self.variables["learning_rate"]
        if not isinstance(group["lr"], torch.Tensor):
            group["lr"] = rate
        elif rate != self._rate:
            group["lr"].fill_(rate)
        self._rate = rate

    def get_weights(self) -> list[np.ndarray]:
        return [tensor.to("cpu", copy=True).numpy() for tensor in self._weights]

    def set_weights(self, weights: Sequence[np.ndarray], rate: float = 1.0) -> None:
        _check_shapes("weights", weights, self._weights)
        for place in self._distinct:
            own = self._weights[place]
            _move(own, torch.tensor(weights[place], dtype=own.dtype, device=self.device), rate)

    def get_optimizer_state(self) -> dict[str, np.ndarray]:
        state = self.optimizer.state.get(self._flat, {})
        return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in state.items()}

    def set_optimizer_state(self, state: dict[str, np.ndarray]) -> None:
        own = self.optimizer.state[self._flat]
        for name in own.keys() - state.keys():
            own[name].zero_()
        for name, array in state.items():
            given = torch.tensor(array, device=self.device)
            own.setdefault(name, given).copy_(given)

    def get_storage(self) -> Storage:
        return Storage() if self._takes_numpy else TensorStorage(self.device)

    def predict_stored(self, inputs: Any) -> dict[str, Any]:
        if self._takes_numpy:
            return self.predict(inputs)
        with torch.no_grad():
            return self._forward(inputs, training=False)

    def get_stored_action_gradients(self, inputs: Inputs) -> Any:
        return self.get_action_gradients(inputs) if self._takes_numpy else self._action_gradients(inputs)

    def train_on_stored(self, inputs: Any, targets: Any) -> Losses:
        if self._takes_numpy:
            return self.train_on_batch(inputs, targets)
        gradient, found = self._clipped_gradient(inputs, targets)
        self._step(gradient)
        return found

    def follow(self, other: Architecture, rate: float) -> None:
        if self._takes_numpy or not isinstance(other, TorchArchitecture):
            return super().follow(other, rate)
        for own, given in zip([self._flat, *self._untrained], [other._flat, *other._untrained]):
            _move(own, given, rate)

    def capture(self, step: Step, networks: Sequence[Architecture], state: Sequence[Any] = ()) -> Step:
        own = [each for each in networks if isinstance(each, TorchArchitecture) and each._can_be_captured()]
        if len(own) < len(networks):
            return step

        def prepare() -> Any:
            for network in own:
                network._update_rate()
            return tuple(
                value
                for network in own
                for name, value in network.variables.items()
                if name != "learning_rate"
            )

        for network in own:
            state = [
                *state,
                network._flat,
                *network._untrained,
                *network.optimizer.state[network._flat].values(),
            ]
        return CapturedStep(step, state, prepare)

    def _can_be_captured(self) -> bool:
        """A graph runs no Python, so a loss or a hook of the user's would see only the first step."""
        is_fixed = not self._layout.ragged and not self.network_parameters.memory
        has_hooks = any(
            module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
            for module in self.model.modules()
        )
        is_customized = has_hooks or self._overrides("loss", "train_on_stored", *_NUMPY_METHODS)
        return (
            self.device.type == "cuda"
            and is_fixed
            and not is_customized
            and type(self.optimizer) is torch.optim.Adam
        )


def _move(own: torch.Tensor, given: torch.Tensor, rate: float) -> None:
    if rate == 1 or not own.is_floating_point():
        own.copy_(given)
    else:
        own.lerp_(given, rate)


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
