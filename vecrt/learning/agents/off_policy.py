"""What DQN and SAC share: learning from a replay buffer."""

import secrets
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecrt.batching.concatenation import take_leaf
from vecrt.batching.leaves import ArrayLeaf
from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents.agent import Agent, Notes
from vecrt.learning.agents.replay import Draw, Replay, Transitions
from vecrt.learning.architecture import Losses

_BATCHES_AT_ONCE = 8  # They share one draw from the buffer.


class OffPolicyAgent(Agent):
    """An agent that adds each rollout to `replay`, and learns from draws out of that buffer."""

    def build(self) -> None:
        """Add the replay buffer."""
        used = [
            position for position, leaf in enumerate(self._layout.leaves) if self.normalizer.is_used(leaf)
        ]
        self.replay = Replay(self._layout, self.settings.buffer_size, self.storage, used)
        self._owed = 0.0  # Gradient steps that are due and not yet taken. A fraction waits for more.

    def prepare(self, rollout: Rollout, notes: Notes) -> Transitions:
        """Return the rollout as the replay buffer takes it."""
        notes.carried["rollouts"] = notes.carried.get("rollouts", 0) + 1
        return Transitions(
            observations=rollout.observations,
            masks=rollout.masks,
            valid=rollout.valid,
            starts=rollout.starts,
            next_rows=rollout.next_rows,
            actions=rollout.actions,
            rewards=rollout.rewards,
            discounts=self.settings.gamma * ~rollout.terminated,
            goes_on=rollout.valid & ~(rollout.terminated | rollout.truncated),
            stream=notes.carried.setdefault("stream", secrets.randbits(64)),
            number=notes.carried["rollouts"],
        )

    def update(self, samples: Sequence[Transitions]) -> list[Losses]:
        """Add `samples` to the replay buffer, and take the gradient steps that are due."""
        settings = self.settings
        added = self.replay.added
        for rollout in samples:
            self.replay.add(rollout)
        if len(self.replay) < max(1, min(settings.learning_starts, settings.buffer_size // 2)):
            return []
        self._owed += settings.updates_per_step * (self.replay.added - added)
        normalize = self.normalizer.in_storage(self.storage)
        losses = []
        while self._owed >= 1:
            count = min(int(self._owed), _BATCHES_AT_ONCE)
            drawn = self.replay.sample(count * self.network.batch_size, settings.return_steps, self.rng)
            drawn = drawn._replace(
                observations=normalize(drawn.observations),
                next_observations=normalize(drawn.next_observations),
            )
            losses += self._train(drawn, count)
            self._owed -= count
        return losses

    @abstractmethod
    def _train(self, drawn: Draw, batches: int) -> list[Losses]:
        """Take a gradient step on each of `batches` equal parts of `drawn`, which is normalized."""

    def _part(self, number: int) -> slice:
        return slice(number * self.network.batch_size, (number + 1) * self.network.batch_size)

    def _rows_of(self, observations: Any, part: slice) -> Any:
        leaves: list[Any] = []
        for leaf, values in zip(self._layout.leaves, self._layout.split(observations)):
            if values is None:  # The networks ignore this leaf.
                leaves.append(None)
            elif isinstance(leaf, ArrayLeaf):
                leaves.append(values[part])
            else:
                leaves.append(take_leaf(values, np.arange(part.start, part.stop)))
        return self._layout.build(leaves)

    @property
    def transient(self) -> dict[str, Any]:
        return {
            "rng": self.rng,
            "owed": self._owed,
            "replay": self.replay.get_state(),
            "tails": self.replay.tails,
        }

    @transient.setter
    def transient(self, values: dict[str, Any]) -> None:
        self.rng = values["rng"]
        self._owed = values["owed"]
        self.replay.set_state(values["replay"])
        self.replay.tails = values["tails"]
