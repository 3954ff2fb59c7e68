"""The environment that Ray gives an actor, and what of it is the user's."""

import contextlib
import os
from collections.abc import Iterator

import psutil
import ray

_THREADS = "OMP_NUM_THREADS"


def uses_tls() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


def _has_ray_set_threads() -> bool:
    """Ray sets the variable where the user has not. `ray up` exports it too, together with another one."""
    if _THREADS in (ray.get_runtime_context().runtime_env.get("env_vars") or {}):
        return False
    is_from_ray_up = os.environ.get(_THREADS) == "1" and os.environ.get("PYTHONWARNINGS") == "ignore"
    return is_from_ray_up or _THREADS not in psutil.Process().environ()


@contextlib.contextmanager
def users_variables() -> Iterator[None]:
    """Hide Ray's number of math threads, so that workers divide the actor's cores."""
    hidden = os.environ.pop(_THREADS, None) if _has_ray_set_threads() else None
    try:
        yield
    finally:
        if hidden is not None:
            os.environ[_THREADS] = hidden
