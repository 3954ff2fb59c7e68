"""Mapped memory as an array."""

from collections.abc import Callable
from typing import Any


class Pages:
    """For `np.asarray`. `unmap` is called once the last view is gone."""

    _unmap: Callable[[], Any] = dict

    def __init__(self, address: int, size: int, unmap: Callable[[], Any]) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "u1"}
        self._unmap = unmap

    def __del__(self) -> None:
        self._unmap()
