"""Sending a policy to the workers, with random numbers of its own for each worker and each call."""

import functools
import importlib
import io
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from vecrt.batching import pickling


class _Pickler(pickling.Pickler):
    """A generator is not copied. It gives a seed, from which each worker makes one of its kind."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._seeds: dict[
            int, tuple[Any, tuple[Any, ...]]
        ] = {}  # Holds each generator, so that its id lasts.

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if id(value) not in self._seeds and (drawn := _draw(value)):
            self._seeds[id(value)] = value, (len(self._seeds), *drawn)
        return self._seeds[id(value)][1] if id(value) in self._seeds else None


def _draw(value: Any) -> tuple[str, int, Any] | None:
    kind, torch = type(value), sys.modules.get("torch")
    if kind is np.random.Generator or kind is np.random.RandomState:
        return kind.__name__, int.from_bytes(value.bytes(16)), None
    if kind is random.Random:
        return "Random", value.getrandbits(128), None
    if torch and kind is getattr(torch, "Generator", None):
        return "torch", int(torch.randint(2**62, (), generator=value, device=value.device)), str(value.device)
    return None


def _make(stream: int, number: int, kind: str, entropy: int, device: Any) -> Any:
    sequence = np.random.SeedSequence(entropy, spawn_key=(stream,))
    if kind == "Generator":
        return np.random.default_rng(sequence)
    if kind == "RandomState":
        return np.random.RandomState(np.random.MT19937(sequence))
    seed = int(sequence.generate_state(1, np.uint64)[0])
    if kind == "Random":
        return random.Random(seed)
    return importlib.import_module("torch").Generator(device).manual_seed(seed)


def dumps(policy: Callable[[Any], Any]) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(policy)
    return file.getvalue()


def loads(data: bytes, stream: int) -> Callable[[Any], Any]:
    make = functools.cache(functools.partial(_make, stream))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, drawn: tuple[Any, ...]) -> Any:
            return make(*drawn)

    return Unpickler(io.BytesIO(data)).load()
