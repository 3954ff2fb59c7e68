"""Soft actor-critic, with a learned temperature (Haarnoja et al., 2018)."""

import math
from typing import Any

import numpy as np

from vecrt.batching.concatenation import take
from vecrt.learning.agents.actions import squash
from vecrt.learning.agents.agent import State
from vecrt.learning.agents.off_policy import OffPolicyAgent
from vecrt.learning.agents.replay import Transitions
from vecrt.learning.architecture import ActorTargets, CriticTargets, Inputs, Losses
from vecrt.learning.parameters import SACParameters


class SAC(OffPolicyAgent):
    """`SAC(architecture, parameters, spaces)`, for Box actions. Its networks are "main" and "critic"."""

    _parameter_class = SACParameters

    def _check_spaces(self) -> None:
        if self._actions.sizes or not all(part.is_bounded for part in self._actions.parts):
            raise TypeError(f"SAC needs float Box actions with bounds, got {self._spaces.action}: use PPO")

    def _build(self, copy: str) -> None:
        super()._build(copy)
        self._critic = self._add_network(f"critic/{copy}", "critic.weights")
        self._target = self._add_network("critic/target", "critic.target", like=self._critic)
        self._temperature = _Temperature(self._settings.temperature)

    def _act(self, inputs: Any, masks: Any, starts: Any, rng: np.random.Generator | None) -> np.ndarray:
        return np.tanh(self._actions.choose(self.network.predict(inputs), None, rng))

    def _train(self, drawn: Transitions, batches: int) -> list[Losses]:
        return [self._step(drawn, part) for part in np.split(np.arange(len(drawn.rows)), batches)]

    def _step(self, drawn: Transitions, part: np.ndarray) -> Losses:
        size, temperature = len(part), self._temperature.value
        rows = np.concatenate([drawn.rows[part], drawn.next_rows[part]])
        both, now, later = (take(self._layout, drawn.observations, x) for x in (rows, *np.split(rows, 2)))
        noise = self._rng.standard_normal((2 * size, self._actions.reals), np.float32)
        actions, log_probs = squash(self.network.predict(both), noise)

        values = self._target.predict(Inputs(later, actions=actions[size:]))["q_values"].min(1)
        returns = drawn.rewards[part] + drawn.discounts[part] * (values - temperature * log_probs[size:])
        critic = self._critic.train_on_batch(
            Inputs(now, actions=drawn.actions[part]), CriticTargets(returns.astype(np.float32))
        )
        self._target.set_weights(self._critic.get_weights(), self._settings.target_rate)

        slopes = self._critic.get_action_gradients(Inputs(now, actions=actions[:size]))
        actor = self.network.train_on_batch(now, ActorTargets(noise[:size], slopes, np.float32(temperature)))

        entropy, wanted = -float(log_probs[:size].mean()), self._settings.target_entropy
        surplus = entropy - (-self._actions.reals if wanted is None else wanted)
        self._temperature.step(surplus, self.network.get_variable_value("learning_rate"))
        return Losses(
            critic.total + actor.total,
            critic.losses | actor.losses,
            math.hypot(critic.gradient_norm, actor.gradient_norm),
            critic.extras | {"entropy": entropy, "temperature": temperature},
        )

    def get_state(self) -> State:
        numbers = {name: np.asarray(value) for name, value in vars(self._temperature).items()}
        return {**super().get_state(), "temperature": numbers}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        vars(self._temperature).update({name: float(value) for name, value in state["temperature"].items()})


class _Temperature:
    """The weight of the entropy. Adam moves its logarithm."""

    def __init__(self, value: float) -> None:
        self.log, self.mean, self.square, self.steps = math.log(value), 0.0, 0.0, 0.0

    @property
    def value(self) -> float:
        return math.exp(self.log)

    def step(self, gradient: float, rate: float) -> None:
        self.steps += 1
        self.mean += 0.1 * (gradient - self.mean)
        self.square += 0.001 * (gradient**2 - self.square)
        deviation = math.sqrt(self.square / (1 - 0.999**self.steps)) + 1e-8
        self.log -= rate * self.mean / (1 - 0.9**self.steps) / deviation
