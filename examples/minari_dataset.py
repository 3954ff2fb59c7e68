"""Record a scripted policy's episodes as a Minari dataset, for offline learning. It needs minari[hdf5].

The dataset goes to MINARI_DATASETS_PATH, which here is ./datasets unless you set it.
"""

import os

import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

import vecrt

os.environ.setdefault("MINARI_DATASETS_PATH", os.path.abspath("datasets"))


def policy(observations):
    return (observations[:, 2] + 0.1 * observations[:, 3] > 0).astype(np.int64)


def as_buffer(episode):
    is_last = np.arange(episode.length) == episode.length - 1
    return EpisodeBuffer(
        seed=episode.seed,
        observations=episode.observations,
        actions=episode.actions,
        rewards=episode.rewards,
        terminations=is_last & episode.terminated,
        truncations=is_last & (not episode.terminated),
        infos={},
    )


with vecrt.make_vec("CartPole-v1", 8) as envs:
    episodes = vecrt.run_episodes(envs, policy, [(seed, None) for seed in range(20)], record=True)

minari.create_dataset_from_buffers(
    "cartpole/scripted-v0",
    [as_buffer(episode) for episode in episodes],
    env="CartPole-v1",
    eval_env="CartPole-v1",
    algorithm_name="Push towards the side to which the pole falls",
    description="Twenty episodes of a scripted policy.",
)

dataset = minari.load_dataset("cartpole/scripted-v0")
env = dataset.recover_environment()
env.reset(seed=episodes[0].seed)
replayed = [env.step(action)[0] for action in dataset[0].actions]
print(f"{dataset.total_episodes} episodes, {dataset.total_steps} steps")
print("the first replays exactly:", np.array_equal(replayed, dataset[0].observations[1:]))
