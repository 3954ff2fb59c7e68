"""The actors of a training run. A supervisor runs them as it does a vector env's; this adds the rounds."""

import dataclasses
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from vecrt.batching import pickling
from vecrt.board.protocol import LANES, Order, Reply, request
from vecrt.cluster.actors import explain_missing_module
from vecrt.cluster.backend import RayBackend
from vecrt.cluster.collecting import ActorCollector, job_for_actors
from vecrt.cluster.host import CLEAN_START
from vecrt.cluster.placement import Needs, Placement
from vecrt.learning.agents.agent import Behaviour
from vecrt.learning.runs.tasks import Survey
from vecrt.learning.runs.trainers import Collected, Job
from vecrt.learning.runs.watching import pooled
from vecrt.supervisor.backend import divide
from vecrt.supervisor.options import Options
from vecrt.supervisor.supervisor import Fault, Supervisor
from vecrt.system.clock import SLICE
from vecrt.vector.arguments import Indices, choose, value_list
from vecrt.worker.errors import Failure
from vecrt.worker.progress import CLOSE_SECONDS

logger = logging.getLogger("vecrt")

_ATTRIBUTES = "env_attributes"  # Of an `ActorCollector`.


@dataclass(eq=False)
class Round:
    """One call on several actors. One that is lost meanwhile gives no result."""

    awaited: set[int]
    results: dict[int, Any] = field(default_factory=dict)


class _Call(NamedTuple):
    """One actor's part in a round."""

    round: Round
    order: Order


