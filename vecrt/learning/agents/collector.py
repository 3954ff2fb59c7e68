"""Collecting transitions from a vector env, in any autoreset mode."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from vecrt.batching.layout import Layout
from vecrt.batching.rollouts import Recorder, Rollout, Tally
from vecrt.learning.agents.actions import first_masks


class Collector:
    """Resets `envs` with `seed`, and then takes up each rollout where the last one stopped.

    Attributes:
        starts: True for each row whose present observation follows no step of its episode.
        carried: What the agent keeps for these envs from one rollout to the next.
    """

    def __init__(
        self, envs: VectorEnv[Any, Any, Any], seed: int | None = None, mask_key: str | None = None
    ) -> None:
        if not getattr(envs.unwrapped, "copy", True):
            raise ValueError("rollouts keep the observations, so the vector env needs copy=True")
        self._envs, n = envs, envs.num_envs
        self._mode = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        observations, infos = envs.reset(seed=seed)
        self._agents = (
            len(getattr(envs.unwrapped, "agents", ())) if np.ndim(infos.get("alive", 0)) == 1 else 0
        )
        self._recorder = Recorder(
            Layout(envs.single_observation_space), self._mode, self._agents > 0, mask_key
        )
        masks = None if mask_key is None else first_masks(infos, mask_key, envs.single_action_space, n)
        self._view = self._recorder.view(observations, infos, masks, np.ones(n, np.bool_))
        self._tally = Tally(np.ones(n, np.bool_))
        self.starts = np.ones(n, np.bool_)
        self.carried: Any = None

    @property
    def transient(self) -> tuple[Any, ...]:
        """Where it stands, to be pickled beside a snapshot of the envs."""
        return self._view, self._tally, self.starts, self.carried

    @transient.setter
    def transient(self, values: tuple[Any, ...]) -> None:
        self._view, self._tally, self.starts, self.carried = values

    def collect(
        self,
        act: Callable[[Any, np.ndarray | None], np.ndarray],
        steps: int,
        for_env: Callable[[np.ndarray], Any] = np.asarray,
    ) -> Rollout:
        """Take `steps` steps. `act(observations, masks)` is stored, and the envs get `for_env` of it."""
        first, frames = self._view, []
        for _ in range(steps):
            actions = act(self._view.observations, self._view.masks)
            frame = self._recorder.frame(self._view, actions, self._envs.step(for_env(actions)))
            if self._mode is AutoresetMode.DISABLED and frame.final:
                frame = frame._replace(view=self._reset_ended(frame.terminated | frame.truncated, frame.view))
            frames.append(frame)
            self._view, self.starts = frame.view, ~frame.valid | frame.terminated | frame.truncated
        return self._tally.count(self._recorder.rollout(first, frames))

    def _reset_ended(self, ended: np.ndarray, view: Any) -> Any:
        if self._agents:  # An env ends with its last agent.
            ended = np.repeat(~view.acting.reshape(-1, self._agents).any(1), self._agents)
        if not ended.any():
            return view
        observations, infos = self._envs.reset(options={"reset_mask": ended})
        return self._recorder.view(observations, infos, view.masks, view.acting)
