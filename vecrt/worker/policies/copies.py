"""A worker's copy of a policy, for one rollout."""

import contextlib
import copy
import functools
import io
import pickle
import sys
import zlib
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from vecrt.acting.policy import AnyPolicy, Context, Policy
from vecrt.batching import arrays, pickling
from vecrt.worker.policies import generators
from vecrt.worker.policies.modes import TorchModes
from vecrt.worker.policies.sending import CACHED_FUNCTION, Patch

_ABSENT = object()
_CHANGED = (
    "the policy changed itself, or a global that it reads, while it ran in a worker, and that change would "
    "be lost. Make it a vecrt.Policy that returns what it has to remember as `Decision.state`, or pass "
    'where="caller". A torch module may need `eval()`'
)


class PolicyCopy:
    """Unpickles what `sending.dumps` made. `stream` sets its random numbers apart from other copies'."""

    def __init__(self, data: bytes, stream: tuple[int, ...]) -> None:
        self._data = data
        self._stream = stream
        self._generators: list[Any] = []
        unpickler = _Unpickler(data, stream, self._generators)
        self._policy = unpickler.load()
        self._patches: list[Patch] = []
        while patches := unpickler.load():
            self._patches += patches
        for owner, names in unpickler.load():  # What the caller has deleted since the worker started.
            gone = [name for name in vars(owner).keys() - names if not name.startswith("__")]
            for name in gone:
                if not isinstance(vars(owner)[name], ModuleType):
                    self._patches.append((owner, name, _ABSENT))
        self._modes: TorchModes | None = unpickler.load()
        # None until the first call. Then the context of that call, or () if the policy takes none.
        self._context: tuple[Context, ...] | None = None
        self._digest_before = self._digest()

    def runnable(self) -> AnyPolicy:
        return _Patched(self) if isinstance(self._policy, Policy) else self.act

    def initial_state(self) -> Any:
        return self._with_patches(lambda: self._policy.initial_state())

    def act(self, *arguments: Any) -> Any:
        if self._context is None:
            self._context = copy.deepcopy(arguments[1:])
        if isinstance(self._policy, Policy):
            return self._with_patches(lambda: self._policy.act(*arguments))
        return self._with_patches(lambda: self._policy(*arguments))

    def _with_patches(self, call: Callable[[], Any]) -> Any:
        """The envs share the patched classes and modules, and go on seeing them as they were."""
        theirs = _exchange(self._patches)
        try:
            if self._modes is None:
                return call()
            with contextlib.ExitStack() as stack:
                self._modes.enter(stack)
                return call()
        finally:
            self._patches = _exchange(theirs)

    def check_unchanged(self, observations: Any) -> None:
        """Raise if the policy remembers something of this rollout, which the next would not.

        Many a policy writes to itself and remembers nothing: it builds something at its first call, or keeps
        its last distribution, as Stable-Baselines3's do. Given the next `observations` and the same random
        numbers, such a policy answers as a new copy does, and is then equal to it.
        """
        digest = self._digest()
        if self._context is None or (digest is not None and digest == self._digest_before):
            return
        new = PolicyCopy(self._data, self._stream)
        for used, unused in zip(self._generators, new._generators):
            generators.copy_state(used, unused)
        digests = []
        for each in (self, new):
            with generators.global_generators_put_back():
                answer = each.act(*copy.deepcopy((observations, *self._context)))
            digests.append(each._digest(answer))
        used_digest, new_digest = digests
        if used_digest is None or used_digest != new_digest:
            raise RuntimeError(_CHANGED)

    def _digest(self, answer: Any = None) -> bytes | None:
        """A summary of all that the policy holds but its generators, or None if that cannot be pickled."""
        file = io.BytesIO()
        try:
            _Digester(file).dump((self._policy, [value for _, _, value in self._patches], answer))
        except Exception:
            return None
        return file.getvalue()


class _Patched(Policy):
    def __init__(self, source: PolicyCopy) -> None:
        self._source = source

    def initial_state(self) -> Any:
        return self._source.initial_state()

    def act(self, observations: Any, context: Context) -> Any:
        return self._source.act(observations, context)


def _exchange(patches: list[Patch]) -> list[Patch]:
    """Set these attributes, and return the patches that would undo it."""
    undoing = []
    for owner, name, value in patches:
        old = vars(owner).get(name, _ABSENT)
        undoing.append((owner, name, old))
        if value is old:
            continue
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    return undoing


class _Unpickler(pickle.Unpickler):
    """It makes each generator for `stream`, and adds it to `made`."""

    def __init__(self, data: bytes, stream: tuple[int, ...], made: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._stream = stream
        self._made = made

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is generators.make_generator:
            return functools.partial(_make_generator, self._stream, self._made)
        return found


def _make_generator(stream: tuple[int, ...], made: list[Any], seed: generators.Seed) -> Any:
    generator = generators.make_generator(seed, stream)
    made.append(generator)
    return generator


class _Digester(pickling.Pickler):
    """Its pickle serves only to compare: it has a checksum for each array, and nothing for a generator."""

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if isinstance(value, type | ModuleType | CACHED_FUNCTION) or generators.is_generator(value):
            return str, (getattr(value, "__name__", ""),)
        if isinstance(value, FunctionType):  # cloudpickle would search all modules, for a millisecond each.
            return str, (value.__name__,), _state_of(value)
        if arrays.is_tensor(value) and str(getattr(value, "layout", "")) == "torch.strided":
            value = arrays.to_numpy(value.dequantize() if value.is_quantized else value)
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            return str, (f"{value.shape} {zlib.crc32(np.ascontiguousarray(value).data)}",)
        return super().reducer_override(value)


def _state_of(function: FunctionType) -> tuple[Any, ...] | None:
    """What a function holds, if it came by value. It then has globals of its own."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if getattr(module, "__dict__", None) is function.__globals__:
        return None
    own = {name: value for name, value in function.__globals__.items() if not name.startswith("__")}
    return own, function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)
