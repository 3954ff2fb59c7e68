"""Balance CartPole with no learning: before each move, search the tree of the next six."""

import itertools

import numpy as np

import vecrt

DEPTH = 6
plans = np.array(list(itertools.product([0, 1], repeat=DEPTH)))  # One env for each leaf of the tree.

with vecrt.make_vec("CartPole-v1", len(plans)) as envs:
    envs.reset(seed=0)
    (state,) = envs.snapshot([0])
    for step in range(1, 201):  # noqa: B007
        envs.restore([state] * len(plans))
        alive, costs = np.ones(len(plans), bool), np.zeros(len(plans))
        for actions in plans.T:
            observations, _, terminated, _, _ = envs.step(actions, mask=alive)
            alive &= ~terminated
            costs += (observations @ [0.05, 0.15, 1, 0.3]) ** 2 + ~alive

        envs.restore([state], [0])  # Env 0 makes the real move.
        best = np.full(len(plans), plans[costs.argmin(), 0])
        _, _, terminated, _, _ = envs.step(best, mask=np.arange(len(plans)) == 0)
        if terminated[0]:
            break
        (state,) = envs.snapshot([0])
print(f"balanced for {step} steps")
