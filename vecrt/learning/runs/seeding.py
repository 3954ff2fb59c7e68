"""The global generators during a run.

Dropout draws from these generators, and each env's own streams derive from them.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecrt.worker.randomness import loaded_generators


def seed_generators(*entropy: int) -> None:
    numbers = np.random.SeedSequence(entropy).generate_state(3, np.uint64).tolist()
    for generator, number in zip(loaded_generators(), numbers):
        generator.seed(number)
    if torch := sys.modules.get("torch"):
        torch.cuda.manual_seed_all(numbers[2])  # This does not start CUDA.


@contextlib.contextmanager
def seeded(*entropy: int) -> Iterator[None]:
    """Afterwards the generators are as the caller had them."""
    before = get_generators()
    seed_generators(*entropy)
    try:
        yield
    finally:
        set_generators(before)


def get_generators() -> dict[str, Any]:
    states = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        states |= {"torch": torch.get_rng_state(), "cuda": on_gpus}
    return states


def set_generators(states: dict[str, Any]) -> None:
    random.setstate(states["random"])
    np.random.set_state(states["numpy"])
    if "torch" in states:
        torch = sys.modules["torch"]
        torch.set_rng_state(states["torch"])
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
