"""The vector env and the pool on a real Ray cluster of two nodes."""

import asyncio
import ctypes
import functools
import gc
import itertools
import os
import socket
import threading
import time
from unittest import mock

import gymnasium
import numpy as np
import psutil
import pytest
import ray
from gymnasium.vector import AutoresetMode
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import vecrt
from tests.acting import check_against_a_plain_loop
from tests.agents import Visitors
from tests.checks import (
    assert_all_end,
    assert_matches_sync,
    assert_same,
    extra,
    interrupted,
    long,
    slow,
    tiers,
)
from tests.conformance import Conformance
from tests.envs import FAULTS, SPACES, Counter, Sampler, counters, fault
from tests.games import Knockout
from tests.test_games import assert_begins_as_plain_loop, play
from tests.waiting import building, concurrently, shells
from vecrt.cluster import RayAsyncPool, RayPool, RayVectorEnv, bundles, local_cluster
from vecrt.cluster.variables import users_variables


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with local_cluster(nodes=2) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def killed_nodes_are_known(cluster):
    """Ray takes seconds to notice a killed node. Until then it would put the next test's actors there."""
    yield
    deadline = time.monotonic() + 60
    while sum(node["Alive"] for node in ray.nodes()) > len(cluster.nodes) + 1:  # The head is one more.
        assert time.monotonic() < deadline, "Ray still counts a killed node as alive"
        time.sleep(0.1)


class Located(Counter):
    def node(self):
        return ray.get_runtime_context().get_node_id()

    def variable(self):
        return os.environ.get("GREETING")


LOCATED = [functools.partial(Located, name) for name in range(4)]


@slow
class TestDirect(Conformance):
    space_names, direct, way = ["all"], True, "turns"

    @pytest.fixture
    def make(self):
        return building(RayVectorEnv, self.way, num_actors=2, direct=self.direct)

    @pytest.fixture
    def make_pool(self):
        return building(RayPool, self.way, num_actors=2, direct=self.direct)


@long
class TestRayCalls(TestDirect):
    direct = False


@long
class TestThreads(TestDirect):
    way = "threads"


@long
class TestAsyncEnvs(TestDirect):
    way = "async"


@extra
@pytest.mark.parametrize(("way", "direct"), [("turns", False), ("threads", True), ("async", True)])
def test_the_other_ways_equal_sync_and_rebuild_an_env(way, direct):
    """Two tests of each of the three long suites above."""
    make = building(RayVectorEnv, way, num_actors=2, direct=direct)
    Conformance().test_equals_sync(make, "all", AutoresetMode.SAME_STEP)
    Conformance().test_an_env_that_raises_is_rebuilt_alone(make)


@extra
@pytest.mark.filterwarnings("error:vecrt")
def test_steps_take_no_ray_call_and_keep_to_the_ports_given(monkeypatch):
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0)), second.bind(("127.0.0.1", 0))
        taken, free = first.getsockname()[1], second.getsockname()[1]
        second.close()
        with RayVectorEnv(counters(2), 1, ports=[taken, free]) as envs:
            envs.reset()
            listening = [
                x.laddr for x in psutil.Process(envs.call("pid")[0]).net_connections() if x.status == "LISTEN"
            ]
            assert [tuple(each) for each in listening if each.port == free] == [("127.0.0.1", free)]
            with monkeypatch.context() as patch:
                patch.setattr(ray, "get", None)
                assert [envs.step([0, 0])[0][0, 2] for _ in range(3)] == [1, 2, 3]
        with pytest.warns(UserWarning, match="through Ray calls.*none of the ports") as caught:
            assert_matches_sync(RayVectorEnv(counters(2), 2, ports=[taken]), counters(2), 3, lambda _: [0, 0])
    assert sum("Ray calls" in str(each.message) for each in caught) == 1


