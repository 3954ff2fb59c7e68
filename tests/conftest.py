import os
import signal

import pytest
from hypothesis import HealthCheck, settings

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


@pytest.fixture(autouse=True)
def default_sigterm():
    """Ray leaves a handler behind, and workers outlive a SIGTERM that their caller handles."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture(params=[name for name in ("fork", "forkserver") if name in native.START_METHODS] or ["spawn"])
def context(request):
    return request.param
