import functools
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

import vecrt
from tests.checks import tiers
from tests.waiting import building
from vecrt.system import native

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=HealthCheck,
)
settings.load_profile("quick")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# A shell starts background jobs with SIGINT ignored, which the scripts that get a Ctrl-C would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def has_gpu():
    """In another process: asking starts CUDA's driver, which the workers of later tests would inherit."""
    check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", check], capture_output=True).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def default_sigterm():
    """Ray leaves a handler behind, and workers outlive a SIGTERM that their caller handles."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture
def one_torch_thread():
    """While other tests have the other cores, torch's threads wait for each other most of the time."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=[name for name in ("fork", "forkserver") if name in native.START_METHODS] or ["spawn"])
def context(request):
    return request.param


@pytest.fixture(params=tiers(["turns", "threads", "async"], "turns"))
def way(request):
    """How the envs of a worker wait."""
    return request.param


@pytest.fixture
def make_envs(way):
    return building(vecrt.AsyncVectorEnv, way)


@pytest.fixture
def make_pool(way):
    return building(vecrt.Pool, way)


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not is_repeat(item)]
    for item in items:
        if item.get_closest_marker("long"):
            item.add_marker("slow")
    mark_later_cases_as_extra(items)


def is_repeat(item):
    """A clean start of envs that wait at the same time adds little to what the others show."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    return given.get("context") == "forkserver" and given.get("way") in ("threads", "async")


def mark_later_cases_as_extra(items):
    """The quick tests have one case of each test function."""
    seen = set()
    for item in items:
        if item.get_closest_marker("slow") or item.get_closest_marker("extra"):
            continue
        test, _, _ = item.nodeid.partition("[")
        if test in seen:
            item.add_marker("extra")
        seen.add(test)