@extra
@pytest.mark.parametrize("seed", tiers([1, 3, 5, 6], 3))
@pytest.mark.parametrize("way", ["mixed", "pool"])
def test_a_stateful_policy_equals_a_plain_loop(way, seed, tmp_path):
    """With a `step_timeout` the envs are in a process under the actor, and a kill leaves the actor alone."""
    apart = {"step_timeout": 60} if seed > 1 else {}

    def make_envs(factories, actors, **settings):
        return RayVectorEnv(factories, min(actors, 2), **settings, **apart)

    def make_pool(factories, actors, **settings):
        return RayPool(factories, num_actors=min(actors, 2), **settings, **apart)

    check_against_a_plain_loop(way, seed, tmp_path, make_envs, make_pool)


@extra
def test_failed_episodes_come_back_from_a_pool_with_tensors():
    def policy(observations):
        return (observations[:, 0] == 1) * FAULTS.index("raise")

    with RayPool(counters(2, length=3), batch_size=1, num_actors=2, device="cpu") as pool:
        first, second = vecrt.run_episodes(pool, policy, [(0, None), (1, None)], on_error="record")
    assert (first.length, first.error) == (3, None) and isinstance(second.error, ZeroDivisionError)


@extra
def test_envs_that_wait_in_turn_get_their_warning():
    with RayVectorEnv(counters(4, pause=0.01), 2) as envs:
        envs.reset()
        with pytest.warns(UserWarning, match="mostly wait.*num_actors"):
            steps = [envs.step(np.zeros(4, int))[0][:, 2].tolist() for _ in range(8)]
    assert steps[-1] == [8] * 4


@extra
@concurrently
def test_each_env_answers_by_itself_and_fails_by_itself(way, tmp_path):
    async def play(pool, commands):
        async with pool.env() as env:
            await env.reset()
            return [(await env.step(command))[0] for command in commands][-1]

    async def main():
        plays = [f"await {tmp_path}/a"], ["ls", f"touch {tmp_path}/a"], ["fail raise"]
        async with RayAsyncPool(**shells(way, 3), num_actors=1) as pool:
            return plays, await asyncio.gather(*[play(pool, each) for each in plays], return_exceptions=True)

    plays, results = asyncio.run(main())
    assert results[:2] == list(plays[:2]) and isinstance(results[2], ZeroDivisionError)


def test_agents_snapshots_rollouts_and_workers_variables():
    def use(envs):
        with envs:
            envs.reset(seed=0)
            states, rollout = (
                envs.snapshot(),
                envs.rollout(lambda batch: np.zeros(len(batch["where"]), int), 8),
            )
            episodes = vecrt.run_episodes(envs, lambda _: np.ones(9, int), [(0, None)] * 4)
            results = envs.restore(states)["where"], envs.step(np.ones(9, int), mask=np.arange(9) < 6)[1]
            variables = envs.apply(lambda env: os.environ["RANK"])
        return rollout.rewards, rollout.valid, [each.total_reward for each in episodes], results, variables

    keywords = {"worker_env": lambda worker: {"RANK": str(worker)}}
    expected = use(vecrt.AsyncVectorEnv([Visitors] * 3, num_workers=2, **keywords))
    assert_same(use(RayVectorEnv([Visitors] * 3, 2, **keywords)), expected)


@slow
@pytest.mark.parametrize("direct", [True, False])
def test_an_interrupt_at_any_line_of_a_step(direct):
    with RayVectorEnv(counters(4), 2, direct=direct) as envs:
        envs.reset()
        for line in itertools.count():
            if not interrupted(lambda: envs.step([0] * 4), line):
                break
            assert envs.reset()[0][:, 2].tolist() == [0] * 4
            assert envs.step([0] * 4)[0][:, 2].tolist() == list(envs.get_attr("t")) == [1] * 4
    assert line > 50


@slow
def test_a_second_vector_env_takes_what_is_free_or_says_how_to_leave_it_room():
    with RayVectorEnv(LOCATED), pytest.raises(RuntimeError, match="give the first a smaller num_actors"):
        RayVectorEnv(LOCATED, placement_timeout=1)
    with RayVectorEnv(LOCATED, 1), pytest.warns(UserWarning, match="takes 1 actor,.*other work"):
        with RayVectorEnv(LOCATED) as second:
            assert second.num_workers == 1


