import logging

import numpy as np
import pytest
from gymnasium import spaces

import vecrt
from tests.checks import IS_WINDOWS, assert_same
from tests.envs import GRAPH, Counter, Sampler, counters, fail, fault

IDLE = [0] * 4


@pytest.mark.parametrize("kind", ["kill", "segfault", "hang"])
def test_a_lost_worker_is_replaced_with_all_its_envs(make_envs, context, kind, caplog):
    with make_envs(counters(4), context=context, num_workers=2, max_restarts=1, step_timeout=0.5) as envs:
        envs.reset(seed=0)
        envs.set_attr("gain", [1.0, 2.0, 3.0, 4.0])
        envs.step(IDLE)
        observations, rewards, terminated, truncated, infos = envs.step(fault(4, 3, kind))
        assert observations.tolist() == [[0, 0, 2], [1, 0, 2], [2, 0, 1], [3, 0, 1]]
        assert rewards.tolist() == [1, 2, 0, 0]
        assert not terminated.any()
        assert truncated.tolist() == infos["restarted"].tolist() == [False, False, True, True]
        assert envs.step(IDLE)[0][:, 2].tolist() == [3, 3, 0, 0]
        assert envs.step(IDLE)[1].tolist() == [1, 2, 3, 4]
        assert [worker.restarts for worker in envs.stats()] == [0, 1]
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "env 3 was in step" in record.message


@pytest.mark.parametrize("kind", ["raise", "kill"])
def test_the_autoreset_mode_applies_after_a_loss(make_envs, kind):
    with make_envs(counters(1), autoreset_mode="SameStep", max_restarts=1) as envs:
        envs.reset()
        envs.step([0])
        observations, _, _, truncated, infos = envs.step(fault(1, 0, kind))
        assert observations.tolist() == [[0, 0, 0]]
        assert infos["final_obs"][0].tolist() == [0, 0, 1]
        assert truncated[0]
        assert infos["restarted"][0]
    with make_envs(counters(1), autoreset_mode="Disabled", max_restarts=1) as envs:
        envs.reset()
        envs.step([0])
        assert envs.step(fault(1, 0, kind))[0].tolist() == [[0, 0, 1]]
        assert envs.reset(options={"reset_mask": np.array([True])})[0].tolist() == [[0, 0, 0]]


def test_new_seeds_are_reproducible_and_new(make_envs):
    def seeds(workers):
        with make_envs(counters(4), num_workers=workers, max_restarts=3) as envs:
            envs.reset(seed=0)
            found = list(envs.get_attr("seed"))
            for env in (1, 1, 2):
                envs.step(fault(4, env, "raise"))
                envs.step(IDLE)
                found += envs.get_attr("seed", env)
            return found

    assert seeds(1) == seeds(3)
    assert len(set(seeds(2))) == 7


def test_a_spent_budget_carries_the_history(make_envs):
    with make_envs(counters(1), max_restarts=2) as envs:
        envs.reset()
        for kind in ("kill", "exit"):
            envs.step(fault(1, 0, kind))
            envs.step([0])
        with pytest.raises(ZeroDivisionError) as caught:
            envs.step(fault(1, 0, "raise"))
    history = caught.value.__notes__[-1]
    assert "max_restarts=2" in history
    assert ("code 15" if IS_WINDOWS else "SIGKILL") in history
    assert "code 7" in history


def test_a_reset_that_fails_once_is_tried_again(make_envs, tmp_path):
    class Flaky(Counter):
        def reset(self, **kwargs):
            if not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                fail("kill")
            return super().reset(**kwargs)

    with make_envs([Flaky], max_restarts=1) as envs:
        observations, infos = envs.reset(seed=4)
        assert observations.tolist() == [[0, 0, 0]]
        assert infos["restarted"][0]
        assert envs.step([0])[0].tolist() == [[0, 0, 1]]


