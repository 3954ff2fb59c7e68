"""Proximal policy optimization (Schulman et al., 2017)."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecrt.batching.concatenation import join, take
from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents.agent import Agent, Experience
from vecrt.learning.agents.normalization import CLIP, Moments
from vecrt.learning.architecture import Losses, PPOTargets
from vecrt.learning.parameters import PPOParameters


class Samples(NamedTuple):
    inputs: Any
    targets: PPOTargets


class PPO(Agent):
    """`PPO(architecture, parameters, spaces)`, where `architecture` is a class or makes an instance."""

    _parameter_class = PPOParameters
    _discounted: Any = 0.0  # Each env's discounted return so far.

    @property
    def _settings(self) -> PPOParameters:
        assert isinstance(self.parameters.algorithm, PPOParameters)
        return self.parameters.algorithm

    def _choose(self, observations: Any, masks: np.ndarray | None, explore: bool = True) -> np.ndarray:
        outputs = self.network.predict(self._normalizer(observations))
        return self._distribution.choose(outputs, masks, self._rng if explore else None)

    def _prepare(self, rollout: Rollout, moments: dict[str, Moments]) -> Samples:
        settings = self._settings
        if settings.normalize_rewards:
            moments["returns"] = Moments.of(self._discounted_returns(rollout))
            deviation = self._normalizer.moments.get("returns", Moments()).merge(moments["returns"]).deviation
            rollout = dataclasses.replace(rollout, rewards=np.clip(rollout.rewards / deviation, -CLIP, CLIP))
        inputs = self._normalizer(rollout.observations)
        outputs = self._predict_all(inputs, int(rollout.next_rows.max()) + 1)
        advantages = rollout.advantages(outputs["values"], settings.gamma, settings.gae_lambda)[rollout.valid]
        rows = np.flatnonzero(rollout.valid)
        outputs = {name: values[rows] for name, values in outputs.items()}
        actions = rollout.actions[rollout.valid]
        masks = None if rollout.masks is None else rollout.masks[rows]
        targets = PPOTargets(
            actions,
            self._distribution.log_probs(outputs, masks, actions).astype(np.float32),
            advantages.astype(np.float32),
            (advantages + outputs["values"]).astype(np.float32),
            masks,
        )
        return Samples(take(self._layout, inputs, rows), targets)

    def _discounted_returns(self, rollout: Rollout) -> np.ndarray:
        returns = rollout.rewards.copy()
        kept = self._settings.gamma * ~(rollout.terminated | rollout.truncated)
        for row, carried in zip(returns, kept):
            row += self._discounted
            self._discounted = row * carried
        return returns[rollout.valid]

    def _update(self, experiences: Sequence[Experience]) -> list[Losses]:
        inputs, targets = zip(*[experience.samples for experience in experiences])
        columns = [None if parts[0] is None else np.concatenate(parts) for parts in zip(*targets)]
        samples = Samples(join(self._layout, inputs), PPOTargets._make(columns))
        advantages = Moments.of(samples.targets.advantages)
        batches = self._minibatches(samples, advantages, self._batches_per_epoch(advantages))
        return [self.network.train_on_batch(*batch) for batch in batches]

    def _batches_per_epoch(self, advantages: Moments) -> int:
        # Of even size: a small remainder would get a whole step for a noisy gradient.
        return int(min(advantages.rows, max(1, round(advantages.rows / self.network.batch_size))))

    def _minibatches(self, samples: Samples, advantages: Moments, count: int) -> Iterator[Samples]:
        """Yield `count` batches per epoch. `advantages` has the moments of the whole update's."""
        scaled = (samples.targets.advantages - advantages.mean) / advantages.deviation
        targets = samples.targets._replace(advantages=scaled.astype(np.float32))
        for _ in range(self._settings.epochs if count else 0):
            for rows in np.array_split(self._rng.permutation(len(scaled)), count):
                chosen = PPOTargets._make([None if column is None else column[rows] for column in targets])
                yield Samples(take(self._layout, samples.inputs, rows), chosen)
