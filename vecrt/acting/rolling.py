"""The job of a rollout: take a number of steps with every row, and record them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from vecrt.acting.actor import Actor, Choice
from vecrt.acting.loop import Envs
from vecrt.acting.recording import Key, Recording
from vecrt.batching import arrays
from vecrt.batching.batch import Batch, row_numbers
from vecrt.batching.concatenation import stack
from vecrt.batching.flags import FLAG_NAMES, FlagWriter
from vecrt.batching.graphs import GraphBatch
from vecrt.batching.layout import Layout
from vecrt.batching.leaves import ArrayLeaf
from vecrt.batching.packing import GraphPacker

if TYPE_CHECKING:
    from vecrt.tensors.device import Device


@dataclass(frozen=True)
class RolloutSpec:
    """`resets_at_once` says that a step which ends an episode returns the next one's first observation."""

    layout: Layout
    action_layout: Layout
    steps: int
    resets_at_once: bool
    info_keys: Sequence[str] = ()
    marks_autoreset: bool = False  # See `FlagWriter`.
    takes_turns: bool = False

    def new_recording(self, size: int) -> Recording:
        """With room for the final observations, if episodes last eight steps or more."""
        return Recording(self.steps, size, spare=self.steps // 8 + 1 if self.resets_at_once else 0)


def checked_info_keys(info_keys: Any) -> tuple[str, ...]:
    if not isinstance(info_keys, list | tuple) or not all(isinstance(key, str) for key in info_keys):
        raise TypeError(f"`info_keys` must be a list of strings, got {info_keys!r:.80}")
    return tuple(info_keys)


class RolloutJob:
    """Time 0 has the observations at which the rows stood, and time t + 1 the results of their step t.

    With a `device`, observations and extras are recorded as tensors there.

    Attributes:
        times: For each row, the time of its next result.
    """

    def __init__(
        self,
        spec: RolloutSpec,
        envs: Envs,
        actor: Actor,
        recording: Recording,
        device: "Device | None" = None,
    ) -> None:
        self.times = np.zeros(recording.size, np.intp)
        self._spec = spec
        self._envs = envs
        self._actor = actor
        self._recording = recording
        self._device = device
        self._rows_left = recording.size
        self._time: Any = 0  # Of the last batch: one number, or one for each row.
        self._extra_names: Any = None
        self._flags = FlagWriter(spec.marks_autoreset)
        self._packers = {
            position: GraphPacker(leaf.space, leaf.name)
            for position, leaf in enumerate(spec.layout.leaves)
            if isinstance(leaf.space, spaces.Graph)
        }

    @property
    def is_done(self) -> bool:
        return not self._rows_left

    def take(self, batch: Batch, masks: np.ndarray | None) -> np.ndarray | None:
        spec, rows, write = self._spec, batch.rows, self._recording.write
        time: Any
        if isinstance(rows, slice):  # Such rows always go together.
            time = self._time = int(self.times[rows.start])
            is_first = time == 0
        else:
            time = self._time = self.times[rows]
            is_first = not time.any()
        self.times[rows] = time + 1
        self._record_observations(batch, time)
        write(("events",), time, rows, batch.events)
        if masks is not None:
            write(("masks",), time, rows, masks)
        if not is_first:
            write(("rewards",), time, rows, batch.rewards)
            write(("terminated",), time, rows, batch.terminated)
            write(("truncated",), time, rows, batch.truncated)
            if "final_obs" in batch.infos or spec.info_keys:
                self._record_infos(batch, time)
        if isinstance(rows, slice) and time < spec.steps:
            return None
        wanted = self.times[rows] <= spec.steps
        finished = len(wanted) - np.count_nonzero(wanted)
        self._rows_left -= int(finished)
        return wanted if finished else None

    def _record_observations(self, batch: Batch, time: Any) -> None:
        """This comes before the policy, which may edit them. It also packs the graphs in `batch`."""
        layout, recording = self._spec.layout, self._recording
        parts = layout.split(batch.observations)
        for position, leaf in enumerate(layout.leaves):
            part = parts[position]
            if isinstance(leaf, ArrayLeaf):
                if self._device:
                    part = parts[position] = self._device.tensor(part)
                recording.write(("observations", position), time, batch.rows, part)
                continue
            if position in self._packers and not isinstance(part, GraphBatch):
                part = parts[position] = self._packers[position](part)
            recording.keep(("observations", position), time, batch.rows, copy.deepcopy(part))
        batch.observations = layout.build(parts)

    def _record_infos(self, batch: Batch, time: Any) -> None:
        rows = row_numbers(batch.rows)
        times = np.broadcast_to(time, rows.shape)
        was_reset = np.zeros(len(rows), np.bool_)
        if self._spec.resets_at_once:
            was_reset = batch.terminated | batch.truncated
        if was_reset.any() and "final_obs" in batch.infos:
            self._record_finals(batch, was_reset, times[was_reset], rows[was_reset])
        if not self._spec.info_keys:
            return
        self._flags.add_flags(batch)
        final_infos, is_step = batch.infos.get("final_info"), times > 0
        for key in self._spec.info_keys:
            # Where a row was reset, its step's info is the final one. Some batched envs do not set it apart.
            if final_infos is None or (key.removeprefix("vecrt_") in FLAG_NAMES and key not in final_infos):
                self._record_info(("infos", key), batch.infos, is_step, times, rows)
            else:
                self._record_info(("infos", key), batch.infos, is_step & ~was_reset, times, rows)
                self._record_info(("infos", key), final_infos, was_reset, times, rows)

    def _record_finals(self, batch: Batch, ended: np.ndarray, times: np.ndarray, rows: np.ndarray) -> None:
        layout = self._spec.layout
        finals = stack(layout, batch.infos["final_obs"][ended], packed=True)
        for position, part in enumerate(layout.split(finals)):
            self._recording.keep(("final observations", position), times, rows, part)
        if self._actor.mask_reader:
            masks = self._actor.mask_reader.read_final(batch, ended, finals)
            self._recording.keep(("final masks",), times, rows, masks)

    def _record_info(self, path: Key, infos: Any, chosen: Any, times: np.ndarray, rows: np.ndarray) -> None:
        key = path[-1]
        if key not in infos:
            return
        values = infos[key]
        given = chosen & infos.get(f"_{key}", np.ones(len(rows), np.bool_))
        if not given.any():
            return
        if isinstance(values, dict):
            for name in values:
                if not (isinstance(name, str) and name.startswith("_") and name[1:] in values):
                    self._record_info((*path, name), values, given, times, rows)
        else:
            self._recording.keep(path, times[given], rows[given], np.asarray(values)[given])

    def give(self, batch: Batch, choice: Choice | None, wanted: np.ndarray | None) -> None:
        if choice is None:
            return
        for position, leaf in enumerate(self._spec.action_layout.leaves):
            part = choice.leaves[position]
            if isinstance(leaf, ArrayLeaf):
                self._record(("actions", position), batch, np.asarray(part))
            else:
                self._record(("actions", position), batch, np.fromiter(part, object, len(batch.events)))
        if choice.extras is not None and choice.extras.keys() != self._extra_names:
            self._check_extra_names(choice.extras)
        for name, values in (choice.extras or {}).items():
            kept = self._device.tensor(values) if self._device else arrays.to_numpy(values)
            self._record(("extras", name), batch, kept)
        self._envs.send(batch, choice.actions, wanted)

    def _record(self, key: Key, batch: Batch, values: Any) -> None:
        if type(values) is np.ndarray and values.dtype.kind not in "biufc":
            self._recording.keep(key, self._time, batch.rows, copy.deepcopy(values))
        else:
            self._recording.write(key, self._time, batch.rows, values)

    def _check_extra_names(self, extras: Mapping[str, Any]) -> None:
        if self._extra_names is not None:
            raise ValueError(
                f"the policy must return the same extras in every step, but it returned "
                f"{sorted(self._extra_names)} and then {sorted(extras)}"
            )
        self._extra_names = set(extras)
