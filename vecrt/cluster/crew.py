"""The actors of a training run, each with its envs and a copy of the agent."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import ray

from vecrt.batching import pickling
from vecrt.cluster.actors import CLEAN_START, MISSING_MODULE, Actor, Actors, Resident, users_variables
from vecrt.cluster.placement import Needs
from vecrt.learning.agents.agent import Behaviour
from vecrt.learning.agents.normalization import Moments
from vecrt.learning.agents.ppo import PPO
from vecrt.learning.architecture import Losses
from vecrt.learning.runs.seeding import seed_generators
from vecrt.learning.runs.tasks import Survey
from vecrt.learning.runs.trainers import Collected, Job, LocalTrainer
from vecrt.learning.runs.watching import pooled
from vecrt.supervisor.backend import divide
from vecrt.worker.errors import WaitTimeout, WorkerError
from vecrt.worker.factories import Factories, pickle_registry
from vecrt.worker.progress import CLOSE_SECONDS

logger = logging.getLogger("vecrt")

Buffers = dict[int, np.ndarray]  # The weights that a forward pass changes, such as BatchNorm's statistics.


class Member(Resident):
    """The actor. Weights reach it as references, which Ray resolves from the object store."""

    def start(self, job: bytes, stream: tuple[int, ...], attributes: bytes) -> Survey:
        factories, rest = pickling.loads(job)  # Here, so that a missing module is this call's error.
        seed_generators(rest.parameters.seed, rest.first_step, *stream)
        with users_variables():
            tasks = dataclasses.replace(rest.tasks, factories=factories.load())
            self._trainer = LocalTrainer(dataclasses.replace(rest, tasks=tasks), stream)
        for name, values in pickling.loads(attributes).items():
            self._trainer.resting_envs().set_attr(name, values)
        self._agent = self._trainer.agent
        return self._trainer.survey

    def ask_envs(self, method: str, pickled: bytes) -> bytes:
        arguments, keywords = pickling.loads(pickled)
        return pickling.dumps(getattr(self._trainer.resting_envs(), method)(*arguments, **keywords))

    def collect(self, behaviour: Behaviour) -> Collected:
        return self._trainer.collect_as_copy(behaviour)

    def collect_and_keep(self, behaviour: Behaviour) -> Collected:
        """The samples stay here. Their `Summary` goes in their place."""
        assert isinstance(self._agent, PPO)
        collected = self.collect(behaviour)
        self._batches = self._agent.minibatches([collected.experience.samples])
        return collected._replace(experience=collected.experience._replace(samples=self._batches.summary))

    def shuffle(self, advantages: Moments, share: float) -> None:
        self._batches.shuffle(advantages, share)

    def gradients(self, weights: list[np.ndarray]) -> tuple[int, list[np.ndarray], Losses, Buffers] | None:
        """The rows, gradients, losses and changed buffers of this actor's part of the next minibatch."""
        if (batch := self._batches.draw()) is None:
            return None
        inputs, targets = batch
        network = self._agent.network
        network.set_weights(weights)
        network.reset_accumulated_gradients()
        losses = network.accumulate_gradients(inputs, targets)
        after = enumerate(network.get_weights())
        buffers = {index: array for index, array in after if not np.array_equal(array, weights[index])}
        return len(targets.actions), network.accumulated_gradients, losses, buffers

    def close(self, grace: float) -> None:
        self._trainer.close()


@dataclass(eq=False)
class Seat:
    """An actor, with the call that builds its envs until that has returned."""

    actor: Actor
    restarts: int
    starting: Any

    @property
    def handle(self) -> Any:
        return self.actor.handle


