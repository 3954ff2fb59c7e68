"""Ray's object references and actor handles, in what vecrt pickles.

A plain pickle of a reference lacks its owner's address, so `ray.get` would wait for ever.
"""

import os
import pickle
import signal
import threading
from typing import Any

import ray
from ray._private.worker import global_worker

from vecrt.batching import holding
from vecrt.cluster.connection import connect

_lock = threading.Lock()
_has_parents_connection = False


def teach_pickler() -> None:
    holding.REDUCERS[ray.ObjectRef] = _reduce
    holding.REDUCERS[ray.actor.ActorHandle] = _reduce


def _reduce(value: Any) -> tuple[Any, ...]:
    """As if it were a task's argument. Ray would otherwise keep the object until this process ends."""
    context = global_worker.get_serialization_context()
    context.set_in_band_serialization()
    try:
        return _load, (ray.cloudpickle.dumps(value),)
    finally:
        context.set_out_of_band_serialization()
        context.get_and_clear_contained_object_refs()


def _load(data: bytes) -> Any:
    """A worker under an actor joins the cluster when it first needs to."""
    if _has_parents_connection:
        raise RuntimeError(
            "a forked worker cannot use Ray's objects: pass their values, or use a class of vecrt.cluster"
        )
    with _lock:
        if not ray.is_initialized():
            _join_cluster()
    return pickle.loads(data)


def _join_cluster() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    connect(log_to_driver=False, configure_logging=False, namespace=os.environ.get("RAY_NAMESPACE"))
    if signal.getsignal(signal.SIGTERM) is not handler:  # Ray has set its own.
        signal.signal(signal.SIGTERM, handler)


def _note_fork() -> None:
    global _has_parents_connection
    _has_parents_connection = ray.is_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
