import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from hypothesis import given
from hypothesis import strategies as st

import vecrt
from tests.checks import assert_same
from tests.envs import Scripted, box
from vecrt.batching.packing import GraphPacker

SPACE = spaces.Graph(box(1), box(1))
pack = GraphPacker(SPACE)


def graph(nodes, links):
    edges = np.arange(len(links), dtype=np.float32).reshape(-1, 1)
    return GraphInstance(
        np.array(nodes, np.float32).reshape(-1, 1), edges, np.array(links, np.int64).reshape(-1, 2)
    )


GRAPHS = [graph([1, 2], [[0, 1]]), graph([], []), graph([3, 4, 5], [[2, 0], [1, 2]])]


def test_packed_indices():
    with vecrt.AsyncVectorEnv([lambda g=g: Scripted(SPACE, [g]) for g in GRAPHS], graphs="packed") as envs:
        batch = envs.reset()[0]
    assert batch.nodes.tolist() == [[1], [2], [3], [4], [5]]
    assert batch.edges.tolist() == [[0], [0], [1]]
    assert batch.edge_links.tolist() == [[0, 1], [4, 2], [3, 4]]
    assert batch.node_offsets.tolist() == [0, 2, 2, 5]
    assert batch.edge_offsets.tolist() == [0, 1, 1, 3]
    assert_same(list(batch), GRAPHS)


def test_padding():
    padded = pack(GRAPHS).pad(7, 4)
    assert padded.nodes[:, 0].tolist() == [1, 2, 3, 4, 5, 0, 0]
    assert padded.edge_links.tolist() == [[0, 1], [4, 2], [3, 4], [6, 6]]
    assert padded.node_mask.tolist() == [True] * 5 + [False] * 2
    assert padded.edge_mask.tolist() == [True] * 3 + [False]
    assert padded.node_graph.tolist() == [0, 0, 2, 2, 2, 3, 3]
    with pytest.raises(ValueError, match="cannot pad"):
        pack(GRAPHS).pad(4, 4)


@pytest.mark.parametrize("link", [[0, 2], [-1, 0]])
def test_a_link_cannot_reach_into_another_graph(link):
    with pytest.raises(ValueError, match="node numbers below 2"):
        pack([graph([1, 2], [link]), GRAPHS[2]])


@st.composite
def graphs(draw):
    nodes = draw(st.lists(st.integers(0, 9), max_size=5))
    end = st.integers(0, max(0, len(nodes) - 1))
    return graph(nodes, draw(st.lists(st.tuples(end, end), max_size=6 if nodes else 0)))


@given(st.lists(graphs(), min_size=1, max_size=5), st.data())
def test_selecting_and_joining(instances, data):
    chosen = data.draw(st.lists(st.integers(0, len(instances) - 1), min_size=1))
    batch = pack(instances)
    joined = vecrt.GraphBatch.concatenate([batch[chosen], batch[1:]])
    assert_same(list(joined), [instances[index] for index in chosen] + instances[1:])


def test_to_pyg_equals_from_data_list():
    data = pytest.importorskip("torch_geometric.data")
    import torch

    @given(st.lists(graphs(), min_size=1, max_size=5))
    def check(instances):
        tensors = [[torch.from_numpy(array) for array in instance] for instance in instances]
        expected = data.Batch.from_data_list([data.Data(x, links.T, edges) for x, edges, links in tensors])
        actual = pack(instances).to_pyg()
        assert actual.num_graphs == expected.num_graphs
        for left, right in [(actual, expected), *zip(actual.to_data_list(), expected.to_data_list())]:
            torch.testing.assert_close(left.to_dict(), right.to_dict(), rtol=0, atol=0)

    check()


def test_links_in_column_order_are_shifted_too():
    ring = graph([1, 2, 3], [[0, 1], [1, 2], [2, 0]])
    ring = ring._replace(edge_links=np.asfortranarray(ring.edge_links))  # As `np.argwhere` returns them.
    assert pack([ring, ring]).edge_links.tolist() == [[0, 1], [1, 2], [2, 0], [3, 4], [4, 5], [5, 3]]
