"""An optimizer's step, without the bookkeeping that is half of its time on a small network."""

import torch
from torch.optim.adam import adam


def _is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is as `TorchArchitecture` builds it, with no hook or scheduler waiting for its `step`."""
    if type(optimizer) is not torch.optim.Adam or len(optimizer.param_groups) > 1:
        return False
    if (
        "step" in vars(optimizer)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
    ):
        return False
    group = optimizer.param_groups[0]
    if len(group["params"]) > 1 or group["weight_decay"] or group["amsgrad"] or not group["fused"]:
        return False
    return bool(optimizer.state[group["params"][0]])


def take_step(optimizer: torch.optim.Optimizer) -> None:
    if not _is_plain_adam(optimizer):
        optimizer.step()
        return
    group = optimizer.param_groups[0]
    weights = group["params"][0]
    state = optimizer.state[weights]
    adam(
        [weights],
        [weights.grad],
        [state["exp_avg"]],
        [state["exp_avg_sq"]],
        [],
        [state["step"]],
        fused=True,
        capturable=group["capturable"],
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=0.0,
        eps=group["eps"],
        maximize=group["maximize"],
    )
