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
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from vecrt.batching import readings
from vecrt.batching.readings import Absent, Key

loads = pickle.loads


class _Version(NamedTuple):
    """A class as it was at one time in the process `home`. Updates come from one home only."""

    home: tuple[str, int]
    number: int
    digests: dict[Key, Any]


_LINEAGE = uuid.uuid4().hex  # Forks share it.
_numbers = itertools.count()
_complete: weakref.WeakSet[type] = weakref.WeakSet()
_versions: weakref.WeakKeyDictionary[type, _Version] = weakref.WeakKeyDictionary()
_constants: dict[int, tuple[str, Any]] = {}  # The script's at the last fork, by id: the name and the digest.


def _this_process() -> tuple[str, int]:
    return _LINEAGE, os.getpid()


def _describe(kind: type) -> tuple[_Version, dict[Key, Any]] | None:
    """Return the present version of a class, and the values of its readings."""
    if issubclass(kind, enum.Enum):
        return None
    values = {key: reading.value for key, reading in readings.readings_of(kind).items()}
    distinct = {id(value): value for value in values.values()}
    digests = {identity: readings.digest(value) for identity, value in distinct.items()}
    version = _Version(_this_process(), next(_numbers), {key: digests[id(x)] for key, x in values.items()})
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


def _update(kind: type, version: _Version, values: dict[Key, Any]) -> None:
    """Take only what the caller has changed, since the envs may keep state of their own in the rest."""
    known = _versions.get(kind, _Version(version.home, -1, {}))
    if known.home != version.home or known.number >= version.number:  # Options are unpickled again and again.
        return
    _versions[kind] = version
    own = readings.readings_of(kind)
    for key in known.digests.keys() | version.digests.keys():
        if known.digests.get(key) == version.digests.get(key):
            continue
        if not key[0]:
            readings.set_attribute(kind, key[1], values.get(key, Absent))
        elif key in own and key in values:
            own[key].set(values[key])


class Pickler(cloudpickle.Pickler):
    """A class that the other side has stays as it is there."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            make, args, state, items, pairs, fill = reduced
            _complete.add(obj)
            return make, args, (fill, state, self.describe(obj)), items, pairs, _fill
        return reduced

    def describe(self, kind: type) -> Any:
        return None


class UpdatingPickler(Pickler):
    """A class that the other side has is brought up to date."""

    def describe(self, kind: type) -> Any:
        return _describe(kind)


class _Sender(UpdatingPickler):
    """It also lets a forked worker use its own of the script's constants, unless they have changed."""

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in _constants and _script_globals().get(name := _constants[id(obj)][0]) is obj:
            return _constant, (id(obj), (name, readings.digest(obj)), dumps_for_start(obj))
        return super().reducer_override(obj)


def _constant(identity: int, described: tuple[str, Any], pickled: bytes) -> Any:
    own = _script_globals().get(described[0])
    return own if id(own) == identity and _constants.get(identity) == described else loads(pickled)


def _script_globals() -> dict[str, Any]:
    return getattr(sys.modules.get("__main__"), "__dict__", {})


def _is_constant(name: str, value: Any) -> bool:
    """Whether it is told apart by identity, as `WALL = Tile()` is."""
    if isinstance(value, type | FunctionType | ModuleType) or type(value).__eq__ is not object.__eq__:
        return False
    return type(value) is object or (name.isupper() and type(value).__module__ == "__main__")


def prepare_fork(factories: Iterable[Any]) -> None:
    """Let the script's classes, and those that `factories` use, arrive in a child as the ones that it has.

    cloudpickle finds a class that it sends by value only if it had a name for that class at the fork.
    """
    pickler = Pickler(_Nowhere())
    for factory in factories:
        with contextlib.suppress(Exception):  # A forked worker needs no pickle of it.
            pickler.dump(factory)
    for kind in _script_classes():
        cloudpickle.cloudpickle._get_or_create_tracker_id(kind)
        _complete.add(kind)
    for kind in list(_complete):
        if described := _describe(kind):
            _versions[kind] = described[0]
    _constants.clear()
    for name, value in list(_script_globals().items()):
        if _is_constant(name, value):
            _constants[id(value)] = name, readings.digest(value)


class _Nowhere:
    def write(self, data: Any) -> None:
        pass


def _script_classes() -> list[type]:
    seen: dict[int, type] = {}
    unvisited: list[type] = [object]
    while unvisited:
        subclasses: list[type] = type.__subclasses__(unvisited.pop())
        for kind in subclasses:
            if id(kind) not in seen:
                seen[id(kind)] = kind
                unvisited.append(kind)
    return [kind for kind in seen.values() if vars(kind).get("__module__") == "__main__"]


def dumps(value: Any) -> bytes:
    """Pickle for a worker, which may never have run the caller's script."""
    file = io.BytesIO()
    _Sender(file).dump(value)
    return file.getvalue()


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
