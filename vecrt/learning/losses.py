"""The parts of the learners' losses, as pure functions of tensors. B is the number of rows in a batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vecrt.learning.agents.actions import ILLEGAL, LOG_ROOT_TAU

__all__ = [
    "actor_loss",
    "categorical",
    "clipped_surrogate",
    "critic_loss",
    "dqn_loss",
    "gaussian",
    "log_probs_and_entropy",
    "ppo_loss",
]

Result = tuple[Tensor, dict[str, Tensor]]  # The total, and its named parts.
Outputs = Mapping[str, Any]


def categorical(
    logits: Tensor, actions: Tensor, sizes: Sequence[int], masks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The log-probabilities, (B,), of independent choices, and their mean entropy.

    `logits` and `masks` are (B, sum(sizes)), and `actions` is (B, len(sizes)).
    """
    if masks is not None:
        logits = torch.where(masks, logits, ILLEGAL)
    if len(sizes) == 1:
        logs = logits.log_softmax(1)
        chosen = logs.gather(1, actions).squeeze(1)
    elif len(set(sizes)) == 1:
        logs = logits.unflatten(1, (len(sizes), -1)).log_softmax(2)
        chosen = logs.gather(2, actions[:, :, None]).sum((1, 2))
    else:
        parts = [part.log_softmax(1) for part in logits.split(list(sizes), 1)]
        logs = torch.cat(parts, 1)
        chosen = torch.cat([part.gather(1, own) for part, own in zip(parts, actions.split(1, 1))], 1).sum(1)
    return chosen, (logs.exp() * logs).sum() / -len(logs)


def gaussian(means: Tensor, log_stds: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The log-densities, (B,), of independent normal numbers, and their mean entropy.

    All three are (B, D).
    """
    width = means.shape[1]
    constants = log_stds.sum(1) + width * LOG_ROOT_TAU
    deviations = (actions - means) / log_stds.exp()
    return -torch.add(constants, (deviations * deviations).sum(1), alpha=0.5), constants.mean() + 0.5 * width


def log_probs_and_entropy(
    outputs: Outputs, actions: Tensor, sizes: Sequence[int], masks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and mean entropy of flat `actions`: choices with these `sizes`, then real numbers."""
    actions = actions.reshape(len(actions), -1)
    if "means" not in outputs:
        return categorical(outputs["logits"], actions.long(), sizes, masks)
    reals = gaussian(outputs["means"], outputs["log_stds"], actions[:, len(sizes) :] if sizes else actions)
    if not sizes:
        return reals
    real_log_probs, real_entropy = reals
    choice_log_probs, choice_entropy = categorical(
        outputs["logits"], actions[:, : len(sizes)].long(), sizes, masks
    )
    return choice_log_probs + real_log_probs, choice_entropy + real_entropy


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """-mean(min(r x A, clip(r, 1 - c, 1 + c) x A)), for two tensors of (B,)."""
    with torch.no_grad():  # The clipped term has no gradient where it is the lower one.
        clipped = ratios.clamp(1 - clip_range, 1 + clip_range) * advantages
    return -(ratios * advantages).clamp(max=clipped).mean()


def ppo_loss(outputs: Outputs, targets: Any, sizes: Sequence[int], variables: Mapping[str, Any]) -> Result:
    """The surrogate, plus the values' squared error and minus the entropy, each by its coefficient."""
    log_probs, entropy = log_probs_and_entropy(outputs, targets.actions, sizes, targets.masks)
    shifts = log_probs - targets.log_probs
    ratios = shifts.exp()
    clip_range = variables.get("clip_range", 0.2)
    policy_loss = clipped_surrogate(ratios, targets.advantages, clip_range)
    value_loss = functional.mse_loss(outputs["values"], targets.returns.float())
    total = torch.add(policy_loss, value_loss, alpha=variables.get("value_coefficient", 0.5))
    if weight := variables.get("entropy_coefficient"):
        total = torch.sub(total, entropy, alpha=weight)
    with torch.no_grad():
        gaps = ratios - 1
        divergence = (gaps - shifts).mean()
        clip_fraction = gaps.abs_().gt_(clip_range).mean()
    parts = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    return total, parts | {"kl": divergence, "clip_fraction": clip_fraction}


def dqn_loss(outputs: Outputs, targets: Any) -> Result:
    """The Huber loss between the Q-value of each row's action and its return."""
    values = outputs["q_values"].gather(1, targets.actions[:, None]).squeeze(1)
    loss = functional.smooth_l1_loss(values, targets.returns.float())
    return loss, {"value_loss": loss, "mean_value": values.detach().mean()}


def critic_loss(outputs: Outputs, targets: Any) -> Result:
    """The squared error between both Q-values, (B, 2), and the returns."""
    values = outputs["q_values"]
    loss = functional.mse_loss(values, targets.returns.float()[:, None].expand_as(values))
    return loss, {"value_loss": loss, "mean_value": values.detach().mean()}


def actor_loss(outputs: Outputs, targets: Any) -> Result:
    """mean(temperature x log p(action) - slopes . action), without the terms that no weight changes."""
    raw = torch.addcmul(outputs["means"], outputs["log_stds"].exp(), targets.noise)
    log_slopes = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
    costs = -targets.temperature * (outputs["log_stds"] + log_slopes) - targets.slopes * raw.tanh()
    loss = costs.sum() / len(raw)
    return loss, {"policy_loss": loss}
