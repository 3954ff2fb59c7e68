"""Env factories, and what else a worker that starts clean needs in order to run them."""

import contextlib
import functools
import io
import multiprocessing.context
import multiprocessing.reduction
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import multiprocess.context
import multiprocess.reduction

from vecrt.batching import pickling
from vecrt.system import native
from vecrt.system.descriptors import Descriptor

Factory = Callable[[], Any]


class Factories:
    """The factories of one worker, and the `worker_init` that goes before them.

    `freeze` pickles them as they are at that moment, with the env ids that the caller has registered.
    """

    def __init__(self, factories: Sequence[Factory], prologue: Callable[[], Any] | None = None) -> None:
        self._live: tuple[Any, Sequence[Factory]] | None = prologue, factories
        self._pickled: list[bytes] = []  # Once frozen: the prologue, then the factories.
        self._specs: dict[str, bytes] = {}
        self.handles: list[Descriptor] = []

    def freeze(self, specs: dict[str, bytes], for_child: bool) -> None:
        """Pickle the factories now, which also lets the classes that they use come back as themselves.

        With `for_child` the factories may hold the queues and shared values of `multiprocessing`. The
        descriptors that a child needs for these are added to `handles`.
        """
        if self._live is None or self._pickled:
            return
        prologue, factories = self._live
        try:
            if for_child:
                with _as_if_starting(self.handles):
                    self._pickled = [_dumps_for_child(prologue), _dumps_for_child(factories)]
            else:
                self._pickled = [pickling.dumps_for_start(prologue), pickling.dumps_for_start(factories)]
        except Exception as error:
            raise TypeError(
                f"an env factory cannot be pickled ({error}): make what it holds inside the factory, "
                'or pass context="fork"'
            ) from error
        self._specs = specs

    @property
    def callables(self) -> list[Any]:
        if self._live is None:
            return []
        prologue, factories = self._live
        return [prologue, *factories]

    @property
    def is_frozen(self) -> bool:
        return bool(self._pickled)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_live": None, "handles": []}

    def load_prologue(self) -> Callable[[], Any] | None:
        return self._live[0] if self._live else pickling.loads(self._pickled[0])

    def load(self) -> Sequence[Factory]:
        """Return the factories. Call this after the prologue has run."""
        if self._live:
            return self._live[1]
        factories = pickling.loads(self._pickled[1])
        for name, spec in self._specs.items():
            with contextlib.suppress(Exception):  # An id that is needed fails by name in `gymnasium.make`.
                gymnasium.registry[name] = pickling.loads(spec)
        # Making such an env imports its package, which registers the same ids again.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        return factories


def pickle_registry() -> dict[str, bytes]:
    """The specs of the registered env ids. One that cannot be pickled must not fail the others."""
    specs = {}
    for name, spec in list(gymnasium.registry.items()):
        with contextlib.suppress(Exception):
            specs[name] = pickling.dumps_for_start(spec)
    return specs


class _Inherited:
    """A descriptor that a child has under the same number, as `multiprocessing` expects to find one."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def detach(self) -> int:
        return self._fd


class _Start:
    """What `multiprocessing`'s objects ask of a process that is being started."""

    DupFd = _Inherited

    def __init__(self, handles: list[Descriptor]) -> None:
        self._handles = handles

    def duplicate_for_child(self, fd: int) -> int:
        self._handles.append(native.copy_for_child(fd))
        return self._handles[-1].number


@contextlib.contextmanager
def _as_if_starting(handles: list[Descriptor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for library in (multiprocessing.context, multiprocess.context):
            stack.callback(functools.partial(library.set_spawning_popen, library.get_spawning_popen()))
            library.set_spawning_popen(_Start(handles))  # For this thread alone.
        yield


def _dumps_for_child(value: Any) -> bytes:
    reducers = {**multiprocessing.reduction.ForkingPickler(io.BytesIO()).dispatch_table}
    reducers |= getattr(multiprocess.reduction.ForkingPickler, "_extra_reducers", {})
    # Keep only the libraries' own reducers: torch adds some that would move a tensor to shared memory.
    own = {
        kind: reducer
        for kind, reducer in reducers.items()
        if reducer.__module__.startswith("multiprocess") and kind.__module__ not in ("builtins", "functools")
    }
    table = ChainMap(own, pickling.Pickler.dispatch_table)
    pickler_class = type("Pickler", (pickling.UpdatingPickler,), {"dispatch_table": table})
    file = io.BytesIO()
    pickler_class(file).dump(value)
    return file.getvalue()
