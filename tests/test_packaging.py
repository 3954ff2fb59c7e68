import subprocess
import sys
import zipfile

from tests.checks import ROOT, run_script


def test_the_wheel_holds_only_vecrt_and_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        wheel.extractall(tmp_path)
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"vecrt"}
    assert "vecrt/py.typed" in names
    source = """
        import sys, vecrt.cli
        print(vecrt.__file__)
        vecrt.cli.app("bench CartPole-v1 --seconds 0.05 --num-envs 2".split(), standalone_mode=False)
        assert not {"torch", "ray"} & set(sys.modules)
    """
    out = run_script(tmp_path, source, env={"PYTHONPATH": ""})
    assert out.startswith(str(tmp_path)) and "Gymnasium Sync" in out
