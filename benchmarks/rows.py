"""Envs that own several rows: agents beside SuperSuit and Tianshou, and batched envs beside themselves."""

import functools
from typing import Any

import gymnasium
import numpy as np

import vecrt
from benchmarks.report import Calls, compare, faster, judge, run_parts, show
from vecrt.cli.timing import Stepper, random_actions
from vecrt.system import native

_BATCHED = "vector_entry_point"


def agents() -> None:
    import supersuit
    from mpe2 import simple_spread_v4

    def suit(cores: int) -> Calls:
        one = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
        envs = supersuit.concat_vec_envs_v1(one, 32, num_cpus=cores, base_class="gymnasium")
        action = random_actions(gymnasium.vector.utils.batch_space(envs.action_space, envs.num_envs))
        envs.reset(seed=0)
        return Calls(lambda: envs.step(action()), envs.num_envs, envs.close)

    rates = compare(
        {
            "SuperSuit, processes": functools.partial(suit, native.usable_cores()),
            "SuperSuit, serial": functools.partial(suit, 0),
            "vecrt": lambda: Stepper(vecrt.AsyncVectorEnv([simple_spread_v4.parallel_env] * 32)),
        },
        rounds=11,
    )
    others = faster(rates, "SuperSuit, serial", "SuperSuit, processes")
    judge("simple_spread x 32: vecrt / SuperSuit", rates["vecrt"], others, 1.5)
    show(rates)


def turns() -> None:
    """Every runner makes one random legal move in each game, and resets the games that have ended."""
    from pettingzoo.classic import connect_four_v3
    from tianshou.env import PettingZooEnv, SubprocVectorEnv

    count, rng = 64, np.random.default_rng(0)

    def random_moves(masks: np.ndarray) -> np.ndarray:
        return (masks * rng.random(masks.shape)).argmax(axis=1)

    def plain() -> Calls:
        games = [connect_four_v3.env() for _ in range(count)]
        for seed, game in enumerate(games):
            game.reset(seed=seed)

        def next_mask(game: Any) -> np.ndarray:
            while game.agents:
                observation, _, terminated, truncated, _ = game.last()
                if not (terminated or truncated):
                    return observation["action_mask"]
                game.step(None)
            game.reset()
            return next_mask(game)

        def move() -> None:
            for game, action in zip(games, random_moves(np.array([next_mask(game) for game in games]))):
                game.step(action)

        return Calls(move, count, lambda: None)

    def tianshou() -> Calls:
        envs = SubprocVectorEnv([lambda: PettingZooEnv(connect_four_v3.env())] * count)
        shown = envs.reset()[0]

        def move() -> None:
            shown[:], _, terminated, truncated, _ = envs.step(
                random_moves(np.array([x["mask"] for x in shown]))
            )
            if len(over := np.flatnonzero(terminated | truncated)):
                shown[over] = envs.reset(over)[0]

        return Calls(move, count, envs.close)

    def ours() -> Calls:
        envs = vecrt.AsyncVectorEnv([connect_four_v3.env] * count, autoreset_mode="SameStep")
        masks = envs.reset(seed=0)[0]["action_mask"]

        def move() -> None:
            masks[:] = envs.step(random_moves(masks))[0]["action_mask"]

        return Calls(move, count, envs.close)

    rates = compare({"plain loop": plain, "Tianshou": tianshou, "vecrt": ours}, rounds=11)
    others = faster(rates, "plain loop", "Tianshou")
    judge("Connect four x 64: vecrt / the faster of the others", rates["vecrt"], others, 1.5)
    show(rates)


def cartpole() -> None:
    import envpool

    def pool() -> Calls:
        envs = envpool.make_gymnasium("CartPole-v1", num_envs=n, num_threads=native.usable_cores())
        action = random_actions(gymnasium.spaces.MultiDiscrete([2] * n))
        envs.reset()
        return Calls(lambda: envs.step(action()), n, envs.close)

    n = 32_768
    rates = compare(
        {
            "vecrt": lambda: Stepper(vecrt.make_vec("CartPole-v1", n, _BATCHED)),
            "one process": lambda: Stepper(gymnasium.make_vec("CartPole-v1", n, _BATCHED)),
            "EnvPool": pool,
        },
        rounds=11,
    )
    judge("Batched CartPole x 32,768: vecrt / one process", rates["vecrt"], rates["one process"], 1.3)
    show(rates)


def pong() -> None:
    rates = compare(
        {
            "vecrt": lambda: Stepper(vecrt.make_vec("ale_py:ALE/Pong-v5", 16, _BATCHED, num_threads=1)),
            "ale-py": lambda: Stepper(gymnasium.make_vec("ale_py:ALE/Pong-v5", 16, _BATCHED)),
        },
        rounds=11,
    )
    judge("Batched Pong x 16: vecrt / ale-py's threads", rates["vecrt"], rates["ale-py"], 0.9)
    show(rates)


if __name__ == "__main__":
    run_parts(__doc__, agents, turns, cartpole, pong)
