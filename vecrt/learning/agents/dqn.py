"""Deep Q-learning (Mnih et al., 2015), with the double estimate (van Hasselt et al., 2016)."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from vecrt.batching.concatenation import take
from vecrt.learning.agents.actions import ILLEGAL, apply_masks
from vecrt.learning.agents.off_policy import OffPolicyAgent
from vecrt.learning.agents.replay import Transitions
from vecrt.learning.architecture import DQNTargets, Losses
from vecrt.learning.parameters import DQNParameters


class DQN(OffPolicyAgent):
    """`DQN(architecture, parameters, spaces)`, for Discrete actions. `target` is the copy "main/target"."""

    _parameter_class = DQNParameters

    def _check_spaces(self) -> None:
        if not isinstance(self._spaces.action, Discrete):
            raise TypeError(f"DQN needs Discrete actions, got {self._spaces.action}: use PPO")

    def _build(self, copy: str) -> None:
        super()._build(copy)
        self.target = self._add_network("main/target", "target", like=self.network)

    def _act(self, inputs: Any, masks: Any, starts: Any, rng: np.random.Generator | None) -> np.ndarray:
        scores = self.network.predict(inputs)["q_values"]
        if rng is not None:
            settings = self._settings
            epsilon = np.interp(
                self.progress, [0, settings.exploration_fraction], [1, settings.final_epsilon]
            )
            at_random = (rng.random((len(scores), 1)) < epsilon) & (scores > ILLEGAL)
            scores = np.where(at_random, rng.random(scores.shape), scores)
        return apply_masks(scores, masks).argmax(1)

    def _train(self, drawn: Transitions, batches: int) -> list[Losses]:
        later = take(self._layout, drawn.observations, drawn.next_rows)
        masks = None if drawn.masks is None else drawn.masks[drawn.next_rows]
        best = apply_masks(self.network.predict(later)["q_values"], masks).argmax(1)
        values = self.target.predict(later)["q_values"][np.arange(len(best)), best]
        returns = (drawn.rewards + drawn.discounts * values).astype(np.float32)
        losses = [
            self.network.train_on_batch(
                take(self._layout, drawn.observations, drawn.rows[part]),
                DQNTargets(drawn.actions[part], returns[part]),
            )
            for part in np.split(np.arange(len(best)), batches)
        ]
        self.target.set_weights(self.network.get_weights(), 1 - (1 - self._settings.target_rate) ** batches)
        return losses
