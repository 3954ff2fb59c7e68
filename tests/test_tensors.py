"""Batches as tensors. Each test runs on the CPU, and on a GPU if there is one."""

import functools
import gc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torch_geometric.data import Batch

import vecrt
from tests.checks import assert_same, extra, modes, run_script
from tests.envs import GRAPH, Sampler, Scripted, box, counters, fault
from vecrt.batching.arrays import map_tree
from vecrt.learning import Collector
from vecrt.tensors.pinned import PinnedBoard

SPACE = spaces.Dict(
    image=spaces.Box(0, 255, (4, 4), np.uint8), pair=spaces.Tuple([spaces.Discrete(3), box(2)])
)
FACTORIES = [functools.partial(Sampler, SPACE)] * 5

pytestmark = pytest.mark.filterwarnings("error:vecrt cannot copy")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def on_host(tree, device):
    def convert(tensor):
        assert isinstance(tensor, torch.Tensor)
        assert tensor.device.type == device
        return tensor.cpu().numpy()

    return map_tree(convert, tree)


@modes
def test_steps_equal_syncs_and_stay_valid(device, mode):
    sync = SyncVectorEnv(FACTORIES, autoreset_mode=mode)
    pairs = []
    with vecrt.AsyncVectorEnv(FACTORIES, autoreset_mode=mode, device=torch.device(device)) as envs:
        assert_same(on_host(envs.reset(seed=0)[0], device), sync.reset(seed=0)[0])
        for step in range(20):
            result = envs.step(torch.full((5,), step % 3, device=device))
            pairs.append((result, sync.step(np.full(5, step % 3))))
            if mode.name == "DISABLED" and (ended := result[2] | result[3]).any():
                envs.reset(mask=ended)
                sync.reset(options={"reset_mask": ended.cpu().numpy()})
    for result, expected in pairs:
        assert_same((*on_host(result[:4], device), result[4]), expected)


@extra
def test_large_batches_stay_valid_while_the_device_is_busy(device):
    frames = [np.full((1024, 1024), value, np.uint8) for value in range(12)]
    make = functools.partial(Scripted, spaces.Box(0, 255, (1024, 1024), np.uint8), frames)
    with vecrt.AsyncVectorEnv([make] * 4, device=device) as envs:
        batches = [envs.reset()[0]]
        for _ in range(11):
            if device == "cuda":
                torch.cuda._sleep(10**8)  # The next copy has to wait for this.
            batches.append(envs.step(np.zeros(4, int))[0])
    gc.collect()
    assert [batch.unique().tolist() for batch in batches] == [[value] for value in range(12)]


def test_a_restart(device):
    with vecrt.AsyncVectorEnv(counters(4), num_workers=2, max_restarts=1, device=device) as envs:
        envs.reset()
        envs.step([0] * 4)[0].zero_()
        observations, _, _, truncated, infos = envs.step(fault(4, 0, "kill"))
        assert observations[:, 2].tolist() == [1, 1, 2, 2]
        assert truncated.tolist() == infos["restarted"].tolist() == [True, True, False, False]
        assert envs.step([0] * 4)[0][:, 2].tolist() == [0, 0, 3, 3]


def test_a_pool_gives_packed_graphs_as_a_pyg_batch(device):
    space = spaces.Dict(graph=GRAPH, word=spaces.Text(3))
    with vecrt.Pool([lambda: Sampler(space)] * 4, batch_size=2, graphs="packed", device=device) as pool:
        pool.async_reset(seed=0)
        observations, rewards, *_, infos = pool.recv()
        pool.send(torch.zeros(2, dtype=torch.int64, device=device), torch.as_tensor(infos["env_id"]))
    expected = [Sampler(space).reset(seed=int(env))[0] for env in infos["env_id"]]
    assert isinstance(observations["graph"], Batch)
    assert on_host(rewards, device).tolist() == [0, 0]
    assert_same(
        on_host(observations["graph"].x, device), np.concatenate([x["graph"].nodes for x in expected])
    )
    assert observations["word"] == tuple(each["word"] for each in expected)


class Recurrent(vecrt.Policy):
    """Its sums are of whole numbers, so every device and batch size gives the same."""

    def __init__(self, device):
        self.device = device
        self.weights = torch.nn.Parameter(torch.arange(16.0, device=device))

    def initial_state(self):
        return torch.zeros((), device=self.device)

    def act(self, observations, context):
        image = torch.as_tensor(observations["image"], device=self.device).flatten(1)
        state = (context.state + (image * self.weights).sum(1)) % 101
        return vecrt.Decision(state.long() % 3, state, {"state": state, "starts": context.starts})


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("way", ["default", "overlap", "workers", "pool", "collector"])
def test_a_rollout_of_a_torch_policy_equals_the_one_in_numpy(device, way, mode):
    with vecrt.AsyncVectorEnv(FACTORIES, autoreset_mode=mode, num_workers=0) as envs:
        envs.reset(seed=0)
        expected = [envs.rollout(Recurrent("cpu"), 9) for _ in range(2)]
    context = "forkserver" if (device, way) == ("cuda", "workers") else None
    settings = {"autoreset_mode": mode, "device": device, "num_workers": 2, "context": context}
    with (
        vecrt.Pool(FACTORIES, 2, **settings)
        if way == "pool"
        else vecrt.AsyncVectorEnv(FACTORIES, **settings) as envs
    ):
        if way == "pool":
            envs.async_reset(seed=0)
        else:
            envs.reset(seed=0)
        keywords = {"overlap": {"overlap": True}, "workers": {"where": "workers"}}.get(way, {})
        roll = Collector(envs, seed=0).collect if way == "collector" else envs.rollout
        found = [roll(Recurrent(device), 9, **keywords) for _ in range(2)]
    for rollout, plain in zip(found, expected):
        for name in "observations next_rows actions rewards terminated truncated valid starts extras".split():
            assert_same(on_host(getattr(rollout, name), device), getattr(plain, name), name)
        assert rollout.first_state.tolist() == plain.first_state.tolist()
        assert_same(rollout.episode_returns, plain.episode_returns)
        values = torch.arange(len(plain.observations["image"]), dtype=torch.float64, device=device)
        advantages = on_host(rollout.advantages(values, 0.9, 0.8), device)
        assert_same(advantages, plain.advantages(values.cpu().numpy(), 0.9, 0.8))


