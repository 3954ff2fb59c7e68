"""What programs that were written for Gymnasium's AsyncVectorEnv rely on."""

import inspect
import multiprocessing
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.wrappers import vector as wrappers

import vecrt
from tests.checks import assert_same, run_script
from tests.envs import Counter, Scripted, counters, fault


def test_it_takes_gymnasiums_arguments_in_order():
    theirs = list(inspect.signature(gymnasium.vector.AsyncVectorEnv).parameters)
    assert list(inspect.signature(vecrt.AsyncVectorEnv).parameters)[: len(theirs)] == theirs
    with pytest.raises(ValueError, match="private pipe protocol"):
        vecrt.AsyncVectorEnv(counters(1), worker=print)


@pytest.mark.parametrize("name", ["reset", "step", "call"])
def test_calls_out_of_order(name):
    arguments = {"reset": (), "step": ([0, 0],), "call": ("render",)}[name]
    with vecrt.AsyncVectorEnv(counters(2)) as envs:
        envs.reset()
        with pytest.raises(NoAsyncCallError, match=f"Calling `{name}_wait` without any prior call") as caught:
            getattr(envs, f"{name}_wait")()
        assert caught.value.name == name
        getattr(envs, f"{name}_async")(*arguments)
        with pytest.raises(AlreadyPendingCallError, match=f"waiting for a pending call to `{name}`"):
            getattr(envs, f"{name}_async")(*arguments)
        with pytest.raises(AlreadyPendingCallError):
            envs.set_attr("gain", 1)
        with pytest.warns(UserWarning, match=f"Calling `close` while waiting for a pending call to `{name}`"):
            envs.close()
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


def test_a_step_that_timed_out_is_never_returned_later():
    with vecrt.AsyncVectorEnv(counters(2)) as envs:
        envs.reset()
        envs.step_async(fault(2, 0, "sleep"))
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.01)
        with pytest.raises(AlreadyPendingCallError):
            envs.step([0, 0])
        time.sleep(1)
        assert envs.step([0, 0])[0][:, 2].tolist() == [2, 2]


@pytest.mark.parametrize("terminate", [False, True])
def test_close_ends_the_processes(terminate, tmp_path):
    class Closing(Counter):
        def close(self):
            (tmp_path / "closed").touch()

    envs = vecrt.AsyncVectorEnv([Closing] * 2, num_workers=2)
    assert [process.is_alive() for process in envs.processes] == [True, True]
    envs.close(terminate=terminate)
    envs.close()
    assert [process.is_alive() for process in envs.processes] == [False, False]
    assert (tmp_path / "closed").exists() != terminate


def test_observation_modes():
    fns = [lambda high=high: Scripted(spaces.Box(0, high, (1,)), [np.ones(1)]) for high in (1, 2)]
    with pytest.raises(RuntimeError, match="observation_mode='different'"):
        vecrt.AsyncVectorEnv(fns)
    with vecrt.AsyncVectorEnv(fns, observation_mode="different") as envs:
        assert envs.observation_space.high.tolist() == [[1], [2]]
    given = spaces.Box(0, 5, (2, 1)), spaces.Box(0, 5, (1,))
    with vecrt.AsyncVectorEnv(fns, observation_mode=given) as envs:
        assert (envs.observation_space, envs.single_observation_space) == given
        assert envs.reset()[0].tolist() == [[1], [1]]


def test_max_concurrency_keeps_steps_apart():
    class Timed(Counter):
        def step(self, action):
            start = time.monotonic()
            return *super().step(action)[:4], {"span": np.array([start, time.monotonic()])}

    with vecrt.AsyncVectorEnv([lambda: Timed(pause=0.02)] * 3, num_workers=3, max_concurrency=1) as envs:
        envs.reset()
        times = np.ravel(sorted(envs.step([0, 0, 0])[4]["span"].tolist()))
    assert (np.diff(times) >= 0).all()


def test_stepping_an_ended_env_with_autoreset_disabled_is_refused():
    with vecrt.AsyncVectorEnv(counters(2, length=1), autoreset_mode="Disabled") as envs:
        envs.reset()
        envs.step([0, 0])
        with pytest.raises(AssertionError, match="reset_mask"):
            envs.step([0, 0])


def test_gymnasiums_vector_wrappers_work_on_top():
    results = []
    for envs in (vecrt.make_vec("Pendulum-v1", 3), gymnasium.make_vec("Pendulum-v1", 3, "sync")):
        envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.ClipAction(envs)))
        envs = wrappers.RecordEpisodeStatistics(envs)
        envs.reset(seed=0)
        steps = [envs.step(np.full((3, 1), 5.0, np.float32)) for _ in range(200)]
        results.append([[step[:4] for step in steps], steps[-1][4]["episode"]["r"]])
        envs.close()
    assert_same(*results)


def test_gymnasiums_wrapper_turns_infos_into_a_list():
    results = []
    for envs in (vecrt.make_vec("FrozenLake-v1", 3), gymnasium.make_vec("FrozenLake-v1", 3, "sync")):
        listed = wrappers.DictInfoToList(envs)
        results.append([listed.reset(seed=0)[1], listed.step(np.ones(3, int))[4]])
        listed.close()
    assert_same(*results)
    assert [set(info) for info in results[0][1]] == [{"prob"}] * 3


def test_make_vec_passes_everything_on():
    limit = gymnasium.wrappers.TimeLimit
    options = {"wrappers": [lambda env: limit(env, 1)], "vector_kwargs": {"num_workers": 1}}
    with vecrt.make_vec("Pendulum-v1", 2, **options, g=1.5) as envs:
        envs.reset()
        assert envs.num_workers == 1
        assert envs.get_attr("g") == (1.5, 1.5)
        assert envs.spec.id == "Pendulum-v1"
        assert envs.step(np.zeros((2, 1)))[3].all()
    with pytest.raises(gymnasium.error.NameNotFound, match="CartPole"):
        vecrt.make_vec("CartPol-v1")


def test_importing_has_no_side_effects(tmp_path):
    source = """
        import sys, threading, psutil, vecrt
        assert "torch" not in sys.modules
        assert "ray" not in sys.modules
        assert threading.active_count() == 1
        assert psutil.Process().children() == []
    """
    assert run_script(tmp_path, source) == ""
