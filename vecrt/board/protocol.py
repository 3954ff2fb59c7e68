"""What the caller and a worker say to each other. Each order gets exactly one reply.

The *board* is the shared memory with each env's *task*, such as STEP, its action, and several *slots* of
results. An *order* tells a worker to do the tasks on the board, or has a message with a request. A
worker's *span* is the range of its envs, and an env's *place* is its position in that. An env fills one
*row* of a batch, or several. The *usual* step is one of all envs, with nothing to send beside the board.

A worker has two lanes, and each lane has at most one order at a time. The first lane has the worker's envs
with even numbers, and the second those with odd ones, so the worker can step one half while the caller has
the other. Lanes are numbered through all workers: those of worker w are 2 * w and 2 * w + 1.

If the envs are on threads or on an event loop, each has an *env lane* of its own, in place of the halves.
Their orders and replies travel through the worker's two lanes, as `supervisor/env_lanes.py` describes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vecrt.batching import pickling

LANES = 2
_FIRST_ENV_LANE = 1 << 24

# An env's task, on the board. The core knows the first four by their numbers.
SKIP = 0
STEP = 1  # If the episode ends, the autoreset mode applies.
STEP_AND_RESET = 2  # If the episode ends, the env is reset at once.
STEP_ONLY = 3  # If the episode ends, the env waits.
RESET = 4
RESTORE = 5
KEEP = 6  # Its last results are carried over to the new slot.
PAUSE = 7  # The same, with no reward and no flags.
RECALL = 8  # A pause that also sends its last infos again.
ABANDON = 9  # It reports a lost episode, in place of the task in which it failed.
STEPS = (STEP, STEP_AND_RESET, STEP_ONLY)

# An order's word has a bit for `is_half` below the size of its message, or it is LEAVE.
LEAVE = -1

# A reply's word has these flags below the size of its message.
FAILED, MOSTLY_WAITS = 1, 2
SIZE_SHIFT = 2


class Order(NamedTuple):
    """With no message: do the tasks on the board.

    Attributes:
        observes: It leaves its results on the board.
        steps: How many steps it takes, as a mean over all the worker's envs.
        is_half: It covers only its lane's envs. Any other order covers the whole worker, and goes to the
            first lane while all the worker's lanes are free.
        rolls: It is a rollout, so its reply starts with the worker's journal.
        cancels: It is no order, but asks to cancel the coroutine of an env lane's order. It gets no reply.
    """

    message: bytes = b""
    observes: bool = True
    steps: float = 1
    is_half: bool = False
    rolls: bool = False
    cancels: bool = False


def request(method: str, *args: Any, observes: bool = False, steps: float = 0) -> Order:
    """An order to call a method of the worker's `Requests`."""
    # The tasks' payloads are bytes already, and the standard pickler takes a tenth of the time.
    dumps = pickling.dumps_reply if method == "advance" else pickling.dumps
    return Order(dumps((method, args)), observes, steps)


NOTHING = request("do_nothing")


def lanes_of(worker: int) -> range:
    return range(LANES * worker, LANES * (worker + 1))


def covered(span: range, lane: int, is_half: bool) -> range:
    """The envs that an order covers, of the worker that has `span`."""
    return span[(lane - span.start) % LANES :: LANES] if is_half else span


def lane_of_env(env: int) -> int:
    return _FIRST_ENV_LANE + env


def env_of_lane(lane: int) -> int:
    return lane - _FIRST_ENV_LANE


def is_env_lane(lane: int) -> bool:
    return lane >= _FIRST_ENV_LANE


class LaneMap:
    """Tells the worker and the envs of any lane. `spans` has each worker's envs."""

    def __init__(self, spans: Sequence[range]) -> None:
        self._spans = spans
        self._workers = {env: worker for worker, span in enumerate(spans) for env in span}

    def worker_of(self, lane: int) -> int:
        return lane // LANES if lane < _FIRST_ENV_LANE else self._workers[lane - _FIRST_ENV_LANE]

    def envs_of(self, lane: int, is_half: bool) -> range:
        if is_env_lane(lane):
            env = env_of_lane(lane)
            return range(env, env + 1)
        return covered(self._spans[lane // LANES], lane, is_half)


def as_slice(envs: range) -> slice:
    return slice(envs.start, envs.stop, envs.step)


class Reply(NamedTuple):
    """A reply with flags, or a loss. Any other is just its message, or 0 if it has none.

    A worker that is gone has a `loss` that explains it, and its journal in place of a message.
    """

    flags: int
    message: Any
    loss: Exception | None = None
    was_closing: bool = False
    suspects: tuple[int, ...] = ()  # The envs whose step or reset may have caused the loss.
    is_planned: bool = False  # The loss was announced, as that of a node that is drained.


class Replacement(NamedTuple):
    """What an env that is rebuilt inherits from the one that was lost."""

    rows: Any  # Its last results, if it had any.
    seed: int | None
    attributes: dict[str, bytes]
    options: bytes | None
    generation: int  # How often it has been replaced.
    mask_key: str | None  # The info that gets what its `action_masks()` returns.
