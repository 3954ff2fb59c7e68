"""Reinforcement-learning environments, stepped in parallel through shared memory.

The public API is `__all__` of this package, of `vecrt.learning`, `vecrt.learning.sb3` and `vecrt.cluster`.
Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vecrt.acting.episode import Episode
from vecrt.acting.policy import Context, Decision, Policy
from vecrt.batching.adapter import WriteAdapter
from vecrt.batching.concatenation import concatenate, create_empty_array
from vecrt.batching.graphs import GraphBatch
from vecrt.batching.rollouts import Rollout
from vecrt.sensing.in_place import InPlaceEnv
from vecrt.sensing.observable import Observable, Quaternion, Vector2, Vector3, Vector4
from vecrt.sensing.sensor_env import SensorEnv
from vecrt.sensing.sensors import ImageSensor, Sensor, StackingSensor, VectorSensor
from vecrt.vector.checking import check_snapshots
from vecrt.vector.episodes import run_episodes
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.pool import Pool
from vecrt.vector.registry import make_vec
from vecrt.worker.errors import WorkerError

if TYPE_CHECKING:
    from vecrt.vector.async_pool import AsyncPool

__version__ = "0.3.0"
__all__ = [
    "AsyncPool",
    "AsyncVectorEnv",
    "Context",
    "Decision",
    "Episode",
    "GraphBatch",
    "ImageSensor",
    "InPlaceEnv",
    "Observable",
    "Policy",
    "Pool",
    "Quaternion",
    "Rollout",
    "Sensor",
    "SensorEnv",
    "StackingSensor",
    "Vector2",
    "Vector3",
    "Vector4",
    "VectorSensor",
    "WorkerError",
    "WriteAdapter",
    "check_snapshots",
    "concatenate",
    "create_empty_array",
    "make_vec",
    "run_episodes",
]


def __getattr__(name: str) -> Any:
    """Import on first use what needs asyncio, Ray or torch."""
    if name == "AsyncPool":
        return importlib.import_module("vecrt.vector.async_pool").AsyncPool
    if name in ("cluster", "learning"):
        return importlib.import_module(f"vecrt.{name}")
    raise AttributeError(f"module 'vecrt' has no attribute {name!r}")
