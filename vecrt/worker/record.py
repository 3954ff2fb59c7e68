"""All that a worker knows about one env."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from vecrt.board.board import Rows
from vecrt.sensing.in_place import InPlaceEnv, find_in_place
from vecrt.worker.agents import AgentDict, AgentRows
from vecrt.worker.kinds import Batched, Result, Single


@dataclass(slots=True)
class Record:
    """An env's next step is the first of these that applies.

    | State | The next step |
    |---|---|
    | `finished` | Reports that last step, whose same-step autoreset failed, and resets the env |
    | `ended` | Resets the env |
    | `last` | Reports that the episode, which had got that far, was lost with an earlier env |
    | None of them | Steps the env. The compiled core may do that itself, by calling `direct`. |
    """

    index: int  # In its group.
    kind: Single
    in_place: InPlaceEnv | None = None
    row: int = 0  # Its first on the board.
    finished: Result | None = None
    ended: bool = False
    last: Rows | None = None
    direct: Callable[[Any], Any] | None = None
    restarted: Any = False  # Whether to report a restart with the next result; or for which of its rows.
    seed: int | None = None  # For the first reset of a rebuilt env.
    is_blank: bool = False  # Rebuilt in mid-run, and never reset.
    options: bytes | None = None  # For autoresets, pickled.

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.kind.size)


def record_for(index: int, env: Any, agents: str, mode: AutoresetMode) -> Record:
    if isinstance(env, gymnasium.vector.VectorEnv):
        return Record(index, Batched(env, mode))
    bases = {base.__name__ for base in type(env).__mro__ if base.__module__.startswith("pettingzoo")}
    if "AECEnv" in bases:
        raise TypeError(
            "this is a PettingZoo AEC env, whose agents take turns. Use its module's `parallel_env`, or "
            "convert it with pettingzoo.utils.aec_to_parallel or turn_based_aec_to_parallel"
        )
    if "ParallelEnv" in bases:
        return Record(index, AgentDict(env) if agents == "dict" else AgentRows(env))
    if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
        raise TypeError(f"the factory must return a gymnasium.Env with its spaces set, got {env!r:.80}")
    return Record(index, Single(env), find_in_place(env))
