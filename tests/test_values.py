"""Awkward observations, infos, rewards and actions."""

import enum
import functools
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from gymnasium.vector import SyncVectorEnv

import vecrt
from tests.checks import assert_same
from tests.envs import GRAPH, Scripted, box, counters


def first_step(fns, **options):
    with vecrt.AsyncVectorEnv(fns, **options) as envs:
        envs.reset()
        return envs.step([0] * len(fns))


def infos_of(*infos, workers=2):
    return first_step([functools.partial(Scripted, info=info) for info in infos], num_workers=workers)[4]


def observed(space, values, **options):
    with vecrt.AsyncVectorEnv([lambda: Scripted(space, values)] * 2, **options) as envs:
        return [envs.reset()[0]] + [envs.step([0, 0])[0] for _ in values[1:]]


def graph(nodes, edges=0):
    features = np.arange(3 * nodes, dtype=np.float32).reshape(nodes, 3)
    links = np.arange(2 * edges, dtype=np.int32).reshape(edges, 2) % max(nodes, 1)
    return GraphInstance(features, np.ones((edges, 2), np.float32), links)


def test_text_and_one_of_arrive_as_sent():
    assert observed(spaces.Text(9), ["hello", "é水", ""]) == [("hello",) * 2, ("é水",) * 2, ("",) * 2]
    values = [(np.int64(0), np.int64(1)), (np.int64(1), np.ones(2, np.float32))]
    assert_same(observed(spaces.OneOf([spaces.Discrete(2), box(2)]), values), [(v, v) for v in values])


@pytest.mark.parametrize("graphs", ["instances", "packed"])
def test_graphs_grow_and_shrink(graphs):
    values = [graph(10, 5)] * 100 + [graph(100_000, 300_000)] + [graph(10, 5)] * 20
    assert_same([batch[1] for batch in observed(GRAPH, values, graphs=graphs)], values)


@pytest.mark.parametrize("graphs", ["instances", "packed"])
def test_every_spelling_of_an_empty_graph(graphs):
    nodes = np.ones((2, 3), np.float32)
    values = [
        GraphInstance(nodes, None, None),
        graph(2),
        GraphInstance(nodes, np.zeros(0, np.float32), np.zeros(0, np.int64)),
        graph(0),
        GraphInstance(nodes, np.ones((1, 2), np.float32), np.array([[0, 1]], np.int64)),
    ]
    assert_same([batch[1] for batch in observed(GRAPH, values, graphs=graphs)], values)
    bare = GraphInstance(nodes, None, np.array([[1, 0]], np.int32))
    assert_same(observed(spaces.Graph(box(3), None), [bare], graphs=graphs)[0][1], bare)


@pytest.mark.parametrize("graphs", ["instances", "packed"])
def test_dict_node_features(graphs):
    space = spaces.Graph(box(1), None)
    space.node_space = spaces.Dict(kind=spaces.Discrete(3), place=box(2))  # Older Gymnasium refuses it.
    value = GraphInstance({"kind": np.array([0, 2]), "place": np.ones((2, 2), np.float32)}, None, None)
    assert_same(observed(space, [value], graphs=graphs)[0][1], value)


class Refilling(gymnasium.Env):
    observation_space = box(1)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.array = np.zeros(1, np.float32)
        self.info = {}

    def reset(self, *, seed=None, options=None):
        self.array[:] = 0
        self.info.update(phase="reset", array=self.array)
        return self.array, self.info

    def step(self, action):
        self.array[:] = 1
        self.info["phase"] = "step"
        return self.array, 0.0, True, False, self.info


def test_final_values_are_from_before_the_reset():
    observations, *_, infos = first_step([Refilling] * 3, autoreset_mode="SameStep")
    assert observations.tolist() == infos["array"].tolist() == [[0]] * 3
    assert (
        [final.tolist() for final in infos["final_obs"]] == infos["final_info"]["array"].tolist() == [[1]] * 3
    )
    assert infos["phase"][0] == "reset"
    assert infos["final_info"]["phase"][0] == "step"


