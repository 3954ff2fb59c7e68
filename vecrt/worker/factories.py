"""Env factories, and what else a worker that starts clean needs in order to run them."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from vecrt.batching import pickling

Factory = Callable[[], gymnasium.Env[Any, Any]]


class Factories:
    """The factories of one worker. Pickled, they bring along the env ids that the caller has registered."""

    def __init__(self, factories: Sequence[Factory], registry: Callable[[], dict[str, bytes]]) -> None:
        self._factories: Sequence[Factory] | None = factories
        self._registry = registry
        self._pickled = b""
        self._specs: dict[str, bytes] = {}

    def prepare(self) -> None:
        """Pickle the factories, once. That also lets the classes they use come back as themselves."""
        if not self._pickled:
            try:
                self._pickled = pickling.dumps(self._factories)
            except Exception as error:
                raise TypeError(
                    f"an env factory cannot be pickled ({error}): make what it holds inside the factory, "
                    'or pass context="fork"'
                ) from error

    def __getstate__(self) -> dict[str, Any]:
        self.prepare()
        specs = self._specs if self._factories is None else self._registry()
        return {"_factories": None, "_pickled": self._pickled, "_specs": specs}

    def load(self) -> Sequence[Factory]:
        if self._factories is not None:
            return self._factories
        factories = pickling.loads(self._pickled)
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
            specs[name] = pickling.dumps(spec)
    return specs
