"""The one loop that runs a policy: in the caller, in a worker or in a Ray actor, for every purpose."""

from typing import Any, Protocol

import numpy as np

from vecrt.acting.actor import Actor, Choice
from vecrt.batching.batch import Batch


class Envs(Protocol):
    """Where batches come from. The first result of each row is the observation at which it stands."""

    def receive(self) -> Batch: ...

    def send(self, batch: Batch, actions: Any, wanted: np.ndarray | None) -> None:
        """Step the rows of `batch`, or those that are `wanted`."""


class Job(Protocol):
    """What the policy is run for: a rollout, or a list of episodes."""

    @property
    def is_done(self) -> bool: ...

    def take(self, batch: Batch, masks: np.ndarray | None) -> np.ndarray | None:
        """Take in results. Returns which of their rows want an action, or None if all do."""

    def give(self, batch: Batch, choice: Choice | None, wanted: np.ndarray | None) -> None:
        """Send the envs on their way. There is no `choice` if no row wanted one."""


def act_until_done(envs: Envs, actor: Actor, job: Job) -> None:
    """If `envs.receive` raises, this can be called again, and goes on from there."""
    while not job.is_done:
        batch = envs.receive()
        masks = actor.mask_reader.read(batch) if actor.mask_reader else None
        wanted = job.take(batch, masks)
        choice = actor.decide(batch, masks, wanted) if wanted is None or wanted.any() else None
        job.give(batch, choice, wanted)
