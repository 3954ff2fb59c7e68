"""Hyperparameters. Their names are unique across the classes, so that one flat dict can set them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

Head = Literal["policy", "q_values", "actor", "critic"]  # `Architecture.predict` says what each returns.


def _check(parameters: Any, names: str, low: float, high: float = math.inf, above: bool = False) -> None:
    for name in names.split():
        value = getattr(parameters, name)
        if value == math.inf:
            raise ValueError(f"`{name}` must be finite, got {value!r}")
        if value is None:
            continue
        if low <= value <= high and (value > low or not above):
            continue
        if high < math.inf:
            wanted = f"from {low} to {high}"
        elif above:
            wanted = f"above {low}"
        else:
            wanted = f"at least {low}"
        raise ValueError(f"`{name}` must be {wanted}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class NetworkParameters:
    """One network and its optimizer.

    Attributes:
        batch_size: Transitions in one gradient step.
        learning_rate: Adam's, at the start. By default 0.001, and 0.0003 for PPO on real-valued actions,
            whose deviation would otherwise collapse before it has explored.
        max_grad_norm: Gradients are clipped to this norm. None does not clip.
        hidden_sizes: The layers between the encoder and each head.
        activation: That of those layers.
        graph_layers: Rounds of message passing.
        memory: A recurrent layer of `memory_size` units after the encoder, for PPO.
        node_actions: A Discrete action picks a node of the observation's graph, with one logit per node.
        ignore: Parts of the observation to leave out, as paths such as "mission" or "arm.0".
        parts: What Boxes of the observation are, where the guess is wrong, each as "path:kind" or just the
            kind. The kinds are "table", "channels_first" and "channels_last".
        guess_by: What tells a picture from a table, beside its shape. Runs of formats 1 and 2 have "dtype".
        device: A torch device, or "auto" for CUDA where there is one and the encoder has images or graphs.
    """

    batch_size: int = 128
    learning_rate: float | None = None
    max_grad_norm: float | None = 0.5
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Literal["tanh", "relu"] = "tanh"
    graph_layers: int = 3
    memory: Literal["gru", "lstm"] | None = None
    memory_size: int = 64
    node_actions: bool = False
    ignore: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    guess_by: Literal["bounds", "dtype"] = "bounds"
    device: str = "auto"

    def __post_init__(self) -> None:
        _check(self, "batch_size graph_layers memory_size", 1)
        if self.memory not in (None, "gru", "lstm"):
            raise ValueError(f"`memory` must be 'gru', 'lstm' or None, got {self.memory!r}")
        _check(self, "learning_rate max_grad_norm", 0, above=True)
        if any(size < 1 for size in self.hidden_sizes):
            raise ValueError(f"`hidden_sizes` must all be at least 1, got {self.hidden_sizes}")


@dataclass(frozen=True, kw_only=True)
class AlgorithmParameters:
    """What every algorithm has. A subclass adds its own fields, and may change these defaults.

    Attributes:
        heads: For each of its networks, what that predicts.
        network_defaults: Fields of `NetworkParameters` that have other defaults for it.
        rollout_steps: Steps of each env between updates.
        anneal: The learning rate falls in a line to zero at the last step.
        normalize_observations: Scale Boxes that are not images by their running mean and deviation.
    """

    heads: ClassVar[dict[str, Head]] = {"main": "policy"}
    network_defaults: ClassVar[dict[str, Any]] = {}

    rollout_steps: int = 128
    gamma: float = 0.99
    anneal: bool = True
    normalize_observations: bool = True

    def __post_init__(self) -> None:
        _check(self, "rollout_steps", 1)
        _check(self, "gamma", 0, 1)


@dataclass(frozen=True, kw_only=True)
class PPOParameters(AlgorithmParameters):
    """Proximal policy optimization.

    Attributes:
        epochs: Passes over each rollout.
        sequence_length: With memory, the most steps that a gradient goes back through.
        normalize_rewards: Divide rewards by the running deviation of the discounted return.
        reward_clip: Rewards are then clipped to plus or minus this. None does not clip.
    """

    epochs: int = 10
    sequence_length: int = 16
    gae_lambda: float = 0.95
    clip_range: float = 0.2
    entropy_coefficient: float = 0.0
    value_coefficient: float = 0.5
    normalize_rewards: bool = True
    reward_clip: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self, "epochs sequence_length", 1)
        _check(self, "gae_lambda", 0, 1)
        _check(self, "clip_range reward_clip", 0, above=True)
        _check(self, "entropy_coefficient value_coefficient", 0)


@dataclass(frozen=True, kw_only=True)
class ReplayParameters(AlgorithmParameters):
    """What DQN and SAC share.

    Attributes:
        return_steps: Rewards that are summed before the target network's value is added.
        buffer_size: Transitions that are kept for replay.
        learning_starts: Transitions that are collected before the first update, or half the buffer if
            that is less.
        updates_per_step: Gradient steps for each transition collected.
        target_rate: How far the target moves to the online copy with each gradient step.
    """

    rollout_steps: int = 16
    return_steps: int = 3
    buffer_size: int = 100_000
    learning_starts: int = 1000
    updates_per_step: float = 0.25
    target_rate: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self, "return_steps buffer_size", 1)
        _check(self, "target_rate", 0, 1)
        _check(self, "updates_per_step", 0, above=True)
        _check(self, "learning_starts", 0, self.buffer_size)


@dataclass(frozen=True, kw_only=True)
class DQNParameters(ReplayParameters):
    """Double Q-learning with multi-step returns.

    Attributes:
        exploration_fraction: The part of the run over which epsilon falls from 1 to `final_epsilon`.
    """

    heads: ClassVar[dict[str, Head]] = {"main": "q_values"}

    exploration_fraction: float = 0.15
    final_epsilon: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self, "exploration_fraction final_epsilon", 0, 1)


@dataclass(frozen=True, kw_only=True)
class SACParameters(ReplayParameters):
    """Soft actor-critic.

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
    return_steps: int = 1
    buffer_size: int = 1_000_000
    updates_per_step: float = 1.0
    target_rate: float = 0.005
    temperature: float = 1.0
    target_entropy: float | None = None
    anneal: bool = False
    normalize_observations: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self, "temperature", 0, above=True)
        _check(self, "target_entropy", -1e30)


