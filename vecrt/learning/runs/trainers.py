"""Where a run's experience comes from: envs beside the learner, or rollouts collected while it learns."""

import concurrent.futures
import contextlib
import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecrt.learning.agents.agent import Agent, Behaviour, Experience, State
from vecrt.learning.agents.collector import Collector
from vecrt.learning.agents.ppo import PPO
from vecrt.learning.architecture import ArchitectureFactory
from vecrt.learning.parameters import AgentParameters
from vecrt.learning.runs import migrations, watching
from vecrt.learning.runs.scoring import InfoLog, Reports
from vecrt.learning.runs.tasks import Survey, Tasks, survey
from vecrt.vector.lockstep import AsyncVectorEnv

_LAST_STEP_SECONDS = 10.0
_REBUILDING = ("max_restarts", "recycle_steps", "recycle_bytes")


class Collected(NamedTuple):
    """One rollout, with what the envs reported, and what each env's wrappers have learned."""

    experience: Experience
    reports: Reports
    learned: list[watching.Learned]


class Update(NamedTuple):
    collected: Sequence[Collected]
    losses: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that it takes to build a run's envs and agent. `first_step` keeps a resumed run's seeds new."""

    tasks: Tasks
    architecture: ArchitectureFactory
    parameters: AgentParameters
    num_envs: int
    algorithm: type[Agent] = PPO
    vector_kwargs: dict[str, Any] = field(default_factory=dict)
    first_step: int = 0
    log_info: Sequence[str] = ()
    max_lag: int | None = None
    parameters_for_games: AgentParameters | None = None  # In place of `parameters`, if agents take turns.

    def make_agent(self, found: Survey, copy: str = "online") -> Agent:
        chosen = self.parameters_for_games if found.takes_turns else None
        parameters = dataclasses.replace(chosen or self.parameters, mask_key=found.mask_key)
        return self.algorithm(self.architecture, parameters, found.spaces, copy)


class Trainer(Protocol):
    agent: Agent

    def update(self) -> Update:
        """Collect experience and learn from it."""

    def resting_envs(self) -> Any:
        """Wait for the rollouts that are under way, and return the envs."""

    def lend_envs(self) -> contextlib.AbstractContextManager[AsyncVectorEnv]:
        """Lend the envs for an evaluation. Afterwards training begins new episodes."""

    def close(self) -> None: ...


def on_one_machine(job: Job) -> Trainer:
    if job.max_lag:
        return LaggingTrainer(job, _Thread(job), job.max_lag)
    return LocalTrainer(job)


class LocalTrainer:
    """An agent beside its vector env. Trainers with different `stream`s draw different random numbers."""

    def __init__(self, job: Job, stream: Sequence[int] = ()) -> None:
        self._envs = envs = job.tasks.build(job.num_envs, **job.vector_kwargs)
        self._task_of_row = job.tasks.names_by_row(envs)
        self._job = job
        try:
            self.survey = survey(envs, job.parameters.mask_key, job.tasks.pad)
            self.agent = job.make_agent(self.survey)
            self._begin_episodes(self.agent.reseed(job.first_step, *stream))
        except BaseException:
            envs.close()
            raise

    def _begin_episodes(self, seed: int) -> None:
        self._log = InfoLog(self._envs, self._job.log_info, self._task_of_row)
        self._collector = Collector(self._log, seed, self.survey.mask_key)

    def collect(self) -> Collected:
        experience = self.agent.collect(self._collector)
        learned = self._envs.get_attr("learned_moments") if watching.is_watched(self._envs) else ()
        if any(learned) and any(map(self._job.vector_kwargs.get, _REBUILDING)):
            self._envs.set_attr("learned_moments", learned)  # An env that is rebuilt then gets them again.
        reports = self._log.scorer.take()
        if self._task_of_row:
            for row, total in zip(experience.episode_rows.tolist(), experience.episode_returns.tolist()):
                reports.setdefault(f"mean_return/{self._task_of_row[row]}", []).append(total)
        return Collected(experience, reports, list(learned))

    def collect_as_copy(self, behaviour: Behaviour) -> Collected:
        """Collect with the original's `behaviour`, and raise if collecting changed this copy's state.

        Such a change would never reach the original.
        """
        self.agent.set_policy(behaviour)
        collected = self.collect()
        if behaviour.state:
            self._check_state_is(behaviour.state)
        return collected

    def _check_state_is(self, expected: State) -> None:
        state = self.agent.get_state()
        for section, before in expected.items():
            after = state[section]
            if after.keys() != before.keys() or any(
                not np.array_equal(after[key], before[key]) for key in after
            ):
                raise ValueError(
                    f"{type(self.agent).__name__} changed its {section!r} while collecting. "
                    "With `max_lag` and on Ray a copy collects, so that would be lost: "
                    "change it in `update`"
                )

    def update(self) -> Update:
        collected = self.collect()
        return Update([collected], self.agent.learn([collected.experience]))

    def resting_envs(self) -> AsyncVectorEnv:
        return self._envs

    @contextlib.contextmanager
    def lend_envs(self) -> Iterator[AsyncVectorEnv]:
        yield self._envs
        self._begin_episodes(int(self.agent.rng.integers(2**30)))

    def cancel(self) -> None:
        """From another thread: end `collect` before its next step."""
        self._log.is_cancelled = True

    def get_transient(self) -> tuple[Any, ...]:
        """What the next update depends on, beside the agent's state."""
        return self._envs.snapshot(), self._collector.transient, self._log.latest, self.agent.transient

    def set_transient(self, values: tuple[Any, ...]) -> None:
        states, collected, self._log.latest, own = values
        self._envs.restore(states)
        self.agent.transient = migrations.agent_transient(own, self.agent)
        self._collector.transient = migrations.collector_transient(
            collected, self.agent, bool(self._envs.agents)
        )

    def close(self) -> None:
        self._envs.close()


