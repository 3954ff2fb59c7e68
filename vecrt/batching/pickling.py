"""Pickling between the caller and its workers.

Pickle sends a class that can be imported by its name. One from a script or a notebook goes by value, and the
rule for those is: what a worker has already stays the same object, and is brought up to date with whatever
the caller has changed in it since.
"""

import contextlib
import enum
import io
import itertools
import os
import pickle
import random
import uuid
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, GetSetDescriptorType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from vecrt.batching import holding, readings, script
from vecrt.batching.readings import Absent, Key

loads = pickle.loads

_NUMPYS = np.random.mtrand._rand
_PYTHONS = random.random.__self__  # type: ignore[attr-defined]


class _Version(NamedTuple):
    """A class as it was at one time in the process `home`. Updates come from one home only."""

    home: tuple[str, int]
    number: int
    digests: dict[Key, Any]


_LINEAGE = uuid.uuid4().hex  # Forks share it.
_numbers = itertools.count()
_complete: weakref.WeakSet[type] = weakref.WeakSet()
_versions: weakref.WeakKeyDictionary[Any, _Version] = weakref.WeakKeyDictionary()
# The script's constants at the last build, by id, with their digests.
_constants: dict[int, tuple[script.Route, Any]] = {}
_arrived: dict[Any, Any] = {}  # Copies of constants, by their sender, their id there and their digest.


def _this_process() -> tuple[str, int]:
    return _LINEAGE, os.getpid()


def _describe(kind: Any) -> tuple[_Version, dict[Key, Any]] | None:
    """Return the present version of a class or function, and the values of its readings."""
    if isinstance(kind, enum.EnumType):
        return None
    values = {key: reading.value for key, reading in readings.readings_of(kind).items()}
    distinct = {id(value): value for value in values.values()}
    digests = {identity: readings.digest(value) for identity, value in distinct.items()}
    digest_by_key = {key: digests[id(value)] for key, value in values.items()}
    version = _Version(home=_this_process(), number=next(_numbers), digests=digest_by_key)
    _versions.setdefault(kind, version)
    return version, values


def _fill(kind: type, saved: tuple[Callable[[type, Any], Any], Any, Any]) -> None:
    """cloudpickle would overwrite the methods of a known class with copies, cut off from their globals."""
    fill, state, described = saved
    if kind not in _complete:
        fill(kind, state)
        _complete.add(kind)
        if described:
            _versions[kind] = described[0]
    elif described and described[0].home != _this_process():
        _update(kind, *described)


def _fill_once(kind: type, saved: tuple[Callable[[type, Any], Any], Any]) -> None:
    """The form that stored runs of format 2 name."""
    _fill(kind, (*saved, None))


def _update(kind: Any, version: _Version, values: dict[Key, Any]) -> None:
    """Take only what the caller has changed, since the envs may keep state of their own in the rest."""
    known = _versions.get(kind, _Version(home=version.home, number=-1, digests={}))
    if known.home != version.home or known.number >= version.number:  # Options are unpickled again and again.
        return
    _versions[kind] = version
    own = readings.readings_of(kind)
    for key in known.digests.keys() | version.digests.keys():
        if known.digests.get(key) == version.digests.get(key):
            continue
        function_name, name = key
        if not function_name:  # An attribute of the class itself.
            readings.set_attribute(kind, name, values.get(key, Absent))
        elif key in own and key in values:
            own[key].set(values[key])


def _global_generator(is_numpys: bool) -> Any:
    return _NUMPYS if is_numpys else _PYTHONS


def _shared_descriptor(name: str) -> Any:
    """From Python 3.15 on, classes share their `__dict__` and `__weakref__`, said to be `object`'s."""
    return vars(Recipe)[name]


class Pickler(cloudpickle.Pickler):
    """A class that the other side has stays as it is there."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in holding.REDUCERS:
            return holding.reduce(obj)
        if obj is _NUMPYS or obj is _PYTHONS:  # As in `from random import gauss`.
            return _global_generator, (obj is _NUMPYS,)
        if type(obj) is GetSetDescriptorType and any(obj is own for own in vars(Recipe).values()):
            return _shared_descriptor, (obj.__name__,)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            make, args, state, items, pairs, fill = reduced
            _complete.add(obj)
            return make, args, (fill, state, self.describe(obj)), items, pairs, _fill
        return reduced

    def describe(self, kind: type) -> Any:
        return None


class Recipe:
    """It is pickled as `reduced`: a function, its arguments, and whatever else `__reduce__` may return."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _note_arrivals(value: Any, constants: list[tuple[Any, Any]]) -> Any:
    for key, constant in constants:
        _arrived.setdefault(key, constant)
    return value


