"""Step 64 CartPoles in worker processes."""

import vecrt

with vecrt.make_vec("CartPole-v1", num_envs=64) as envs:
    observations, infos = envs.reset(seed=0)
    episodes = 0
    for _ in range(200):
        observations, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())
        episodes += (terminated | truncated).sum()
    print(f"{episodes} episodes ended; a batch has the shape {observations.shape}")
    for worker in envs.stats():
        print(worker)
