"""Kill workers at random moments, and check every observation against a counter."""

import argparse
import logging
import os
import random
import signal
import threading
from typing import NamedTuple

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

import vecrt

ENVS, WORKERS, EPISODE = 6, 3, 7


class Witness(gymnasium.Env):
    """Fills a large array and a sequence with (process, step), so that a half-written one would show."""

    observation_space = spaces.Dict(
        block=spaces.Box(0, 2**31, (4096, 2), np.int64),
        trail=spaces.Sequence(spaces.Box(0, 2**31, (2,), np.int64), stack=True),
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.t += 1
        mark = [os.getpid(), self.t]
        observation = {"block": np.tile(mark, (4096, 1)), "trail": np.tile(mark, (self.t + 1, 1))}
        return observation, self.t, self.t == EPISODE, False, {}


class Result(NamedTuple):
    kills: int
    steps: int
    flagged: int
    descriptors: tuple[int, int]  # After a tenth of the kills, and at the end.
    memory: tuple[int, int]


def marks_of(observations: dict) -> np.ndarray:
    marks = observations["block"][:, 0]
    assert (observations["block"] == marks[:, None]).all(), "a block is half written"
    for mark, trail in zip(marks, observations["trail"]):
        assert len(trail) == mark[1] + 1 and (trail == mark).all(), "a trail does not match its block"
    return marks


class Checker:
    """Follows each env.

    Its process may change only with the first reset after it was flagged as restarted.
    """

    def __init__(self, envs: vecrt.AsyncVectorEnv) -> None:
        self._envs = envs
        self._marks = marks_of(envs.reset(seed=0)[0])
        self._ended = self._lost = np.zeros(ENVS, bool)
        self.steps = self.flagged = 0

    def step(self) -> np.ndarray:
        observations, rewards, terminated, truncated, infos = self._envs.step(np.zeros(ENVS, int))
        marks, lost = marks_of(observations), infos.get("restarted", np.zeros(ENVS, bool))
        flagged, lost = lost, lost & ~self._ended  # An episode that had ended is not ended again.
        (pids, counts), (old_pids, old_counts) = marks.T, self._marks.T
        expected = np.where(lost, old_counts, np.where(self._ended, 0, old_counts + 1))
        assert (counts == expected).all(), f"got the steps {counts}, expected {expected}"
        assert ((pids != old_pids) == (self._lost | flagged) & ~lost).all(), "a loss and its flag disagree"
        assert (rewards == np.where(lost, 0, counts)).all() and (truncated == lost).all()
        assert (terminated == (counts == EPISODE) & ~lost).all()
        self._marks, self._ended, self._lost = marks, terminated | truncated, lost
        self.steps += 1
        self.flagged += int(flagged.any())
        return flagged


def soak(kills: int, seed: int = 0, context: str | None = None) -> Result:
    rng, caller, usage = random.Random(seed), psutil.Process(), []
    with vecrt.AsyncVectorEnv(
        [Witness] * ENVS, num_workers=WORKERS, max_restarts=kills, context=context
    ) as envs:
        checker = Checker(envs)
        for kill in range(kills):
            worker = rng.randrange(WORKERS)
            own = envs.stats()[worker]
            timer = threading.Timer(rng.uniform(0, 0.005), os.kill, (own.pid, signal.SIGKILL))
            timer.start()
            while not (lost := checker.step()).any():
                pass
            timer.join()
            assert np.flatnonzero(lost).tolist() == list(own.envs), "other envs were flagged"
            for _ in range(rng.randrange(3)):
                checker.step()
            if kill in (kills // 10, kills - 1):
                usage.append((caller.num_fds(), caller.memory_info().rss))
    return Result(kills, checker.steps, checker.flagged, *zip(*usage))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    logging.getLogger("vecrt").setLevel(logging.ERROR)
    print("No wrong value.", soak(parser.parse_args().kills))
