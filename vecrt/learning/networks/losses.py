"""One loss for each kind of target. Each returns the total, its parts and extra values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vecrt.learning.agents.actions import ILLEGAL, LOG_ROOT_TAU
from vecrt.learning.architecture import ActorTargets, CriticTargets, DQNTargets, PPOTargets

Result = tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]
Outputs = dict[str, Tensor]


def _dqn(outputs: Outputs, targets: Any, *_: Any) -> Result:
    values = outputs["q_values"].gather(1, targets.actions[:, None]).squeeze(1)
    loss = functional.smooth_l1_loss(values, targets.returns.float())
    return loss, {"value_loss": loss}, {"mean_value": values.detach().mean()}


def _critic(outputs: Outputs, targets: Any, *_: Any) -> Result:
    values = outputs["q_values"]
    loss = functional.mse_loss(values, targets.returns.float()[:, None].expand_as(values))
    return loss, {"value_loss": loss}, {"mean_value": values.detach().mean()}


def _actor(outputs: Outputs, targets: Any, *_: Any) -> Result:
    raw = torch.addcmul(outputs["means"], outputs["log_stds"].exp(), targets.noise)
    log_slopes = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
    # Without the terms of the log-probability that no weight changes.
    costs = -targets.temperature * (outputs["log_stds"] + log_slopes) - targets.slopes * raw.tanh()
    loss = costs.sum() / len(raw)
    return loss, {"policy_loss": loss}, {}


def _ppo(outputs: Outputs, targets: Any, sizes: list[int], variables: dict[str, Any]) -> Result:
    """`sizes` has the number of values of each choice in an action."""
    actions, parts = targets.actions.reshape(len(targets.actions), -1), []
    if sizes:
        parts.append(_categorical(outputs["logits"], targets.masks, actions[:, : len(sizes)].long(), sizes))
    if "means" in outputs:
        parts.append(_gaussian(outputs["means"], outputs["log_stds"], actions[:, len(sizes) :]))
    log_probs, entropy = map(torch.add, *parts) if parts[1:] else parts[0]
    shift = log_probs - targets.log_probs
    ratio, clip = shift.exp(), variables["clip_range"]
    gain = torch.minimum(ratio * targets.advantages, ratio.clamp(1 - clip, 1 + clip) * targets.advantages)
    policy_loss = -gain.mean()
    value_loss = functional.mse_loss(outputs["values"], targets.returns.float())
    total = torch.add(policy_loss, value_loss, alpha=variables["value_coefficient"])
    if weight := variables["entropy_coefficient"]:
        total = total - weight * entropy
    divergence = (ratio.detach() - shift.detach()).mean() - 1
    return (
        total,
        {"policy_loss": policy_loss, "value_loss": value_loss},
        {"entropy": entropy, "kl": divergence},
    )


def _gaussian(means: Tensor, log_stds: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    width = means.shape[1]
    constants = log_stds.sum(1) + width * LOG_ROOT_TAU
    squares = ((actions - means) / log_stds.exp()).square().sum(1)
    return -0.5 * squares - constants, constants.mean() + 0.5 * width


def _categorical(logits: Tensor, masks: Any, actions: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    if masks is not None:
        logits = torch.where(masks, logits, ILLEGAL)
    if len(sizes) == 1:
        logs = logits.log_softmax(1)
    else:
        if len(set(sizes)) == 1:
            logs = logits.unflatten(1, (len(sizes), -1)).log_softmax(2).flatten(1)
        else:
            logs = torch.cat([part.log_softmax(1) for part in logits.split(sizes, 1)], 1)
        actions = actions + actions.new_tensor([0, *sizes[:-1]]).cumsum(0)
    return logs.gather(1, actions).sum(1), (logs.exp() * logs).sum() / -len(logs)


_LOSSES: dict[Any, Callable[..., Result]] = {
    PPOTargets: _ppo,
    DQNTargets: _dqn,
    CriticTargets: _critic,
    ActorTargets: _actor,
}


def loss_for(targets: Any) -> Callable[..., Result]:
    """By the fields of `targets`, so that a named tuple with more of them will do."""
    for kind, loss in _LOSSES.items():
        if all(hasattr(targets, name) for name in kind._fields):
            return loss
    raise TypeError(f"there is no loss for targets with the fields {targets._fields}")
