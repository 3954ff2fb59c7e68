"""Each env has its own global generators and working folder, whoever shares its worker."""

import contextlib
import ctypes
import functools
import itertools
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import vecrt
from tests.checks import assert_same, interrupted, needs_fork, needs_linux, run_script, without_core
from tests.envs import Counter, Legacy, Scripted, fault, seed_caller
from vecrt.worker import randomness


def draws(envs, steps=6):
    """(steps, envs, numbers)"""
    with envs:
        envs.reset(seed=0)
        return np.array([envs.step(np.zeros(envs.num_envs, int))[0] for _ in range(steps)])


def test_an_env_that_seeds_the_global_generators_draws_what_it_would_alone():
    alone = []
    for seed in range(4):
        env = Legacy()
        env.reset(seed=seed)
        alone.append([env.step(0)[0] for _ in range(6)])
    assert_same(draws(vecrt.AsyncVectorEnv([Legacy] * 4, num_workers=1)), np.swapaxes(alone, 0, 1))


@needs_fork
@pytest.mark.parametrize("seeds", [True, False])
def test_copying_memory_gives_what_the_public_functions_give(monkeypatch, seeds):
    def run():
        seed_caller(3)
        return draws(vecrt.AsyncVectorEnv([lambda: Legacy(seeds)] * 3, num_workers=1, context="fork"))

    assert all(generator.find_memory() for generator in randomness.loaded_generators())
    expected = run()
    with without_core():
        assert_same(run(), expected)
    caller = os.getpid()
    for generator in randomness.loaded_generators():
        find = generator.find_memory
        monkeypatch.setattr(
            generator, "find_memory", lambda find=find: find() if os.getpid() == caller else []
        )
    assert_same(run(), expected)


@needs_fork
def test_the_same_with_torch_loaded(monkeypatch):
    pytest.importorskip("torch")
    test_copying_memory_gives_what_the_public_functions_give(monkeypatch, seeds=True)


def test_an_envs_first_draw_may_come_late_and_be_large():
    class Late(Counter):
        def step(self, action):
            noise = (
                [*np.random.random(2000), *[random.random() for _ in range(2000)]] if self.t == 300 else []
            )
            return *super().step(action)[:4], {"noise": np.array(noise)} if noise else {}

    found = []
    for workers in (1, 3):
        seed_caller(0)
        with vecrt.AsyncVectorEnv([Late] * 3, num_workers=workers) as envs:
            envs.reset()
            found.append([envs.step([0] * 3)[4] for _ in range(301)][-1]["noise"])
    assert_same(*found)
    assert len(np.unique(found[0])) == 12_000


@pytest.mark.parametrize("workers", [0, 2])
def test_two_vector_envs_differ_and_a_seeded_script_repeats(workers):
    def script():
        seed_caller(7)
        both = [
            draws(vecrt.AsyncVectorEnv([lambda: Legacy(seeds=False)] * 2, num_workers=workers)) for _ in "ab"
        ]
        return np.array(both)

    first = script()
    assert len(np.unique(first)) == first.size
    assert_same(script(), first)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_callers_generators_stay_as_they_are(workers):
    seed_caller(1)
    # After one draw, each generator holds a spare number.
    random.gauss(0, 1)
    np.random.normal()
    before = [generator.get_state() for generator in randomness.loaded_generators()]
    draws(vecrt.AsyncVectorEnv([Legacy] * 2, num_workers=workers))
    assert_same([generator.get_state() for generator in randomness.loaded_generators()], before)


def test_a_policy_in_the_worker_does_not_move_the_envs_streams():
    with vecrt.AsyncVectorEnv([Legacy] * 3, num_workers=1) as envs:
        envs.reset(seed=0)
        rollout = envs.rollout(lambda observations: np.random.randint(2, size=len(observations)), 7)
    assert_same(rollout.observations.reshape(-1, 3, 5)[1:7], draws(vecrt.AsyncVectorEnv([Legacy] * 3)))


def test_a_seed_in_worker_init_decides_the_envs_streams():
    def run():
        fns = [lambda: Legacy(seeds=False)] * 2
        return draws(vecrt.AsyncVectorEnv(fns, num_workers=1, worker_init=seed_caller))

    first = run()
    assert len(np.unique(first)) == first.size
    assert_same(run(), first)


