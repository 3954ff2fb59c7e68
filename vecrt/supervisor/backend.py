"""What the supervisor needs from a place where workers run."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecrt.batching import pickling
from vecrt.board.board import Board
from vecrt.board.plan import Plan
from vecrt.board.protocol import Order
from vecrt.supervisor.options import Options
from vecrt.worker.factories import Factories, Factory
from vecrt.worker.randomness import Streams


class Backend(Protocol):
    """Workers are numbered as `spans`, their ranges of envs. Orders and replies go by lane."""

    spans: list[range]
    is_remote: bool  # Then a worker may have to be replaced with no budget, as when its node is drained.
    file: Any  # The shared file of the board, if it has one.
    scale_option: str  # The argument that gives more workers, for advice to the user.

    def start_all(self) -> None:
        """The first `start` of every worker."""

    def start(self, worker: int) -> None:
        """Start a worker that has no envs yet, in place of the earlier one if there is any."""

    def retry_clean(self, worker: int, error: BaseException) -> bool:
        """Whether a worker that failed to get going might do better if it were started again."""

    def open_board(self, plan: Plan) -> Board:
        """Return the caller's board, on which each worker's results are when its reply is."""

    def send(self, orders: dict[int, Order]) -> None:
        """A worker that is gone answers each order with its loss."""

    def wait(self, every: bool, timeout: float) -> dict[int, Any]:
        """Return each `Reply` that is there, after waiting for one or `every` one. It may return early."""

    def wake(self) -> None:
        """From any thread: have the present `wait` return soon, or else the next."""

    def step_all(self, timeout: float) -> dict[int, Any] | None:
        """`send` every worker the usual order, with no message, and `wait` for every reply.

        It may return None if all have come, and none has a flag or a message.
        """

    def owing(self) -> list[int]:
        """Make good what an interrupt left half done, and return the lanes that still owe a reply."""

    def release(self, lane: int, part: np.ndarray | None = None) -> None:
        """Give back the shared memory of the lane's last reply, or of a `part` of it that has been read."""

    def inspect(self, worker: int) -> tuple[int, int]:
        """The worker's process id, and the memory that it has gained."""

    def processes(self) -> list[Any]: ...

    def close(self, grace: float) -> None:
        """Give each env `grace` seconds to close, then end everything."""


class Share(NamedTuple):
    """The envs of one worker, its environment variables, and the source of its envs' random numbers."""

    span: range
    factories: Factories
    variables: dict[str, str]
    streams: Streams


def shares_of(factories: Sequence[Factory], spans: Sequence[range], options: Options) -> list[Share]:
    pickling.note_constants()
    init, streams = options.worker_init, Streams.capture()
    return [
        Share(
            span,
            Factories(factories[span.start : span.stop], init and functools.partial(init, worker)),
            options.variables(worker),
            streams,
        )
        for worker, span in enumerate(spans)
    ]


def divide(envs: range, parts: int) -> list[range]:
    """Split `envs` into ranges whose sizes differ by at most one, the larger ones first."""
    size, extra = divmod(len(envs), parts)
    edges = [envs.start + part * size + min(part, extra) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in zip(edges, edges[1:])]
