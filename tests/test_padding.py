"""`pad=True`, for envs and for agents whose spaces differ, and the masks of `action_masks()`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4

import vecrt


class Echo(gymnasium.Env):
    """It always shows `observation`, and reports each action."""

    def __init__(self, observation_space, observation, action_space):
        self.observation_space, self.observation, self.action_space = (
            observation_space,
            observation,
            action_space,
        )

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation, 0.0, False, False, {"action": repr(np.asarray(action).tolist())}


def with_actions(*action_spaces):
    return [lambda space=space: Echo(spaces.Discrete(1), 0, space) for space in action_spaces]


def classics():
    return [lambda: gymnasium.make("CartPole-v1"), lambda: gymnasium.make("Acrobot-v1")]


def test_padded_envs_give_what_they_give_alone(make_envs):
    alone = [gymnasium.vector.SyncVectorEnv([make]) for make in classics()]
    with make_envs(classics(), pad=True) as envs:
        assert (envs.single_observation_space.shape, envs.single_action_space) == ((6,), spaces.Discrete(3))
        envs.reset(seed=0)
        for seed, env in enumerate(alone):
            env.reset(seed=seed)
        for step in range(60):
            actions = np.array([step // 4 % 2, step % 3])
            observations, rewards, terminated, _, infos = envs.step(actions)
            cart, arm = (env.step(actions[[index]]) for index, env in enumerate(alone))
            assert observations.tolist() == [[*cart[0][0], 0, 0], arm[0][0].tolist()]
            assert (rewards.tolist(), terminated.tolist()) == ([*cart[1], *arm[1]], [*cart[2], *arm[2]])
            assert infos["action_mask"].tolist() == [[True, True, False], [True, True, True]]
            assert infos["task"].tolist() == [0, 1]


def test_a_dict_gets_all_the_keys_and_a_box_the_largest_shape():
    wide = spaces.Dict(grid=spaces.Box(1, 9, (1, 3)), level=spaces.Discrete(4))
    tall = spaces.Dict(grid=spaces.Box(1, 9, (2, 1)))
    factories = [
        lambda: Echo(wide, {"grid": np.float32([[1, 2, 3]]), "level": 3}, spaces.Discrete(2)),
        lambda: Echo(tall, {"grid": np.float32([[4], [5]])}, spaces.Discrete(2)),
    ]
    with vecrt.AsyncVectorEnv(factories, pad=True, labels=[1, 0]) as envs:
        observations, _ = envs.reset()
        assert envs.observation_space.contains(observations)
    assert observations["grid"].tolist() == [[[1, 2, 3], [0, 0, 0]], [[4, 0, 0], [5, 0, 0]]]
    assert (observations["level"].tolist(), observations["label"].tolist()) == ([3, 0], [1, 0])


@pytest.mark.parametrize(
    ("first", "second", "actions", "received", "masks"),
    [
        (
            spaces.Box(-1, 1, (1,)),
            spaces.Box(-1, 1, (2,)),
            np.float32([[0.5, 1], [0, -1]]),
            ["[0.5]", "[0.0, -1.0]"],
            [[1, 0], [1, 1]],
        ),
        (
            spaces.Discrete(2, start=-1),
            spaces.Discrete(2),
            np.array([-1, 1]),
            ["-1", "1"],
            [[1, 1, 0], [0, 1, 1]],
        ),
        (
            spaces.MultiDiscrete([3]),
            spaces.MultiDiscrete([2, 2]),
            np.array([[2, 0], [1, 1]]),
            ["[2]", "[1, 1]"],
            [[1, 1, 1, 1, 0], [1, 1, 0, 1, 1]],
        ),
    ],
)
def test_an_env_gets_its_own_part_of_an_action(first, second, actions, received, masks):
    with vecrt.AsyncVectorEnv(with_actions(first, second), pad=True) as envs:
        envs.reset()
        infos = envs.step(actions)[4]
    assert infos["action"].tolist() == received
    assert infos["action_mask"].tolist() == masks


def test_an_action_that_an_env_does_not_have_is_an_error():
    with vecrt.AsyncVectorEnv(classics(), pad=True) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="does not have the action 2.*env 0"):
            envs.step(np.array([2, 2]))


def test_spaces_that_differ_are_refused_with_advice():
    with pytest.raises(RuntimeError, match="pad=True"):
        vecrt.AsyncVectorEnv(classics())
    with pytest.raises(TypeError, match="action cannot be padded"):
        vecrt.AsyncVectorEnv(with_actions(spaces.Discrete(2), spaces.Box(0, 1)), pad=True)


def test_padding_outlasts_a_restart():
    with vecrt.AsyncVectorEnv(classics(), pad=True, num_workers=2, max_restarts=1) as envs:
        envs.reset(seed=0)
        envs.processes[0].kill()
        for _ in range(3):
            observations, _, _, _, infos = envs.step(np.array([1, 2]))
            assert observations[0, :4].all() and not observations[0, 4:].any()
            assert infos["action_mask"][0].tolist() == [True, True, False]


def test_padded_agents_give_what_their_env_gives():
    alone = simple_speaker_listener_v4.parallel_env()
    alone.reset(seed=0)
    with vecrt.AsyncVectorEnv([simple_speaker_listener_v4.parallel_env], pad=True) as envs:
        envs.reset(seed=0)
        observations, rewards, _, _, infos = envs.step(np.array([2, 4]))
    seen, paid, *_ = alone.step({"speaker_0": 2, "listener_0": 4})
    assert observations.tolist() == [[*seen["speaker_0"], *[0] * 8], seen["listener_0"].tolist()]
    assert rewards.tolist() == list(paid.values())
    assert (infos["action_mask"].sum(axis=1).tolist(), infos["task"].tolist()) == ([3, 5], [0, 1])


class Rotating(gymnasium.Env):
    """One action is legal, and only `action_masks()` says which, as sb3-contrib expects."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.legal = 0, self.np_random.integers(3)
        return 0, {}

    def step(self, action):
        assert action == self.legal
        self.steps, self.legal = self.steps + 1, self.np_random.integers(3)
        return 0, 1.0, self.steps == 3, False, {}

    def action_masks(self):
        return [action == self.legal for action in range(3)]


