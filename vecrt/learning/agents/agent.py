"""What PPO and DQN share: a network, a normalizer, and the way from a rollout to an update."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from vecrt.batching.concatenation import take
from vecrt.batching.layout import Layout
from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents.actions import Outputs, distribution_for
from vecrt.learning.agents.collector import Collector
from vecrt.learning.agents.normalization import Moments, Normalizer
from vecrt.learning.architecture import ArchitectureFactory, Losses, SpacesDefinition
from vecrt.learning.parameters import AgentParameters

_PREDICT_ROWS = 2048  # Bounds the memory of one forward pass.


class Experience(NamedTuple):
    """A rollout, made ready for learning by the copy of the agent that collected it."""

    samples: Any
    transitions: int
    moments: dict[str, Moments]
    episode_returns: np.ndarray
    episode_lengths: np.ndarray


class Snapshot(NamedTuple):
    """What a copy of an agent needs in order to act like the original."""

    weights: list[np.ndarray]
    moments: dict[str, Moments]
    progress: float


class Agent(ABC):
    """Alternate `experience = agent.collect(collector)` and `agent.learn([experience])`.

    Attributes:
        network: The copy named "main/" and `copy`.
        progress: The part of the run that is done, from 0 to 1. Set it to drive the schedules.
    """

    _parameter_class: ClassVar[type]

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
        self._distribution = distribution_for(spaces.action)
        self._layout = Layout(spaces.observation)
        self._rng = np.random.default_rng(parameters.seed)
        self.network = architecture(parameters, spaces, f"main/{copy}")
        self.network.get_model()
        ignore = self.network.network_parameters.ignore
        self._normalizer = Normalizer(self._layout, parameters.algorithm.normalize_observations, ignore)

    def act(self, observations: Any, masks: np.ndarray | None = None) -> np.ndarray:
        """Return the best actions for a batch, ready for `envs.step`."""
        return self._distribution.for_env(self._choose(observations, masks, explore=False))

    def collect(self, collector: Collector) -> Experience:
        """Explore for `rollout_steps` steps."""
        rollout = collector.collect(
            self._choose, self.parameters.algorithm.rollout_steps, self._distribution.for_env
        )
        moments = self._normalizer.measure(rollout.observations)
        if not np.isfinite(rollout.rewards).all():
            raise FloatingPointError("an env returned a reward that is NaN or infinite")
        for position, found in moments.items():
            if not np.isfinite(found.mean).all():
                raise FloatingPointError(f"{self._layout.leaves[int(position)].name} is NaN or infinite")
        samples = self._prepare(rollout, moments)
        return Experience(
            samples, int(rollout.valid.sum()), moments, rollout.episode_returns, rollout.episode_lengths
        )

    def learn(self, experiences: Sequence[Experience]) -> dict[str, float]:
        """Update the network, and return the mean losses."""
        self._begin_update(experiences)
        return mean_losses(self._update(experiences))

    def _begin_update(self, experiences: Sequence[Experience]) -> None:
        for experience in experiences:
            self._normalizer.merge(experience.moments)
        if self.parameters.algorithm.anneal:
            rate = self.network.network_parameters.learning_rate * max(0.0, 1 - self.progress)
            self.network.set_variable_value("learning_rate", rate)

    @abstractmethod
    def _choose(self, observations: Any, masks: np.ndarray | None, explore: bool = True) -> np.ndarray: ...

    @abstractmethod
    def _prepare(self, rollout: Rollout, moments: dict[str, Moments]) -> Any:
        """Return the samples of an `Experience`. It may add to `moments`."""

    @abstractmethod
    def _update(self, experiences: Sequence[Experience]) -> list[Losses]: ...

    def _predict_all(self, inputs: Any, rows: int) -> Outputs:
        chunks = np.array_split(np.arange(rows), -(-rows // _PREDICT_ROWS))
        outputs = [self.network.predict(take(self._layout, inputs, chunk)) for chunk in chunks]
        return {name: np.concatenate([part[name] for part in outputs]) for name in outputs[0]}

    def _reseed(self, *stream: int) -> int:
        """Give this copy random numbers of its own, and return a seed for its envs."""
        self._rng = np.random.default_rng([self.parameters.seed, *stream])
        return int(self._rng.integers(2**30))

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.network.get_weights(), self._normalizer.moments, self.progress)

    def _follow(self, snapshot: Snapshot) -> None:
        self.network.set_weights(snapshot.weights)
        self._normalizer.load(snapshot.moments)
        self.progress = snapshot.progress

    def _state(self) -> dict[str, dict[str, np.ndarray]]:
        """What a checkpoint holds, by section."""
        return {
            "weights": numbered(self.network.get_weights()),
            "optimizer": self.network.get_optimizer_state(),
            **{
                f"normalizer.{name}": {field: np.asarray(value) for field, value in moments._asdict().items()}
                for name, moments in self._normalizer.moments.items()
            },
        }

    def _load_state(self, state: dict[str, dict[str, np.ndarray]]) -> None:
        self.network.set_weights(in_order(state["weights"]))
        self.network.set_optimizer_state(state.get("optimizer", {}))
        prefix = "normalizer."
        self._normalizer.load(
            {name.removeprefix(prefix): Moments(**state[name]) for name in state if name.startswith(prefix)}
        )


def numbered(arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {str(index): array for index, array in enumerate(arrays)}


def in_order(arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
    return [arrays[str(index)] for index in range(len(arrays))]


def mean_losses(steps: Sequence[Losses]) -> dict[str, float]:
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