class _TolerantSupervisor(Supervisor):
    """It goes on without an actor whose restarts are spent, for as long as another is left."""

    def __init__(self, backend: RayBackend, max_restarts: int) -> None:
        super().__init__(backend, Options(max_restarts=max_restarts), "train")
        self._recovery.restarts_after_calls = True
        self._retired: set[int] = set()

    def is_available(self, actor: int) -> bool:
        return actor not in self._retired and not self._recovery.unbuilt_of(actor)

    def _recover(self, lane: int, reply: Reply) -> Fault | None:
        fault = super()._recover(lane, reply)
        if fault is None or self._recovery.board is None:
            return fault
        self._retired.add(lane // LANES)
        if left := len(self.spans) - len(self._retired):
            logger.warning("going on with %d actors: %s", left, fault.error)
            return None
        fault.error.add_note(
            f"No actor is left, and max_actor_restarts={self._options.max_restarts} is spent."
        )
        return fault


class RayCollectors:
    """`Collectors` on Ray. Training never waits for a replacement while another actor is left."""

    def __init__(self, job: Job, needs: Needs, max_restarts: int) -> None:
        most_actors = max(1, job.num_envs // len(job.tasks))  # Each needs an env of every task.
        placement = Placement(needs, most_actors)
        job = job_for_actors(job, needs.cores, bool(needs.gpus_per_actor), CLEAN_START)
        self.num_envs = job.num_envs
        self.shares = divide(range(job.num_envs), placement.count)
        factories = [
            functools.partial(ActorCollector, dataclasses.replace(job, num_envs=len(share)), index)
            for index, share in enumerate(self.shares)
        ]
        self._backend = RayBackend(placement, factories, Options(), first_ready=False)
        self._backend.names_envs = False
        self._supervisor = _TolerantSupervisor(self._backend, max_restarts)
        # By actor, the calls that it has not answered. Only the first has been sent.
        self._calls: list[deque[_Call]] = [deque() for _ in self.shares]
        self._attributes: dict[str, dict[int, Any]] = {}  # What `set_attr` gave each env.
        self._have_old_attributes: set[int] = set()  # The replacements that a `set_attr` has missed.
        try:
            self._supervisor.start(slots=2, any_bounds=False)
            self.survey: Survey = self._first_survey()
        except BaseException as error:
            if isinstance(error, ImportError):
                explain_missing_module(error)
            self.close()
            raise

    def _first_survey(self) -> Survey:
        found: dict[int, Survey] = {}
        while not found:  # Every actor that is asked may be lost before it answers.
            found = self.gather(self.ask(self.ready(), "survey"))
        return next(iter(found.values()))

    def ready(self) -> list[int]:
        """The actors that can take work. It waits only if there are none."""
        self._take_replies(timeout=0)
        while not (actors := self._available()):
            self._take_replies(SLICE)
        return actors

    def _available(self) -> list[int]:
        return list(filter(self._supervisor.is_available, range(len(self.shares))))

    def ask(self, actors: Iterable[int], method: str, *arguments: Any) -> Round:
        """Call a method of each one's `ActorCollector`, after the calls that it has already."""
        round = Round(set())
        pickled = pickling.dumps(arguments)
        for actor in actors:
            self._add_call(round, actor, method, pickled)
        return round

    def _add_call(self, round: Round, actor: int, method: str, pickled: bytes) -> None:
        if not self._supervisor.is_available(actor):
            return
        if actor in self._have_old_attributes:
            self._have_old_attributes.remove(actor)
            attributes = self._supervisor.histories[actor].attributes[_ATTRIBUTES]
            self._add_order(Round(set()), actor, request("set", [actor], _ATTRIBUTES, [attributes]))
        round.awaited.add(actor)
        arguments = pickling.dumps_reply(((method, pickled), {}))
        self._add_order(round, actor, request("call", [actor], "answer", arguments))

    def _add_order(self, round: Round, actor: int, order: Order) -> None:
        self._calls[actor].append(_Call(round, order))
        if len(self._calls[actor]) == 1:
            self._supervisor.submit({LANES * actor: order})

    def gather(self, round: Round) -> dict[int, Any]:
        """Return the results by actor. An error in an env or a network is raised."""
        while round.awaited:
            self._take_replies(SLICE)
        for result in round.results.values():
            if isinstance(result, Failure):
                raise result.exception()
        return dict(sorted(round.results.items()))

    def _take_replies(self, timeout: float) -> None:
        self._backend.needs_room = not self._available()
        replies = self._supervisor.wait(every=False, timeout=timeout, once=True) or {}
        for lane, message in replies.items():
            actor = lane // LANES
            calls = self._calls[actor]
            round = calls.popleft().round
            if calls:
                self._supervisor.submit({lane: calls[0].order})
            if actor in round.awaited:
                round.awaited.remove(actor)
                (pickled,) = pickling.loads(message)
                round.results[actor] = pickling.loads(pickled)
        self._stop_awaiting_lost_actors()

    def _stop_awaiting_lost_actors(self) -> None:
        for actor, calls in enumerate(self._calls):
            if calls and not self._supervisor.is_available(actor):
                for call in calls:
                    call.round.awaited.discard(actor)
                self._calls[actor] = deque([calls[0]])  # The supervisor repeats that on the replacement.

    def begin(self, behaviour: Behaviour) -> Round:
        return self.ask(self.ready(), "collect", behaviour)

    def wait(self, round: Round) -> None:
        """An actor takes its calls in turn, so one about its envs waits for its rollouts anyway."""

    def finish(self, round: Round) -> list[Collected]:
        collected = list(self.gather(round).values())
        if learned := [own for each in collected for own in each.learned if own]:
            self._remember("learned_moments", dict.fromkeys(range(self.num_envs), pooled(learned)))
        return collected

    def set_attr(self, name: str, values: dict[int, Any]) -> None:
        """`values` are by env."""

        def arguments(share: range) -> tuple[Any, ...]:
            own = _own_values(values, share)
            return name, list(own.values()), list(own)

        self.ask_envs("set_attr", list(values), arguments, {})
        self._remember(name, values)
        self._have_old_attributes |= set(range(len(self.shares))) - set(self._available())

    def _remember(self, name: str, values: dict[int, Any]) -> None:
        """An actor that is replaced sets this attribute of its envs."""
        self._attributes[name] = self._attributes.pop(name, {}) | values
        for history, share in zip(self._supervisor.histories, self.shares):
            own = {key: _own_values(each, share) for key, each in self._attributes.items()}
            history.attributes[_ATTRIBUTES] = pickling.dumps(own)

    def ask_envs(
        self,
        method: str,
        envs: list[int],
        arguments: Callable[[range], tuple[Any, ...]],
        keywords: dict[str, Any],
    ) -> tuple[Any, ...]:
        """Call a method of the vector env of each actor that has some of `envs`. Return each env's result.

        `arguments` makes those for an actor's share. The method must answer for `envs` in their order.
        """
        pickles = {
            actor: pickling.dumps((method, arguments(share), keywords))
            for actor, share in enumerate(self.shares)
            if any(env in share for env in envs)
        }
        round = Round(set())
        for actor, pickled in pickles.items():
            self._add_call(round, actor, "ask_envs", pickled)
        found: dict[int, Any] = {}
        for actor, results in self.gather(round).items():
            found.update(zip([env for env in envs if env in self.shares[actor]], results or ()))
        return tuple(found.get(env) for env in envs)

    def resting_envs(self) -> "RemoteEnvs":
        return RemoteEnvs(self)

    def lend_envs(self) -> NoReturn:
        raise NotImplementedError("the envs are on the actors")

    def close(self) -> None:
        """An actor's `close` is that of all its envs, each of which has its own time."""
        self._supervisor.close(CLOSE_SECONDS * (len(self.shares[0]) + 3))


def _own_values(values: dict[int, Any], share: range) -> dict[int, Any]:
    """By the places of the envs in their actor."""
    return {env - share.start: value for env, value in values.items() if env in share}


class RemoteEnvs:
    """`run.envs` on Ray. An env whose actor is lost, or is being replaced, has None as its result."""

    def __init__(self, collectors: RayCollectors) -> None:
        self._collectors = collectors
        self.num_envs = collectors.num_envs

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._collectors.ask_envs("call", self._choose(None), lambda share: (name, *args), kwargs)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        return self._ask_some("get_attr", name, indices)

    def apply(self, function: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        return self._ask_some("apply", function, indices)

    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        envs = self._choose(indices)
        self._collectors.set_attr(name, dict(zip(envs, value_list(values, len(envs)))))

    def _ask_some(self, method: str, argument: Any, indices: Indices) -> tuple[Any, ...]:
        envs = self._choose(indices)

        def arguments(share: range) -> tuple[Any, ...]:
            return argument, [env - share.start for env in envs if env in share]

        return self._collectors.ask_envs(method, envs, arguments, {})

    def _choose(self, indices: Indices) -> list[int]:
        return choose(indices, self.num_envs)
