"""PPO's steps per second beside Stable-Baselines3's, with SB3's default hyperparameters and networks."""

import functools
import tempfile
import time

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import vecrt
from benchmarks.report import faster, judge, run_parts, show

ENVS, ROLLOUT, UPDATES = 8, 256, 8
STEPS = ENVS * ROLLOUT * UPDATES
# Both have two separate 64 x 64 tanh networks, Adam, and no normalization of observations or rewards.
SHARED = {"batch_size": 64, "learning_rate": 3e-4}
OURS = {
    "rollout_steps": ROLLOUT,
    "anneal": False,
    "normalize_observations": False,
    "normalize_rewards": False,
}


def ours(env_id: str) -> float:
    """Transitions per second by the run's own clock, which starts once the envs and the network are built."""
    with tempfile.TemporaryDirectory() as out:
        vecrt.learning.train(env_id, out, steps=STEPS, num_envs=ENVS, hyperparameters=SHARED | OURS)
        with open(f"{out}/metrics.csv") as file:
            steps, seconds, *_ = file.readlines()[-1].split(",")
    return float(steps) / float(seconds)


def theirs(env_id: str, kind: type) -> float:
    envs = kind([functools.partial(gymnasium.make, env_id)] * ENVS)
    model = PPO("MlpPolicy", envs, n_steps=ROLLOUT, n_epochs=10, device="cpu", **SHARED)
    start = time.perf_counter()
    model.learn(STEPS)
    elapsed = time.perf_counter() - start
    envs.close()
    return model.num_timesteps / elapsed


def _race(env_id: str) -> None:
    torch.set_num_threads(1)  # What `train` does for small networks, so SB3 gets it too.
    runners = {
        "vecrt": ours,
        "DummyVecEnv": functools.partial(theirs, kind=DummyVecEnv),
        "SubprocVecEnv": functools.partial(
            theirs, kind=functools.partial(SubprocVecEnv, start_method="fork")
        ),
    }
    rounds = [[run(env_id) for run in runners.values()] for _ in range(3)]
    rates = dict(zip(runners, map(list, zip(*rounds))))
    judge(f"PPO on {env_id}: vecrt / SB3", rates["vecrt"], faster(rates, "DummyVecEnv", "SubprocVecEnv"), 1.5)
    show(rates)


def cartpole() -> None:
    _race("CartPole-v1")


def hopper() -> None:
    _race("Hopper-v5")


if __name__ == "__main__":
    run_parts(__doc__, cartpole, hopper)
