import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import utils

import vecrt
from tests.checks import assert_same
from tests.envs import SPACES, Sampler, box


def aimed(target, *args, **kwargs):
    writer = vecrt.WriteAdapter()
    writer.set_target(target, *args, **kwargs)
    return writer


@pytest.mark.parametrize("kind", [list, np.array])
def test_writes_land_at_the_offset(kind):
    target = kind([0] * 7)
    writer = aimed(target, 2)
    writer[0] = 1
    writer.add_range([5, 6], write_offset=2)
    writer.add_range(iter([2]), write_offset=1)
    writer[4:] = 9
    assert list(target) == [0, 0, 1, 2, 5, 6, 9]


def test_add_range_has_no_cursor():
    target = [0, 0, 0]
    writer = aimed(target, 1)
    writer.add_range([1, 2])
    writer.add_range([3])
    assert target == [0, 3, 2]


def test_one_row_of_a_batch():
    batch = np.zeros((3, 3), int)
    aimed(batch, 1, batch_index=1).add_range([4, 5])
    assert batch.tolist() == [[0, 0, 0], [0, 4, 5], [0, 0, 0]]


def test_the_offset_of_an_image_shifts_the_channel():
    batch = np.zeros((2, 2, 1, 3), int)
    writer = aimed(batch, 1, batch_index=1)
    writer[1, 0, 0] = 7
    writer[:, :, 1] = [[2], [3]]
    assert batch.tolist() == [[[[0, 0, 0]], [[0, 0, 0]]], [[[0, 0, 2]], [[0, 7, 3]]]]


@pytest.mark.parametrize("key", [-1, 2, slice(1, 3), slice(-1, None), (0, 0)])
def test_a_write_outside_the_slice_touches_nothing(key):
    batch = np.zeros((3, 5))
    writer = aimed(batch, 1, batch_index=1, size=2)
    with pytest.raises(IndexError):
        writer[key] = 1
    with pytest.raises(IndexError):
        writer.add_range([1, 1], write_offset=1)
    assert not batch.any()


def test_leaves_lie_one_after_another_on_cache_lines():
    space = spaces.Dict(a=box(5), b=spaces.Text(2), c=spaces.Tuple([spaces.Discrete(2), box(dtype=np.uint8)]))
    with vecrt.AsyncVectorEnv([lambda: Sampler(space)] * 4, num_workers=0, copy=False) as envs:
        batch = envs.reset()[0]
    starts = [leaf.ctypes.data for leaf in (batch["a"], *batch["c"])]
    assert starts[0] % 64 == 0
    assert np.diff(starts).tolist() == [128, 64]


@pytest.mark.parametrize("name", SPACES)
def test_concatenate_equals_gymnasiums(name):
    space = SPACES[name]
    space.seed(0)
    items = [space.sample() for _ in range(3)]
    expected = utils.concatenate(space, items, utils.create_empty_array(space, 3))
    assert_same(vecrt.concatenate(space, items), expected)
    assert_same(vecrt.concatenate(space, items, vecrt.create_empty_array(space, 3)), expected)


def test_concatenate_fills_out_and_names_a_misfit():
    out = vecrt.create_empty_array(box(2), 2, np.ones)
    assert vecrt.concatenate(box(2), [[1, 2], [3, 4]], out) is out
    assert out.tolist() == [[1, 2], [3, 4]]
    assert vecrt.create_empty_array(box(2), None).shape == (2,)
    with pytest.raises(ValueError, match=r"expected shape \(2,\), got shape \(1,\) \(item 1\)"):
        vecrt.concatenate(box(2), [[1, 2], [3]])
