"""Starting a worker process, without running the caller's script again."""

import contextlib
import os
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import multiprocess
import psutil
import threadpoolctl

from vecrt.system import descriptors
from vecrt.system import linux as system
from vecrt.system.descriptors import Descriptor
from vecrt.worker import life as worker
from vecrt.worker.factories import Factories

_THREADED_LIBRARIES = ("torch", "jax", "tensorflow", "ray")
_main_lock = threading.Lock()


def default_start_method() -> str:
    """Fork, as Gymnasium does, when that cannot deadlock; else start clean from a fork server."""
    if not system.is_linux():
        return "spawn"
    if threading.active_count() > 1 or any(name in sys.modules for name in _THREADED_LIBRARIES):
        return "forkserver"
    threads = psutil.Process().num_threads()
    if threads > 1:
        # OpenBLAS stops its threads before a fork. Any other thread may hold a lock.
        pools = [pool for pool in threadpoolctl.threadpool_info() if pool["num_threads"] > 1]
        if any(pool["internal_api"] != "openblas" for pool in pools):
            return "forkserver"
        threads -= sum(pool["num_threads"] - 1 for pool in pools)
    return "fork" if threads <= 1 else "forkserver"


def launch(
    method: str,
    span: range,
    board_envs: range,
    factories: Factories,
    channel: worker.Channel,
    threads: int,
    home: int | None,
    daemon: bool,
) -> Any:
    """Return the started `multiprocess.Process`."""
    context = multiprocess.get_context(method)
    streams = {}
    if method == "forkserver":
        context.set_forkserver_preload([worker.__name__])
        for fd in (1, 2):
            with contextlib.suppress(OSError):
                streams[fd] = Descriptor(os.dup(fd))
    with contextlib.suppress(TypeError) if method == "fork" else contextlib.nullcontext():
        factories.prepare()
    surroundings = worker.Surroundings(dict(os.environ), system.affinity(), streams, threads, home)
    process = context.Process(
        target=worker.main,
        args=(span, board_envs, factories, channel, surroundings),
        name=f"vecrt-worker-{span.start}",
        daemon=daemon,
    )
    kept = [*channel.orders.ends, *channel.replies.ends, *channel[2:]]
    with descriptors.inherited(kept), contextlib.nullcontext() if method == "fork" else _hidden_main():
        process.start()
    return process


@contextlib.contextmanager
def _hidden_main() -> Iterator[None]:
    """`multiprocess` tells a clean child to run whatever `__main__` is, and offers no way to decline."""
    with _main_lock:
        main = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main
