"""A policy in a worker acts as it would in the caller, or it is refused."""

import enum
import functools
import importlib
import random
import sys
import textwrap
import threading

import numpy as np
import pytest
from gymnasium import spaces

import vecrt
from tests.checks import run_script
from tests.envs import Counter, Mortal, Sampler, box


@pytest.fixture
def envs():
    with vecrt.AsyncVectorEnv([lambda: Sampler(box(1), box(1))] * 2, num_workers=2) as envs:
        envs.reset(seed=0)
        yield envs


def actions_of(envs, policy):
    return set(envs.rollout(policy, 2).actions.ravel().tolist())


AGENT = """
    import functools
    import threading

    import numpy as np

    import vecrt
    from lab import config

    weights = np.zeros(1)
    lock = threading.Lock()

    def full(observations, value):
        return np.full((len(observations), 1), value)

    def by_global(observations):
        return full(observations, weights[0])

    def by_default(observations, own=weights):
        return full(observations, own[0])

    def by_module(observations):
        return full(observations, config.gain)

    def by_lookup(observations):
        return full(observations, getattr(config, "ga" + "in"))

    def by_late_import(observations):
        from .config import gain
        return full(observations, gain)

    def decorated(function):
        @functools.wraps(function)
        def wrapper(*arguments):
            return function(*arguments)
        return wrapper

    @decorated
    def by_decorator(observations):
        return full(observations, weights[0])

    def by_globals(observations):
        return full(observations, globals()["weights"][0])

    @functools.singledispatch
    def by_dispatch(observations):
        return full(observations, weights[0])

    @functools.lru_cache
    def load():
        return weights[0]

    def by_cache(observations):
        return full(observations, load())

    class Base:
        gain = 0

        @property
        def value(self):
            return self.gain * weights[0] ** 0

        def train(self):  # It cannot be pickled, and the policy never calls it.
            with lock:
                pass

    class ByClass(Base, vecrt.Policy):
        def act(self, observations, context):
            return full(observations, self.value)

    by_class = ByClass()

    def needs_lock(observations):
        Base().train()
"""


