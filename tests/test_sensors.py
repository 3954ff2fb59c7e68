from __future__ import annotations

import enum
from typing import Annotated

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import vecrt
from tests.checks import assert_matches_sync, assert_same, run_script
from vecrt import Observable


class Gear(enum.Enum):
    LOW, MIDDLE, HIGH = "lmh"


class Base(vecrt.SensorEnv):
    action_space = spaces.Discrete(2)
    t: Annotated[int, Observable(stack=3)] = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 1
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.observe()  # A stack advances once a step, however often it is written.
        return self.observe(), 0.0, self.t == 5, False, {}


class Rover(Base):
    place: Annotated[vecrt.Vector2, Observable(name="xy")] = vecrt.Vector2(8, 9)
    turn: Annotated[vecrt.Quaternion, Observable()] = vecrt.Quaternion()
    _gear: Annotated[Gear, Observable()] = Gear.MIDDLE

    @Observable()
    @property
    def even(self) -> bool:
        return self.t % 2 == 0


def test_sensors_are_ordered_by_name_and_stacked_oldest_first():
    env = Rover()
    assert Rover.observation_size() == 13
    assert env.observation_space == spaces.Box(-np.inf, np.inf, (13,))
    #                                  Base.t   _gear    even  turn       xy
    assert env.reset()[0].tolist() == [0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 1, 8, 9]
    assert env.step(0)[0].tolist() == [0, 1, 2, 0, 1, 0, 1, 0, 0, 0, 1, 8, 9]
    env.step(0)
    assert env.step(0)[0][:3].tolist() == [2, 3, 4]
    assert env.reset()[0][:3].tolist() == [0, 0, 1]


def test_a_dict_by_name_without_inherited_members():
    class Own(Rover):
        observation_format = "dict"
        inherit_observables = False
        speed: Annotated[float, Observable(stack=2)] = 0.5

    assert {name: value.tolist() for name, value in Own().reset()[0].items()} == {"Own.speed": [0, 0.5]}


def test_errors_are_reported_together():
    class Broken(Base):
        label: Annotated[str, Observable()]
        twin: Annotated[int, Observable(name="Base.t")]
        hidden = Observable()(property(fset=lambda self, value: None))

    errors = [
        "Broken.label has the unsupported type str",
        "Broken.hidden is write-only",
        "2 sensors are named 'Base.t'",
    ]
    assert Broken.observable_errors() == errors
    with pytest.raises(TypeError, match="(?s)label.*hidden.*Base.t"):
        Broken()


def test_a_value_of_the_wrong_type_is_named():
    env = Rover()
    env.place = (1, 2, 3)
    with pytest.raises(TypeError, match="'xy': expected Vector2"):
        env.reset()


class Cameras(Base):
    inherit_observables = False

    def sensors(self):
        depth = vecrt.ImageSensor("depth", (1, 2, 1), lambda pixels: pixels.fill(self.t))
        return [vecrt.StackingSensor(depth, 2), vecrt.ImageSensor("colour", (1, 2, 3), self.paint)]

    def paint(self, pixels):
        pixels[...] = [10, 20, 30]
        self.painted = pixels

    def step(self, action):
        self.t += 1
        return self.observe(), 0.0, self.t == 5, False, {}  # A step's first `observe` is the one in place.

    def scribble(self):
        self.painted[...] = 99


def test_images_lie_side_by_side_on_the_channel_axis():
    env = Cameras()
    env.reset()
    assert env.step(0)[0].tolist() == [[[10, 20, 30, 1, 2]] * 2]


def test_a_sensor_cannot_write_past_its_slice_or_stop_short():
    class Greedy(vecrt.Sensor):
        name, shape = "a", (2,)

        def write(self, writer):
            writer.add_range(values)
            return len(values)

    class Holder(Base):
        def sensors(self):
            return [Greedy(), vecrt.VectorSensor("b", 1, lambda: 5.0)]

    values = [3, 4]
    assert Holder().reset()[0].tolist() == [0, 0, 1, 3, 4, 5]
    values = [1, 2, 3]
    with pytest.raises(IndexError):
        Holder().reset()
    values = [1]
    with pytest.raises(ValueError, match="wrote 1 values"):
        Holder().reset()


