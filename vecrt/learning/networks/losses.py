"""The losses of PPO and DQN. Each returns the total, its parts and extra values."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vecrt.learning.agents.actions import ILLEGAL

Result = tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


def dqn_loss(outputs: dict[str, Tensor], targets: Any) -> Result:
    values = outputs["q_values"].gather(1, targets.actions[:, None]).squeeze(1)
    loss = functional.smooth_l1_loss(values, targets.returns.float())
    return loss, {"value_loss": loss}, {"mean_value": values.detach().mean()}


def ppo_loss(outputs: dict[str, Tensor], targets: Any, sizes: list[int], variables: dict[str, Any]) -> Result:
    """`sizes` has the number of choices in each part of a discrete action."""
    weight = variables["entropy_coefficient"]
    if "means" in outputs:
        log_probs, entropy = _gaussian(outputs["means"], outputs["log_stds"][0], targets.actions)
    else:
        log_probs, entropy = _categorical(outputs["logits"], targets, sizes)
    shift = log_probs - targets.log_probs
    ratio, clip = shift.exp(), variables["clip_range"]
    gain = torch.minimum(ratio * targets.advantages, ratio.clamp(1 - clip, 1 + clip) * targets.advantages)
    policy_loss = -gain.mean()
    value_loss = functional.mse_loss(outputs["values"], targets.returns.float())
    total = torch.add(policy_loss, value_loss, alpha=variables["value_coefficient"])
    if weight:
        total = total - weight * entropy
    divergence = (ratio.detach() - shift.detach()).mean() - 1
    return (
        total,
        {"policy_loss": policy_loss, "value_loss": value_loss},
        {"entropy": entropy, "kl": divergence},
    )


def _gaussian(means: Tensor, log_stds: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    constant = log_stds.sum() + len(log_stds) * _LOG_ROOT_TAU
    squares = ((actions - means) / log_stds.exp()).square().sum(1)
    return -0.5 * squares - constant, constant + 0.5 * len(log_stds)


def _categorical(logits: Tensor, targets: Any, sizes: list[int]) -> tuple[Tensor, Tensor]:
    if targets.masks is not None:
        logits = torch.where(targets.masks, logits, ILLEGAL)
    actions = targets.actions.reshape(len(logits), len(sizes))
    if len(sizes) == 1:
        logs = logits.log_softmax(1)
    else:
        logs = torch.cat([part.log_softmax(1) for part in logits.split(sizes, 1)], 1)
        actions = actions + actions.new_tensor([0, *sizes[:-1]]).cumsum(0)
    return logs.gather(1, actions).sum(1), (logs.exp() * logs).sum() / -len(logs)
