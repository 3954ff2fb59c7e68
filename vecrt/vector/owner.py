"""Opening and closing a vector env or a pool: its workers, its board, and the spaces that it shows."""

import errno
import multiprocessing.util
from typing import Any, ClassVar, NoReturn, Self

from gymnasium import Space
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from vecrt import tensors
from vecrt.batching import spaces
from vecrt.batching.flags import FlagWriter
from vecrt.batching.packing import packed_space
from vecrt.board.protocol import LANES
from vecrt.supervisor import stats
from vecrt.supervisor.backend import Backend
from vecrt.supervisor.local import local_backend
from vecrt.supervisor.options import Options
from vecrt.supervisor.supervisor import Supervisor
from vecrt.system import native, openmp
from vecrt.vector.dispatcher import Dispatcher
from vecrt.vector.lending import Lender
from vecrt.vector.runner import PolicyRunner
from vecrt.vector.turns import OneThread, Turns
from vecrt.worker.building import Description
from vecrt.worker.factories import Factory
from vecrt.worker.progress import CLOSE_SECONDS

_LIMIT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM, errno.EFBIG)


class WorkerOwner:
    """`_open` starts the workers and builds the parts that talk to them, and `_shut_down` ends it all."""

    _any_bounds: ClassVar[bool] = False  # Whether the envs' action spaces may differ in their bounds.
    _lists_infos: ClassVar[bool] = False  # One dict for each row, in place of Gymnasium's layout.
    _is_pool: ClassVar[bool] = False
    _turns: OneThread | Turns
    closed = False
    num_envs: int
    single_observation_space: Space[Any]
    single_action_space: Space[Any]
    observation_space: Space[Any]
    action_space: Space[Any]
    render_mode: str | None
    metadata: dict[str, Any]

    def _backend(self, factories: list[Factory], options: Options) -> Backend:
        return local_backend(factories, options)

    def _batch_size(self) -> int:
        return self.num_envs

    def _open(self, factories: list[Factory], options: Options, slots: int) -> None:
        self.closed = True
        try:
            self._supervisor = Supervisor(self._backend(factories, options), options, type(self).__name__)
            self._turns = Turns(self._supervisor) if self._is_pool else OneThread()
            # Unlike `atexit`, this also runs at the end of a pool's child, and never in a mere fork.
            self._finalizer = multiprocessing.util.Finalize(self, self._supervisor.close, exitpriority=20)
            descriptions, metadata, self.render_mode = self._supervisor.start(slots, self._any_bounds)
            self._build_parts(options)
            self._note_envs(descriptions)
            self._set_spaces(options, descriptions)
        except BaseException as error:
            vars(self).pop("_lender", None)
            if hasattr(self, "_finalizer"):
                self._finalizer()
            if isinstance(error, OSError) and error.errno in _LIMIT_ERRORS:
                _name_the_limits(error)
            raise
        self.autoreset_mode = options.autoreset_mode
        self.metadata = {**metadata, "autoreset_mode": options.autoreset_mode}
        self._is_manual = options.autoreset_mode is AutoresetMode.DISABLED
        self._held_by_call: dict[str, list[Any]] = {}
        self._processes = self._supervisor.backend.processes()
        self._note_step = openmp.SpinLimiter(options.calm_openmp and bool(self._processes)).note_step
        self.closed = False

    def _build_parts(self, options: Options) -> None:
        supervisor = self._supervisor
        self._board = supervisor.board
        self._plan = self._board.plan
        # A restart reads the last slot, so the caller must not be able to edit it.
        copies = options.copy or options.replaces
        self._lender = Lender(self._board, supervisor.backend.file, copies, may_lend=self._plan.slots > 2)
        self._device = tensors.open_device(options.device)  # Only now: CUDA does not survive a fork.
        self._pinned = self._device.pin(self._board) if self._device and options.uses_cuda else None
        if self._pinned:
            self._unpin = multiprocessing.util.Finalize(self, self._pinned.close, exitpriority=21)
        self._dispatcher = Dispatcher(
            supervisor, self._lender, self._pinned, lists_infos=self._lists_infos, is_pool=self._is_pool
        )
        self._runner = PolicyRunner(supervisor, self._dispatcher, self._device)
        self._flags = FlagWriter(self._plan.marks_autoreset)

    def _note_envs(self, descriptions: list[Description]) -> None:
        self.num_envs = self._board.size  # As in Gymnasium, this counts rows.
        self.agents = self._plan.agents
        self._count = len(descriptions)  # Of the envs, each of which may have several rows.
        self._signatures = [description.signature for description in descriptions]
        self._has_mask_methods = all(description.has_mask_method for description in descriptions)
        self._lane_of: list[int] = []  # For each env, the first lane of its worker.
        for worker, span in enumerate(self._supervisor.spans):
            self._lane_of += [LANES * worker] * len(span)

    def _set_spaces(self, options: Options, descriptions: list[Description]) -> None:
        plan = self._plan
        size = self._batch_size()
        self.single_action_space = plan.action_space
        self.action_space = batch_space(plan.action_space, size)

        by_row = []
        for description in descriptions:
            own_space, _ = description.row_spaces[0]
            by_row += [plan.observation_space if plan.padding else own_space] * description.size
        batched = spaces.batched_observation_space(by_row[:size], options.observation_mode)
        self.single_observation_space = plan.observation_space
        self.observation_space = packed_space(plan.observation_space, batched) if plan.packed else batched

        if plan.reward_space is not None:
            self.reward_space = self.single_reward_space = plan.reward_space

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"it holds the {type(self).__name__} itself, which cannot be copied: keep what is needed of "
            "that, such as a space, in a variable of its own"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()  # type: ignore[attr-defined]

    @property
    def num_workers(self) -> int:
        """Into how many groups the envs are divided, counting one that the caller steps."""
        return len(self._supervisor.spans)

    @property
    def processes(self) -> list[Any]:
        """The worker processes on this machine."""
        return self._supervisor.backend.processes() or self._processes

    def stats(self) -> list[stats.WorkerStats]:
        """Time, restarts and memory for each worker."""
        self._supervisor.check_open()
        return stats.measure(self._supervisor)

    def _shut_down(self, timeout: float | None, terminate: bool, finish: bool = False) -> None:
        lender = vars(self).pop("_lender", None)  # In one step, so that only one thread goes on to close.
        if lender is None:  # It is closed, or was never opened.
            return
        self._processes = self.processes
        self.closed = True
        grace = CLOSE_SECONDS if timeout is None else timeout
        self._supervisor.close(0.0 if terminate else grace, finish)
        self._finalizer.cancel()
        if self._pinned:
            self._unpin()
        del self._board, self._dispatcher, self._runner, self._pinned
        lender.close()


def _name_the_limits(error: OSError) -> None:
    limits = native.describe_limits() or "what is free"
    error.strerror = (
        f"{error.strerror}. This process is limited to {limits}: "
        "raise the limit, or use fewer workers or envs"
    )
