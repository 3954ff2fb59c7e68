"""Envs that own several rows, and vector rewards, against the same envs stepped by hand."""

import functools
import importlib

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

import vecrt
from tests.agents import ByHand, Visitors
from tests.checks import assert_same, extra
from tests.envs import SPACES, Counter, Sampler

modes = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
BATCHED = "vector_entry_point"


def zoo(module, **kwargs):
    return lambda: importlib.import_module(module).parallel_env(**kwargs)


ZOO = {
    "visitors": (Visitors, "rows"),
    "visitors by name": (Visitors, "dict"),
    "spread": (zoo("mpe2.simple_spread_v4", max_cycles=5), "rows"),
    "tag": (zoo("mpe2.simple_tag_v4", max_cycles=5), "dict"),
    "zombies": (zoo("pettingzoo.butterfly.knights_archers_zombies_v11", max_cycles=5), "rows"),
}


def by_agent(envs, result):
    """A vector env's results in the form of `ByHand`, for each env."""
    observations, rewards, terminated, truncated, infos = result
    seen = list(iterate(envs.observation_space, observations))
    count = len(envs.agents)
    finals = infos.get("final_obs", [None] * len(seen))
    if rewards.ndim == 2:
        terminated = infos["terminated"]
        truncated = infos["truncated"]
        seen, finals = (
            [own and own[agent] for own in each for agent in envs.agents] for each in (seen, finals)
        )
    columns = [np.ravel(each).tolist() for each in (rewards, terminated, truncated, infos["alive"])]
    rows = [list(row) for row in zip(seen, *columns, finals)]
    return [rows[start : start + count] for start in range(0, len(rows), count)]


def assert_like_hand(envs, result, expected):
    for actual_rows, expected_rows in zip(by_agent(envs, result), expected, strict=True):
        for actual, wanted in zip(actual_rows, expected_rows, strict=True):
            size = 6 if len(wanted) == 6 and any(wanted[2:4]) else 5
            assert_same(actual[:size], wanted[:size])


@modes
@pytest.mark.parametrize("name", ZOO)
def test_agents_equal_those_stepped_by_hand_also_across_a_restart(name, mode):
    make, agents = ZOO[name]
    hands = [ByHand(make(), mode) for _ in range(3)]
    rng = np.random.default_rng(0)
    workers = list(AutoresetMode).index(mode) + 1
    with vecrt.AsyncVectorEnv(
        [make] * 3, agents=agents, autoreset_mode=mode, num_workers=workers, max_restarts=1
    ) as envs:
        assert envs.agents == tuple(hands[0].env.possible_agents)
        for seed in (3, 40):
            envs.reset(seed=seed)
            for env, hand in enumerate(hands):
                hand.reset(seed + env)
            for _ in range(15):
                actions = rng.integers(3, size=(3, len(envs.agents)))
                result = envs.step(actions.ravel() if agents == "rows" else dict(zip(envs.agents, actions.T)))
                expected = [hand.step(own) for hand, own in zip(hands, actions)]
                assert_like_hand(envs, result, expected)
                over = np.array([hand.is_over for hand in hands])
                if agents == "dict":
                    cut = over & [any(row[3] for row in rows) for rows in expected]
                    assert_same(result[2:4], (over & ~cut, cut))
                if mode is AutoresetMode.DISABLED and over.any():
                    result = *result[:4], envs.reset(options={"reset_mask": result[2] | result[3]})[1]
                    for hand in hands:
                        hand.reset()
            envs.processes[-1].kill()
            if seed == 3:
                alive = result[4]["alive"]
                lost = envs.step(actions.ravel() if agents == "rows" else dict(zip(envs.agents, actions.T)))
                for env, own in enumerate(actions):  # Some envs keep a little state through a reset.
                    hands[env].step(own)
                    if env in envs.stats()[-1].envs:
                        hands[env] = ByHand(make(), mode)
                assert lost[4]["restarted"][-1]
                assert not lost[1][-1].any()
                assert_same((lost[3] if agents == "rows" else lost[4]["truncated"])[-1], alive[-1])


def test_agents_that_differ_get_errors_that_say_what_to_do():
    with pytest.raises(ValueError, match="pad=True"):
        vecrt.AsyncVectorEnv([ZOO["tag"][0]])
    with pytest.raises(ValueError, match="take turns are rows"):
        vecrt.AsyncVectorEnv([lambda: importlib.import_module("mpe2.simple_v3").env()], agents="dict")
    with pytest.raises(TypeError, match="one kind"):
        vecrt.AsyncVectorEnv([Counter, Visitors])


