"""What the user's script has defined, which a forked worker has too."""

import dis
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

Route = tuple[Any, ...]  # The name of a global, and then keys, positions or names within that.

_MOST_ITEMS = 1000  # A container with more is data.
_DEEPEST = 4
_main_base = vars(type)["__base__"].__get__  # `kind.__base__`, without the code of a metaclass.


def classes() -> list[type]:
    """The script's classes, wherever it has made them. With torch loaded, this visits over 10,000."""
    every: list[type] = [object]
    for parent in every:  # The list grows as it is walked.
        children: list[type] = type.__subclasses__(parent)
        for kind in children:
            if _main_base(kind) is parent:  # A class is listed under each of its bases, and taken once.
                every.append(kind)
    return [kind for kind in every if vars(kind).get("__module__") == "__main__"]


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
