"""Taking what an object holds, and putting that back into the same object or into a blank one."""

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import CellType
from typing import Any

import numpy as np

from vecrt.batching.readings import Absent, contents_of
from vecrt.worker.snapshots import paths

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (list, set, bytearray, deque, dict, OrderedDict, defaultdict)


def has_hooks(value: Any) -> bool:
    return hasattr(type(value), "snapshot_state") and hasattr(type(value), "restore_state")


def has_native_state(kind: type) -> bool:
    """Whether its instances hold more than their attributes."""
    for base in kind.__mro__[:-1]:
        has_binding_metaclass = type(base).__module__ in ("pybind11_builtins", "nanobind")
        is_bound = has_binding_metaclass and base.__module__ != kind.__module__
        is_built_in = type(vars(base).get("__new__")) is type(len)
        if (is_bound or is_built_in) and base.__name__ not in ("Generic", "SimpleNamespace"):
            return True
    return False


def is_known(value: Any) -> bool:
    """Whether `take` works on it, though it is no plain instance."""
    if type(value) is set:  # Other members would come back as copies, since they have no path.
        return all(isinstance(member, (*paths.ATOMS, tuple)) for member in value)
    return type(value) in (*_CONTAINERS, *_GENERATORS, CellType, np.ndarray)


def blank_for(value: Any) -> tuple[Any, ...]:
    """A function and its arguments, which make an object that `put` can fill with the contents of `value`."""
    kind = type(value)
    if kind is np.ndarray:
        return np.empty, value.shape, value.dtype, "F" if np.isfortran(value) else "C"
    if kind is np.random.Generator:
        return make_generator, type(value.bit_generator)
    if kind is deque:
        return deque, (), value.maxlen
    if kind is defaultdict:
        return defaultdict, value.default_factory
    if kind is CellType:
        return (make_cell,)
    return (kind,) if is_known(value) else (make_instance, kind)


def reduce_in_two_steps(
    make: Callable[..., Any], arguments: tuple[Any, ...], state: Any, fill: Callable[[Any, Any], None]
) -> tuple[Any, ...]:
    """What a reducer returns so that loading calls `made = make(*arguments)`, then `fill(made, state)`.

    The object exists before its state is loaded, so the state may refer back to it.
    """
    list_items = dict_items = None
    return make, arguments, state, list_items, dict_items, fill


def take(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind is np.random.Generator:
        return value.bit_generator.state
    if kind in _GENERATORS:
        return value.getstate() if kind is random.Random else value.get_state(legacy=False)
    if kind is CellType:
        return [contents_of(value)]
    if kind in _CONTAINERS:
        return list(value.items() if isinstance(value, dict) else value)
    return dict(paths.variables(value)), paths.slots(value)


def put(value: Any, contents: Any) -> None:
    kind = type(value)
    if kind is np.ndarray:
        # Writing a large constant would give each forked worker a copy of its pages.
        if value.flags.writeable and (value.dtype.hasobject or value.tobytes() != contents.tobytes()):
            value[...] = contents
    elif kind is np.random.Generator:
        value.bit_generator.state = contents
    elif kind is random.Random:
        value.setstate(contents)
    elif kind is np.random.RandomState:
        value.set_state(contents)
    elif kind is CellType:
        (held,) = contents
        if held is not Absent:
            value.cell_contents = held
    elif kind is set:
        if value != set(contents):  # Filling it again may change its order.
            value.clear()
            value.update(contents)
    elif kind in _CONTAINERS:
        value.clear()
        if isinstance(value, dict):
            value.update(contents)
        else:
            value.extend(contents)
    else:
        _put_attributes(value, *contents)


def _put_attributes(value: Any, variables: dict[str, Any], slots: dict[str, Any]) -> None:
    own = paths.variables(value)
    own.clear()
    own.update(variables)
    for name in paths.slots(value).keys() - slots.keys():
        object.__delattr__(value, name)
    for name, item in slots.items():
        object.__setattr__(value, name, item)


# Stored snapshots name `put`, and the functions from here on.


def make_instance(kind: type) -> Any:
    """Make a blank instance without running the class's own code, which may do more than allocate."""
    return kind() if kind.__name__ == "SimpleNamespace" else object.__new__(kind)


def make_generator(bit_generator: type) -> np.random.Generator:
    return np.random.Generator(bit_generator())


def make_cell() -> CellType:
    return CellType()


def use_as_variables(value: Any, variables: dict[str, Any]) -> None:
    object.__setattr__(value, "__dict__", variables)
