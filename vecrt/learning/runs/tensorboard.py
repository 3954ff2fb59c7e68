"""A run's history for TensorBoard."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2

_SHOWN_WITH_SETTINGS = "mean_return", "env_return", "eval/mean_return"


class EventLog:
    """Writes events in the caller's thread.

    The thread of a `SummaryWriter` dies on a full disk, and the next call then hangs.
    """

    def __init__(self, folder: Path, settings: dict[str, Any], steps: int) -> None:
        self._folder = folder
        self._writer = None
        plain = {
            name: value if isinstance(value, int | float | str) else str(value)
            for name, value in settings.items()
        }
        experiment, session, _ = summary.hparams(plain, dict.fromkeys(_SHOWN_WITH_SETTINGS))
        self._waiting: list[Any] = []
        # TensorBoard then hides what a killed trainer logged after its last checkpoint.
        self._add(step=steps + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
        self._add(summary=experiment)
        self._add(summary=session)

    def _add(self, **fields: Any) -> None:
        self._waiting.append(event_pb2.Event(wall_time=time.time(), **fields))

    def add(self, row: dict[str, float]) -> None:
        scalars = [
            {"tag": name, "simple_value": value}
            for name, value in row.items()
            if name != "steps" and not math.isnan(value)
        ]
        self._add(step=int(row["steps"]), summary={"value": scalars})

    def flush(self) -> None:
        """What cannot be written now goes to a new file next time."""
        try:
            if self._writer is None:
                self._folder.mkdir(exist_ok=True)
                self._writer = EventsWriter(str(self._folder / "events"), f".{time.time_ns()}")
            assert self._writer is not None
            for event in self._waiting:
                self._writer.write_event(event)
            self._writer.flush()
            self._waiting = []
        except OSError:
            self.close()

    def close(self) -> None:
        writer = self._writer
        self._writer = None
        with contextlib.suppress(OSError):
            if writer is not None:
                writer.close()
