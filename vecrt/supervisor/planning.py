"""From what the workers found to one plan for the board."""

import itertools
from collections.abc import Sequence

from vecrt.batching import spaces
from vecrt.board.board import Board, Plan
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
        if own.agents != first.agents:
            raise ValueError(f"env 0 has the possible agents {first.agents}, but env {env} has {own.agents}")
        if (shapes := [getattr(each.reward_space, "shape", ()) for each in (first, own)])[0] != shapes[1]:
            raise ValueError(f"env 0 has rewards of the shape {shapes[0]}, but env {env} has {shapes[1]}")
    executor = None
    if options.threads_per_worker:
        executor = "threads"
    elif any(own.is_async for own in found):
        executor = "loop"
    observation_spaces = [own.observation_space for own in found]
    plan = Plan(
        kind=first.kind,
        edges=(0, *itertools.accumulate(own.size for own in found)),
        observation_space=spaces.single_observation_space(observation_spaces, options.observation_mode),
        action_space=spaces.single_action_space([own.action_space for own in found], any_bounds),
        reward_space=first.reward_space,
        agents=first.agents,
        autoreset_mode=options.autoreset_mode,
        packed=options.graphs == "packed",
        slots=slots,
        replaces=options.replaces,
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
