"""Turn-based games, against a plain loop over `agent_iter`."""

import itertools
import os

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import vecrt
from tests.checks import tiers
from tests.games import GAMES, Knockout, Visit, plain_loop, policy

modes = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
games = pytest.mark.parametrize("name", tiers(GAMES, "knockout", "tictactoe"))


def note_visits(visits, rows, observations, rewards, terminated, truncated, infos):
    """Add what a batch shows to `visits`, which has a list for each row."""
    for at, row in enumerate(rows):
        board, reward = observations["observation"][at].tolist(), rewards[at]
        if terminated[at] or truncated[at]:
            final = infos["final_obs"][at]["observation"].tolist() if "final_obs" in infos else board
            visits[row].append(Visit(final, reward, terminated[at], truncated[at]))
            reward = 0
        if infos["alive"][at]:
            visits[row].append(Visit(board, reward, False, False))


def after_reset(observations, infos):
    nothing = np.zeros(len(infos["alive"]))
    return observations, nothing, nothing, nothing, infos


def play(envs, steps, seed=0):
    rows, seats = range(envs.num_envs), len(envs.agents)
    visits = [[] for _ in rows]
    result = after_reset(*envs.reset(seed=seed))
    note_visits(visits, rows, *result)
    for _ in range(steps):
        result = envs.step(policy(result[0]))
        note_visits(visits, rows, *result)
        is_over = np.repeat(~result[4]["alive"].reshape(-1, seats).any(axis=1), seats)
        if envs.autoreset_mode is AutoresetMode.DISABLED and is_over.any():
            observations, infos = envs.reset(options={"reset_mask": is_over})
            result = after_reset(observations, infos | {"alive": infos["alive"] & is_over})
            note_visits(visits, rows, *result)
    return visits


def assert_begins_as_plain_loop(visits, make, envs, moves):
    expected = [own for seed in range(envs) for own in plain_loop(make, seed, moves)]
    for found, wanted in zip(visits, expected, strict=True):
        assert len(found) >= 5
        assert found == wanted[: len(found)]


@modes
@games
def test_steps_equal_a_plain_loop(name, mode):
    steps = 14 if name == "chess" else 60
    with vecrt.AsyncVectorEnv([GAMES[name]] * 3, num_workers=2, autoreset_mode=mode) as envs:
        assert_begins_as_plain_loop(play(envs, steps), GAMES[name], 3, steps)


def test_steps_on_threads_equal_a_plain_loop():
    with vecrt.AsyncVectorEnv([Knockout] * 3, threads_per_worker=2) as envs:
        assert_begins_as_plain_loop(play(envs, 60), Knockout, 3, 60)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_pool_equals_a_plain_loop(mode):
    visits = [[] for _ in range(12)]
    with vecrt.Pool([Knockout] * 4, batch_size=6, num_workers=2, autoreset_mode=mode) as pool:
        pool.async_reset(seed=0)
        while min(map(len, visits)) < 10:
            result = pool.recv()
            note_visits(visits, result[4]["env_id"], *result)
            pool.send(policy(result[0]), result[4]["env_id"])
    assert_begins_as_plain_loop(visits, Knockout, 4, max(map(len, visits)) * 10)


@modes
@games
def test_after_a_restart_every_player_is_cut_off_and_a_new_game_equals_a_plain_loop(name, mode):
    make = GAMES[name]
    with vecrt.AsyncVectorEnv([make], autoreset_mode=mode, max_restarts=1) as envs:
        observations, infos = envs.reset(seed=0)
        has_played = infos["alive"].copy()
        observations, _, terminated, _, infos = envs.step(policy(observations))
        has_played = (has_played | infos["alive"]) & ~terminated
        envs.processes[0].kill()
        _, rewards, terminated, truncated, infos = envs.step(policy(observations))
        if has_played.any():  # A player of poker may fold at once.
            assert truncated.tolist() == has_played.tolist()
        assert infos["restarted"].all() and not rewards.any() and not terminated.any()
        assert_begins_as_plain_loop(play(envs, 25), make, 1, 25)


@games
@pytest.mark.parametrize("kind", [vecrt.AsyncVectorEnv, vecrt.Pool])
def test_run_episodes_gives_the_returns_of_a_plain_loop(name, kind):
    seeds = range(1 if name == "chess" else 5)
    with kind([GAMES[name]] * 2) as envs:
        episodes = vecrt.run_episodes(envs, policy, [(seed, None) for seed in seeds])
    for seed, episode in zip(seeds, episodes, strict=True):
        visits = plain_loop(GAMES[name], seed, moves=10_000, games=1)
        assert episode.total_reward.tolist() == [sum(visit.reward for visit in own) for own in visits]
        assert episode.length == sum(not (x.terminated or x.truncated) for own in visits for x in own)


