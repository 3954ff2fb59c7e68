"""Each way of installing gives a vecrt that runs outside the checkout, with a compiler and without."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import vecrt
from tests.checks import ROOT, extra, run_script, slow


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr


@extra
@pytest.mark.parametrize(
    ("source", "core"),
    [
        ("wheel", "compiled"),
        *[
            pytest.param(*case, marks=slow)
            for case in [("sdist", "compiled"), ("sdist", "python"), ("git", "compiled"), ("git", "python")]
        ],
    ],
)
def test_an_install_holds_only_vecrt_and_runs(source, core, tmp_path):
    project, target = tmp_path / "project", tmp_path / "target"
    shutil.copytree(
        ROOT,
        project,
        ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "runs"),
    )
    if source == "git":
        for arguments in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            run("git", *arguments.split(), cwd=project)
        package = f"git+{project.as_uri()}"
    else:
        run(sys.executable, "-m", "build", f"--{source}", "--no-isolation", cwd=project)
        (package,) = (project / "dist").iterdir()
    environment = os.environ | ({"CC": "no-such-compiler"} if core == "python" else {})
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-cache-dir",
        "--target",
        target,
        package,
        env=environment,
    )
    assert {path.name for path in target.iterdir()} == {
        "bin",
        "vecrt",
        f"vecrt-{vecrt.__version__}.dist-info",
    }
    assert (target / "vecrt/py.typed").exists()
    source = """
        import sys
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
        import vecrt.cli
        assert "target" in vecrt.__file__
        line = "bench CartPole-v1 --seconds 0.05 --num-envs 2 --no-policy --json"
        vecrt.cli.app(line.split(), standalone_mode=False)
        assert not {"torch", "ray"} & set(sys.modules)
    """
    assert json.loads(run_script(tmp_path, source, env={"PYTHONPATH": str(target)}))["core"] == core
