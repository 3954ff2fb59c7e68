"""PPO on a published graph env, with one logit per node and its mask of legal moves.

Needs `pip install graph-envs==0.0.10 networkx scipy`. Run it as `python -m examples.shortest_path`.
"""

import sys

import gymnasium
import numpy as np
from gymnasium import spaces

import vecrt


class MarkHead(gymnasium.ObservationWrapper):
    """The env does not show where the walker stands. Each node gets flags: visited, target, current."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Graph(spaces.Box(0, 1, (3,)), env.observation_space.edge_space)

    def observation(self, graph):
        kinds = graph.nodes[:, 0]
        flags = [kinds == 2, kinds == 3, np.arange(len(kinds)) == self.unwrapped.head]
        return graph._replace(nodes=np.stack(flags, axis=1).astype(np.float32))


TASK = {
    "env": "graph_envs:ShortestPath-v0",
    "env_kwargs": {"n_nodes": 10, "n_edges": 20, "disable_env_checker": True},
    "wrappers": ["examples.shortest_path:MarkHead"],
    "mask_key": "mask",
    "hyperparameters": {"node_actions": True},
}

if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000
    vecrt.learning.train(out="runs/shortest-path", steps=steps, progress=True, **TASK)
    print("mean return:", vecrt.learning.evaluate("runs/shortest-path")["mean_return"])
