"""What a worker has already stays the same object there, and what is sent is as the caller has it now."""

import random

import numpy as np
import pytest

import vecrt
from tests.checks import needs_fork, run_script
from tests.envs import Counter, seed_caller


def test_the_scripts_classes_and_constants_are_the_same_in_a_worker(tmp_path, context):
    source = """
        import dataclasses, enum, sys, gymnasium, vecrt
        Level = enum.Enum("Level", "EASY HARD")
        @dataclasses.dataclass
        class Task:
            size: int
        class Tile:
            name = "wall"
        WALL, unset = Tile(), object()
        class Game(gymnasium.Env):
            observation_space, action_space = gymnasium.spaces.MultiBinary(4), gymnasium.spaces.Discrete(2)
            def reset(self, *, seed=None, options=None):
                level, task, tile, default = options.values()
                same = [level is Level.HARD, task == Task(3), tile is WALL, default is unset]
                return same, {"level": Level.EASY, "task": task}
        gymnasium.register("Game-v0", entry_point=Game)
        options = {"level": Level.HARD, "task": Task(3), "tile": WALL, "default": unset}
        started = {"context": sys.argv[1]}
        with vecrt.make_vec("Game-v0", 1, vector_kwargs=started, disable_env_checker=True) as envs:
            observations, infos = envs.reset(options=options)
            assert observations.tolist() == [[1, 1, 1, 1]], observations
            assert infos["level"][0] is Level.EASY
            assert infos["task"][0] == Task(3)
            WALL.name = "door"
            assert envs.apply(lambda env: (isinstance(env.unwrapped, Game), WALL.name)) == ((True, "door"),)
    """
    assert run_script(tmp_path, source, context) == ""


def test_an_object_that_is_sent_again_reads_the_scripts_globals_as_they_are_now(tmp_path, context):
    source = """
        import sys, gymnasium, vecrt
        GAIN, TABLE, visits = 1, {"bonus": 0}, 0
        def bonus():
            return TABLE["bonus"]
        class Shaper:
            offset = 0
            def __call__(self):
                global visits
                visits += 1
                return GAIN + bonus() + self.offset, visits
        class Game(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(2)
            shaper = None
            def shaped(self):
                return *self.shaper(), type(self.shaper) is Shaper
        GAIN = 2
        ours = vecrt.AsyncVectorEnv([Game], context=sys.argv[1])
        def send():
            ours.set_attr("shaper", Shaper())
            return ours.call("shaped")[0]
        assert send() == (2, 1, True)
        GAIN = 3
        assert send() == (3, 2, True)
        TABLE["bonus"] = 10
        Shaper.offset = 100
        assert send() == (113, 3, True)
        Shaper.__call__ = lambda self: (-GAIN, 0)
        assert send() == (-3, 0, True)
        assert visits == 0
    """
    assert run_script(tmp_path, source, context) == ""


def test_old_reset_options_do_not_undo_a_newer_value(context):
    weights = np.ones(2)

    class Scorer:
        def score(self):
            return weights.sum()

    with vecrt.AsyncVectorEnv([lambda: Counter(length=1)], context=context) as envs:
        envs.reset()
        envs.set_reset_options({"scorer": Scorer()})
        weights[:] = 5
        envs.set_attr("scorer", Scorer())
        envs.step([0])
        envs.step([0])
        assert envs.apply(lambda env: env.scorer.score()) == (10,)


def test_a_class_that_comes_back_from_a_worker_changes_nothing_in_the_caller(context):
    class Note:
        count = 0

    def make_note(env):
        Note.count += 1
        return Note(), Note.count

    with vecrt.AsyncVectorEnv([Counter], context=context) as envs:
        (note, first), (_, second) = envs.apply(make_note) + envs.apply(make_note)
    assert (type(note), first, second, Note.count) == (Note, 1, 2, 0)


@needs_fork
@pytest.mark.parametrize("workers", [0, 1])
def test_nested_constants_and_a_function_that_assigns_a_global(tmp_path, workers):
    """A script, since the constants and the global must belong to `__main__`."""
    source = """
        import sys, gymnasium, vecrt
        class Tile:
            pass
        class Map:
            DOOR = Tile()
        TILES, LEVEL, STRIDE = {"floors": [Tile()]}, 1, 1
        def raise_level(env):
            global LEVEL
            LEVEL += STRIDE
        class Game(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(2)
            def check(self, floor, door):
                return floor in TILES["floors"], door is Map.DOOR, LEVEL
        with vecrt.AsyncVectorEnv([Game], num_workers=int(sys.argv[1]), context="fork") as envs:
            envs.apply(raise_level)
            STRIDE = 10
            envs.apply(raise_level)
            assert envs.call("check", TILES["floors"][0], Map.DOOR) == ((True, True, 1 + 1 + 10),)
    """
    assert run_script(tmp_path, source, workers) == ""


def test_a_function_of_a_global_generator_stays_the_envs_own(context):
    rand, gauss = np.random.rand, random.gauss

    def draw(env):
        seed_caller(1)
        return rand(), gauss(0, 1)

    with vecrt.AsyncVectorEnv([Counter] * 2, num_workers=1, context=context) as envs:
        assert envs.apply(draw) == (draw(None),) * 2
