"""Saving and restoring the Atari emulator.

The emulator's own state leaves out the action that may stick, the screen, and parts of the video chip: its
buffers, its place in a frame that is not finished, and the shapes that it is drawing. There are no calls for
these parts. So they are read and written in the emulator's memory, at places that are found and checked once,
in another emulator that is given a known action.
"""

import ctypes
import functools
import hashlib
import importlib
import os
import struct
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_STICKY = struct.Struct("iiff")  # For each of two players the action, and then the paddle's strength.
_SCREEN = struct.Struct("iiPP")  # The height, the width, and where the pixels start and end.
_CHIP = struct.Struct("8sPPP")  # Flags and a count; this frame's buffer, the last one's, and the next pixel.
_MASKS = struct.Struct("6P")  # For each of the chip's objects, a place in one of the library's tables.
_POINTER = struct.Struct("P")
_MOST_BYTES = 1 << 20  # The emulator's environment has half of that, mostly tables of colours.

# Each offset leads to a pointer. The routes start at the Python object of nanobind, or of pybind11.
_ROUTES = (((48,), (24, 40, 40)), ((16, 24), (16, 0, 40, 40)))
_CHIP_OFFSET = 32


class _Places(NamedTuple):
    to_environment: tuple[int, ...]
    to_chip: tuple[int, ...]
    sticky: int  # In the environment.
    screen: int
    masks: int  # In the chip.
    build: bytes  # A digest of the library, whose tables lie elsewhere in another build.


class _Addresses(NamedTuple):
    sticky: int
    chip: int
    masks: int
    library: int  # Any fixed place in it.
    build: bytes
    frames: tuple[int, int, int]  # The screen, and the chip's two buffers.
    frame_size: int


def is_emulator(value: Any) -> bool:
    return type(value).__name__ == "ALEInterface"


def save(emulator: Any) -> tuple[Any, ...]:
    at = _addresses(emulator)
    flags, frame, _, next_pixel = _CHIP.unpack(ctypes.string_at(at.chip, _CHIP.size))
    frames = zlib.compress(b"".join(ctypes.string_at(start, at.frame_size) for start in at.frames), 1)
    sticky = ctypes.string_at(at.sticky, _STICKY.size)
    masks = [mask - at.library for mask in _MASKS.unpack(ctypes.string_at(at.masks, _MASKS.size))]
    return emulator.cloneState(include_rng=True), sticky, flags, next_pixel - frame, frames, at.build, masks


def restore(emulator: Any, saved: tuple[Any, ...]) -> None:
    state, sticky, flags, drawn, compressed, build, masks = saved
    at, frames = _addresses(emulator), zlib.decompress(compressed)
    if len(frames) != len(at.frames) * at.frame_size:
        raise ValueError("this state is of another Atari game")
    emulator.restoreState(state)
    ctypes.memmove(at.sticky, sticky, _STICKY.size)
    if build == at.build:
        ctypes.memmove(at.masks, _MASKS.pack(*[at.library + mask for mask in masks]), _MASKS.size)
    _, frame, last_frame = at.frames
    ctypes.memmove(at.chip, _CHIP.pack(flags, frame, last_frame, frame + drawn), _CHIP.size)
    for number, start in enumerate(at.frames):
        ctypes.memmove(start, frames[number * at.frame_size :], at.frame_size)


def _addresses(emulator: Any) -> _Addresses:
    places = _find_places()
    if places is None:
        raise TypeError("vecrt cannot reach the screen and the sticky action in this version of ale-py")
    environment = _follow(id(emulator), places.to_environment, ctypes.string_at)
    if not environment:
        raise TypeError("it has no game loaded")
    chip = _follow(id(emulator), places.to_chip, ctypes.string_at) + _CHIP_OFFSET
    _, _, start, end = _SCREEN.unpack(ctypes.string_at(environment + places.screen, _SCREEN.size))
    _, frame, last_frame, _ = _CHIP.unpack(ctypes.string_at(chip, _CHIP.size))
    return _Addresses(
        sticky=environment + places.sticky,
        chip=chip,
        masks=chip + places.masks,
        library=_follow(chip, (-_CHIP_OFFSET,), ctypes.string_at),  # The table of the chip's methods.
        build=places.build,
        frames=(start, frame, last_frame),
        frame_size=end - start,
    )


def _follow(address: int, route: tuple[int, ...], read: Callable[[int, int], bytes]) -> int:
    for offset in route:
        (address,) = _POINTER.unpack(read(address + offset, _POINTER.size).ljust(_POINTER.size, b"\0"))
    return address


@functools.cache
def _find_places() -> _Places | None:
    ale = importlib.import_module("ale_py")
    other = ale.ALEInterface()
    other.setFloat("repeat_action_probability", 0.0)
    other.loadROM(importlib.import_module("ale_py.roms").get_rom_path("pong"))
    for _ in range(10):  # The picture then stands still.
        other.act(1, 0.7312)
    pixels = other.getScreen()
    for to_environment, to_chip in _ROUTES:
        memory = _read(_follow(id(other), to_environment, _read), _MOST_BYTES)
        sticky = memory.find(struct.pack("iif", 1, 18, 0.7312))  # 18 is the second player's no-op.
        screen = memory.rfind(struct.pack("ii", *pixels.shape), 0, max(sticky, 0))
        chip = _read(_follow(id(other), to_chip, _read), 1024)
        if screen < 0 or len(chip) < 1024:
            continue
        masks = _find_masks(chip)
        if masks < 0:
            continue
        _, _, start, end = _SCREEN.unpack_from(memory, screen)
        _, frame, last_frame, next_pixel = _CHIP.unpack_from(chip, _CHIP_OFFSET)
        is_shown = all(_read(each, pixels.size) == pixels.tobytes() for each in (start, frame, last_frame))
        if is_shown and end - start == pixels.size and 0 <= next_pixel - frame <= pixels.size:
            build = hashlib.sha256(Path(ale._ale_py.__file__).read_bytes()).digest()
            return _Places(
                to_environment=to_environment,
                to_chip=to_chip,
                sticky=sticky,
                screen=screen,
                masks=masks - _CHIP_OFFSET,
                build=build,
            )
    return None


def _find_masks(chip: bytes) -> int:
    """The masks are the only six pointers in a row that lead into the library, like the chip's first one."""
    library, *others = (pointer for (pointer,) in _POINTER.iter_unpack(chip))
    is_near = bytes(abs(pointer - library) < 1 << 24 for pointer in others)
    first = is_near.find(b"\1" * 6)
    return _POINTER.size * (first + 1) if first >= 0 else -1


def _read(address: int, size: int) -> bytes:
    """As many bytes as there are. A system call fails on a wrong address, where a read would crash."""
    with tempfile.TemporaryFile(buffering=0) as file:
        end = address + size
        while 0 < address < end:
            count = min(4096 - address % 4096, end - address)
            try:
                os.write(file.fileno(), (ctypes.c_char * count).from_address(address))
            except (OSError, OverflowError):
                break
            address += count
        file.seek(0)
        return file.read()
