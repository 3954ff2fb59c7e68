"""Any Gymnasium vector env, wrapped or not, for the acting loop. It goes through `step` and `reset` alone."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from vecrt.batching import arrays, events
from vecrt.batching.actions import unbatch
from vecrt.batching.batch import Batch
from vecrt.batching.concatenation import take
from vecrt.batching.layout import Layout
from vecrt.vector.lockstep import AsyncVectorEnv


def latest_events(envs: VectorEnv[Any, Any, Any]) -> np.ndarray | None:
    """The events of the last step or reset, if there is a vecrt vector env under the wrappers."""
    inner = envs.unwrapped
    if not isinstance(inner, AsyncVectorEnv):
        return None
    return inner._dispatcher.latest("events", slice(0, inner.num_envs)).copy()


def _observed_bytes(envs: AsyncVectorEnv) -> list[bytes]:
    rows = slice(0, envs.num_envs)
    return [envs._dispatcher.latest(number, rows).tobytes() for number in range(len(envs._board.leaves))]


class SteppedEnvs:
    """Resets `envs` with `seed`. With autoreset disabled, it resets an env that ends at once.

    Attributes:
        last: The results at which the envs stand.
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any], seed: int | None) -> None:
        self.mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.layout = Layout(envs.single_observation_space)
        inner = envs.unwrapped
        self.has_agents = isinstance(inner, AsyncVectorEnv) and inner._plan.kind == "rows"
        self.takes_turns = isinstance(inner, AsyncVectorEnv) and inner._plan.takes_turns
        self._envs = envs
        self._rows = slice(0, envs.num_envs)
        observations, infos = envs.reset(seed=seed)
        found = latest_events(envs)
        if found is None:
            found = np.full(envs.num_envs, events.RESET | events.FRESH | events.VOID, np.uint8)
        no_flags = np.zeros(envs.num_envs, np.bool_)
        self.last = Batch(self._rows, observations, np.zeros(envs.num_envs), no_flags, no_flags, found, infos)
        self.note_place()

    def note_place(self) -> None:
        """Remember where the envs stand, for `check_place`."""
        inner = self._envs.unwrapped
        if isinstance(inner, AsyncVectorEnv) and not inner.closed:
            self._place = inner._dispatcher.sends, _observed_bytes(inner)

    def check_place(self) -> None:
        """Raise if something else has moved the envs, and has not put them back."""
        inner = self._envs.unwrapped
        if not isinstance(inner, AsyncVectorEnv) or inner.closed or inner._dispatcher.sends == self._place[0]:
            return
        if not self._place[1] or _observed_bytes(inner) != self._place[1]:
            raise RuntimeError(
                "the envs have been stepped or reset since the last `collect`: make a new Collector"
            )

    def receive(self) -> Batch:
        return self.last

    def send(self, batch: Batch, actions: Any, wanted: np.ndarray | None) -> None:
        observations, *results, infos = self._envs.step(actions)
        rewards, terminated, truncated = map(arrays.to_numpy, results)
        ended = terminated | truncated
        found = latest_events(self._envs)
        if found is None:
            found = events.after_step(
                batch.events, ended, idle=ended & (self.mode is AutoresetMode.NEXT_STEP)
            )
        self.last = Batch(self._rows, observations, rewards, terminated, truncated, found, infos)
        if self.mode is AutoresetMode.DISABLED:
            self._reset_ended(self.last, ended)

    def _reset_ended(self, batch: Batch, ended: np.ndarray) -> None:
        """Make `batch` what same-step autoreset would have returned."""
        if ended.any():
            rows = np.flatnonzero(ended)
            samples = unbatch(self.layout.space, take(self.layout, batch.observations, rows), len(rows))
            finals = np.full(len(ended), None, object)
            for row, sample in zip(rows, samples):
                finals[row] = arrays.map_tree(_on_host, sample) if self._has_tensors else sample
            batch.infos = {**batch.infos, "final_obs": finals, "final_info": batch.infos}
        is_over = events.has(batch.events, events.OVER) if self.has_agents else ended
        if not is_over.any():
            return
        batch.observations, batch.reset_infos = self._envs.reset(options={"reset_mask": is_over})
        after = latest_events(self._envs)
        if after is not None:
            # These rows now hold a step and the reset after it, so they are neither idle nor void.
            of_step = batch.events & ~np.uint8(events.IDLE)
            of_reset = after & ~np.uint8(events.VOID)
            batch.events[is_over] = (of_step | of_reset)[is_over]

    @property
    def _has_tensors(self) -> bool:
        return getattr(self._envs.unwrapped, "_device", None) is not None


def _on_host(value: Any) -> Any:
    return arrays.to_numpy(value) if arrays.is_tensor(value) else value
