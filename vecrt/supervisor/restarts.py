"""What it takes to replace an env: a budget, a history, and what the new env inherits."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecrt.board.board import Board
from vecrt.board.protocol import Replacement

logger = logging.getLogger("vecrt")

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 5.0


@dataclass
class History:
    """All that the caller knows about one env."""

    env: int
    seed: Any = None
    attributes: dict[str, bytes] = field(default_factory=dict)  # In the order in which they were set.
    options: bytes | None = None
    mask_key: str | None = None
    calls: set[str] = field(default_factory=set)  # Those that may have changed it since it was built.
    ragged: tuple[bytes, int] = (b"", 0)  # The reply with its latest ragged values, and its first row in it.
    causes: list[str] = field(default_factory=list)  # Of its restarts.
    last_rebuild_reason: str = (
        "it was recycled"  # Why it was last rebuilt, whether or not that spent a restart.
    )
    replaced: int = 0  # Also by recycling.
    streak: int = 0  # Restarts in a row with no real step in between.
    steps_at_last_failure: float = -np.inf  # By its worker's count.

    def replacement(self, board: Board, slot: int | None, opened: dict[bytes, list[Any]]) -> Replacement:
        """`slot` has its last good results, if it has any.

        Neighbours share their reply, so `opened` keeps the ragged values of those that have been decoded.
        """
        self.replaced += 1
        rows = None
        was_never_reset = bool(board.codecs) and not self.ragged[0]  # Though its neighbours may have been.
        if slot is not None and not was_never_reset:
            own = board.rows(range(self.env, self.env + 1))
            message, first = self.ragged
            if message not in opened:
                opened[message] = board.open_reply(message)[0] if board.codecs else []
            pieces = opened[message]
            rows = board.save(
                slot, own, [[x[first + i] for i in range(own.stop - own.start)] for x in pieces]
            )
        return Replacement(
            rows, self._new_seed(), self.attributes, self.options, self.replaced, self.mask_key
        )

    def _new_seed(self) -> int | None:
        if self.seed is None:
            return None
        is_usual = isinstance(self.seed, int) and self.seed >= 0
        entropy = self.seed if is_usual else zlib.crc32(repr(self.seed).encode())
        sequence = np.random.SeedSequence(entropy, spawn_key=(self.env, self.replaced))
        # From the upper half of what 32-bit signed seeds allow, away from the small ones that users pick.
        return int(sequence.generate_state(1)[0]) >> 2 | 1 << 30


def take_lost_calls_notice(lost: Sequence[History]) -> str:
    """Return a sentence about the calls that new envs miss, if there are any, and forget those."""
    calls = sorted({call for history in lost for call in history.calls})
    for history in lost:
        history.calls.clear()
    if not calls:
        return ""
    return f"A new env gets `set_attr` again, but these are not repeated: {', '.join(calls)}."


def charge(
    lost: Sequence[History], budget: int, steps: float, cause: str, error: BaseException
) -> float | None:
    """Count a restart of each, and return the seconds to wait before it.

    If the budget is spent, add the history to `error` instead, and return None.
    """
    if not lost:
        return 0.0
    worst = max(lost, key=lambda history: len(history.causes))
    if len(worst.causes) >= budget:
        if worst.causes:
            lines = "\n".join(f"  {number}. {text}" for number, text in enumerate(worst.causes, 1))
            error.add_note(f"max_restarts={budget} is spent. Earlier restarts:\n{lines}")
        return None
    for history in lost:
        history.causes.append(cause.partition("\n")[0])
        # The step that reports a loss and the reset after it show nothing about the new env.
        history.streak = history.streak + 1 if steps - history.steps_at_last_failure <= 2 else 0
        history.steps_at_last_failure = steps
    notice = take_lost_calls_notice(lost)
    logger.warning(
        "restart %d of %d: %s", len(worst.causes), budget, f"{cause}\n{notice}" if notice else cause
    )
    streak = max(history.streak for history in lost)
    return min(_FIRST_DELAY * 2.0 ** min(streak - 1, 10), _LONGEST_DELAY) if streak else 0.0
