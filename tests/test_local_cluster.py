"""What `local_cluster` touches and leaves behind, and the errors when there is no cluster."""

import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import typer
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

import vecrt
import vecrt.cli
from tests.checks import ROOT, assert_all_end, run_script, slow, start_script
from tests.envs import counters
from vecrt.cluster import RayVectorEnv

SCRIPT = """
import sys, gymnasium, psutil, vecrt
with vecrt.cluster.local_cluster(nodes=1, dashboard=True):
    with vecrt.cluster.RayVectorEnv([lambda: gymnasium.make("CartPole-v1")]) as envs:
        envs.reset()
        print(*[child.pid for child in psutil.Process().children(recursive=True)], flush=True)
        sys.stdin.read()
"""


@slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_it_keeps_to_loopback_and_ends_its_processes(tmp_path):
    trace = tmp_path / "trace"
    command = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-s0", "-o", trace]
    done = subprocess.run([*command, sys.executable, "-c", SCRIPT], input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    calls = re.findall(r'(\w+)\(.*htons\((\d+)\).*(?:inet_addr\(|AF_INET6, )"(.*?)"', trace.read_text())
    assert {call for call, _, _ in calls} >= {"connect", "bind"}
    assert "53" not in {port for _, port, _ in calls}  # A name lookup would go to a resolver.
    lines = [line for line in trace.read_text().splitlines() if "sin_port" in line or "sin6_port" in line]
    assert len(lines) == len(calls)
    assert {address for _, _, address in calls} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert_all_end([int(pid) for pid in done.stdout.split()])


@slow
def test_it_ends_when_its_owner_is_killed(tmp_path):
    script = start_script(tmp_path, SCRIPT.replace(", dashboard=True", ""), stdin=subprocess.PIPE)
    try:
        assert script.stdout.readline()
        pids = [child.pid for child in psutil.Process(script.pid).children(recursive=True)]
    finally:
        script.kill()
    assert_all_end(pids, 15)
    script.communicate()


def test_no_cluster_is_an_error_that_says_what_to_do(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(ConnectionError, match="RAY_ADDRESS.*local_cluster"):
        RayVectorEnv(counters(1))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(ConnectionError, match="no Ray cluster answers"):
            RayVectorEnv(counters(1))


def test_no_ray_is_an_error_that_says_what_to_install(tmp_path):
    source = """
    import sys, vecrt
    sys.modules["ray"] = None
    try:
        vecrt.cluster.RayVectorEnv
    except ModuleNotFoundError as error:
        print(error)
    """
    assert "pip install '.[ray]'" in run_script(tmp_path, source)


def test_the_cluster_file_fits_rays_schema():
    config = yaml.safe_load((ROOT / "workers" / "cluster.yaml").read_text())
    prepared = prepare_config(config)
    validate_config(prepared)
    assert "ssh_private_key" in prepared["auth"]  # Only then does `ray up` give the head a key.
    assert not [
        line for key in prepared if key.endswith("commands") for line in prepared[key] if "ray stop" in line
    ]


def test_the_kuberay_job_has_valid_pods_and_room_for_its_actors():
    job = yaml.safe_load((ROOT / "workers" / "rayjob.yaml").read_text())["spec"]
    head, (workers,) = job["rayClusterSpec"]["headGroupSpec"], job["rayClusterSpec"]["workerGroupSpecs"]
    for group in (head, workers):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}, **group["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.utils.latest_version(), strict=True)
    command = typer.main.get_command(vecrt.cli.app).commands["train"]
    flags = command.make_context("train", job["entrypoint"].split()[2:]).params
    cpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"]
    assert (flags["num_actors"], flags["cpus_per_actor"]) == (workers["replicas"], int(cpus))


@pytest.mark.parametrize(("arguments", "message"), [([], "usage"), (["head", "127.0.0.1"], "get-auth-token")])
def test_the_start_script_refuses_before_it_starts_anything(arguments, message, tmp_path):
    command = [shutil.which("bash"), ROOT / "workers" / "start.sh", *arguments]
    # Without a PATH it could not start Ray even if the check failed.
    done = subprocess.run(command, env={"HOME": str(tmp_path), "PATH": ""}, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr


@slow
def test_its_runtime_env_may_name_a_local_folder(tmp_path):
    (tmp_path / "greeting.txt").write_text("hello")
    with vecrt.cluster.local_cluster(nodes=1, runtime_env={"working_dir": str(tmp_path)}):
        with vecrt.cluster.RayVectorEnv(counters(1)) as envs:
            assert envs.apply(lambda env: Path("greeting.txt").read_text()) == ("hello",)
