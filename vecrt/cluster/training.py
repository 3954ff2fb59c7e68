"""Training with the envs, and a copy of the policy beside them, on Ray actors."""

import functools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from vecrt.cluster.collecting import Gradients
from vecrt.cluster.collectors import RayCollectors
from vecrt.cluster.placement import Needs
from vecrt.learning.agents.agent import Agent
from vecrt.learning.agents.minibatches import Summary
from vecrt.learning.agents.normalization import Moments
from vecrt.learning.agents.ppo import PPO
from vecrt.learning.architecture import Architecture, Losses, Step
from vecrt.learning.runs import training
from vecrt.learning.runs.parts import Envs
from vecrt.learning.runs.trainers import Job, LaggingTrainer, Trainer, Update
from vecrt.supervisor.checks import check_count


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
    direct: bool = True,
    encrypt: bool = True,
    ports: Sequence[int] | None = None,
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
    needs = Needs(
        num_actors=num_actors,
        cpus_per_actor=cpus_per_actor,
        gpus_per_actor=gpus_per_actor,
        resources=resources,
        runtime_env=runtime_env,
        placement_timeout=placement_timeout,
        direct=direct,
        encrypt=encrypt,
        ports=ports,
    )

    def trainer(job: Job) -> Trainer:
        if mode == "rollouts":
            lag = 1 if job.max_lag is None else job.max_lag
            return LaggingTrainer(job, RayCollectors(job, needs, max_actor_restarts), lag)
        if not issubclass(job.algorithm, PPO) or job.algorithm.update is not PPO.update:
            raise ValueError(
                "the mode 'gradients' is for PPO's own update: the others need the samples, so use 'rollouts'"
            )
        return GradientTrainer(job, RayCollectors(job, needs, max_actor_restarts))

    return training.train(env, out, max_lag=max_lag, _trainer=trainer, **settings)


class GradientTrainer(LaggingTrainer):
    """The samples stay on the actors, so those take turns with the learner."""

    def __init__(self, job: Job, collectors: RayCollectors) -> None:
        super().__init__(job, collectors, max_lag=0)
        self._actors = collectors

    def update(self) -> Update:
        agent, collectors = self.agent, self._actors
        assert isinstance(agent, PPO)
        round = collectors.ask(collectors.ready(), "collect_and_keep", agent.get_policy())
        collected = collectors.finish(round)
        if not collected:
            return Update([], {})
        experiences = [each.experience for each in collected]
        summary = functools.reduce(Summary.merge, [each.samples for each in experiences])
        agent.before_update(experiences)
        steps = agent.update_on(_Spread(collectors, list(round.results), summary))
        return Update(collected, agent.after_update(steps))


class _Spread:
    """`Batches` with a part of each on every actor."""

    def __init__(self, collectors: RayCollectors, actors: list[int], summary: Summary) -> None:
        self.summary = summary
        self._collectors = collectors
        self._actors = actors

    def shuffle(self, advantages: Moments, share: float) -> None:
        self._collectors.gather(self._collectors.ask(self._actors, "shuffle", advantages, share))

    def train(self, network: Architecture, step: Step) -> Losses | None:
        found = self._collectors.gather(
            self._collectors.ask(self._actors, "gradients", network.get_weights())
        )
        self._actors = list(found)
        parts = [part for part in found.values() if part is not None]
        return _apply(network, parts) if parts else None


def _apply(network: Architecture, parts: list[Gradients]) -> Losses:
    """Take one step with the mean of the parts, in which each counts by its rows."""
    total_rows = sum(part.rows for part in parts)

    def mean(values: Iterable[Any]) -> Any:
        return sum(part.rows / total_rows * value for part, value in zip(parts, values))

    def mean_by_name(dicts: list[dict[str, Any]]) -> dict[str, Any]:
        return {name: mean(each[name] for each in dicts) for name in dicts[0]}

    if changed := {index for part in parts for index in part.buffers}:
        weights = network.get_weights()
        for index in changed:
            old = weights[index]
            new = np.asarray(mean(part.buffers.get(index, old) for part in parts))
            weights[index] = np.asarray(new if old.dtype.kind == "f" else new.round(), old.dtype)
        network.set_weights(weights)
    gradients = [mean(arrays) for arrays in zip(*[part.arrays for part in parts])]
    norm = math.sqrt(sum(float(np.square(array).sum()) for array in gradients))
    limit = network.network_parameters.max_grad_norm
    network.apply_gradients(gradients, limit / norm if limit is not None and norm > limit else 1.0)
    return Losses(
        total=mean(part.losses.total for part in parts),
        losses=mean_by_name([part.losses.losses for part in parts]),
        gradient_norm=norm,
        extras=mean_by_name([part.losses.extras for part in parts]),
    )
