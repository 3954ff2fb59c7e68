"""What is particular to the pool. Its results are checked in `conformance`."""

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

from tests.checks import assert_same
from tests.envs import FAULTS, GRAPH, Counter, Sampler, counters


def test_mistakes_are_errors_and_not_hangs(make_pool):
    with pytest.raises(ValueError, match="only 2 envs"):
        make_pool(counters(2), batch_size=3)
    with make_pool(counters(3), batch_size=2) as pool:
        with pytest.raises(ResetNeeded):
            pool.recv()
        pool.async_reset()
        ids = pool.recv()[4]["env_id"]
        with pytest.raises(RuntimeError, match="could never be filled"):
            pool.recv()
        with pytest.raises(ValueError, match="not waiting"):
            pool.send([0], list({0, 1, 2} - set(ids)))
        with pytest.raises(ValueError, match="twice"):
            pool.send([0, 0], [ids[0]] * 2)
        with pytest.raises(ValueError, match="expected 2 actions"):
            pool.send([0], ids)
        assert len(pool.step([0, 0], ids)[1]) == 2


@pytest.mark.parametrize("workers", [1, 2, 6])
def test_no_env_starves(make_pool, workers):
    counts = np.zeros(6, int)
    with make_pool(counters(6), batch_size=2, num_workers=workers) as pool:
        pool.async_reset()
        for _ in range(20_000):
            observations, *_, infos = pool.recv()
            assert observations[:, 2].tolist() == counts[infos["env_id"]].tolist()
            counts[infos["env_id"]] += 1
            pool.send([0, 0], infos["env_id"])
            if counts.min() == 100:
                break
    assert counts.min() == 100


def test_a_slow_reset_holds_up_only_its_worker(make_pool):
    with make_pool(counters(2), batch_size=1, num_workers=2) as pool:
        pool.async_reset(options={"fault": "hang", "env": 0})
        for step in range(5):
            assert pool.recv(timeout=5)[0].tolist() == [[1, 0, step]]
            pool.send([0], [1])
        pool.recv()
        with pytest.raises(TimeoutError):
            pool.recv(timeout=0.05)
        pool.close(terminate=True)


@pytest.mark.parametrize("kind", ["raise", "kill"])
def test_restarts(make_pool, kind):
    with make_pool(counters(2), batch_size=1, num_workers=1, max_restarts=1) as pool:
        pool.async_reset()
        pool.recv(), pool.recv()
        assert pool.step([0], [0])[0].tolist() == [[0, 0, 1]]
        observations, rewards, _, truncated, infos = pool.step([FAULTS.index(kind)], [0])
        assert (observations.tolist(), rewards[0], truncated[0]) == ([[0, 0, 1]], 0, True)
        assert infos["restarted"][0]
        observations, _, _, truncated, _ = pool.step([0], [1])
        assert (observations.tolist(), truncated[0]) == (
            ([[1, 0, 0]], True) if kind == "kill" else ([[1, 0, 1]], False)
        )


def test_after_an_error_a_reset_makes_it_work_again(make_pool):
    with make_pool(counters(2), num_workers=2) as pool:
        pool.async_reset()
        pool.recv()
        with pytest.raises(ZeroDivisionError, match="env 1"):
            pool.step([FAULTS.index("sleep"), FAULTS.index("raise")], [0, 1])
        with pytest.raises(ResetNeeded):
            pool.recv()
        pool.async_reset()
        assert sorted(pool.recv()[0].tolist()) == [[0, 1, 0], [1, 1, 0]]


def test_a_call_in_between_loses_no_step(make_pool):
    with make_pool([Counter] * 3, num_workers=2) as pool:
        pool.async_reset()
        pool.send([0, 0, 0], pool.recv()[4]["env_id"])
        assert pool.get_attr("t") == (1, 1, 1)
        with pytest.raises(AttributeError):
            pool.get_attr("nothing")
        assert pool.recv()[0][:, 2].tolist() == [1, 1, 1]


def test_packed_graphs(make_pool):
    with make_pool([lambda: Sampler(GRAPH)] * 6, batch_size=2, num_workers=2, graphs="packed") as pool:
        pool.async_reset(seed=0)
        for _ in range(3):
            batch, *_, infos = pool.recv()
            assert batch in pool.observation_space
            assert_same(list(batch), [Sampler(GRAPH).reset(seed=int(env))[0] for env in infos["env_id"]])


def test_set_attr_in_mid_run_leaves_the_trajectories_alone(make_pool):
    with make_pool([Counter, lambda: Counter(1, pause=0.05)], num_workers=2) as pool:
        pool.async_reset()
        ids = pool.recv()[4]["env_id"]
        for step in range(1, 4):
            pool.set_attr("gain", step)
            observations, rewards, _, _, infos = pool.step([0, 0], ids)
            assert observations[:, 2].tolist() == rewards.tolist() == [step, step]
            ids = infos["env_id"]