class Crew:
    """Keeps the actors going. Training never waits for a replacement while another actor is left."""

    def __init__(self, job: Job, needs: Needs, max_restarts: int) -> None:
        self._actors = Actors(Member, lambda index: (), needs, job.num_envs)
        self._placement = self._actors.placement
        self._max_restarts = max_restarts
        self.num_envs = job.num_envs
        self._shares = divide(range(job.num_envs), self._actors.count)
        # On one CPU the envs step in the actor itself, unless they have to be killed or replaced.
        isolated = needs.cores > 1 or any(
            map(
                job.vector_kwargs.get,
                ("step_timeout", "threads_per_worker", "recycle_steps", "recycle_bytes", "worker_env"),
            )
        )
        # Only the global copy clips, so that the actors' gradients add up to a single learner's.
        changes: Any = {"max_grad_norm": None, "device": "auto" if needs.gpus_per_actor else "cpu"}
        networks = {
            name: dataclasses.replace(x, **changes) for name, x in job.parameters.network_wrappers.items()
        }
        self._job = dataclasses.replace(
            job,
            parameters=dataclasses.replace(job.parameters, network_wrappers=networks),
            vector_kwargs={
                "num_workers": needs.cores if isolated else 0,
                "context": CLEAN_START,
                **job.vector_kwargs,
            },
        )
        self._seats: list[Seat] = []
        # What `set_attr` gave each env, for an actor that is replaced.
        self._attributes: dict[str, list[Any]] = {}
        try:
            self._factories = Factories(job.tasks.factories)
            self._factories.freeze(pickle_registry(), for_child=False)
            self._seats = [self._launch(index, 0) for index in range(self._actors.count)]
            self.survey = self._first_survey()
        except BaseException:
            self.close()
            raise

    def _launch(self, index: int, restarts: int) -> Seat:
        actor = self._actors.launch(index)
        job = dataclasses.replace(self._job, num_envs=len(self._shares[index]))
        pickled = pickling.dumps((self._factories, job))
        own = {
            name: [values[env] for env in self._shares[index]] for name, values in self._attributes.items()
        }
        starting = actor.handle.start.remote(pickled, (index, actor.generation), pickling.dumps(own))
        return Seat(actor, restarts, starting)

    def _first_survey(self) -> Survey:
        while not (found := self.gather({seat: seat.starting for seat in self._seats})):
            pass
        return next(iter(found.values()))

    def ready(self) -> list[Seat]:
        """The actors that can take work. It waits only if there are none."""
        timeout = 0.0
        while True:
            starting = {seat.starting: seat for seat in self._seats if seat.starting is not None}
            if starting:
                done, _ = ray.wait(list(starting), num_returns=len(starting), timeout=timeout)
                for seat in self.gather({starting[call]: call for call in done}):
                    seat.starting = None
            if seats := [seat for seat in self._seats if seat.starting is None]:
                self._placement.found_room()
                return seats
            self._placement.check_room()
            timeout = 0.5

    def begin(self, behaviour: Behaviour) -> dict[Seat, Any]:
        shared = ray.put(behaviour)
        return {seat: seat.handle.collect.remote(shared) for seat in self.ready()}

    def wait(self, round: dict[Seat, Any]) -> None:
        """An actor takes its calls in turn, so one about its envs waits for its rollouts anyway."""

    def finish(self, round: dict[Seat, Any]) -> list[Collected]:
        return list(self.gather(round).values())

    def resting_envs(self) -> "CrewEnvs":
        return CrewEnvs(self)

    def lend_envs(self) -> NoReturn:
        raise NotImplementedError("the envs are on the actors")

    def ask_envs(
        self, method: str, arguments: Callable[[Any], tuple[Any, ...]], keywords: dict[str, Any]
    ) -> tuple[Any, ...]:
        """Call a method of each actor's vector env, with the `arguments` for its share. Join the results."""
        calls = {}
        for seat in self._seats:
            pickled = pickling.dumps((arguments(self._shares[seat.actor.index]), keywords))
            calls[seat] = seat.handle.ask_envs.remote(method, pickled)
        return tuple(value for own in self.gather(calls).values() for value in pickling.loads(own) or ())

    def set_attr(self, name: str, values: list[Any]) -> None:
        self._attributes[name] = values
        self.ask_envs("set_attr", lambda share: (name, [values[env] for env in share]), {})

    def gather(self, calls: dict[Seat, Any]) -> dict[Seat, Any]:
        """Return the results of the actors that are not lost. An error in an env or a network is raised."""
        results = {}
        for seat, call in calls.items():
            if seat not in self._seats:
                continue
            try:
                while seat.starting is not None and not ray.wait([call], timeout=0.5)[0]:
                    self._placement.check_room()
                results[seat] = result = ray.get(call)
                if isinstance(result, Collected) and any(result.learned):
                    self._attributes["learned_moments"] = [pooled(result.learned)] * self.num_envs
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, ImportError):
                    raise ImportError(f"{error.cause} on a Ray node. {MISSING_MODULE}") from error
                if not isinstance(error.cause, WorkerError | WaitTimeout | ray.exceptions.RayError):
                    raise error.cause from error
                self._replace(seat, error.cause)
            except ray.exceptions.RayError as error:
                self._replace(seat, error)
        return results

    def _replace(self, seat: Seat, error: BaseException) -> None:
        index = seat.actor.index
        loss, kind = self._actors.lose(seat.actor, f"actor {index}", error)
        self._seats.remove(seat)
        if kind != "failure":
            self._seats.append(self._launch(index, seat.restarts))
        elif seat.restarts < self._max_restarts:
            logger.warning("restart %d of %d: %s", seat.restarts + 1, self._max_restarts, loss)
            self._seats.append(self._launch(index, seat.restarts + 1))
        elif self._seats:
            logger.warning("going on with %d actors: %s", len(self._seats), loss)
        else:
            loss.add_note(f"No actor is left, and max_actor_restarts={self._max_restarts} is spent.")
            raise loss from error
        self._seats.sort(key=lambda each: each.actor.index)

    def close(self) -> None:
        self._seats = []
        self._actors.close(CLOSE_SECONDS)


class CrewEnvs:
    """`run.envs` on Ray. The envs of an actor that is lost meanwhile give no result."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self.num_envs = crew.num_envs

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._crew.ask_envs("call", lambda share: (name, *args), kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def apply(self, function: Callable[[Any], Any]) -> tuple[Any, ...]:
        return self._crew.ask_envs("apply", lambda share: (function,), {})

    def set_attr(self, name: str, values: Any) -> None:
        values = list(values) if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(
                f"expected one value, or one for each of {self.num_envs} envs, got {len(values)}"
            )
        self._crew.set_attr(name, values)
