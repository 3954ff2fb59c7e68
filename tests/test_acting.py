"""Rollouts of policies with state, extras and masks, in the workers, in the caller and on a pool."""

import functools
import os

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import vecrt
from tests.acting import WAYS, check_against_a_plain_loop, idle, ways
from tests.agents import Visitors
from tests.checks import assert_same_rollouts, interrupted, modes, needs_linux, tiers, without_core
from tests.envs import SPACES, Counter, Mortal, Sampler, Scripted, box, counters
from tests.waiting import building, concurrently
from vecrt.learning import Collector


def local_envs(factories, workers, **settings):
    return vecrt.AsyncVectorEnv(factories, num_workers=workers, **settings)


def local_pool(factories, workers, **settings):
    return vecrt.Pool(factories, num_workers=workers, **settings)


@pytest.mark.parametrize("seed", tiers(range(18), 0, 1, 2, 3, 7))
@pytest.mark.parametrize("way", ["workers", "caller", "overlap", "mixed", "pool", "collector"])
def test_every_way_equals_a_plain_loop(way, seed, tmp_path):
    check_against_a_plain_loop(way, seed, tmp_path, local_envs, local_pool)


@pytest.mark.parametrize("way", ["workers", "overlap", "pool"])
def test_so_it_does_in_the_caller_alone_and_without_the_core(way, tmp_path):
    inline = [lambda fns, _, make=make, **rest: make(fns, 0, **rest) for make in (local_envs, local_pool)]
    check_against_a_plain_loop(way, 0, tmp_path, *inline)
    with without_core():
        check_against_a_plain_loop(way, 6, tmp_path, local_envs, local_pool)


@concurrently
@pytest.mark.parametrize("seed", tiers([0, 2, 3, 6, 9, 12], 0, 3))
@pytest.mark.parametrize("how", ["workers", "overlap", "pool"])
def test_so_it_does_with_envs_that_wait_at_the_same_time(how, way, seed, tmp_path):
    if way == "async" and seed % 3:
        pytest.skip("the wrapper that makes envs async is for single agents")
    check_against_a_plain_loop(how, seed, tmp_path, building(local_envs, way), building(local_pool, way))


def by_image(observations):
    return observations["image"][:, 0, 0, 0] % 3


@modes
@pytest.mark.parametrize(("kind", "way"), [("kill", "workers"), ("raise", "workers"), ("raise", "overlap")])
def test_a_rollout_of_ragged_observations_equals_steps_with_a_loss_midway(mode, kind, way, tmp_path):
    make, found = functools.partial(Sampler, SPACES["nested"]), []
    for marker in (tmp_path / "rolled", tmp_path / "stepped"):
        fns = [make] * 4 + [lambda marker=marker: Mortal(make(), marker, 14, kind)]
        with vecrt.AsyncVectorEnv(fns, autoreset_mode=mode, num_workers=2, max_restarts=1) as envs:
            collector = Collector(envs, seed=0)
            if marker.name == "rolled":
                found.append([envs.rollout(by_image, 9, **WAYS[way]) for _ in range(3)])
            else:
                found.append([collector.collect(lambda batch, _: by_image(batch), 9) for _ in range(3)])
            assert envs.stats()[1].restarts == 1
    for rolled, stepped in zip(*found):
        assert_same_rollouts(rolled, stepped)


@modes
def test_absent_agents_are_no_transitions_and_every_count_has_what_they_are_paid_on_arrival(mode):
    with vecrt.AsyncVectorEnv([Visitors], autoreset_mode=mode) as envs:
        envs.reset(seed=0)
        rollout = envs.rollout(lambda batch: np.zeros(3, int), 6)
        (episode,) = vecrt.run_episodes(envs, lambda batch: np.zeros(3, int), [(0, None)])
    assert [np.flatnonzero(column).tolist() for column in rollout.valid.T] == [
        [0, 1, 2, 3, 4, 5],
        [0, 3, 4],
        [2, 3, 4, 5],
    ]
    # The guest's two visits, the host, and the one that is late.
    assert (rollout.episode_returns.tolist(), rollout.episode_lengths.tolist()) == (
        [1, 3, 6, 5],
        [1, 2, 6, 4],
    )
    assert episode.total_reward.tolist() == [6, 1 + 3, 5]
    with vecrt.Pool([Visitors], autoreset_mode=mode, episode_statistics=True) as pool:
        pool.async_reset(seed=0)
        pool.recv()
        infos = [pool.step([0] * 3, [0, 1, 2])[4] for _ in range(6)]
    ended = [(info["episode"], info["_episode"]) for info in infos if "episode" in info]
    assert [value for figures, mask in ended for value in figures["r"][mask]] == [1, 3, 6, 5]
    assert [value for figures, mask in ended for value in figures["l"][mask]] == [1, 2, 6, 4]


