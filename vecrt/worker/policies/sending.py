"""Pickling a policy together with all that it reads, as the caller has it now.

Pickle names a function, class or module that can be imported, and a worker then finds its own copy of that,
as old as the worker. So the user's own functions go by value, with the globals that they name. The user's
classes and modules must stay the same objects as those of the envs. Their attributes go along as *patches*,
which are in place only while the policy runs.
"""

import dis
import enum
import functools
import importlib.util
import io
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import gymnasium

from vecrt.batching import pickling
from vecrt.worker.policies import generators

Patch = tuple[type | ModuleType, str, Any]  # The owner, the attribute's name and its value.

_FRAMEWORKS = ("vecrt", "torch", "numpy", "gymnasium", *sys.stdlib_module_names)
_LOOKS_UP_NAMES = {"getattr", "vars", "__dict__"}  # Code that has these may read any attribute of a module.


def dumps(policy: Any) -> bytes:
    """Return one pickle of the policy, then pickles of lists of patches, and then one of an empty list."""
    try:
        return _Sender(policy, tries_first=False).dump_all()
    except Exception:
        return _Sender(policy, tries_first=True).dump_all()


class _Uncarried:
    """Stands in for a class's attribute that cannot be pickled, since the policy may never use it."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def __get__(self, instance: Any, owner: Any = None) -> NoReturn:
        raise TypeError(self._problem)


class _Sender(pickling.Pickler):
    """With `tries_first`, each patch is pickled by itself beforehand, which finds those that cannot be."""

    def __init__(self, policy: Any, tries_first: bool) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._policy = policy
        self._tries_first = tries_first
        self._package = _package_of(policy)
        self._seeds: dict[int, tuple[Any, tuple[int, generators.Seed]]] = {}  # It keeps each id in use.
        self._owners: dict[int, type | ModuleType] = {}
        self._names: set[str] = set()  # Every name in the code that has been pickled.
        self._patched: set[tuple[int, str]] = set()

    def dump_all(self) -> bytes:
        self.dump(self._policy)
        while patches := list(self._new_patches()):
            self.dump(patches)
        self.dump([])
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> tuple[int, generators.Seed] | None:
        if not generators.is_generator(value):
            return None
        if id(value) not in self._seeds:
            self._seeds[id(value)] = value, (len(self._seeds), generators.draw_seed(value))
        return self._seeds[id(value)][1]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            # A decorator's wrapper has the library's globals, and the name of the user's module.
            if self._is_own(value.__module__) or self._is_own(value.__globals__.get("__name__")):
                self._note_code(value.__code__, value.__globals__.get("__package__"))
                return self._dynamic_function_reduce(value)
        elif isinstance(value, type) and not issubclass(value, enum.Enum):
            self._owners.update({id(base): base for base in value.__mro__ if self._is_own(base.__module__)})
        elif isinstance(value, ModuleType):
            self._note_module(value.__name__)
        elif isinstance(value, gymnasium.Space):
            _ = value.np_random  # A space makes its generator at its first use.
        return super().reducer_override(value)

    def _is_own(self, module: str | None) -> bool:
        """Whether a module is the user's: it is not installed, or it is in the policy's own package."""
        package = (module or "__main__").partition(".")[0]
        if package in ("__main__", self._package):
            return True
        if package == "vecrt" or package in sys.builtin_module_names:
            return False
        loaded = sys.modules.get(module or "")
        path = getattr(loaded, "__file__", None) or next(iter(getattr(loaded, "__path__", ())), None)
        if not isinstance(path, str):
            return loaded is None and package not in _FRAMEWORKS
        return os.path.isabs(path) and not _is_installed(path)

    def _note_module(self, name: str) -> None:
        if name in sys.modules and self._is_own(name):
            self._owners[id(sys.modules[name])] = sys.modules[name]

    def _note_code(self, code: CodeType, package: str | None) -> None:
        names, imports = _names_in(code)
        self._names |= names
        for relative_name in imports:
            if package or not relative_name.startswith("."):
                name = importlib.util.resolve_name(relative_name, package)
                self._note_module(name)
                self._note_module(name.partition(".")[0])

    def _new_patches(self) -> Iterator[Patch]:
        for owner in list(self._owners.values()):
            for name, value in list(vars(owner).items()):
                if (id(owner), name) not in self._patched and self._may_be_read(owner, name, value):
                    self._patched.add((id(owner), name))
                    yield owner, name, self._tried(owner, name, value) if self._tries_first else value

    def _may_be_read(self, owner: type | ModuleType, name: str, value: Any) -> bool:
        if isinstance(owner, ModuleType):
            return not name.startswith("__") and (name in self._names or bool(self._names & _LOOKS_UP_NAMES))
        if isinstance(value, FunctionType | property | classmethod | staticmethod):
            return True  # A library may call any method, as torch calls `forward`.
        return not name.startswith(("__", "_abc_")) and not hasattr(type(value), "__get__")

    def _tried(self, owner: type | ModuleType, name: str, value: Any) -> Any:
        try:
            _Sender(self._policy, tries_first=False).dump(value)
        except Exception as error:
            problem = f"the policy reads {owner.__name__}.{name}, which cannot be pickled: {error}"
            if isinstance(owner, ModuleType) and name in self._names:
                raise TypeError(problem) from error
            return _Uncarried(problem)
        return value


def _package_of(policy: Any) -> str | None:
    while isinstance(policy, functools.partial):
        policy = policy.func
    source = policy if isinstance(policy, FunctionType | MethodType) else type(policy)
    package = (source.__module__ or "").partition(".")[0]
    return None if package in _FRAMEWORKS else package


@functools.cache
def _is_installed(path: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    real = os.path.realpath(path)
    is_inside = any(real.startswith(os.path.join(os.path.realpath(folder), "")) for folder in folders)
    return is_inside or not {"site-packages", "dist-packages"}.isdisjoint(real.split(os.sep))


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that a function has, and the modules that it imports. Relative ones keep their dots."""
    names, imports = set(code.co_names), set()
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, instruction in zip(instructions, instructions[2:]):
        if instruction.opname == "IMPORT_NAME":
            imports.add("." * level.argval + instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_names, inner_imports = _names_in(constant)
            names |= inner_names
            imports |= inner_imports
    return frozenset(names), frozenset(imports)
