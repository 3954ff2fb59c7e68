"""What an env can reach by name as well as through its attributes: constants, classes and functions.

A copy of such an object would not be the one that the env's code compares with. So a snapshot has its path,
which starts at the class of one of the env's layers, or at its factory.
"""

import ctypes
import functools
import gc
import mmap
import sys
import sysconfig
from collections import deque
from collections.abc import Container, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import Space

from vecrt.worker.snapshots import paths
from vecrt.worker.snapshots.paths import Path, Step

FACTORY = -1  # The root of a path is this, or the place of a layer.
Address = tuple[int, Path]

_MOST_OBJECTS = 100_000
_MOST_ITEMS = 10_000  # A container with more is data.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_CONTAINERS = (dict, list, tuple, deque)
_LOOKS_THROUGH = (*_CONTAINERS, np.ndarray, memoryview, functools.partial, MethodType, CellType)
_PLAIN = (SimpleNamespace, Space)
_ENV_CLASSES = ("Env", "ParallelEnv", "AECEnv", "VectorEnv")
_CACHED_FUNCTION: Any = type(functools.cache(print))
_METHOD_PARTS = {
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
}


@functools.cache
def is_users(module: str) -> bool:
    if module == "__main__" or module not in sys.modules:
        return True
    file = getattr(sys.modules[module], "__file__", None) or _STANDARD_LIBRARY
    return not (module.startswith("vecrt.") or "-packages" in file or file.startswith(_STANDARD_LIBRARY))


def is_between_processes(value: Any) -> bool:
    """Whether it is shared memory, or a lock, queue or the like of `multiprocessing`."""
    if isinstance(value, np.ndarray | memoryview):
        inner = value.base if isinstance(value, np.ndarray) else value.obj
        return inner is not None and is_between_processes(inner)
    if isinstance(value, ctypes.Array | ctypes.Structure | ctypes._SimpleCData):
        return "_wrapper" in paths.variables(value)
    if paths.package_of(type(value)) == "torch" and type(value).__name__ == "Tensor":
        return value.device.type == "cpu" and value.is_shared()
    return isinstance(value, mmap.mmap) or paths.package_of(type(value)).startswith(
        ("multiprocess", "_multiprocess")
    )


