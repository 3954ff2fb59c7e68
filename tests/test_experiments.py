"""What a run offers beyond learning: callbacks, evaluation, metrics, preemption, configs, videos and ONNX."""

import csv
import errno
import functools
import json
import os
import shutil
import signal
import subprocess
import sys

import gymnasium
import imageio_ffmpeg
import numpy as np
import onnxruntime
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX.record_writer import RecordWriter

from tests.agents import Visitors
from tests.checks import ROOT, assert_same, extra, slow, start_script, tiers
from tests.envs import GRAPH, MIXED, Counter, Sampler, box
from vecrt import learning
from vecrt.learning.runs.config import configured
from vecrt.learning.runs.folder import RunFolder

INLINE = {"vector_kwargs": {"num_workers": 0}}
QUICK = {"num_envs": 2, "hyperparameters": {"rollout_steps": 16, "hidden_sizes": [8], "epochs": 1}, **INLINE}
REPLAY = {"learning_starts": 40, "buffer_size": 200, "batch_size": 16, "hidden_sizes": [8], "anneal": True}


def rows_of(run):
    with open(run / "metrics.csv") as file:
        return list(csv.DictReader(file))


def learned(run):
    return {
        name: arrays
        for name, arrays in RunFolder(run).read_checkpoint().items()
        if name not in ("metrics", "exact")
    }


def test_callbacks_log_save_and_stop(tmp_path):
    def callback(run):
        run.log("=twice", 2 * run.metrics["steps"])
        if run.steps > 80:
            run.save(tmp_path / "copy")
            run.stop()

    learning.train("CartPole-v1", tmp_path / "run", callbacks=[callback], **QUICK)
    rows = rows_of(tmp_path / "run")
    assert len(rows) == 3 and all(int(row["'=twice"]) == 2 * int(row["steps"]) for row in rows)
    assert learning.evaluate(tmp_path / "copy", 3) == learning.evaluate(tmp_path / "run", 3)


def test_evaluations_keep_the_best_agent_and_change_no_weight(tmp_path):
    settings = {
        **QUICK,
        "steps": 300,
        "hyperparameters": {**QUICK["hyperparameters"], "memory": "gru", "learning_rate": 0.1},
    }
    learning.train("CartPole-v1", tmp_path / "plain", **settings)
    learning.train("CartPole-v1", tmp_path / "run", eval_every=60, eval_episodes=4, resume=True, **settings)
    assert_same(learned(tmp_path / "run"), learned(tmp_path / "plain"))
    scores = [float(row["eval/mean_return"]) for row in rows_of(tmp_path / "run") if row["eval/mean_return"]]
    assert len(scores) == 5 and len(set(scores)) > 1
    assert learning.evaluate(tmp_path / "run", 4, seed=2**30 + 2**29, best=True)["mean_return"] == max(scores)
    with pytest.raises(FileNotFoundError, match="--eval-every"):
        learning.evaluate(tmp_path / "plain", best=True)


class Scored(Counter):
    """Pays 10 for each of 4 steps, and succeeds in every other episode."""

    action_space, gain = spaces.Discrete(1), 10.0

    def step(self, action):
        *result, _ = super().step(action)
        info = {"is_success": self.episode % 2 == 1} if self.t == 4 else {"deep": {"t": self.t}, "word": "a"}
        return *result, info


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_the_envs_own_figures_reach_the_metrics(tmp_path, mode, caplog):
    env, wrappers = (
        functools.partial(Scored, length=4),
        ["RecordEpisodeStatistics", "ClipReward(max_reward=1)"],
    )
    settings = {**QUICK, "vector_kwargs": {"num_workers": 0, "autoreset_mode": mode}, "wrappers": wrappers}
    learning.train(env, tmp_path / "run", steps=500, log_info=["deep.t", "absent"], **settings)
    expected = {
        "mean_return": "4",
        "env_return": "40",
        "env_length": "4",
        "success_rate": "0.5",
        "info/deep.t": "3",
    }
    assert rows_of(tmp_path / "run")[-1].items() >= expected.items() and "'absent'" in caplog.text
    result = learning.evaluate(tmp_path / "run", 32, env=env, wrapper="ClipReward(max_reward=0.5)")
    assert (result["mean_return"], result["env_return"], result["success_rate"]) == (2, 40, 0.5)
    with pytest.raises(ValueError, match="'word', which is not one number"):
        learning.train(env, tmp_path / "words", log_info=["word"], **settings)


