"""Pickling a policy together with all that it reads, as the caller has it now.

Pickle names a function, class or module that can be imported, and a worker then finds its own copy of that,
as old as the worker. So the user's own functions go by value, with the globals that they name. The user's
classes and modules must stay the same objects as those of the envs. Their attributes go along as *patches*,
which are in place only while the policy runs.
"""

import dis
import enum
import functools
import importlib.metadata
import importlib.util
import io
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import gymnasium

from vecrt.batching import pickling
from vecrt.batching.holding import holding
from vecrt.worker.policies import generators
from vecrt.worker.policies.modes import TorchModes

Patch = tuple[type | ModuleType, str, Any]  # The owner, the attribute's name and its value.

CACHED_FUNCTION = type(functools.cache(print))
_LOOKS_UP_NAMES = {"getattr", "vars", "globals", "__dict__"}  # Such code may read any attribute of a module.


@holding
def dumps(policy: Any) -> bytes:
    """Return several pickles in a row.

    1. The policy.
    2. Lists of patches, up to an empty list.
    3. Each patched class or module, with the names that it has.
    4. The torch modes.
    """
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
        self._owners: dict[int, type | ModuleType] = {}
        self._names: set[str] = set()  # Every name in the code that has been pickled.
        self._patched: set[tuple[int, str]] = set()

    def dump_all(self) -> bytes:
        self.dump(self._policy)
        while patches := list(self._new_patches()):
            self.dump(patches)
        self.dump([])
        self.dump([(owner, set(vars(owner))) for owner in self._owners.values()])
        self.dump(TorchModes.capture())
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if generators.is_generator(value):
            return generators.make_generator, (generators.draw_seed(value),)
        if isinstance(value, FunctionType):
            # A decorator's wrapper has the library's globals, and the name of the user's module.
            if _is_own(value.__module__) or _is_own(value.__globals__.get("__name__")):
                return self._reduce_function(value)
        elif isinstance(value, CACHED_FUNCTION) and _is_own(value.__module__):
            return _reduce_cached(value)
        elif isinstance(value, type) and not issubclass(value, enum.Enum):
            self._owners.update({id(base): base for base in value.__mro__ if _is_own(base.__module__)})
        elif isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            self._note_module(value.__name__)
            if type(value) is not ModuleType:  # Such as `torch.backends.cudnn`.
                return importlib.import_module, (value.__name__,)
        elif isinstance(value, gymnasium.Space):
            _ = value.np_random  # A space makes its generator at its first use.
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        variants = getattr(function, "registry", None) if hasattr(function, "dispatch") else None
        implementations = [function] if variants is None else variants.values()
        for each in implementations:
            if isinstance(each, FunctionType):
                self._note_code(each.__code__, each.__globals__.get("__package__"))
        names, _ = _names_in(function.__code__)
        if variants is None and "globals" not in names:
            reduced = self._dynamic_function_reduce(function)
            _, slots = reduced[2]
            slots["__annotations__"] = {}  # The policy does not read the classes that they name.
            return reduced
        # A function of `singledispatch`, or one that looks its globals up, works only in its module.
        self._note_module(function.__module__)
        return super().reducer_override(function)

    def _note_module(self, name: str) -> None:
        if name in sys.modules and _is_own(name):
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
                    sent = self._tried(owner, name, value) if self._tries_first else value
                    yield owner, name, sent

    def _may_be_read(self, owner: type | ModuleType, name: str, value: Any) -> bool:
        if isinstance(owner, ModuleType):
            return not name.startswith("__") and (name in self._names or bool(self._names & _LOOKS_UP_NAMES))
        if isinstance(value, FunctionType | property | classmethod | staticmethod | CACHED_FUNCTION):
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


def _reduce_cached(function: Any) -> Any:
    if function.cache_info().currsize:
        raise TypeError(
            f"it reads the cache of {function.__qualname__}, which cannot be copied. Call its "
            "`cache_clear()`, or keep the value in a global"
        )
    return _cached, (function.__wrapped__, function.cache_parameters())


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_own(module: str | None) -> bool:
    """Whether a module is the user's: it is not installed, or it was installed from a folder or from git."""
    package = (module or "__main__").partition(".")[0]
    if package == "__main__":
        return True
    if package == "vecrt" or package in sys.builtin_module_names:
        return False
    loaded = sys.modules.get(module or "")
    if loaded is None:
        return package not in sys.modules
    path = getattr(loaded, "__file__", None) or next(iter(getattr(loaded, "__path__", ())), None)
    if not isinstance(path, str) or not os.path.isabs(path):
        return False
    return not _is_installed(path) or package in _packages_from_folders()


@functools.cache
def _packages_from_folders() -> set[str]:
    """Installers record the origin of a package that is from no index (PEP 610). Conda builds all so."""
    packages: set[str] = set()
    for distribution in importlib.metadata.distributions():
        origin = distribution.read_text("direct_url.json") or ""
        is_from_source = "dir_info" in origin or "vcs_info" in origin
        if is_from_source and "conda" not in (distribution.read_text("INSTALLER") or ""):
            packages.update(file.parts[0].removesuffix(".py") for file in distribution.files or ())
    return packages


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
    # An import's level, which is its number of dots, is loaded two instructions before its name.
    for level, instruction in zip(instructions, instructions[2:]):
        if instruction.opname == "IMPORT_NAME":
            imports.add("." * level.argval + instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_names, inner_imports = _names_in(constant)
            names |= inner_names
            imports |= inner_imports
    return frozenset(names), frozenset(imports)
