"""Other libraries' vector envs as runners. Each function returns the settings that are worth trying."""

import functools
from collections.abc import Callable

import numpy as np
from gymnasium.vector import AsyncVectorEnv
from gymnasium.vector.utils import batch_space

from benchmarks.report import Calls
from benchmarks.workloads import Workload
from vecrt.cli.timing import Runner, Stepper, random_actions
from vecrt.system import native

Settings = dict[str, Callable[[], Runner]]


def _actions(workload: Workload) -> Callable[[], np.ndarray]:
    with workload.factory() as env:
        return random_actions(batch_space(env.action_space, workload.num_envs))


def gymnasium_async(workload: Workload) -> Settings:
    def build(shared: bool) -> Runner:
        return Stepper(AsyncVectorEnv([workload.factory] * workload.num_envs, shared, copy=False))

    return {"shared memory, no copy": lambda: build(True), "pipes": lambda: build(False)}


def stable_baselines(workload: Workload) -> Settings:
    def build() -> Runner:
        from stable_baselines3.common.vec_env import SubprocVecEnv

        envs, action = SubprocVecEnv([workload.factory] * workload.num_envs, "fork"), _actions(workload)
        try:
            envs.reset()
        except BaseException:
            envs.close()
            raise
        return Calls(lambda: envs.step(action()), workload.num_envs, envs.close)

    return {"fork": build}


def tianshou(workload: Workload) -> Settings:
    def build() -> Runner:
        from tianshou.env import ShmemVectorEnv

        envs, action = ShmemVectorEnv([workload.factory] * workload.num_envs), _actions(workload)

        def step() -> None:
            _, _, terminated, truncated, _ = envs.step(action())
            if len(ended := np.flatnonzero(terminated | truncated)):
                envs.reset(ended)

        envs.reset()
        return Calls(step, workload.num_envs, envs.close)

    return {"defaults": build}


def torchrl(workload: Workload) -> Settings:
    def build(workers: int) -> Runner:
        import torch
        from torchrl.envs import GymWrapper, ParallelEnv, SerialEnv

        torch.set_num_threads(1)

        def single() -> GymWrapper:
            return GymWrapper(workload.factory(), categorical_action_encoding=True)

        share = workload.num_envs // workers
        factory = single if share == 1 else functools.partial(SerialEnv, share, single)
        envs = ParallelEnv(workers, factory, mp_start_method="fork")
        state, action, shape = envs.reset(), _actions(workload), envs.action_spec.shape

        def step() -> None:
            nonlocal state
            state = envs.step_and_maybe_reset(state.set("action", torch.as_tensor(action()).view(shape)))[1]

        return Calls(step, workers * share, envs.close)

    cores = min(native.usable_cores(), workload.num_envs)
    return {
        "a worker per env": lambda: build(workload.num_envs),
        "a SerialEnv per core": lambda: build(cores),
    }


def envpool(workload: Workload) -> Settings:
    def build(threads: int) -> Runner:
        import envpool

        envs = envpool.make_gymnasium(workload.envpool_id, num_envs=workload.num_envs, num_threads=threads)
        action = _actions(workload)
        envs.reset()
        return Calls(lambda: envs.step(action()), workload.num_envs, envs.close)

    counts = {1, native.usable_cores()} if workload.envpool_id else ()
    return {f"num_threads={count}": functools.partial(build, count) for count in counts}


PEERS = {
    "Async, best": gymnasium_async,
    "SB3": stable_baselines,
    "Tianshou": tianshou,
    "TorchRL": torchrl,
    "EnvPool": envpool,  # Last, since it starts threads and the others fork.
}