@slow
@pytest.mark.parametrize("has_group", [False, True])
def test_inside_a_task_and_its_placement_group(has_group):
    @ray.remote(num_cpus=1)
    def trial():
        with RayVectorEnv(counters(4)) as envs:
            return envs.num_workers, envs.reset()[0][:, 0].tolist()

    group = ray.util.placement_group(bundles(1)) if has_group else None
    strategy = PlacementGroupSchedulingStrategy(group, 0, True) if has_group else "DEFAULT"
    assert ray.get(trial.options(scheduling_strategy=strategy).remote()) == (1, [0, 1, 2, 3])
    if has_group:
        ray.util.remove_placement_group(group)


@slow
def test_it_waits_for_a_cluster_that_grows(cluster):
    timer = threading.Timer(1, cluster.add_node, (2, {"late": 2}))
    timer.start()
    with RayVectorEnv(counters(2), resources={"late": 1}, placement_timeout=60) as envs:
        assert envs.num_workers == 2
    timer.join()
    cluster.kill_node()


@slow
def test_a_drained_node_spends_no_restart(cluster):
    with RayVectorEnv(LOCATED, 2, placement_timeout=60) as envs:
        envs.reset(seed=0)
        node, spare = envs.call("node")[3], cluster.add_node()
        client = ray._raylet.GcsClient(address=cluster.address)
        assert client.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "spot", int(1000 * time.time()))[0]
        cluster.kill_node(node)
        assert envs.step([0] * 4)[4]["restarted"].tolist() == [False, False, True, True]
        assert envs.call("node")[3] == spare


@extra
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


@slow
def test_a_hung_env_times_out_and_is_replaced():
    with RayVectorEnv(counters(2), 2, step_timeout=0.5, max_restarts=1) as envs:
        envs.reset()
        assert envs.step(fault(2, 1, "hang"))[4]["restarted"].tolist() == [False, True]
        with pytest.raises(ZeroDivisionError, match="env 1"):
            envs.step([0, 0]), envs.step(fault(2, 1, "raise"))


@extra
def test_a_dead_actor_is_an_error_that_names_its_envs():
    with RayVectorEnv(counters(4), 2) as envs:
        envs.reset()
        with pytest.raises(vecrt.WorkerError, match="env 2 to env 3 was lost"):
            envs.step(fault(4, 3, "kill"))
        with pytest.raises(vecrt.WorkerError, match="cannot go on"):
            envs.step([0] * 4)


@slow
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


@slow
def test_an_actor_with_several_cpus_runs_local_workers(cluster):
    node = cluster.add_node(cpus=2, resources={"simulator": 1})
    make = functools.partial(RayVectorEnv, cpus_per_actor=2, resources={"simulator": 1})
    fns = [functools.partial(Sampler, SPACES["nested"])] * 5
    assert_matches_sync(make(fns), fns, steps=8)
    with make(counters(4), max_restarts=1) as envs:
        assert len(set(envs.call("pid"))) == 2
        assert envs.apply(lambda env: os.environ["OMP_NUM_THREADS"]) == ("1",) * 4
        envs.reset()
        assert np.flatnonzero(envs.step(fault(4, 0, "segfault"))[4]["restarted"]).tolist() == [0, 1]
    cluster.kill_node(node)


