"""The memory of arrays and tensors: where it lies, and making it again."""

import importlib
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

_byte_bounds = getattr(np, "byte_bounds", None) or np.lib.array_utils.byte_bounds


def root_and_owner(array: np.ndarray) -> tuple[np.ndarray, Any]:
    """The last array among its bases, and the object beyond that which has the memory, if there is one."""
    root = array
    beyond: Any = array.base
    while True:
        if isinstance(beyond, np.ndarray):
            root, beyond = beyond, beyond.base
        elif isinstance(beyond, memoryview):
            beyond = beyond.obj
        elif type(beyond).__name__ == "DummyArray":  # Of `as_strided`.
            beyond = beyond.base
        else:
            return root, beyond


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def bounds(array: np.ndarray) -> tuple[int, int]:
    return _byte_bounds(array)


def _axes_in_memory(array: np.ndarray) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def is_dense(array: np.ndarray) -> bool:
    return array.flags.c_contiguous or array.transpose(_axes_in_memory(array)).flags.c_contiguous


def reduce_whole(array: np.ndarray) -> tuple[Any, ...]:
    """NumPy's own pickle may change the order of the axes in memory, on which views count."""
    axes = None if array.flags.c_contiguous else _axes_in_memory(array)
    ordered = array if axes is None else array.transpose(axes)
    dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
    return make_array, (ordered.tobytes(), dtype, ordered.shape, axes, array.flags.writeable)


def reduce_view(array: np.ndarray, owner: Any, start: int) -> tuple[Any, ...]:
    """The memory of `owner` begins at the address `start`."""
    place = address(array) - start, array.dtype, array.shape, array.strides
    return make_view, (owner, *place, array.flags.writeable)


# Stored snapshots name the functions from here on.


def make_array(
    data: bytes, dtype: Any, shape: tuple[int, ...], axes: list[int] | None, writeable: bool
) -> Any:
    array = np.ndarray(shape, dtype, data).copy()
    if axes is not None:
        array = array.transpose(np.argsort(axes)).copy(order="K")
    array.flags.writeable = writeable
    return array


def make_view(owner: Any, offset: int, dtype: Any, shape: Any, strides: Any, writeable: bool) -> np.ndarray:
    if writeable and isinstance(owner, np.ndarray) and not owner.flags.writeable:  # It was locked later.
        owner.flags.writeable = True
        view = make_view(owner, offset, dtype, shape, strides, writeable)
        owner.flags.writeable = False
        return view
    if isinstance(owner, np.ndarray):
        owner = np.asarray(owner).transpose(_axes_in_memory(owner))
    if dtype.hasobject:
        return as_strided(owner.reshape(-1)[offset // dtype.itemsize :], shape, strides, writeable=writeable)
    view = np.ndarray(shape, dtype, owner, offset, strides)
    if not writeable:
        view.flags.writeable = False
    return view


def make_storage(data: bytes) -> np.ndarray:
    """Torch's memory, as an array whose base is a tensor."""
    torch = importlib.import_module("torch")
    array = torch.empty(len(data), dtype=torch.uint8, device="cpu").numpy()
    array[:] = np.frombuffer(data, np.uint8)
    return array


def make_tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    return storage.base.new_empty(0, dtype=dtype).set_(storage.base.untyped_storage(), offset, shape, strides)


def make_leaf(data: Any, kind: type, requires_grad: bool) -> Any:
    return kind(data, requires_grad) if kind.__name__ == "Parameter" else data.requires_grad_(requires_grad)


def fill_leaf(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    tensor.grad, variables = state
    vars(tensor).update(variables)
