"""Deep Q-learning (Mnih et al., 2015), with the double estimate (van Hasselt et al., 2016)."""

import functools
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from vecrt.acting.policy import Decision
from vecrt.learning.agents.actions import ILLEGAL, apply_masks
from vecrt.learning.agents.off_policy import OffPolicyAgent
from vecrt.learning.agents.replay import Draw
from vecrt.learning.architecture import DQNTargets, Losses, Step
from vecrt.learning.parameters import DQNParameters


class DQN(OffPolicyAgent):
    """Double Q-learning with multi-step returns, for Discrete actions.

    Build it as `DQN(architecture, parameters, spaces)`.

    Attributes:
        target: The target network, "main/target".
    """

    parameters_class = DQNParameters

    def _check_spaces(self) -> None:
        if not isinstance(self.spaces.action, Discrete):
            raise TypeError(f"DQN needs Discrete actions, got {self.spaces.action}: use PPO")

    def build(self) -> None:
        """Add the replay buffer and the target network."""
        super().build()
        self.target = self.add_network("main/target", like=self.network)

    @property
    def epsilon(self) -> float:
        """The chance of a random action while exploring. It falls with `progress`."""
        settings = self.settings
        return float(
            np.interp(self.progress, [0, settings.exploration_fraction], [1, settings.final_epsilon])
        )

    def decide(self, observations: Any, masks: np.ndarray | None, states: Any, explores: bool) -> Decision:
        """Take the legal action with the highest Q-value, or if it `explores`, sometimes a random one."""
        scores = self.network.predict(observations)["q_values"]
        if explores:
            at_random = (self.rng.random((len(scores), 1)) < self.epsilon) & (scores > ILLEGAL)
            scores = np.where(at_random, self.rng.random(scores.shape), scores)
        return Decision(apply_masks(scores, masks).argmax(1))

    def _train(self, drawn: Draw, batches: int) -> list[Losses]:
        returns = self._returns(drawn)
        losses = []
        for part in map(self._part, range(batches)):
            targets = DQNTargets(drawn.actions[part], returns[part])
            losses.append(self._step(self._rows_of(drawn.observations, part), targets))
        self.target.follow(self.network, 1 - (1 - self.settings.target_rate) ** batches)
        losses[0].extras["epsilon"] = self.epsilon
        return losses

    def _returns(self, drawn: Draw) -> Any:
        scores = self.network.predict_stored(drawn.next_observations)["q_values"]
        if drawn.next_masks is not None:
            scores = self.storage.module.where(drawn.next_masks, scores, ILLEGAL)
        rows = self.storage.put(np.arange(len(scores)))
        values = self.target.predict_stored(drawn.next_observations)["q_values"][rows, scores.argmax(1)]
        return self.storage.cast(drawn.rewards + drawn.discounts * values, np.float32)

    @functools.cached_property
    def _step(self) -> Step:
        return self.network.capture(self.network.train_on_stored, [self.network])
