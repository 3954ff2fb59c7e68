"""The vector env and the pool on a real Ray cluster of two nodes."""

import functools
import os

import numpy as np
import pytest
import ray

import vecrt
from tests.checks import assert_all_end, assert_matches_sync
from tests.conformance import Conformance
from tests.envs import SPACES, Counter, Sampler, counters, fault
from vecrt.cluster import RayPool, RayVectorEnv, local_cluster


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with local_cluster(nodes=2) as cluster:
        yield cluster


class Located(Counter):
    def node(self):
        return ray.get_runtime_context().get_node_id()

    def variable(self):
        return os.environ.get("GREETING")


LOCATED = [functools.partial(Located, name) for name in range(4)]


class TestRay(Conformance):
    space_names = ["all"]

    @pytest.fixture
    def make(self):
        return functools.partial(RayVectorEnv, num_actors=2)

    @pytest.fixture
    def make_pool(self):
        return functools.partial(RayPool, num_actors=2)


def test_envs_are_built_on_both_nodes_and_end_with_the_vector_env(cluster):
    with RayVectorEnv(LOCATED, runtime_env={"env_vars": {"GREETING": "hello"}}) as envs:
        assert set(envs.call("node")) == set(cluster.nodes)
        assert envs.call("variable") == ("hello",) * 4
        pids = envs.call("pid")
    assert_all_end(pids, 10)
    assert ray.is_initialized()


def test_too_few_resources_are_an_error_that_says_what_to_do():
    with pytest.raises(RuntimeError, match="no room for 3 actors.*Add nodes"):
        RayVectorEnv(LOCATED, 3, placement_timeout=0.5)
    with pytest.raises(RuntimeError, match="'GPU': 1"):
        RayVectorEnv(LOCATED, gpus_per_actor=1, placement_timeout=0.5)


def test_a_module_that_a_node_lacks_is_named(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("from tests.envs import Counter\nclass Env(Counter): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    from only_here import Env

    with pytest.raises(ModuleNotFoundError, match="only_here.*runtime_env"):
        RayVectorEnv([Env], 1)


def test_a_hung_env_times_out_and_is_replaced():
    with RayVectorEnv(counters(2), 2, step_timeout=0.5, max_restarts=1) as envs:
        envs.reset()
        assert envs.step(fault(2, 1, "hang"))[4]["restarted"].tolist() == [False, True]
        with pytest.raises(ZeroDivisionError, match="env 1"):
            envs.step([0, 0]), envs.step(fault(2, 1, "raise"))


def test_a_dead_actor_is_an_error_that_names_its_envs():
    with RayVectorEnv(counters(4), 2) as envs:
        envs.reset()
        with pytest.raises(vecrt.WorkerError, match="env 2 to env 3 was lost"):
            envs.step(fault(4, 3, "kill"))
        with pytest.raises(vecrt.WorkerError, match="cannot go on"):
            envs.step([0] * 4)


def test_a_lost_node_is_one_restart_where_there_is_room(cluster):
    with RayVectorEnv(LOCATED, 2, max_restarts=1, placement_timeout=60) as envs:
        envs.reset(seed=0)
        envs.step([0] * 4)
        nodes = envs.call("node")
        spare = cluster.add_node()
        cluster.kill_node(nodes[3])
        observations, rewards, _, truncated, infos = envs.step([0] * 4)
        assert observations[:, 2].tolist() == [2, 2, 1, 1] and rewards.tolist() == [1, 1, 0, 0]
        assert truncated.tolist() == infos["restarted"].tolist() == [False, False, True, True]
        assert envs.call("node") == (*nodes[:2], spare, spare)
        assert envs.step([0] * 4)[0][:, 2].tolist() == [3, 3, 0, 0]


def test_an_actor_with_several_cpus_runs_local_workers(cluster):
    node = cluster.add_node(cpus=2, resources={"simulator": 1})
    make = functools.partial(RayVectorEnv, cpus_per_actor=2, resources={"simulator": 1})
    fns = [functools.partial(Sampler, SPACES["nested"])] * 5
    assert_matches_sync(make(fns), fns, steps=8)
    with make(counters(4), max_restarts=1) as envs:
        assert len(set(envs.call("pid"))) == 2
        envs.reset()
        assert np.flatnonzero(envs.step(fault(4, 0, "segfault"))[4]["restarted"]).tolist() == [0, 1]
    cluster.kill_node(node)
