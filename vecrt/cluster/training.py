"""Training with the envs, and a copy of the policy beside them, on Ray actors."""

import functools
import math
import os
from typing import Any, Literal

import numpy as np
import ray

from vecrt.cluster.crew import Crew, Seat
from vecrt.cluster.placement import Needs
from vecrt.learning.agents.agent import Agent
from vecrt.learning.agents.minibatches import Summary
from vecrt.learning.agents.normalization import Moments
from vecrt.learning.agents.ppo import PPO
from vecrt.learning.architecture import Architecture, Losses, Step
from vecrt.learning.runs import training
from vecrt.learning.runs.parts import Envs
from vecrt.learning.runs.trainers import Job, LaggingTrainer, Trainer, Update
from vecrt.supervisor.options import check_count


def train(
    env: Envs,
    out: str | os.PathLike[str],
    *,
    mode: Literal["rollouts", "gradients"] = "rollouts",
    max_lag: int | None = None,
    max_actor_restarts: int = 10,
    num_actors: int | None = None,
    cpus_per_actor: float = 1,
    gpus_per_actor: float = 0,
    resources: dict[str, float] | None = None,
    runtime_env: dict[str, Any] | None = None,
    placement_timeout: float = 10.0,
    **settings: Any,
) -> Agent:
    """`vecrt.learning.train`, which takes the `settings`, with `num_envs` divided among actors.

    Args:
        mode: What actors return. With "gradients", for PPO, their samples never leave them.
        max_lag: By how many updates the weights behind a rollout may be old, 1 by default. 0 takes turns
            with the learner.
        max_actor_restarts: How often each actor may be replaced. After that the others go on without it.

    The other arguments are those of `RayVectorEnv`.
    """
    if mode not in ("rollouts", "gradients"):
        raise ValueError(f"`mode` must be 'rollouts' or 'gradients', got {mode!r}")
    check_count("max_actor_restarts", max_actor_restarts, 0, optional=False)
    needs = Needs(num_actors, cpus_per_actor, gpus_per_actor, resources, runtime_env, placement_timeout)

    def trainer(job: Job) -> Trainer:
        if mode == "rollouts":
            lag = 1 if job.max_lag is None else job.max_lag
            return LaggingTrainer(job, Crew(job, needs, max_actor_restarts), lag)
        if not issubclass(job.algorithm, PPO) or job.algorithm.update is not PPO.update:
            raise ValueError(
                "the mode 'gradients' is for PPO's own update: the others need the samples, so use 'rollouts'"
            )
        return GradientTrainer(job, Crew(job, needs, max_actor_restarts))

    return training.train(env, out, max_lag=max_lag, _trainer=trainer, **settings)


class GradientTrainer(LaggingTrainer):
    """The samples stay on the actors, so those take turns with the learner."""

    def __init__(self, job: Job, crew: Crew) -> None:
        super().__init__(job, crew, max_lag=0)
        self._crew = crew

    def update(self) -> Update:
        agent, crew = self.agent, self._crew
        assert isinstance(agent, PPO)
        behaviour = ray.put(agent.get_policy())
        found = crew.gather({seat: seat.handle.collect_and_keep.remote(behaviour) for seat in crew.ready()})
        if not found:
            return Update([], {})
        experiences = [each.experience for each in found.values()]
        summary = functools.reduce(Summary.merge, [each.samples for each in experiences])
        agent.before_update(experiences)
        steps = agent.update_on(_Spread(crew, list(found), summary))
        return Update(list(found.values()), agent.after_update(steps))


class _Spread:
    """`Batches` with a part of each on every actor. The mean of their gradients is weighted by their rows."""

    def __init__(self, crew: Crew, seats: list[Seat], summary: Summary) -> None:
        self._crew, self._seats, self.summary = crew, seats, summary

    def shuffle(self, advantages: Moments, share: float) -> None:
        for seat in self._seats:
            seat.handle.shuffle.remote(advantages, share)

    def train(self, network: Architecture, step: Step) -> Losses | None:
        weights = ray.put(network.get_weights())
        parts = self._crew.gather({seat: seat.handle.gradients.remote(weights) for seat in self._seats})
        self._seats = list(parts)
        return self._apply(network, *zip(*filter(None, parts.values()))) if any(parts.values()) else None

    @staticmethod
    def _apply(network: Architecture, rows: Any, gradients: Any, losses: Any, buffers: Any) -> Losses:
        shares = [count / sum(rows) for count in rows]

        def mean(values: Any) -> Any:
            return sum(share * value for share, value in zip(shares, values))

        if changed := set().union(*buffers):
            weights = network.get_weights()
            for index in changed:
                old = weights[index]
                new = np.asarray(mean([own.get(index, old) for own in buffers]))
                weights[index] = np.asarray(new if old.dtype.kind == "f" else new.round(), old.dtype)
            network.set_weights(weights)
        joined = [mean(arrays) for arrays in zip(*gradients)]
        norm = math.sqrt(sum(float(np.square(array).sum()) for array in joined))
        limit = network.network_parameters.max_grad_norm
        network.apply_gradients(joined, limit / norm if limit is not None and norm > limit else 1.0)
        totals, parts, _, extras = zip(*losses)
        named = [
            {name: mean([each[name] for each in dicts]) for name in dicts[0]} for dicts in (parts, extras)
        ]
        return Losses(mean(totals), named[0], norm, named[1])
