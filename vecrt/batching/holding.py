"""Pickles that keep alive what they refer to, such as an object in Ray's store."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

# By type, a function like `__reduce__`. Objects of these types are held by the pickles that have them.
REDUCERS: dict[type, Callable[[Any], Any]] = {}

_held: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("held", default=None)


class HoldingPickle(bytes):
    held: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


def reduce(value: Any) -> Any:
    """For a pickler, if the type of `value` is in `REDUCERS`."""
    if (held := _held.get()) is not None:
        held.append(value)
    return REDUCERS[type(value)](value)


def holding(dumps: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    """A decorator. If such functions call each other, the outermost pickle holds everything."""

    @functools.wraps(dumps)
    def dump_and_hold(value: Any) -> bytes:
        if not REDUCERS or _held.get() is not None:
            return dumps(value)
        held: list[Any] = []
        # In a copy of the context, so that no interrupt can leave the list in place.
        context = contextvars.copy_context()
        context.run(_held.set, held)
        data = context.run(dumps, value)
        if held:
            data = HoldingPickle(data)
            data.held = held
        return data

    return dump_and_hold


def held_by(data: bytes) -> list[Any]:
    return data.held if isinstance(data, HoldingPickle) else []
