"""Three agents learn to cover three landmarks, with one policy for all. It needs `pip install mpe2`."""

import sys
import tempfile

import numpy as np
from mpe2 import simple_spread_v4

import vecrt

with vecrt.AsyncVectorEnv([simple_spread_v4.parallel_env] * 8) as envs:
    print(f"{envs.num_envs} rows: 8 envs of {envs.agents}")
    envs.action_space.seed(0)
    episodes = vecrt.run_episodes(
        envs, lambda _: envs.action_space.sample(), [(seed, None) for seed in range(100)]
    )
print(f"at random: {np.mean([episode.total_reward for episode in episodes]):.1f}")

with tempfile.TemporaryDirectory() as out:
    steps = int(sys.argv[1]) if sys.argv[1:] else 300_000
    settings = {"gamma": 0.9, "gae_lambda": 0.8, "epochs": 5, "batch_size": 256}  # Episodes have 25 steps.
    vecrt.learning.train(
        "mpe2.simple_spread_v4:parallel_env", out, steps=steps, hyperparameters=settings, progress=True
    )
    print(f"trained: {vecrt.learning.evaluate(out)['mean_return']:.1f}")
