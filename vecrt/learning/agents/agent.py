"""What the algorithms share: networks, a normalizer, and the way from a rollout to an update."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple

import numpy as np

from vecrt.acting.policy import Context, Decision, Policy
from vecrt.batching import arrays
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf
from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents import checks
from vecrt.learning.agents.actions import Actions
from vecrt.learning.agents.collector import Collector
from vecrt.learning.agents.normalization import Moments, Normalizer, moments_from_state, moments_to_state
from vecrt.learning.architecture import Architecture, ArchitectureFactory, Inputs, Losses, SpacesDefinition
from vecrt.learning.parameters import AgentParameters, AlgorithmParameters

State = dict[str, dict[str, np.ndarray]]  # Arrays by section and name.


class Experience(NamedTuple):
    """A rollout, made ready for learning by the copy of the agent that collected it.

    Attributes:
        samples: What the algorithm's `prepare` returned, for its `update`.
        transitions: The number of valid transitions in the rollout: a count, not the transitions themselves.
        moments: The rollout's statistics, which `learn` merges into the normalizer's.
        episode_returns: The return of each episode that ended in the rollout.
        episode_lengths: The length of each of these episodes.
        episode_rows: The row of the vector env in which each of these episodes was played.
    """

    samples: Any
    transitions: int
    moments: dict[str, Moments]
    episode_returns: np.ndarray
    episode_lengths: np.ndarray
    episode_rows: np.ndarray


class Behaviour(NamedTuple):
    """What a copy of an agent needs in order to act like the original.

    A user's own algorithm may act on anything that it has learned, so its whole state goes into `state`.
    """

    weights: list[np.ndarray]
    moments: dict[str, Moments]
    progress: float
    state: State | None = None


@dataclasses.dataclass
class Notes:
    """What `prepare` reads and adds to, beside its samples.

    Attributes:
        moments: The statistics of this rollout. `learn` merges them into the normalizer's.
        carried: A dict that lasts from one rollout to the next of the same envs.
    """

    moments: dict[str, Moments]
    carried: dict[str, Any]


class Agent(Policy):
    """Alternate `experience = agent.collect(collector)` and `agent.learn([experience])`.

    An algorithm of your own sets `parameters_class`, and implements `prepare` and `update`. It may also
    override `build` and `decide`.

    Args:
        architecture: A subclass of `Architecture`, or a function that makes an instance.
        parameters: Its `algorithm` must be an instance of `parameters_class`.
        spaces: The spaces of one env.
        copy: Names this copy of the networks, such as "online" or "global".

    Attributes:
        settings: The algorithm's hyperparameters.
        network: The network that acts, named "main/" and `copy`.
        networks: Every network and copy that the algorithm has, by name.
        normalizer: Scales a batch of observations as the networks expect it.
        storage: Makes the networks' own arrays from NumPy's.
        rng: For exploring and for drawing samples.
        progress: The part of the run that is done, from 0 to 1. Set it to drive the schedules.
        rate_share: With `anneal`, the part of the learning rate to use. If None, that is 1 - `progress`.
    """

    parameters_class: ClassVar[type[AlgorithmParameters]] = AlgorithmParameters

    def __init__(
        self,
        architecture: ArchitectureFactory,
        parameters: AgentParameters,
        spaces: SpacesDefinition,
        copy: str = "online",
    ) -> None:
        if not isinstance(parameters.algorithm, self.parameters_class):
            wanted = self.parameters_class.__name__
            raise TypeError(f"{type(self).__name__} needs {wanted}, got {parameters.algorithm!r:.60}")
        self.parameters = parameters.with_learning_rates(spaces.has_real_actions)
        self.spaces = spaces
        self.settings: Any = parameters.algorithm
        self.progress = 0.0
        self.rate_share: float | None = None
        self.networks: dict[str, Architecture] = {}
        self.rng = np.random.default_rng(parameters.seed)
        self._architecture = architecture
        self._copy = copy
        self._actions = Actions(spaces.action)
        self._layout = Layout(spaces.observation)
        self._check_spaces()
        self.network = self.add_network(f"main/{copy}")
        self.storage = self.network.get_storage()
        self.normalizer = Normalizer(
            self._layout, self.settings.normalize_observations, self.network.network_parameters
        )
        self._initial = self.network.get_initial_state() if self.network.network_parameters.memory else None
        self._own_states: np.ndarray | None = None  # For `act` without a context.
        self.build()

    def _check_spaces(self) -> None:
        """Raise if the algorithm cannot work with `self.spaces`."""

    def build(self) -> None:
        """Add the algorithm's other networks, with `add_network`, and its state."""

    def add_network(self, name: str, like: Architecture | None = None) -> Architecture:
        """Build a network such as "critic/online", or a copy such as "main/target". Checkpoints keep it."""
        network = self._architecture(self.parameters, self.spaces, name)
        network.get_model()
        if like is not None:
            network.set_weights(like.get_weights())
        self.networks[name] = network
        return network

    def initial_state(self) -> Any:
        """Return the memory's state at the start of an episode, or None for an agent without memory."""
        return self._initial

    def act(
        self, observations: Any, masks: Any = None, *, starts: np.ndarray | None = None, sample: bool = False
    ) -> Any:
        """Return the best actions for a batch, or a `sample`, ready for `envs.step`.

        An agent with memory keeps a state for each row from call to call. It needs `starts`, which is true
        for each row whose observation is the first of an episode.

        As a `vecrt.Policy` it gets a context in place of `masks`, and explores as in training. `greedy` is
        the policy of its best actions.
        """
        if isinstance(masks, Context):
            return self._act_in_context(observations, masks, explores=True)
        observations = checks.checked_batch(
            self._layout, self.normalizer, self._actions, observations, masks, starts
        )
        states = None if self._initial is None else checks.states_at(self._initial, self._own_states, starts)
        decision = self.decide(self.normalizer(observations), masks, states, sample)
        self._own_states = decision.state
        return self._actions.for_env(decision.actions)

    @property
    def greedy(self) -> Policy:
        """A `vecrt.Policy` that takes this agent's best actions, and does not explore."""
        return _Greedy(self)

    def _act_in_context(self, observations: Any, context: Context, explores: bool) -> Decision:
        masks = context.masks
        states = context.state
        if arrays.is_tensor(context.rows):  # The vector env has a device.
            masks, states = arrays.map_tree(arrays.to_numpy, (masks, states))
            pairs = zip(self._layout.leaves, self._layout.split(observations))
            observations = self._layout.build(
                [arrays.to_numpy(part) if isinstance(leaf, ArrayLeaf) else part for leaf, part in pairs]
            )
        decision = self.decide(self.normalizer(observations), masks, states, explores)
        decision.extras = {**(decision.extras or {}), "flat_actions": decision.actions}
        decision.actions = self._actions.for_env(decision.actions)
        return decision

    def decide(self, observations: Any, masks: np.ndarray | None, states: Any, explores: bool) -> Decision:
        """Return flat actions for normalized observations: their choices from 0, then their real numbers.

        This one is for the head "policy". Its extras are "log_probs" and "values", and with memory "states"
        and "next_states".
        """
        outputs = self.network.predict(observations if states is None else Inputs(observations, states))
        actions = self._actions.choose(outputs, masks, self.rng if explores else None)
        extras = {"log_probs": self._actions.log_probs(outputs, masks, actions), "values": outputs["values"]}
        if states is not None:
            extras |= {"states": states, "next_states": outputs["states"]}
        return Decision(actions, outputs.get("states"), extras)

    def collect(self, collector: Collector) -> Experience:
        """Explore for `rollout_steps` steps in the collector's envs, and make the rollout ready to learn."""
        rollout = collector.collect(self, self.settings.rollout_steps)
        rollout = dataclasses.replace(rollout, actions=rollout.extras["flat_actions"])
        checks.check_rewards(rollout.rewards)
        with np.errstate(over="ignore", invalid="ignore"):
            moments = self.normalizer.measure(rollout.observations, np.flatnonzero(rollout.valid))
        checks.check_moments(self._layout, moments)
        collector.carried = collector.carried or {}
        samples = self.prepare(rollout, Notes(moments, collector.carried))
        assert rollout.episode_rows is not None
        return Experience(
            samples=samples,
            transitions=int(rollout.valid.sum()),
            moments=moments,
            episode_returns=rollout.episode_returns,
            episode_lengths=rollout.episode_lengths,
            episode_rows=rollout.episode_rows,
        )

    @abstractmethod
    def prepare(self, rollout: Rollout, notes: Notes) -> Any:
        """Return what `update` needs of a rollout. Its actions are flat, and its observations are the envs'.

        This runs where the rollout was collected, so the result must be picklable.
        """

    def learn(self, experiences: Sequence[Experience]) -> dict[str, float]:
        """Update the networks, and return the mean losses."""
        self.before_update(experiences)
        return self.after_update(self.update([experience.samples for experience in experiences]))

    def before_update(self, experiences: Sequence[Experience]) -> None:
        """Merge the experiences' moments into the normalizer, and set the annealed learning rate."""
        for experience in experiences:
            self.normalizer.merge(experience.moments)
        if not self.settings.anneal:
            return
        share = max(0.0, 1 - self.progress) if self.rate_share is None else self.rate_share
        for network in self.networks.values():
            first_rate: Any = network.network_parameters.learning_rate
            network.set_variable_value("learning_rate", first_rate * share)

    def after_update(self, steps: Sequence[Losses]) -> dict[str, float]:
        """Return the update's metrics."""
        if not steps:
            return {}
        means = checks.mean_losses(steps, self.storage)
        return means | {"learning_rate": self.network.get_variable_value("learning_rate")}

    @abstractmethod
    def update(self, samples: Sequence[Any]) -> list[Losses]:
        """Learn from one or several results of `prepare`. Returns the losses of each gradient step."""

    def reseed(self, *stream: int) -> int:
        """Give this copy random numbers of its own, and return a seed for its envs."""
        self.rng = np.random.default_rng([self.parameters.seed, *stream])
        return int(self.rng.integers(2**30))

    def get_policy(self) -> Behaviour:
        """Return what a copy that collects elsewhere needs for its `set_policy`."""
        if type(self).__module__.startswith("vecrt."):
            return Behaviour(self.network.get_weights(), self.normalizer.moments, self.progress)
        state = {name: arrays for name, arrays in self.get_state().items() if not name.endswith("optimizer")}
        return Behaviour([], {}, self.progress, deepcopy(state))

    def set_policy(self, policy: Behaviour) -> None:
        """Act from now on like the agent whose `get_policy` returned `policy`."""
        if policy.state is None:
            self.network.set_weights(policy.weights)
            self.normalizer.load(policy.moments)
        else:
            self.set_state(deepcopy(policy.state))
        self.progress = policy.progress

    def _sections(self) -> dict[str, Architecture]:
        """The networks, by the name of their weights in a checkpoint."""
        sections = {}
        for name, network in self.networks.items():
            role, _, copy = name.partition("/")
            own = "weights" if copy in (self._copy, "online", "") else copy
            sections[own if role == "main" else f"{role}.{own}"] = network
        return sections

    def get_state(self) -> State:
        """All that was learned, as a checkpoint holds it. A subclass may add sections."""
        state = moments_to_state("normalizer.", self.normalizer.moments)
        for section, network in self._sections().items():
            state[section] = {str(index): array for index, array in enumerate(network.get_weights())}
            if section.endswith("weights"):
                state[section.replace("weights", "optimizer")] = network.get_optimizer_state()
        return state

    def set_state(self, state: State) -> None:
        """Load what `get_state` returned.

        Raises:
            ValueError: If `state` lacks one of this algorithm's networks.
        """
        for section, network in self._sections().items():
            if section not in state:
                raise ValueError(f"this state is of another algorithm: it has no section {section!r}")
            network.set_weights([state[section][str(index)] for index in range(len(state[section]))])
            if section.endswith("weights"):
                network.set_optimizer_state(state.get(section.replace("weights", "optimizer"), {}))
        self.normalizer.load(moments_from_state("normalizer.", state))

    @property
    def transient(self) -> dict[str, Any]:
        """What an exact resume pickles, beside `get_state()`. A subclass may add entries."""
        return {"rng": self.rng}

    @transient.setter
    def transient(self, values: dict[str, Any]) -> None:
        self.rng = values["rng"]


class _Greedy(Policy):
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def initial_state(self) -> Any:
        return self._agent.initial_state()

    def act(self, observations: Any, context: Context) -> Decision:
        return self._agent._act_in_context(observations, context, explores=False)