def test_a_resume_goes_on_with_the_mean_and_tensorboard_has_the_settings(tmp_path):
    for _ in range(2):
        learning.train("CartPole-v1", tmp_path, steps=10**4, stop_after=200, resume=True, **QUICK)
    windows, last = RunFolder(tmp_path).read_checkpoint()["windows"], rows_of(tmp_path)[-1]
    assert 400 <= int(last["steps"]) < 464 and len(windows["mean_return"]) == int(last["episodes"])
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("episodes")] == [int(x["steps"]) for x in rows_of(tmp_path)]
    assert b"gae_lambda" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_training_outlasts_a_full_disk(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(run):
        run._loop._next_save = 0
        if 100 < run.steps < 200:
            monkeypatch.setattr(os, "fsync", full)
            monkeypatch.setattr(RecordWriter, "write", full)
            assert RunFolder(tmp_path).read_checkpoint()["metrics"]["steps"][-1] <= 100
        elif run.steps >= 200:
            monkeypatch.undo()

    learning.train("CartPole-v1", tmp_path, steps=300, callbacks=[fill], **QUICK)
    assert "No space left" in caplog.text and not list(tmp_path.glob("*.partial"))
    steps = [
        each.step for each in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("episodes")
    ]
    assert steps == [int(row["steps"]) for row in rows_of(tmp_path)] and steps[-1] >= 300


def test_a_huge_reward_names_its_env_and_is_not_saved(tmp_path):
    wrappers = [lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: 1e200)]
    with pytest.raises(FloatingPointError, match=r"CartPole-v1: env 0 returned the reward 1e\+200"):
        learning.train("CartPole-v1", tmp_path, wrappers=wrappers, **QUICK)
    assert "normalizer.returns" not in learned(tmp_path)


def test_agents_share_one_policy(tmp_path):
    learning.train(Visitors, tmp_path, steps=1, **QUICK)
    # 13 of an episode's 18 rows are present.
    assert int(rows_of(tmp_path)[0]["steps"]) < 2 * 3 * 16 * 13 / 18
    assert learning.evaluate(tmp_path, 2, env=Visitors)["lengths"] == [6, 6]


def test_an_exact_resume_goes_on_from_a_run_of_vecrt_0_2(tmp_path):
    """That run was paused after 108 of its 288 steps, in mid-episode."""
    old = shutil.copytree(ROOT / "tests/runs/exact-v2-dqn", tmp_path / "old")
    chunks = RunFolder(old).read_exact()[1][3]["_replay"]._chunks
    settings = {"algo": "dqn", "steps": 288, "num_envs": 3, "hyperparameters": REPLAY, **INLINE}
    agent = learning.train("tests.envs:small_sampler", old, exact_resume=True, stop_after=1, **settings)
    kept = agent.replay.get_state()
    for name in ("actions", "rewards", "discounts"):
        then = np.concatenate([getattr(chunk, name) for chunk in chunks])
        np.testing.assert_allclose(kept[f"steps/{name}"][: len(then)], then, rtol=1e-6)
    learning.train("tests.envs:small_sampler", old, exact_resume=True, **settings)
    learning.train("tests.envs:small_sampler", tmp_path / "new", **settings)
    resumed, whole = (RunFolder(run).read_checkpoint()["metrics"] for run in (old, tmp_path / "new"))
    for name in ("steps", "episodes", "mean_return", "mean_length"):
        assert_same(resumed[name], whole[name], name)


EXACT = {
    "hopper": ("Hopper-v5", {"hyperparameters": {"rollout_steps": 16, "epochs": 2}}),
    "memory": ("CartPole-v1", {"hyperparameters": {"rollout_steps": 16, "epochs": 2, "memory": "lstm"}}),
    "dqn": ("CartPole-v1", {"algo": "dqn", "hyperparameters": REPLAY}),
    "sac": ("Pendulum-v1", {"algo": "sac", "hyperparameters": {**REPLAY, "updates_per_step": 0.3}}),
}


@extra
@pytest.mark.parametrize("name", tiers(EXACT, "memory", "dqn"))
def test_a_paused_or_terminated_run_ends_as_if_it_had_not_been(name, tmp_path):
    env, settings = EXACT[name]
    train = functools.partial(learning.train, env, steps=400, num_envs=3, **settings)
    train(tmp_path / "whole")
    train(tmp_path / "parts", exact_resume=True, stop_after=100, **INLINE)
    before = [
        signal.signal(*pair)
        for pair in [(signal.SIGTERM, lambda *_: sys.exit()), (signal.SIGUSR1, lambda *_: None)]
    ]
    try:
        with pytest.raises(SystemExit):
            train(
                tmp_path / "parts",
                exact_resume=True,
                callbacks=[
                    lambda run: signal.raise_signal(signal.SIGTERM if run.steps > 200 else signal.SIGUSR1)
                ],
            )
    finally:
        list(map(signal.signal, (signal.SIGTERM, signal.SIGUSR1), before))
    assert 200 < int(rows_of(tmp_path / "parts")[-1]["steps"]) <= 250
    train(tmp_path / "parts", exact_resume=True)
    assert_same(learned(tmp_path / "parts"), learned(tmp_path / "whole"))


