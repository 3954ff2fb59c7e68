"""What the algorithms share: networks, a normalizer, and the way from a rollout to an update."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from vecrt.acting.policy import Decision
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf
from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents.actions import Actions
from vecrt.learning.agents.collector import Collector
from vecrt.learning.agents.normalization import Moments, Normalizer
from vecrt.learning.architecture import Architecture, ArchitectureFactory, Losses, SpacesDefinition
from vecrt.learning.parameters import AgentParameters

State = dict[str, dict[str, np.ndarray]]  # Arrays by section and name.

_LARGEST = float(np.finfo(np.float32).max)


class Experience(NamedTuple):
    """A rollout, made ready for learning by the copy of the agent that collected it."""

    samples: Any
    transitions: int
    moments: dict[str, Moments]
    episode_returns: np.ndarray
    episode_lengths: np.ndarray


class Policy(NamedTuple):
    """What a copy of an agent needs in order to act like the original."""

    weights: list[np.ndarray]
    moments: dict[str, Moments]
    progress: float


class Agent(ABC):
    """Alternate `experience = agent.collect(collector)` and `agent.learn([experience])`.

    Attributes:
        network: The one that acts, named "main/" and `copy`.
        networks: Every network and copy that the algorithm has, by name.
        normalizer: Scales a batch of observations as the networks expect it.
        progress: The part of the run that is done, from 0 to 1. Set it to drive the schedules.
    """

    _parameter_class: ClassVar[type]
    _transient: ClassVar[tuple[str, ...]] = ()  # The attributes that only an exact resume needs.

    def __init__(
        self,
        architecture: ArchitectureFactory,
        parameters: AgentParameters,
        spaces: SpacesDefinition,
        copy: str = "online",
    ) -> None:
        if not isinstance(parameters.algorithm, self._parameter_class):
            wanted = self._parameter_class.__name__
            raise TypeError(f"{type(self).__name__} needs {wanted}, got {parameters.algorithm!r:.60}")
        self.parameters = parameters
        self.progress = 0.0
        self.networks: dict[str, Architecture] = {}
        self._settings: Any = parameters.algorithm
        self._architecture, self._spaces = architecture, spaces
        self._actions = Actions(spaces.action)
        self._layout = Layout(spaces.observation)
        self._rng = np.random.default_rng(parameters.seed)
        self._sections: dict[str, Architecture] = {}  # By the name of their weights in a checkpoint.
        self._check_spaces()
        self.network = self._add_network(f"main/{copy}", "weights")
        ignore = self.network.network_parameters.ignore
        self.normalizer = Normalizer(self._layout, parameters.algorithm.normalize_observations, ignore)
        self._build(copy)

    def _check_spaces(self) -> None:  # noqa: B027
        """Raise if the algorithm cannot serve them."""

    @abstractmethod
    def _build(self, copy: str) -> None:
        """Add the algorithm's other networks and its state."""

    def _add_network(self, name: str, section: str, like: Architecture | None = None) -> Architecture:
        network = self._architecture(self.parameters, self._spaces, name)
        network.get_model()
        if like is not None:
            network.set_weights(like.get_weights())
        self.networks[name] = self._sections[section] = network
        return network

    def act(
        self,
        observations: Any,
        masks: np.ndarray | None = None,
        *,
        starts: np.ndarray | None = None,
        sample: bool = False,
    ) -> Any:
        """Return the best actions for a batch, or a `sample`, ready for `envs.step`.

        An agent with memory keeps a state for each row from call to call. It needs `starts`, which is true
        for each row whose observation is the first of an episode.
        """
        inputs = self.normalizer(self._checked(observations, masks, starts))
        return self._actions.for_env(self._act(inputs, masks, starts, self._rng if sample else None))

    def _checked(self, observations: Any, masks: Any, starts: Any) -> Any:
        parts, rows = self._layout.split(observations), None
        for position, leaf in enumerate(self._layout.leaves):
            if not self.normalizer.is_used(leaf):
                continue
            if isinstance(leaf, ArrayLeaf):
                parts[position] = part = np.asarray(parts[position])
                if not part.ndim or part.shape[1:] != leaf.shape or rows not in (None, len(part)):
                    shape = ", ".join(map(str, ("rows" if rows is None else rows, *leaf.shape)))
                    raise ValueError(f"{leaf.name}: expected a batch of shape ({shape}), got {part.shape}")
            rows = len(parts[position])
        for name, given, wanted in (
            ("masks", masks, (rows, self._actions.logits)),
            ("starts", starts, (rows,)),
        ):
            is_shared = name == "masks" and np.shape(given) in (wanted[1:], (1, *wanted[1:]))
            if given is not None and np.shape(given) != wanted and not is_shared:
                raise ValueError(f"`{name}` must have the shape {wanted}, got {np.shape(given)}")
        return self._layout.build(parts)

    def collect(self, collector: Collector) -> Experience:
        """Explore for `rollout_steps` steps."""

        def explore(observations: Any, masks: np.ndarray | None) -> Decision:
            actions = self._explore(self.normalizer(observations), masks, collector.starts)
            return Decision(self._actions.for_env(actions), extras={"flat actions": actions})

        rollout = collector.collect(explore, self._settings.rollout_steps)
        rollout = dataclasses.replace(rollout, actions=rollout.extras["flat actions"])
        _check_rewards(rollout.rewards)
        with np.errstate(over="ignore", invalid="ignore"):
            moments = self.normalizer.measure(rollout.observations)
        for position, found in moments.items():
            if not (np.abs(found.mean) <= _LARGEST).all() or not np.isfinite(found.variance).all():
                name = self._layout.leaves[int(position)].name
                raise FloatingPointError(f"{name} is NaN or infinite, or too large for a float32")
        samples = self._prepare(rollout, moments)
        return Experience(
            samples, int(rollout.valid.sum()), moments, rollout.episode_returns, rollout.episode_lengths
        )

    def learn(self, experiences: Sequence[Experience]) -> dict[str, float]:
        """Update the networks, and return the mean losses."""
        for experience in experiences:
            self.normalizer.merge(experience.moments)
        for network in self.networks.values() if self._settings.anneal else ():
            rate = network.network_parameters.learning_rate * max(0.0, 1 - self.progress)
            network.set_variable_value("learning_rate", rate)
        return _mean_losses(self._update(experiences))

    @abstractmethod
    def _act(self, inputs: Any, masks: Any, starts: Any, rng: np.random.Generator | None) -> np.ndarray:
        """Flat actions for normalized observations: the best, or with `rng` a sample."""

    def _explore(self, inputs: Any, masks: Any, starts: np.ndarray) -> np.ndarray:
        return self._act(inputs, masks, starts, self._rng)

    @abstractmethod
    def _prepare(self, rollout: Rollout, moments: dict[str, Moments]) -> Any:
        """Return the samples of an `Experience`. It may add to `moments`."""

    @abstractmethod
    def _update(self, experiences: Sequence[Experience]) -> list[Losses]: ...

    def reseed(self, *stream: int) -> int:
        """Give this copy random numbers of its own, and return a seed for its envs."""
        self._rng = np.random.default_rng([self.parameters.seed, *stream])
        return int(self._rng.integers(2**30))

    def get_policy(self) -> Policy:
        return Policy(self.network.get_weights(), self.normalizer.moments, self.progress)

    def set_policy(self, policy: Policy) -> None:
        self.network.set_weights(policy.weights)
        self.normalizer.load(policy.moments)
        self.progress = policy.progress

    def get_state(self) -> State:
        """All that was learned, as a checkpoint holds it."""
        state = {
            f"normalizer.{name}": {field: np.asarray(value) for field, value in moments._asdict().items()}
            for name, moments in self.normalizer.moments.items()
        }
        for section, network in self._sections.items():
            state[section] = {str(index): array for index, array in enumerate(network.get_weights())}
            if section.endswith("weights"):
                state[section.replace("weights", "optimizer")] = network.get_optimizer_state()
        return state

    def set_state(self, state: State) -> None:
        for section, network in self._sections.items():
            network.set_weights([state[section][str(index)] for index in range(len(state[section]))])
            if section.endswith("weights"):
                network.set_optimizer_state(state.get(section.replace("weights", "optimizer"), {}))
        prefix = "normalizer."
        self.normalizer.load(
            {name.removeprefix(prefix): Moments(**state[name]) for name in state if name.startswith(prefix)}
        )

    @property
    def transient(self) -> dict[str, Any]:
        """The rest of its state, to be pickled: random numbers and the replay buffer."""
        return {name: getattr(self, name) for name in ("_rng", *self._transient)}

    @transient.setter
    def transient(self, values: dict[str, Any]) -> None:
        vars(self).update(values)


def _check_rewards(rewards: np.ndarray) -> None:
    if rewards.ndim > 2:
        raise ValueError(
            f"the learners need one number as each reward, got the shape {rewards.shape[2:]}: add a wrapper "
            'that weighs its parts, or for agents use agents="rows"'
        )
    if len(bad := np.argwhere(~(np.abs(rewards) <= _LARGEST))):
        raise FloatingPointError(
            f"env {bad[0, 1]} returned the reward {rewards[tuple(bad[0])]}, which is NaN or infinite, or too "
            "large for a float32"
        )


def _mean_losses(steps: Sequence[Losses]) -> dict[str, float]:
    rows = [
        {"loss": step.total, "gradient_norm": step.gradient_norm, **step.losses, **step.extras}
        for step in steps
    ]
    means = {name: float(np.mean([row[name] for row in rows])) for name in (rows[0] if rows else ())}
    if not np.isfinite(means.get("loss", 0.0)):
        raise FloatingPointError(
            f"the loss is {means['loss']}: check the observations, or lower learning_rate"
        )
    return means
