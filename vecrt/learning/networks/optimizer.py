"""An optimizer's step, without the bookkeeping that takes a fifth of a small network's gradient step."""

import torch
from torch.optim.adam import adam


def take_step(optimizer: torch.optim.Optimizer) -> None:
    """Another optimizer than that of `TorchArchitecture`, or one with hooks, takes its own way."""
    group, *others = optimizer.param_groups
    weights, *more = group["params"]
    state = optimizer.state[weights]
    has_hooks = (
        "step" in vars(optimizer)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
    )
    is_plain = type(optimizer) is torch.optim.Adam and not (
        others or more or has_hooks or group["weight_decay"]
    )
    if not (is_plain and state and group["fused"] and not group["amsgrad"]):
        optimizer.step()
        return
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
