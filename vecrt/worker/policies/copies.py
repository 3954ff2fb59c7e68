"""A worker's copy of a policy, for one rollout."""

import contextlib
import copy
import io
import pickle
import zlib
from collections.abc import Callable
from types import ModuleType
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
        self._generators: dict[int, Any] = {}
        unpickler = _Unpickler(data, stream, self._generators)
        self._policy = unpickler.load()
        self._patches: list[Patch] = []
        while patches := unpickler.load():
            self._patches += patches
        for owner, names in unpickler.load():  # What the caller has deleted since the worker started.
            gone = [name for name in vars(owner).keys() - names if not name.startswith("__")]
            self._patches += [(owner, x, _ABSENT) for x in gone if not isinstance(vars(owner)[x], ModuleType)]
        self._modes: TorchModes | None = unpickler.load()
        self._context: tuple[Context, ...] | None = None  # Of its first call, if it takes one.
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
        for number, generator in self._generators.items():
            generators.copy_state(generator, new._generators[number])
        digests = []
        for each in (self, new):
            with generators.global_generators_put_back():
                answer = each.act(*copy.deepcopy((observations, *self._context)))
            digests.append(each._digest(answer))
        if digests[0] is None or digests[0] != digests[1]:
            raise RuntimeError(_CHANGED)

    def _digest(self, answer: Any = None) -> int | None:
        """A checksum of all that the policy holds but its generators, or None if that cannot be pickled."""
        digester = _Digester()
        try:
            digester.dump((self._policy, [value for _, _, value in self._patches], answer))
        except Exception:
            return None
        return digester.checksum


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
    def __init__(self, data: bytes, stream: tuple[int, ...], made: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._stream = stream
        self._made = made

    def persistent_load(self, drawn: tuple[int, generators.Seed]) -> Any:
        number, seed = drawn
        if number not in self._made:
            self._made[number] = generators.make_generator(seed, self._stream)
        return self._made[number]


class _Digester(pickling.Pickler):
    """It sums up the values that pickling meets. The pickle itself would differ between equal copies."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.checksum = 0

    def persistent_id(self, value: Any) -> int | None:
        data: Any
        if value is None or isinstance(value, str | bytes | int | float):
            data = ascii(value).encode()
        elif (
            value is _ABSENT
            or isinstance(value, type | ModuleType | CACHED_FUNCTION)
            or generators.is_generator(value)
        ):
            data = b"-"
        elif type(value) is np.ndarray and value.dtype.kind in "biufc":
            data = np.ascontiguousarray(value)
        elif arrays.is_tensor(value) and str(getattr(value, "layout", "")) == "torch.strided":
            data = np.ascontiguousarray(arrays.to_numpy(value.dequantize() if value.is_quantized else value))
        else:
            return None
        self.checksum = zlib.crc32(data, self.checksum)
        return 0
