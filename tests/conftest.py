import os

import pytest
from hypothesis import HealthCheck, settings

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


@pytest.fixture(params=["fork", "forkserver"])
def context(request):
    return request.param
