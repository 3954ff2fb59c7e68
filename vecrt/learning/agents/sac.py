"""Soft actor-critic, with a learned temperature (Haarnoja et al., 2018)."""

import functools
import math
from typing import Any

import numpy as np

from vecrt.acting.policy import Decision
from vecrt.learning.agents.actions import squash
from vecrt.learning.agents.agent import State
from vecrt.learning.agents.off_policy import OffPolicyAgent
from vecrt.learning.agents.replay import Draw
from vecrt.learning.architecture import ActorTargets, CriticTargets, Inputs, Losses, Step
from vecrt.learning.parameters import SACParameters

# Adam moves the temperature's logarithm. These are the names of its four numbers in a checkpoint.
_TEMPERATURE = ("log", "mean", "square", "steps")


class SAC(OffPolicyAgent):
    """Soft actor-critic with a learned temperature, for Box actions that have bounds.

    Build it as `SAC(architecture, parameters, spaces)`. Its networks are "main", the actor, and "critic".
    """

    parameters_class = SACParameters

    def _check_spaces(self) -> None:
        if self._actions.sizes or not all(part.is_bounded for part in self._actions.parts):
            raise TypeError(f"SAC needs float Box actions with bounds, got {self.spaces.action}: use PPO")

    def build(self) -> None:
        """Add the replay buffer, the critic with its target, and the temperature."""
        super().build()
        self._critic = self.add_network(f"critic/{self._copy}")
        self._target = self.add_network("critic/target", like=self._critic)
        self._temperature = self.storage.put(np.array([math.log(self.settings.temperature), 0, 0, 0]))

    def decide(self, observations: Any, masks: np.ndarray | None, states: Any, explores: bool) -> Decision:
        """Return the tanh of the Gaussian's mean, or if it `explores`, of a sample."""
        outputs = self.network.predict(observations)
        return Decision(np.tanh(self._actions.choose(outputs, None, self.rng if explores else None)))

    def _train(self, drawn: Draw, batches: int) -> list[Losses]:
        shape = batches, 2, self.network.batch_size, self._actions.reals
        noise = self.storage.put(self.rng.standard_normal(shape, np.float32))
        rate = self.storage.put(np.array(self.network.get_variable_value("learning_rate"), np.float64))
        losses = []
        for number in range(batches):
            part = self._part(number)
            batch = Draw(
                observations=self._rows_of(drawn.observations, part),
                actions=drawn.actions[part],
                rewards=drawn.rewards[part],
                discounts=drawn.discounts[part],
                next_observations=self._rows_of(drawn.next_observations, part),
                next_masks=None,
            )
            losses.append(self._step(batch, noise[number], rate))
        return losses

    @functools.cached_property
    def _step(self) -> Step:
        return self.network.capture(self._plain_step, list(self.networks.values()), [self._temperature])

    def _plain_step(self, batch: Draw, noise: Any, rate: Any) -> Losses:
        xp = self.storage.module
        now = batch.observations
        later = batch.next_observations
        temperature = self.storage.cast(xp.exp(self._temperature[0]), np.float32)

        next_actions, next_log_probs = squash(self.network.predict_stored(later), noise[1], xp)
        values = xp.amin(self._target.predict_stored(Inputs(later, actions=next_actions))["q_values"], 1)
        returns = batch.rewards + batch.discounts * (values - temperature * next_log_probs)
        critic = self._critic.train_on_stored(
            Inputs(now, actions=batch.actions), CriticTargets(self.storage.cast(returns, np.float32))
        )
        self._target.follow(self._critic, self.settings.target_rate)

        actions, log_probs = squash(self.network.predict_stored(now), noise[0], xp)
        slopes = self._critic.get_stored_action_gradients(Inputs(now, actions=actions))
        actor = self.network.train_on_stored(now, ActorTargets(noise[0], slopes, temperature))

        entropy = -log_probs.mean()
        wanted = self.settings.target_entropy
        if wanted is None:
            wanted = -self._actions.reals
        self._move_temperature(entropy - wanted, rate)
        return Losses(
            total=critic.total + actor.total,
            losses=critic.losses | actor.losses,
            gradient_norm=(critic.gradient_norm**2 + actor.gradient_norm**2) ** 0.5,
            extras=critic.extras | actor.extras | {"entropy": entropy, "temperature": temperature},
        )

    def _move_temperature(self, gradient: Any, rate: Any) -> None:
        """One step of Adam, in place: the four names are views of `_temperature`."""
        log, mean, square, steps = (self._temperature[at : at + 1] for at in range(4))
        steps += 1
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient**2 - square)
        deviation = (square / (1 - 0.999**steps)) ** 0.5 + 1e-8
        log -= rate * mean / (1 - 0.9**steps) / deviation

    def get_state(self) -> State:
        numbers = map(np.array, self.storage.get(self._temperature).tolist())
        return {**super().get_state(), "temperature": dict(zip(_TEMPERATURE, numbers))}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._temperature[:] = self.storage.put(
            np.array([state["temperature"][name] for name in _TEMPERATURE])
        )