@pytest.mark.filterwarnings("ignore:.*infinity", "ignore:.*spec")
def test_it_is_an_ordinary_env():
    check_env(Rover(), skip_render_check=True)


class Drawer(vecrt.InPlaceEnv):
    observation_space = spaces.Dict(image=spaces.Box(0, 255, (2, 2), np.uint8), name=spaces.Text(3))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        observation = self.observation_buffer()
        observation["image"][...] = self.np_random.integers(255)
        self.painted = observation["image"]
        return {**observation, "name": "abc"}, 0.0, self.np_random.random() < 0.3, False, {}

    scribble = Cameras.scribble


@pytest.mark.parametrize("kind", [Cameras, Drawer])
def test_the_target_is_the_batchs_own_memory(kind):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", kind, max_episode_steps=50)
    with vecrt.make_vec(spec, 2, vector_kwargs={"copy": False}) as envs:
        envs.reset()
        batch = envs.step([0, 0])[0]
        envs.call("scribble")
        assert ((batch["image"] if kind is Drawer else batch[..., :3]) == 99).all()


WRAPPED = {
    "plain": Rover,
    "drawn": Drawer,
    "frames": lambda: wrappers.FrameStackObservation(Cameras(), 4),
    "delayed": lambda: wrappers.DelayObservation(Rover(), 3),
    "changed": lambda: wrappers.TransformObservation(Rover(), lambda values: values[::-1], None),
}


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
@pytest.mark.parametrize("name", WRAPPED)
def test_results_equal_syncs_under_any_wrapper(name, mode):
    fns = [WRAPPED[name]] * 3
    assert_matches_sync(vecrt.AsyncVectorEnv(fns, autoreset_mode=mode), fns)


def test_a_class_from_a_script_under_a_clean_start(tmp_path):
    source = """
        from __future__ import annotations
        import enum, gymnasium, vecrt
        from typing import Annotated
        Side = enum.Enum("Side", "LEFT RIGHT")
        class Own(vecrt.SensorEnv):
            action_space = gymnasium.spaces.Discrete(2)
            side: Annotated[Side, vecrt.Observable()] = Side.RIGHT
            def reset(self, *, seed=None, options=None):
                super().reset(seed=seed)
                return self.observe(), {}
        with vecrt.AsyncVectorEnv([Own], context="spawn") as envs:
            observations, _ = envs.reset()
        assert observations.tolist() == [[0.0, 1.0]], observations
    """
    assert run_script(tmp_path, source) == ""


def test_a_misplaced_mark_is_reported():
    class Misplaced(vecrt.SensorEnv):
        maybe: Annotated[float, vecrt.Observable()] | None
        assigned: float = vecrt.Observable()

    first, second = Misplaced.observable_errors()[:2]
    assert "maybe has its mark inside" in first
    assert "assigned needs the form Annotated" in second


def test_an_image_that_is_returned_is_written_or_refused():
    def observe(image):
        class Returning(vecrt.SensorEnv):
            def sensors(self):
                return [vecrt.ImageSensor("eye", (1, 2, 1), lambda pixels: image)]

        return Returning().observe()

    assert_same(observe([[[1], [2]]]), observe(np.uint8([[[1], [2]]])))
    with pytest.raises(TypeError, match="'eye': expected uint8 pixels"):
        observe(np.full((1, 2, 1), 300.0))


def test_several_bases_resolve_as_in_any_class():
    class Seen(vecrt.SensorEnv):
        x: Annotated[float, vecrt.Observable(stack=2)] = 3.0

    class Moves:
        def step(self, action):
            self.x += 1
            return self.observe(), 0, False, False, {}

    class Own(Moves, vecrt.SensorEnv):
        pass

    for bases in ((Seen, Own), (Moves, Seen)):
        env = type("Both", bases, {})()
        env.reset()
        assert [env.step(0)[0].tolist() for _ in range(2)][-1] == [4, 5]