@slow
@pytest.mark.parametrize(
    ("number", "flag"), [(signal.SIGTERM, "--exact-resume"), (signal.SIGUSR1, "--resume")]
)
def test_the_command_saves_when_its_job_is_signalled(tmp_path, number, flag):
    source = """
        import sys, vecrt.cli
        from vecrt.learning.runs.metrics import Metrics
        Metrics.add = lambda *args, add=Metrics.add: (add(*args), print(file=sys.stderr))
        vecrt.cli.app("train CartPole-v1 --out run --steps 9999999 --set epochs=1".split() + sys.argv[1:])
    """
    script = start_script(tmp_path, source, flag, start_new_session=True)
    script.stderr.readline()
    for process in [parent := psutil.Process(script.pid), *parent.children(recursive=True)]:
        process.send_signal(number)
    assert "what was learned is in run" in script.communicate(timeout=60)[1] and script.returncode == 130
    assert int(rows_of(tmp_path / "run")[-1]["steps"]) > 900


def test_only_the_flag_reads_the_pickles(tmp_path, caplog):
    train = functools.partial(learning.train, "CartPole-v1", tmp_path, stop_after=1, **QUICK)
    train(exact_resume=True)
    path = tmp_path / "exact-resume.zip"
    good = path.read_bytes()
    path.write_bytes(good[:900] + b"?" * 9 + good[909:])
    with pytest.raises(ValueError, match="exact-resume.zip cannot be read .*checksum"):
        train(exact_resume=True)
    train(resume=True)
    path.write_bytes(good)
    train(exact_resume=True)
    assert "not exact" in caplog.text and len(rows_of(tmp_path)) == 3


@slow
def test_three_seeds_at_once_get_three_folders_and_find_them_again(tmp_path):
    def start(seed, *more):
        arguments = (
            f"-m vecrt train CartPole-v1 --seed {seed} --num-workers 0 --set epochs=1 --stop-after 1".split()
        )
        return subprocess.Popen(
            [sys.executable, *arguments, *more],
            cwd=tmp_path,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )

    said = [each.communicate()[1] for each in [start(seed) for seed in range(3)]]
    seeds = {
        path.parent.name: json.loads(path.read_text())["seed"] for path in tmp_path.glob("runs/*/run.json")
    }
    first = seeds.pop("CartPole-v1")
    assert seeds == {f"CartPole-v1-seed{seed}": seed for seed in {0, 1, 2} - {first}}
    assert ["another seed's" in text for text in said] == [seed != first for seed in range(3)]
    name, seed = seeds.popitem()
    start(seed, "--resume").communicate()
    assert len(rows_of(tmp_path / "runs" / name)) == 2


def test_arguments_win_over_a_config(tmp_path):
    text = f"""env = "CartPole-v1"\r\nout = '{tmp_path}/run'\r\nsteps = 1e2\r\nnum-workers = 0\r\nseed = 4
    [hyperparameters]\r\nepochs = 1\r\ngamma = 0.5\r\nmax_grad_norm = "none"
    """
    (tmp_path / "a.toml").write_text(text, "utf-8-sig", newline="")
    learning.train(config=tmp_path / "a.toml", seed=0, hyperparameters={"gamma": 0.9})
    settings = RunFolder(tmp_path / "run").read_settings()
    assert (settings.steps, settings.seed) == (100, 0)
    assert settings.hyperparameters.items() >= {"epochs": 1, "gamma": 0.9, "max_grad_norm": None}.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"stepz = 1", "unknown key 'stepz'; did you mean 'steps'"),
        (b"gamma = 1", r"belongs under \[hyperparameters\]"),
        (b"[hyperparameters]\nsteps = 1", "move it above"),
        (b"steps = true", "`steps` must be a whole number"),
        (b"steps = 1.5", "`steps` must be a whole number"),
        (b"wrappers = 'A'", "a list of texts"),
        (b"num_envs = 1\nnum-envs = 2", "set twice"),
        (b"\n\nsteps = ", "a.toml: .*document"),
        ("steps = 1".encode("utf-16"), "must be saved as UTF-8"),
        (b"#" * 2_000_000, "at most 1,048,576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_a_config_is_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_bytes(text)
    with pytest.raises(ValueError, match=message):
        configured(tmp_path / "a.toml", {})


@slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.stem)
def test_the_example_configs_train(path, tmp_path):
    learning.train(
        out=tmp_path,
        config=path,
        steps=1,
        num_envs=1,
        eval_episodes=1,
        hyperparameters={"rollout_steps": 4},
        **INLINE,
    )
    assert "eval/mean_return" in rows_of(tmp_path)[0]