@dataclass(frozen=True, kw_only=True)
class AgentParameters:
    """An algorithm and its networks.

    Attributes:
        network_wrappers: By the names in the algorithm's `heads`. One that is left out is like "main", and
            that has the algorithm's `network_defaults`.
        mask_key: The info key under which envs say which actions are legal.
        seed: Seeds the first weights and the exploration.
    """

    algorithm: AlgorithmParameters = field(default_factory=PPOParameters)
    network_wrappers: dict[str, NetworkParameters] = field(default_factory=dict)
    mask_key: str | None = None
    seed: int = 0
    full_name_id: str = "agent"

    def __post_init__(self) -> None:
        given = self.network_wrappers
        algorithm = self.algorithm
        main = given.get("main") or NetworkParameters(**algorithm.network_defaults)
        if missing := algorithm.heads.keys() - given.keys():
            object.__setattr__(self, "network_wrappers", dict.fromkeys(sorted(missing), main) | given)
        if main.memory and algorithm.heads["main"] != "policy":
            raise ValueError("`memory` is for PPO")
        if self.seed >= 2**64:
            raise ValueError(f"`seed` must be below 2**64, got {self.seed}")

    def with_learning_rates(self, has_real_actions: bool) -> "AgentParameters":
        """Return these parameters, with the default learning rate for each network that has none."""
        if all(each.learning_rate for each in self.network_wrappers.values()):
            return self
        default = 3e-4 if has_real_actions and self.algorithm.heads["main"] == "policy" else 1e-3
        networks = {
            name: replace(network, learning_rate=network.learning_rate or default)
            for name, network in self.network_wrappers.items()
        }
        return replace(self, network_wrappers=networks)
