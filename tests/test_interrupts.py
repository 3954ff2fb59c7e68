"""An exception at every line of a call, as from Ctrl-C or any signal's handler."""

import contextlib
import itertools

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecrt
from tests.checks import Interrupt, extra, interrupted, without_core
from tests.envs import counters, fault

IDLE = np.zeros(4, int)
MASK = np.array([True, False, False, True])


@pytest.fixture(params=["core", "python"])
def path(request):
    with without_core() if request.param == "python" else contextlib.nullcontext():
        yield


def assert_true(envs, observations):
    assert observations[:, 2].tolist() == list(envs.get_attr("t"))


@extra
@pytest.mark.parametrize(
    "call",
    [
        lambda envs: envs.step(IDLE),
        lambda envs: envs.reset(),
        lambda envs: envs.reset(options={"reset_mask": MASK}),
        lambda envs: envs.get_attr("t"),
    ],
    ids=["step", "reset", "masked", "call"],
)
def test_the_vector_env(path, call):
    with vecrt.AsyncVectorEnv(counters(4), num_workers=2) as envs:
        envs.reset()
        for line in itertools.count():
            envs.step(IDLE)
            if not interrupted(lambda: call(envs), line, (Interrupt, TimeoutError)[line % 2]):
                break
            with contextlib.suppress(ResetNeeded):
                assert_true(envs, envs.reset(options={"reset_mask": ~MASK})[0])
                assert_true(envs, envs.step(IDLE)[0])
            assert envs.reset()[0][:, 2].tolist() == [0] * 4
    assert line > 30


@extra
@pytest.mark.parametrize("call", ["send", "recv", "async_reset"])
def test_the_pool(path, call):
    with vecrt.Pool(counters(4), batch_size=3, num_workers=2) as pool:
        for line in itertools.count():
            pool.async_reset()
            ids = pool.recv(10)[4]["env_id"]
            if call == "recv":
                pool.send(IDLE[:3], ids)
            if not interrupted(
                lambda ids=ids: pool.send(IDLE[:3], ids) if call == "send" else getattr(pool, call)(), line
            ):
                break
            try:
                # With a timeout it would wait, if any other thread exists.
                observations, *_, infos = pool.recv()
                assert observations[:, 2].tolist() == list(pool.get_attr("t", infos["env_id"]))
            except (ResetNeeded, RuntimeError) as error:
                assert isinstance(error, ResetNeeded) or "could never be filled" in str(error)
            pool.async_reset()
            assert pool.recv(10)[0][:, 2].tolist() == [0] * 3
    assert line > 30


@extra
@pytest.mark.parametrize("stride", [37, pytest.param(11, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["raise", "kill"])
def test_in_the_middle_of_a_restart(kind, stride, monkeypatch):
    monkeypatch.setattr("vecrt.supervisor.restarts._FIRST_DELAY", 0)
    with vecrt.AsyncVectorEnv(counters(4), num_workers=2, max_restarts=10**6) as envs:
        envs.reset()
        for line in itertools.count(0, stride):
            if not interrupted(lambda: envs.step(fault(4, 1, kind)), line):
                break
            assert envs.reset()[0][:, 2].tolist() == [0] * 4
            assert envs.step(IDLE)[0][:, 2].tolist() == [1] * 4
    assert line > 100