def test_calls_and_masks_go_by_env():
    with vecrt.AsyncVectorEnv([Visitors] * 2, graphs="packed") as envs:
        assert np.diff(envs.reset()[0]["graph"].node_offsets).tolist() == [1, 1, 0] * 2
        envs.step(np.zeros(6, int), mask=np.repeat([True, False], 3))
        envs.set_attr("note", ["a", "b"])
        assert envs.num_envs == 6
        assert envs.get_attr("t") == (1, 0)
        assert envs.get_attr("note", 1) == ("b",)
        with pytest.raises(ValueError, match="only some of the rows 3 to 5"):
            envs.reset(options={"reset_mask": np.arange(6) == 3})


def test_a_pool_hands_out_an_envs_rows_together():
    with pytest.raises(ValueError, match="multiple"):
        vecrt.Pool([Visitors] * 3, batch_size=4)
    hands = {}
    with vecrt.Pool([Visitors] * 3, batch_size=3, num_workers=2) as pool:
        pool.async_reset(seed=0)
        for _ in range(30):
            result = pool.recv()
            ids = result[4]["env_id"]
            env = ids[0] // 3
            assert ids.tolist() == [3 * env, 3 * env + 1, 3 * env + 2]
            is_new = env not in hands
            hand = hands.setdefault(env, ByHand(Visitors(), pool.autoreset_mode))
            assert_like_hand(pool, result, [hand.reset(int(env)) if is_new else hand.step([0, 1, 2])])
            with pytest.raises(ValueError, match="all the rows of an env"):
                pool.send([0], ids[:1])
            pool.send([0, 1, 2], ids)


def joined(parts):
    if isinstance(parts[0], dict):
        return {key: joined([part[key] for part in parts]) for key in parts[0]}
    return np.concatenate(parts)


