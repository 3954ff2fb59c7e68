"""The global generators of NumPy, `random` and torch, and the streams that envs get from them.

Copying a state through the public functions takes up to 90 microseconds, and copying its memory 0.05. So each
generator also finds its memory, by looking for a known state in another generator of its type.
"""

import ctypes
import functools
import hashlib
import itertools
import math
import pickle
import random
import struct
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_WORDS = 624  # In the state of a Mersenne Twister, which all three generators are.
_TWISTER_BYTES = 4 * _WORDS + 4  # The words, and the position among them.


@functools.lru_cache(16)  # A forked worker then has the caller's.
def _memory(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


def _object_memory(value: Any) -> np.ndarray:
    return _memory(id(value), type(value).__basicsize__)


def global_bit_generator(kind: str) -> Any:
    """NumPy's, which is first replaced if its class is not `kind`. Stored snapshots name this function."""
    if type(get_bit_generator()).__name__ != kind:
        set_bit_generator(getattr(np.random, kind)())
    return get_bit_generator()


class GlobalGenerator:
    """The global generator of one library.

    A *mark* changes neither the state nor what is drawn, and seeding removes it. So it tells a generator that
    nobody has touched from one that was seeded again with the same number.
    """

    name: str

    def get_state(self) -> Any:
        """In plain values, which later versions of the library can read too."""
        raise NotImplementedError

    def set_state(self, state: Any) -> None:
        raise NotImplementedError

    def seed(self, number: int) -> None:
        raise NotImplementedError

    def find_memory(self) -> list[np.ndarray]:
        """The bytes of its state, or nothing. Every draw changes the first or last 32 of one of them."""
        raise NotImplementedError

    def mark(self) -> None:
        raise NotImplementedError

    def is_marked(self) -> bool:
        raise NotImplementedError

    def digest(self) -> int:
        """Drawing a number instead would change what the caller draws later."""
        return int.from_bytes(hashlib.sha256(pickle.dumps(self.get_state())).digest())

    def seed_sign(self) -> int:
        """A number that another seed changes. A draw changes it too, unless the library keeps its seed."""
        return self.digest()


class NumPyGenerator(GlobalGenerator):
    name = "numpy"

    def get_state(self) -> Any:
        return np.random.get_state(legacy=False)

    def set_state(self, state: Any) -> None:
        global_bit_generator(state["bit_generator"])
        np.random.set_state(state)

    def seed(self, number: int) -> None:
        kind = type(get_bit_generator())
        if kind is np.random.MT19937:
            np.random.seed(divmod(number, 2**32))
        else:
            set_bit_generator(kind(number))

    def find_memory(self) -> list[np.ndarray]:
        bits, offset = get_bit_generator(), self._find_spare_normal()
        if offset < 0:
            return []
        spare_normal = _object_memory(np.random.mtrand._rand)[offset : offset + 16]
        if type(bits) is not np.random.MT19937:  # Then each env has a bit generator of its own.
            return [spare_normal]
        return [spare_normal, _memory(bits.ctypes.state_address, _TWISTER_BYTES)]

    @staticmethod
    @functools.cache
    def _find_spare_normal() -> int:
        """Normal numbers are made in pairs. A flag and the second of them lie in the `RandomState`."""
        bits = np.random.MT19937(0)
        other = np.random.RandomState(bits)
        other.standard_normal()
        _, words, position, _, normal = other.get_state()
        expected = struct.pack(f"{_WORDS}Ii", *words, position)
        if _memory(bits.ctypes.state_address, _TWISTER_BYTES).tobytes() != expected:
            return -1
        memory = _object_memory(other).tobytes()
        offset = memory.find(struct.pack("d", normal)) - 8
        return offset if offset >= 0 and memory[offset : offset + 4] == struct.pack("i", 1) else -1

    def mark(self) -> None:
        state = self.get_state()
        if not state["has_gauss"]:
            np.random.set_state(state | {"gauss": -0.0})

    def is_marked(self) -> bool:
        state = self.get_state()
        return bool(state["has_gauss"]) or math.copysign(1, state["gauss"]) < 0


class PythonGenerator(GlobalGenerator):
    """Its spare normal number is no part of its memory, but the attribute `gauss_next` of `instance`."""

    name = "random"
    instance: Any = random.random.__self__  # type: ignore[attr-defined]

    def get_state(self) -> Any:
        return self.instance.getstate()

    def set_state(self, state: Any) -> None:
        self.instance.setstate(state)

    def seed(self, number: int) -> None:
        self.instance.seed(number)

    def find_memory(self) -> list[np.ndarray]:
        offset = self._find_state()
        if offset < 0:
            return []
        return [_object_memory(self.instance)[offset : offset + _TWISTER_BYTES]]

    @staticmethod
    @functools.cache
    def _find_state() -> int:
        other = random.Random(0)
        *words, position = other.getstate()[1]
        return _object_memory(other).tobytes().find(struct.pack(f"i{_WORDS}I", position, *words))

    def mark(self) -> None:
        self.set_spare_normal(self.instance.gauss_next)

    def set_spare_normal(self, number: float | None) -> None:
        """The mark is that None comes from the class. Seeding puts it into the instance."""
        if number is not None:
            self.instance.gauss_next = number
        elif "gauss_next" in vars(self.instance):
            if not hasattr(random.Random, "gauss_next"):
                random.Random.gauss_next = None  # type: ignore[attr-defined]
            del self.instance.gauss_next

    def is_marked(self) -> bool:
        return vars(self.instance).get("gauss_next", "absent") is not None


class TorchGenerator(GlobalGenerator):
    """Torch's CPU generator. Its memory has the seed, three counters, the words and two spare normals."""

    name = "torch"
    _SIZE = 2544
    _PADDING = slice(13, 16)

    def __init__(self) -> None:
        self._marks = itertools.count(0x5A5A5A)
        self._last_mark = b""

    def get_state(self) -> Any:
        return sys.modules["torch"].default_generator.get_state().numpy().tobytes()

    def set_state(self, state: Any) -> None:
        torch = sys.modules["torch"]
        torch.default_generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def seed(self, number: int) -> None:
        sys.modules["torch"].default_generator.manual_seed(number)

    def seed_sign(self) -> int:
        return sys.modules["torch"].default_generator.initial_seed()

    @staticmethod
    @functools.lru_cache(64)
    def state_after_seeding(number: int) -> bytes:
        return sys.modules["torch"].Generator().manual_seed(number).get_state().numpy().tobytes()

    def find_memory(self) -> list[np.ndarray]:
        offset = self._find_state()
        if offset < 0:
            return []
        return [_memory(sys.modules["torch"].default_generator._cdata + offset, self._SIZE)]

    @staticmethod
    @functools.cache
    def _find_state() -> int:
        torch, seed = sys.modules["torch"], 0x1122334455667788
        other = torch.Generator().manual_seed(seed)
        torch.randn(1, generator=other, dtype=torch.float64, device="cpu")
        if not hasattr(other, "_cdata"):
            return -1
        offset = _memory(other._cdata, 512).tobytes().find(struct.pack("Q", seed))
        if offset < 0:
            return -1
        memory = _memory(other._cdata + offset, TorchGenerator._SIZE).tobytes()
        words = other.get_state().numpy()[24:][: 8 * _WORDS].view(np.uint64).astype(np.uint32)
        spare = torch.randn(1, generator=other, dtype=torch.float64, device="cpu").item()
        has_words = memory[20:].startswith(words.tobytes())
        has_spare = memory[-16:-7] == struct.pack("d?", spare, True)
        return offset if has_words and has_spare else -1

    def mark(self) -> None:
        for memory in self.find_memory():
            self._last_mark = next(self._marks).to_bytes(3)
            memory[self._PADDING] = list(self._last_mark)

    def is_marked(self) -> bool:
        return all(memory[self._PADDING].tobytes() == self._last_mark for memory in self.find_memory())


NUMPY, PYTHON, TORCH = NumPyGenerator(), PythonGenerator(), TorchGenerator()


def has_torch() -> bool:
    """Whether torch's generator exists. Torch may be in `sys.modules` and still be importing."""
    return "default_generator" in getattr(sys.modules.get("torch"), "__dict__", ())


def loaded_generators() -> list[GlobalGenerator]:
    return [NUMPY, PYTHON, TORCH] if has_torch() else [NUMPY, PYTHON]


# By generator: its digest when the last vector env was built, and how many were built from that state before.
_last_builds: dict[str, tuple[int, int]] = {}


def note_seeding(generator: GlobalGenerator) -> None:
    """Call before marking a generator outside a build, since the mark would hide that it was seeded again."""
    if not generator.is_marked():
        _last_builds.pop(generator.name, None)


@dataclass(frozen=True)
class Streams:
    """The source of one vector env's global random numbers. It has a number for each generator."""

    entropy: dict[str, int]

    @classmethod
    def capture(cls) -> "Streams":
        """In the caller. Each call gives other streams, unless the generators were seeded again."""
        entropy = {}
        for generator in loaded_generators():
            is_untouched = generator.is_marked()
            generator.mark()
            digest = generator.digest()
            last_digest, count = _last_builds.get(generator.name, (0, 0))
            count = count + 1 if is_untouched and digest == last_digest else 0
            _last_builds[generator.name] = digest, count
            entropy[generator.name] = digest + count
            generator.find_memory()  # Forked workers then need not search for it.
        return cls(entropy)

    def number(self, generator: GlobalGenerator, key: tuple[int, ...]) -> int:
        """The seed of the stream `key`."""
        entropy = self.entropy.get(generator.name, self.entropy[NUMPY.name])
        return int.from_bytes(hashlib.sha256(f"{generator.name} {entropy} {key}".encode()).digest()[:8])
