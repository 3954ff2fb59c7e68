"""What a worker knows about a lane's present order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vecrt.board.journal import Journal
from vecrt.worker.executors.base import EnvFailure
from vecrt.worker.progress import Progress


@dataclass(slots=True)
class Lane:
    """One of the worker's two lanes, or an env lane.

    Attributes:
        places: Of the envs that its order covers, in the group.
        is_single: It is an env lane. Its order is itself a job of that env, with the env's `progress`.
        call: What an error in the phase CALL says that the env was in.
        unfinished: Goes on with an order that failed.
    """

    places: range
    journal: Journal
    progress: Progress
    is_single: bool = False
    is_step: bool = False
    call: str = ""
    unfinished: Callable[[], list[Any]] | None = None


@dataclass(slots=True)
class Work:
    """The tasks of one order. It is kept if an env raises, since the other lane may go first.

    Attributes:
        places: Of the envs that it covers.
        payloads: By env: what its task needs beside the board.
        left: Without an executor, the places from the first whose task is not done.
        infos: Without an executor, those of the envs that were done before the exception.
        failures: With an executor, those that have not been reported yet.
        again: With an executor, the places of the envs whose failures have been reported.
    """

    lane: Lane
    places: range
    payloads: dict[int, bytes]
    left: range
    infos: list[Any] = field(default_factory=list)
    failures: list[EnvFailure] = field(default_factory=list)
    again: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, lane: Lane, payloads: dict[int, bytes]) -> "Work":
        return cls(lane, lane.places, payloads, lane.places)
