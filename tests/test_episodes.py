"""Lists of scenarios, on a vector env and on a pool."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecrt
from tests.acting import Party, Remembers, Walk, idle, play_party, play_walk
from tests.checks import assert_same, modes
from tests.envs import FAULTS, SPACES, Counter, Mortal, Sampler, counters, fail


def on_pool(fns, **settings):
    rows = 3 if fns[0] is Party else 1
    return vecrt.Pool(fns, batch_size=rows * max(1, len(fns) // 2), **settings)


classes = pytest.mark.parametrize("make_envs", [vecrt.AsyncVectorEnv, on_pool], ids=["lockstep", "pool"])


@classes
@modes
@pytest.mark.parametrize(("count", "workers"), [(1, 1), (4, 2), (12, 3)])
def test_a_stateful_policy_plays_as_in_a_plain_loop_also_across_a_kill(
    make_envs, mode, count, workers, tmp_path
):
    scenarios = [(key, {"key": 10 + key}) for key in range(9)]
    announced = []
    fns = [lambda: Mortal(Walk(), tmp_path / "died", 2)] + [Walk] * (count - 1)
    with make_envs(fns, autoreset_mode=mode, num_workers=workers, max_restarts=1) as envs:
        episodes = vecrt.run_episodes(
            envs, Remembers(), scenarios, mask_key="legal", record=True, on_episode=announced.append
        )
    assert (tmp_path / "died").exists()
    assert sorted(each.seed for each in announced) == list(range(9))
    for (seed, options), episode in zip(scenarios, episodes):
        ((steps, total),) = play_walk(options["key"]).values()
        assert episode.seed == seed
        assert episode.options == options
        assert episode.error is None
        assert (episode.total_reward, episode.length) == (total, len(steps))
        assert episode.terminated == steps[-1].terminated
        assert episode.info["t"] == len(steps)
        assert episode.observations.tolist() == [x.observation for x in steps] + [steps[-1].next_observation]
        assert episode.actions.tolist() == [step.action for step in steps]
        assert episode.rewards.tolist() == [step.reward for step in steps]


@classes
@modes
def test_agents_have_an_entry_each(make_envs, mode):
    with make_envs([Party] * 2, autoreset_mode=mode) as envs:
        scenarios = [(0, {"key": key}) for key in range(3)]
        episodes = vecrt.run_episodes(envs, Remembers(), scenarios, mask_key="legal", record=True)
    for key, episode in enumerate(episodes):
        totals = [
            sum(x[1] for first, x in play_party(key).items() if first[1] == agent) for agent in range(3)
        ]
        assert episode.total_reward.tolist() == pytest.approx(totals)
        assert (episode.length, episode.terminated) == (6, False)
        assert [last["t"] for last in episode.last] == [6, 5, 6]
        assert [len(observations) for observations in episode.observations] == [7, 7, 7]
        assert [set(np.flatnonzero(valid)) for valid in episode.valid] == Party.STAYS


def test_what_an_absent_agent_was_given_does_not_depend_on_earlier_episodes():
    scenarios = [(0, {"key": key}) for key in range(3)]
    found = []
    for count in (1, 3):
        with vecrt.AsyncVectorEnv([Party] * count) as envs:
            episodes = vecrt.run_episodes(envs, Remembers(), scenarios, mask_key="legal", record=True)
        found.append([episode.actions for episode in episodes])
    assert_same(*found)


def test_last_has_what_only_an_earlier_info_had_and_max_steps_cuts():
    class Early(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"success": True} if self.t == 2 else {"t": self.t}

    with vecrt.AsyncVectorEnv([Early]) as envs:
        (episode,) = vecrt.run_episodes(envs, idle, [(0, None)], max_steps=4)
    assert (episode.length, episode.terminated, episode.observations) == (4, False, None)
    assert episode.info == {"t": 4}
    assert episode.last == {"t": 4, "success": True}


class Cursed(gymnasium.Wrapper):
    """The options say at which step the episode fails, and how. Step 0 is the reset, which needs options."""

    def __init__(self):
        super().__init__(Sampler(SPACES["nested"]))

    def reset(self, *, seed=None, options=None):
        self.t, self.curse = 0, options["curse"]
        fail(self.curse.get(0))
        return self.env.reset(seed=seed)

    def step(self, action):
        self.t += 1
        fail(self.curse.get(self.t))
        return self.env.step(action)[0], 1.0, self.t == 4, False, {}


def ones(observations):
    return np.ones(len(observations["image"]), int)


@classes
@pytest.mark.parametrize("workers", [1, 2])
def test_failures_come_back_as_episodes_and_the_others_go_on(make_envs, workers):
    curses = [{0: "raise"}, {}, {3: "raise"}, {}, {2: "kill"}, {}, {0: "exit"}, {1: "hang"}, {}, {}]
    scenarios = [(seed, {"curse": curse}) for seed, curse in enumerate(curses)]
    with make_envs([Cursed] * 4, num_workers=workers, step_timeout=1.5) as envs:
        episodes = vecrt.run_episodes(envs, ones, scenarios, record=True, on_error="record")
        healthy = vecrt.run_episodes(envs, ones, [(seed, {"curse": {}}) for seed in range(10)], record=True)
        assert [worker.restarts for worker in envs.stats()] == [0] * workers
    failed = {each.seed: (each.length, len(each.actions)) for each in episodes if each.error}
    assert failed == {0: (0, 0), 2: (2, 3), 4: (1, 2), 6: (0, 0), 7: (0, 1)}
    for seed, kind in {
        0: ZeroDivisionError,
        2: ZeroDivisionError,
        4: vecrt.WorkerError,
        7: TimeoutError,
    }.items():
        assert isinstance(episodes[seed].error, kind)
    for episode, expected in zip(episodes, healthy):
        assert (
            episode.total_reward == episode.length == (4 if episode.error is None else len(episode.rewards))
        )
        images = episode.observations["image"]
        assert_same(images, expected.observations["image"][: len(images)])


@classes
@pytest.mark.parametrize(("step", "kind"), [(0, "raise"), (2, "raise"), (2, "kill")])
def test_an_error_names_its_scenario(make_envs, step, kind):
    scenarios = [(4300 + number, {"curse": {step: kind} if number == 21 else {}}) for number in range(50)]
    with make_envs([Cursed] * 4, num_workers=2) as envs, pytest.raises(Exception) as caught:
        vecrt.run_episodes(envs, ones, scenarios)
    (note,) = [note for note in caught.value.__notes__ if "was playing" in note]
    assert f"episodes[21]: seed=4321, options={{'curse': {{{step}: '{kind}'}}}}" in note


@classes
def test_recycling_waits_for_the_episodes_and_still_happens(make_envs):
    class Varied(Counter):
        def reset(self, *, seed=None, options=None):
            self.length = 10 + seed % 7
            return super().reset(seed=seed)[0], {"pid": self.pid()}

    with make_envs([Varied] * 3, num_workers=1, recycle_steps=5) as envs:
        episodes = vecrt.run_episodes(envs, idle, [(seed, None) for seed in range(9)])
    assert [each.length for each in episodes] == [10 + seed % 7 for seed in range(9)]
    assert len({each.last["pid"] for each in episodes}) == 3


@modes
def test_a_pool_goes_on_afterwards(mode):
    with vecrt.Pool(counters(3, length=2), batch_size=1, autoreset_mode=mode) as pool:
        assert vecrt.run_episodes(pool, idle, [(0, None)])[0].length == 2
        steps = sorted(pool.recv()[0][0, 2] for _ in range(3))
    assert steps == ([0, 0, 0] if mode.name == "SAME_STEP" else [0, 0, 2])


@classes
def test_each_episode_gets_a_video_with_all_its_frames(make_envs, tmp_path):
    imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")
    make = functools.partial(Counter, length=3)
    fns = [lambda: Mortal(make(), tmp_path / "died", 3), make]
    with make_envs(fns, autoreset_mode="SameStep", max_restarts=1) as envs:
        vecrt.run_episodes(envs, idle, [(seed, None) for seed in range(3)], video=tmp_path / "videos")
        with pytest.raises(FileExistsError, match="episode-0000.mp4"):
            vecrt.run_episodes(envs, idle, [(0, None)], video=tmp_path / "videos")
    paths = sorted((tmp_path / "videos").iterdir())
    assert [imageio_ffmpeg.count_frames_and_secs(path)[0] for path in paths] == [4, 4, 4]


def test_text_actions_are_recorded():
    make = functools.partial(Sampler, spaces.Text(3), spaces.Text(3))
    with vecrt.AsyncVectorEnv([make] * 2) as envs:
        for episode in vecrt.run_episodes(envs, list, [(seed, None) for seed in range(3)], record=True):
            assert episode.actions == episode.observations[:-1]


def test_bad_arguments_change_nothing():
    with vecrt.AsyncVectorEnv(counters(1)) as envs:
        envs.reset()
        for scenarios, keywords, message in [
            ([1], {}, r"episodes\[0\]` must be \(seed, options\)"),
            (
                [(0, None), (0, {"lines": (line for line in ())})],
                {},
                r"episodes\[1\]\[1\]` cannot be pickled",
            ),
            ([(0, None)], {"on_error": "ignore"}, "`on_error` must be"),
            ([(0, None)], {"on_episode": 3}, "`on_episode` must be"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                vecrt.run_episodes(envs, idle, scenarios, **keywords)
        assert envs.step([FAULTS.index(None)])[0].tolist() == [[0, 0, 1]]
