"""Pickling an env's state so that a restore keeps every identity and alias, or else refusing."""

import enum
import gc
import io
import pickle
import pkgutil
import sys
import weakref
from collections import Counter
from collections.abc import Sequence
from types import CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator

from vecrt.batching import pickling, readings
from vecrt.batching.pickling import Recipe
from vecrt.worker import randomness
from vecrt.worker.snapshots import atari, contents, loading, outside, paths, physics, surfaces
from vecrt.worker.snapshots.loading import CONTEXT
from vecrt.worker.snapshots.outside import Address, Outside
from vecrt.worker.snapshots.views import Refusal, Views

_DICT_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
_DICT_ITERATORS = {type(iter(getattr({}, name)())): name for name in ("keys", "values", "items")}
_RENDERERS = ("MujocoRenderer", "Renderer", "OffScreenViewer", "WindowViewer")
# Their pickles leave out a part of the simulation.
_INEXACT_PACKAGES = ("pybullet", "pybullet_utils", "pymunk")


def _count_references(value: Any) -> int:
    variables = paths.variables(value)
    return sys.getrefcount(variables)


# The reference count of a `__dict__` that only its object holds.
_UNSHARED_COUNT = _count_references(Refusal(None, ""))


class Saver(pickling.Pickler):
    """Pickles values that belong to the env whose wrappers and core are `layers`.

    With `is_in_place`, simulators and windows stay in the env that is restored, where they are found by their
    paths. Without it, as for the value of a hook, they are copied.

    Attributes:
        hooked: By id, the paths of what layers with hooks hold. Their hooks restore these objects.
        last: The object that was met last, which after an error is the one at fault.
    """

    def __init__(
        self, layers: Sequence[Any], factory: Any, outsides: list[Outside], is_in_place: bool
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self.search = paths.Search(layers)
        self.hooked: dict[int, paths.Path] = {}
        self.last: Any = None
        self._layers = layers
        self._factory = factory
        self._outsides = outsides
        self._is_in_place = is_in_place
        self._stand_ins: dict[int, Any] = {id(layer): place for place, layer in enumerate(layers)}
        self._stand_ins[id(CONTEXT)] = loading.CONTEXT_ID
        for layer in layers:
            self._stand_ins[id(vars(layer))] = Recipe(vars, (layer,))
        for module in ("math", "numpy"):  # A list finds NaN only by identity.
            self._stand_ins[id(sys.modules[module].nan)] = Recipe(pkgutil.resolve_name, (f"{module}:nan",))
        self._global_bits = bits = get_bit_generator()
        self._stand_ins[id(bits)] = Recipe(randomness.global_bit_generator, (type(bits).__name__,))
        if torch := sys.modules.get("torch"):
            self._stand_ins[id(torch.default_generator)] = Recipe(
                pkgutil.resolve_name, ("torch:default_generator",)
            )
        self._outside_ids = [each.found for each in outsides]
        self._views = Views(self.search, self._address_of, is_in_place)
        self._namespaces: dict[int, dict[str, Any]] = {}

    def save(self, value: Any) -> bytes:
        self.dump(value)
        self._views.check_none_overlap()
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        """A `Recipe` stands in for an object here, since pickle calls no reducer for a list or a dict."""
        identity = id(value)
        if identity in self._stand_ins:
            return self._stand_ins[identity]
        for found in self._outside_ids:
            if identity in found:
                self._stand_ins[identity] = self._for_outside(value)
                return self._stand_ins[identity]
        if identity in self.hooked:
            self._stand_ins[identity] = self._for_hooked(value)
            return self._stand_ins[identity]
        return None

    def _address_of(self, value: Any) -> Address | None:
        for each in self._outsides:
            if id(value) in each.found:
                root, path = address = each.found[id(value)][1]
                try:
                    if paths.follow(loading.root_of(root, self._layers, self._factory), path) is value:
                        return address
                except LookupError:
                    continue
        return None

    def _for_outside(self, value: Any) -> Recipe | None:
        """Stand in for an object outside the env. Its contents are saved too, as the env may change them."""
        if isinstance(value, type | FunctionType | enum.Enum) or self._is_resident(value):
            return None
        address = self._address_of(value)
        if address is None:
            return None
        place = loading.pack(address)
        if type(value) is str:
            return Recipe(loading.same_if_equal, (CONTEXT, place, value.encode(errors="surrogatepass")))
        if isinstance(value, tuple):
            return Recipe(loading.same_if_equal, (CONTEXT, place, [type(value), *value]))
        was_searched = any(id(value) in each.plain for each in self._outsides)
        is_plain = was_searched and not contents.has_native_state(type(value))
        is_namespace = type(value) is dict and "__builtins__" in value
        if outside.is_between_processes(value) or is_namespace or not (is_plain or contents.is_known(value)):
            return Recipe(loading.same, (CONTEXT, place, type(value).__name__))
        shape = value.shape if type(value) is np.ndarray else None
        form = type(value).__name__, shape
        reduced = contents.reduce_in_two_steps(
            make=loading.same_or_blank,
            arguments=(CONTEXT, place, form, contents.blank_for(value)),
            state=(CONTEXT, contents.take(value)),
            fill=loading.fill,
        )
        return Recipe(*reduced)

    def _for_hooked(self, value: Any) -> Recipe:
        try:
            pickled = pickling.dumps_reply(value)
        except Exception:
            pickled = None
        return Recipe(loading.held_by_hooks, (CONTEXT, loading.pack(self.hooked[id(value)]), pickled))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Recipe:
            return NotImplemented
        if kind in weakref.ProxyTypes:
            return weakref.proxy, (value.__repr__.__self__,)
        if isinstance(value, type | FunctionType):
            return self._reduce_code(value)
        self.last = value
        if isinstance(value, np.ndarray):
            return self._views.reduce_array(value)
        if isinstance(value, np.void) and isinstance(value.base, np.ndarray):
            return self._views.reduce_record(value)
        if kind is np.random.Generator and value.bit_generator is self._global_bits:
            return kind, (self._global_bits,)  # NumPy 1 would pickle the state alone.
        if self._is_resident(value):
            return self._reduce_resident(value)
        package = paths.package_of(kind)
        if package == "builtins" or kind is weakref.ref:
            return self._reduce_built_in(value)
        if package in _INEXACT_PACKAGES and kind.__name__ in ("Space", "BulletClient"):
            raise Refusal(value, f"a copy of {package}'s {kind.__name__} does not go on as the original does")
        if package == "mujoco" and (member := physics.find_member(value, self._views.simulations())):
            return member.__reduce__()
        if package == "torch" and kind.__name__ in ("Tensor", "Parameter"):
            return self._views.reduce_tensor(value)
        if package == "pygame" and surfaces.is_surface(value):
            return surfaces.reduce(value)
        if any(base.__name__ == "EzPickle" for base in kind.__mro__):
            # Its own pickle would be a new env.
            return contents.reduce_in_two_steps(
                make=contents.make_instance, arguments=(kind,), state=contents.take(value), fill=contents.put
            )
        return self._reduce_instance(value)

    def _reduce_instance(self, value: Any) -> Any:
        """Pickle copies an object's `__dict__`, which something else may hold, or leaves it out."""
        variables = paths.variables(value)
        if not variables:
            return super().reducer_override(value)
        is_aliased = variables is value or sys.getrefcount(variables) > _UNSHARED_COUNT
        is_left_out = isinstance(value, Counter) and type(value).__reduce__ is Counter.__reduce__
        if not (is_aliased or is_left_out):
            return super().reducer_override(value)
        if hasattr(type(value), "__setstate__") or paths.slot_names(type(value)):
            return super().reducer_override(value)
        reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(reduced, str) or isinstance(value, enum.Enum | ModuleType):
            return super().reducer_override(value)
        padded = (*reduced, None, None, None)  # All but the first two parts are optional.
        make, arguments, state, items, pairs = padded[:5]
        if not is_left_out and (not isinstance(state, dict) or state.keys() != variables.keys()):
            return reduced
        return make, arguments, variables, items, pairs, contents.use_as_variables

    def _reduce_built_in(self, value: Any) -> Any:
        kind = type(value)
        if kind is CellType:
            return contents.reduce_in_two_steps(
                make=contents.make_cell, arguments=(), state=contents.take(value), fill=contents.put
            )
        if kind in _DICT_VIEWS:
            return physics.call_member, (gc.get_referents(value)[0], _DICT_VIEWS[kind])
        if kind in _DICT_ITERATORS and (left := value.__length_hint__()):
            source = next(each for each in gc.get_referents(value) if isinstance(each, dict))
            return loading.iterate, (source, _DICT_ITERATORS[kind], left)
        if kind is MappingProxyType:
            return loading.make_proxy, (gc.get_referents(value)[0],)
        if kind is weakref.ref and value() is not None and value.__callback__ is None:
            return weakref.ref, (value(),)
        if kind is object:
            return _find_sentinel(value)
        return NotImplemented

    def _reduce_code(self, code: Any) -> Any:
        module, name = code.__module__, code.__qualname__
        is_named = loading.find_by_name(module, name) is code
        if is_named and module != "__main__":
            return NotImplemented
        address = self._address_of(code)
        if is_named or address:
            place = loading.pack(address) if address else None
            return loading.same_code, (CONTEXT, place, module, name)
        if isinstance(code, type):
            return super().reducer_override(code)
        namespace, named = self._namespace_of(code)
        attributes = {
            name: getattr(code, name)
            for name in ("__defaults__", "__kwdefaults__", "__qualname__", "__module__")
        }
        return contents.reduce_in_two_steps(
            make=loading.make_function,
            arguments=(code.__code__, namespace, code.__name__, code.__closure__),
            state=(attributes | vars(code), named),
            fill=loading.fill_function,
        )

    def _namespace_of(self, function: FunctionType) -> tuple[Any, dict[str, Any]]:
        """What stands for its globals, and the globals that have to be copied since they are its own."""
        namespace = function.__globals__
        module, address = namespace.get("__name__"), self._address_of(namespace)
        is_modules = getattr(sys.modules.get(module or ""), "__dict__", None) is namespace
        if is_modules or address:
            place = loading.pack(address) if address else None
            return Recipe(loading.same_namespace, (CONTEXT, place, module)), {}
        named = {name: namespace[name] for name in readings.names_in(function.__code__) if name in namespace}
        return self._namespaces.setdefault(id(namespace), {"__name__": module}), named

    def _is_resident(self, value: Any) -> bool:
        """Whether a restore keeps the env's own such object, as it does a simulator, and makes no copy."""
        kind = type(value)
        if not self._is_in_place or paths.package_of(kind) in ("builtins", "numpy"):
            return False
        return (
            contents.has_hooks(value)
            or is_handle(value)
            or physics.is_simulation(value)
            or atari.is_emulator(value)
            or (kind.__name__ == "SharedMemory" and not self._address_of(value))
        )

    def _reduce_resident(self, value: Any) -> Any:
        path, address = self.search.path_to(value), self._address_of(value)
        if address and (is_handle(value) and not surfaces.is_window(value)):
            return loading.same, (CONTEXT, loading.pack(address), type(value).__name__)
        if path is None:
            raise Refusal(
                value, f"it holds a {type(value).__name__} in a set, where a restore cannot find it"
            )
        saved = self._state_of_resident(value, path)
        return loading.resident, (CONTEXT, loading.pack(path), type(value).__name__, is_handle(value), saved)

    def _state_of_resident(self, value: Any, path: paths.Path) -> Any:
        """What `loading.resident` gives to the counterpart of `value`, or None if it needs nothing."""
        if contents.has_hooks(value):
            saver = Saver(self._layers, self._factory, self._outsides, is_in_place=False)
            return saver.save(value.snapshot_state())
        if physics.is_simulation(value):
            holder = paths.follow(self._layers, path[:-1])
            return physics.save(value, beside=paths.variables(holder).values())
        if atari.is_emulator(value):
            return atari.save(value)
        if surfaces.is_window(value):
            return value.get_size(), surfaces.pixels_of(value)
        if type(value).__name__ == "SharedMemory":
            return value.name
        return None


def _find_sentinel(value: object) -> Any:
    """A bare `object()` of a library is compared by identity too."""
    for module, loaded in list(sys.modules.items()):
        for name, item in paths.variables(loaded).items():
            if item is value and not outside.is_users(module):
                return pkgutil.resolve_name, (f"{module}:{name}",)
    return NotImplemented


def is_handle(value: Any) -> bool:
    """Whether it is a window, a renderer or the like, which each env keeps for itself."""
    kind = type(value)
    if paths.package_of(kind) == "pygame":
        return surfaces.is_handle(value) or surfaces.is_window(value)
    return kind.__name__ in _RENDERERS and "mujoco" in kind.__module__
