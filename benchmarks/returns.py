"""Train on each task with three seeds, and report the evaluation returns beside their targets."""

import argparse
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from operator import itemgetter
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import vecrt
from examples import graph_env, shortest_path
from vecrt.system import native


class Task(NamedTuple):
    arguments: dict[str, Any]
    steps: int
    target: float
    of_mean: bool = False
    episodes: int = 100
    seeds: int = 3
    score: Callable[[dict[str, Any]], float] = itemgetter("mean_return")


def not_lost(result: dict[str, Any]) -> float:
    return 1 - result["loss_rate"]


def least_margin(result: dict[str, Any]) -> float:
    """By how much the worst task is above the return at which Gymnasium counts it as solved."""
    returns = {name: own["mean_return"] for name, own in result["tasks"].items()}
    print(f"  {returns}", flush=True)
    return min(value - gymnasium.spec(name).reward_threshold for name, value in returns.items())


SHORT = {"hyperparameters": {"gamma": 0.9, "gae_lambda": 0.8, "epochs": 5, "batch_size": 256}}
GRU = {"hyperparameters": {"memory": "gru"}}
TASKS = {
    "cartpole": Task({"env": "CartPole-v1"}, 60_000, 475),
    "pendulum": Task({"env": "Pendulum-v1"}, 200_000, -250, of_mean=True),
    "acrobot": Task({"env": "Acrobot-v1", "algo": "dqn"}, 100_000, -100, of_mean=True),
    "blackjack": Task({"env": "Blackjack-v1"}, 50_000, -0.08, episodes=20_000),
    "minigrid": Task(
        {"env": "minigrid:MiniGrid-Empty-Random-6x6-v0", "hyperparameters": {"ignore": ["mission"]}},
        40_000,
        0.9,
    ),
    "shortest-path": Task(shortest_path.TASK, 30_000, -2.5, episodes=500),
    "hub": Task({"env": "examples.graph_env:Hub-v0", "hyperparameters": {"node_actions": True}}, 20_000, 4.0),
    "repeat": Task({"env": "popgym:popgym-RepeatPreviousEasy-v0", **GRU}, 150_000, 0.9),
    "repeat-without-memory": Task({"env": "popgym:popgym-RepeatPreviousEasy-v0"}, 150_000, -1),
    "positions": Task({"env": "popgym:popgym-PositionOnlyCartPoleEasy-v0", **GRU}, 150_000, 0.9),
    "spread": Task({"env": "mpe2.simple_spread_v4:parallel_env", **SHORT}, 300_000, -22),
    "tictactoe": Task(
        {"env": "pettingzoo.classic.tictactoe_v3:env"}, 100_000, 0.97, episodes=2000, score=not_lost
    ),
    "connect-four": Task(
        {"env": "pettingzoo.classic.connect_four_v3:env"},
        100_000,
        0.9,
        episodes=1000,
        score=itemgetter("win_rate"),
    ),
    "both": Task({"env": ["CartPole-v1", "Acrobot-v1"], "pad": True}, 200_000, 0, score=least_margin),
    "sac-pendulum": Task({"env": "Pendulum-v1", "algo": "sac"}, 20_000, -200),
    "sac-cheetah": Task({"env": "HalfCheetah-v5", "algo": "sac"}, 100_000, 3000, episodes=16, seeds=1),
    "hopper": Task({"env": "Hopper-v5"}, 1_000_000, 2000, episodes=32),
}
LARGER = (20, 30)


def run(name: str, seed: int) -> list[float]:
    """One run on one core, so that several can share a machine."""
    import torch

    torch.set_num_threads(1)
    task = TASKS[name]
    with tempfile.TemporaryDirectory() as out:
        vecrt.learning.train(
            out=out, steps=task.steps, seed=seed, vector_kwargs={"num_workers": 0}, **task.arguments
        )
        cases = [{}, {"sizes": LARGER}] if name == "hub" else [{}]
        return [
            task.score(vecrt.learning.evaluate(out, task.episodes, num_workers=0, env_kwargs=case))
            for case in cases
        ]


def random_return(env: graph_env.Hub) -> float:
    """That of picking among the nodes that exist."""
    rng, total = np.random.default_rng(0), 0.0
    for seed in range(500):
        env.reset(seed=seed)
        total += sum(env.step(rng.integers(env.size))[1] for _ in range(5))
    return total / 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=" ".join(TASKS))
    parser.add_argument("--jobs", type=int, default=native.usable_cores())
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {
            name: [pool.submit(run, name, seed) for seed in range(TASKS[name].seeds)]
            for name in arguments.tasks
        }
        for name, runs in futures.items():
            task = TASKS[name]
            returns, *larger = zip(*[future.result() for future in runs])
            score = statistics.mean(returns) if task.of_mean else min(returns)
            print(
                f"{name}, {task.steps:,} steps: {', '.join(f'{value:.4g}' for value in returns)};",
                f"{'mean' if task.of_mean else 'lowest'} {score:.4g}, target {task.target}:",
                "met" if score >= task.target else "MISSED",
                flush=True,
            )
            if larger:
                chance = [random_return(graph_env.Hub()), random_return(graph_env.Hub(LARGER))]
                print(
                    f"  on {LARGER} nodes: {np.round(larger[0], 2)}; at random: {np.round(chance, 2)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
