"""The learners' steps per second beside Stable-Baselines3's, with equal networks and updates."""

import functools
import tempfile
import time
from collections.abc import Callable

import gymnasium
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import vecrt
from benchmarks.report import faster, judge, run_parts, show

ENVS, THREADS = 8, torch.get_num_threads()
PLAIN = {"anneal": False, "normalize_observations": False}
VECTOR_ENVS = {
    "DummyVecEnv": DummyVecEnv,
    "SubprocVecEnv": functools.partial(SubprocVecEnv, start_method="fork"),
}


def ours(env_id: str, steps: int, algo: str, hyperparameters: dict) -> float:
    """Transitions per second by the run's own clock, which starts once the envs and the network are built."""
    with tempfile.TemporaryDirectory() as out:
        vecrt.learning.train(
            env_id, out, algo=algo, steps=steps, num_envs=ENVS, hyperparameters=hyperparameters
        )
        with open(f"{out}/metrics.csv") as file:
            steps, seconds, *_ = file.readlines()[-1].split(",")
    return float(steps) / float(seconds)


def theirs(env_id: str, steps: int, make_model: Callable, kind: type) -> float:
    envs = kind([functools.partial(gymnasium.make, env_id)] * ENVS)
    model = make_model(env=envs, device="cpu")
    start = time.perf_counter()
    model.learn(steps)
    elapsed = time.perf_counter() - start
    envs.close()
    return model.num_timesteps / elapsed


def _race(
    label: str, env_id: str, steps: int, algo: str, own: dict, make_model: Callable, target: float
) -> None:
    runners = {"vecrt": functools.partial(ours, env_id, steps, algo, PLAIN | own)}
    runners |= {
        name: functools.partial(theirs, env_id, steps, make_model, kind) for name, kind in VECTOR_ENVS.items()
    }
    rounds = [[run() for run in runners.values()] for _ in range(3)]
    rates = dict(zip(runners, map(list, zip(*rounds))))
    judge(f"{label} on {env_id}: vecrt / SB3", rates["vecrt"], faster(rates, *VECTOR_ENVS), target)
    show(rates)


def ppo() -> None:
    """SB3's defaults: two separate 64 x 64 tanh networks."""
    torch.set_num_threads(1)  # What `train` does for small networks, so SB3 gets it too.
    shared = {"batch_size": 64, "learning_rate": 3e-4}
    own = {"rollout_steps": 256, "normalize_rewards": False, **shared}
    for env_id in ("CartPole-v1", "Hopper-v5"):
        _race(
            "PPO", env_id, 8192, "ppo", own, functools.partial(PPO, "MlpPolicy", n_steps=256, **shared), 1.5
        )


def recurrent() -> None:
    """One LSTM of 64 before two 64 x 64 networks, and 10 epochs in batches of 128."""
    from sb3_contrib import RecurrentPPO

    torch.set_num_threads(1)
    network = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
    model = functools.partial(RecurrentPPO, "MlpLstmPolicy", learning_rate=1e-3, policy_kwargs=network)
    own = {"memory": "lstm", "normalize_rewards": False}
    _race("Recurrent PPO", "popgym:popgym-PositionOnlyCartPoleEasy-v0", 4096, "ppo", own, model, 2)


def sac() -> None:
    """Three 256 x 256 networks, and one gradient step on 256 transitions for each env step."""
    torch.set_num_threads(THREADS)
    shared = {"learning_starts": 32, "learning_rate": 3e-4}
    model = functools.partial(SAC, "MlpPolicy", train_freq=4, gradient_steps=-1, **shared)
    _race("SAC", "HalfCheetah-v5", 800, "sac", shared, model, 1.2)


if __name__ == "__main__":
    run_parts(__doc__, ppo, recurrent, sac)
