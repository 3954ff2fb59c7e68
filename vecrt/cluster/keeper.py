"""The process that starts and owns the nodes of a `local_cluster`.

It reads one JSON request a line, and ends its nodes at an empty line or when its input closes:
so also when the caller is killed.
"""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from ray.cluster_utils import Cluster

from vecrt.worker.life import end_processes

# A killed node is noticed in seconds. A busy one still has Ray's default time for each answer.
_HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
_STORE_BYTES = 1 << 30  # At most; pages are only taken as objects need them.


class Keeper:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cluster = Cluster(shutdown_at_exit=False)
        self._processes: dict[str, set[psutil.Process]] = {}

    def head(self, dashboard: bool) -> dict[str, Any]:
        # A head that finds this file in its home does not ask cloud metadata addresses for its provider.
        (self._folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with mock.patch.dict(os.environ, HOME=str(self._folder)):
            node = self._add(
                num_cpus=0, include_dashboard=dashboard, dashboard_port=0, _system_config=_HEALTH_CHECKS
            )
        return {"address": node.gcs_address, "dashboard": node.webui_url}

    def add(self, cpus: int, resources: dict[str, float] | None) -> str:
        before = set(psutil.Process().children())
        node = self._add(num_cpus=cpus, resources=resources)
        self._processes[node.node_id] = set(psutil.Process().children()) - before
        return node.node_id

    def _add(self, **arguments: Any) -> Any:
        size = min(_STORE_BYTES, psutil.virtual_memory().available // 16)
        # Nodes that shared this folder would delete each other's copy of a job's working directory.
        # The head keeps the usual name, which `ray.init` uses for what it uploads.
        if nodes := self._cluster.list_all_nodes():
            arguments["runtime_env_dir_name"] = f"runtime_resources_{len(nodes)}"
        arguments["dashboard_agent_listen_port"] = 0  # Another local cluster may have the usual one.
        return self._cluster.add_node(node_ip_address="127.0.0.1", object_store_memory=size, **arguments)

    def kill(self, node: str) -> None:
        _end(list(self._processes.pop(node)))


def _end(roots: list[psutil.Process]) -> None:
    doomed = [each for root in roots if root.is_running() for each in (root, *root.children(recursive=True))]
    end_processes(doomed)
    psutil.wait_procs(roots, timeout=3)


def main(folder: Path) -> None:
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        keeper = Keeper(folder)
        for line in itertools.takewhile(str.strip, requests):
            method, *arguments = json.loads(line)
            try:
                answer = {"value": getattr(keeper, method)(*arguments)}
            except Exception as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(answer), file=answers, flush=True)
    finally:
        _end(psutil.Process().children())
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
