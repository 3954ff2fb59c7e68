"""vecrt as a Stable-Baselines3 `VecEnv`."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.async_vector_env import AsyncState
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from vecrt.adapters import inspection
from vecrt.batching import pickling
from vecrt.batching.infos import list_infos
from vecrt.batching.records import read_blocks
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.worker.factories import Factory

__all__ = ["SubprocVecEnv"]


class _ListInfos(AsyncVectorEnv):
    def _batch_infos(self, records: list[Any]) -> list[dict[str, Any]]:
        return list_infos(read_blocks(records), self.num_envs)


class SubprocVecEnv(VecEnv):
    """Takes the place of Stable-Baselines3's class. Further keywords go to `vecrt.AsyncVectorEnv`."""

    def __init__(self, env_fns: Iterable[Factory], start_method: str | None = None, **options: Any) -> None:
        self._envs = envs = _ListInfos(
            env_fns, context=start_method, autoreset_mode=AutoresetMode.SAME_STEP, **options
        )
        self.waiting = False
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata = {**envs.metadata, **self.metadata}
        del self.metadata["autoreset_mode"]

    @property
    def closed(self) -> bool:
        return self._envs.closed

    @property
    def processes(self) -> list[Any]:
        return self._envs.processes

    def reset(self) -> Any:
        if self.waiting:
            self.step_wait()
        self._envs._settle("reset")
        options = [pickling.dumps(own) if own else None for own in self._options]
        self._envs._start_reset(dict(enumerate(zip(self._envs._seed_list(self._seeds), options))))
        observations, infos = self._envs.reset_wait()
        self.reset_infos = cast(Any, infos)  # `_batch_infos` gives a list.
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._envs.step_async(actions)
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        self.waiting = False
        infos: Any
        observations, rewards, terminated, truncated, infos = self._envs.step_wait()
        dones = terminated | truncated
        for env in dones.nonzero()[0]:
            after_reset = self.reset_infos[env] = infos[env]
            infos[env] = {
                **after_reset.pop("final_info"),
                "terminal_observation": after_reset.pop("final_obs"),
            }
            if truncated[env] and after_reset.pop("restarted", False):
                infos[env]["restarted"] = True
        for info, cut in zip(infos, (truncated & ~terminated).tolist()):
            info["TimeLimit.truncated"] = cut
        return observations, rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self._envs._state, self.waiting = AsyncState.DEFAULT, False  # A pending step is no fault here.
        self._envs.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"The render mode is {self.render_mode}, but images need `rgb_array`.", stacklevel=2
            )
            return [None] * self.num_envs
        return list(self._envs.render())

    def _chosen(self, indices: VecEnvIndices) -> list[int]:
        chosen = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        return [range(self.num_envs)[env] for env in chosen]  # They may be negative.

    def has_attr(self, attr_name: str) -> bool:
        return all(self._envs._apply(None, functools.partial(inspection.has, attr_name)))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return list(self._envs._apply(self._chosen(indices), functools.partial(inspection.get, attr_name)))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        envs = self._chosen(indices)
        self._envs.set_attr(attr_name, [value] * len(envs), envs)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return list(
            self._envs._apply(
                self._chosen(indices),
                functools.partial(inspection.call, method_name, method_args, method_kwargs),
            )
        )

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        return list(
            self._envs._apply(self._chosen(indices), functools.partial(inspection.is_wrapped, wrapper_class))
        )
