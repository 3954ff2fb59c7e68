"""Envs that own several rows: multi-agent envs beside SuperSuit, and batched envs beside themselves."""

import functools

import gymnasium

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
    run_parts(__doc__, agents, cartpole, pong)
