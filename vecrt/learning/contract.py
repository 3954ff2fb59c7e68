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
from vecrt.learning.parameters import AgentParameters, Head

_ROWS = 8
_NUDGE = 0.01  # The change of an action from which a slope is estimated.

_Targets = PPOTargets | DQNTargets | ActorTargets | CriticTargets
_Batch = tuple[Any, _Targets]  # A network's inputs and their targets.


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
        build = functools.partial(_build, architecture, parameters, spaces, name)
        _check_network(build, head, layout, inputs)


def _build(
    architecture: ArchitectureFactory,
    parameters: AgentParameters,
    spaces: SpacesDefinition,
    name: str,
    role: str,
    max_grad_norm: float | None = None,
) -> Architecture:
    """Build the "online", "target" or "global" copy of a network. By default it does not clip gradients."""
    networks = dict(parameters.network_wrappers)
    networks[name] = dataclasses.replace(networks[name], max_grad_norm=max_grad_norm)
    parameters = dataclasses.replace(parameters, network_wrappers=networks)
    network = architecture(parameters, spaces, f"{name}/{role}")
    _expect(_equal(network.get_model(), network.get_weights()), "get_model returns the weights")
    _expect(network.full_name == f"{parameters.full_name_id}/{name}/{role}", "the base constructor is called")
    return network


def _check_network(build: Callable[..., Architecture], head: Head, layout: Layout, observations: Any) -> None:
    online = build("online")
    actions = Actions(online.spaces.action)
    # Two arrays that stand in for whatever real numbers the inputs and the targets need.
    noise = np.random.default_rng(0).standard_normal((2, _ROWS, max(1, actions.reals)), np.float32)

    def inputs_of(rows: np.ndarray) -> Any:
        batch = take(layout, observations, rows)
        if online.network_parameters.memory:
            states = np.tile(online.get_initial_state(), (len(rows), 1))
            return Inputs(batch, states)
        if head == "critic":
            return Inputs(batch, actions=np.tanh(noise[1, rows]))
        return batch

    all_rows = np.arange(_ROWS)
    inputs = inputs_of(all_rows)
    outputs = online.predict(inputs)
    _check_outputs(outputs, head, actions)
    targets = _targets_for(outputs, head, actions, noise)
    if online.network_parameters.memory:
        _check_memory(online, layout, observations)
    if head == "critic":
        _check_action_gradients(online, inputs)
    if isinstance(targets, PPOTargets) and actions.sizes and online.ap.mask_key is not None:
        _check_masks(online, actions, inputs, targets)
    _check_weights(online, build("target"))

    halves = [(inputs_of(rows), _rows_of(targets, rows)) for rows in np.split(all_rows, 2)]
    gradients = _check_accumulation(online, inputs, targets, halves)
    clipped = build("online", max_grad_norm=_norm(gradients) / 2)
    _check_clipping(clipped, online, inputs, targets)
    copies = [build("global") for _ in range(3)]
    _check_steps(copies, online.get_weights(), gradients, inputs, targets)
    _check_optimizer_state(build("global"), build("global"), inputs, targets, halves[0])


def _check_action_gradients(critic: Architecture, inputs: Inputs) -> None:
    actions = inputs.actions
    assert actions is not None
    found = critic.get_action_gradients(inputs)
    _expect(found.shape == actions.shape, "get_action_gradients returns the shape of the actions")

    def lowest_q_values(nudged: np.ndarray) -> np.ndarray:
        outputs = critic.predict(inputs._replace(actions=nudged))
        return outputs["q_values"].min(1)

    estimates = np.zeros(found.shape)
    nudges = np.eye(found.shape[1], dtype=np.float32) * _NUDGE
    for column, nudge in enumerate(nudges):
        above = lowest_q_values(actions + nudge)
        below = lowest_q_values(actions - nudge)
        estimates[:, column] = (above - below) / (2 * _NUDGE)
    errors = np.linalg.norm(found - estimates, axis=1) / (np.linalg.norm(estimates, axis=1) + 1e-6)
    # The median, since an estimate is off where it straddles a kink.
    _expect(np.median(errors) < 0.2, "get_action_gradients returns the slopes of each row's lowest Q-value")