class Counting(vecrt.Policy):
    """It counts each player's moves in its state, and refuses to act for one who waits."""

    def initial_state(self):
        return np.zeros((), np.int64)

    def act(self, observations, context):
        assert context.active.all() and context.masks.any(axis=1).all()
        return vecrt.Decision(policy(observations), context.state + 1, {"moves": context.state})


def transitions_of(visits):
    """From one move of a player to its next visit. The last entry counts its earlier moves in that game."""
    found, moves = [], 0
    for visit, following in itertools.pairwise(visits):
        if visit.terminated or visit.truncated:
            moves = 0
            continue
        found.append((visit.board, *following, moves))
        moves += 1
    return found


@pytest.mark.parametrize("where", ["caller", "workers"])
@pytest.mark.parametrize("name", ["knockout", "tictactoe", "poker"])
@modes
def test_a_rollouts_transitions_run_from_turn_to_turn(name, mode, where):
    with vecrt.AsyncVectorEnv([GAMES[name]] * 2, num_workers=2, autoreset_mode=mode) as envs:
        envs.reset(seed=0)
        found, counting = [[] for _ in range(envs.num_envs)], Counting()
        for steps in (1, 7, 2, 30, 1, 9):
            rollout = envs.rollout(counting, steps, mask_key="action_mask", where=where)
            boards = rollout.observations["observation"]
            for time, row in zip(*rollout.valid.nonzero()):
                place = time * envs.num_envs + row
                assert rollout.masks[place].tolist() == rollout.observations["action_mask"][place].tolist()
                assert rollout.starts[time, row] == (rollout.extras["moves"][time, row] == 0)
                outcome = rollout.rewards, rollout.terminated, rollout.truncated, rollout.extras["moves"]
                next_board = boards[rollout.next_rows[time, row]].tolist()
                found[row].append((boards[place].tolist(), next_board, *[x[time, row] for x in outcome]))
    expected = [transitions_of(own) for seed in range(2) for own in plain_loop(GAMES[name], seed, 50)]
    for own, wanted in zip(found, expected, strict=True):
        assert len(own) >= 5
        assert own == wanted[: len(own)]


def test_a_snapshot_of_a_game_goes_on_as_the_game_does():
    with vecrt.AsyncVectorEnv([GAMES["connect four"]] * 2) as envs:
        observations, _ = envs.reset(seed=0)
        for _ in range(5):
            observations = envs.step(policy(observations))[0]
        states = envs.snapshot()

        def go_on(observations):
            visits = [[] for _ in range(4)]
            for _ in range(40):
                result = envs.step(policy(observations))
                note_visits(visits, range(4), *result)
                observations = result[0]
            return visits

        expected = go_on(observations)
        envs.restore(states)
        assert go_on(observations) == expected


@pytest.mark.parametrize("where", ["caller", "workers"])
def test_no_return_runs_from_a_game_that_was_lost_into_the_next(where, tmp_path):
    class Fragile(Knockout):
        def step(self, action):
            if self.moves == 6 and not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                os._exit(1)
            super().step(action)

    with vecrt.AsyncVectorEnv([Fragile], max_restarts=1) as envs:
        envs.reset(seed=0)
        rollout = envs.rollout(lambda seen: np.ones(len(seen["observation"]), int), 20, where=where)
    ends = rollout.terminated | rollout.truncated
    assert (tmp_path / "crashed").exists() and rollout.starts[1:].any()
    assert (ends[:-1] & rollout.valid[1:]).tolist() == rollout.starts[1:].tolist()


def test_a_games_masks_may_come_from_its_action_masks():
    class OnlyOne(Knockout):
        def action_masks(self):
            return [False, True, False]

    class FirstLegal(vecrt.Policy):
        def act(self, observations, context):
            return context.masks.argmax(axis=1)

    with vecrt.AsyncVectorEnv([OnlyOne] * 2) as envs:
        envs.reset(seed=0)
        rollout = envs.rollout(FirstLegal(), 20, mask_key="action_masks")
    assert set(rollout.actions[rollout.valid]) == {1}


def test_an_illegal_move_ends_a_game_as_in_a_plain_loop():
    plain = GAMES["tictactoe"]()
    plain.reset()
    plain.step(0)
    plain.step(0)
    expected = {}
    for agent in plain.agent_iter():
        expected[agent] = plain.last()[1:4]
        plain.step(None)
    with vecrt.AsyncVectorEnv([GAMES["tictactoe"]]) as envs:
        envs.reset()
        envs.step([0, 0])
        _, rewards, terminated, truncated, _ = envs.step([0, 0])
        assert dict(zip(envs.agents, zip(rewards, terminated, truncated))) == expected
    assert rewards.tolist() == [0, -1]
