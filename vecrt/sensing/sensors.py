"""Sensors: named sources of values that write through a `WriteAdapter`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vecrt.batching.adapter import WriteAdapter


class Sensor:
    """A source of one part of an observation. Subclasses set `name` and `shape`, and implement `write`.

    Attributes:
        name: Unique within the env. It orders a flat observation, and is the key in a Dict one.
        shape: The shape of the values that the sensor writes.
        dtype: Their dtype.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DTypeLike = np.float32

    def write(self, writer: WriteAdapter) -> int:
        """Write every value of the current observation, and return how many there were."""
        raise NotImplementedError

    def update(self) -> None:
        """Called once at the start of each step."""

    def reset(self) -> None:
        """Called at the start of each episode."""


def write_sensor(sensor: Sensor, writer: WriteAdapter, array: np.ndarray, offset: int = 0) -> None:
    """Have `sensor` fill its slice of `array`, which starts at `offset` on the last axis."""
    writer.set_target(array, offset, size=sensor.shape[-1])
    written = sensor.write(writer)
    if written != math.prod(sensor.shape):
        raise ValueError(f"sensor {sensor.name!r} has shape {sensor.shape} but wrote {written} values")


def _write_block(sensor: Sensor, writer: WriteAdapter, values: Any) -> int:
    if np.shape(values) != sensor.shape:
        raise ValueError(f"sensor {sensor.name!r}: expected shape {sensor.shape}, got {np.shape(values)}")
    writer[...] = values
    return math.prod(sensor.shape)


class VectorSensor(Sensor):
    """A vector of floats that a function returns.

    Args:
        name: The sensor's name, unique within the env.
        size: The number of floats.
        read: Returns the present values.
    """

    def __init__(self, name: str, size: int, read: Callable[[], Any]) -> None:
        self.name = name
        self.shape = (size,)
        self._read = read

    def write(self, writer: WriteAdapter) -> int:
        return _write_block(self, writer, np.atleast_1d(self._read()))


class ImageSensor(Sensor):
    """An image that a function draws.

    Args:
        name: The sensor's name, unique within the env.
        shape: (height, width, channels).
        draw: Fills the array that it is given, or returns another image of that shape.
        dtype: The dtype of the pixels.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, int, int],
        draw: Callable[[np.ndarray], Any],
        dtype: DTypeLike = np.uint8,
    ) -> None:
        if len(shape) != 3:
            raise ValueError(f"sensor {name!r}: expected a shape of (height, width, channels), got {shape}")
        self.name = name
        self.shape = tuple(shape)
        self.dtype = dtype
        self._draw = draw

    def write(self, writer: WriteAdapter) -> int:
        pixels = writer.array
        returned = self._draw(pixels)
        if isinstance(returned, np.ndarray | list) and returned is not pixels:
            if pixels.dtype.kind != "f" and np.asarray(returned).dtype.kind == "f":
                raise TypeError(f"sensor {self.name!r}: expected {pixels.dtype} pixels, got floats")
            return _write_block(self, writer, returned)
        return pixels.size


class StackingSensor(Sensor):
    """A sensor's last few observations, joined on the last axis, oldest first. A reset zeroes them.

    Args:
        sensor: The sensor to stack. The stack takes its name and dtype.
        stack: How many observations to keep.
    """

    def __init__(self, sensor: Sensor, stack: int) -> None:
        if stack < 1:
            raise ValueError(f"sensor {sensor.name!r}: stack must be at least 1, got {stack}")
        self.name = sensor.name
        self.shape = (*sensor.shape[:-1], sensor.shape[-1] * stack)
        self.dtype = sensor.dtype
        self._sensor = sensor
        self._width = sensor.shape[-1]
        self._frames = np.zeros(self.shape, self.dtype)
        self._writer = WriteAdapter()

    def write(self, writer: WriteAdapter) -> int:
        write_sensor(self._sensor, self._writer, self._frames, self.shape[-1] - self._width)
        writer[...] = self._frames
        return self._frames.size

    def update(self) -> None:
        self._sensor.update()
        self._frames[..., : -self._width] = self._frames[..., self._width :]

    def reset(self) -> None:
        self._sensor.reset()
        self._frames[...] = 0
