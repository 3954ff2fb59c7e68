"""Reset options, masks and the workers' surroundings."""

import os

import numpy as np
import pytest

import vecrt
from tests.checks import needs_linux
from tests.envs import Counter, counters


class Levelled(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], dict(options or {})


def test_reset_options_last_through_autoresets_and_restarts():
    with vecrt.AsyncVectorEnv(
        [lambda: Levelled(length=1)] * 2, autoreset_mode="SameStep", max_restarts=1
    ) as envs:
        assert envs.reset(options=[{"level": 1}, {"level": 2}])[1]["level"].tolist() == [1, 2]
        envs.set_reset_options([{"level": 3}, {"level": 4}])
        for bad, kind in (([{}], ValueError), ("hard", TypeError), ([{}, 5], TypeError)):
            with pytest.raises(kind, match="options"):
                envs.set_reset_options(bad)
        envs.processes[0].kill()
        assert [envs.step([0, 0])[4]["level"].tolist() for _ in range(2)] == [[3, 4]] * 2
        envs.set_reset_options(None, indices=1)
        assert envs.step([0, 0])[4]["_level"].tolist() == [True, False]


def test_a_seed_sequence_gives_the_streams_of_its_children():
    sequence = np.random.SeedSequence(5)
    with vecrt.AsyncVectorEnv(counters(3)) as envs:
        envs.reset(seed=sequence)
        first = envs.get_attr("seed")
        envs.reset(seed=sequence)
        second = envs.get_attr("seed")
    assert first == second == tuple(child.generate_state(1)[0] for child in sequence.spawn(3))


def test_an_env_outside_the_mask_waits_with_its_autoreset():
    with vecrt.AsyncVectorEnv(counters(2, length=1)) as envs:
        envs.reset()
        envs.step([0, 0])
        observations, rewards, terminated, *_ = envs.step([0, 0], mask=np.array([True, False]))
        assert observations.tolist() == [[0, 1, 0], [1, 0, 1]]
        assert not rewards.any()
        assert not terminated.any()
        assert envs.step([0, 0])[0].tolist() == [[0, 1, 1], [1, 1, 0]]
        assert envs.apply(lambda env: env.name + 10, [1]) == (11,)


def test_a_pool_resets_chosen_envs_and_keeps_statistics():
    fns = [lambda: Levelled(length=2), lambda: Levelled(1, length=3)]
    with vecrt.Pool(fns, num_workers=1, autoreset_mode="Disabled", episode_statistics=True) as pool:
        pool.async_reset()
        ids = pool.recv()[4]["env_id"]
        pool.step([0, 0], ids)
        *_, infos = pool.step([0, 0], ids)
        assert infos["episode"]["r"].tolist() == [2, 0]
        assert infos["_episode"].tolist() == [True, False]
        with pytest.raises(AssertionError, match="async_reset"):
            pool.send([0, 0], ids)
        states = pool.snapshot()
        pool.async_reset(options={"level": 9}, env_id=[0])
        infos = pool.step([0], [1])[4]
        assert infos["level"].tolist() == [9, 0]
        assert infos["episode"]["l"].tolist() == [0, 3]
        pool.restore(states[::-1])
        assert pool.recv()[0].tolist() == [[1, 0, 2], [0, 0, 2]]


def test_each_worker_and_its_replacement_get_their_variables_and_init(context):
    def make():
        env = Counter()
        env.seen = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["INITIALIZED"]
        return env

    options = {
        "worker_env": lambda worker: {"CUDA_VISIBLE_DEVICES": str(worker)},
        "worker_init": lambda worker: os.environ.update(INITIALIZED=f"as {worker}"),
    }
    with vecrt.AsyncVectorEnv([make] * 2, context=context, num_workers=2, max_restarts=1, **options) as envs:
        envs.processes[1].kill()
        assert envs.get_attr("seen") == (("0", "as 0"), ("1", "as 1"))
        assert "INITIALIZED" not in os.environ
    with pytest.raises(TypeError, match="strings"):
        vecrt.AsyncVectorEnv([make], worker_env={"GPU": 0})


@needs_linux
def test_a_variable_that_an_import_has_read_starts_the_worker_clean(tmp_path, monkeypatch):
    (tmp_path / "early.py").write_text(
        "import os\nfrom tests.envs import Counter\nCounter.gain = os.environ.get('GAIN_X')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Counter, "gain", 1.0)
    __import__("early")
    with pytest.warns(UserWarning, match="GAIN_X may have been read when early was imported"):
        envs = vecrt.AsyncVectorEnv([lambda: __import__("early").Counter()], worker_env={"GAIN_X": "7"})
    with envs:
        assert envs.get_attr("gain") == ("7",)