class Age(vecrt.Policy):
    """Counts the steps that it has taken in each row's episode."""

    def initial_state(self):
        return 0

    def act(self, observations, context):
        return vecrt.Decision(idle(observations), state=context.state + 1, extras={"age": context.state})


@ways
def test_state_lasts_until_a_row_is_reset_or_moved_without_the_policy(way):
    with vecrt.AsyncVectorEnv(counters(3), num_workers=2) as envs:
        envs.reset()
        assert envs.rollout(Age(), 2, **way).starts.tolist() == [[True] * 3, [False] * 3]
        envs.reset(mask=np.array([True, False, False]))
        envs.step([0] * 3, mask=np.array([False, True, False]))
        rollout = envs.rollout(Age(), 2, **way)
        assert rollout.first_state.tolist() == [0, 0, 2]
        assert rollout.starts[0].tolist() == [True, False, False]
        assert envs.step([0] * 3)[0][:, 2].tolist() == [3, 6, 5]


@ways
def test_an_episode_that_step_has_begun_is_not_counted(way):
    with vecrt.AsyncVectorEnv(counters(2, length=3), autoreset_mode="SameStep") as envs:
        envs.reset()
        envs.step([0, 0])
        assert envs.rollout(idle, 6, **way).episode_lengths.tolist() == [3, 3]
        assert envs.step([0, 0])[0].tolist() == [[0, 2, 2], [1, 2, 2]]


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_the_halves_depend_only_on_the_rows(workers):
    class Notes(vecrt.Policy):
        seen = []

        def act(self, observations, context):
            self.seen.append(context.rows.tolist())
            assert observations[:, 0].tolist() == context.rows.tolist()
            return idle(observations)

    with vecrt.AsyncVectorEnv(counters(5), num_workers=workers) as envs:
        envs.reset()
        envs.rollout(Notes(), 2, overlap=True)
    assert Notes.seen == [[0, 2, 4], [1, 3]] * 2


def test_a_worker_steps_one_half_while_the_policy_has_the_other(tmp_path):
    class Signs(Counter):
        def step(self, action):
            (tmp_path / f"stepped-{self.name}").touch()
            return super().step(action)

    def policy(observations):
        if observations[0, 0] == 1:  # It returns only once env 0, of the same worker, has stepped.
            while not (tmp_path / "stepped-0").exists():
                pass
        return idle(observations)

    with vecrt.AsyncVectorEnv([lambda: Signs(0), lambda: Signs(1)], num_workers=1) as envs:
        envs.reset()
        assert envs.rollout(policy, 1, overlap=True).valid.all() and len(envs.processes) == 1


def test_a_batch_that_was_lent_outlasts_an_overlapped_rollout():
    frames = [np.full((1024, 1024), value, np.uint8) for value in range(9)]
    with vecrt.AsyncVectorEnv(
        [lambda: Scripted(spaces.Box(0, 9, (1024, 1024), np.uint8), frames)] * 2
    ) as envs:
        held = [envs.reset()[0]] + [envs.step([0, 0])[0] for _ in range(3)]
        assert envs.rollout(idle, 3, overlap=True).observations[::2, 0, 0].tolist() == [3, 4, 5, 6]
        assert (envs.step([0, 0])[0] == 7).all()
    assert [np.unique(batch).tolist() for batch in held] == [[0], [1], [2], [3]]


