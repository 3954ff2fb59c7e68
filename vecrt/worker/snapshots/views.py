"""Deciding for each array and tensor whether it is copied, is a view of something else, or is refused."""

import array
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from vecrt.batching import arrays
from vecrt.batching.pickling import Recipe
from vecrt.system.pages import Pages
from vecrt.worker.snapshots import contents, memory, outside, paths, physics


class Refusal(TypeError):
    def __init__(self, culprit: Any, reason: str) -> None:
        super().__init__(reason)
        self.culprit = culprit


class Views:
    """Reduces the arrays and tensors of one pickle. `address_of` tells if an object lies outside the env."""

    def __init__(self, search: paths.Search, address_of: Callable[[Any], Any], is_in_place: bool) -> None:
        self._search = search
        self._address_of = address_of
        self._is_in_place = is_in_place
        # Memory that is copied: its start, its end, its holder.
        self._blocks: list[tuple[int, int, Any]] = []
        self._storages: dict[int, Recipe] = {}
        self._physics_arrays: list[tuple[int, int, Recipe]] | None = None

    def check_none_overlap(self) -> None:
        """Call after pickling. Two copies of the same memory would no longer change together."""
        self._blocks.sort(key=lambda block: block[:2])
        for (_, end, holder), (start, _, other) in zip(self._blocks, self._blocks[1:]):
            if start < end:
                raise Refusal(other, f"it shares memory with {self._search.name(holder) or 'another array'}")

    def simulations(self) -> list[Any]:
        return list(filter(physics.is_simulation, self._search.everything())) if self._is_in_place else []

    def reduce_array(self, value: np.ndarray) -> Any:
        root, owner = memory.root_and_owner(value)
        if isinstance(owner, Pages) or not value.size:  # Pages hold an observation that was drawn in place.
            return self._copy(value, is_aliased=False)
        is_mapped = isinstance(value, np.memmap) and value.mode != "c"  # That mode's writes are private.
        if (type(value) is np.ndarray or is_mapped) and (view := self._view_of_foreign(value, owner)):
            return view
        if not (value.flags.writeable or root.flags.writeable):
            return self._copy(value, is_aliased=False)
        if type(value) is not np.ndarray and type(value).__reduce__ is np.ndarray.__reduce__:
            # NumPy's pickle of a subclass leaves out its attributes.
            plain = value.view(np.ndarray) if value is not root else self._whole(value)
            return contents.reduce_in_two_steps(
                make=np.ndarray.view,
                arguments=(plain, type(value)),
                state=dict(paths.variables(value)),
                fill=contents.use_as_variables,
            )
        if type(value) is np.ndarray and value is not root and memory.is_dense(root):
            return memory.reduce_view(value, root, memory.address(root))
        return self._copy(value, is_aliased=True)

    def _whole(self, value: np.ndarray) -> Recipe:
        return Recipe(*self._copy(value.view(np.ndarray), is_aliased=True))

    def reduce_record(self, record: Any) -> Any:
        """One element of a structured array is a view of it."""
        root, _ = memory.root_and_owner(record.base)
        if not memory.is_dense(root):
            raise Refusal(record, "it is a view of an array that is itself a view of foreign memory")
        offset = memory.address(np.frombuffer(record, np.uint8)) - memory.address(root)
        shape, strides = (1,), None
        writeable = record.base.flags.writeable
        array_of_one = Recipe(memory.make_view, (root, offset, record.dtype, shape, strides, writeable))
        return operator.getitem, (array_of_one, 0)

    def _copy(self, value: np.ndarray, is_aliased: bool) -> Any:
        if is_aliased:
            self._blocks.append((*memory.bounds(value), value))
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return memory.reduce_whole(value)
        return value.__reduce__()

    def _view_of_foreign(self, value: np.ndarray, owner: Any) -> Any:
        """For an array whose memory is that of `owner`, which is no array. Returns None if a copy will do."""
        if owner is None or isinstance(owner, bytes):
            return None
        if arrays.is_tensor(owner) and not outside.is_between_processes(owner):
            return memory.reduce_view(value, self._storage_of(owner), owner.untyped_storage().data_ptr())
        if isinstance(owner, bytearray | array.array):
            return memory.reduce_view(value, owner, memory.address(np.frombuffer(owner, np.uint8)))
        if outside.is_between_processes(owner) and (shared := self._shared_memory(owner)) is not None:
            return memory.reduce_view(value, shared, memory.address(np.frombuffer(owner, np.uint8)))
        if type(owner).__name__ == "PyCapsule":  # Also the base of a mere result from a native library.
            return self._view_of_physics(value)
        if _is_read_only(owner):
            return None
        is_live = outside.is_between_processes(owner) or paths.package_of(type(owner)) == "pygame"
        if self._is_in_place and (is_live or self._search.is_held(owner) or self._address_of(owner)):
            raise Refusal(value, f"it is a view of the memory of a {type(owner).__name__}")
        return None

    def _shared_memory(self, owner: Any) -> Any:
        if self._address_of(owner) and not arrays.is_tensor(owner):
            return owner
        for each in self._search.everything():
            if type(each).__name__ == "SharedMemory" and each.buf is not None and each.buf.obj is owner:
                return Recipe(getattr, (each, "buf"))
        return None

    def _view_of_physics(self, value: np.ndarray) -> Any:
        if "mujoco" not in sys.modules:
            return None
        if self._physics_arrays is None:
            self._physics_arrays = physics.list_arrays(self.simulations())
        low, high = memory.bounds(value)
        for start, end, member in self._physics_arrays:
            if start <= low and high <= end:
                return memory.reduce_view(value, member, start)
        return None

    def reduce_tensor(self, tensor: Any) -> Any:
        if tensor.grad_fn is not None:
            raise Refusal(tensor, "it is part of an autograd graph, so keep its `detach()` instead")
        if tensor._backward_hooks:
            raise Refusal(tensor, "it has hooks")
        if tensor.requires_grad or type(tensor).__name__ == "Parameter":
            return contents.reduce_in_two_steps(
                make=memory.make_leaf,
                arguments=(tensor.detach(), type(tensor), tensor.requires_grad),
                state=(tensor.grad, dict(vars(tensor))),
                fill=memory.fill_leaf,
            )
        is_plain = not (tensor.is_quantized or tensor.is_conj() or vars(tensor))
        if str(tensor.layout) != "torch.strided" or not tensor.numel():
            return NotImplemented
        if outside.is_between_processes(tensor):
            raise Refusal(tensor, "it is in shared memory that neither its factory nor its code names")
        if not is_plain or tensor.device.type != "cpu":
            storage = tensor.untyped_storage()
            self._blocks.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes(), tensor))
            return NotImplemented
        place = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return memory.make_tensor, (self._storage_of(tensor), *place)

    def _storage_of(self, tensor: Any) -> Recipe:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        if start not in self._storages:
            self._blocks.append((start, start + storage.nbytes(), tensor))
            data = tensor.new_empty(0, dtype=sys.modules["torch"].uint8).set_(storage).numpy().tobytes()
            self._storages[start] = Recipe(memory.make_storage, (data,))
        return self._storages[start]


def _is_read_only(owner: Any) -> bool:
    try:
        with memoryview(owner) as view:
            return view.readonly
    except (TypeError, ValueError, BufferError):
        return False
