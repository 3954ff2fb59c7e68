"""Random sequences of calls and faults, against an oracle."""

import collections
import contextlib
import random

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import vecrt
from tests.checks import interrupted, tiers
from tests.envs import FAULTS, counters

N, LENGTH = 5, 4
FAULT_ODDS = {None: 85, "raise": 8, "kill": 4, "sleep": 0.4, "hang": 0.4}


class Oracle:
    """Where each counter stands, and which losses may or must be reported."""

    def __init__(self, envs, recycles):
        self.mode, self.recycles = envs.autoreset_mode, recycles
        self.peers = {env: list(worker.envs) for worker in envs.stats() for env in worker.envs}
        self.t, self.ended = [0] * N, [False] * N
        self.may = collections.Counter()  # For each env, the losses that it has yet to report.
        self.must = set()
        # In a pool, a loss may come between an env's result and the moment at which that is read.
        self.reports_all_at_once = isinstance(envs, vecrt.AsyncVectorEnv)

    def action(self, env, rng):
        kind = rng.choices(list(FAULT_ODDS), list(FAULT_ODDS.values()))[0]
        if kind in ("raise", "kill", "hang") and not self.ended[env]:
            self.must.add(env)
            self.may.update([env] if kind == "raise" else self.peers[env])
        return FAULTS.index(kind)

    def kill(self, envs, worker):
        envs.processes[worker].kill()
        self.may.update(list(envs.stats()[worker].envs))

    def interrupt(self):
        """If an env was being rebuilt, its whole worker is replaced."""
        for env in list(+self.may):
            self.may.update(self.peers[env])

    def flagged(self, env, infos, row):
        found = "restarted" in infos and bool(infos["restarted"][row])
        assert found <= (self.may[env] > 0 or self.recycles) and found >= (env in self.must)
        self.must.discard(env)
        if self.reports_all_at_once:
            self.may[env] = 0
        elif found and self.may[env]:
            self.may[env] -= 1
        return found

    def check_reset(self, env, observation):
        assert observation[::2].tolist() == [env, 0]
        self.t[env], self.ended[env] = 0, False
        self.must.discard(env)

    def check_step(self, env, result, row):
        observation, reward, terminated, truncated = (part[row] for part in result[:4])
        is_flagged, is_same_step = self.flagged(env, result[4], row), self.mode is AutoresetMode.SAME_STEP
        if self.ended[env]:
            assert (reward, terminated, truncated) == (0, False, False)
            return self.check_reset(env, observation)
        # A step that had finished its episode arrives, even if its worker is lost afterwards.
        is_lost = is_flagged and not (is_same_step and terminated)
        self.t[env] += not is_lost
        expected = (0, False, True) if is_lost else (1, self.t[env] == LENGTH, False)
        assert (reward, terminated, truncated) == expected
        self.ended[env] = terminated or truncated
        if self.ended[env] and is_same_step:
            assert result[4]["final_obs"][row][::2].tolist() == [env, self.t[env]]
            return self.check_reset(env, observation)
        assert observation[::2].tolist() == [env, self.t[env]]


def settings(seed, monkeypatch):
    monkeypatch.setattr("vecrt.supervisor.restarts._FIRST_DELAY", 0)
    rng = random.Random(seed)
    options = {"autoreset_mode": list(AutoresetMode)[seed % 3], "num_workers": rng.randint(1, 3)}
    return rng, options | {
        "max_restarts": 10**6,
        "step_timeout": 1,
        "recycle_steps": rng.choice([None, None, 7]),
    }


seeds = pytest.mark.parametrize("seed", tiers(range(6), 0, 1, 2))


@seeds
def test_the_vector_env(make_envs, seed, monkeypatch):
    rng, options = settings(seed, monkeypatch)
    with make_envs(counters(N, length=LENGTH), **options) as envs:
        oracle = Oracle(envs, bool(options["recycle_steps"]))

        def reset(mask):
            observations, infos = envs.reset(options={"reset_mask": mask})
            for env in mask.nonzero()[0]:
                oracle.flagged(env, infos, env)
                oracle.check_reset(env, observations[env])
            assert observations[:, 2].tolist() == oracle.t

        reset(np.ones(N, bool))
        for move in rng.choices(
            ["step", "mask", "reset", "call", "kill", "interrupt"], [12, 3, 2, 2, 1, 1], k=70
        ):
            mask = np.array([move != "mask" or rng.random() < 0.6 for _ in range(N)])
            if move in ("step", "mask"):
                if oracle.mode is AutoresetMode.DISABLED and any(oracle.ended):
                    reset(np.array(oracle.ended))
                envs.step_async(
                    np.array([oracle.action(env, rng) if mask[env] else 0 for env in range(N)]), mask
                )
                result = None
                while result is None:
                    with contextlib.suppress(TimeoutError):
                        result = envs.step_wait(rng.choice([0, 0.02, None]))
                for env in mask.nonzero()[0]:
                    oracle.check_step(env, result, env)
                assert result[0][:, 2].tolist() == oracle.t and not any(
                    part[~mask].any() for part in result[1:4]
                )
            elif move == "reset":
                reset(np.arange(N) % 3 == rng.randrange(3))
            elif move == "call":
                assert envs.get_attr("name") == tuple(range(N))
            elif move == "kill":
                oracle.kill(envs, rng.randrange(envs.num_workers))
            else:
                interrupted(lambda: envs.reset(), rng.randrange(200))
                reset(np.ones(N, bool))


@seeds
def test_the_pool(make_pool, seed, monkeypatch):
    rng, options = settings(seed, monkeypatch)
    with make_pool(counters(N, length=LENGTH), rng.randint(1, N), **options) as pool:
        oracle, resetting = Oracle(pool, bool(options["recycle_steps"])), set(range(N))
        pool.async_reset()
        for move in rng.choices(["step", "call", "kill", "interrupt"], [16, 2, 1, 1], k=90):
            if move == "call":
                assert pool.get_attr("name") == tuple(range(N))
            elif move == "kill":
                oracle.kill(pool, rng.randrange(pool.num_workers))
            elif move == "interrupt":
                interrupted(pool.recv, rng.randrange(100))
                oracle.interrupt()
                pool.async_reset()
                resetting = set(range(N))
            else:
                try:
                    result = pool.recv(rng.choice([0, 0.02, None]))
                except TimeoutError:
                    continue
                for row, env in enumerate(result[4]["env_id"].tolist()):
                    if env in resetting:
                        oracle.check_reset(env, result[0][row])
                        oracle.flagged(env, result[4], row)
                    else:
                        oracle.check_step(env, result, row)
                    resetting.discard(env)
                    if (oracle.ended[env] and oracle.mode is AutoresetMode.DISABLED) or rng.random() < 0.1:
                        pool.async_reset(env_id=[env])
                        resetting.add(env)
                    else:
                        pool.send(np.array([oracle.action(env, rng)]), [env])


def test_the_oracle_takes_a_second_flag_for_one_loss_as_false():
    with vecrt.AsyncVectorEnv(counters(N), num_workers=1) as envs:
        oracle = Oracle(envs, recycles=False)
    oracle.may[0] = 1
    assert oracle.flagged(0, {"restarted": [True]}, 0)
    with pytest.raises(AssertionError):
        oracle.flagged(0, {"restarted": [True]}, 0)
