import csv
import functools
import json
import os
import shutil
import signal
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.checks import ROOT, assert_same, extra, start_script
from tests.envs import Scripted, box
from vecrt import learning
from vecrt.cli.common import parse_pairs
from vecrt.learning.runs.folder import RunFolder

QUICK = {
    "num_envs": 2,
    "hyperparameters": {"rollout_steps": 16, "hidden_sizes": [8]},
    "vector_kwargs": {"num_workers": 0},
}
FIXTURES = ROOT / "tests" / "runs"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    learning.train("CartPole-v1", folder, steps=100, **QUICK)
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def logged_steps(run):
    with open(run / "metrics.csv") as file:
        return [int(row["steps"]) for row in csv.DictReader(file)]


def test_the_files_of_a_run(run):
    names = {path.name for path in run.glob("[!.]*")}
    assert names == {"run.json", "checkpoint.safetensors", "metrics.csv", "curve.png", "tensorboard"}
    assert (run / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert b"mean_return" in next((run / "tensorboard").iterdir()).read_bytes()
    assert set(RunFolder(run).read_checkpoint()) == {
        "weights",
        "optimizer",
        "normalizer.0",
        "normalizer.returns",
        "metrics",
        "windows",
        "schedule",
    }


def test_resuming_keeps_all_state_and_goes_on(run):
    state, steps = RunFolder(run).read_checkpoint(), logged_steps(run)
    learning.train("CartPole-v1", run, resume=True)
    assert_same(RunFolder(run).read_checkpoint(), state)
    learning.train("CartPole-v1", run, resume=True, steps=200)
    assert logged_steps(run)[: len(steps)] == steps and logged_steps(run)[-1] >= 200
    assert RunFolder(run).read_checkpoint()["optimizer"]["step"] > state["optimizer"]["step"]


def test_a_loaded_agent_can_learn_on(run):
    envs = gymnasium.make_vec("CartPole-v1", 2, "sync")
    agent = learning.load_agent(
        run, learning.SpacesDefinition(envs.single_observation_space, envs.single_action_space)
    )
    before = agent.network.get_weights()[0]
    agent.learn([agent.collect(learning.Collector(envs, 0))])
    assert (agent.network.get_weights()[0] != before).any()


def test_one_seed_gives_one_result_for_any_worker_count(run, tmp_path):
    learning.train(
        "CartPole-v1", tmp_path / "again", steps=100, **{**QUICK, "vector_kwargs": {"num_workers": 2}}
    )
    assert_same(*[RunFolder(each).read_checkpoint()["weights"] for each in (run, tmp_path / "again")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "already holds a run"),
        ({"resume": True, "seed": 5}, "has seed=0"),
        ({"resume": True, "hyperparameters": {"gamma": 0.5}}, "has gamma=0.99"),
    ],
)
def test_a_run_is_not_overwritten_or_changed_by_accident(run, arguments, message):
    before = (run / "checkpoint.safetensors").read_bytes()
    with pytest.raises((FileExistsError, ValueError), match=message):
        learning.train("CartPole-v1", run, **arguments)
    assert (run / "checkpoint.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hyperparameters": {"gama": 1}}, "did you mean 'gamma'"),
        ({"hyperparameters": {"gamma": 2}}, "`gamma` must be from 0 to 1"),
        ({"hyperparameters": {"epochs": "many"}}, "`epochs`.*'many'"),
        ({"wrappers": ["os:system"]}, "not a subclass of Wrapper"),
        ({"wrappers": ["TimeLimit(max_episode_steps=int(5))"]}, "with literals"),
        ({"mask_key": "mask"}, "`mask_key` is 'mask'"),
        ({"steps": 0}, "`steps` must be"),
        ({"hyperparameters": {"gamma": False}}, "`gamma` is not a switch"),
        ({"seed": 10**22}, "`seed` must be below"),
        ({"hyperparameters": parse_pairs("--set", ["gamma={[1]}"])}, r"`gamma`.*'{\[1\]}'"),
        ({"algo": "dqn", "hyperparameters": {"memory": "gru"}}, "`memory` is for PPO"),
    ],
)
def test_bad_settings_leave_no_folder(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        learning.train("CartPole-v1", tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("checkpoint.safetensors", lambda data: data[:-9], "checkpoint.safetensors is damaged"),
        ("checkpoint.safetensors", lambda data: data[:-99] + b"????" + data[-95:], "checksum"),
        ("run.json", lambda data: data[:50], "run.json is damaged"),
        ("run.json", lambda data: data.replace(b'"ppo"', b"7"), "run.json is damaged: `algo`"),
        ("run.json", lambda data: data.replace(b'_version": 3', b'_version": 4'), "upgrade vecrt"),
        ("run.json", lambda data: data + b" " * 2**20, "run.json is too large"),
    ],
)
def test_damage_is_named(run, name, damage, message):
    (run / name).write_bytes(damage((run / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        learning.evaluate(run, 1, num_workers=0)


@extra
def test_ctrl_c_saves_and_a_kill_in_mid_save_loses_nothing(run):
    source = """
        import os, signal, sys, vecrt.cli
        from vecrt.learning.runs import metrics
        add = metrics.Metrics.add
        def add_and_tell(*args):
            add(*args)
            print("training", file=sys.stderr, flush=True)
        metrics.Metrics.add = add_and_tell
        arguments = "train CartPole-v1 --out . --resume --steps 9999999 --num-workers 0".split()
        print(vecrt.cli.app(arguments, standalone_mode=False), flush=True)
        vecrt.learning.runs.folder.RunFolder.write_settings = lambda *args: None
        os.fsync = lambda fd: (os.ftruncate(fd, 10), os.kill(os.getpid(), signal.SIGKILL))
        vecrt.learning.runs.run._SAVE_SECONDS = 0
        vecrt.cli.app(arguments)
    """
    before = logged_steps(run)[-1]
    script = start_script(run, source)
    assert "training\n" in iter(script.stderr.readline, "")
    with pytest.raises(FileExistsError, match="another process"):
        learning.train("CartPole-v1", run, resume=True)
    time.sleep(0.1)
    os.kill(script.pid, signal.SIGINT)
    out, err = script.communicate(timeout=60)
    assert out == "130\n" and "--resume" in err and script.returncode == -signal.SIGKILL
    saved = logged_steps(run)[-1]
    assert saved > before
    learning.train("CartPole-v1", run, resume=True, steps=saved + 1)
    assert logged_steps(run)[-2] == saved


class Countdown(gymnasium.Env):
    """An episode has 1 + seed % 7 x 5 steps, and pays its seed."""

    observation_space, action_space = spaces.Box(-9, 9, (4,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.seed, self.left = seed or 0, 1 + (seed or 0) % 7 * 5
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(4, np.float32), 0 if self.left else self.seed, not self.left, False, {}


@extra
def test_evaluation_plays_each_seed_once_to_its_end(run):
    result = learning.evaluate(run, 37, seed=100, env=Countdown)
    assert result["returns"] == list(range(100, 137))
    assert result["lengths"] == [1 + seed % 7 * 5 for seed in range(100, 137)]
    assert max(learning.evaluate(run, 7, env=Countdown, max_steps=4)["lengths"]) == 4
    assert learning.evaluate(run, 20, num_workers=0) == learning.evaluate(run, 20, num_workers=3)


def test_wrappers_are_stored_by_name_or_asked_for_again(tmp_path):
    limit = functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=3)
    learning.train("CartPole-v1", tmp_path / "named", steps=1, wrappers=[limit], **QUICK)
    assert learning.evaluate(tmp_path / "named", 2)["lengths"] == [3, 3]
    learning.train("CartPole-v1", tmp_path / "lambda", steps=1, wrappers=[lambda env: limit(env)], **QUICK)
    with pytest.raises(ValueError, match="`wrappers`.*pass it again"):
        learning.evaluate(tmp_path / "lambda", 2)
    assert learning.evaluate(tmp_path / "lambda", 2, wrappers=[limit])["lengths"] == [3, 3]


@pytest.mark.parametrize("name", [path.name for path in sorted(FIXTURES.glob("v*"))])
def test_stored_runs_open_whole(name, tmp_path):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    expected = json.loads((FIXTURES / "returns.json").read_text())[name]
    assert learning.evaluate(run, len(expected), num_workers=0)["returns"] == pytest.approx(expected)
    history = RunFolder(run).read_checkpoint()["metrics"]["steps"].tolist()
    env = json.loads((run / "run.json").read_text())["env"]
    learning.train(env, run, resume=True, steps=int(history[-1]) + 1, vector_kwargs={"num_workers": 0})
    assert logged_steps(run)[:-1] == history
    means = RunFolder(run).read_checkpoint()["metrics"]["mean_return"]
    assert means[-1] == pytest.approx(means[-2], rel=0.5)


def test_resuming_to_fewer_steps_than_are_done_is_refused(run):
    before = (run / "run.json").read_bytes()
    with pytest.raises(ValueError, match=r"has done \d+ steps already"):
        learning.train("CartPole-v1", run, resume=True, steps=10)
    assert (run / "run.json").read_bytes() == before


def test_divergence_in_the_last_step_is_an_error(tmp_path):
    settings = {"rollout_steps": 16, "epochs": 1, "learning_rate": 1e39}
    with pytest.raises(FloatingPointError, match="last good checkpoint"):
        learning.train("CartPole-v1", tmp_path, steps=5, **{**QUICK, "hyperparameters": settings})


def test_an_ignored_part_may_hold_anything(tmp_path):
    space = spaces.Tuple([box(1), spaces.Tuple([box(1), box(1)])])
    env = functools.partial(Scripted, space, [([0.5], ([0.5], [np.inf]))])
    settings = parse_pairs("--set", ["ignore=1.1", "rollout_steps=4"], paths=["ignore"])
    learning.train(env, tmp_path, steps=5, **{**QUICK, "hyperparameters": settings})
    assert logged_steps(tmp_path) == [8]


@pytest.mark.parametrize(
    ("edit", "message"),
    [({"env_kwarg": {}}, "unknown key 'env_kwarg'"), ({"env_kwargs": {"mode": "fast"}}, "'mode'.*literal")],
)
def test_a_wrong_edit_of_the_settings_is_named(run, edit, message):
    path = run / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(ValueError, match=f"run.json is damaged.*{message}"):
        learning.evaluate(run)


def test_the_checksum_covers_dtypes(run):
    path = run / "checkpoint.safetensors"
    path.write_bytes(path.read_bytes().replace(b"F32", b"I32", 1))
    with pytest.raises(ValueError, match="checksum"):
        learning.evaluate(run)
