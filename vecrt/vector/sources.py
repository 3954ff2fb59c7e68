"""The batches of a policy in the caller: all rows at once, in halves, or the first that are ready."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from vecrt.batching.batch import Batch, RowIndex, row_numbers
from vecrt.board.protocol import STEP
from vecrt.supervisor.supervisor import Supervisor
from vecrt.vector.dispatcher import Dispatcher
from vecrt.vector.queues import Payloads


class Source:
    """The user's code runs between `receive` and `send`. It may call the envs, but may not move them.

    Attributes:
        step_task: What `send` tells the envs to do.
    """

    def __init__(self, supervisor: Supervisor, dispatcher: Dispatcher, note_step: Callable[[], Any]) -> None:
        self.step_task = STEP
        self._supervisor = supervisor
        self._dispatcher = dispatcher
        self._note_step = note_step
        self._sends = dispatcher.sends

    def start(self, task: int) -> None:
        """Give every env this task, whose results are the first that `receive` returns."""
        self._dispatcher.send(slice(0, self._dispatcher.count), task, {})

    def receive(self) -> Batch:
        batch = self._next_batch()
        self._sends = self._dispatcher.sends
        self._supervisor.end()
        return batch

    def _next_batch(self) -> Batch:
        raise NotImplementedError

    def send(self, batch: Batch, actions: Any, wanted: np.ndarray | None) -> None:
        self.check_undisturbed()
        payloads = self._dispatcher.put_actions(actions, batch.rows, len(batch.events))
        rows = batch.rows if wanted is None else row_numbers(batch.rows)[wanted]
        envs = self._dispatcher.envs_of(rows)
        if payloads and wanted is not None:
            payloads = {env: payloads[env] for env in row_numbers(envs).tolist()}
        self.give(envs, self.step_task, payloads)

    def give(self, envs: RowIndex, tasks: np.ndarray | int, payloads: Payloads) -> None:
        self._dispatcher.send(envs, tasks, payloads)
        self._note_step()

    def check_undisturbed(self) -> None:
        supervisor = self._supervisor
        supervisor.begin()
        if supervisor.needs_reset:
            raise ResetNeeded(f"the envs are out of step. The cause: {supervisor.needs_reset}")
        if self._dispatcher.sends != self._sends or supervisor.activity:
            raise RuntimeError("the envs were stepped or reset while vecrt was running a policy on them")


class AllAtOnce(Source):
    """Every env gets a task each time."""

    def start(self, task: int) -> None:
        self._dispatcher.send_all(task, {})

    def _next_batch(self) -> Batch:
        batch = self._dispatcher.receive_all(copies=True)
        assert batch is not None
        return batch

    def give(self, envs: RowIndex, tasks: np.ndarray | int, payloads: Payloads) -> None:
        self._dispatcher.send_all(tasks, payloads)
        self._note_step()


class Halves(Source):
    """The envs with even numbers and those with odd ones, in turn."""

    _parity = 1

    def _next_batch(self) -> Batch:
        self._parity ^= 1
        return self._dispatcher.receive_half(self._parity)


class FirstReady(Source):
    """`batch_size` rows at a time, and fewer once fewer have tasks."""

    def __init__(
        self, supervisor: Supervisor, dispatcher: Dispatcher, note_step: Callable[[], Any], batch_size: int
    ) -> None:
        super().__init__(supervisor, dispatcher, note_step)
        self._batch_size = batch_size

    def _next_batch(self) -> Batch:
        batch = self._dispatcher.receive(min(self._batch_size, self._dispatcher.rows_away))
        assert batch is not None
        return batch