def _route_of_constant(value: Any) -> script.Route | None:
    """Where the script has `value`, if that was a constant at the last build and is still in its place."""
    if id(value) not in _constants:
        return None
    route, _ = _constants[id(value)]
    return route if script.find(route) is value else None


class UpdatingPickler(Pickler):
    """A class that the other side has is brought up to date. The script's constants are noted there."""

    def dump(self, obj: Any) -> None:
        self._met: list[tuple[Any, Any]] = []
        # The list is pickled after `obj`, so it is full by then.
        super().dump(Recipe(_note_arrivals, (obj, self._met)))

    def reducer_override(self, obj: Any) -> Any:
        if _route_of_constant(obj) is not None and type(obj) is not FunctionType:
            key = _this_process(), id(obj), readings.digest(obj)
            self._met.append((key, obj))
        return super().reducer_override(obj)

    def describe(self, kind: type) -> Any:
        return _describe(kind)


class _Sender(UpdatingPickler):
    """A worker that has the script uses its own of the script's constants, unless they have changed.

    It also uses its own of a function that assigns a global, since a copy would assign a copy.
    """

    def reducer_override(self, obj: Any) -> Any:
        route = _route_of_constant(obj)
        if route is None:
            return super().reducer_override(obj)
        described = _describe(obj) if isinstance(obj, FunctionType) else None
        digest = readings.digest(obj)
        copy = dumps_for_start(obj)
        pickled_description = dumps_for_start(described) if described else None
        return _constant, (_this_process(), id(obj), route, digest, copy, pickled_description)


def _constant(
    sender: tuple[str, int],
    identity: int,
    route: script.Route,
    digest: Any,
    copy: bytes,
    described: bytes | None,
) -> Any:
    """Unpickle a constant of the script: as this process's own object if that matches, or else as a copy."""
    own = script.find(route)
    if id(own) == identity and sender == _this_process():
        return own
    if id(own) != identity or _constants.get(identity) != (route, digest):
        key = sender, identity, digest
        return _arrived[key] if key in _arrived else loads(copy)
    if described:
        _update(own, *loads(described))
    return own


def note_constants() -> None:
    """Remember the script's constants as they are now. Call this when a vector env is built."""
    _constants.clear()
    for route, value in script.constants():
        _constants.setdefault(id(value), (route, readings.digest(value)))
        if isinstance(value, FunctionType) and (described := _describe(value)):
            _versions[value] = described[0]


def prepare_fork(factories: Iterable[Any]) -> None:
    """Let the script's classes, and those that `factories` use, arrive in a child as the ones that it has.

    cloudpickle finds a class that it sends by value only if it had a name for that class at the fork.
    """
    pickler = Pickler(_Nowhere())
    for factory in factories:
        with contextlib.suppress(Exception):  # A forked worker needs no pickle of it.
            pickler.dump(factory)
    for kind in script.classes():
        cloudpickle.cloudpickle._get_or_create_tracker_id(kind)
        _complete.add(kind)
    for kind in list(_complete):
        if described := _describe(kind):
            _versions[kind] = described[0]


class _Nowhere:
    def write(self, data: Any) -> None:
        pass


@holding.holding
def dumps(value: Any) -> bytes:
    """Pickle for a worker, which may never have run the caller's script."""
    file = io.BytesIO()
    _Sender(file).dump(value)
    return file.getvalue()


@holding.holding
def dumps_for_start(value: Any) -> bytes:
    """Pickle for a worker that has none of the script yet."""
    file = io.BytesIO()
    UpdatingPickler(file).dump(value)
    return file.getvalue()


def dumps_reply(value: Any) -> bytes:
    """Pickle for the caller, who can import whatever a worker can: the standard pickler is faster."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        file = io.BytesIO()
        Pickler(file).dump(value)
        return file.getvalue()
