"""Random numbers of its own for each copy of a policy.

A generator is not copied. It gives a seed, from which each worker makes one of its kind.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np


class Seed(NamedTuple):
    kind: str
    entropy: int
    device: str | None = None


def is_generator(value: Any) -> bool:
    kind = type(value)
    if kind is np.random.Generator or kind is np.random.RandomState or kind is random.Random:
        return True
    return kind is getattr(sys.modules.get("torch"), "Generator", None)


def draw_seed(generator: Any) -> Seed:
    if isinstance(generator, np.random.Generator | np.random.RandomState):
        return Seed(type(generator).__name__, int.from_bytes(generator.bytes(16)))
    if isinstance(generator, random.Random):
        return Seed("Random", generator.getrandbits(128))
    entropy = sys.modules["torch"].randint(2**62, (), generator=generator, device=generator.device)
    return Seed("torch", int(entropy), str(generator.device))


def make_generator(seed: Seed, stream: tuple[int, ...]) -> Any:
    sequence = np.random.SeedSequence(seed.entropy, spawn_key=stream)
    if seed.kind == "Generator":
        return np.random.default_rng(sequence)
    if seed.kind == "RandomState":
        return np.random.RandomState(np.random.MT19937(sequence))
    number = int(sequence.generate_state(1, np.uint64)[0])
    if seed.kind == "Random":
        return random.Random(number)
    return __import__("torch").Generator(seed.device).manual_seed(number)


def copy_state(source: Any, target: Any) -> None:
    """Make `target` draw the numbers that `source` is about to."""
    if isinstance(source, np.random.Generator):
        target.bit_generator.state = source.bit_generator.state
    elif isinstance(source, random.Random):
        target.setstate(source.getstate())
    else:
        target.set_state(source.get_state())


@contextlib.contextmanager
def global_generators_put_back() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
            stack.enter_context(torch.random.fork_rng(devices))
        yield
