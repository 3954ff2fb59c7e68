"""What the caller and a worker say to each other. Each order gets exactly one reply."""

from typing import Any, NamedTuple

from vecrt.batching import pickling

# An env's task, on the board. One that is kept or paused carries its rows over; a pause also clears its
# reward and flags.
SKIP, STEP, RESET, KEEP, PAUSE, RESTORE = range(6)

# An order's word is the size of its message. A reply's word has these flags below the size of its message.
FAILED, MOSTLY_WAITS = 1, 2
SIZE_SHIFT = 2


class Order(NamedTuple):
    """With no message: do the tasks on the board. One that `observes` leaves its results there."""

    message: bytes = b""
    observes: bool = True
    steps: float = 1  # Of all the worker's envs.


def request(method: str, *args: Any, observes: bool = False, steps: float = 0) -> Order:
    """An order to call a method of the worker's `Server`."""
    return Order(pickling.dumps((method, args)), observes, steps)


class Reply(NamedTuple):
    """A reply with flags, or a loss. Any other is just its message, or 0 if it has none.

    A worker that is gone has a `loss` that explains it, and its journal in place of a message.
    """

    flags: int
    message: Any
    loss: Exception | None = None
    was_closing: bool = False
    is_planned: bool = False  # The loss was announced, as that of a node that is drained.


class Replacement(NamedTuple):
    """What an env that is rebuilt inherits from the one that was lost."""

    rows: Any  # Its last results, if it had any.
    seed: int | None
    attributes: dict[str, bytes]
    options: bytes | None
