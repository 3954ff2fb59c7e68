"""Where a run's experience comes from. `vecrt.cluster` has trainers that spread it over actors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from vecrt.learning.agents.agent import Agent, Experience
from vecrt.learning.agents.collector import Collector
from vecrt.learning.architecture import ArchitectureFactory, SpacesDefinition
from vecrt.learning.parameters import AgentParameters
from vecrt.learning.runs.settings import make_agent
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.worker.factories import Factory

Update = tuple[Sequence[Experience], dict[str, float]]


@dataclass(frozen=True)
class Job:
    """All that it takes to build a run's envs and agent. `first_step` keeps a resumed run's seeds new."""

    factory: Factory
    architecture: ArchitectureFactory
    parameters: AgentParameters
    num_envs: int
    vector_kwargs: dict[str, Any]
    first_step: int


class Trainer(Protocol):
    agent: Agent

    def update(self) -> Update:
        """Collect experience and learn from it. Returns it, with the mean losses."""

    def close(self) -> None: ...


class LocalTrainer:
    """An agent beside its vector env. `stream` tells the random numbers of several apart."""

    def __init__(self, job: Job, stream: Sequence[int] = ()) -> None:
        self._envs = envs = AsyncVectorEnv([job.factory] * job.num_envs, graphs="packed", **job.vector_kwargs)
        try:
            self.spaces = SpacesDefinition(envs.single_observation_space, envs.single_action_space)
            self.agent = make_agent(job.architecture, job.parameters, self.spaces)
            seed = self.agent._reseed(job.first_step, *stream)
            self.collector = Collector(envs, seed, job.parameters.mask_key)
        except BaseException:
            envs.close()
            raise

    def update(self) -> Update:
        experiences = [self.agent.collect(self.collector)]
        return experiences, self.agent.learn(experiences)

    def close(self) -> None:
        self._envs.close()
