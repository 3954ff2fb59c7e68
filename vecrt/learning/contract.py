"""The test that an implementation of `Architecture` must pass."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from vecrt.batching.concatenation import stack, take
from vecrt.batching.layout import Layout
from vecrt.learning.agents.actions import Categorical, distribution_for
from vecrt.learning.architecture import (
    Architecture,
    ArchitectureFactory,
    DQNTargets,
    PPOTargets,
    SpacesDefinition,
)
from vecrt.learning.parameters import AgentParameters, DQNParameters

_ROWS = 8


def check_architecture(
    architecture: ArchitectureFactory,
    parameters: AgentParameters | None = None,
    spaces: SpacesDefinition | None = None,
    inputs: Any = None,
) -> None:
    """Raise an `AssertionError` that names the first rule of the contract that `architecture` breaks.

    The default is PPO on a Box with Discrete actions. `inputs` is a batch of eight observations, for
    spaces whose random samples will not do.
    """
    parameters = parameters or AgentParameters()
    spaces = spaces or SpacesDefinition(Box(-1, 1, (4,)), Discrete(3))
    layout = Layout(spaces.observation)
    if inputs is None:
        space = copy.deepcopy(spaces.observation)
        space.seed(0)
        inputs = stack(layout, [space.sample() for _ in range(_ROWS)], packed=True)

    def build(name: str, max_grad_norm: float | None = None) -> Architecture:
        main = dataclasses.replace(parameters.network_wrappers["main"], max_grad_norm=max_grad_norm)
        network = architecture(dataclasses.replace(parameters, network_wrappers={"main": main}), spaces, name)
        _expect(_equal(network.get_model(), network.get_weights()), "get_model returns the weights")
        _expect(network.full_name == f"{parameters.full_name_id}/{name}", "the base constructor is called")
        return network

    online = build("main/online")
    targets = _check_outputs(online, inputs)
    _check_weights(online, build("main/target"))
    halves = [
        (
            take(layout, inputs, rows),
            _rows_of(targets, rows),
        )
        for rows in np.split(np.arange(_ROWS), 2)
    ]
    gradients = _check_accumulation(online, inputs, targets, halves)
    _check_clipping(build("main/online", _norm(gradients) / 2), online, inputs, targets)
    _check_steps([build("main/global") for _ in range(3)], online.get_weights(), gradients, inputs, targets)


def _check_outputs(network: Architecture, inputs: Any) -> PPOTargets | DQNTargets:
    outputs = network.predict(inputs)
    distribution = distribution_for(network.spaces.action)
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((2, _ROWS), np.float32)
    is_dqn = isinstance(network.ap.algorithm, DQNParameters)
    names = (
        ["q_values"]
        if is_dqn
        else ["logits"]
        if isinstance(distribution, Categorical)
        else ["means", "log_stds"]
    )
    shapes = dict.fromkeys(names, (_ROWS, distribution.width)) | ({} if is_dqn else {"values": (_ROWS,)})
    for name, shape in shapes.items():
        fits = isinstance(outputs.get(name), np.ndarray) and outputs[name].shape == shape
        _expect(fits, f"predict returns {name!r} as an array of shape {shape}")
    if is_dqn:
        return DQNTargets(outputs["q_values"].argmax(1), noise[0])
    actions = distribution.choose(outputs, None, rng)
    return PPOTargets(actions, distribution.log_probs(outputs, None, actions), noise[0], noise[1])


def _check_weights(online: Architecture, target: Architecture) -> None:
    weights = [array.copy() for array in online.get_weights()]
    for array in online.get_weights():
        array += 1
    _expect(_equal(online.get_weights(), weights), "get_weights returns copies")
    target.set_weights(
        [np.full_like(array, np.nan) if array.dtype.kind == "f" else array for array in weights]
    )
    given = [array + 4 for array in weights]
    target.set_weights(given)
    _expect(_equal(target.get_weights(), given), "set_weights with rate 1 is a plain assignment")
    _expect(_equal(target.get_model(), given), "get_model builds only once")
    target.set_weights(weights, rate=0.25)
    _expect(_equal(target.get_weights(), [array + 3 for array in weights]), "set_weights mixes by its rate")
    _expect(_equal(given, [array + 4 for array in weights]), "set_weights does not keep its argument")


def _check_accumulation(network: Architecture, inputs: Any, targets: Any, halves: Any) -> list[np.ndarray]:
    weights = network.get_weights()
    norm = network.accumulate_gradients(inputs, targets)[2]
    whole = [array.copy() for array in network.accumulated_gradients]
    _expect(norm > 0 and _equal([norm], [_norm(whole)]), "accumulate_gradients returns the gradients' norm")
    network.reset_accumulated_gradients()
    _expect(_norm(network.accumulated_gradients) == 0, "reset_accumulated_gradients zeroes them")
    for half in halves:
        network.accumulate_gradients(*half)
    summed = [array / 2 for array in network.accumulated_gradients]
    _expect(_equal(summed, whole), "the gradients of two half batches add up to twice those of the whole")
    _expect(_equal(network.get_weights(), weights), "accumulate_gradients leaves the weights alone")
    network.reset_accumulated_gradients()
    return whole


def _check_clipping(clipped: Architecture, online: Architecture, inputs: Any, targets: Any) -> None:
    clipped.set_weights(online.get_weights())
    norms = [clipped.accumulate_gradients(inputs, targets)[2] for _ in range(2)]
    rule = "gradients are clipped before they are added, and the norm is from before that"
    _expect(_equal([_norm(clipped.accumulated_gradients)], norms[:1]), rule)


def _check_steps(copies: list[Architecture], weights: Any, gradients: Any, inputs: Any, targets: Any) -> None:
    for network in copies:
        network.set_weights(weights)
    applied, scaled, trained = copies
    applied.accumulate_gradients(inputs, targets)
    applied.apply_gradients(applied.accumulated_gradients)
    _expect(_equal(applied.accumulated_gradients, gradients), "apply_gradients resets nothing")
    after = applied.get_weights()
    _expect(not _equal(after, weights), "apply_gradients changes the weights")
    # So small that Adam, which is blind to scale, would hardly move without the scaler.
    given = [array * 2.0**-30 for array in gradients]
    scaled.apply_and_reset_gradients(given, 2.0**30)
    _expect(_equal(scaled.get_weights(), after), "apply_gradients multiplies by its scaler")
    _expect(_equal([array * 2.0**30 for array in given], gradients), "apply_gradients keeps its argument")
    before = trained.train_on_batch(inputs, targets)[0]
    _expect(_equal(trained.get_weights(), after), "train_on_batch accumulates and applies")
    _expect(_norm(trained.accumulated_gradients) == 0, "train_on_batch resets")
    for _ in range(20):
        trained.train_on_batch(inputs, targets)
    _expect(trained.train_on_batch(inputs, targets)[0] < before, "training lowers the loss")
    applied.set_variable_value("learning_rate", 0.0)
    _expect(applied.get_variable_value("learning_rate") == 0, "get_variable_value returns what was set")
    applied.apply_gradients(gradients)
    _expect(_equal(applied.get_weights(), after), "the optimizer follows the variable learning_rate")


def _norm(arrays: Sequence[np.ndarray]) -> float:
    return float(np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays)))


def _equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(
        np.allclose(a, b, rtol=1e-3, atol=2e-5) for a, b in zip(left, right)
    )


def _expect(holds: Any, rule: str) -> None:
    if not holds:
        raise AssertionError(f"the architecture breaks this rule: {rule}")


def _rows_of(targets: Any, rows: np.ndarray) -> Any:
    return targets._make([None if part is None else part[rows] for part in targets])