class FirstLegal(vecrt.Policy):
    def act(self, observations, context):
        return context.masks.argmax(axis=1)


@pytest.mark.parametrize("where", ["caller", "workers"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_masks_come_from_an_envs_action_masks(mode, where):
    factories = [lambda: gymnasium.wrappers.TimeLimit(Rotating(), 9)] * 3
    with vecrt.AsyncVectorEnv(factories, autoreset_mode=mode) as envs:
        envs.reset(seed=0)
        rollout = envs.rollout(FirstLegal(), 12, mask_key="action_masks", where=where)
        assert set(rollout.episode_returns) == {3}
        episodes = vecrt.run_episodes(envs, FirstLegal(), [(1, None)] * 4, mask_key="action_masks")
        assert [episode.total_reward for episode in episodes] == [3] * 4


def test_a_list_of_rewards_gets_an_error_that_names_reward_space():
    class Warehouse(Rotating):
        def step(self, action):
            return 0, [0.0, 1.0], False, False, {}

    with vecrt.AsyncVectorEnv([Warehouse]) as envs:
        envs.reset()
        with pytest.raises(TypeError, match="reward_space"):
            envs.step([0])


def test_a_mask_in_an_observation_is_laid_out_like_the_padded_actions():
    masked = spaces.Dict(board=spaces.Discrete(1), action_mask=spaces.MultiBinary(4))
    factories = [
        lambda: Echo(
            masked, {"board": 0, "action_mask": np.int8([0, 1, 1, 0])}, spaces.MultiDiscrete([2, 2])
        ),
        lambda: Echo(spaces.Dict(board=spaces.Discrete(1)), {"board": 0}, spaces.MultiDiscrete([3, 2])),
    ]
    with vecrt.AsyncVectorEnv(factories, pad=True) as envs:
        assert envs.reset()[0]["action_mask"].tolist() == [[0, 1, 0, 1, 0], [1, 1, 1, 1, 1]]


def test_an_info_without_a_mask_leaves_the_last_one_in_force():
    class MaskedOnce(Echo):
        def reset(self, *, seed=None, options=None):
            return 0, {"action_mask": [0, 1, 0]}

    with vecrt.AsyncVectorEnv(
        [lambda: MaskedOnce(spaces.Discrete(1), 0, spaces.Discrete(3))], pad=True
    ) as envs:
        envs.reset()
        assert envs.step([1])[4]["action_mask"].tolist() == [[False, True, False]]


def test_an_integer_that_padding_would_round_is_an_error():
    factories = [
        lambda: Echo(spaces.Box(0, 2**60, (1,), np.int64), np.array([2**53 + 1]), spaces.Discrete(2)),
        lambda: Echo(spaces.Box(0, 1, (1,)), np.float32([0.5]), spaces.Discrete(2)),
    ]
    with vecrt.AsyncVectorEnv(factories, pad=True) as envs, pytest.raises(ValueError, match="would round"):
        envs.reset()


def test_an_integer_box_with_no_elements_takes_no_place_in_the_mask():
    nothing = spaces.Box(0, 3, (0,), np.int64)
    factories = with_actions(*[spaces.Tuple([spaces.Discrete(count), nothing]) for count in (2, 3)])
    with vecrt.AsyncVectorEnv(factories, num_workers=1, pad=True) as envs:
        _, infos = envs.reset(seed=0)
    assert infos["action_mask"].tolist() == [[True, True, False], [True, True, True]]
