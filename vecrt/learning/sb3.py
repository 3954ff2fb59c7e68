"""vecrt as a Stable-Baselines3 `VecEnv`."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from vecrt.acting.counting import EpisodeCounter
from vecrt.batching.batch import Batch, StepResult
from vecrt.vector.arguments import check_factories
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.statistics import EpisodeStatistics
from vecrt.worker import sb3_calls
from vecrt.worker.factories import Factory

__all__ = ["SubprocVecEnv"]


class _Envs(AsyncVectorEnv):
    """The vector env underneath, with infos in the form that Stable-Baselines3 expects."""

    _lists_infos = True
    _any_bounds = True
    reset_infos: dict[int, dict[str, Any]]
    statistics: EpisodeStatistics | None = None

    def _reset_arguments(self, seed: Any, options: Any) -> dict[str, Any]:
        # Stable-Baselines3 passes no empty options, so its users' envs may lack the keyword.
        if options:
            return {"seed": seed, "options": options}
        return {"seed": seed}

    def _result(self, batch: Batch) -> StepResult:
        """Give a row that has ended the info of its last step, and keep its reset's in `reset_infos`."""
        self.reset_infos = {}
        ended = np.flatnonzero(batch.terminated | batch.truncated)
        for row in ended.tolist():
            reset_info = batch.infos[row]
            final_info = reset_info.pop("final_info", {})
            final_observation = reset_info.pop("final_obs")
            self.reset_infos[row] = reset_info
            batch.infos[row] = {**final_info, "terminal_observation": final_observation}
        if self.statistics:
            self.statistics.add(batch)
        return super()._result(batch)


class SubprocVecEnv(VecEnv):
    """Takes the place of Stable-Baselines3's class. Further keywords go to `vecrt.AsyncVectorEnv`."""

    def __init__(self, env_fns: Iterable[Factory], start_method: str | None = None, **options: Any) -> None:
        if options.get("device") is not None:
            raise ValueError("Stable-Baselines3 takes NumPy batches: give `device` to its model instead")
        factories = [functools.partial(sb3_calls.make, factory) for factory in check_factories(env_fns)]
        options.setdefault("observation_mode", "different")
        envs = _Envs(factories, context=start_method, autoreset_mode=AutoresetMode.SAME_STEP, **options)
        self._envs = envs
        if envs._plan.takes_turns:
            envs.close()
            raise ValueError(
                "Stable-Baselines3 has every row act in each step, so it cannot play turn-based games"
            )
        self._rows_per_env = envs.num_envs // len(envs.env_fns)
        if envs._plan.kind == "rows":
            # A `Monitor` cannot wrap such an env, and a `VecMonitor` counts the steps of absent agents too.
            counter = EpisodeCounter(envs.num_envs, has_agents=True)
            envs.statistics = EpisodeStatistics(counter, envs._flags, envs.num_envs)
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
        # `VecEnv` keeps these for each row. An env takes those of its first.
        seeds = self._seeds[:: self._rows_per_env]
        options = self._options[:: self._rows_per_env]
        observations, infos = self._envs.reset(seed=seeds, options=options)
        self.reset_infos = cast(Any, infos)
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
        for row, info in self._envs.reset_infos.items():
            self.reset_infos[row] = info
        only_truncated = truncated & ~terminated
        for info, is_truncated in zip(infos, only_truncated.tolist()):
            info["TimeLimit.truncated"] = is_truncated
        return observations, rewards, dones, infos

    def close(self) -> None:
        self.waiting = False
        self._envs.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"The render mode is {self.render_mode}, but images need `rgb_array`.", stacklevel=2
            )
            return [None] * self.num_envs
        return [image for image in self._envs.render() for _ in range(self._rows_per_env)]

    def _envs_of(self, indices: VecEnvIndices) -> list[int]:
        """Stable-Baselines3's indices are rows. Return the env of each."""
        chosen = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        rows = range(self.num_envs)  # Indexing it resolves negative indices.
        return [rows[row] // self._rows_per_env for row in chosen]

    def _apply(self, function: Callable[..., Any], indices: VecEnvIndices) -> list[Any]:
        return list(self._envs.apply(function, self._envs_of(indices)))

    def has_attr(self, attr_name: str) -> bool:
        has = functools.partial(sb3_calls.has, attr_name)
        return all(self._envs.apply(has, None))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        get = functools.partial(sb3_calls.get, attr_name)
        return self._apply(get, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        envs = self._envs_of(indices)
        self._envs.set_attr(attr_name, [value] * len(envs), envs)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        call = functools.partial(sb3_calls.call, method_name, method_args, method_kwargs)
        return self._apply(call, indices)

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        if wrapper_class is Monitor and self._envs.statistics:  # The statistics do a `Monitor`'s job.
            return [True] * len(self._envs_of(indices))
        is_wrapped = functools.partial(sb3_calls.is_wrapped, wrapper_class)
        return self._apply(is_wrapped, indices)