@extra
@pytest.mark.parametrize(
    ("env_id", "workers", "kwargs"),
    [
        ("CartPole-v1", 1, {}),
        ("CartPole-v1", 3, {}),
        ("ale_py:ALE/Pong-v5", 2, {"max_num_frames_per_episode": 100}),
        (
            "ale_py:ALE/Pong-v5",
            1,
            {"max_num_frames_per_episode": 100, "autoreset_mode": AutoresetMode.SAME_STEP},
        ),
    ],
)
def test_batched_envs_equal_those_stepped_by_hand(env_id, workers, kwargs):
    hands = [gymnasium.make_vec(env_id, 6 // workers, BATCHED, **kwargs) for _ in range(workers)]
    options = {"num_workers": workers, "autoreset_mode": kwargs.get("autoreset_mode", "NextStep")}
    with vecrt.make_vec(env_id, 6, BATCHED, options, **kwargs) as envs:
        expected = [hand.reset(seed=7 + 6 // workers * share)[0] for share, hand in enumerate(hands)]
        assert_same(envs.reset(seed=7)[0], joined(expected))
        ends = 0
        for _ in range(40):
            *actual, infos = envs.step(actions := envs.action_space.sample())
            *expected, own = zip(*[hand.step(part) for hand, part in zip(hands, np.split(actions, workers))])
            for found, wanted in zip(actual, expected):
                np.testing.assert_array_equal(found, joined(wanted))
            ended = actual[2] | actual[3]
            for key, values in joined(own).items():
                if key == "final_obs":
                    assert_same(np.stack(infos[key][ended]), values[ended])
                else:
                    assert_same(infos[key], values)
            ends += ended.sum()
        assert ends
        with pytest.raises(ValueError, match="one batched env: it takes all of them or none"):
            envs.reset(options={"reset_mask": np.arange(6) == 0})


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_batched_env_of_any_space_with_any_infos(mode):
    fns = [functools.partial(Sampler, SPACES["nested"])] * 2
    sync = SyncVectorEnv(fns * 2, autoreset_mode=mode)
    with vecrt.AsyncVectorEnv(
        [lambda: SyncVectorEnv(fns, autoreset_mode=mode)] * 2, autoreset_mode=mode
    ) as envs:
        assert_same(envs.reset(seed=1), sync.reset(seed=1))
        for _ in range(20):
            assert_same(envs.step(np.arange(4) % 3), sync.step(np.arange(4) % 3))
    with pytest.raises(ValueError, match="give both the same"):
        vecrt.AsyncVectorEnv([lambda: sync], autoreset_mode="Disabled")


def test_a_lost_batched_env_ends_each_episode_once():
    def make():
        return SyncVectorEnv([lambda: Counter(length=1), Counter])

    with vecrt.AsyncVectorEnv([make], max_restarts=1) as envs:
        envs.reset()
        envs.step([0, 0])
        envs.processes[0].kill()
        steps = [envs.step([0, 0]) for _ in range(3)]
    assert [step[0][:, 2].tolist() for step in steps] == [[0, 1], [0, 0], [1, 1]]
    assert [step[0][0, 1] for step in steps] == [0, 0, 0]  # The new env was reset once.
    assert [step[3].tolist() for step in steps[:2]] == [[False, True], [False, False]]
    assert [step[4]["restarted"].tolist() for step in steps[:2]] == [[True, True], [True, False]]


@pytest.mark.parametrize("workers", [1, 2])
def test_vector_rewards_equal_mo_gymnasiums(workers):
    import mo_gymnasium
    from mo_gymnasium.wrappers.vector import MOSyncVectorEnv

    fns = [lambda: mo_gymnasium.make("deep-sea-treasure-v0")] * 3
    sync = MOSyncVectorEnv(fns)
    with vecrt.AsyncVectorEnv(fns, num_workers=workers, max_restarts=1) as envs:
        assert_same(envs.reset(seed=0), sync.reset(seed=0))
        for _ in range(30):
            actions = envs.action_space.sample()
            assert_same(envs.step(actions), sync.step(actions))
        envs.processes[0].kill()
        assert envs.step(actions)[1][0].tolist() == [0, 0]


@modes
def test_vector_rewards_in_each_mode_and_behind_a_wrapper_that_sums_them(mode):
    for wrap, reward in (
        (lambda env: env, [1, 2]),
        (lambda env: gymnasium.wrappers.TransformReward(env, sum), 3),
        (Summed, 3),
    ):
        with vecrt.AsyncVectorEnv(
            [lambda wrap=wrap: wrap(TwoRewards(length=1))], autoreset_mode=mode
        ) as envs:
            envs.reset()
            assert envs.step([0])[1].tolist() == [reward]


@pytest.mark.parametrize("agents", ["rows", "dict"])
def test_a_reward_for_an_agent_that_has_left_arrives(agents):
    class Generous(Visitors):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, {"guest": 10.0} | rewards, *rest

    with vecrt.AsyncVectorEnv([Generous], agents=agents) as envs:
        envs.reset()
        actions = [0, 0, 0] if agents == "rows" else dict.fromkeys(envs.agents, [0])
        assert [envs.step(actions)[1].ravel()[1] for _ in range(3)] == [1, 10, 1]


class TwoRewards(Counter):
    reward_space = gymnasium.spaces.Box(0, 9, (2,))
    gain = np.array([1.0, 2.0])


class Summed(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward.sum(), *rest


def test_one_plain_number_among_vector_rewards_is_refused():
    with vecrt.AsyncVectorEnv([TwoRewards] * 2) as envs:
        envs.reset()
        assert envs.step([0, 0])[1].tolist() == [[1, 2], [1, 2]]
        envs.set_attr("gain", 0.0, indices=1)
        with pytest.raises(TypeError, match="row 1 got one number, but the other rewards are vectors"):
            envs.step([0, 0])


def test_a_pools_rewards_have_one_shape_from_the_first_batch_on():
    class Declared(Summed):
        reward_space = None

    for wrap in (Declared, lambda env: gymnasium.wrappers.TransformReward(env, sum)):
        with vecrt.Pool([lambda wrap=wrap: wrap(TwoRewards())]) as pool:
            pool.async_reset()
            assert [pool.recv()[1].tolist(), pool.step([0], [0])[1].tolist()] == [[0], [3]]
    with vecrt.Pool([lambda: Summed(TwoRewards())]) as pool:
        pool.async_reset()
        assert pool.recv()[1].tolist() == [[0, 0]]
        with pytest.raises(TypeError, match="reward_space = None"):
            pool.step([0], [0])


class Deaf(gymnasium.vector.VectorWrapper):
    """It takes its seed when it is built. With `hides`, nothing shows which seed it took."""

    def __init__(self, seed, hides):
        super().__init__(gymnasium.make_vec("CartPole-v1", 3))
        self.seed, self.hides = seed, hides

    def reset(self, *, seed=None, options=None):
        result = self.env.reset(seed=self.seed)
        if self.hides:
            self.env._np_random_seed = None
        return result


@pytest.mark.parametrize("hides", [False, True])
def test_batched_envs_that_ignore_their_seeds_give_no_twin_rows(hides):
    twins = [functools.partial(Deaf, seed, hides) for seed in (7, 42, 42)]
    with vecrt.AsyncVectorEnv(twins) as envs, vecrt.Pool(twins, batch_size=3) as pool:
        for reset in (envs.reset, envs.reset, pool.async_reset):
            with pytest.raises(ValueError, match="envs 1 and 2 ignore the seeds.*a seed of its own"):
                reset(seed=0)
    with vecrt.Pool(twins[:2]) as pool:
        pool.async_reset(seed=0)
        assert len(np.unique(pool.recv()[0])) == 24


def test_batched_envs_may_start_alike_if_they_take_their_seeds_or_get_the_same():
    fixed = [lambda: SyncVectorEnv([lambda: Counter(0), lambda: Counter(1)])] * 2
    with vecrt.Pool(fixed) as pool:
        pool.async_reset(seed=0)
        assert pool.recv()[0][:, 0].tolist() == [0, 1, 0, 1]
    with vecrt.AsyncVectorEnv([lambda: gymnasium.make_vec("CartPole-v1", 3)] * 2) as envs:
        assert_same(*np.split(envs.reset(seed=[5, 5])[0], 2))
