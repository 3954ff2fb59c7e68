"""The test that an implementation of `Architecture` must pass."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from vecrt.batching.concatenation import stack, take
from vecrt.batching.layout import Layout
from vecrt.learning.agents.actions import Actions
from vecrt.learning.architecture import (
    ActorTargets,
    Architecture,
    ArchitectureFactory,
    CriticTargets,
    DQNTargets,
    Inputs,
    PPOTargets,
    SpacesDefinition,
)
from vecrt.learning.parameters import AgentParameters

_ROWS = 8


def check_architecture(
    architecture: ArchitectureFactory,
    parameters: AgentParameters | None = None,
    spaces: SpacesDefinition | None = None,
    inputs: Any = None,
) -> None:
    """Raise an `AssertionError` that names the first rule of the contract that `architecture` breaks.

    Each of the algorithm's networks is checked.

    Args:
        architecture: A subclass of `Architecture`, or a function that makes an instance.
        parameters: The algorithm and its networks. By default PPO's.
        spaces: By default a Box with Discrete actions.
        inputs: A batch of eight observations, for spaces whose random samples will not do.
    """
    parameters = parameters or AgentParameters()
    spaces = spaces or SpacesDefinition(Box(-1, 1, (4,)), Discrete(3))
    layout = Layout(spaces.observation)
    if inputs is None:
        space = copy.deepcopy(spaces.observation)
        space.seed(0)
        inputs = stack(layout, [space.sample() for _ in range(_ROWS)], packed=True)

    for name, head in parameters.algorithm.heads.items():
        _check_network(
            functools.partial(_build, architecture, parameters, spaces, name), head, layout, inputs
        )


def _build(
    architecture: ArchitectureFactory,
    parameters: AgentParameters,
    spaces: SpacesDefinition,
    name: str,
    copy: str,
    max_grad_norm: float | None = None,
) -> Architecture:
    own = dataclasses.replace(parameters.network_wrappers[name], max_grad_norm=max_grad_norm)
    parameters = dataclasses.replace(parameters, network_wrappers={**parameters.network_wrappers, name: own})
    network = architecture(parameters, spaces, f"{name}/{copy}")
    _expect(_equal(network.get_model(), network.get_weights()), "get_model returns the weights")
    _expect(network.full_name == f"{parameters.full_name_id}/{name}/{copy}", "the base constructor is called")
    return network


def _check_network(build: Callable[..., Architecture], head: str, layout: Layout, observations: Any) -> None:
    online = build("online")
    actions = Actions(online.spaces.action)
    noise = np.random.default_rng(0).standard_normal((2, _ROWS, max(1, actions.reals)), np.float32)

    def inputs_of(rows: np.ndarray) -> Any:
        batch = take(layout, observations, rows)
        if online.network_parameters.memory:
            return Inputs(batch, np.tile(online.get_initial_state(), (len(rows), 1)))
        return Inputs(batch, actions=np.tanh(noise[1, rows])) if head == "critic" else batch

    inputs: Any = inputs_of(np.arange(_ROWS))
    targets = _check_outputs(online.predict(inputs), head, actions, noise)
    if online.network_parameters.memory:
        _check_memory(online, layout, observations)
    if head == "critic":
        _check_action_gradients(online, inputs)
    if head == "policy" and actions.sizes and online.ap.mask_key is not None:
        _check_masks(online, actions, inputs, targets)
    _check_weights(online, build("target"))
    halves = [(inputs_of(rows), _rows_of(targets, rows)) for rows in np.split(np.arange(_ROWS), 2)]
    gradients = _check_accumulation(online, inputs, targets, halves)
    _check_clipping(build("online", _norm(gradients) / 2), online, inputs, targets)
    _check_steps([build("global") for _ in range(3)], online.get_weights(), gradients, inputs, targets)
    _check_optimizer_state(build("global"), build("global"), inputs, targets, halves[0])


def _check_action_gradients(critic: Architecture, inputs: Inputs) -> None:
    assert inputs.actions is not None
    found = critic.get_action_gradients(inputs)
    _expect(found.shape == inputs.actions.shape, "get_action_gradients returns the shape of the actions")
    estimates = np.zeros(found.shape)
    for column, shift in enumerate(np.eye(found.shape[1], dtype=np.float32) * 0.01):
        above, below = (
            critic.predict(inputs._replace(actions=inputs.actions + sign * shift))["q_values"].min(1)
            for sign in (1, -1)
        )
        estimates[:, column] = (above - below) / 0.02
    # The median, since an estimate is off where it straddles a kink.
    errors = np.linalg.norm(found - estimates, axis=1) / (np.linalg.norm(estimates, axis=1) + 1e-6)
    _expect(np.median(errors) < 0.2, "get_action_gradients returns the slopes of each row's lowest Q-value")


def _check_masks(network: Architecture, actions: Actions, inputs: Any, targets: PPOTargets) -> None:
    """An action that is the only legal one is certain, so its advantage must not move the policy."""
    masks = np.zeros((_ROWS, actions.logits), np.bool_)
    chosen = targets.actions.reshape(_ROWS, -1)[:, : len(actions.sizes)].astype(int)
    np.put_along_axis(masks, chosen + np.cumsum([0, *actions.sizes[:-1]]), True, 1)
    outputs = network.predict(inputs)
    legal = targets._replace(masks=masks, log_probs=actions.log_probs(outputs, masks, targets.actions))
    ones = np.ones(_ROWS, np.float32)
    totals = []
    for advantage in (0, 1):
        total, *_ = network.accumulate_gradients(inputs, legal._replace(advantages=advantage * ones))
        totals.append(total)
    network.reset_accumulated_gradients()
    _expect(
        abs(totals[0] - totals[1] - 1) < 0.01,
        "the loss gives no probability to actions that the masks forbid",
    )


def _check_optimizer_state(
    trained: Architecture, resumed: Architecture, inputs: Any, targets: Any, other: Any
) -> None:
    for _ in range(3):
        trained.train_on_batch(inputs, targets)
    before = trained.get_weights()
    resumed.set_weights(before)
    resumed.set_optimizer_state(trained.get_optimizer_state())
    moves = []
    for network in (trained, resumed):
        network.train_on_batch(*other)
        moves.append([new - old for new, old in zip(network.get_weights(), before) if old.dtype.kind == "f"])
    gap = _norm([first - second for first, second in zip(*moves)])
    _expect(gap <= 0.01 * _norm(moves[0]), "the weights and get_optimizer_state are enough to go on training")


def _check_outputs(outputs: dict[str, np.ndarray], head: str, actions: Actions, noise: np.ndarray) -> Any:
    """Returns targets for the head."""
    reals = dict.fromkeys(["means", "log_stds"], (actions.reals,))
    shapes: dict[str, Any] = {
        "policy": {"logits": (actions.logits,), **reals, "values": ()},
        "q_values": {"q_values": (actions.logits,)},
        "actor": reals,
        "critic": {"q_values": (2,)},
    }
    for name, width in shapes[head].items():
        fits = isinstance(outputs.get(name), np.ndarray) and outputs[name].shape == (_ROWS, *width)
        _expect(fits or width == (0,), f"predict returns {name!r} as an array of shape {(_ROWS, *width)}")
    first, second = np.ascontiguousarray(noise[..., 0])
    if head == "policy":
        chosen = actions.choose(outputs, None, np.random.default_rng(0))
        return PPOTargets(chosen, actions.log_probs(outputs, None, chosen), first, second)
    if head == "actor":
        return ActorTargets(noise[0], noise[1], np.float32(0.1))
    if head == "critic":
        return CriticTargets(first)
    return DQNTargets(outputs["q_values"].argmax(1), first)


def _check_memory(network: Architecture, layout: Layout, observations: Any) -> None:
    initial = network.get_initial_state()[None]
    values = []
    lengths = np.array([3, _ROWS - 3])
    for rows in np.split(np.arange(_ROWS), lengths[:1]):
        states = initial
        for row in rows:
            outputs = network.predict(Inputs(take(layout, observations, np.array([row])), states))
            _expect(np.shape(outputs.get("states", ())) == initial.shape, "one step returns the new states")
            states = outputs["states"]
            values.append(outputs["values"][0])
    together = network.predict(Inputs(observations, initial.repeat(2, 0), lengths))["values"]
    _expect(_equal([together], [values]), "sequences give the outputs of their single steps")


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
    return targets._make([part[rows] if np.ndim(part) else part for part in targets])
