"""From what the workers found to one plan for the board."""

import itertools
from collections.abc import Sequence

from vecrt.batching import spaces
from vecrt.batching.padding import PaddingPlan, Space, plan_padding, with_label
from vecrt.board.board import Board
from vecrt.board.plan import Plan
from vecrt.supervisor.options import Options
from vecrt.system import native
from vecrt.worker.building import Description

_KINDS = {"single": "a single-agent env", "batched": "a batched env"}


def make_plan(
    found: Sequence[Description], options: Options, workers: int, slots: int, any_bounds: bool
) -> Plan:
    """With `any_bounds`, action spaces need agree only in shape and dtype."""
    first = found[0]
    for env, own in enumerate(found):
        if own.kind != first.kind:
            names = [_KINDS.get(each.kind, "a multi-agent env") for each in (first, own)]
            raise TypeError(
                f"all envs must be of one kind, but env 0 is {names[0]} and env {env} is {names[1]}"
            )
        if own.takes_turns != first.takes_turns:
            raise TypeError(f"the agents of env 0 and env {env} must either both take turns, or neither")
        if own.agents != first.agents:
            raise ValueError(
                f"env 0 has the possible agents {first.agents}, but env {env} has {own.agents}: "
                "give them the same names"
            )
        if (shapes := [getattr(each.reward_space, "shape", ()) for each in (first, own)])[0] != shapes[1]:
            raise ValueError(f"env 0 has rewards of the shape {shapes[0]}, but env {env} has {shapes[1]}")
    executor = None
    if options.threads_per_worker:
        executor = "threads"
    elif any(own.is_async for own in found):
        executor = "loop"
    padding = _plan_padding(found, options) if options.pad or options.labels else None
    observation_space, action_space = _common_spaces(found, options, padding, any_bounds)
    plan = Plan(
        kind=first.kind,
        edges=(0, *itertools.accumulate(own.size for own in found)),
        observation_space=observation_space,
        action_space=action_space,
        reward_space=first.reward_space,
        agents=first.agents,
        autoreset_mode=options.autoreset_mode,
        packed=options.graphs == "packed",
        slots=slots,
        replaces=options.replaces,
        takes_turns=first.takes_turns,
        padding=padding,
        executor=executor,
        most_at_once=options.max_concurrency and max(1, options.max_concurrency // workers),
    )
    # Two slots and the caller's copy are the least that a run touches.
    board, usable = Board(plan), native.usable_memory()
    if board.slot_start(3) > usable:
        raise MemoryError(
            f"a batch of {board.size} observations takes {board.slot_bytes / 2**30:.1f} GiB, three are "
            f"needed, and {usable / 2**30:.1f} GiB of memory are available on this machine and within its "
            "cgroup's limit: use fewer envs or smaller observations"
        )
    return plan


def _common_spaces(
    found: Sequence[Description], options: Options, padding: PaddingPlan | None, any_bounds: bool
) -> tuple[Space, Space]:
    """The spaces of one row's observations and actions. Without `pad`, it raises if the envs' differ."""
    if options.pad:
        assert padding is not None
        action_space = padding.action_space
    else:
        observation_spaces, action_spaces = zip(*[own.row_spaces[0] for own in found])
        observation_space = spaces.single_observation_space(
            list(observation_spaces), options.observation_mode
        )
        action_space = spaces.single_action_space(list(action_spaces), any_bounds)
    if padding is not None:
        observation_space = padding.observation_space
        if padding.label_of_row:
            observation_space = with_label(observation_space, max(padding.label_of_row) + 1)
    return observation_space, action_space


def _task_number(tasks: list[tuple[Space, Space]], pair: tuple[Space, Space]) -> int:
    """The position of an equal pair of spaces in `tasks`. If there is none, `pair` is added."""
    for number, known in enumerate(tasks):
        if all(map(spaces.same_space, pair, known)):
            return number
    tasks.append(pair)
    return len(tasks) - 1


def _plan_padding(found: Sequence[Description], options: Options) -> PaddingPlan:
    if found[0].kind == "batched":
        raise ValueError("`pad` and `labels` are not for batched envs")
    tasks: list[tuple[Space, Space]] = []
    task_of_row = [_task_number(tasks, pair) for own in found for pair in own.row_spaces]
    label_of_row = None
    if options.labels:
        if len(options.labels) != len(found):
            raise ValueError(
                f"`labels` needs a number for each of {len(found)} envs, got {len(options.labels)}"
            )
        width = found[0].size
        label_of_row = tuple(label * width + agent for label in options.labels for agent in range(width))
    return plan_padding(tasks, task_of_row, label_of_row)
