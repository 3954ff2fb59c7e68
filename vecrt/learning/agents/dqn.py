"""Deep Q-learning (Mnih et al., 2015), with the double estimate (van Hasselt et al., 2016)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from vecrt.batching.concatenation import take
from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents.actions import ILLEGAL, apply_masks
from vecrt.learning.agents.agent import Agent, Experience, in_order, numbered
from vecrt.learning.agents.normalization import Moments
from vecrt.learning.agents.replay import Replay, Transitions
from vecrt.learning.architecture import ArchitectureFactory, DQNTargets, Losses, SpacesDefinition
from vecrt.learning.parameters import AgentParameters, DQNParameters

_BATCHES_AT_ONCE = 8  # They share one draw from the buffer and one pass for their targets.


class DQN(Agent):
    """`DQN(architecture, parameters, spaces)`, for Discrete actions. `target` is the copy "main/target"."""

    _parameter_class = DQNParameters

    def __init__(
        self,
        architecture: ArchitectureFactory,
        parameters: AgentParameters,
        spaces: SpacesDefinition,
        copy: str = "online",
    ) -> None:
        if not isinstance(spaces.action, Discrete):
            raise TypeError(f"DQN needs Discrete actions, got {spaces.action}: use PPO")
        super().__init__(architecture, parameters, spaces, copy)
        assert isinstance(parameters.algorithm, DQNParameters)
        self._settings = parameters.algorithm
        self.target = architecture(parameters, spaces, "main/target")
        self.target.get_model()
        self.target.set_weights(self.network.get_weights())
        self._replay = Replay(self._layout, self._settings.buffer_size)
        self._owed = 0.0  # Gradient steps.

    def _choose(self, observations: Any, masks: np.ndarray | None, explore: bool = True) -> np.ndarray:
        scores = self.network.predict(self._normalizer(observations))["q_values"]
        if explore:
            settings = self._settings
            epsilon = np.interp(
                self.progress, [0, settings.exploration_fraction], [1, settings.final_epsilon]
            )
            at_random = (self._rng.random((len(scores), 1)) < epsilon) & (scores > ILLEGAL)
            scores = np.where(at_random, self._rng.random(scores.shape), scores)
        return apply_masks(scores, masks).argmax(1)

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
            losses += self._train(count)
            self.target.set_weights(self.network.get_weights(), 1 - (1 - settings.target_rate) ** count)
            self._owed -= count
        return losses

    def _train(self, batches: int) -> list[Losses]:
        drawn = self._replay.sample(batches * self.network.batch_size, self._rng)
        inputs = self._normalizer(drawn.observations)
        later = take(self._layout, inputs, drawn.next_rows)
        masks = None if drawn.masks is None else drawn.masks[drawn.next_rows]
        best = apply_masks(self.network.predict(later)["q_values"], masks).argmax(1)
        values = self.target.predict(later)["q_values"][np.arange(len(best)), best]
        returns = (drawn.rewards + drawn.discounts * values).astype(np.float32)
        return [
            self.network.train_on_batch(
                take(self._layout, inputs, drawn.rows[part]), DQNTargets(drawn.actions[part], returns[part])
            )
            for part in np.split(np.arange(len(best)), batches)
        ]

    def _state(self) -> dict[str, dict[str, np.ndarray]]:
        return {**super()._state(), "target": numbered(self.target.get_weights())}

    def _load_state(self, state: dict[str, dict[str, np.ndarray]]) -> None:
        super()._load_state(state)
        self.target.set_weights(in_order(state["target"]))