@pytest.fixture
def agent(tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/config.py").write_text("gain = 0")
    (tmp_path / "lab/agent.py").write_text(textwrap.dedent(AGENT))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("lab.agent")
    for name in ("lab", "lab.agent", "lab.config"):
        del sys.modules[name]


def test_it_reads_what_an_imported_module_has_now(agent, context):
    names = [name for name in vars(agent) if name.startswith("by_")]
    with vecrt.AsyncVectorEnv([lambda: Sampler(box(1), box(1))], context=context) as envs:
        envs.reset()
        for value in (1, 2):
            agent.weights[0] = agent.config.gain = agent.Base.gain = value
            found = {name: actions_of(envs, getattr(agent, name)) for name in names}
            assert found == dict.fromkeys(names, {value})
            assert len(names) == 10


def test_what_the_caller_has_deleted_is_gone(agent):
    agent.ByClass.gain = 5
    with vecrt.AsyncVectorEnv([lambda: Sampler(box(1), box(1))]) as envs:
        envs.reset()
        del agent.ByClass.gain
        assert actions_of(envs, agent.by_class) == {0}


def test_what_cannot_be_carried_is_an_error_where_it_is_read(agent, envs):
    with pytest.raises(TypeError, match="policy` cannot be pickled.*lab.agent.lock"):
        envs.rollout(lambda observations: agent.lock, 1)
    lock = threading.Lock()
    with pytest.raises(TypeError, match="policy` cannot be pickled"):
        envs.rollout(lambda observations: lock, 1)
    with pytest.raises(TypeError, match="holds the AsyncVectorEnv itself"):
        envs.rollout(lambda observations: envs.single_action_space.sample(), 1)
    agent.load()
    with pytest.raises(TypeError, match="the cache of load"):
        envs.rollout(agent.by_cache, 1)
    with pytest.raises(TypeError, match="reads Base.train, which cannot be pickled"):
        envs.rollout(agent.needs_lock, 1)


def test_it_reads_what_a_scripts_class_and_globals_have_now(tmp_path):
    source = """
        import numpy as np, vecrt
        offset = 0
        class Agent:
            gain = 0.25
            def __call__(self, observations):
                return np.full((len(observations), 1), self.gain + offset)
        with vecrt.make_vec("Pendulum-v1", 2) as envs:
            envs.reset()
            assert envs.rollout(Agent(), 1).actions.mean() == 0.25
            Agent.gain = 0.5
            assert envs.rollout(Agent(), 1).actions.mean() == 0.5
            offset = 1
            assert envs.rollout(Agent(), 1).actions.mean() == 1.5
    """
    assert run_script(tmp_path, source) == ""


class Gear(enum.Enum):
    LOW = 0


class Geared(Counter):
    gear = Gear.LOW


def test_the_envs_keep_their_own_view_of_a_class_that_the_policy_reads(monkeypatch):
    def policy(observations):
        extras = {"gain": [Geared.gain], "is_same": [Geared().gear is Gear.LOW]}
        return vecrt.Decision([0], extras=extras)

    with vecrt.AsyncVectorEnv([Geared]) as envs:
        envs.reset()
        monkeypatch.setattr(Counter, "gain", 5.0)
        rollout = envs.rollout(policy, 2)
    assert rollout.extras["gain"].tolist() == [[5], [5]]
    assert rollout.rewards.tolist() == [[1], [1]]
    assert rollout.extras["is_same"].all()


MODULE_RNG = np.random.default_rng(0)
DRAWS = {
    "module's": lambda observations: MODULE_RNG.random((len(observations), 1)),
    "global": lambda observations: np.random.random((len(observations), 1)),
    "RandomState": functools.partial(lambda rng, _: [[rng.rand()]], np.random.RandomState(0)),
    "Random": functools.partial(lambda rng, _: [[rng.random()]], random.Random(0)),
    "space": functools.partial(lambda space, _: space.sample(), spaces.Box(0, 1, (1, 1), np.float64)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_noise_differs_between_workers_calls_and_restarts(name, tmp_path):
    make = functools.partial(Sampler, box(1), box(1))
    fns = [make, lambda: Mortal(make(), tmp_path / "died", 3)]
    with vecrt.AsyncVectorEnv(fns, num_workers=2, max_restarts=1) as envs:
        envs.reset(seed=0)
        drawn = np.ravel([envs.rollout(DRAWS[name], 8).actions for _ in range(2)])
        assert len(set(drawn)) == 32
        assert envs.stats()[1].restarts == 1


def test_a_seeded_generator_gives_the_same_noise_again(envs):
    def noise():
        rng = np.random.default_rng(3)
        return actions_of(envs, lambda observations: rng.random((1, 1)))

    assert noise() == noise()


class Queue:
    def __init__(self):
        self.planned = []

    def __call__(self, observations):
        self.planned = self.planned or [0.1, 0.2, 0.3]
        return np.full((len(observations), 1), self.planned.pop())


class Difference:
    last = 0

    def __call__(self, observations):
        actions = observations - self.last
        self.last = observations
        return actions


class Anchor:
    first = None

    def __call__(self, observations):
        if self.first is None:
            self.first = observations
        return self.first


class Schedule(vecrt.Policy):
    calls = 0

    def act(self, observations, context):
        Schedule.calls += 1
        return observations * (Schedule.calls > 10**6)


CALLS = 0


def counting_in_a_global():
    def policy(observations):
        global CALLS
        CALLS += 1
        return observations

    return policy


def counting_in_a_closure():
    seen = []
    return lambda observations: seen.append(1) or observations


@pytest.mark.parametrize(
    "kind", [Queue, Difference, Anchor, Schedule, counting_in_a_global, counting_in_a_closure]
)
def test_a_policy_that_remembers_in_itself_is_refused_in_a_worker(kind, envs):
    with pytest.raises(RuntimeError, match="changed itself.*vecrt.Policy"):
        envs.rollout(kind(), 2)


def test_in_the_caller_such_a_policy_keeps_its_change(envs):
    queue = Queue()
    actions = [envs.rollout(queue, 2, where="caller").actions[:, 0, 0].tolist() for _ in range(2)]
    assert actions == [[0.3, 0.2], [0.1, 0.3]]


def test_a_policy_may_build_things_and_keep_scratch_values(envs):
    class Lazy:
        table = None

        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __call__(self, observations):
            if self.table is None:
                self.table = np.arange(3.0)
            self.noise = self.rng.random(observations.shape) + np.random.random()
            return self.table[2] + self.noise

    assert min(actions_of(envs, Lazy())) > 2
