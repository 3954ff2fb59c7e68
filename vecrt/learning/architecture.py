"""The interface between algorithms and networks. NumPy goes in and out, unless a network asks for more."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Space

from vecrt.batching.layout import Layout
from vecrt.learning.parameters import AgentParameters
from vecrt.learning.storage import Storage


@dataclass(frozen=True)
class SpacesDefinition:
    """The spaces of one env.

    Attributes:
        observation: Its observation space.
        action: Its action space.
    """

    observation: Space[Any]
    action: Space[Any]

    @property
    def has_real_actions(self) -> bool:
        """Whether any part of the action is a Box."""
        return any(isinstance(leaf.space, Box) for leaf in Layout(self.action).leaves)


class Inputs(NamedTuple):
    """What a network gets in place of a bare batch of observations, if it has memory or is a critic.

    Attributes:
        observations: A batch.
        states: For memory. With `lengths`, the first state of each sequence. Without, each row has a state
            and takes one step.
        lengths: If given, the rows are sequences of these lengths, one after another.
        actions: For a critic, the action of each row.
    """

    observations: Any
    states: np.ndarray | None = None
    lengths: np.ndarray | None = None
    actions: np.ndarray | None = None


class PPOTargets(NamedTuple):
    """What PPO's loss needs, with one row per transition.

    Attributes:
        actions: Flat actions: first the choices, counted from 0, then the real numbers, not yet scaled.
        log_probs: The log-probability that each action had when it was taken.
        advantages: How much better each action was than the predicted value.
        returns: What the predicted values should become.
        masks: Shaped like the logits, and true where an action is legal. None if all are.
    """

    actions: np.ndarray
    log_probs: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    masks: np.ndarray | None = None


class DQNTargets(NamedTuple):
    """What DQN's loss needs: the Q-value of each row's action should become its return.

    Attributes:
        actions: The action of each row, counted from 0.
        returns: The discounted rewards, plus the target network's value of what followed.
    """

    actions: np.ndarray
    returns: np.ndarray


class CriticTargets(NamedTuple):
    """What the loss of SAC's critic needs.

    Attributes:
        returns: What both Q-values of each row should become.
    """

    returns: np.ndarray


class ActorTargets(NamedTuple):
    """What the loss of SAC's actor needs. That loss is temperature x log p(action) - slopes . action.

    Attributes:
        noise: Standard normal numbers. The action is tanh(means + exp(log_stds) x noise).
        slopes: The gradient of the critic's lowest Q-value by that action.
        temperature: The weight of the entropy.
    """

    noise: np.ndarray
    slopes: np.ndarray
    temperature: Any


class Losses(NamedTuple):
    """The result of one gradient step. The losses are means over its batch.

    Attributes:
        total: The loss that was minimized.
        losses: Its parts, by name.
        gradient_norm: The norm of the gradient before clipping.
        extras: Other numbers for the metrics, such as the entropy.
    """

    total: Any
    losses: dict[str, Any]
    gradient_norm: Any
    extras: dict[str, Any]


Step = Callable[..., Losses]  # One gradient step.


class Architecture(ABC):
    """A network with its optimizer. The algorithm's `heads` say what it predicts, and the targets which loss.

    `name` is the network's and the copy's, such as "main/online", "main/global" or "critic/target".
    Call `get_model()` before any other method. `check_architecture` tests an implementation.
    """

    accumulated_gradients: list[np.ndarray]

    def __init__(self, agent_parameters: AgentParameters, spaces: SpacesDefinition, name: str = "") -> None:
        self.ap = agent_parameters = agent_parameters.with_learning_rates(spaces.has_real_actions)
        self.spaces = spaces
        self.name = name
        self.network_wrapper_name = name.partition("/")[0] or "main"
        self.full_name = f"{agent_parameters.full_name_id}/{name}"
        if self.network_wrapper_name not in agent_parameters.network_wrappers:
            known = list(agent_parameters.network_wrappers)
            raise ValueError(f"{name!r} names no network of `network_wrappers`, which has {known}")
        self.network_parameters = agent_parameters.network_wrappers[self.network_wrapper_name]
        self.batch_size = self.network_parameters.batch_size
        self.learning_rate: Any = self.network_parameters.learning_rate
        self.optimizer: Any = None
        # The named values, which the loss and the optimizer read at each use.
        self.variables: dict[str, Any] = {"learning_rate": self.learning_rate}
        for key in ("clip_range", "entropy_coefficient", "value_coefficient"):
            if hasattr(agent_parameters.algorithm, key):
                self.variables[key] = getattr(agent_parameters.algorithm, key)

    @abstractmethod
    def get_model(self) -> list[np.ndarray]:
        """Build the network and the optimizer, unless they are built, and return the weights."""

    @abstractmethod
    def predict(self, inputs: Any) -> dict[str, np.ndarray]:
        """Return the outputs for a batch of observations or for `Inputs`, one row each.

        The head "policy" gives "values", "logits" for an action's choices, side by side, and "means" and
        "log_stds" for its real numbers. "actor" gives the last two. "q_values" gives one for each action,
        and "critic" two for the row's own. One step with memory adds "states". Masks are not applied here.
        """

    def get_initial_state(self) -> np.ndarray:
        """For `memory`: return the state with which an episode begins, as a flat array."""
        raise TypeError(f"{type(self).__name__} has no memory: it needs `get_initial_state`")

    def get_action_gradients(self, inputs: Inputs) -> np.ndarray:
        """For a critic: return the gradient of each row's lowest Q-value by that row's action."""
        raise TypeError(f"{type(self).__name__} cannot be a critic: it needs `get_action_gradients`")

    @abstractmethod
    def accumulate_gradients(self, inputs: Any, targets: Any) -> Losses:
        """Clip the gradients of the batch's mean loss, and add them to `accumulated_gradients`."""

    @abstractmethod
    def reset_accumulated_gradients(self) -> None:
        """Set `accumulated_gradients` to zero."""

    @abstractmethod
    def apply_gradients(self, gradients: Sequence[np.ndarray], scaler: float = 1.0) -> None:
        """Take one optimizer step on `gradients` x `scaler`. Nothing is reset, nor the argument changed."""

    def apply_and_reset_gradients(self, gradients: Sequence[np.ndarray], scaler: float = 1.0) -> None:
        """Call `apply_gradients`, and then set `accumulated_gradients` to zero."""
        self.apply_gradients(gradients, scaler)
        self.reset_accumulated_gradients()

    def train_on_batch(self, inputs: Any, targets: Any) -> Losses:
        """Take one gradient step: accumulate the batch's gradients, apply them, and reset them."""
        losses = self.accumulate_gradients(inputs, targets)
        self.apply_and_reset_gradients(self.accumulated_gradients)
        return losses

    @abstractmethod
    def get_weights(self) -> list[np.ndarray]:
        """Return a copy of each array of weights."""

    @abstractmethod
    def set_weights(self, weights: Sequence[np.ndarray], rate: float = 1.0) -> None:
        """Set each weight to rate x given + (1 - rate) x old. Rate 1 is a plain assignment."""

    def get_variable_value(self, name: str) -> Any:
        """Return a named value: "learning_rate", and for PPO "clip_range" and the two coefficients."""
        if name not in self.variables:
            raise KeyError(f"there is no variable {name!r}; there are {list(self.variables)}")
        return self.variables[name]

    def set_variable_value(self, name: str | Callable[[Any], Any], value: Any) -> None:
        """Set a named value. A function in place of the name is called with `value`."""
        if callable(name):
            name(value)
            return
        self.get_variable_value(name)  # Raises for an unknown name.
        self.variables[name] = value
        self.learning_rate = self.variables["learning_rate"]

    def get_optimizer_state(self) -> dict[str, np.ndarray]:
        """Return copies of what a run folder must keep for the optimizer. By default there is nothing."""
        return {}

    def set_optimizer_state(self, state: dict[str, np.ndarray]) -> None:  # noqa: B027
        """Take back what `get_optimizer_state` returned."""

    def process_settings(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that `train` holds while it runs, for settings of the whole process."""
        return contextlib.nullcontext()

    # With the following, samples stay in the network's own arrays. By default those are NumPy's.

    def get_storage(self) -> Storage:
        """Return the `Storage` that makes this network's own arrays."""
        return Storage()

    def predict_stored(self, inputs: Any) -> dict[str, Any]:
        """Like `predict`, with the storage's arrays in and out."""
        return self.predict(inputs)

    def get_stored_action_gradients(self, inputs: Inputs) -> Any:
        """Like `get_action_gradients`, with the storage's arrays in and out."""
        return self.get_action_gradients(inputs)

    def train_on_stored(self, inputs: Any, targets: Any) -> Losses:
        """Like `train_on_batch`, on the storage's arrays. The result's numbers may be such arrays too."""
        return self.train_on_batch(inputs, targets)

    def follow(self, other: "Architecture", rate: float) -> None:
        """For a target network: move the weights to those of `other` by `rate`."""
        self.set_weights(other.get_weights(), rate)

    def capture(self, step: Step, networks: Sequence["Architecture"], state: Sequence[Any] = ()) -> Step:
        """Return a function that does what `step` does, and may be faster for arguments of the same shapes.

        `step` takes stored arrays, and changes nothing but `networks` and the stored arrays in `state`.
        """
        return step


ArchitectureFactory = Callable[[AgentParameters, SpacesDefinition, str], Architecture]