def test_values_are_cast_as_sync_casts_them():
    space = spaces.Dict(a=box(2, dtype=np.int64), b=spaces.MultiBinary(2), c=box(2), d=box(2))
    value = {
        "d": [1, 0.5],
        "c": np.array([0.1, 0.2]),
        "b": np.array([True, False]),
        "a": np.ones(2, np.int32),
    }
    assert_same(observed(space, [value])[0], SyncVectorEnv([lambda: Scripted(space, [value])] * 2).reset()[0])


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        ({"a": np.zeros(1), "b": 0}, ValueError, r"\['a'\]: expected shape \(4,\), got shape \(1,\)"),
        ({"a": 0.0, "b": 0}, ValueError, r"\['a'\]: expected shape \(4,\), got shape \(\)"),
        ({"a": np.zeros(4), "b": 1.5}, ValueError, r"\['b'\]: expected int64 values, got 1.5"),
        ({"a": np.zeros(4), "b": None}, TypeError, r"\['b'\]: expected int64 values"),
        ({"a": np.zeros(4)}, KeyError, r"\['b'\] is missing"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(value, kind, text):
    space = spaces.Dict(a=box(4), b=spaces.Discrete(2))
    good = {"a": np.zeros(4), "b": 0}
    with pytest.raises(kind, match=f"{text}.*env 1"):
        first_step([lambda: Scripted(space, [good]), lambda: Scripted(space, [good, value])])


def test_a_link_out_of_range_is_refused_when_packing():
    bad = graph(2, 1)._replace(edge_links=np.array([[0, 2]]))
    with pytest.raises(ValueError, match="expected node numbers below 2, got 2.*env 1"):
        first_step(
            [lambda: Scripted(GRAPH, [graph(2)]), lambda: Scripted(GRAPH, [graph(2), bad])], graphs="packed"
        )


@pytest.mark.parametrize("workers", [1, 2])
def test_infos_of_mixed_types_lose_nothing(workers):
    assert_same(infos_of({"x": 0}, {"x": 0.75}, workers=workers)["x"], np.array([0.0, 0.75]))
    assert_same(list(infos_of({"x": 1}, {"x": None}, workers=workers)["x"]), [1, None])
    assert_same(list(infos_of({"x": 1}, {"x": 2**70}, workers=workers)["x"]), [1, 2**70])
    arrays = [np.arange(3), np.arange(1)]
    assert_same(list(infos_of(*({"x": array} for array in arrays), workers=workers)["x"]), arrays)


class Key(enum.Enum):
    SPEED = 1


@pytest.mark.parametrize(
    "infos",
    [
        [{"a": {"b": {"c": 1.5}}}, {}, {"a": {"d": "text"}}],
        [{Key.SPEED: 1.0}, {}, {Key.SPEED: 2.0}],
        [{"a": np.ones(2), "b": 1}, {"a": [2.0, 3.0], "b": enum.IntEnum("Gear", "LOW HIGH").HIGH}],
        [{"graph": graph(3, 2)}, {"flag": np.True_}, {"small": np.float16(1), "list": [1, 2]}],
        [{"heavy": np.ones(20_000_000, np.uint8)}] * 2,
    ],
    ids=["nested", "enum", "alike", "objects", "heavy"],
)
def test_infos_have_gymnasiums_layout(infos):
    sync = SyncVectorEnv([functools.partial(Scripted, info=info) for info in infos])
    sync.reset()
    assert_same(infos_of(*infos), sync.step([0] * len(infos))[4])


def test_rewards_become_float64():
    rewards = [1, np.float32(0.5), np.array([2.0]), np.array(3), True]
    fns = [functools.partial(Scripted, reward=reward) for reward in rewards]
    assert_same(first_step(fns)[1], np.array([1, 0.5, 2, 3, 1]))
    with pytest.raises(TypeError, match="reward: expected one number.*env 0"):
        first_step([lambda: Scripted(reward=np.ones(2))])


class Keeping(Scripted):
    action_space = box(2)

    def __init__(self):
        super().__init__()
        self.kept = []

    def step(self, action):
        self.kept.append(action)
        action[0] += 1
        return super().step(action)


def test_an_env_may_keep_and_edit_its_action():
    batches = [np.full((2, 2), 0.1), np.full((2, 2), 0.2, np.float32), [[0.3, 0.3], [0.4, 0.4]]]
    with vecrt.AsyncVectorEnv([Keeping] * 2) as envs:
        envs.reset()
        for batch in batches:
            envs.step(batch)
        expected = [np.array([1.1, 0.1]), np.array([1.2, 0.2], np.float32), [1.4, 0.4]]
        assert_same(envs.get_attr("kept")[1], expected)
    assert batches[0][1, 0] == 0.1


def test_actions_may_be_a_tensor():
    torch = pytest.importorskip("torch")
    with vecrt.AsyncVectorEnv([Keeping] * 2) as envs:
        envs.reset()
        envs.step(torch.ones(2, 2, requires_grad=True))
        envs.step(torch.ones(2, 2, dtype=torch.bfloat16))
        envs.step([torch.ones(2), torch.ones(2)])
        assert_same(envs.get_attr("kept")[1], [np.float32([2, 1])] * 3)


@pytest.mark.parametrize("actions", [[0], np.zeros(3, int), 0])
def test_a_wrong_number_of_actions_sends_nothing(actions):
    with vecrt.AsyncVectorEnv(counters(2)) as envs:
        envs.reset()
        with pytest.raises((ValueError, TypeError), match="expected"):
            envs.step(actions)
        assert envs.step([0, 0])[0][:, 2].tolist() == [1, 1]


def test_a_reset_after_the_end_is_the_only_one():
    with vecrt.AsyncVectorEnv(counters(1, length=1)) as envs:
        envs.reset()
        assert envs.step([0])[2].all()
        envs.reset()
        assert envs.step([0])[0].tolist() == [[0, 1, 1]]


def test_a_masked_reset_leaves_the_other_envs_and_the_options_alone():
    with vecrt.AsyncVectorEnv(counters(3)) as envs:
        envs.reset()
        envs.step([0, 0, 0])
        options = {"reset_mask": np.array([False, True, False])}
        assert envs.reset(options=options)[0].tolist() == [[0, 0, 1], [1, 1, 0], [2, 0, 1]]
        assert list(options) == ["reset_mask"]


def test_an_unpicklable_attribute_fails_that_call_alone():
    def make():
        env = Scripted()
        env.lock = threading.Lock()
        return env

    with vecrt.AsyncVectorEnv([make] * 2) as envs:
        envs.reset()
        with pytest.raises(TypeError, match="pickle"):
            envs.get_attr("lock")
        assert envs.step([0, 0])[0].tolist() == [0, 0]


def test_a_step_with_empty_infos_pickles_nothing(monkeypatch):
    with vecrt.make_vec("CartPole-v1", 4, vector_kwargs={"num_workers": 0}) as envs:
        envs.reset(seed=0)
        for name in ("dumps", "dumps_reply", "loads"):
            monkeypatch.setattr(f"vecrt.batching.pickling.{name}", None)
        assert sum(envs.step(np.ones(4, int))[2].sum() for _ in range(30)) > 0