class Outside:
    """What the code of some layers' classes names, or else what a factory holds.

    Code may also put an env's own objects into a module, as into a list of all instances. To keep those out,
    the user's code is searched as soon as one env is built, and a path holds only while its lists are as
    long as they were then. Installed code and factories wait for the first snapshot. Such a search
    `is_late`, and enters a list only if it has a name in capitals. It skips what an `earlier` one found.

    Attributes:
        found: By id, each object and its address.
        plain: The ids of the instances whose attributes were searched too.
    """

    def __init__(self, roots: dict[int, Any], is_late: bool, earlier: Container[int] = ()) -> None:
        self.found: dict[int, tuple[Any, Address]] = {}
        self.plain: set[int] = set()
        self._is_late = is_late
        self._is_of_installed_code = is_late and FACTORY not in roots
        self._earlier = earlier
        self._packages = {
            paths.package_of(base) for root in roots.values() for base in getattr(root, "__mro__", ())
        }
        self._packages -= {"builtins", "gymnasium", "pettingzoo", "typing", "abc", "vecrt", "torch"}
        self._visited: set[tuple[int, bool]] = set()
        # A factory names things that it gives to one env alone. They are no constants, unless in capitals.
        self._unvisited: deque[tuple[Any, int, Path, bool]] = deque()
        self._unvisited += [(value, root, (), root != FACTORY) for root, value in roots.items()]
        while self._unvisited and len(self._visited) < _MOST_OBJECTS:
            self._visit(*self._unvisited.popleft())

    def _visit(self, value: Any, root: int, path: Path, is_constant: bool) -> None:
        is_constant = is_constant or isinstance(value, type) or is_between_processes(value)
        is_visited = (id(value), is_constant) in self._visited
        if isinstance(value, ModuleType) or id(value) in self._earlier or is_visited:
            return
        if isinstance(value, paths.ATOMS) and not (type(value) is str and _is_in_capitals(path)):
            return
        self._visited.add((id(value), is_constant))
        if is_constant or (isinstance(value, FunctionType) and not value.__closure__):
            self.found.setdefault(id(value), (value, (root, path)))
        if isinstance(value, FunctionType) and self._may_enter(value):
            namespace = (*path, ("attribute", "__globals__"))
            self.found.setdefault(id(value.__globals__), (value.__globals__, (root, namespace)))
        needs_capitals = self._is_late and is_constant and not _is_in_capitals(path)
        for steps, item in self._parts(value, needs_capitals):
            is_named_so = isinstance(value, FunctionType) and _is_in_capitals(steps)
            self._unvisited.append((item, root, (*path, *steps), is_constant or is_named_so))

    def _may_enter(self, code: type | FunctionType | ModuleType) -> bool:
        module = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", None)
        if not isinstance(module, str):
            return False
        is_envs = module.startswith(("gymnasium.envs.", "pettingzoo.")) and "registration" not in module
        if not self._is_of_installed_code:
            return is_users(module)
        return not is_users(module) and (is_envs or module.partition(".")[0] in self._packages)

    def _parts(self, value: Any, needs_capitals: bool) -> Iterator[tuple[Path, Any]]:
        if isinstance(value, type):
            yield from self._parts_of_class(value)
        elif isinstance(value, FunctionType):
            yield from self._parts_of_function(value)
        elif type(value) is _CACHED_FUNCTION:
            yield from _parts_of_cache(value)
        elif type(value) in _METHOD_PARTS:
            for name in _METHOD_PARTS[type(value)]:
                yield (("attribute", name),), getattr(value, name)
        elif isinstance(value, _LOOKS_THROUGH) or is_between_processes(value):
            yield from self._parts_of_container(value, needs_capitals)
        elif self._may_enter(type(value)) or isinstance(value, _PLAIN) or type(value).__name__ == "Namespace":
            is_env = any(base.__name__ in _ENV_CLASSES for base in type(value).__mro__)
            if not is_env:
                self.plain.add(id(value))
                for step, item in paths.steps_from(value):
                    yield (step,), item
            yield (("attribute", "__class__"),), type(value)

    def _parts_of_container(self, value: Any, needs_capitals: bool) -> Iterator[tuple[Path, Any]]:
        guard: Path = ()
        if isinstance(value, _CONTAINERS) or (isinstance(value, np.ndarray) and value.dtype == object):
            count = value.size if isinstance(value, np.ndarray) else len(value)
            if count > _MOST_ITEMS:
                return
        has_unnamed_keys = isinstance(value, dict) and any(type(key) is not str for key in value)
        if isinstance(value, list | deque) or has_unnamed_keys:
            if needs_capitals:
                return
            guard = (("length", len(value)),)
        for step, item in paths.steps_from(value):
            yield (*guard, step), item

    def _parts_of_class(self, kind: type) -> Iterator[tuple[Path, Any]]:
        if self._may_enter(kind):
            for name, item in list(vars(kind).items()):
                if isinstance(item, FunctionType) or not name.startswith(("__", "_abc_")):
                    yield (("variable", name),), item
        for position, base in enumerate(kind.__bases__):
            yield (("attribute", "__bases__"), ("item", position)), base

    def _parts_of_function(self, function: FunctionType) -> Iterator[tuple[Path, Any]]:
        for step, item in paths.steps_from(function):
            yield (step,), item
        if not self._may_enter(function):
            return
        names = _names_in(function.__code__)
        for name in names:
            if name in function.__globals__:
                steps: Path = (("attribute", "__globals__"), ("key", name))
                yield steps, function.__globals__[name]
                yield from self._parts_of_module(function.__globals__[name], steps, names)

    def _parts_of_module(self, module: Any, path: Path, names: Sequence[str]) -> Iterator[tuple[Path, Any]]:
        if isinstance(module, ModuleType) and self._may_enter(module) and len(path) < 6:
            for name in names:
                if name in vars(module):
                    step: Step = ("variable", name)
                    yield (*path, step), vars(module)[name]
                    yield from self._parts_of_module(vars(module)[name], (*path, step), names)


def _parts_of_cache(function: Any) -> Iterator[tuple[Path, Any]]:
    """Its results for plain arguments, which another worker gets by the same call."""
    yield (("attribute", "__wrapped__"),), function.__wrapped__
    tables = [
        each for each in gc.get_referents(function) if type(each) is dict and each is not vars(function)
    ]
    keys = list(tables[-1]) if tables else []  # The results that are dicts come before the cache itself.
    if len(keys) != function.cache_info().currsize or len(keys) > _MOST_ITEMS:
        return
    for key in keys:
        arguments = key if type(key) is tuple else (key,)
        if all(isinstance(each, paths.ATOMS) for each in arguments):
            yield (("call", arguments),), function(*arguments)


def _is_in_capitals(path: Path) -> bool:
    return any(type(where) is str and where.isupper() for _, where in path)


def _names_in(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)]
    return [*code.co_names, *inner]


class Outsides:
    """The `Outside` searches of one worker. Its envs mostly have the same classes, and share a search."""

    def __init__(self) -> None:
        self._early: dict[tuple[type, ...], Outside] = {}
        self._late: dict[Any, Outside] = {}

    def note_built(self, layers: Sequence[Any]) -> None:
        classes = tuple(map(type, layers))
        if classes not in self._early and any(is_users(kind.__module__) for kind in classes):
            self._early[classes] = Outside(dict(enumerate(classes)), is_late=False)

    def of(self, layers: Sequence[Any], factory: Any) -> list[Outside]:
        """The searches for one env. If several have found an object, the first in the list counts."""
        classes = tuple(map(type, layers))
        if classes not in self._late:
            self._late[classes] = Outside(dict(enumerate(classes)), is_late=True)
        early = [self._early[classes]] if classes in self._early else []
        if id(factory) not in self._late:
            found_early: Container[int] = early[0].found if early else ()
            self._late[id(factory)] = Outside({FACTORY: factory}, is_late=True, earlier=found_early)
        return [*early, self._late[classes], self._late[id(factory)]]
