"""A Ray cluster of several nodes on this machine, kept to loopback."""

import contextlib
import json
import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import ray
from ray._private import ray_constants
from ray.cluster_utils import reset_auth_token_state

from vecrt.supervisor.checks import check_count


class LocalCluster:
    """What `local_cluster` yields.

    Attributes:
        address: The head's, for `ray.init` or `--ray` in other processes.
        dashboard_url: For `ray job submit --address`, if the dashboard was asked for.
        nodes: The ids of the worker nodes that are alive, oldest first.
    """

    def __init__(self, keeper: "subprocess.Popen[str]", dashboard: bool) -> None:
        self._keeper = keeper
        head = self._ask("head", dashboard)
        self.address: str = head["address"]
        self.dashboard_url: str | None = f"http://{head['dashboard']}" if dashboard else None
        self.nodes: list[str] = []

    def add_node(self, cpus: int = 1, resources: dict[str, float] | None = None) -> str:
        """Start a worker node, and return its id."""
        check_count("cpus", cpus, 1, optional=False)
        self.nodes.append(self._ask("add", cpus, resources))
        return self.nodes[-1]

    def kill_node(self, node: str | None = None) -> None:
        """Kill a worker node's processes without warning; by default the newest node's."""
        node = node or next(reversed(self.nodes), None)
        if node not in self.nodes:
            raise ValueError(f"there is no worker node {node!r}; there are {self.nodes}")
        self.nodes.remove(node)
        self._ask("kill", node)

    def _ask(self, *request: Any) -> Any:
        assert self._keeper.stdin and self._keeper.stdout
        print(json.dumps(request), file=self._keeper.stdin, flush=True)
        answer = json.loads(self._keeper.stdout.readline() or '{"error": "its process has ended"}')
        if "error" in answer:
            raise RuntimeError(f"the local Ray cluster failed: {answer['error']}")
        return answer["value"]


@contextlib.contextmanager
def local_cluster(
    nodes: int = 2,
    *,
    cpus_per_node: int = 1,
    dashboard: bool = False,
    runtime_env: dict[str, Any] | None = None,
) -> Iterator[LocalCluster]:
    """Start a head with no CPUs and `nodes` worker nodes, and connect to them.

    They send no usage reports, look up no cloud metadata, and let in only who has the token, which is in
    `RAY_AUTH_TOKEN` meanwhile. At the end, or when this process is killed, their processes and files go.
    `runtime_env` is that of `ray.init`.
    """
    check_count("nodes", nodes, 0, optional=False)
    check_count("cpus_per_node", cpus_per_node, 1, optional=False)
    if ray.is_initialized():
        raise RuntimeError(
            "this process is connected to a Ray cluster already: use that, or call ray.shutdown()"
        )
    with _private_settings(), _keeper() as keeper:
        try:
            cluster = LocalCluster(keeper, dashboard)
            # To the head, which is never killed.
            ray.init(cluster.address, logging_level=logging.WARNING, runtime_env=runtime_env)
            for _ in range(nodes):
                cluster.add_node(cpus_per_node)
            yield cluster
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _private_settings() -> Iterator[None]:
    """For this process and its children, while the cluster lives."""
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray takes 127.0.0.1 to mean the outward address.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # A head reports even that reports are off.
        "RAY_AUTH_MODE": "token",  # Loopback alone would let in the machine's other users.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    # Ray has read these variables on import.
    outward, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    reset_auth_token_state()
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        ray_constants.ENABLE_RAY_CLUSTER = outward
        reset_auth_token_state()


@contextlib.contextmanager
def _keeper() -> Iterator["subprocess.Popen[str]"]:
    folder = tempfile.mkdtemp(prefix="vecrt", dir="/tmp")  # Short, since a socket's path has 103 bytes.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {**os.environ, "RAY_TMPDIR": folder, "PYTHONPATH": path}
    environment.pop("RAY_ADDRESS", None)
    with subprocess.Popen(
        [sys.executable, "-m", "vecrt.cluster.keeper", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
        start_new_session=True,  # It misses Ctrl-C, so that a run can still be saved.
    ) as keeper:
        try:
            yield keeper
        finally:
            # An empty line ends it. Closing the pipe is not enough, since a forked child may hold it.
            with contextlib.suppress(BrokenPipeError):
                print(file=keeper.stdin, flush=True)
