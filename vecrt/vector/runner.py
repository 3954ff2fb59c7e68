"""Running policies on one vector env or pool, and what lasts between two such calls."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from vecrt.acting import assembly
from vecrt.acting.actor import Actor
from vecrt.acting.counting import EpisodeCounter
from vecrt.acting.loop import act_until_done
from vecrt.acting.policy import AnyPolicy, check_policy
from vecrt.acting.recording import Recording
from vecrt.acting.rolling import RolloutJob, RolloutSpec, checked_info_keys
from vecrt.acting.state import Carried
from vecrt.batching import arrays, masks
from vecrt.batching.batch import RowIndex
from vecrt.batching.rollouts import Rollout
from vecrt.board import protocol
from vecrt.supervisor.checks import check_count
from vecrt.supervisor.recovery import EpisodeKeeper
from vecrt.supervisor.supervisor import Supervisor
from vecrt.vector import arguments
from vecrt.vector.dispatcher import Dispatcher
from vecrt.vector.sources import Source
from vecrt.worker import rolling
from vecrt.worker.policies import sending

if TYPE_CHECKING:
    from vecrt.tensors.device import Device


_Result = TypeVar("_Result")


class RolloutRequest(NamedTuple):
    """The arguments of `rollout`, checked."""

    policy: AnyPolicy
    spec: RolloutSpec
    mask_key: str | None


class PolicyRunner:
    """Keeps each row's policy state and episode figures true, whatever else the user does with the envs.

    Attributes:
        has_manual_steps: The user has called `step`, so the policy's state is stale. It is a cheap
            `note_steps` for all rows.
        counts_steps: The owner gives `counter` the results of such steps.
    """

    def __init__(self, supervisor: Supervisor, dispatcher: Dispatcher, device: "Device | None") -> None:
        self._supervisor = supervisor
        self._dispatcher = dispatcher
        self._board = supervisor.board
        self._device = device
        self._all_rows = slice(0, self._board.size)
        self._carried = Carried.nothing(self._board.size)
        self._stepped = np.zeros(self._board.size, np.bool_)
        self.counter = EpisodeCounter(self._board.size, has_agents=self._board.plan.kind == "rows")
        self.has_manual_steps = False
        self.counts_steps = False
        self.is_running = False

    def note_steps(self, rows: RowIndex) -> None:
        self._stepped[rows] = True

    def note_renewal(self, rows: RowIndex, task: int) -> None:
        """The rows have been given a RESET or a RESTORE. Only after a reset are their episodes known."""
        self.forget(rows)
        if task == protocol.RESET:
            self.counter.restart(rows)

    def forget(self, rows: RowIndex) -> None:
        """The rows are in episodes of which nothing is known, as after a restore."""
        self._apply_manual_steps()
        self._carried.stale[rows] = True
        self.counter.forget(rows)

    def _apply_manual_steps(self) -> None:
        stepped = self._stepped | self.has_manual_steps
        self._carried.stale |= stepped
        if not self.counts_steps:
            self.counter.forget(stepped)
        self._stepped[:] = False
        self.has_manual_steps = False

    def check_mask_key(self, mask_key: Any) -> None:
        if mask_key is None:
            return
        if not isinstance(mask_key, str):
            raise TypeError(f"`mask_key` must be a string or None, got {mask_key!r:.80}")
        masks.mask_width(self._board.plan.action_space)

    def request(
        self, policy: AnyPolicy, steps: int, mask_key: str | None, info_keys: Sequence[str]
    ) -> RolloutRequest:
        plan = self._board.plan
        check_count("steps", steps, 1, optional=False)
        check_policy(policy)
        self.check_mask_key(mask_key)
        if plan.autoreset_mode is AutoresetMode.DISABLED and plan.kind == "batched":
            raise ValueError(
                "a batched env whose autoreset is disabled cannot be reset row by row in a rollout"
            )
        spec = rolling.spec_for(self._board, int(steps), checked_info_keys(info_keys))
        return RolloutRequest(policy, spec, mask_key)

    def actor(self, policy: AnyPolicy, mask_key: str | None) -> Actor:
        board, carried = self._board, self._carried_for(policy, mask_key)
        return Actor(
            policy,
            board.layout,
            board.action_layout,
            carried,
            self._device,
            takes_turns=board.plan.takes_turns,
        )

    def _carried_for(self, policy: AnyPolicy, mask_key: str | None) -> Carried:
        self._apply_manual_steps()
        return self._carried.for_call(policy, mask_key)

    def run(self, work: Callable[[], _Result], keeper: EpisodeKeeper | None = None) -> _Result:
        """Call `work`, which runs a policy. After an exception in it, all envs have to be reset."""
        try:
            self.is_running = True
            self._supervisor.set_episode_keeper(keeper)
            result = work()
            self._stop()
        except BaseException as error:
            self._stop()  # Not in a `finally`, where Ctrl-C could skip it.
            self._supervisor.demand_reset(f"a policy was being run, and {type(error).__name__} stopped that")
            raise
        return result

    def _stop(self) -> None:
        self.is_running = False
        self._supervisor.set_episode_keeper(None)

    def rollout_in_caller(self, request: RolloutRequest, source: Source) -> Rollout:
        actor = self.actor(request.policy, request.mask_key)
        return self.run(lambda: self._roll_here(request, source, actor))

    def _roll_here(self, request: RolloutRequest, source: Source, actor: Actor) -> Rollout:
        spec = request.spec
        recording = spec.new_recording(self._board.size)
        source.step_task = rolling.step_task(spec)
        source.start(protocol.RECALL)
        act_until_done(source, actor, RolloutJob(spec, source, actor, recording, self._device))
        return self._finish(request, recording, actor.first_state(recording), actor.carried())

    def rollout_in_workers(self, request: RolloutRequest) -> Rollout:
        orders = self._roll_orders(request)
        return self.run(lambda: self._roll_there(request, orders))

    def _roll_there(self, request: RolloutRequest, orders: dict[int, protocol.Order]) -> Rollout:
        spec, backend = request.spec, self._supervisor.backend
        self._dispatcher.send_all(protocol.STEP, {}, orders=orders)
        replies = self._dispatcher.wait_for_all() or {}
        lanes = sorted(replies)
        try:
            shares = [rolling.read_share(replies[lane], spec.steps) for lane in lanes]
            recordings = [share.recording for share in shares]
            recording = assembly.side_by_side(
                spec, recordings, lambda at, part: backend.release(lanes[at], part)
            )
        finally:
            for lane in lanes:
                backend.release(lane)
        carried = Carried.join([share.carried for share in shares])
        first_state = arrays.map_tree(arrays.concatenated, *[share.first_state for share in shares])
        return self._finish(request, recording, first_state, carried)

    def _roll_orders(self, request: RolloutRequest) -> dict[int, protocol.Order]:
        carried = self._carried_for(request.policy, request.mask_key)
        make_order = functools.partial(
            rolling.RollOrder,
            policy=arguments.pickled("policy", request.policy, sending.dumps),
            steps=request.spec.steps,
            info_keys=tuple(request.spec.info_keys),
            device=self._device.name if self._device else None,
        )
        orders = {}
        for worker, span in enumerate(self._supervisor.spans):
            own = make_order(carried=carried.part(self._board.rows(span)))
            order = protocol.request("roll", own, observes=True, steps=own.steps)
            orders[protocol.LANES * worker] = order._replace(rolls=True)
        return orders

    def _finish(
        self, request: RolloutRequest, recording: Recording, first_state: Any, after: Carried
    ) -> Rollout:
        spec, before = request.spec, self._carried.for_call(request.policy, request.mask_key)
        self._carried = after
        rollout = assembly.assemble(spec, recording, self.counter, first_state, before, after)
        return self._device.rollout(spec.layout, rollout) if self._device else rollout