@extra
def test_a_local_folder_reaches_the_nodes_and_a_replacement_after_ray_has_dropped_it(tmp_path, monkeypatch):
    (tmp_path / "shipped.py").write_text("from tests.envs import Counter\nclass Env(Counter): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    from shipped import Env

    with RayVectorEnv([Env], 1, runtime_env={"working_dir": str(tmp_path)}, max_restarts=1) as envs:
        envs.reset()
        (uri,) = envs.apply(lambda env: ray.get_runtime_context().runtime_env["working_dir"])
        internal_kv._internal_kv_del(uri)
        assert envs.step(fault(1, 0, "kill"))[4]["restarted"].tolist() == [True]
        assert internal_kv._internal_kv_exists(uri)


@ray.remote(num_cpus=0)
class Tally:
    count = 0

    def add(self, amount):
        self.count += amount
        return self.count


@extra
@pytest.mark.parametrize(
    "apart", [{}, pytest.param({"step_timeout": 60}, marks=slow)], ids=["inline", "apart"]
)
def test_references_and_handles_work_in_factories_attributes_and_policies(apart):
    table, tally = ray.put([1, 2, 3]), Tally.remote()

    def make():
        env = Counter()
        env.table = ray.get(table, timeout=20)
        return env

    def policy(observations):
        ray.get(tally.add.remote(len(observations)), timeout=20)
        return np.zeros(len(observations), int)

    with RayVectorEnv([make] * 2, 1, **apart) as envs:
        assert envs.get_attr("table") == ([1, 2, 3], [1, 2, 3])
        envs.set_attr("weights", ray.put("new"))  # Nothing else holds this one.
        assert envs.apply(lambda env: ray.get(env.weights, timeout=20)) == ("new", "new")
        envs.reset()
        envs.rollout(policy, 3, where="workers")
        assert ray.get(tally.add.remote(0)) == 6


@extra
def test_a_reference_that_set_attr_has_replaced_is_let_go():
    def references():
        return set(ray._private.worker.global_worker.core_worker.get_all_reference_counts())

    with RayVectorEnv(counters(1), 1) as envs:
        envs.set_attr("weights", first := ray.put(1))
        name = first.hex().encode()
        del first
        assert name in references()
        envs.set_attr("weights", ray.put(2))
        gc.collect()
        assert name not in references()


def actor_of(envs):
    worker = psutil.Process(envs.call("pid")[0])
    return [each for each in (worker, *worker.parents()) if each.cmdline()[0].startswith("ray::")][-1]


@slow
@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"step_timeout": 1}, TimeoutError),
        ({"step_timeout": 1, "direct": False}, TimeoutError),
        ({}, vecrt.WorkerError),
    ],
)
def test_a_frozen_actor_is_given_up(settings, kind):
    with RayVectorEnv(counters(1), 1, **settings) as envs:
        envs.reset()
        actor_of(envs).suspend()
        with pytest.raises(kind, match="does not answer"):
            envs.step([0])


@slow
def test_an_env_that_holds_the_interpreter_for_long_is_not_taken_for_a_frozen_actor(monkeypatch):
    monkeypatch.setattr("vecrt.cluster.backend._LONGEST_SILENCE", 1.0)
    with RayVectorEnv(counters(1), 1) as envs:
        assert envs.apply(lambda env: ctypes.PyDLL(None).sleep(3)) == (0,)


@slow
def test_close_reaches_every_env_after_the_driver_has_forked_and_past_one_that_hangs(tmp_path, capfd, caplog):
    class Closing(Counter):
        def __init__(self, number):
            super().__init__()
            self.number = number

        def close(self):
            if self.number == 0:
                time.sleep(100)
            (tmp_path / str(self.number)).touch()

    envs = RayVectorEnv([functools.partial(Closing, number) for number in range(3)], 1)
    with vecrt.AsyncVectorEnv(counters(1)):
        envs.close(timeout=1)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
    assert "the `close` of env 0 took more than 1 s" in caplog.text
    assert "ignored" not in capfd.readouterr().err.lower()


@extra
def test_another_thread_may_close_during_a_step():
    envs = RayVectorEnv(counters(1, pause=30), 1)
    envs.reset()
    threading.Timer(0.3, envs.close, kwargs={"terminate": True}).start()
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        envs.step([0])


@slow
def test_the_number_of_threads_from_ray_up_is_not_the_users(cluster):
    def threads_with(variables):
        os.environ.update(variables)
        with users_variables():
            return os.environ.get("OMP_NUM_THREADS")

    variables = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    task = ray.remote(max_calls=1)(threads_with)
    with mock.patch("psutil.Process") as process, mock.patch.dict(os.environ, variables):
        process().environ.return_value = variables  # As in a process that has started with them.
        assert threads_with({}) is None
    assert ray.get(task.options(runtime_env={"env_vars": variables}).remote({})) == "1"


@slow
def test_a_turn_based_game_equals_a_plain_loop():
    with RayVectorEnv([Knockout] * 3, 2) as envs:
        assert_begins_as_plain_loop(play(envs, 60), Knockout, 3, 60)
