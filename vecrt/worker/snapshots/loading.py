"""Unpickling a state for one env. Nothing is changed until all of it has been read.

Stored snapshots name the functions of this file.
"""

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MappingProxyType
from typing import Any

import numpy as np

from vecrt.batching import pickling
from vecrt.worker.snapshots import atari, contents, outside, paths, physics, surfaces

# A `Saver` writes CONTEXT as CONTEXT_ID, which loads as the `Loader`. It writes each layer as its place.
CONTEXT = object()
CONTEXT_ID = -1
_MISSING = object()


class Loader(pickle.Unpickler):
    def __init__(self, data: bytes, layers: Sequence[Any], factory: Any) -> None:
        super().__init__(io.BytesIO(data))
        self.layers, self.factory = layers, factory
        self.changes: list[Callable[[], Any]] = []
        self.blanks: set[int] = set()

    def persistent_load(self, stand_in: Any) -> Any:
        if type(stand_in) is not int:
            return stand_in
        return self if stand_in == CONTEXT_ID else self.layers[stand_in]

    def apply_changes(self) -> None:
        """Change the simulators and constants that the state refers to. Loading leaves them untouched."""
        while self.changes:
            self.changes.pop(0)()

    def find_outside(self, place: bytes | None) -> Any:
        if place is None:
            return _MISSING
        root, path = pickle.loads(place)
        try:
            return paths.follow(root_of(root, self.layers, self.factory), path)
        except LookupError:
            return _MISSING

    def find_inside(self, path: paths.Path) -> Any:
        try:
            return paths.follow(self.layers, path)
        except LookupError:
            return _MISSING

    def name(self, path: paths.Path) -> str:
        return paths.spell_from_layer(self.layers, path)


def pack(path: Any) -> bytes:
    """Pickle a path by itself, since a `Saver` would look up each of its parts."""
    return pickle.dumps(path)


def root_of(root: int, layers: Sequence[Any], factory: Any) -> Any:
    return factory if root == outside.FACTORY else type(layers[root])


def find_by_name(module: str, name: str) -> Any:
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def same(loader: Loader, place: bytes, kind: str) -> Any:
    found = loader.find_outside(place)
    if found is _MISSING or type(found).__name__ != kind:
        _, path = pickle.loads(place)
        where = paths.spell(path)
        raise ValueError(
            f"this state holds a {kind} that this env's code or factory does not have, at {where}"
        )
    return found


def same_if_equal(loader: Loader, place: bytes, parts: bytes | list[Any]) -> Any:
    """For a string, or for a tuple, whose `parts` start with its type."""
    found = loader.find_outside(place)
    if isinstance(parts, bytes):
        text = parts.decode(errors="surrogatepass")
        return found if type(found) is str and found == text else text
    kind, *items = parts
    if type(found) is kind and len(found) == len(items) and all(map(_is_same_item, found, items)):
        return found
    return tuple.__new__(kind, items)


def _is_same_item(first: Any, second: Any) -> bool:
    if first is second:
        return True
    return type(first) is type(second) and isinstance(first, paths.ATOMS) and first == second


def same_or_blank(loader: Loader, place: bytes, form: tuple[str, Any], blank: tuple[Any, ...]) -> Any:
    """`form` has the name of its type, and an array's shape. A cache in this worker may not have it yet."""
    found = loader.find_outside(place)
    shape = found.shape if type(found) is np.ndarray else None
    if found is not _MISSING and (type(found).__name__, shape) == form:
        return found
    make, *arguments = blank
    made = make(*arguments)
    loader.blanks.add(id(made))
    return made


def fill(value: Any, state: tuple[Loader, Any]) -> None:
    loader, held = state
    if id(value) in loader.blanks:
        contents.put(value, held)
    else:
        loader.changes.append(functools.partial(contents.put, value, held))


def same_code(loader: Loader, place: bytes | None, module: str, name: str) -> Any:
    """A class or a function. A worker that started clean has the script's, but not under their names."""
    for found in loader.find_outside(place), find_by_name(module, name):
        if getattr(found, "__qualname__", None) == name:
            return found
    raise ValueError(f"this state holds {module}.{name}, which this env's worker does not have")


def same_namespace(loader: Loader, place: bytes | None, module: str) -> dict[str, Any]:
    found = loader.find_outside(place)
    is_same = type(found) is dict and found.get("__name__") == module
    return found if is_same else vars(importlib.import_module(module))


def make_function(code: Any, namespace: dict[str, Any], name: str, closure: Any) -> FunctionType:
    return FunctionType(code, namespace, name, None, closure)


def fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, own_globals = state
    function.__globals__.update(own_globals)
    for name, value in attributes.items():
        setattr(function, name, value)


def make_proxy(mapping: Any) -> Any:
    return MappingProxyType(mapping)


def iterate(source: dict[Any, Any], view: str, left: int) -> Iterator[Any]:
    iterator = iter(getattr(dict, view)(source))
    for _ in range(len(source) - left):
        next(iterator)
    return iterator


def held_by_hooks(loader: Loader, place: bytes, pickled: bytes | None) -> Any:
    """A wrapper's second name for what a layer with hooks holds. That is copied if the hooks left it out."""
    path = pickle.loads(place)
    found = loader.find_inside(path)
    if pickled is None:
        if found is _MISSING:
            raise ValueError(f"this state needs {loader.name(path)}, which this env does not have")
        return found
    copy = pickle.loads(pickled)
    if isinstance(copy, np.ndarray):
        is_same = (
            isinstance(found, np.ndarray) and found.shape == copy.shape and found.tobytes() == copy.tobytes()
        )
    else:
        is_same = type(found) is type(copy) and _pickled_twice(found) == pickling.dumps_reply(copy)
    return found if is_same else copy


def _pickled_twice(value: Any) -> bytes:
    """Equal values may have other pickles at first, as when two of their strings are one object."""
    return pickling.dumps_reply(pickle.loads(pickling.dumps_reply(value)))


def resident(loader: Loader, place: bytes, kind: str, is_handle: bool, saved: Any) -> Any:
    """The env's own simulator, window or the like, which gets the state `saved`."""
    path = pickle.loads(place)
    found = loader.find_inside(path)
    is_there = found is not _MISSING and type(found).__name__ == kind
    if kind in ("MjData", "MjModel") and saved is not None:
        saved = pickle.loads(saved)
        if not is_there:  # Such as one that the env has made during an episode.
            return saved
        physics.check_fits(found, saved)
        loader.changes.append(functools.partial(physics.restore, found, saved))
    elif not is_there and is_handle:
        return None  # Envs make these when they first render.
    elif not is_there or (kind == "SharedMemory" and found.name != saved):
        raise ValueError(
            f"this state needs the same {kind} at {loader.name(path)}, which this env does not have"
        )
    elif contents.has_hooks(found):
        loader.changes.append(functools.partial(call_hook, found, saved, loader.layers, loader.factory))
    elif atari.is_emulator(found):
        loader.changes.append(functools.partial(atari.restore, found, saved))
    elif surfaces.is_surface(found):
        size, pixels = saved
        if found.get_size() == size:
            loader.changes.append(functools.partial(surfaces.put_pixels, found, pixels))
    return found


def call_hook(value: Any, data: bytes, layers: Sequence[Any], factory: Any) -> None:
    loader = Loader(data, layers, factory)
    state = loader.load()
    loader.apply_changes()
    value.restore_state(state)