@pytest.mark.parametrize("workers", [0, 2])
def test_worker_init_may_repeat_the_callers_seed(workers):
    torch = pytest.importorskip("torch")

    def run(workers):
        seed_caller(5)
        torch.rand(3)
        fns = [lambda: Legacy(seeds=False)] * 2
        return draws(vecrt.AsyncVectorEnv(fns, num_workers=workers, worker_init=lambda _: seed_caller(5)))

    assert_same(run(workers), run(1))


@pytest.mark.extra
def test_a_worker_init_that_imports_torch_and_builds_a_network_leaves_the_envs_streams_alone(tmp_path):
    pytest.importorskip("torch")
    source = """
        import numpy as np, vecrt
        from tests.envs import Scripted
        def draw():
            import torch
            return {"draw": torch.rand(1).item()}
        def build_network(worker):
            import torch
            torch.nn.Linear(3, 3)
        def run(**options):
            np.random.seed(0)
            with vecrt.AsyncVectorEnv([lambda: Scripted(info=draw)] * 2, **options) as envs:
                envs.reset()
                return envs.step([0, 0])[4]["draw"].tolist()
        expected = run(num_workers=1)
        assert run(num_workers=2, worker_init=build_network) == expected
        assert run(num_workers=0, worker_init=build_network) == expected
    """
    assert run_script(tmp_path, source) == ""


def test_a_rebuilt_env_gets_new_streams_and_its_neighbour_keeps_its_own():
    class Drawing(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"draw": np.random.random()}

    found = []
    for actions in (fault(2, 0, "raise"), [0, 0]):
        seed_caller(0)
        with vecrt.AsyncVectorEnv([Drawing] * 2, num_workers=1, max_restarts=1) as envs:
            envs.reset()
            found.append(np.array([envs.step(each)[4]["draw"] for each in ([0, 0], actions, [0, 0], [0, 0])]))
    with_fault, without_fault = found  # Each is (steps, envs).
    assert_same(with_fault[:, 1], without_fault[:, 1])
    assert with_fault[3, 0] not in without_fault


@needs_fork
def test_a_caller_with_another_bit_generator():
    usual = np.random.get_bit_generator()
    found = []
    try:
        for workers in (1, 3):
            seed_caller(0)
            np.random.set_bit_generator(np.random.PCG64(0))
            found.append(draws(vecrt.AsyncVectorEnv([Legacy] * 3, num_workers=workers, context="fork")))
    finally:
        np.random.set_bit_generator(usual)
    assert_same(*found)


class Reseeding(Counter):
    """Replaces NumPy's global bit generator in the step whose action is not 0."""

    def step(self, action):
        if action:
            np.random.set_bit_generator(np.random.PCG64(7))
        return *super().step(0)[:4], {"draw": np.random.random()}


@needs_fork
@pytest.mark.parametrize("path", [contextlib.nullcontext, without_core], ids=["core", "python"])
def test_an_env_that_replaces_the_bit_generator_in_a_step_keeps_it_to_itself(path):
    def run(workers):
        seed_caller(0)
        with path(), vecrt.AsyncVectorEnv([Reseeding] * 2, num_workers=workers, context="fork") as envs:
            envs.reset()
            script = [[0, 0]] * 3 + [[1, 0]] + [[0, 0]] * 2
            return np.array([envs.step(actions)[4]["draw"] for actions in script])

    together = run(workers=1)
    assert_same(together[3:, 0], np.random.Generator(np.random.PCG64(7)).random(3))
    assert_same(together, run(workers=2))


def test_an_env_on_a_thread_may_not_replace_the_bit_generator():
    with vecrt.AsyncVectorEnv([Reseeding] * 2, threads_per_worker=2) as envs:
        envs.reset()
        with pytest.raises(RuntimeError, match="cannot replace NumPy's global bit generator"):
            envs.step([1, 0])


