"""First-ready batches from more envs than a batch holds."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from vecrt.batching import columns
from vecrt.batching.actions import checked_leaves, unbatch
from vecrt.batching.infos import batch_infos
from vecrt.batching.records import Block, read_blocks
from vecrt.supervisor.backend import Backend
from vecrt.supervisor.supervisor import CLOSE_SECONDS
from vecrt.vector.base import Client, Seeds
from vecrt.vector.options import Options, check_count, check_factories, local_backend
from vecrt.worker.errors import WaitTimeout
from vecrt.worker.factories import Factory
from vecrt.worker.protocol import STEP_SENT, Order


@dataclass
class _Arrival:
    """One reply. Its envs from position `taken` on have not been handed out yet."""

    envs: list[int]
    pieces: list[Any]
    blocks: list[Block]
    taken: int = 0


class Pool(Client):
    """Steps each env as soon as it has an action, and returns the first `batch_size` that are ready.

    It follows EnvPool's convention: `infos["env_id"]` says which env each row comes from, and the first
    row of an env is its reset, with reward 0. Envs are handed out in the order in which they became ready,
    so none starves. `observation_space` and `action_space` describe one batch.

    The other arguments are those of `AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Iterable[Factory],
        batch_size: int | None = None,
        num_workers: int | None = None,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        context: str | None = None,
        graphs: Literal["instances", "packed"] = "instances",
        step_timeout: float | None = None,
        max_restarts: int = 0,
        recycle_steps: int | None = None,
        recycle_bytes: int | None = None,
    ) -> None:
        factories = check_factories(env_fns)
        options = Options(
            AutoresetMode(autoreset_mode),
            graphs=graphs,
            step_timeout=step_timeout,
            max_restarts=max_restarts,
            recycle_steps=recycle_steps,
            recycle_bytes=recycle_bytes,
        )
        backend = local_backend(len(factories), options, num_workers, False, context, True, first_ready=True)
        self._start(factories, backend, options, batch_size)

    def _start(self, factories: list[Factory], backend: Backend, options: Options, size: int | None) -> None:
        n = len(factories)
        check_count("batch_size", size, 1)
        self.batch_size = n if size is None else size
        if self.batch_size > n:
            raise ValueError(f"`batch_size` is {size}, but there are only {n} envs")
        if options.autoreset_mode is AutoresetMode.DISABLED:
            raise ValueError("a pool cannot reset single envs, so its autoreset cannot be disabled")
        self._open(factories, backend, options, 2, self.batch_size)
        self._started = False
        self._slots = np.zeros(n, np.int64)  # Each env alternates between two, like the vector env.
        self._waiting: set[int] = set()
        self._queued: dict[int, list[tuple[int, Any]]] = {}
        self._running: dict[int, list[int]] = {}
        self._arrivals: deque[_Arrival] = deque()
        self._ready = 0

    def async_reset(self, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        """Reset every env, and drop the steps that are under way. `recv` returns the first observations."""
        self._check_open()
        fleet = self._fleet
        fleet.check()
        resets = self._resets(seed, options)
        fleet.drain(None)
        for state in (self._waiting, self._queued, self._arrivals):
            state.clear()
        self._ready, self._started = 0, True
        self._slots[:] = 0
        self._running = {worker: list(span) for worker, span in enumerate(fleet.spans)}
        self._post_reset(resets, 0, 0)

    def send(self, actions: Any, env_id: Iterable[int]) -> None:
        """Give the envs `env_id` one action each. They must have come from `recv`, and have none yet."""
        self._check_running()
        envs = self._choose(env_id)
        if len(set(envs)) != len(envs):
            raise ValueError(f"`env_id` names an env twice: {envs}")
        if not self._waiting.issuperset(envs):
            others = [env for env in envs if env not in self._waiting]
            raise ValueError(f"envs {others} are not waiting for an action: send only to envs from `recv`")
        layout = self._action_layout
        batch = layout.build(checked_leaves(layout, actions, len(envs)))
        # Through a message and back, which refuses what cannot be sent and copies what has to be queued.
        encoder = columns.Encoder()
        column = encoder.column([batch])
        batch = columns.decode(column, b"".join(encoder.finish(None)))[0]
        self._waiting.difference_update(envs)
        for env, action in zip(envs, unbatch(layout.space, batch, len(envs))):
            self._queued.setdefault(self._worker_of[env], []).append((env, action))
        if not self._queued.keys().isdisjoint(self._running):
            self._receive(0)  # A worker that has finished can take its new actions now.
        self._dispatch()

    def recv(
        self, timeout: float | None = None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Return the next batch. After a `TimeoutError` nothing is lost, and it can be called again."""
        self._check_running()
        if self.num_envs - len(self._waiting) < self.batch_size:
            raise RuntimeError(
                f"`recv` could never be filled: {len(self._waiting)} of the {self.num_envs} envs are waiting "
                f"for `send`, and batch_size is {self.batch_size}"
            )
        deadline = None if timeout is None else monotonic() + timeout
        if self._running and self._ready >= self.batch_size:
            self._receive(0)
        self._dispatch()
        while self._ready < self.batch_size:
            arrived = self._receive(None if deadline is None else max(0.0, deadline - monotonic()))
            self._dispatch()
            if not arrived:
                raise WaitTimeout(f"The call to `recv` has timed out after {timeout} second(s).")
        return self._take()

    def step(
        self, actions: Any, env_id: Iterable[int]
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
        """`send`, then `recv`."""
        self.send(actions, env_id)
        return self.recv()

    def _dispatch(self) -> None:
        orders = {}
        for worker in [worker for worker in self._queued if worker not in self._running]:
            envs, actions = map(list, zip(*self._queued.pop(worker)))
            self._slots[envs] ^= 1
            slots = self._slots[envs].tolist()
            encoder = columns.Encoder()
            parts = encoder.finish((encoder.column(actions), envs, slots))
            orders[worker] = Order(STEP_SENT, parts, envs=envs, slots=slots)
            self._running[worker] = envs
        if orders:
            self._fleet.post(orders)

    def _receive(self, timeout: float | None) -> bool:
        """Queue the replies that are there, after waiting up to `timeout` for one."""
        fleet = self._fleet
        arrived = fleet.collect(timeout, until_one=True)
        for worker, reply in fleet.replies.items():
            if worker not in self._running:
                continue
            arrival = _Arrival(self._running.pop(worker), [], [])
            if reply:
                message = bytes(reply)  # The worker may get another order before these envs are handed out.
                found, records = columns.read_header(message)
                arrival.pieces = [
                    codec.decode(part, message) for codec, part in zip(fleet.board.codecs, found)
                ]
                arrival.blocks = read_blocks(records)
            self._arrivals.append(arrival)
            self._ready += len(arrival.envs)
        fleet.replies.clear()
        return arrived

    def _take(self) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        board, size = self._fleet.board, self.batch_size
        envs: list[int] = []
        pieces: list[list[Any]] = [[] for _ in board.codecs]
        blocks: list[Block] = []
        while len(envs) < size:
            arrival = self._arrivals[0]
            positions = list(range(arrival.taken, min(len(arrival.envs), arrival.taken + size - len(envs))))
            chosen = [arrival.envs[position] for position in positions]
            for codec, piece, own in zip(board.codecs, arrival.pieces, pieces):
                own.append(codec.select(piece, positions))
            if arrival.blocks:
                rows = np.full(self.num_envs, -1)
                rows[chosen] = range(len(envs), len(envs) + len(chosen))
                blocks += [block.renumber(rows) for block in arrival.blocks]
            envs += chosen
            arrival.taken += len(chosen)
            if arrival.taken == len(arrival.envs):
                self._arrivals.popleft()
        self._ready -= size
        self._waiting.update(envs)
        index = np.array(envs)
        second = self._slots[index].nonzero()[0]
        fixed = []
        for in_first, in_second in zip(*board.slots):
            fixed.append(in_first[index])
            fixed[-1][second] = in_second[index[second]]
        ragged = [codec.join(own) for codec, own in zip(board.codecs, pieces)]
        infos = batch_infos([block for block in blocks if len(block.envs)], size)
        infos["env_id"] = index.astype(np.int32)
        observations = board.layout.build(board.layout.interleave(fixed, ragged))
        return observations, board.rewards[index], board.terminated[index], board.truncated[index], infos

    def _check_running(self) -> None:
        self._check_open()
        self._fleet.check()
        self._check_in_step()
        if not self._started:
            raise ResetNeeded("call `async_reset` first")

    def _settle(self, call: str) -> None:
        self._check_open()
        self._fleet.check()
        if self._fleet.needs_reset:
            self._running.clear()
            self._queued.clear()
        while self._running or self._queued:
            self._dispatch()
            self._receive(None)
        self._fleet.drain(None)

    def _ask(self, *args: Any) -> dict[int, Any]:
        try:
            return super()._ask(*args)
        except Exception:
            # The other workers must be free again before `send` gives them steps.
            if not self.closed and not self._fleet.broken and not self._running:
                self._fleet.drain(None)
            raise

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the envs and end the workers, as `AsyncVectorEnv.close` does."""
        if not self.closed:
            board = getattr(self._fleet, "board", None)  # The interpreter's exit may have closed the fleet.
            self._shut_down(0.0 if terminate else CLOSE_SECONDS if timeout is None else timeout)
            if board:
                board.free(range(len(board.slots)))