class Painter(vecrt.InPlaceEnv):
    observation_space = spaces.Box(0, 255, (2**20,), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.t += 1
        canvas = self.observation_buffer()
        canvas[:1000] = self.t
        if action:
            fail("kill")
        canvas[1000:] = self.t
        return canvas, 0.0, False, False, {}


@pytest.mark.parametrize("copy", [True, False])
def test_a_half_written_observation_never_arrives(make_envs, copy):
    with make_envs([Painter] * 2, copy=copy, num_workers=1, max_restarts=1) as envs:
        envs.reset()
        envs.step([0, 0])[0][...] = 99
        assert np.unique(envs.step([0, 1])[0]).tolist() == [2]


@pytest.mark.parametrize("graphs", ["instances", "packed"])
def test_the_last_good_graph_survives(make_envs, graphs):
    with make_envs([lambda: Sampler(GRAPH)] * 3, graphs=graphs, num_workers=1, max_restarts=1) as envs:
        before = envs.reset(seed=0)[0]
        envs.processes[0].kill()
        assert_same(tuple(envs.step([0, 0, 0])[0]), tuple(before))


def test_recycling_after_steps(make_envs, context):
    with make_envs(counters(1), context=context, recycle_steps=3) as envs:
        envs.reset()
        first = envs.call("pid")
        steps = [envs.step([0]) for _ in range(6)]
        assert [step[0][0, 2] for step in steps] == [1, 2, 3, 3, 0, 1]
        assert ["restarted" in step[4] for step in steps] == [False, False, False, True, False, False]
        assert envs.call("pid") != first


def test_recycling_bounds_a_leak(make_envs):
    class Leaking(Counter):
        leak = ()

        def step(self, action):
            self.leak = (self.leak, np.ones(2**20))
            return super().step(action)

    with make_envs([Leaking]) as envs:
        limit = envs.stats()[0].memory_bytes + 50 * 2**20
    with make_envs([lambda: Leaking(pause=0.01)], recycle_bytes=limit) as envs:
        envs.reset()
        sizes = []
        for _ in range(30):
            envs.step([0])
            sizes.append(envs.stats()[0].memory_bytes)
    assert limit - 2**24 < max(sizes) < limit + 2**25


def test_stats_point_at_the_slow_env(make_envs):
    with make_envs([Counter, Counter, Counter, lambda: Counter(pause=0.02)], num_workers=2) as envs:
        envs.reset()
        for _ in range(5):
            envs.step(IDLE)
        fast, slow = envs.stats()
    assert (slow.envs, slow.slowest_env) == (range(2, 4), 3)
    assert slow.env_seconds >= slow.slowest_env_seconds >= 0.1 > fast.env_seconds
    assert fast.waiting_seconds >= 0.09
    assert fast.memory_bytes > 0


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_replaced_env_can_be_rendered_at_once_and_that_changes_nothing(make_envs, mode):
    class Drawn(Counter):
        def observe(self):
            return np.array([self.seed or 0, 0, self.t])

        def render(self):
            assert self.episode >= 0, "not reset"
            return self.t

    runs = []
    for renders in (False, True):
        with make_envs([Drawn], autoreset_mode=mode, recycle_steps=3) as envs:
            envs.reset(seed=1)
            steps = []
            for _ in range(9):
                steps.append(envs.step([0])[:4])
                if renders:
                    envs.render()
            runs.append(steps)
    assert sum(truncated.item() for *_, truncated in runs[0]) == 2
    assert_same(*runs)


def test_an_env_that_fails_in_the_reset_before_a_call_is_restarted(make_envs, tmp_path):
    class Flaky(Counter):
        calls = 0

        def reset(self, **arguments):
            if self.name == 1 and (tmp_path / "fail").exists():
                (tmp_path / "fail").unlink()
                raise ConnectionError("the simulator is not up yet")
            return super().reset(**arguments)

        def count(self):
            self.calls += 1
            return self.calls

    with make_envs([lambda: Flaky(0), lambda: Flaky(1)], num_workers=1, max_restarts=2) as envs:
        envs.reset()
        (tmp_path / "fail").touch()
        envs.processes[0].kill()
        assert envs.call("count") == (1, 1)
        assert not (tmp_path / "fail").exists()
        assert envs.step([0, 0])[4]["restarted"].tolist() == [True, True]


@pytest.mark.parametrize("settings", [{"max_restarts": 2}, {"max_restarts": 2, "recycle_steps": 1}])
def test_a_restarts_warning_names_the_calls_that_are_not_repeated(make_envs, settings, caplog):
    def harden(env):
        env.gain = 2.0

    with make_envs(counters(1), **settings) as envs:
        envs.reset()
        envs.call("add", 1)
        envs.apply(harden)
        envs.render()
        envs.get_attr("gain")
        envs.step([0])
        envs.step(fault(1, 0, "raise"))
    assert caplog.messages[0].endswith("these are not repeated: apply(harden), call('add').")
