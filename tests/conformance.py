"""The suite that every backend passes. A subclass supplies the fixtures `make` and `make_pool`."""

import copy
import functools
import multiprocessing

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

import vecrt
from tests.checks import assert_matches_sync, assert_same
from tests.envs import GRAPH, SPACES, Legacy, Sampler, box, counters, fault, seed_caller

ACTION_SPACES = {
    "box": box(2),
    "nested": spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), box(2)]), b=spaces.Text(3), c=GRAPH),
}


class Picker(Sampler):
    """Observes one of `samples` at random. Drawing each anew would take most of a test's time."""

    def __init__(self, space, samples):
        super().__init__(space)
        self.samples = samples

    def seed_space(self):
        pass

    def observe(self):
        return self.samples[self.np_random.integers(len(self.samples))]


@functools.cache
def picker_for(space_name):
    """The factory of an env with one of `SPACES`, or with "all" of them in a Dict."""
    space = copy.deepcopy(spaces.Dict(SPACES) if space_name == "all" else SPACES[space_name])
    space.seed(0)
    return functools.partial(Picker, space, [space.sample() for _ in range(40)])


class Conformance:
    space_names = list(SPACES)
    isolates = True

    def pytest_generate_tests(self, metafunc):
        if "space_name" in metafunc.fixturenames:
            metafunc.parametrize("space_name", self.space_names)

    @pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
    def test_equals_sync(self, make, space_name, mode):
        fns = [picker_for(space_name)] * 5
        assert_matches_sync(make(fns, autoreset_mode=mode), fns)

    @pytest.mark.parametrize("name", ACTION_SPACES)
    def test_envs_get_the_actions_that_sync_gives(self, make, name):
        fns = [functools.partial(Sampler, box(1), ACTION_SPACES[name])] * 5
        assert_matches_sync(make(fns), fns, steps=6)

    def test_packed_graphs_hold_the_instances(self, make):
        fns = [functools.partial(Sampler, spaces.Dict(deep=spaces.Tuple([GRAPH, box(1)])))] * 5
        sync = SyncVectorEnv(fns)
        with make(fns, graphs="packed") as envs:
            pairs = [(envs.reset(seed=0)[0], sync.reset(seed=0)[0])]
            pairs += [(envs.step([0] * 5)[0], sync.step([0] * 5)[0]) for _ in range(6)]
            mask = np.arange(5) == 1
            pairs.append([each.reset(options={"reset_mask": mask})[0] for each in (envs, sync)])
        for actual, expected in pairs:
            assert actual in envs.observation_space
            assert isinstance(actual["deep"][0], vecrt.GraphBatch)
            assert_same(tuple(actual["deep"][0]), expected["deep"][0])

    @pytest.mark.parametrize("seeds", [True, False])
    def test_envs_that_use_the_global_generators_equal_those_with_a_worker_each(self, make, seeds):
        fns = [functools.partial(Legacy, seeds, uses_torch=False)] * 5
        found = []
        for build in (make, functools.partial(vecrt.AsyncVectorEnv, num_workers=5)):
            seed_caller(0)
            with build(fns) as envs:
                found.append([envs.reset(seed=0)[0], *[envs.step([0] * 5)[0] for _ in range(5)]])
        assert_same(*found)
        assert len(np.unique(found[0])) > 100

    def test_calls(self, make):
        with make(counters(5)) as envs:
            envs.reset(seed=[9, 8, 7, 6, 5])
            assert envs.np_random_seed == (9, 8, 7, 6, 5)
            assert envs.call("add", 10, b=100) == (110, 111, 112, 113, 114)
            assert envs.get_attr("name", [4, 0, 4]) == (4, 0, 4)
            envs.set_attr("gain", 2.0)
            envs.set_attr("gain", [3.0, 4.0], indices=[3, 1])
            assert [frame[0, 0, 0] for frame in envs.render()] == [0, 1, 2, 3, 4]
            with pytest.raises(AttributeError, match="nothing"):
                envs.get_attr("nothing")
            assert envs.step([0] * 5)[1].tolist() == [2, 4, 2, 3, 2]
            assert sorted(env for worker in envs.stats() for env in worker.envs) == [0, 1, 2, 3, 4]

    def test_an_exception_keeps_its_type(self, make):
        with make(counters(5)) as envs:
            envs.reset()
            with pytest.raises(ZeroDivisionError, match="env 2"):
                envs.step(fault(5, 2, "raise"))
            envs.reset()
            assert envs.step([0] * 5)[0][:, 2].tolist() == [1] * 5

    def test_an_env_that_raises_is_rebuilt_alone(self, make):
        with make(counters(5), max_restarts=1) as envs:
            envs.reset()
            envs.step([0] * 5)
            observations, rewards, _, truncated, infos = envs.step(fault(5, 1, "raise"))
            assert observations[:, 2].tolist() == [2, 1, 2, 2, 2]
            assert rewards.tolist() == [1, 0, 1, 1, 1]
            assert truncated.tolist() == infos["restarted"].tolist() == [False, True, False, False, False]

    def test_a_wait_times_out_and_can_be_taken_up_again(self, make):
        if not self.isolates:
            pytest.skip("the caller's own share has no timeout")
        with make(counters(5)) as envs:
            envs.reset()
            envs.step_async(fault(5, 0, "sleep"))
            with pytest.raises(multiprocessing.TimeoutError):
                envs.step_wait(timeout=0.05)
            assert envs.step_wait()[0][:, 2].tolist() == [1] * 5

    @pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=["next", "same"])
    def test_pool_trajectories_equal_syncs(self, make_pool, mode):
        fns = [picker_for("all")] * 7
        seen = [[] for _ in fns]
        with make_pool(fns, batch_size=3, autoreset_mode=mode) as pool:
            pool.async_reset(seed=3)
            while min(map(len, seen)) < 10:
                observations, *rest, infos = pool.recv()
                for row, observation in enumerate(iterate(pool.observation_space, observations)):
                    action = infos["action"][row] if "action" in infos else None
                    seen[infos["env_id"][row]].append((observation, *[part[row] for part in rest], action))
                pool.send([len(seen[env]) % 3 for env in infos["env_id"]], infos["env_id"])
        sync = SyncVectorEnv(fns, autoreset_mode=mode)
        result = sync.reset(seed=3)[0], np.zeros(7), np.zeros(7, bool), np.zeros(7, bool), {}
        for step in range(10):
            observations, *rest, infos = result
            for env, observation in enumerate(iterate(sync.observation_space, observations)):
                action = infos["action"][env] if "action" in infos else None
                assert_same(seen[env][step], (observation, *[part[env] for part in rest], action))
            result = sync.step([(step + 1) % 3] * 7)