@pytest.mark.slow
def test_an_env_that_is_the_first_to_import_torch(tmp_path):
    pytest.importorskip("torch")
    source = """
        import numpy as np, vecrt
        from tests.envs import Scripted
        def make():
            import torch
            weights = torch.rand(1).item()
            return Scripted(info=lambda: {"draw": weights + torch.rand(1).item()})
        def draws(workers):
            np.random.seed(0)
            with vecrt.AsyncVectorEnv([make] * 3, num_workers=workers) as envs:
                envs.reset()
                return [draw for _ in range(2) for draw in envs.step([0] * 3)[4]["draw"]]
        first = draws(workers=1)
        assert draws(workers=2) == first
        assert len(set(first)) == 6
    """
    assert run_script(tmp_path, source) == ""


@pytest.mark.slow
def test_a_restore_repeats_the_draws_of_an_env_that_imports_torch_in_a_step(tmp_path):
    pytest.importorskip("torch")
    source = """
        import vecrt
        from tests.envs import Counter
        class Late(Counter):
            def step(self, action):
                import torch
                return *super().step(action)[:4], {"draw": torch.rand(1).item()}
        def draws(envs):
            return envs.step([0, 0])[4]["draw"].tolist()
        with vecrt.AsyncVectorEnv([Late] * 2, num_workers=1) as envs:
            envs.reset()
            before_torch = envs.snapshot()
            first = draws(envs)
            with_torch = envs.snapshot()
            second = draws(envs)
            envs.restore(before_torch)
            assert draws(envs) == first
        for states, expected in ((before_torch, first), (with_torch, second)):
            with vecrt.AsyncVectorEnv([Late] * 2, num_workers=1) as without_torch:
                without_torch.reset()
                without_torch.restore(states[::-1])
                assert draws(without_torch) == expected[::-1]
    """
    assert run_script(tmp_path, source) == ""


class Walker(Scripted):
    """Moves into a folder of its own when it is built, or else in its third step."""

    def __init__(self, folder, is_late=False, chdir=os.chdir):
        super().__init__(info=self.look)
        self.folder, self.chdir = folder, chdir
        folder.mkdir(exist_ok=True)
        if not is_late:
            chdir(folder)

    def look(self):
        if self.t == 3:
            self.chdir(self.folder)
        return {"folder": Path.cwd().name}

    def close(self):
        Path("closed").touch()


def native_chdir(folder):
    ctypes.CDLL(None).chdir(os.fsencode(folder))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("chdir", [os.chdir, pytest.param(native_chdir, marks=needs_linux)])
def test_each_env_keeps_the_folder_that_it_moved_to(tmp_path, monkeypatch, workers, chdir):
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    fns = [functools.partial(Walker, tmp_path / name, name != "a", chdir) for name in ("a", "b", "home")]
    with vecrt.AsyncVectorEnv(fns, num_workers=workers) as envs:
        envs.reset()
        seen = [envs.step([0] * 3)[4]["folder"].tolist() for _ in range(4)]
        assert Path.cwd() == home
    assert seen == [["a", "home", "home"]] * 2 + [["a", "b", "home"]] * 2
    assert len(list(tmp_path.glob("*/closed"))) == 3
    assert Path.cwd() == home


@pytest.mark.parametrize("path", [contextlib.nullcontext, without_core], ids=["core", "python"])
def test_after_an_interrupt_at_any_line_the_caller_has_its_own_surroundings(tmp_path, monkeypatch, path):
    def surroundings():
        return Path.cwd(), [generator.get_state() for generator in randomness.loaded_generators()]

    monkeypatch.chdir(tmp_path)
    fns = [functools.partial(Walker, tmp_path / "own"), Scripted]
    with path(), vecrt.AsyncVectorEnv(fns, num_workers=0) as envs:
        before = surroundings()
        for line in itertools.count():
            envs.reset()
            if not interrupted(lambda: envs.step([0, 0]), line):
                break
            assert_same(surroundings(), before)
    assert line > 50


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not delete a working folder")
def test_an_env_whose_folder_was_deleted_does_not_land_in_its_neighbours(tmp_path):
    def write(env):
        with contextlib.suppress(FileNotFoundError):
            Path("note").write_text(env.folder.name)

    with vecrt.AsyncVectorEnv(
        [functools.partial(Walker, tmp_path / name) for name in "ab"], num_workers=1
    ) as envs:
        (tmp_path / "b").rmdir()
        envs.apply(write)
    assert (tmp_path / "a/note").read_text() == "a"
