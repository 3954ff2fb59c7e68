import functools
import threading

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

import vecrt
from tests.checks import assert_matches_sync, extra, needs_fork, needs_linux, without_core
from tests.conformance import Conformance
from tests.envs import Sampler, Word
from tests.waiting import building
from vecrt.system import native


class Local(Conformance):
    options = {}
    way = "turns"

    @pytest.fixture
    def make(self):
        return building(vecrt.AsyncVectorEnv, self.way, **self.options)

    @pytest.fixture
    def make_pool(self):
        return building(vecrt.Pool, self.way, **self.options)


@extra
class TestInline(Local):
    options, isolates = {"num_workers": 0}, False


@needs_fork
class TestFork(Local):
    options = {"num_workers": 2, "context": "fork"}


@extra
class TestCleanStart(Local):
    options = {"num_workers": 3, "context": native.START_METHODS[-1]}
    space_names = ["all"]


@extra
class TestCallerSteps(Local):
    options, isolates, space_names = {"num_workers": 2, "caller_steps": True}, False, ["all"]


@extra
class TestOneEnvAWorkerInTurn(Local):
    options, space_names = {"num_workers": 5, "max_concurrency": 2}, ["all"]


@extra
class TestThreads(Local):
    options, space_names, way = {"num_workers": 2}, ["all", "box"], "threads"


@extra
class TestAsyncEnvs(Local):
    options, space_names, way = {"num_workers": 2}, ["all", "box"], "async"


@extra
class TestAsyncEnvsInTheCaller(Local):
    options, isolates, space_names, way = {"num_workers": 2, "caller_steps": True}, False, ["all"], "async"


@extra
@needs_fork
class TestWithoutCore(Local):
    options, space_names = {"num_workers": 2, "context": "fork"}, ["all", "box"]

    @pytest.fixture(autouse=True)
    def python_alone(self):
        with without_core():
            yield


@needs_linux
class TestInARealScript(Local):
    """With default arguments, in a caller that has used torch's threads, runs a thread and has patched a
    module.
    """

    space_names = ["all", "box"]

    @pytest.fixture(autouse=True)
    def caller(self, monkeypatch):
        torch = pytest.importorskip("torch")
        threads, step, stop = torch.get_num_threads(), Sampler.step, threading.Event()

        def patched(self, action):
            observation, reward, *rest = step(self, action)
            return observation, reward + float(torch.ones(300, 300).exp().amax()), *rest

        monkeypatch.setattr(Sampler, "step", patched)
        monkeypatch.setenv("OMP_NUM_THREADS", "2")  # The workers then keep torch's threads.
        torch.set_num_threads(2)
        torch.ones(600, 600).tanh()
        threading.Thread(target=stop.wait).start()
        yield
        stop.set()
        torch.set_num_threads(threads)


shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
dtypes = st.sampled_from([np.float16, np.float32, np.float64, np.int8, np.uint8, np.int64, np.bool_])
boxes = st.builds(lambda shape, dtype: spaces.Box(0, 1, shape, dtype), shapes, dtypes)
discretes = st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), st.integers(-3, 3))
leaves = st.one_of(
    boxes,
    discretes,
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
    st.builds(spaces.Text, st.integers(1, 5)),
    st.builds(spaces.Graph, boxes | discretes, st.none() | boxes | discretes),
    st.builds(Word),
)
nested_spaces = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=3)),
        st.builds(
            spaces.Dict, st.dictionaries(st.text("ab'\"\n", max_size=2), inner, min_size=1, max_size=3)
        ),
        st.builds(spaces.OneOf, st.lists(inner, min_size=1, max_size=3)),
        st.builds(spaces.Sequence, inner),
    ),
    max_leaves=6,
)


@extra
@given(nested_spaces, st.sampled_from(AutoresetMode), st.integers(0, 4))
def test_generated_spaces_equal_sync(space, mode, workers):
    fns = [functools.partial(Sampler, space)] * 4
    assert_matches_sync(vecrt.AsyncVectorEnv(fns, autoreset_mode=mode, num_workers=workers), fns, steps=8)
