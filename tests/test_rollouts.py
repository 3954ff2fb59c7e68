"""Counters observe (name, episode, step) and pay 1 a step. Here a state's value is 10 x its step, plus 1."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import vecrt
from tests.agents import Visitors
from tests.checks import extra, run_script
from tests.envs import GRAPH, MIXED, Counter, Sampler, Scripted, counters, fault
from vecrt.batching.masks import read_masks
from vecrt.learning import (
    PPO,
    AgentParameters,
    Architecture,
    Collector,
    NetworkParameters,
    PPOParameters,
    SpacesDefinition,
)
from vecrt.learning.agents import targets
from vecrt.learning.agents.actions import Actions
from vecrt.learning.agents.normalization import Moments

modes = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


def idle(observations, masks):
    return np.zeros(len(observations), np.int64)


def advantages(rollout):
    found = rollout.advantages(10.0 * rollout.observations[:, 2] + 1, gamma=0.5, gae_lambda=0.5)
    return [column[valid].tolist() for column, valid in zip(found.T, rollout.valid.T)]


@modes
@pytest.mark.parametrize("kind", [vecrt.AsyncVectorEnv, SyncVectorEnv])
def test_advantages_by_hand(kind, mode):
    envs = kind([lambda: Counter(length=2), lambda: Counter(length=2, truncates=True)], autoreset_mode=mode)
    rollout = Collector(envs).collect(idle, 4 if mode is AutoresetMode.NEXT_STEP else 3)
    envs.close()
    # A first step: 1 + 11/2 - 1 = 5.5. A last one: 1 - 11 = -10, or if truncated 1 + 21/2 - 11 = 0.5.
    assert advantages(rollout) == [[5.5 - 10 / 4, -10, 5.5], [5.5 + 0.5 / 4, 0.5, 5.5]]
    assert rollout.episode_returns.tolist() == rollout.episode_lengths.tolist() == [2, 2]


@modes
def test_the_step_lost_in_a_restart_is_left_out(mode):
    actions = iter([[0], fault(1, 0, "raise"), [0], [0]])
    with vecrt.AsyncVectorEnv(counters(1), autoreset_mode=mode, max_restarts=1) as envs:
        rollout = Collector(envs).collect(
            lambda *_: np.array(next(actions)), 3 + (mode is AutoresetMode.NEXT_STEP)
        )
    assert advantages(rollout) == [[5.5, 5.5]]
    assert len(rollout.episode_returns) == 0


@modes
def test_episodes_run_on_across_rollouts(mode):
    collector = Collector(SyncVectorEnv(counters(1, length=3), autoreset_mode=mode))
    rollouts = [collector.collect(idle, 1) for _ in range(8)]
    assert np.concatenate([each.episode_returns for each in rollouts]).tolist() == [3, 3]
    assert [each.observations[0, 2] for each in rollouts if each.valid.all()][:6] == [0, 1, 2, 0, 1, 2]


@modes
def test_graphs_are_stored_packed(mode):
    rollout = Collector(SyncVectorEnv([lambda: Sampler(GRAPH)] * 2, autoreset_mode=mode), seed=0).collect(
        idle, 12
    )
    assert isinstance(rollout.observations, vecrt.GraphBatch)
    assert len(rollout.observations) == rollout.next_rows.max() + 1


def test_merged_moments_equal_those_of_all_rows():
    rows = np.random.default_rng(0).normal(5, 3, (30, 2))
    merged = Moments().merge(Moments.of(rows[:7])).merge(Moments.of(rows[7:]))
    np.testing.assert_allclose([merged.mean, merged.variance], [rows.mean(0), rows.var(0)])


@extra
def test_an_architecture_without_torch_learns(tmp_path):
    """A script, since torch and Ray must never have been imported."""
    source = """
        import runpy, sys
        sys.modules.update(torch=None, ray=None)
        runpy.run_module("examples.numpy_architecture", run_name="__main__")
    """
    assert float(run_script(tmp_path, source).split()[-1]) > 100


def test_an_envs_own_info_named_restarted_is_no_loss():
    envs = SyncVectorEnv([lambda: Scripted(info={"restarted": True})])
    assert Collector(envs).collect(idle, 3).valid.all()


def test_a_list_of_legal_actions_is_no_mask():
    envs = SyncVectorEnv([lambda: Scripted(info={"legal": np.array([0, 2])})])
    envs.reset()
    with pytest.raises(ValueError, match="each 0 or 1"):
        read_masks(envs.step([0])[4], "legal", np.ones((1, 2), bool))


def test_the_largest_float_is_no_bound():
    huge = np.finfo(np.float32).max
    space = spaces.Box(np.float32([-huge, 0, 0]), np.float32([1, huge, 4]))
    assert Actions(space).for_env(np.float32([[0.5] * 3])).tolist() == [[0.5, 0.5, 3]]


def test_a_flat_action_has_its_choices_first():
    actions = Actions(MIXED)
    assert (actions.sizes, actions.reals) == ([2, 2, 4, 3], 2)
    chosen = actions.for_env(np.float32([[1, 0, 0, 2, -7, 0.5]]))
    assert chosen in gymnasium.vector.utils.batch_space(MIXED, 1)
    flat = {name: np.hstack([np.ravel(x) for x in value]).tolist() for name, value in chosen.items()}
    assert flat == {"bits": [1, 0], "gear": [-1], "wide": [0], "more": [7, 3]}
    with pytest.raises(TypeError, match=r"action\['say'\] is Text"):
        Actions(spaces.Dict(say=spaces.Text(3)))


def test_sequences_by_hand():
    valid = np.array([[1, 1, 1, 0, 1], [0, 1, 1, 1, 1]], bool).T
    starts = np.array([[0, 0, 0, 1, 1], [1, 1, 0, 1, 0]], bool).T
    rows, lengths = targets.sequences(valid, starts, 2)
    assert rows.tolist() == [0, 2, 4, 8, 3, 5, 7, 9]
    assert lengths.tolist() == [2, 1, 1, 2, 2]


def test_discounted_returns_by_hand():
    returns, carried = targets.discounted_returns(np.ones((3, 1)), np.array([[0], [1], [0]], bool), 0.5, 4.0)
    assert returns.ravel().tolist() == [5, 3.5, 1]
    assert carried.tolist() == [0.5]


class Ages(Architecture):
    """Its state counts the observations since it was cleared, and that is its value too."""

    get_model = get_weights = list
    accumulate_gradients = reset_accumulated_gradients = apply_gradients = set_weights = None

    def get_initial_state(self):
        return np.zeros(1, np.float32)

    def predict(self, inputs):
        logits = np.zeros((len(inputs.states), self.spaces.action.n), np.float32)
        logits[:, 1:] = -99
        return {"logits": logits, "values": inputs.states[:, 0] + 1, "states": inputs.states + 1}


def remembering(envs, steps):
    algorithm = PPOParameters(
        rollout_steps=steps,
        sequence_length=2,
        gamma=1,
        gae_lambda=0,
        normalize_rewards=False,
        normalize_observations=False,
    )
    parameters = AgentParameters(
        algorithm=algorithm, network_wrappers={"main": NetworkParameters(memory="gru")}
    )
    return PPO(Ages, parameters, SpacesDefinition(envs.single_observation_space, envs.single_action_space))


@modes
def test_memory_is_cleared_by_episode_ends_and_restarts_and_lasts_across_rollouts(mode):
    with vecrt.AsyncVectorEnv(
        counters(2, length=5, truncates=True), autoreset_mode=mode, max_restarts=1
    ) as envs:
        agent = remembering(envs, 7)
        collector = Collector(envs)
        for number in range(4):
            if number == 2:
                envs.processes[0].kill()
            samples = agent.collect(collector).samples
            steps = samples.observations[samples.rows, 2]
            assert samples.states[:, 0].tolist() == steps[samples.lengths.cumsum() - samples.lengths].tolist()
            # The reward, and the value of the next observation: of the final one too, with its whole past.
            assert samples.targets.returns.tolist() == (1 + steps + 2).tolist()
        assert envs.stats()[0].restarts


def test_each_collector_has_its_own_memory():
    first, second = (SyncVectorEnv(counters(1)) for _ in range(2))
    agent = remembering(first, 2)
    collectors = [Collector(first), Collector(second)]
    assert [agent.collect(collectors[which]).samples.states[0, 0] for which in (0, 0, 1, 0)] == [0, 2, 0, 4]


def test_an_agent_that_comes_back_has_a_new_memory():
    with vecrt.AsyncVectorEnv([Visitors], graphs="packed") as envs:
        samples = remembering(envs, 6).collect(Collector(envs)).samples
    # One agent has steps 0 to 5, one has 0, 3 and 4, and one has 2 to 5.
    assert samples.lengths.tolist() == [2, 2, 2, 1, 2, 2, 2]
    assert samples.states[:, 0].tolist() == [0, 2, 4, 0, 0, 0, 2]
