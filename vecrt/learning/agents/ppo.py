"""Proximal policy optimization (Schulman et al., 2017), with or without memory."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecrt.batching.concatenation import take
from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents import targets
from vecrt.learning.agents.actions import Outputs
from vecrt.learning.agents.agent import Agent, Experience
from vecrt.learning.agents.collector import Collector
from vecrt.learning.agents.memory import Memory
from vecrt.learning.agents.minibatches import Batches, Minibatches, Samples
from vecrt.learning.agents.normalization import CLIP, Moments
from vecrt.learning.architecture import Inputs, Losses, PPOTargets
from vecrt.learning.parameters import PPOParameters

_PREDICT_ROWS = 2048  # Bounds the memory of one forward pass.


@dataclasses.dataclass
class _Carried:
    """From one rollout to the next of the same envs."""

    memory: Memory | None
    discounted: Any = 0.0  # Each env's discounted return so far.


class PPO(Agent):
    """`PPO(architecture, parameters, spaces)`, where `architecture` is a class or makes an instance."""

    _parameter_class = PPOParameters

    def _build(self, copy: str) -> None:
        self._batches: Batches | None = None
        self._acting = self._new_memory()  # Apart from a rollout's, so that `act` cannot disturb that.

    def _new_memory(self) -> Memory | None:
        return Memory(self.network.get_initial_state()) if self.network.network_parameters.memory else None

    def _act(self, inputs: Any, masks: Any, starts: Any, rng: np.random.Generator | None) -> np.ndarray:
        memory = self._acting
        outputs = memory.predict(self.network, inputs, starts)[1] if memory else self.network.predict(inputs)
        return self._actions.choose(outputs, masks, rng)

    def collect(self, collector: Collector) -> Experience:
        self._trail: list[tuple[np.ndarray, ...]] = []  # Each step's starts, and its states before and after.
        self._carried = collector.carried = collector.carried or _Carried(self._new_memory())
        return super().collect(collector)

    def _explore(self, inputs: Any, masks: Any, starts: np.ndarray) -> np.ndarray:
        if self._carried.memory is None:
            return super()._explore(inputs, masks, starts)
        states, outputs = self._carried.memory.predict(self.network, inputs, starts)
        self._trail.append((starts, states, outputs["states"]))
        return self._actions.choose(outputs, masks, self._rng)

    def _prepare(self, rollout: Rollout, moments: dict[str, Moments]) -> Samples:
        settings, carried, valid = self._settings, self._carried, rollout.valid
        if settings.normalize_rewards:
            returns, carried.discounted = targets.discounted_returns(
                rollout.rewards, rollout.terminated | rollout.truncated, settings.gamma, carried.discounted
            )
            moments["returns"] = Moments.of(returns[valid])
            deviation = self.normalizer.moments.get("returns", Moments()).merge(moments["returns"]).deviation
            rollout = dataclasses.replace(rollout, rewards=np.clip(rollout.rewards / deviation, -CLIP, CLIP))
        observations, count = self.normalizer(rollout.observations), int(rollout.next_rows.max()) + 1
        rows, states, lengths = np.flatnonzero(valid), None, None
        if self._trail:
            starts, before, after = map(np.stack, zip(*self._trail))
            states = np.zeros((count, before.shape[2]), before.dtype)
            states[rollout.next_rows[valid]] = after[valid]  # A final observation's value needs its past too.
            states[rows] = before[valid]
            rows, lengths = targets.sequences(valid, starts, settings.sequence_length)
        outputs = self._predict_all(observations, states, count)
        advantages = rollout.advantages(outputs["values"], settings.gamma, settings.gae_lambda).ravel()[rows]
        outputs = {name: values[rows] for name, values in outputs.items()}
        actions = rollout.actions.reshape(valid.size, *rollout.actions.shape[2:])[rows]
        masks = None if rollout.masks is None else rollout.masks[rows]
        found = PPOTargets(
            actions,
            self._actions.log_probs(outputs, masks, actions),
            advantages.astype(np.float32),
            (advantages + outputs["values"]).astype(np.float32),
            masks,
        )
        if states is not None and lengths is not None:
            states = states[rows[lengths.cumsum() - lengths]]
        return Samples(take(self._layout, observations, rows), found, states, lengths)

    def _predict_all(self, observations: Any, states: np.ndarray | None, rows: int) -> Outputs:
        outputs = []
        for chunk in np.array_split(np.arange(rows), -(-rows // _PREDICT_ROWS)):
            inputs = take(self._layout, observations, chunk)
            outputs.append(self.network.predict(inputs if states is None else Inputs(inputs, states[chunk])))
        return {name: np.concatenate([part[name] for part in outputs]) for name in outputs[0]}

    def minibatches(self, experiences: Sequence[Experience]) -> Minibatches:
        return Minibatches(self._layout, [experience.samples for experience in experiences], self._rng)

    def learn(self, experiences: Sequence[Experience], batches: Batches | None = None) -> dict[str, float]:
        """`batches` stands in for the experiences' samples, where those are in other processes."""
        self._batches = batches
        return super().learn(experiences)

    def _update(self, experiences: Sequence[Experience]) -> list[Losses]:
        batches = self._batches or self.minibatches(experiences)
        rows = batches.advantages.rows
        # Of even size: a small remainder would get a whole step for a noisy gradient.
        count = int(min(rows, max(1, round(rows / self.network.batch_size))))
        batches.shuffle(batches.advantages, count)
        steps = [batches.train(self.network) for _ in range(self._settings.epochs * count)]
        return [losses for losses in steps if losses is not None]
