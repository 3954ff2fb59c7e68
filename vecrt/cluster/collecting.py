"""What a training run has on each actor: its share of the envs, and a copy of the agent."""

import dataclasses
import random
from typing import Any, NamedTuple

import numpy as np

from vecrt.batching import pickling
from vecrt.cluster.variables import users_variables
from vecrt.learning.agents.agent import Behaviour
from vecrt.learning.agents.minibatches import Minibatches
from vecrt.learning.agents.normalization import Moments
from vecrt.learning.agents.ppo import PPO
from vecrt.learning.architecture import Losses
from vecrt.learning.parameters import AgentParameters
from vecrt.learning.runs.seeding import seed_generators
from vecrt.learning.runs.tasks import Survey
from vecrt.learning.runs.trainers import Collected, Job, LocalTrainer
from vecrt.worker import progress
from vecrt.worker.errors import Failure, WaitTimeout, WorkerError


class Gradients(NamedTuple):
    """Of one actor's part of a minibatch.

    Attributes:
        buffers: By position, the weights that the forward pass has changed, such as BatchNorm's statistics.
    """

    rows: int
    arrays: list[np.ndarray]
    losses: Losses
    buffers: dict[int, np.ndarray]


class ActorCollector:
    """To the supervisor this is one env, which is only ever called. So it is built and replaced as one."""

    def __init__(self, job: Job, index: int) -> None:
        # An env's global generators follow from the run's seed, and differ after each restart.
        self.stream = index, random.getrandbits(32)
        seed_generators(job.parameters.seed, job.first_step, *self.stream)
        with users_variables():
            self._trainer = LocalTrainer(job, self.stream)
        self._agent = self._trainer.agent
        self._batches: Minibatches | None = None

    def reset(self, **keywords: Any) -> tuple[None, dict[str, Any]]:
        return None, {}

    def step(self, action: Any) -> Any:
        raise NotImplementedError("it takes calls alone")

    def close(self) -> None:
        self._trainer.close()

    def _set_on_envs(self, attributes: dict[str, dict[int, Any]]) -> None:
        for name, values in attributes.items():
            self._trainer.resting_envs().set_attr(name, list(values.values()), list(values))

    env_attributes = property(fset=_set_on_envs)  # The supervisor sets this on a replacement.

    def answer(self, method: str, pickled: bytes) -> Any:
        """Only a lost worker or a timeout is raised, and costs a restart. Any other error is returned."""
        try:
            return getattr(self, method)(*pickling.loads(pickled))
        except (WorkerError, WaitTimeout):
            raise
        except Exception as error:
            return Failure.capture(error, None, progress.CALL, f"actor {self.stream[0]}")

    def survey(self) -> Survey:
        return self._trainer.survey

    def ask_envs(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return getattr(self._trainer.resting_envs(), method)(*arguments, **keywords)

    def collect(self, behaviour: Behaviour) -> Collected:
        return self._trainer.collect_as_copy(behaviour)

    def collect_and_keep(self, behaviour: Behaviour) -> Collected:
        """The samples stay here. Their `Summary` goes in their place."""
        assert isinstance(self._agent, PPO)
        collected = self.collect(behaviour)
        self._batches = self._agent.minibatches([collected.experience.samples])
        return collected._replace(experience=collected.experience._replace(samples=self._batches.summary))

    def shuffle(self, advantages: Moments, share: float) -> None:
        if self._batches is not None:  # A replacement has none.
            self._batches.shuffle(advantages, share)

    def gradients(self, weights: list[np.ndarray]) -> Gradients | None:
        batch = None if self._batches is None else self._batches.draw()
        if batch is None:
            return None
        inputs, targets = batch
        network = self._agent.network
        network.set_weights(weights)
        network.reset_accumulated_gradients()
        losses = network.accumulate_gradients(inputs, targets)
        after = enumerate(network.get_weights())
        buffers = {index: array for index, array in after if not np.array_equal(array, weights[index])}
        return Gradients(len(targets.actions), network.accumulated_gradients, losses, buffers)


def job_for_actors(job: Job, cores: int, has_gpu: bool, context: str) -> Job:
    # On one CPU the envs step in the actor itself, unless they have to be killed or replaced.
    need_workers = ("step_timeout", "threads_per_worker", "recycle_steps", "recycle_bytes", "worker_env")
    has_workers = cores > 1 or any(map(job.vector_kwargs.get, need_workers))
    for_games = job.parameters_for_games
    return dataclasses.replace(
        job,
        parameters=_for_actors(job.parameters, has_gpu),
        parameters_for_games=for_games and _for_actors(for_games, has_gpu),
        vector_kwargs={"num_workers": cores if has_workers else 0, "context": context, **job.vector_kwargs},
    )


def _for_actors(parameters: AgentParameters, has_gpu: bool) -> AgentParameters:
    """Only the global copy clips, so that the actors' gradients add up to a single learner's."""
    networks = {
        name: dataclasses.replace(network, max_grad_norm=None, device="auto" if has_gpu else "cpu")
        for name, network in parameters.network_wrappers.items()
    }
    return dataclasses.replace(parameters, network_wrappers=networks)
