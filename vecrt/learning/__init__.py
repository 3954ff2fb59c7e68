"""Learners on any observation space.

`Architecture`, the rollouts, `PPO` and `DQN` need only NumPy. `TorchArchitecture`, `train`, `evaluate` and
`load_agent` need the extra `torch`, and are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents.collector import Collector
from vecrt.learning.agents.dqn import DQN
from vecrt.learning.agents.ppo import PPO
from vecrt.learning.architecture import Architecture, DQNTargets, Losses, PPOTargets, SpacesDefinition
from vecrt.learning.contract import check_architecture
from vecrt.learning.parameters import AgentParameters, DQNParameters, NetworkParameters, PPOParameters

if TYPE_CHECKING:
    from vecrt.learning.networks.architecture import TorchArchitecture
    from vecrt.learning.runs.evaluation import evaluate, load_agent
    from vecrt.learning.runs.training import train

__all__ = [
    "DQN",
    "PPO",
    "AgentParameters",
    "Architecture",
    "Collector",
    "DQNParameters",
    "DQNTargets",
    "Losses",
    "NetworkParameters",
    "PPOParameters",
    "PPOTargets",
    "Rollout",
    "SpacesDefinition",
    "TorchArchitecture",
    "check_architecture",
    "evaluate",
    "load_agent",
    "train",
]

_LAZY = {
    "TorchArchitecture": "networks.architecture",
    "evaluate": "runs.evaluation",
    "load_agent": "runs.evaluation",
    "train": "runs.training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'vecrt.learning' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"vecrt.learning.{_LAZY[name]}"), name)
    except ModuleNotFoundError as error:
        hint = f"{error}: `{name}` needs vecrt's extra `torch`. In a clone, run: pip install '.[torch]'"
        raise ModuleNotFoundError(hint, name=error.name) from error
