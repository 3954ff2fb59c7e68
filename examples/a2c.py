"""An algorithm of your own: advantage actor-critic, with one gradient step for each rollout.

python examples/a2c.py
vecrt train CartPole-v1 --algo examples.a2c:A2C --architecture examples.a2c:Network --set rollout_steps=8
"""

import tempfile
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vecrt import learning
from vecrt.learning import losses


@dataclass(frozen=True, kw_only=True)
class A2CParameters(learning.AlgorithmParameters):
    rollout_steps: int = 5
    value_coefficient: float = 0.5


class Targets(NamedTuple):
    actions: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray


class Network(learning.TorchArchitecture):
    def loss(self, outputs, targets):
        log_probs, entropy = losses.log_probs_and_entropy(outputs, targets.actions, self.choice_sizes)
        policy_loss = -(log_probs * targets.advantages).mean()
        value_loss = (outputs["values"] - targets.returns).square().mean()
        total = policy_loss + self.ap.algorithm.value_coefficient * value_loss
        return total, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


class A2C(learning.Agent):
    parameters_class = A2CParameters

    def prepare(self, rollout, notes):
        observations = self.normalizer(rollout.observations)
        values = self.network.predict(observations)["values"]
        advantages = rollout.advantages(values, self.settings.gamma, 1.0)[rollout.valid].astype(np.float32)
        rows = np.flatnonzero(rollout.valid)
        return observations[rows], Targets(
            rollout.actions[rollout.valid], advantages, advantages + values[rows]
        )

    def update(self, samples):
        return [self.network.train_on_batch(observations, targets) for observations, targets in samples]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        learning.train("CartPole-v1", out, algo=A2C, architecture=Network, steps=20_000)
        result = learning.evaluate(out, 16, algo=A2C, architecture=Network)
    print(f"mean return: {result['mean_return']:.0f}")
