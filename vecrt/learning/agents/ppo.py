"""Proximal policy optimization (Schulman et al., 2017), with or without memory."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from vecrt.batching.concatenation import take
from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents import targets
from vecrt.learning.agents.agent import Agent, Notes
from vecrt.learning.agents.minibatches import Batches, Minibatches, Samples
from vecrt.learning.agents.normalization import Moments, Scale
from vecrt.learning.architecture import Inputs, Losses, PPOTargets, Step
from vecrt.learning.parameters import PPOParameters

_PREDICT_ROWS = 2048  # Bounds the memory of one forward pass.


class PPO(Agent):
    """Proximal policy optimization, with or without memory.

    Build it as `PPO(architecture, parameters, spaces)`, where `architecture` is a subclass of
    `Architecture` or a function that makes an instance.
    """

    parameters_class = PPOParameters

    def prepare(self, rollout: Rollout, notes: Notes) -> Samples:
        """Scale the rewards, and compute the advantage and the return of each valid step."""
        settings = self.settings
        valid = rollout.valid
        extras = rollout.extras
        rollout = dataclasses.replace(rollout, rewards=self._scaled_rewards(rollout, notes))
        # The first rollout came before there were any moments. It is normalized by its own, and its recorded
        # log-probs still tell how its actions were drawn.
        is_first = self.normalizer.is_blank
        scales = self.normalizer.scales_for(notes.moments) if is_first else self.normalizer.scales
        values = self._values(rollout, scales, is_first)

        rows = np.flatnonzero(valid)
        states = None
        lengths = None
        if "states" in extras:
            follows_no_step = rollout.starts.copy()
            follows_no_step[1:] |= ~valid[:-1]
            rows, lengths = targets.sequences(valid, follows_no_step, settings.sequence_length)
            states = _by_row(extras["states"])[rows[lengths.cumsum() - lengths]]
        advantages = rollout.advantages(values, settings.gamma, settings.gae_lambda).ravel()[rows]
        found = PPOTargets(
            actions=_by_row(rollout.actions)[rows],
            log_probs=extras["log_probs"].ravel()[rows].astype(np.float32),
            advantages=advantages.astype(np.float32),
            returns=(advantages + values[rows]).astype(np.float32),
            masks=None if rollout.masks is None else rollout.masks[rows],
        )
        return Samples(
            observations=rollout.observations,
            rows=rows,
            scales=scales,
            targets=found,
            states=states,
            lengths=lengths,
        )

    def _scaled_rewards(self, rollout: Rollout, notes: Notes) -> np.ndarray:
        settings = self.settings
        rewards = rollout.rewards
        if settings.normalize_rewards:
            returns, notes.carried["discounted"] = targets.discounted_returns(
                rewards,
                rollout.terminated | rollout.truncated,
                settings.gamma,
                notes.carried.get("discounted", 0.0),
            )
            notes.moments["returns"] = own = Moments.of(returns[rollout.valid])
            rewards = rewards / self.normalizer.moments.get("returns", Moments()).merge(own).deviation
        if settings.reward_clip is not None:
            rewards = rewards.clip(-settings.reward_clip, settings.reward_clip)
        return rewards

    def _values(self, rollout: Rollout, scales: list[Scale], predicts_all: bool) -> np.ndarray:
        """Return a value for each observation.

        The observations that the agent has not acted on need a forward pass of their own.
        """
        valid = rollout.valid
        next_rows = rollout.next_rows
        values = np.zeros(int(next_rows.max()) + 1, np.float32)
        values[: valid.size] = rollout.extras["values"].ravel()
        is_missing = valid & (next_rows >= valid.size)
        missing = np.concatenate([np.arange(valid.size if predicts_all else 0), next_rows[is_missing]])
        states = None
        if "states" in rollout.extras:  # A final observation's value needs its past too.
            before = _by_row(rollout.extras["states"])[: valid.size if predicts_all else 0]
            states = np.concatenate([before, rollout.extras["next_states"][is_missing]])
        for start in range(0, len(missing), _PREDICT_ROWS):
            part = slice(start, start + _PREDICT_ROWS)
            inputs = self.normalizer(take(self._layout, rollout.observations, missing[part]), scales)
            if states is not None:
                inputs = Inputs(inputs, states[part])
            values[missing[part]] = self.network.predict(inputs)["values"]
        return values

    def minibatches(self, samples: Sequence[Samples]) -> Minibatches:
        """Join results of `prepare` in the network's storage, ready to be drawn from."""
        return Minibatches(self._layout, samples, self.normalizer, self.storage, self.rng)

    def update(self, samples: Sequence[Samples]) -> list[Losses]:
        """Train for `epochs` passes over `samples`, and return the losses of each gradient step."""
        return self.update_on(self.minibatches(samples))

    def update_on(self, batches: Batches) -> list[Losses]:
        """Like `update`, on `batches` that may be in other processes."""
        rows = batches.summary.advantages.rows
        if not rows:
            return []
        share = min(1.0, self.network.batch_size / rows)
        batches.shuffle(batches.summary.advantages, share)
        steps = [batches.train(self.network, self._step) for _ in range(round(self.settings.epochs / share))]
        taken = [losses for losses in steps if losses is not None]
        if taken:
            taken[0].extras["explained_variance"] = batches.summary.explained_variance
        return taken

    @functools.cached_property
    def _step(self) -> Step:
        return self.network.capture(self.network.train_on_stored, [self.network])


def _by_row(array: np.ndarray) -> np.ndarray:
    """From (T, N, ...) to (T x N, ...)."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