@extra
def test_each_counted_episode_has_one_video_with_all_its_frames(tmp_path):
    learning.train("CartPole-v1", tmp_path / "run", steps=1, **QUICK)
    evaluate = functools.partial(learning.evaluate, tmp_path / "run", 18, sample=True, max_steps=14)
    result = evaluate(video=tmp_path / "-videos")
    frames = [
        imageio_ffmpeg.count_frames_and_secs(path)[0] for path in sorted((tmp_path / "-videos").iterdir())
    ]
    assert frames == [length + 1 for length in result["lengths"]] and len(set(frames)) > 1
    assert result == evaluate(num_workers=0) != evaluate(sample=False)
    with pytest.raises(FileExistsError, match="episode-0000.mp4"):
        evaluate(video=tmp_path / "-videos")


class Masked(Sampler):
    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"legal": np.ones(3, bool)}


PARTS = spaces.Dict(
    image=spaces.Box(0, 255, (40, 40, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(4, start=2), spaces.Box(-90, 90, (2,), np.float64)]),
    words=spaces.Text(3),
)
EXPORTS = {
    "box": (box(3), spaces.Box(2, 6, (2, 2)), "ppo", {}),
    "dict": (PARTS, MIXED, "ppo", {"ignore": "words"}),
    "sac": (box(3), spaces.Box(2, 6, (2,)), "sac", REPLAY),
    "masked": (box(3), spaces.Discrete(3, start=1), "dqn", REPLAY),
    "gru": (box(3), box(1), "ppo", {"memory": "gru"}),
    "lstm": (box(3), box(1), "ppo", {"memory": "lstm"}),
}


def named(root, value):
    if not isinstance(value, dict | tuple):
        return {root: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        name: leaf
        for key, part in items
        if key != "words"
        for name, leaf in named(f"{root}.{key}", part).items()
    }


@extra
@pytest.mark.parametrize("name", tiers(EXPORTS, "box"))
def test_the_exported_policy_acts_like_the_agent(name, tmp_path):
    observation_space, action_space, algo, hyperparameters = EXPORTS[name]
    env, key = (
        functools.partial(Masked, observation_space, action_space),
        "legal" if name == "masked" else None,
    )
    settings = {"rollout_steps": 16, "learning_rate": 0.01, **hyperparameters}
    agent = learning.train(
        env, tmp_path, algo=algo, steps=100, num_envs=2, mask_key=key, hyperparameters=settings, **INLINE
    )
    learning.export(tmp_path, tmp_path / "policy.onnx", env=env)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for rows in (1, 7):
        space, masks = batch_space(observation_space, rows), np.arange(3) != np.arange(rows)[:, None] % 3
        space.seed(0)
        more = {"mask": masks} if key else {}
        if "memory" in settings:
            more = {"state": np.tile(agent.network.get_initial_state(), (rows, 1))}
        for step in range(3):
            observations = space.sample()
            actual = dict(
                zip(
                    [x.name for x in session.get_outputs()],
                    session.run(None, named("observation", observations) | more),
                )
            )
            more |= {"state": actual.pop("next_state")} if "state" in more else {}
            expected = named(
                "action", agent.act(observations, more.get("mask"), starts=np.full(rows, not step))
            )
            assert actual.keys() == expected.keys()
            for output, values in expected.items():
                np.testing.assert_allclose(actual[output], values, atol=1e-4, strict=True)


def test_a_space_that_cannot_be_exported_is_named(tmp_path):
    env = functools.partial(Sampler, spaces.Dict(net=GRAPH))
    learning.train(env, tmp_path, steps=1, **QUICK)
    with pytest.raises(TypeError, match=r"observation\['net'\] is a Graph"):
        learning.export(tmp_path, tmp_path / "policy.onnx", env=env)
    assert not (tmp_path / "policy.onnx").exists()


@slow
def test_a_policy_that_is_more_than_its_model_is_not_exported(tmp_path):
    class Shifted(learning.TorchArchitecture):
        def predict(self, inputs):
            return (outputs := super().predict(inputs)) | {"means": outputs["means"] + 0.5}

    learning.train("Pendulum-v1", tmp_path, steps=1, **QUICK)
    with pytest.raises(TypeError, match="Shifted does not act as its `model`"):
        learning.export(tmp_path, tmp_path / "policy.onnx", architecture=Shifted)


def test_a_batched_env_trains_and_is_refused_for_evaluation_at_the_start(tmp_path):
    train = functools.partial(
        learning.train, lambda: gymnasium.make_vec("CartPole-v1", 4), steps=100, **QUICK
    )
    train(tmp_path / "run")
    assert int(rows_of(tmp_path / "run")[0]["steps"]) > 2 * 16 * 3
    with pytest.raises(ValueError, match="cannot play or evaluate"):
        train(tmp_path / "other", eval_every=50)
    assert not (tmp_path / "other").exists()