def _check_masks(network: Architecture, actions: Actions, inputs: Any, targets: PPOTargets) -> None:
    """An action that is the only legal one is certain, so its advantage must not move the policy."""
    flat_actions = targets.actions.reshape(_ROWS, -1)
    choices = flat_actions[:, : len(actions.sizes)].astype(int)
    first_logits = np.cumsum([0, *actions.sizes[:-1]])
    masks = np.zeros((_ROWS, actions.logits), np.bool_)
    np.put_along_axis(masks, choices + first_logits, True, axis=1)
    outputs = network.predict(inputs)
    log_probs = actions.log_probs(outputs, masks, targets.actions)
    masked = targets._replace(masks=masks, log_probs=log_probs)

    def loss_at(advantage: float) -> float:
        advantages = np.full(_ROWS, advantage, np.float32)
        total, *_ = network.accumulate_gradients(inputs, masked._replace(advantages=advantages))
        return total

    without_advantage = loss_at(0)
    with_advantage = loss_at(1)
    network.reset_accumulated_gradients()
    # If the loss heeds the masks, PPO's probability ratio is 1, so the loss falls by just the advantage.
    fall = without_advantage - with_advantage
    _expect(abs(fall - 1) < 0.01, "the loss gives no probability to actions that the masks forbid")


def _check_optimizer_state(
    trained: Architecture, resumed: Architecture, inputs: Any, targets: _Targets, other: _Batch
) -> None:
    for _ in range(3):
        trained.train_on_batch(inputs, targets)
    before = trained.get_weights()
    resumed.set_weights(before)
    resumed.set_optimizer_state(trained.get_optimizer_state())

    def move_of(network: Architecture) -> list[np.ndarray]:
        network.train_on_batch(*other)
        after = network.get_weights()
        return [new - old for new, old in zip(after, before) if _is_float(old)]

    expected = move_of(trained)
    found = move_of(resumed)
    gap = _norm([first - second for first, second in zip(expected, found)])
    _expect(gap <= 0.01 * _norm(expected), "the weights and get_optimizer_state are enough to go on training")


def _check_outputs(outputs: dict[str, np.ndarray], head: Head, actions: Actions) -> None:
    logits = (_ROWS, actions.logits)
    reals = (_ROWS, actions.reals)
    shapes: dict[Head, dict[str, tuple[int, ...]]] = {
        "policy": {"logits": logits, "means": reals, "log_stds": reals, "values": (_ROWS,)},
        "q_values": {"q_values": logits},
        "actor": {"means": reals, "log_stds": reals},
        "critic": {"q_values": (_ROWS, 2)},
    }
    for name, shape in shapes[head].items():
        output = outputs.get(name)
        fits = isinstance(output, np.ndarray) and output.shape == shape
        is_optional = shape == (_ROWS, 0)
        _expect(fits or is_optional, f"predict returns {name!r} as an array of shape {shape}")


def _targets_for(outputs: dict[str, np.ndarray], head: Head, actions: Actions, noise: np.ndarray) -> _Targets:
    first, second = np.ascontiguousarray(noise[..., 0])
    if head == "policy":
        chosen = actions.choose(outputs, None, np.random.default_rng(0))
        log_probs = actions.log_probs(outputs, None, chosen)
        return PPOTargets(actions=chosen, log_probs=log_probs, advantages=first, returns=second)
    if head == "actor":
        return ActorTargets(noise=noise[0], slopes=noise[1], temperature=np.float32(0.1))
    if head == "critic":
        return CriticTargets(returns=first)
    return DQNTargets(actions=outputs["q_values"].argmax(1), returns=first)


def _check_memory(network: Architecture, layout: Layout, observations: Any) -> None:
    initial = network.get_initial_state()[None]
    lengths = np.array([3, _ROWS - 3])
    sequences = np.split(np.arange(_ROWS), lengths[:1])
    step_by_step = []
    for rows in sequences:
        states = initial
        for row in rows:
            observation = take(layout, observations, np.array([row]))
            outputs = network.predict(Inputs(observation, states))
            _expect(np.shape(outputs.get("states", ())) == initial.shape, "one step returns the new states")
            states = outputs["states"]
            step_by_step.append(outputs["values"][0])
    first_states = initial.repeat(len(sequences), 0)
    together = network.predict(Inputs(observations, first_states, lengths))["values"]
    _expect(_equal([together], [step_by_step]), "sequences give the outputs of their single steps")


