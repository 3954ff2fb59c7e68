"""An env whose observation space is derived from its observables and sensors."""

import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from gymnasium import spaces

from vecrt.batching.adapter import WriteAdapter
from vecrt.sensing.in_place import InPlaceEnv
from vecrt.sensing.members import MemberSensor, Reader, make_reader
from vecrt.sensing.observable import Declarations, Member
from vecrt.sensing.sensors import Sensor, StackingSensor, write_sensor


class SensorEnv(InPlaceEnv):
    """An ordinary `gymnasium.Env` that returns `self.observe()` from `reset` and `step`.

    Attributes:
        observation_format: "flat" joins the sensors, ordered by name, along the last axis of one Box;
            "dict" gives a Dict by sensor name.
        inherit_observables: False leaves out the observables of base classes.
    """

    observation_format: ClassVar[Literal["flat", "dict"]] = "flat"
    inherit_observables: ClassVar[bool] = True

    _vecrt_declarations: ClassVar[Declarations]
    _vecrt_stepping = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._vecrt_declarations = Declarations(cls, _defining_scope())
        owner = next(base for base in cls.__mro__ if "step" in vars(base))
        if owner is cls and not hasattr(cls.step, "_vecrt_advances"):
            cls.step = _advancing(cls.step)  # type: ignore[method-assign]
        elif owner not in SensorEnv.__mro__ and not hasattr(cls.step, "_vecrt_advances"):
            # A mixin's. It is looked up at each call, since a subclass may put other bases before it.
            def step(self: Any, *args: Any, **kwargs: Any) -> Any:
                return super(cls, self).step(*args, **kwargs)

            cls.step = _advancing(step)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _refuse(cls, cls.observable_errors())
        return super().__new__(cls)

    @classmethod
    def observation_size(cls) -> int:
        """The number of values in the observables: the sum of size x stack. `sensors()` adds to it."""
        return sum(member.size * member.stack for member in _members(cls) if not member.error)

    @classmethod
    def observable_errors(cls) -> list[str]:
        """What is wrong with the observables, one message each. Building the env raises them together."""
        members = _members(cls)
        errors = [member.error for member in members if member.error]
        return errors + _duplicates(member.name for member in members)

    def sensors(self) -> Iterable[Sensor]:
        """Override to add sensors. Called once, when the observation space is first needed."""
        return ()

    @functools.cached_property
    def _vecrt_rig(self) -> "_Rig":
        return _Rig(self)

    @functools.cached_property
    def observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return self._vecrt_rig.space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Seed the env and clear the stacks. Call it first in your own `reset`."""
        super().reset(seed=seed)
        for sensor in self._vecrt_rig.stateful:
            sensor.reset()

    def observe(self) -> Any:
        """Return the current observation, in `observation_buffer()`. Stacks advance only with `step`."""
        rig = self._vecrt_rig
        if rig.blank is None or self._vecrt_target is not None:
            observation = self.observation_buffer()
        else:
            observation = rig.blank()
        for key, write, offset in rig.writes:
            write(self, observation if key is None else observation[key], offset)
        return observation


class _Rig:
    """The sensors of one env, with the space that they fill and the writes that fill it."""

    def __init__(self, env: SensorEnv) -> None:
        cls = type(env)
        sensors = list(env.sensors())
        for member in _members(cls):
            sensor = MemberSensor(env, member)
            sensors.append(StackingSensor(sensor, member.stack) if member.stack > 1 else sensor)
        if not sensors:
            _refuse(cls, ["it has no sensors"])
        _refuse(cls, _duplicates(sensor.name for sensor in sensors))
        self._sensors = sorted(sensors, key=lambda sensor: sensor.name)
        self._format = cls.observation_format
        self.stateful = [sensor for sensor in self._sensors if not isinstance(sensor, MemberSensor)]
        self.space: spaces.Space[Any]
        self.blank: Callable[[], np.ndarray] | None = None
        if self._format == "dict":
            self.space = spaces.Dict({sensor.name: _box([sensor]) for sensor in self._sensors})
        elif self._format == "flat":
            self.space = _box(self._sensors)
            self.blank = functools.partial(np.empty, self.space.shape, self.space.dtype)
        else:
            raise ValueError(f"observation_format must be 'flat' or 'dict', got {self._format!r}")

    @functools.cached_property
    def writes(self) -> list[tuple[str | None, Reader, int]]:
        if self._format == "dict":
            return [(sensor.name, *write) for sensor in self._sensors for write in _plan([sensor])]
        return [(None, *write) for write in _plan(self._sensors)]

    def __getstate__(self) -> dict[str, Any]:
        # The writes hold this env's own sensors, so a copy of the env plans its own.
        return {name: value for name, value in vars(self).items() if name != "writes"}


def _plan(sensors: Sequence[Sensor]) -> list[tuple[Reader, int]]:
    """One write for each sensor, but one for a whole run of plain observables."""
    writes: list[tuple[Reader, int]] = []
    offset = 0
    for plain, run in itertools.groupby(sensors, lambda sensor: isinstance(sensor, MemberSensor)):
        if plain:
            members = tuple(sensor.member for sensor in run if isinstance(sensor, MemberSensor))
            writes.append((make_reader(members), offset * np.dtype(np.float32).itemsize))
            offset += sum(member.size for member in members)
            continue
        for sensor in run:
            writes.append((functools.partial(_write, sensor, WriteAdapter()), offset))
            offset += sensor.shape[-1]
    return writes


def _write(sensor: Sensor, writer: WriteAdapter, env: SensorEnv, array: np.ndarray, offset: int) -> None:
    write_sensor(sensor, writer, array, offset)


def _box(sensors: Sequence[Sensor]) -> spaces.Box:
    kinds: set[tuple[Any, Any]] = {(tuple(sensor.shape[:-1]), np.dtype(sensor.dtype)) for sensor in sensors}
    if len(kinds) > 1:
        listed = ", ".join(f"{sensor.name} {sensor.shape} {np.dtype(sensor.dtype)}" for sensor in sensors)
        raise ValueError(f'these sensors do not fit one Box: {listed}; set observation_format = "dict"')
    front, dtype = kinds.pop()
    shape = (*front, sum(sensor.shape[-1] for sensor in sensors))
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype.type)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return spaces.Box(limits.min, limits.max, shape, dtype.type)
    return spaces.Box(-np.inf, np.inf, shape, dtype.type)


def _members(cls: type[SensorEnv]) -> list[Member]:
    if "_vecrt_members" not in vars(cls):
        found: dict[str, Member] = {}
        for owner in cls.__mro__:
            if owner not in SensorEnv.__mro__:
                declarations = vars(owner).get("_vecrt_declarations")
                if declarations is None:  # A mixin that is no SensorEnv.
                    declarations = Declarations(owner)
                for member in declarations.members():
                    found.setdefault(member.attribute, member)
            if not vars(owner).get("inherit_observables", True):
                break
        cls._vecrt_members = list(found.values())  # type: ignore[attr-defined]
    return vars(cls)["_vecrt_members"]


def _duplicates(names: Iterable[str]) -> list[str]:
    return [f"{count} sensors are named {name!r}" for name, count in Counter(names).items() if count > 1]


def _refuse(cls: type, errors: list[str]) -> None:
    if errors:
        raise TypeError(f"{cls.__name__} cannot be observed:\n" + "\n".join(f"- {text}" for text in errors))


def _defining_scope() -> dict[str, Any]:
    """The local names around a class statement, which its string annotations may use."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in ("_defining_scope", "__init_subclass__", "__new__"):
        frame = frame.f_back
    if frame is None:
        return {}
    return frame.f_globals if frame.f_locals is frame.f_globals else {**frame.f_globals, **frame.f_locals}


def _advancing(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `step` so that the sensors advance once, also when it calls a base class's `step`."""

    @functools.wraps(step)
    def advancing(self: SensorEnv, *args: Any, **kwargs: Any) -> Any:
        if self._vecrt_stepping:
            return step(self, *args, **kwargs)
        for sensor in self._vecrt_rig.stateful:
            sensor.update()
        self._vecrt_stepping = True
        try:
            return step(self, *args, **kwargs)
        finally:
            self._vecrt_stepping = False

    advancing._vecrt_advances = True  # type: ignore[attr-defined]
    return advancing
