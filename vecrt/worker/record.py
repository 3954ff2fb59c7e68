"""All that a worker knows about one env."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from vecrt.batching import records
from vecrt.board.board import Rows
from vecrt.sensing.in_place import InPlaceEnv, find_in_place
from vecrt.worker.agents import AgentDict, AgentRows
from vecrt.worker.kinds import Batched, Kind, Plain, Result, Single
from vecrt.worker.turns import TurnRows


class EnvState(enum.Enum):
    """What an env does when it is next told to step."""

    # Snapshots store these numbers.
    RUNNING = 0  # It steps.
    ENDED = 1  # It resets.
    LOST = 2  # It reports that its episode was lost with the env that it replaces.
    OWES_LAST_STEP = 3  # It reports the last step of the env that it replaces, whose autoreset failed.

    FINISHED = OWES_LAST_STEP  # Only for stored snapshots: early Python 3.11 pickles a member by its name.


@dataclass(slots=True)
class Record:
    """One env in its worker.

    Attributes:
        index: Its place in its group.
        kind: Holds the env, and knows how it fills its rows.
        row: Its first row on the board.
        direct: While it is running, the compiled core may step it by calling this.
        direct_reset: Once it has ended, the core may reset it by calling this.
        options: For its autoresets, pickled.
        infos: Those that came with the last result that the core did not store. A policy's first masks
            are read from them.

    These matter only between a restart and the next result:

    Attributes:
        last: The last results of the env that it replaces.
        owed_result: A result that exists already, and that its next step reports. In the state OWES_LAST_STEP
            it is the step that ended an episode just before a same-step autoreset failed. In the state ENDED
            it is a reset that a batched env had to do early.
        restarted: Which of its rows have to report the restart.
        seed: For its first reset.
        is_blank: It has never been reset.
    """

    index: int
    kind: Kind
    in_place: InPlaceEnv | None = None
    row: int = 0
    state: EnvState = EnvState.RUNNING
    direct: Callable[[Any], Any] | None = None
    direct_reset: Callable[[], Any] | None = None
    options: bytes | None = None
    infos: Sequence[records.Record] = ()
    last: Rows | None = None
    owed_result: Result | None = None
    restarted: np.ndarray | None = None
    seed: int | None = None
    is_blank: bool = False

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.kind.size)


def record_for(index: int, env: Any, agents: str, mode: AutoresetMode, pads: bool) -> Record:
    if isinstance(env, gymnasium.vector.VectorEnv):
        return Record(index, Batched(env, mode))
    bases = {base.__name__ for base in type(env).__mro__ if base.__module__.startswith("pettingzoo")}
    if "AECEnv" in bases:
        if agents == "dict":
            raise ValueError('agents that take turns are rows: in place of agents="dict", pass pad=True')
        return Record(index, TurnRows(env, pads))
    if "ParallelEnv" in bases:
        return Record(index, AgentDict(env, pads) if agents == "dict" else AgentRows(env, pads))
    if isinstance(env, type) or not (hasattr(env, "reset") and hasattr(env, "step")):
        raise TypeError(f"the factory must return an env, with `reset` and `step`, got {env!r:.80}")
    has_spaces = all(getattr(env, name, None) is not None for name in ("observation_space", "action_space"))
    if isinstance(env, gymnasium.Env) and has_spaces:
        return Record(index, Single(env), find_in_place(env))
    return Record(index, Plain(env))
