"""What the driver and an actor say to each other. Lanes and workers count from 0 in each actor.

They travel as plain tuples, which pickle faster.
"""

from typing import Any, NamedTuple


class Request(NamedTuple):
    """An actor passes the orders on to its workers, and replies within `patience` seconds if it can.

    Attributes:
        epoch: It grows after an interrupt in the driver, which then expects one reply from every lane.
        starts: The workers to start first, or to replace.
        plan: The board's, pickled, if the actor does not have it yet.
        orders: For each: the lane, the fields of the `Order`, and its cells of the board.
        every: Wait for all lanes, and not just for the first.
    """

    epoch: int
    starts: list[int]
    plan: bytes | None
    orders: list[tuple[int, tuple[Any, ...], bytes | None]]
    every: bool
    patience: float


# In place of a request, the driver may send the seconds that each env gets to close.
# The reply is this frame, and one for each warning.
CLOSED = b"closed"
