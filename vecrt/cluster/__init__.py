"""The vector env, the pool and the learners on a Ray cluster. Ray is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from vecrt.system.extras import needed

if TYPE_CHECKING:
    from vecrt.cluster.envs import RayAsyncPool, RayPool, RayVectorEnv
    from vecrt.cluster.local import LocalCluster, local_cluster
    from vecrt.cluster.placement import bundles
    from vecrt.cluster.training import train

__all__ = ["LocalCluster", "RayAsyncPool", "RayPool", "RayVectorEnv", "bundles", "local_cluster", "train"]

_LAZY = {
    "LocalCluster": "local",
    "RayAsyncPool": "envs",
    "RayPool": "envs",
    "RayVectorEnv": "envs",
    "bundles": "placement",
    "local_cluster": "local",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'vecrt.cluster' has no attribute {name!r}")
    with needed("ray,learn-torch" if name == "train" else "ray", name):
        return getattr(importlib.import_module(f"vecrt.cluster.{_LAZY[name]}"), name)
