"""Comparisons that several test modules share."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import vecrt
from vecrt.system import native
from vecrt.system.descriptors import Descriptor

ROOT = Path(__file__).parent.parent
IS_WINDOWS = sys.platform == "win32"


def assert_same(actual, expected, path="result"):
    """Equal in structure, type, dtype and value."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, tuple | list) or getattr(expected, "dtype", None) == np.dtype(object):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, f"{path}[{index}]")
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, path, strict=True)
    else:
        assert actual == expected, path


def assert_same_rollouts(actual, expected):
    for field in dataclasses.fields(expected):
        assert_same(*[listed(getattr(each, field.name)) for each in (actual, expected)], field.name)


def listed(value):
    if isinstance(value, dict | tuple):
        return {key: listed(value[key]) for key in (value if isinstance(value, dict) else range(len(value)))}
    return list(value) if isinstance(value, vecrt.GraphBatch) else value


def assert_matches_sync(envs, env_fns, steps=20, act=None):
    """Run `envs` beside `SyncVectorEnv`, through seeded, masked and plain resets, then close it."""
    mode = envs.metadata["autoreset_mode"]
    sync = SyncVectorEnv(env_fns, autoreset_mode=mode)
    with envs:
        assert envs.observation_space == sync.observation_space
        assert envs.action_space == sync.action_space
        sync.action_space.seed(1)
        pairs = [(envs.reset(seed=5), sync.reset(seed=5))]
        for step in range(steps):
            actions = act(pairs[-1][1][-1]) if act else sync.action_space.sample()
            pairs.append((envs.step(actions), sync.step(actions)))
            mask = pairs[-1][1][2] | pairs[-1][1][3]
            if mode is not AutoresetMode.DISABLED:
                mask = (np.arange(envs.num_envs) % 2 == 0) & (step == steps // 2)
            if mask.any():
                pairs.append([each.reset(options={"reset_mask": mask}) for each in (envs, sync)])
    sync.close()
    for step, (actual, expected) in enumerate(pairs):  # After the close, since results are the caller's.
        assert_same(actual, expected, f"call {step}")


def start_script(folder, source, *args, **kwargs):
    path = Path(folder) / "script.py"
    path.write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **kwargs.pop("env", {})}
    return subprocess.Popen(
        [sys.executable, str(path), *map(str, args)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        cwd=folder,
        **kwargs,
    )


def run_script(folder, source, *args, **kwargs):
    """Return the output of a script that must succeed with nothing on stderr."""
    script = start_script(folder, source, *args, **kwargs)
    try:
        out, err = script.communicate(timeout=120)
    finally:
        script.kill()
    assert (script.returncode, err) == (0, ""), out + err
    return out


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(pids, seconds=3.0):
    assert pids
    deadline = time.monotonic() + seconds
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not [pid for pid in pids if is_running(pid)]


@contextlib.contextmanager
def without_core():
    """In this process and in the workers that it forks."""
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("vecrt.") and getattr(module, "core", None):
                stack.enter_context(mock.patch.object(module, "core", None))
        yield


class Interrupt(BaseException):
    pass


def interrupted(function, line, kind=Interrupt):
    """Call `function`, and raise at the `line`th line that vecrt runs, as a signal's handler would.

    Returns whether it got that far.
    """
    left, owner, folder = [line], os.getpid(), str(ROOT / "vecrt")

    def trace(frame, event, _):
        # A handler's exception is dropped in a finalizer or a callback, so there it would test nothing.
        is_callback = frame.f_code.co_name in ("__del__", "_give_back", "_close_in_child")
        if os.getpid() != owner or is_callback or frame.f_code is Descriptor.__del__.__code__:
            return None
        if event == "line":
            left[0] -= 1
            if left[0] == -1:
                raise kind
        return trace if frame.f_code.co_filename.startswith(folder) else None

    sys.settrace(trace)
    try:
        function()
    except kind:
        return True
    finally:
        sys.settrace(None)
    return left[0] < 0


needs_fork = pytest.mark.skipif("fork" not in native.START_METHODS, reason="Windows has no fork")
needs_signals = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no POSIX signals")
needs_linux = pytest.mark.skipif(not native.HAS_FUTEX, reason="it relies on Linux's own calls")
slow = pytest.mark.slow
extra = pytest.mark.extra
long = pytest.mark.long
modes = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


def tiers(names, *quick):
    """Parameters, of which all but the quick ones are slow."""
    return [pytest.param(name, marks=() if name in quick else slow) for name in names]
