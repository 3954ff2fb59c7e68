"""A graph env whose size changes with each episode, stepped in packed batches.

Train on it, and try the result on larger graphs:

    vecrt train examples.graph_env:Hub-v0 --steps 20000 --set node_actions=true --out runs/hub
    vecrt evaluate runs/hub --env-kwarg 'sizes=(20, 30)'
"""

import gymnasium
import numpy as np
from gymnasium import spaces

import vecrt


class Hub(gymnasium.Env):
    """Pick the node whose neighbours carry the most load, five times. No node's own features show it."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(32)  # A node's number, so graphs can have up to 32.

    def __init__(self, sizes=(5, 12)):
        self.sizes = sizes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.size, self.picks = self.np_random.integers(*self.sizes, endpoint=True), 0
        return self.draw(), {}

    def step(self, action):
        reward = self.inflow[action] / self.inflow.max() if action < self.size else 0.0
        self.picks += 1
        return self.draw(), float(reward), self.picks == 5, False, {}

    def draw(self):
        loads = self.np_random.random((self.size, 1), np.float32)
        links = self.np_random.integers(self.size, size=(2 * self.size, 2))
        shares = self.np_random.random((len(links), 1), np.float32)
        self.inflow = np.bincount(links[:, 1], (loads[links[:, 0]] * shares)[:, 0], self.size)
        return spaces.GraphInstance(loads, shares, links)


gymnasium.register("Hub-v0", Hub)

if __name__ == "__main__":
    with vecrt.make_vec("Hub-v0", num_envs=8, vector_kwargs={"graphs": "packed"}) as envs:
        graphs, _ = envs.reset(seed=0)
        print(graphs, "with nodes", graphs.nodes.shape, "and links", graphs.edge_links.shape)
        graphs, rewards, *_ = envs.step(np.zeros(8, np.int64))
        print("a minibatch:", graphs[[0, 3, 5]])
        print("padded for JAX:", graphs.pad(num_nodes=100, num_edges=200).nodes.shape)
