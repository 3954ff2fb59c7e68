"""What the caller and a worker say to each other. Each order gets exactly one reply."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vecrt.batching import pickling

# An order's word has the operation in bits 0-3, the slot to write in bits 4-7 and the actions' dtype in
# bits 8-15. A reply's word has the outcome in bits 0-3. The rest is the size of the message, if any.
STEP, STEP_SENT, CALL, CLOSE = 1, 2, 3, 4
DONE, FAILED, LOST = 1, 2, 3
KIND_MASK = 0xF
SLOT_SHIFT, DTYPE_SHIFT, SIZE_SHIFT = 4, 8, 16
WORD_MASK = (1 << SIZE_SHIFT) - 1
MOSTLY_WAITS = 1 << 4  # On a reply: the envs of this worker spend their time blocked.


class Order(NamedTuple):
    """An order. One that `observes` is answered with a step's results, any other with a pickled value.

    It covers all of the worker's envs, in the slot of its word, unless it lists `envs` and their `slots`.
    """

    word: int
    parts: Sequence[Any] = ()
    observes: bool = True
    envs: list[int] | None = None
    slots: list[int] | None = None

    @property
    def slot(self) -> int:
        return self.word >> SLOT_SHIFT & KIND_MASK


def request(method: str, *args: Any) -> Order:
    """An order to call a method of the worker's `Server`."""
    return Order(CALL, [pickling.dumps((method, args))], observes=False)


# (worker, word, message). The message of a LOST reply is the exception that explains the loss.
Reply = tuple[int, int, Any]


Reset = tuple[int | None, bytes | None]  # An env's seed, and its options, pickled.


class Replacement(NamedTuple):
    """What an env that is rebuilt inherits from the one that was lost."""

    observation: Any  # None if it never had one.
    seed: int | None
    attributes: dict[str, bytes]
