"""What the fleet needs from a place where workers run."""

from typing import Any, Protocol

from vecrt.worker.board import Board, Plan
from vecrt.worker.factories import Factories
from vecrt.worker.protocol import Order, Reply


class Backend(Protocol):
    """Workers are numbered as `spans`, their ranges of envs. Each has at most one order at a time."""

    spans: list[range]
    scale_option: str  # The argument that gives more workers, for advice to the user.

    def start(self, worker: int, factories: Factories) -> None:
        """Start a worker that has no envs yet, in place of the earlier one if there is any."""

    def open_board(self, plan: Plan) -> Board:
        """Return the caller's board, on which each worker's results are when its reply is."""

    def send(self, orders: dict[int, Order]) -> None: ...

    def gather(self, pending: dict[int, Order], replies: dict[int, Any]) -> Reply | None:
        """A short cut for the usual step, which a backend may leave to `wait` in part or whole.

        It moves workers that simply finish from `pending` to `replies`. Any other reply ends it, and is
        returned.
        """

    def wait(self, timeout: float | None) -> list[Reply]:
        """Return the replies that are there, after waiting up to `timeout` seconds. It may return early."""

    def inspect(self, worker: int) -> tuple[int, int]:
        """The worker's process id and resident bytes."""

    def processes(self) -> list[Any]: ...

    def close(self, grace: float) -> None:
        """Give the envs `grace` seconds to close, then end everything."""


def divide(envs: range, parts: int) -> list[range]:
    """Split `envs` into ranges whose sizes differ by at most one, the larger ones first."""
    size, extra = divmod(len(envs), parts)
    edges = [envs.start + part * size + min(part, extra) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in zip(edges, edges[1:])]