def test_a_rollout_has_graphs_as_a_pyg_batch(device):
    def policy(graphs):
        return graphs.ptr.diff() % 3

    with vecrt.AsyncVectorEnv([lambda: Sampler(GRAPH)] * 3, autoreset_mode="SameStep", device=device) as envs:
        envs.reset(seed=0)
        rollout = envs.rollout(policy, 8)
    assert rollout.observations.num_graphs == rollout.next_rows.max() + 1
    assert rollout.actions.ravel().tolist() == policy(rollout.observations)[:24].tolist()


def test_episodes_are_played_on_tensors_and_recorded_for_numpy(device):
    scenarios = [(seed, None) for seed in range(7)]
    found = []
    for name in (device, None):
        with vecrt.AsyncVectorEnv(FACTORIES, device=name) as envs:
            episodes = vecrt.run_episodes(envs, Recurrent(name or "cpu"), scenarios, record=True)
        found.append([(each.observations, each.actions, each.rewards) for each in episodes])
    assert_same(*found)


def test_torch_generators_differ_between_workers_and_calls():
    generator = torch.Generator().manual_seed(0)
    with vecrt.AsyncVectorEnv([lambda: Sampler(box(1), box(1))] * 2, num_workers=2) as envs:
        envs.reset()
        rollouts = [envs.rollout(lambda _: torch.rand(1, 1, generator=generator), 2) for _ in range(2)]
    assert len(set(np.ravel([each.actions for each in rollouts]))) == 8


def test_torchs_modes_around_a_rollout_reach_the_workers():
    def policy(observations):
        product = torch.as_tensor(observations) @ torch.ones(4, 1, requires_grad=True)
        return vecrt.Decision(
            [0], extras={"modes": [[product.requires_grad, product.dtype == torch.bfloat16]]}
        )

    with vecrt.make_vec("CartPole-v1", 1) as envs:
        envs.reset(seed=0)
        with torch.no_grad(), torch.autocast("cpu"):
            assert envs.rollout(policy, 1).extras["modes"].ravel().tolist() == [False, True]
        assert envs.rollout(policy, 1).extras["modes"].ravel().tolist() == [True, False]


def test_batchnorm_that_learns_in_a_worker_is_refused():
    network = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))

    def policy(observations):
        return network(torch.as_tensor(observations)).argmax(1)

    with vecrt.make_vec("CartPole-v1", 4, vector_kwargs={"num_workers": 1}) as envs:
        envs.reset(seed=0)
        with pytest.raises(RuntimeError, match=r"changed itself.*eval\(\)"):
            envs.rollout(policy, 3)
        envs.reset(seed=0)
        network.eval()
        assert envs.rollout(policy, 3).valid.all()


def test_where_pinning_fails_the_plain_way_takes_over_with_one_warning():
    with vecrt.AsyncVectorEnv(counters(2), device="cpu") as envs:
        board = envs._board
        envs._dispatcher._pinned = PinnedBoard(board.buffer, board.leaves, torch.device("cpu"))
        with pytest.warns(UserWarning, match="vecrt cannot copy to cpu from pinned memory") as caught:
            envs.reset()
            assert envs.step([0, 0])[0].tolist() == [[0, 0, 1], [1, 0, 1]]
    assert len(caught) == 1


def test_a_device_that_torch_lacks_is_refused():
    for name, kind in (("gpu", ValueError), ("cuda:99", ValueError), (0, TypeError)):
        with pytest.raises(kind, match="`device`"):
            vecrt.AsyncVectorEnv(counters(1), device=name)


def test_torch_stays_optional(tmp_path):
    """A script, since torch must never have been imported."""
    source = """
        import sys
        sys.modules["torch"] = None
        import vecrt
        with vecrt.make_vec("CartPole-v1", 2) as envs:
            envs.reset()
            envs.rollout(lambda batch: [0] * len(batch), 2)
        try:
            vecrt.make_vec("CartPole-v1", 2, vector_kwargs={"device": "cpu"})
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "`device` needs vecrt's extra `torch`" in run_script(tmp_path, source)


def test_cuda_in_a_forked_worker_gets_advice():
    def policy(observations):
        torch.cuda._is_in_bad_fork = lambda: True
        torch.cuda._initialized = False
        torch.cuda._lazy_init()

    with vecrt.AsyncVectorEnv(counters(1)) as envs, pytest.raises(RuntimeError) as caught:
        envs.reset()
        envs.rollout(policy, 1)
    assert 'pass context="forkserver"' in caught.value.__notes__[-1]