class Collectors(Protocol):
    """Copies of the agent with their envs, which collect apart from the learner, in the order asked."""

    survey: Survey

    def begin(self, behaviour: Behaviour) -> Any:
        """Ask each for a rollout, and return what stands for this round."""

    def wait(self, round: Any) -> None: ...

    def finish(self, round: Any) -> list[Collected]: ...

    def resting_envs(self) -> Any: ...

    def lend_envs(self) -> contextlib.AbstractContextManager[AsyncVectorEnv]: ...

    def close(self) -> None: ...


class LaggingTrainer:
    """Keeps `max_lag` rounds of rollouts under way while the global copy learns from the oldest."""

    def __init__(self, job: Job, collectors: Collectors, max_lag: int) -> None:
        self._collectors = collectors
        self._max_lag = max_lag
        self._rounds: deque[Any] = deque()
        try:
            self.agent = job.make_agent(collectors.survey, "global")
            self.agent.reseed(job.first_step)
        except BaseException:
            collectors.close()
            raise

    def update(self) -> Update:
        behaviour = self.agent.get_policy()
        while len(self._rounds) <= self._max_lag:
            self._rounds.append(self._collectors.begin(behaviour))
        collected = self._collectors.finish(self._rounds.popleft())
        if not collected:  # Every actor of this round was lost.
            return Update([], {})
        return Update(collected, self.agent.learn([each.experience for each in collected]))

    def resting_envs(self) -> Any:
        for round in self._rounds:
            self._collectors.wait(round)
        return self._collectors.resting_envs()

    def lend_envs(self) -> contextlib.AbstractContextManager[AsyncVectorEnv]:
        self.resting_envs()
        return self._collectors.lend_envs()

    def close(self) -> None:
        self._collectors.close()


class _Thread:
    """`Collectors` on this machine: one copy of the agent, which a thread drives."""

    def __init__(self, job: Job) -> None:
        if job.vector_kwargs.get("num_workers") == 0:
            raise ValueError(
                "with `max_lag` the envs step while the learner works, so they need workers, not 0"
            )
        self._trainer = LocalTrainer(job, stream=[0])
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "vecrt-collect")
        self._last: list[concurrent.futures.Future[Collected]] = []
        self.survey = self._trainer.survey
        self.resting_envs = self._trainer.resting_envs
        self.lend_envs = self._trainer.lend_envs

    def begin(self, behaviour: Behaviour) -> concurrent.futures.Future[Collected]:
        self._last = [self._thread.submit(self._trainer.collect_as_copy, behaviour)]
        return self._last[0]

    def wait(self, round: concurrent.futures.Future[Collected]) -> None:
        round.result()

    def finish(self, round: concurrent.futures.Future[Collected]) -> list[Collected]:
        return [round.result()]

    def close(self) -> None:
        self._trainer.cancel()
        while concurrent.futures.wait(self._last, _LAST_STEP_SECONDS).not_done:  # An env hangs in its step.
            for process in self.resting_envs().processes:
                process.kill()
        self._thread.shutdown()
        self._trainer.close()
