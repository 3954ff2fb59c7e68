"""Finding the user's cluster. vecrt never starts one unasked, and never shuts one down that it found."""

import os
import socket
from typing import Any
from urllib.parse import urlsplit

import ray

_ADVICE = (
    "call ray.init(address=...) first, set RAY_ADDRESS, or use `with vecrt.cluster.local_cluster():` "
    "(--ray local) to try it on this machine"
)


def connect(address: str | None = None, **keywords: Any) -> None:
    """Use the cluster of `ray.init`, or else the one at `address` or `RAY_ADDRESS`."""
    if ray.is_initialized():
        return
    address = address or os.environ.get("RAY_ADDRESS")
    if not address or address == "local":
        raise ConnectionError(f"there is no Ray cluster to use: {_ADVICE}")
    if address != "auto":
        place = urlsplit(address if "://" in address else f"//{address}")
        if not place.hostname or not place.port:
            raise ValueError(f"a Ray address is HOST:PORT, ray://HOST:PORT or auto, got {address!r}")
        try:  # Ray itself would retry for minutes.
            socket.create_connection((place.hostname, place.port), timeout=5).close()
        except OSError as error:
            raise ConnectionError(
                f"no Ray cluster answers at {address} ({error}): start its head, or correct the address"
            ) from None
    ray.init(address, **keywords)
