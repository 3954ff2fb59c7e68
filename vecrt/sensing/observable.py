"""Marking the members of an env as observations, and finding the marks."""

import enum
import inspect
import sys
import typing
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

_T = TypeVar("_T")


class Vector2(NamedTuple):
    """The type of an observable of two floats."""

    x: float = 0.0
    y: float = 0.0


class Vector3(NamedTuple):
    """The type of an observable of three floats."""

    x: float = 0.0
    y: float = 0.0
    z: float = 0.0


class Vector4(NamedTuple):
    """The type of an observable of four floats."""

    x: float = 0.0
    y: float = 0.0
    z: float = 0.0
    w: float = 0.0


class Quaternion(NamedTuple):
    """The type of an observable rotation, as four floats. The default is no rotation."""

    x: float = 0.0
    y: float = 0.0
    z: float = 0.0
    w: float = 1.0


VECTORS = (Vector2, Vector3, Vector4, Quaternion)


@dataclass(frozen=True)
class Observable:
    """Marks a field, as `Annotated[float, Observable()]`, or a property, as a decorator.

    Attributes:
        name: The name of the sensor, in place of the default `DeclaringClass.member`.
        stack: How many steps' values the observation has, oldest first.
    """

    name: str | None = None
    stack: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be a string, got {self.name!r}; as a decorator, write @Observable()")
        if not isinstance(self.stack, int) or self.stack < 1:
            raise ValueError(f"stack must be an integer of at least 1, got {self.stack!r}")

    def __call__(self, member: _T) -> _T:
        # The mark goes on the function, since `@member.setter` makes a new property.
        _function_of(member)._vecrt_observable = self
        return member


def _function_of(member: Any) -> Any:
    return (member.fget or member.fset) if isinstance(member, property) else member


class Member(NamedTuple):
    """An observable field or property. One that cannot be observed has an `error`."""

    attribute: str
    name: str
    stack: int
    kind: Any = None
    size: int = 0
    error: str | None = None


class Declarations:
    """The observables that one class declares, found when they are first needed."""

    def __init__(self, cls: type, scope: dict[str, Any] | None = None) -> None:
        self._cls = cls
        self._scope = scope or {}
        self._members: list[Member] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A worker does not have the script's globals, in which string annotations are evaluated.
        return {"_members": self.members()}

    def members(self) -> list[Member]:
        if self._members is None:
            self._members = [*self._fields(), *self._properties()]
            self._scope = {}
        return self._members

    def _fields(self) -> typing.Iterator[Member]:
        for attribute, annotation in inspect.get_annotations(self._cls).items():
            try:
                hint = self._evaluate(annotation)
            except Exception as error:
                if "Observable" in str(annotation) or "Annotated" in str(annotation):
                    yield self._member(attribute, Observable(), None, f"has a bad annotation: {error}")
                continue
            if typing.get_origin(hint) is Annotated:
                kind, *marks = typing.get_args(hint)
                for mark in marks:
                    mark = Observable() if mark is Observable else mark
                    if isinstance(mark, Observable):
                        yield self._member(attribute, mark, kind)
            elif _holds_mark(hint):
                yield self._member(attribute, Observable(), None, f"has its mark inside {hint}")

    def _properties(self) -> typing.Iterator[Member]:
        for attribute, value in vars(self._cls).items():
            if isinstance(value, Observable):
                yield self._member(attribute, value, None, "needs the form Annotated[float, Observable()]")
            mark = getattr(_function_of(value), "_vecrt_observable", None)
            if not isinstance(mark, Observable):
                continue
            if not isinstance(value, property):
                yield self._member(attribute, mark, None, "is not a property")
            elif value.fget is None:
                yield self._member(attribute, mark, None, "is write-only")
            elif "return" not in inspect.get_annotations(value.fget):
                yield self._member(attribute, mark, None, "has no return annotation")
            else:
                try:
                    kind = self._evaluate(inspect.get_annotations(value.fget)["return"])
                except Exception as error:
                    yield self._member(attribute, mark, None, f"has a bad annotation: {error}")
                else:
                    yield self._member(attribute, mark, kind)

    def _evaluate(self, annotation: Any) -> Any:
        """Evaluate one annotation alone, so that an unrelated one cannot fail the class."""
        module = sys.modules.get(self._cls.__module__)
        nested = {name: value for name, value in vars(self._cls).items() if isinstance(value, type)}
        holder = type("Holder", (), {"__annotations__": {"hint": annotation}})
        names = {**self._scope, **nested}
        hints = typing.get_type_hints(holder, vars(module) if module else {}, names, include_extras=True)
        return hints["hint"]

    def _member(self, attribute: str, mark: Observable, kind: Any, error: str | None = None) -> Member:
        owner = self._cls.__name__
        mangled = f"_{owner.lstrip('_')}__"
        declared_name = attribute
        if attribute.startswith(mangled):
            declared_name = "__" + attribute.removeprefix(mangled)
        label = f"{owner}.{declared_name}"
        size = _size_of(kind)
        if error is None and size == 0:
            error = f"has the unsupported type {getattr(kind, '__name__', kind)}"
        if error:
            error = f"{label} {error}"
        return Member(attribute, name=mark.name or label, stack=mark.stack, kind=kind, size=size, error=error)


def _holds_mark(hint: Any) -> bool:
    return hint is Observable or isinstance(hint, Observable) or any(map(_holds_mark, typing.get_args(hint)))


def _size_of(kind: Any) -> int:
    if not isinstance(kind, type):
        return 0
    if issubclass(kind, enum.Enum):
        return len(kind)
    if issubclass(kind, VECTORS):
        return len(kind._fields)
    return 1 if issubclass(kind, int | float | np.integer | np.floating | np.bool_) else 0
