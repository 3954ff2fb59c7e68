"""What the learners learn from, as pure functions over arrays of T steps by N envs."""

import numpy as np


def discounted_returns(
    rewards: np.ndarray, ended: np.ndarray, gamma: float, carried: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray | float]:
    """Each episode's discounted sum of the rewards so far, (T, N), and the (N,) to carry into the next."""
    returns = rewards.copy()
    for row, kept in zip(returns, gamma * ~ended):
        row += carried
        carried = row * kept
    return returns, carried


def sequences(valid: np.ndarray, starts: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut the valid steps into runs of up to `longest`, each of one env and one episode.

    `starts` marks the steps that follow no valid step of their episode. Returns the rows `t * N + i` of the
    runs, one run after another, and their lengths.
    """
    steps, n = valid.shape
    times = np.arange(steps)[:, None]
    is_first = (times - np.maximum.accumulate(times * starts)) % longest == 0
    rows = (times * n + np.arange(n)).T[valid.T]
    return rows, np.diff(np.flatnonzero(is_first.T[valid.T]), append=len(rows))
