"""An env's infos and vecrt's own flags are kept apart."""

import functools

from gymnasium.vector import SyncVectorEnv

import vecrt
from tests.acting import idle, ways
from tests.agents import Visitors
from tests.envs import Counter, counters, fault


def test_an_envs_own_infos_are_neither_lost_nor_taken_for_vecrts():
    class Boastful(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"restarted": True, "episode": 7, "env_id": "mine"}

    make = functools.partial(Boastful, length=2, truncates=True)
    with vecrt.AsyncVectorEnv([make] * 2, max_restarts=1) as envs:
        assert vecrt.run_episodes(envs, idle, [(0, None)])[0].length == 2
        envs.reset()
        assert envs.rollout(idle, 2).episode_lengths.tolist() == [2, 2]
        envs.reset()
        infos = envs.step(fault(2, 0, "raise"))[4]
        assert infos["restarted"].tolist() == [False, True]
        assert infos["vecrt_restarted"].tolist() == [True, False]
    with vecrt.Pool([make], episode_statistics=True) as pool:
        pool.async_reset()
        pool.recv()
        pool.step([0], [0])
        *_, infos = pool.step([0], [0])
    assert infos["episode"][0] == 7
    assert infos["vecrt_episode"]["l"][0] == 2
    assert infos["own_env_id"][0] == "mine"


def test_an_agents_own_info_named_alive_does_not_make_it_absent():
    class Undead(Visitors):
        def step(self, actions):
            *results, infos = super().step(actions)
            return *results, {agent: {"alive": False} for agent in infos}

    with vecrt.AsyncVectorEnv([Undead]) as envs:
        envs.reset()
        assert envs.rollout(lambda batch: [0] * 3, 6).valid.sum() == 13
        envs.reset()
        infos = envs.step([0] * 3)[4]
    assert not infos["alive"].any()
    assert infos["vecrt_alive"].tolist() == [True, False, False]


@ways
def test_info_keys_may_name_vecrts_own_infos(way):
    with vecrt.AsyncVectorEnv(
        [Visitors] * 2, autoreset_mode="SameStep", max_restarts=1, num_workers=2
    ) as envs:
        envs.reset()
        alive = [envs.step([0] * 6)[4]["alive"].tolist() for _ in range(7)]
        envs.reset()
        infos = envs.rollout(lambda batch: [0] * len(batch["where"]), 7, info_keys=["alive"], **way).infos
        assert infos["alive"].tolist() == alive
        envs.processes[0].kill()
        infos = envs.rollout(lambda batch: [0] * len(batch["where"]), 2, info_keys=["restarted"], **way).infos
        assert infos["restarted"].tolist() == [[True] * 3 + [False] * 3, [False] * 6]


def test_a_pools_statistics_leave_out_a_lost_episode():
    with vecrt.Pool(counters(1, length=4), episode_statistics=True, recycle_steps=7) as pool:
        pool.async_reset()
        pool.recv()
        infos = [pool.step([0], [0])[4] for _ in range(30)]
    assert sum("restarted" in info for info in infos) >= 3
    assert {info["episode"]["l"][0] for info in infos if "episode" in info} == {4}


@ways
def test_a_batched_env_needs_no_final_info(way):
    class Terse(SyncVectorEnv):
        def step(self, actions):
            *results, infos = super().step(actions)
            return *results, {key: values for key, values in infos.items() if key == "final_obs"}

    make = functools.partial(Terse, counters(2, length=2), autoreset_mode="SameStep")
    with vecrt.AsyncVectorEnv([make] * 2, autoreset_mode="SameStep") as envs:
        envs.reset()
        rollout = envs.rollout(idle, 3, info_keys=["nothing"], **way)
    assert rollout.observations[rollout.next_rows[:, 3], 1:].tolist() == [[0, 1], [0, 2], [1, 1]]
