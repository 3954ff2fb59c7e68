"""Where a run's experience comes from. `vecrt.cluster` has trainers that spread it over actors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from vecrt.learning.agents.agent import Agent, Experience
from vecrt.learning.agents.collector import Collector
from vecrt.learning.architecture import ArchitectureFactory, SpacesDefinition
from vecrt.learning.parameters import AgentParameters
from vecrt.learning.runs import migrations
from vecrt.learning.runs.infos import InfoLog, Reports
from vecrt.learning.runs.settings import make_agent
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.worker.factories import Factory


class Update(NamedTuple):
    experiences: Sequence[Experience]
    losses: dict[str, float]
    reports: Sequence[Reports]


@dataclass(frozen=True)
class Job:
    """All that it takes to build a run's envs and agent. `first_step` keeps a resumed run's seeds new."""

    factory: Factory
    architecture: ArchitectureFactory
    parameters: AgentParameters
    num_envs: int
    vector_kwargs: dict[str, Any]
    first_step: int
    log_info: Sequence[str] = ()


class Trainer(Protocol):
    agent: Agent

    def update(self) -> Update:
        """Collect experience and learn from it."""

    def close(self) -> None: ...


class LocalTrainer:
    """An agent beside its vector env. `stream` tells the random numbers of several apart."""

    def __init__(self, job: Job, stream: Sequence[int] = ()) -> None:
        self._envs = envs = AsyncVectorEnv([job.factory] * job.num_envs, graphs="packed", **job.vector_kwargs)
        try:
            self.spaces = SpacesDefinition(envs.single_observation_space, envs.single_action_space)
            self.agent = make_agent(job.architecture, job.parameters, self.spaces)
            seed = self.agent.reseed(job.first_step, *stream)
            self._log = InfoLog(envs, job.log_info)
            self._collector = Collector(self._log, seed, job.parameters.mask_key)
        except BaseException:
            envs.close()
            raise

    def collect(self) -> tuple[Experience, Reports]:
        return self.agent.collect(self._collector), self._log.take()

    def update(self) -> Update:
        experience, reports = self.collect()
        return Update([experience], self.agent.learn([experience]), [reports])

    def get_transient(self) -> tuple[Any, ...]:
        """What the next update depends on, beside the agent's state."""
        return self._envs.snapshot(), self._collector.transient, self._log.latest, self.agent.transient

    def set_transient(self, values: tuple[Any, ...]) -> None:
        states, collected, self._log.latest, self.agent.transient = values
        self._envs.restore(states)
        mask_key, has_agents = self.agent.parameters.mask_key, bool(self._envs.agents)
        self._collector.transient = migrations.collector_transient(collected, mask_key, has_agents)

    def close(self) -> None:
        self._envs.close()
