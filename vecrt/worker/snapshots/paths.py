"""Paths from one object to another, which lead to the counterpart in another env or another process."""

import copyreg
import enum
import functools
from collections import deque
from collections.abc import Iterator, Sequence
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

# How to go, and where: an "attribute" or a "variable" by name, a dict's "key", a list's "item" by its
# position, the "nth key" or "nth value" of a dict, or the result of a "call" of a cached function.
Step = tuple[str, Any]
Path = tuple[Step, ...]

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.generic)
_REFERENCES: dict[type, tuple[str, ...]] = {
    np.ndarray: ("base",),
    memoryview: ("obj",),
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
}


def package_of(code: Any) -> str:
    """The top-level package of a class or function. In some native libraries they have no module."""
    module = getattr(code, "__module__", None)
    return module.partition(".")[0] if isinstance(module, str) else ""


def variables(value: Any) -> dict[str, Any]:
    """An object's own `__dict__`, past any `__getattr__` that a wrapper has."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def slots(value: Any) -> dict[str, Any]:
    found = {}
    for name in slot_names(type(value)):
        try:
            found[name] = object.__getattribute__(value, name)
        except AttributeError:
            continue
    return found


def slot_names(kind: type) -> list[str]:
    return copyreg._slotnames(kind)  # type: ignore[attr-defined]


def steps_from(value: Any) -> Iterator[tuple[Step, Any]]:
    """What `value` holds. Classes and modules hold nothing here, and a set's members have no place."""
    if isinstance(value, type | ModuleType):
        return
    if isinstance(value, dict):
        for position, (key, item) in enumerate(list(dict.items(value))):
            if type(key) in (str, int):
                yield ("key", key), item
            else:
                yield ("nth key", position), key
                yield ("nth value", position), item
    elif isinstance(value, list | tuple | deque):
        yield from ((("item", position), item) for position, item in enumerate(list(value)))
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from ((("item", position), item) for position, item in enumerate(value.flat))
    for name in _REFERENCES.get(np.ndarray if isinstance(value, np.ndarray) else type(value), ()):
        try:
            yield ("attribute", name), getattr(value, name)
        except ValueError:  # An empty cell.
            continue
    yield from ((("variable", name), item) for name, item in list(variables(value).items()))
    yield from ((("attribute", name), item) for name, item in slots(value).items())


def follow(value: Any, path: Path) -> Any:
    """Raises `LookupError` where the path ends early. The step "length" only checks a container's length."""
    for how, where in path:
        try:
            if how == "attribute":
                value = getattr(value, where)
            elif how == "variable":
                value = (vars(value) if isinstance(value, type) else variables(value))[where]
            elif how == "key" and where in value:  # A `defaultdict` must not grow.
                value = value[where]
            elif how == "item":
                value = (value.flat if isinstance(value, np.ndarray) else value)[where]
            elif how == "call" and hasattr(value, "cache_info"):
                value = value(*where)
            elif how in ("nth key", "nth value"):
                value = list(value if how == "nth key" else value.values())[where]
            elif how != "length" or len(value) != where:
                raise LookupError(where)
        except (AttributeError, TypeError, ValueError) as error:
            raise LookupError(where) from error
    return value


def spell(path: Path) -> str:
    """As the user would write it: `.bodies[2].shape`."""
    forms = {
        "attribute": ".{}",
        "variable": ".{}",
        "key": "[{!r}]",
        "item": "[{}]",
        "length": "",
        "call": "{}",
    }
    return "".join(forms.get(how, "[<entry {}>]").format(where) for how, where in path)


def spell_from_layer(layers: Sequence[Any], path: Path) -> str:
    """Spell a path whose first step picks one of `layers`: `MyEnv.bodies[2].shape`."""
    _, place = path[0]
    return type(layers[place]).__name__ + spell(path[1:])


class Search:
    """Finds the shortest path from a list of layers to what they hold. It looks only as far as it has to."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._found: dict[int, tuple[Any, Path]] = {}
        self._held: set[int] | None = None
        self._unvisited: deque[tuple[Any, Path]] = deque()
        for place, layer in reversed(list(enumerate(layers))):  # The env's own names are the plainest.
            self._add(layer, (("item", place),))

    def _add(self, value: Any, path: Path) -> None:
        if not isinstance(value, (*ATOMS, enum.Enum)) and id(value) not in self._found:
            self._found[id(value)] = value, path
            self._unvisited.append((value, path))

    def _visit_next(self) -> None:
        value, path = self._unvisited.popleft()
        for step, item in steps_from(value):
            self._add(item, (*path, step))

    def path_to(self, value: Any) -> Path | None:
        while id(value) not in self._found and self._unvisited:
            self._visit_next()
        if id(value) not in self._found:
            return None
        _, path = self._found[id(value)]
        return path

    def everything(self) -> list[Any]:
        while self._unvisited:
            self._visit_next()
        return [value for value, _ in self._found.values()]

    def is_held(self, value: Any) -> bool:
        """Whether anything but arrays refers to it."""
        if self._held is None:
            holders = [each for each in self.everything() if not isinstance(each, np.ndarray | memoryview)]
            self._held = {id(item) for holder in holders for _, item in steps_from(holder)}
        return id(value) in self._held

    def name(self, value: Any) -> str | None:
        path = self.path_to(value)
        return None if path is None else spell_from_layer(self._layers, path)
