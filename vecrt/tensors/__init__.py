"""Batches as torch tensors. Only `open_device` imports torch."""

from typing import TYPE_CHECKING

from vecrt.system.extras import needed

if TYPE_CHECKING:
    from vecrt.tensors.device import Device


def open_device(name: str | None) -> "Device | None":
    if name is None:
        return None
    with needed("torch", "device"):
        from vecrt.tensors.device import Device
    return Device(name)
