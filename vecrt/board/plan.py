"""What the caller settles once all envs are built, and tells every worker."""

from dataclasses import dataclass
from typing import Any

from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from vecrt.batching.padding import PaddingPlan


@dataclass(frozen=True)
class Plan:
    """The spaces are those of one row."""

    kind: str  # "single", "batched", or for agents "rows" or "dict".
    edges: tuple[int, ...]  # Env i owns the rows from `edges[i]` to `edges[i + 1]`.
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    reward_space: spaces.Box | None
    agents: tuple[Any, ...]
    autoreset_mode: AutoresetMode
    packed: bool  # Graphs come as a `GraphBatch`.
    slots: int
    replaces: bool  # An env may be restarted or recycled.
    takes_turns: bool = False  # The rows are agents, of which one acts at a time.
    padding: PaddingPlan | None = None
    executor: str | None = None  # "threads" or "loop", if a worker's envs wait at the same time.
    most_at_once: int | None = None  # Then, how many of a worker's envs may step or reset at one time.

    @property
    def marks_autoreset(self) -> bool:
        """Then the flags alone do not tell that an env was reset, since agents also end in mid-episode."""
        return self.kind == "rows" and self.autoreset_mode is AutoresetMode.SAME_STEP
