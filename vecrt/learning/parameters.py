"""Hyperparameters. Their names are unique across the classes, so that one flat dict can set them."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Head = Literal["policy", "q_values", "actor", "critic"]  # `Architecture.predict` says what each returns.


def _check(parameters: Any, names: str, low: float, high: float = math.inf, above: bool = False) -> None:
    for name in names.split():
        value = getattr(parameters, name)
        if value == math.inf:
            raise ValueError(f"`{name}` must be finite, got {value!r}")
        if value is not None and not (low <= value <= high and (value > low or not above)):
            wanted = (
                f"from {low} to {high}" if high < math.inf else f"{'above' if above else 'at least'} {low}"
            )
            raise ValueError(f"`{name}` must be {wanted}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class NetworkParameters:
    """One network and its optimizer.

    Attributes:
        batch_size: Transitions in one gradient step.
        learning_rate: Adam's, at the start.
        max_grad_norm: Gradients are clipped to this norm. None does not clip.
        hidden_sizes: The layers between the encoder and each head.
        activation: That of those layers.
        graph_layers: Rounds of message passing.
        memory: A recurrent layer of `memory_size` units after the encoder, for PPO.
        node_actions: A Discrete action picks a node of the observation's graph, with one logit per node.
        ignore: Parts of the observation to leave out, as paths such as "mission" or "arm.0".
        device: A torch device, or "auto" for CUDA where there is one and the encoder has images or graphs.
    """

    batch_size: int = 128
    learning_rate: float = 1e-3
    max_grad_norm: float | None = 0.5
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Literal["tanh", "relu"] = "tanh"
    graph_layers: int = 3
    memory: Literal["gru", "lstm"] | None = None
    memory_size: int = 64
    node_actions: bool = False
    ignore: tuple[str, ...] = ()
    device: str = "auto"

    def __post_init__(self) -> None:
        _check(self, "batch_size graph_layers memory_size", 1)
        if self.memory not in (None, "gru", "lstm"):
            raise ValueError(f"`memory` must be 'gru', 'lstm' or None, got {self.memory!r}")
        _check(self, "learning_rate max_grad_norm", 0, above=True)
        if any(size < 1 for size in self.hidden_sizes):
            raise ValueError(f"`hidden_sizes` must all be at least 1, got {self.hidden_sizes}")


@dataclass(frozen=True, kw_only=True)
class PPOParameters:
    """Proximal policy optimization.

    Attributes:
        rollout_steps: Steps of each env between updates.
        epochs: Passes over each rollout.
        sequence_length: With memory, the most steps that a gradient goes back through.
        anneal: The learning rate falls in a line to zero at the last step.
        normalize_observations: Scale Boxes that are not images by their running mean and deviation.
        normalize_rewards: Divide rewards by the running deviation of the discounted return.
    """

    heads: ClassVar[dict[str, Head]] = {"main": "policy"}
    network_defaults: ClassVar[dict[str, Any]] = {}

    rollout_steps: int = 128
    epochs: int = 10
    sequence_length: int = 16
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_range: float = 0.2
    entropy_coefficient: float = 0.0
    value_coefficient: float = 0.5
    anneal: bool = True
    normalize_observations: bool = True
    normalize_rewards: bool = True

    def __post_init__(self) -> None:
        _check(self, "rollout_steps epochs sequence_length", 1)
        _check(self, "gamma gae_lambda", 0, 1)
        _check(self, "clip_range", 0, above=True)
        _check(self, "entropy_coefficient value_coefficient", 0)


@dataclass(frozen=True, kw_only=True)
class DQNParameters:
    """Double Q-learning with multi-step returns.

    Attributes:
        rollout_steps: Steps of each env between updates.
        return_steps: Rewards that are summed before the target network's value is added.
        buffer_size: Transitions that are kept for replay.
        learning_starts: Transitions that are collected before the first update, or half the buffer if
            that is less. It holds again after a resume, which starts with an empty buffer.
        updates_per_step: Gradient steps for each transition collected.
        target_rate: How far the target moves to the online copy with each gradient step.
        exploration_fraction: The part of the run over which epsilon falls from 1 to `final_epsilon`.
    """

    heads: ClassVar[dict[str, Head]] = {"main": "q_values"}
    network_defaults: ClassVar[dict[str, Any]] = {}

    rollout_steps: int = 16
    gamma: float = 0.99
    return_steps: int = 3
    buffer_size: int = 100_000
    learning_starts: int = 1000
    updates_per_step: float = 0.25
    target_rate: float = 0.01
    exploration_fraction: float = 0.15
    final_epsilon: float = 0.05
    anneal: bool = True
    normalize_observations: bool = True

    def __post_init__(self) -> None:
        _check_replay(self)
        _check(self, "exploration_fraction final_epsilon", 0, 1)


@dataclass(frozen=True, kw_only=True)
class SACParameters:
    """Soft actor-critic. The fields that `DQNParameters` has too mean the same.

    Attributes:
        temperature: The weight of the entropy, at the start.
        target_entropy: What the temperature steers to. By default minus the size of an action.
    """

    heads: ClassVar[dict[str, Head]] = {"main": "actor", "critic": "critic"}
    network_defaults: ClassVar[dict[str, Any]] = {
        "batch_size": 256,
        "max_grad_norm": None,
        "hidden_sizes": (256, 256),
        "activation": "relu",
    }

    rollout_steps: int = 4
    gamma: float = 0.99
    return_steps: int = 1
    buffer_size: int = 1_000_000
    learning_starts: int = 1000
    updates_per_step: float = 1.0
    target_rate: float = 0.005
    temperature: float = 1.0
    target_entropy: float | None = None
    anneal: bool = False
    normalize_observations: bool = False

    def __post_init__(self) -> None:
        _check_replay(self)
        _check(self, "temperature", 0, above=True)
        _check(self, "target_entropy", -1e30)


def _check_replay(parameters: "DQNParameters | SACParameters") -> None:
    _check(parameters, "rollout_steps return_steps buffer_size", 1)
    _check(parameters, "gamma target_rate", 0, 1)
    _check(parameters, "updates_per_step", 0, above=True)
    _check(parameters, "learning_starts", 0, parameters.buffer_size)


@dataclass(frozen=True, kw_only=True)
class AgentParameters:
    """An algorithm and its networks.

    Attributes:
        network_wrappers: By the names in the algorithm's `heads`. One that is left out is like "main", and
            that has the algorithm's `network_defaults`.
        mask_key: The info key under which envs say which actions are legal.
        seed: Seeds the first weights and the exploration.
    """

    algorithm: PPOParameters | DQNParameters | SACParameters = field(default_factory=PPOParameters)
    network_wrappers: dict[str, NetworkParameters] = field(default_factory=dict)
    mask_key: str | None = None
    seed: int = 0
    full_name_id: str = "agent"

    def __post_init__(self) -> None:
        given, algorithm = self.network_wrappers, self.algorithm
        main = given.get("main") or NetworkParameters(**getattr(algorithm, "network_defaults", {}))
        if missing := getattr(algorithm, "heads", {"main": None}).keys() - given.keys():
            object.__setattr__(self, "network_wrappers", dict.fromkeys(sorted(missing), main) | given)
        if main.memory and not isinstance(algorithm, PPOParameters):
            raise ValueError("`memory` is for PPO")
        if self.seed >= 2**64:
            raise ValueError(f"`seed` must be below 2**64, got {self.seed}")
