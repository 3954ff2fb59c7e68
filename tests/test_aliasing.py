"""Envs whose state has random aliasing go on after a restore as one that was never touched."""

import collections
import enum
import functools
import operator
import weakref

import gymnasium
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import vecrt
from tests.checks import assert_same, extra


class Colour(enum.Enum):
    RED, GREEN = range(2)


class Tile:
    def __init__(self, cost):
        self.cost = cost


WALL, UNSET, UP = Tile(3), object(), (0, 1)
TILES = {"floor": [Tile(1), Tile(2)]}


@functools.lru_cache
def tile(cost):
    return Tile(cost)


class Attributes(dict):
    def __init__(self):
        super().__init__(count=0.0)
        self.__dict__ = self


class Metres(np.ndarray):
    pass


COSTS = np.arange(12.0).reshape(3, 4)


def constants():
    return [WALL, UNSET, UP, TILES["floor"][1], Colour.GREEN, constants, Tile, tile(5), np.nan, COSTS]


class Holder:
    __slots__ = ("held",)


def counters():
    """Two functions that share a variable."""
    count = 0

    def add():
        nonlocal count
        count += 1
        return count

    return add, lambda: count


def make_parts(kind, earlier, number, layer):
    """New parts of a state, many of which refer to an `earlier` one."""
    arrays = [part for part in earlier if isinstance(part, np.ndarray) and part.flags.writeable and part.ndim]
    array = arrays[number % len(arrays)]
    other = earlier[number % len(earlier)]
    holder = Holder()
    holder.held = other
    box, rows = Tile(0), np.zeros(2, [("x", float)])
    box.count = 0.0
    makers = {
        "array": lambda: [np.arange(24.0).reshape(2, 3, 4).transpose(np.roll([0, 2, 1], number)).copy("K")],
        "slice": lambda: [array[number % 2 :: 2] if len(array) > 1 else array[:]],
        "reversed": lambda: [array[::-1].T],
        "element": lambda: [array[0, ...]],
        "broadcast": lambda: [np.broadcast_to(array, (2, *array.shape))],
        "bytes": lambda: [np.frombuffer(buffer := bytearray(32)), np.frombuffer(buffer)[1:]],
        "objects": lambda: [cells := np.array([1.0, 2.0, 3.0], object), cells[1:]],
        "second name": lambda: [other],
        "list": lambda: [[0.0]],
        "deque": lambda: [collections.deque([0.0], maxlen=2)],
        "dict": lambda: [table := {"count": 0.0}, table.values()],
        "attributes": lambda: [both := Attributes(), lambda: both.count],
        "variables": lambda: [vars(box), lambda: box.count],
        "record": lambda: [rows["x"], functools.partial(operator.getitem, rows[1], "x")],
        "subclass": lambda: [array.view(Metres)],
        "proxy": lambda: [
            vars(box),
            functools.partial(getattr, weakref.proxy(box), "count"),
            lambda: box.cost,
        ],
        "holder": lambda: [holder],
        "constant": lambda: [constants()[number % 9]],
        "view of a constant": lambda: [np.broadcast_to(COSTS[number % 3], 4)],
        "closures": counters,
        "reader": lambda: [lambda: read(other)],
        "method": lambda: [layer.count, functools.partial(read, other)],
        "generator": lambda: [generator := np.random.default_rng(number), generator.random],
    }
    return list(makers[kind]())


KINDS = (
    "array, slice, reversed, element, broadcast, bytes, objects, list, deque, dict, holder, constant, "
    "closures, attributes, variables, record, subclass, proxy, second name, view of a constant, reader, "
    "method, generator"
).split(", ")


def change(part, amount):
    if isinstance(part, np.ndarray) and part.flags.writeable:
        part += amount
    elif isinstance(part, list | collections.deque):
        part.append(amount)
    elif isinstance(part, dict):
        part["count"] += amount
    elif isinstance(part, Holder):
        change(part.held, amount)


def read(part):
    for position, constant in enumerate(constants()):
        if part is constant:
            return 1000.0 * position
    if isinstance(part, np.ndarray):
        return float(part.sum() + 1e6 * np.shares_memory(part, COSTS) + part.flags.writeable)
    if isinstance(part, Holder):
        return read(part.held)
    if isinstance(part, np.random.Generator):
        return part.random()
    return part() if callable(part) else sum(part.values() if isinstance(part, dict) else part)


class Tangle:
    steps = 0

    def count(self):
        return self.steps

    def grow(self, recipe, below):
        self.parts = []
        for kind, number in recipe:
            self.parts += make_parts(kind, below + self.parts, number, self)

    def move(self, action):
        self.steps += 1
        for part in self.parts:
            change(part, 1.0 + action)
        return np.array([read(part) for part in self.parts], float)


class Core(Tangle, gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, recipe):
        self.state = np.zeros((4, 2))
        self.grow(recipe, [self.state])

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(self.state.sum()), False, False, {"core": self.move(action)}


class Shell(Tangle, gymnasium.Wrapper):
    def __init__(self, inner, outer):
        gymnasium.Wrapper.__init__(self, Core(inner))
        self.grow(outer, [self.env.state, *self.env.parts])
        self.env.shell = self

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | {"shell": self.env.shell.move(action)}


recipes = st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 20)), min_size=3, max_size=12)


@extra
@settings(max_examples=40)
@given(recipes, recipes, st.integers(0, 3))
def test_restores_keep_every_alias(inner, outer, before):
    make = functools.partial(Shell, inner, outer)
    untouched = make()
    expected = [untouched.step(step % 3) for step in range(before + 4)]

    # Env 1 shares the worker of env 0, and env 2 has another.
    with vecrt.AsyncVectorEnv([make] * 3, num_workers=2) as envs:
        envs.reset()
        for step in range(before):
            envs.step([step % 3, 2, 1])
        for start, source in (before, 0), (before + 2, 2):  # The second state is of an env that was restored.
            states = envs.snapshot([source])
            envs.step([2, 0, 1])
            envs.restore(states * 3)
            for step in (start, start + 1):
                _, rewards, _, _, infos = envs.step([step % 3] * 3)
                assert rewards.tolist() == [expected[step][1]] * 3
                for name, values in expected[step][4].items():
                    assert_same(infos[name], np.array([values] * 3), name)
