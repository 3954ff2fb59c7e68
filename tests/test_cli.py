import contextlib
import json
import math
import subprocess
import sys

import pytest

from tests.checks import ROOT, extra, run_script, slow
from vecrt import learning
from vecrt.batching.compiled import core
from vecrt.cli.bench import _is_too_cheap
from vecrt.system import native


def vecrt(*arguments, cwd=ROOT):
    return subprocess.run(
        [sys.executable, "-m", "vecrt", *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )


@extra
def test_bench_prints_json_for_an_env_of_the_users_own():
    report = json.loads(
        vecrt("bench", "examples.graph_env:Hub-v0", "--num-envs", 2, "--seconds", 0.05, "--json").stdout
    )
    assert set(report["steps_per_second"]) == {"vecrt", "sync", "async", "limit"}
    assert min(report["steps_per_second"].values()) > 0
    assert report["core"] == ("compiled" if core else "python")
    for figures in (report, report["with_policy"]):
        rates = figures["steps_per_second"]
        assert figures["vecrt_ratio"]["sync"] == rates["vecrt"] / rates["sync"]


@slow
def test_bench_takes_a_factory_and_on_a_busy_machine_does_not_say_that_it_waits():
    with contextlib.ExitStack() as stack:
        for _ in range(2 * native.usable_cores()):
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-Sc", "while True: pass"])).kill
            )
        out = vecrt(
            "bench", "tests.agents:Visitors", "--num-envs", 4, "--seconds", 0.05, "--no-policy"
        ).stdout
    assert "no workers" in out and "Suggested" in out and "mostly wait" not in out


@extra
def test_bench_suggests_more_workers_for_envs_that_wait(tmp_path):
    source = f"""if True:
        import sys, gymnasium
        sys.path.append({str(ROOT)!r})
        from tests.envs import Counter
        class Slow(Counter):
            action_space = gymnasium.spaces.Discrete(1)
        gymnasium.register("Slow-v0", Slow)
    """
    (tmp_path / "own.py").write_text(source)
    arguments = (
        "--num-envs",
        4,
        "--num-workers",
        1,
        "--seconds",
        0.05,
        "--env-kwarg",
        "pause=0.01",
        "--no-policy",
    )
    out = vecrt("bench", "own:Slow-v0", *arguments, cwd=tmp_path).stdout
    threads = math.ceil(4 / min(4, native.usable_cores()))
    assert "Gymnasium Async" in out and f"threads_per_worker={threads} (the envs mostly wait" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "CartPol-v1"], "Did you mean: `CartPole`"),
        (["bench", "nowhere:Thing-v0"], "No module named 'nowhere'"),
        (["bench", "CartPole-v1", "--env-kwarg", "size"], "takes KEY=VALUE"),
        (["train", "CartPole-v1", "--num-actors", 2], "--num-actors needs --ray"),
        (["evaluate", "nowhere"], "there is no run in nowhere"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    result = vecrt(*arguments)
    assert result.returncode == 1 and message in result.stderr and len(result.stderr.splitlines()) == 1


def test_train_and_evaluate(tmp_path):
    source = """
        import contextlib, vecrt.cli
        options = "--steps 200 --num-envs 2 --env-kwarg g=5.0".split()
        options += "--set hidden_sizes=8,8 --set anneal=false".split()
        with contextlib.redirect_stderr(open("log", "w")):
            wrapper = ["--wrapper", "TimeLimit(max_episode_steps=7)"]
            vecrt.cli.app(["train", "Pendulum-v1", *options, *wrapper], standalone_mode=False)
        vecrt.cli.app(["evaluate", "runs/Pendulum-v1", "--episodes", "3", "--json"])
    """
    result = json.loads(run_script(tmp_path, source))
    assert result["lengths"] == [7] * 3
    assert (
        result
        == learning.evaluate(tmp_path / "runs/Pendulum-v1", 3)
        != learning.evaluate(tmp_path / "runs/Pendulum-v1", 3, env_kwargs={"g": 9.0})
    )
    assert "steps/s" in (tmp_path / "log").read_text()
    settings = json.loads((tmp_path / "runs/Pendulum-v1/run.json").read_text())
    assert settings["env_kwargs"] == {"g": "5.0"}
    assert settings["hyperparameters"].items() >= {"hidden_sizes": [8, 8], "anneal": False}.items()


@slow
def test_json_has_null_for_a_return_that_is_no_number(tmp_path):
    learning.train("CartPole-v1", tmp_path, steps=1, hyperparameters={"rollout_steps": 2})
    out = vecrt("evaluate", tmp_path, "--episodes", 1, "--json", "--wrapper", "tests.envs:Unpaid").stdout
    assert json.loads(out, parse_constant=pytest.fail)["returns"] == [None]


def test_a_missing_extra_says_what_to_install(tmp_path):
    source = """
        import sys
        sys.modules.update(ray=None, torch=None)
        import vecrt
        for module, name in ((vecrt.cluster, "RayVectorEnv"), (vecrt.learning, "TorchArchitecture")):
            try:
                getattr(module, name)
            except ImportError as error:
                print(str(error).split()[-1])
    """
    assert run_script(tmp_path, source).split() == ["'.[ray]'", "'.[learn-torch]'"]


@pytest.mark.parametrize(
    ("serial_rate", "gain", "expected"), [(90_000, 1.06, True), (90_000, 2.0, False), (1_000, 1.06, False)]
)
def test_bench_calls_an_env_too_cheap_only_if_it_is_quick_and_gains_little(serial_rate, gain, expected):
    figures = {"vecrt_ratio": {"sync": gain}, "steps_per_second": {"sync": serial_rate}}
    assert _is_too_cheap(figures, None, num_envs=32) is expected
