"""Scripts, the commands and run folders, without torch, so that this also runs on Windows."""

import json

import pytest

import vecrt
from tests.checks import extra, run_script
from vecrt.system import native

COMMAND = """
    import contextlib, sys
    sys.modules["torch"] = None
    import vecrt.cli
    for line in sys.argv[1:] if __name__ == "__main__" else ():  # Gymnasium's workers may run it again.
        with contextlib.redirect_stderr(open("log", "a", encoding="utf-8")):
            code = vecrt.cli.app(line.split(), standalone_mode=False)
        assert not code, open("log", encoding="utf-8").read()
"""


def test_the_version(tmp_path):
    assert run_script(tmp_path, COMMAND, "--version") == f"vecrt {vecrt.__version__}\n"


@extra
def test_a_run_is_saved_resumed_and_evaluated(tmp_path):
    train = "train CartPole-v1 --architecture examples.numpy_architecture:Linear --set learning_rate=0.1 "
    train += "--steps 20000 --stop-after 10000 --exact-resume"
    out = run_script(tmp_path, COMMAND, train, train, "evaluate runs/CartPole-v1 --episodes 16 --json")
    assert json.loads(out)["mean_return"] > 100
    last_row = (tmp_path / "runs/CartPole-v1/metrics.csv").read_text().split()[-1]
    steps, *_ = last_row.split(",")
    assert int(steps) >= 20000


def test_bench(tmp_path):
    report = json.loads(run_script(tmp_path, COMMAND, "bench CartPole-v1 --num-envs 2 --seconds 0.05 --json"))
    assert set(report["steps_per_second"]) == {"vecrt", "sync", "async", "limit"}


@pytest.mark.parametrize("context", [None, *native.START_METHODS])
def test_a_script_with_no_main_guard(tmp_path, context):
    source = f"""
        import gymnasium, vecrt
        print("top level", flush=True)
        ANSWER = 3
        class Mine(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(5)
            def reset(self, *, seed=None, options=None):
                return ANSWER, {{}}
        gymnasium.register("Mine-v0", Mine)
        fns = [lambda: gymnasium.make("Mine-v0"), Mine]
        observations, _ = vecrt.AsyncVectorEnv(fns, context={context!r}).reset()
        assert observations.tolist() == [3, 3], observations
    """
    assert run_script(tmp_path, source) == "top level\n"  # Once: no worker runs the script again.