def test_a_pool_goes_on_before_and_after_a_rollout():
    with vecrt.Pool(counters(4, length=5), batch_size=2, num_workers=2, episode_statistics=True) as pool:
        pool.async_reset()
        moved = pool.recv()[4]["env_id"]
        pool.send([0, 0], moved)
        rollout = pool.rollout(idle, 3)
        assert rollout.observations[:4, 2].tolist() == [int(env in moved) for env in range(4)]
        for _ in range(2):
            observations, rewards, _, _, infos = pool.recv()
            assert observations[:, 2].tolist() == [3 + (env in moved) for env in infos["env_id"]]
            assert not rewards.any()
        infos = pool.step([0, 0], moved)[4]
    assert infos["episode"]["r"].tolist() == infos["episode"]["l"].tolist() == [5, 5]


@ways
def test_text_actions_and_nested_infos_are_kept(way):
    def make():
        env = Sampler(box(1), spaces.Dict(a=box(1), b=spaces.Text(2)))
        return gymnasium.wrappers.RecordEpisodeStatistics(env)

    def policy(batch):
        return {"a": batch, "b": ["hi"] * len(batch)}

    with vecrt.AsyncVectorEnv([make] * 2, autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        rollout = envs.rollout(policy, 20, info_keys=["episode", "action", "never"], **way)
    infos, ended = rollout.infos, rollout.terminated | rollout.truncated
    assert rollout.actions["a"].shape == (20, 2, 1) and rollout.actions["b"].tolist() == [["hi", "hi"]] * 20
    assert infos["_episode"].tolist() == ended.tolist()
    assert infos["episode"]["r"][ended].tolist() == rollout.episode_returns.tolist()
    assert all("'hi'" in text for text in infos["action"][infos["_action"]]) and not infos["_never"].any()


@ways
def test_masks_come_from_a_dict_observation(way):
    class Highest(vecrt.Policy):
        def act(self, observations, context):
            return 2 - context.masks[:, ::-1].argmax(1)

    space = spaces.Dict(action_mask=spaces.MultiBinary(3), seen=box(1))
    with vecrt.AsyncVectorEnv([lambda: Sampler(space)] * 3, autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        rollout = envs.rollout(Highest(), 12, mask_key="action_mask", **way)
    assert rollout.masks.tolist() == rollout.observations["action_mask"].tolist()
    assert rollout.actions.ravel().tolist() == (2 - rollout.masks[:36, ::-1].argmax(1)).tolist()


@ways
def test_values_that_widen_in_mid_rollout_are_not_cut(way):
    class Widens(vecrt.Policy):
        def initial_state(self):
            return 0

        def act(self, observations, context):
            state = context.state + (0.5 if observations[0, 2] else 1)
            return vecrt.Decision(idle(observations), state, {"state": state})

    with vecrt.AsyncVectorEnv(counters(1)) as envs:
        envs.reset()
        assert envs.rollout(Widens(), 3, **way).extras["state"].ravel().tolist() == [1, 1.5, 2]


class Answers(vecrt.Policy):
    def __init__(self, answer, initial=None):
        self.answer, self.initial = answer, initial

    def initial_state(self):
        return self.initial

    def act(self, observations, context):
        return self.answer(observations)


MISTAKES = {
    "pair": (lambda x: (idle(x), np.full(2, -0.7)), "policy returned no batch of actions.*Decision"),
    "too few": (lambda x: idle(x)[:1], "policy returned no batch of actions.*expected 2"),
    "no state": (Answers(idle, initial=0), "policy has an `initial_state`, so it must return"),
    "no initial state": (Answers(lambda x: vecrt.Decision(idle(x), state=x)), "must be a vecrt.Policy with"),
    "state of one row": (Answers(lambda x: vecrt.Decision(idle(x), x[0]), np.zeros(3)), r"shape \(2, 3\)"),
    "extra of one row": (
        lambda x: vecrt.Decision(idle(x), extras={"v": 1.0}),
        r"extras\['v'\] must be an array",
    ),
    "other extras": (lambda x: vecrt.Decision(idle(x), extras={str(x[0, 2]): x}), "the same extras"),
}


@pytest.mark.parametrize("where", ["workers", "caller"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_wrong_answer_gets_an_error_that_names_the_policy(name, where):
    policy, message = MISTAKES[name]
    with vecrt.AsyncVectorEnv(counters(2), num_workers=1) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=message):
            envs.rollout(policy, 2, where=where)
        with pytest.raises(ResetNeeded):
            envs.step([0, 0])
        envs.reset()
        assert envs.rollout(idle, 2, where=where).valid.all()


def test_bad_arguments_change_nothing():
    with vecrt.AsyncVectorEnv(counters(2)) as envs:
        envs.reset()
        for policy, keywords, message in [
            (Age, {}, "pass an instance"),
            (idle, {"where": "gpu"}, "`where` must be"),
            (idle, {"where": "workers", "overlap": True}, "`overlap` is for"),
            (idle, {"info_keys": "episode"}, "list of strings"),
            (idle, {"mask_key": 3}, "`mask_key` must be"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                envs.rollout(policy, 2, **keywords)
        assert envs.step([0, 0])[0][:, 2].tolist() == [1, 1]
        with pytest.raises(ValueError, match="`mask_key` is 'legal'"):
            envs.rollout(Age(), 2, mask_key="legal")


def test_a_policy_in_the_caller_may_call_the_envs_but_not_step_them():
    with vecrt.AsyncVectorEnv(counters(4), num_workers=2) as envs:

        def looks(observations):
            assert envs.get_attr("t", observations[:, 0]) == tuple(observations[:, 2])
            with pytest.raises(AttributeError):
                envs.get_attr("nothing")
            return idle(observations)

        for way in ({"where": "caller"}, {"overlap": True}):
            envs.reset()
            assert envs.rollout(looks, 3, **way).observations[::4, 2].tolist() == [0, 1, 2, 3]
            with pytest.raises(RuntimeError, match="while vecrt (is|was) running a policy"):
                envs.rollout(lambda batch: envs.step([0] * 4) and idle(batch), 3, **way)


@pytest.mark.parametrize("stride", tiers([23, 3], 23))
@pytest.mark.parametrize("way", WAYS)
def test_an_interrupt_anywhere_in_a_rollout_leaves_no_wrong_step(way, stride):
    with vecrt.AsyncVectorEnv(counters(4), num_workers=2) as envs:
        envs.reset()
        line = 0
        while interrupted(lambda: envs.rollout(Age(), 2, **WAYS[way]), line):
            try:
                assert envs.step([0] * 4)[0][:, 2].tolist() == list(envs.get_attr("t"))
            except ResetNeeded:
                envs.reset()
            line += stride
    assert line > 300


def test_a_collector_refuses_envs_that_were_moved_and_not_put_back():
    with vecrt.AsyncVectorEnv(counters(2)) as envs:
        collector = Collector(envs)
        collector.collect(Age(), 2)
        states = envs.snapshot()
        envs.step([0, 0])
        with pytest.raises(RuntimeError, match="make a new Collector"):
            collector.collect(Age(), 2)
        envs.restore(states)
        assert collector.collect(Age(), 1).observations[:, 2].tolist() == [2, 2, 3, 3]


def shared_megabytes():
    files = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return sum(os.stat(x).st_blocks for x in files if "memfd:vecrt" in os.path.realpath(x)) / 2048


@needs_linux
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_rollouts_memory_peaks_under_twice_its_size_and_goes_back(restarts, monkeypatch):
    space, samples = spaces.Box(0, 255, (128, 128), np.uint8), []
    release = vecrt.supervisor.local.LocalBackend.release

    def used():
        processes = [psutil.Process(), *[psutil.Process(each.pid) for each in envs.processes]]
        return (
            shared_megabytes() + sum((x := each.memory_info()).rss - x.shared for each in processes) / 2**20
        )

    def measuring(*arguments):  # Memory is at its highest just before some is given back.
        samples.append(used())
        release(*arguments)

    monkeypatch.setattr("vecrt.supervisor.local.LocalBackend.release", measuring)
    fns = [lambda: Scripted(space, [np.ones(space.shape, np.uint8)])] * 16
    with vecrt.AsyncVectorEnv(fns, num_workers=2, max_restarts=restarts) as envs:
        envs.reset()
        before = used()
        assert envs.rollout(idle, 399).observations.nbytes == 100 * 2**20
        assert 90 < max(samples) - before < 150 and used() - before < 20
