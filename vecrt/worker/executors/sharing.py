"""The surroundings of envs on threads.

They run at the same time, so nothing can be swapped for them. Instead each gets generators of its own, and
the functions of `random` and `numpy.random` are replaced by ones that use those of the env that calls them.
What cannot be each env's own is refused.
"""

import random
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from vecrt.system.offspring import Family
from vecrt.worker import randomness
from vecrt.worker.randomness import NUMPY, PYTHON, TORCH, Streams
from vecrt.worker.surroundings import Surroundings

_ADVICE = "Pass num_workers=len(env_fns) in place of `threads_per_worker`"
_SEEDING = frozenset({"seed", "setstate", "set_state", "manual_seed"})


class _OwnGenerators:
    """One env's. They give the numbers that the global ones would give it without threads."""

    def __init__(self, streams: Streams, key: tuple[int, ...]) -> None:
        self.is_seeded = False
        self._streams = streams
        self._key = key
        self._made: dict[str, Any] = {}

    def get(self, library: str) -> Any:
        """They are made at their first use, since most envs use none."""
        if library not in self._made:
            if library == PYTHON.name:
                self._made[library] = random.Random(self._streams.number(PYTHON, self._key))
            else:
                number = self._streams.number(NUMPY, self._key)
                self._made[library] = np.random.RandomState(divmod(number, 2**32))
        return self._made[library]

    def call(self, function: "PerEnvFunction", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.name == "set_bit_generator":
            raise RuntimeError(
                "envs on threads cannot replace NumPy's global bit generator. Give the env a generator of "
                f"its own, such as `self.np_random`. Or: {_ADVICE}"
            )
        if function.name in _SEEDING:
            self.is_seeded = True
        if function.library == TORCH.name:  # Seeding it is harmless, as long as nobody draws from it.
            return sys.modules["torch"].default_generator
        return getattr(self.get(function.library), function.name)(*args, **kwargs)


class _Current(threading.local):
    generators: Any = None  # Those of the env that this thread works for. They have a method `call`.


current = _Current()


class PerEnvFunction:
    """Stands in for the function `name` of a library's global generator."""

    def __init__(self, library: str, name: str, original: Callable[..., Any]) -> None:
        self.library = library
        self.name = name
        self.__wrapped__ = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = current.generators
        if own is None:
            return self.__wrapped__(*args, **kwargs)
        return own.call(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _library_function, (self.library, self.name)


def _library_function(library: str, name: str) -> Any:
    return getattr(np.random if library == NUMPY.name else sys.modules[library], name)


def replace_functions(with_torch: bool) -> None:
    """In every module that has one, since many are written with `from random import choice`."""
    names = [(PYTHON.name, name) for name in random.__all__ if hasattr(random.Random, name)]
    names += [(NUMPY.name, name) for name in np.random.__all__ if hasattr(np.random.RandomState, name)]
    names.append((NUMPY.name, "set_bit_generator"))
    if with_torch and hasattr(sys.modules.get("torch"), "manual_seed"):
        names.append((TORCH.name, "manual_seed"))
    stand_ins = {}
    for library, name in names:
        original = _library_function(library, name)
        if type(original) is not PerEnvFunction:
            stand_ins[id(original)] = PerEnvFunction(library, name, original)
    if not stand_ins:
        return
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            variables = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            for name, value in list(variables.items()):
                if id(value) in stand_ins:
                    variables[name] = stand_ins[id(value)]


def _shared_states() -> dict[str, Any]:
    """For each global generator, a value that changes with every draw."""
    states: dict[str, Any] = {}
    for generator in randomness.loaded_generators():
        copies = [memory.tobytes() for memory in generator.find_memory()]
        states[generator.name] = copies or generator.digest()
    return states


class ThreadSurroundings(Surroundings):
    """The host keeps the process's generators and folder. The processes that envs start are the host's."""

    def __init__(self, span: range, streams: Streams, family: Family | None) -> None:
        super().__init__(span, streams, family)
        self._own: dict[int, _OwnGenerators] = {}
        self._shared: dict[str, Any] | None = None  # The shared generators, since the host last ran.
        self._has_built = False

    def start(self, generation: int, load_prologue: Callable[[], Callable[[], Any] | None]) -> None:
        super().start(generation, load_prologue)
        self.switch = None
        replace_functions(with_torch=True)

    def begin_env(self, index: int, generation: int) -> None:
        self._own[index] = _OwnGenerators(self._streams, (self._span[index], generation))
        self.enter(index)

    def note_built(self, index: int) -> None:
        if self._family:
            self._family.look_for_children()
        if not self._has_built:  # The first env may have imported torch.
            self._has_built = True
            replace_functions(with_torch=True)
        self._shared = None

    def enter(self, owner: int) -> None:
        if owner == self.host:
            self._shared = None
            return
        current.generators = self._own.get(owner)
        if self._shared is None:
            self._shared = _shared_states()

    def enter_to_step(self, owner: int) -> None:
        self.enter(owner)

    def check_draws(self, index: int) -> None:
        """An env that seeds its generators counts on them, so no draw may have gone past its own."""
        before = self._shared
        if before is None or not self._own[index].is_seeded:
            return
        for name, state in _shared_states().items():
            if before.get(name, state) != state:
                raise RuntimeError(
                    f"the env seeds the global generators, and something has drawn from the one of {name} "
                    f"that all threads share, so the results would not repeat. Give the env a generator of "
                    f"its own, such as `self.np_random`. Or: {_ADVICE}"
                )

    def hear(self, event: str) -> None:
        if event == "os.chdir" and current.generators is not None:
            raise RuntimeError(
                "envs on threads share the working folder, so none may change it. Use absolute paths, and "
                f"`cwd=` for programs. Or: {_ADVICE}"
            )
        super().hear(event)

    def save(self) -> dict[str, Any]:
        own = current.generators
        assert own is not None
        states = {
            PYTHON.name: own.get(PYTHON.name).getstate(),
            NUMPY.name: own.get(NUMPY.name).get_state(legacy=False),
        }
        return {"generators": states, "folder": None}

    def restore(self, saved: dict[str, Any]) -> None:
        own = current.generators
        assert own is not None
        if saved["folder"]:
            self.hear("os.chdir")
        own.get(PYTHON.name).setstate(saved["generators"][PYTHON.name])
        own.get(NUMPY.name).set_state(saved["generators"][NUMPY.name])
        own.is_seeded = True

    def end_processes_of(self, index: int, grace: float, sleep: Callable[[float], None]) -> None:
        """A process inherits its tag from the whole worker, so those of one env cannot be told apart."""
