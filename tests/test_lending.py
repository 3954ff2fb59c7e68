import os
import threading

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import vecrt
from tests.checks import extra, needs_linux

pytestmark = needs_linux


class Clock(gymnasium.Env):
    """Fills a large image with the number of calls so far."""

    observation_space = spaces.Box(0, 255, (1 << 19,), np.uint8)
    action_space = spaces.Discrete(1)
    calls = 0

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        self.calls += 1
        return np.full(1 << 19, self.calls % 256, np.uint8), 0.0, False, False, {}


def holds(batch, values):
    return (np.asarray(batch).reshape(len(values), -1) == np.uint8(values)[:, None]).all()


moves = st.tuples(
    st.sampled_from(["step", "step", "reset", "keep", "view", "drop", "edit"]), st.integers(0, 99)
)


@extra
@given(st.lists(moves, min_size=15, max_size=40), st.integers(0, 2))
def test_what_the_caller_keeps_never_changes(script, workers):
    kept, calls = [], np.ones(3, int)
    with vecrt.AsyncVectorEnv([Clock] * 3, num_workers=workers) as envs:
        batch, shown = envs.reset()[0], calls.copy()
        for move, number in script:
            if move in ("step", "reset"):
                mask = np.arange(3) == number % 3
                if move == "step":
                    batch, *_ = envs.step([0] * 3)
                    calls += 1
                else:
                    batch, _ = envs.reset(options={"reset_mask": mask})
                    calls += mask
                shown = calls.copy()
            elif move == "edit":
                batch[number % 3] = shown[number % 3] = 200 + number % 50
            elif move == "drop":
                del kept[number % 3 :: 2]
            else:
                kept.append((batch if move == "keep" else memoryview(batch[...]), shown))
            assert holds(batch, shown)
    assert all(holds(*pair) for pair in kept)


def test_a_large_batch_is_lent_and_keeping_all_costs_what_copies_would():
    process = psutil.Process()
    with vecrt.AsyncVectorEnv([Clock] * 4) as envs:
        assert not envs.reset()[0].flags.owndata
        before = process.memory_info().rss
        descriptors = process.num_fds()
        kept = [envs.step([0] * 4)[0] for _ in range(60)]
        assert all(holds(batch, [step + 2] * 4) for step, batch in enumerate(kept))
        assert process.memory_info().rss - before < 1.1 * sum(batch.nbytes for batch in kept)
        assert process.num_fds() - descriptors < 8


def test_a_forked_child_keeps_a_batch_that_its_parent_drops():
    with vecrt.AsyncVectorEnv([Clock] * 4) as envs:
        batch = envs.reset()[0]
        wait, go = os.pipe()
        if (child := os.fork()) == 0:
            os.read(wait, 1)
            os._exit(0 if holds(batch, [1] * 4) else 1)
        batch = None
        for _ in range(8):
            envs.step([0] * 4)
        os.write(go, b"!")
        assert os.waitpid(child, 0)[1] == 0
    os.close(wait)
    os.close(go)


def test_views_last_until_the_next_step():
    with vecrt.AsyncVectorEnv([Clock] * 2, copy=False) as envs:
        envs.reset()
        view = envs.step([0, 0])[0]
        assert holds(view, [2, 2])
        assert not view.flags.owndata


def test_closing_frees_the_batches_while_a_later_fork_holds_the_file():
    envs = vecrt.AsyncVectorEnv([Clock] * 4)
    envs.reset()
    envs.step([0] * 4)
    with open(os.dup(envs._supervisor.backend.file.fd)) as file:
        assert os.fstat(file.fileno()).st_blocks * 512 > 4 << 20
        envs.close()
        assert os.fstat(file.fileno()).st_blocks * 512 < 1 << 16


def test_a_forked_child_that_closes_ends_nothing():
    with vecrt.AsyncVectorEnv([Clock] * 4) as envs:
        batch = envs.reset()[0]
        if (child := os.fork()) == 0:
            envs.close()
            os._exit(0)
        os.waitpid(child, 0)
        assert holds(batch, [1] * 4)
        assert holds(envs.step([0] * 4)[0], [2] * 4)


def test_edits_survive_forks_in_another_thread():
    with vecrt.AsyncVectorEnv([Clock] * 8) as envs:
        batch = envs.reset()[0]
    editor = threading.Thread(target=lambda: [np.add(batch, 1, out=batch) for _ in range(1000)])
    editor.start()
    while editor.is_alive():
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
    assert holds(batch, [1001 % 256] * 8)


@pytest.mark.parametrize("copy", [True, False])
def test_kept_batches_hold_no_descriptor(copy):
    kept, counts = [], []
    for _ in range(5):
        with vecrt.AsyncVectorEnv([Clock] * 4, copy=copy) as envs:
            kept.append(envs.reset()[0])
        counts.append(psutil.Process().num_fds())
    assert counts[-1] <= counts[0]
    assert all(holds(batch, [1] * 4) for batch in kept)
