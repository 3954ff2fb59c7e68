"""What DQN and SAC share: learning from a replay buffer."""

from abc import abstractmethod
from collections.abc import Sequence

from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents.agent import Agent, Experience
from vecrt.learning.agents.normalization import Moments
from vecrt.learning.agents.replay import Replay, Transitions
from vecrt.learning.architecture import Losses

_BATCHES_AT_ONCE = 8  # They share one draw from the buffer.


class OffPolicyAgent(Agent):
    _transient = "_replay", "_owed"

    def _build(self, copy: str) -> None:
        self._replay = Replay(self._layout, self._settings.buffer_size)
        self._owed = 0.0  # Gradient steps.

    def _prepare(self, rollout: Rollout, moments: dict[str, Moments]) -> Transitions:
        return Transitions.of(rollout, self._settings.gamma, self._settings.return_steps)

    def _update(self, experiences: Sequence[Experience]) -> list[Losses]:
        settings = self._settings
        for experience in experiences:
            self._replay.add(experience.samples)
        # A full buffer may be a chunk short of its size.
        if len(self._replay) < max(1, min(settings.learning_starts, settings.buffer_size // 2)):
            return []
        self._owed += settings.updates_per_step * sum(experience.transitions for experience in experiences)
        losses = []
        while self._owed >= 1:
            count = min(int(self._owed), _BATCHES_AT_ONCE)
            drawn = self._replay.sample(count * self.network.batch_size, self._rng)
            losses += self._train(drawn._replace(observations=self.normalizer(drawn.observations)), count)
            self._owed -= count
        return losses

    @abstractmethod
    def _train(self, drawn: Transitions, batches: int) -> list[Losses]:
        """Take a gradient step on each of `batches` equal parts of `drawn`, which is normalized."""
