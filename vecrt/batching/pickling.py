"""Pickling that carries classes from scripts and notebooks to a worker and back."""

import enum
import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

loads = pickle.loads

_complete: weakref.WeakSet[type] = weakref.WeakSet()


def _fill_once(cls: type, saved: tuple[Callable[[type, Any], Any], Any]) -> None:
    # When a class comes home, cloudpickle finds the original and overwrites its methods with copies
    # that are cut off from the script's globals.
    if cls not in _complete:
        fill, state = saved
        fill(cls, state)
        _complete.add(cls)


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            make, args, state, items, pairs, fill = reduced
            _complete.add(obj)
            return make, args, (fill, state), items, pairs, _fill_once
        return reduced


def share_script_enums(base: type[enum.Enum] = enum.Enum) -> None:
    """Before a fork: let the script's enums arrive in the child as those that it has already.

    cloudpickle sends such a class by value, and finds the original only if it had a name for it at the fork.
    """
    for kind in base.__subclasses__():
        share_script_enums(kind)
        if kind.__module__ == "__main__":
            cloudpickle.cloudpickle._get_or_create_tracker_id(kind)
            _complete.add(kind)


def dumps(value: Any) -> bytes:
    """Pickle for a process that may never have run the caller's script."""
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def dumps_reply(value: Any) -> bytes:
    """Pickle for the caller, who can import whatever a worker can: the standard pickler is faster."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return dumps(value)
