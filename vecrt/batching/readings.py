"""What a class of the user's script reads: its attributes, and the globals and closures of its methods.

A worker keeps one object for such a class. When the class is sent again, these are what may have changed.
"""

import dis
import functools
import hashlib
import pickle
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from vecrt.batching import arrays

Key = tuple[str, str]  # A function's name or "" for the class, and a name in that.


class Absent:
    """The value of a name that has none."""


class Reading(NamedTuple):
    value: Any
    set: Callable[[Any], None]


def readings_of(kind: type | FunctionType) -> dict[Key, Reading]:
    found: dict[Key, Reading] = {}
    if isinstance(kind, FunctionType):
        _follow(kind, kind.__module__, found)
        return found
    for name, value in list(vars(kind).items()):
        functions = list(functions_in(value))
        is_internal = name.startswith(("__", "_abc_"))
        is_descriptor = hasattr(type(value), "__get__")
        if functions or not (is_internal or is_descriptor):
            found["", name] = Reading(value, functools.partial(set_attribute, kind, name))
        for function in functions:
            _follow(function, kind.__module__, found)
    return found


def _follow(function: FunctionType, module: str, found: dict[Key, Reading]) -> None:
    label = f"{function.__qualname__}:{function.__code__.co_firstlineno}"
    own: dict[Key, Reading] = {}
    if function.__globals__.get("__name__") == module:  # A library's decorator has other globals.
        for name in names_in(function.__code__):
            value = function.__globals__.get(name, Absent)
            own[label, name] = Reading(value, functools.partial(_set_global, function.__globals__, name))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        own[label, name] = Reading(contents_of(cell), functools.partial(setattr, cell, "cell_contents"))
    if own.keys() <= found.keys():
        return
    found |= own
    for reading in own.values():
        if isinstance(reading.value, FunctionType) and reading.value.__module__ == module:
            _follow(reading.value, module, found)


def functions_in(attribute: Any) -> Iterator[FunctionType]:
    """Yield the functions behind a method, a property or the like."""
    if isinstance(attribute, FunctionType):
        yield attribute
    elif isinstance(attribute, classmethod | staticmethod):
        yield from functions_in(attribute.__func__)
    elif isinstance(attribute, functools.cached_property):
        yield from functions_in(attribute.func)
    elif isinstance(attribute, property):
        for part in (attribute.fget, attribute.fset, attribute.fdel):
            yield from functions_in(part)


@functools.lru_cache(4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals that code may name."""
    names = [
        each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    ]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_in(constant)
    return tuple(dict.fromkeys(names))


def contents_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Absent


def set_attribute(kind: type, name: str, value: Any) -> None:
    if value is not Absent:
        setattr(kind, name, value)
    elif name in vars(kind):
        delattr(kind, name)


def _set_global(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is Absent:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def digest(value: Any) -> bytes | int:
    """Within one process, it changes when the value does. Code, and what has no pickle, count by identity."""
    if isinstance(value, _CODE):
        return id(value)
    digester = _Digester()
    try:
        digester.dump(value)
    except Exception:
        return id(value)
    return digester.hash.digest()


_CODE = (type, FunctionType, ModuleType, property, classmethod, staticmethod, functools.cached_property)


class _Digester(pickle.Pickler):
    def __init__(self) -> None:
        self.hash = hashlib.sha1(usedforsecurity=False)
        super().__init__(
            SimpleNamespace(write=self.hash.update), pickle.HIGHEST_PROTOCOL, buffer_callback=self._add
        )

    def _add(self, buffer: pickle.PickleBuffer) -> None:
        self.hash.update(buffer.raw())

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        if isinstance(value, _CODE):
            return list, ([id(value)],)
        if arrays.is_tensor(value):  # Its pickle has an address.
            return list, ([arrays.to_numpy(value)],)
        return NotImplemented