def _check_weights(online: Architecture, target: Architecture) -> None:
    weights = [array.copy() for array in online.get_weights()]
    for array in online.get_weights():
        array += 1
    _expect(_equal(online.get_weights(), weights), "get_weights returns copies")

    # Mixing would keep a NaN even at rate 1, since 0 x NaN is NaN.
    poisoned = [np.full_like(array, np.nan) if _is_float(array) else array for array in weights]
    target.set_weights(poisoned)
    given = [array + 4 for array in weights]
    target.set_weights(given)
    _expect(_equal(target.get_weights(), given), "set_weights with rate 1 is a plain assignment")
    _expect(_equal(target.get_model(), given), "get_model builds only once")

    target.set_weights(weights, rate=0.25)
    _expect(_equal(target.get_weights(), [array + 3 for array in weights]), "set_weights mixes by its rate")
    _expect(_equal(given, [array + 4 for array in weights]), "set_weights does not keep its argument")


def _check_accumulation(
    network: Architecture, inputs: Any, targets: _Targets, halves: Sequence[_Batch]
) -> list[np.ndarray]:
    """Return the gradients of the whole batch."""
    weights = network.get_weights()
    _, _, norm, *_ = network.accumulate_gradients(inputs, targets)
    whole = [array.copy() for array in network.accumulated_gradients]
    _expect(norm > 0 and _equal([norm], [_norm(whole)]), "accumulate_gradients returns the gradients' norm")
    network.reset_accumulated_gradients()
    _expect(_norm(network.accumulated_gradients) == 0, "reset_accumulated_gradients zeroes them")
    for half in halves:
        network.accumulate_gradients(*half)
    mean = [array / 2 for array in network.accumulated_gradients]
    _expect(_equal(mean, whole), "the gradients of two half batches add up to twice those of the whole")
    _expect(_equal(network.get_weights(), weights), "accumulate_gradients leaves the weights alone")
    network.reset_accumulated_gradients()
    return whole


def _check_clipping(clipped: Architecture, online: Architecture, inputs: Any, targets: _Targets) -> None:
    """`clipped` halves this batch's gradients, so two of them add up to the norm of one that is whole."""
    clipped.set_weights(online.get_weights())
    _, _, norm, *_ = clipped.accumulate_gradients(inputs, targets)
    clipped.accumulate_gradients(inputs, targets)
    rule = "gradients are clipped before they are added, and the norm is from before that"
    _expect(_equal([_norm(clipped.accumulated_gradients)], [norm]), rule)


def _check_steps(
    copies: list[Architecture],
    weights: list[np.ndarray],
    gradients: list[np.ndarray],
    inputs: Any,
    targets: _Targets,
) -> None:
    """Each of three copies takes the same step, by another method."""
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

    first_loss, *_ = trained.train_on_batch(inputs, targets)
    _expect(_equal(trained.get_weights(), after), "train_on_batch accumulates and applies")
    _expect(_norm(trained.accumulated_gradients) == 0, "train_on_batch resets")
    for _ in range(20):
        trained.train_on_batch(inputs, targets)
    last_loss, *_ = trained.train_on_batch(inputs, targets)
    _expect(last_loss < first_loss, "training lowers the loss")

    applied.set_variable_value("learning_rate", 0.0)
    _expect(applied.get_variable_value("learning_rate") == 0, "get_variable_value returns what was set")
    applied.apply_gradients(gradients)
    _expect(_equal(applied.get_weights(), after), "the optimizer follows the variable learning_rate")


def _norm(arrays: Sequence[np.ndarray]) -> float:
    return float(np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays)))


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f"


def _equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    if len(left) != len(right):
        return False
    return all(np.allclose(a, b, rtol=1e-3, atol=2e-5) for a, b in zip(left, right))


def _expect(holds: object, rule: str) -> None:
    if not holds:
        raise AssertionError(f"the architecture breaks this rule: {rule}")


def _rows_of(targets: _Targets, rows: np.ndarray) -> _Targets:
    """A field that is None or a single number holds for all rows."""
    fields: Sequence[Any] = targets
    taken = [field[rows] if np.ndim(field) else field for field in fields]
    return type(targets)(*taken)
