"""What the user's script has defined, which a forked worker has too."""

import dis
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

Route = tuple[Any, ...]  # The name of a global, and then keys, positions or names within that.

_MOST_ITEMS = 1000  # A container with more is data.
_DEEPEST = 4


def classes() -> list[type]:
    seen: dict[int, type] = {}
    unvisited: list[type] = [object]
    while unvisited:
        subclasses: list[type] = type.__subclasses__(unvisited.pop())
        for kind in subclasses:
            if id(kind) not in seen:
                seen[id(kind)] = kind
                unvisited.append(kind)
    return [kind for kind in seen.values() if vars(kind).get("__module__") == "__main__"]


def constants() -> Iterator[tuple[Route, Any]]:
    """Objects that are told apart by identity, as `WALL = Tile()` is, and functions that assign globals."""
    for name, value in list(_globals().items()):
        if isinstance(value, FunctionType) and value.__globals__ is _globals():
            if any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(value)):
                yield (name,), value
        else:
            yield from _constants_in(value, (name,))


def _constants_in(value: Any, route: Route) -> Iterator[tuple[Route, Any]]:
    kind = type(value)
    is_in_capitals = any(type(step) is str and step.isupper() for step in route)
    is_scripts = getattr(kind, "__module__", None) == "__main__"
    if kind is object or (is_in_capitals and is_scripts and kind.__eq__ is object.__eq__):
        yield route, value
    elif len(route) < _DEEPEST and (is_in_capitals or isinstance(value, type)):
        for step, item in _parts(value).items():
            yield from _constants_in(item, (*route, step))


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, type):
        return dict(vars(value)) if vars(value).get("__module__") == "__main__" else {}
    if type(value) in (list, tuple) and len(value) <= _MOST_ITEMS:
        return dict(enumerate(value))
    if type(value) is dict and len(value) <= _MOST_ITEMS:
        return {key: item for key, item in value.items() if type(key) in (str, int)}
    return {}


def find(route: Route) -> Any:
    value = _globals().get(route[0])
    for step in route[1:]:
        value = _parts(value).get(step)
    return value


def _globals() -> dict[str, Any]:
    return getattr(sys.modules.get("__main__"), "__dict__", {})
