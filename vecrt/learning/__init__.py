"""Learners on any observation space.

`Architecture`, the rollouts and the agents need only NumPy. Runs need the extra `learn`, and
`TorchArchitecture` needs `learn-torch`. Those are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vecrt.batching.rollouts import Rollout
from vecrt.learning.agents.agent import Agent, Experience, Notes
from vecrt.learning.agents.collector import Collector
from vecrt.learning.agents.dqn import DQN
from vecrt.learning.agents.ppo import PPO
from vecrt.learning.agents.sac import SAC
from vecrt.learning.architecture import (
    ActorTargets,
    Architecture,
    CriticTargets,
    DQNTargets,
    Inputs,
    Losses,
    PPOTargets,
    SpacesDefinition,
)
from vecrt.learning.contract import check_architecture
from vecrt.learning.parameters import (
    AgentParameters,
    AlgorithmParameters,
    DQNParameters,
    NetworkParameters,
    PPOParameters,
    SACParameters,
)
from vecrt.learning.storage import Storage
from vecrt.system.extras import needed

if TYPE_CHECKING:
    from vecrt.learning.networks.architecture import TorchArchitecture
    from vecrt.learning.runs.evaluation import evaluate
    from vecrt.learning.runs.exporting import export
    from vecrt.learning.runs.loading import load_agent, load_env
    from vecrt.learning.runs.run import Run
    from vecrt.learning.runs.training import train

__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "ActorTargets",
    "Agent",
    "AgentParameters",
    "AlgorithmParameters",
    "Architecture",
    "Collector",
    "CriticTargets",
    "DQNParameters",
    "DQNTargets",
    "Experience",
    "Inputs",
    "Losses",
    "NetworkParameters",
    "Notes",
    "PPOParameters",
    "PPOTargets",
    "Rollout",
    "Run",
    "SACParameters",
    "SpacesDefinition",
    "Storage",
    "TorchArchitecture",
    "check_architecture",
    "evaluate",
    "export",
    "load_agent",
    "load_env",
    "train",
]

_LAZY = {
    "Run": "runs.run",
    "TorchArchitecture": "networks.architecture",
    "evaluate": "runs.evaluation",
    "export": "runs.exporting",
    "load_agent": "runs.loading",
    "load_env": "runs.loading",
    "train": "runs.training",
}


def __getattr__(name: str) -> Any:
    if name == "losses":
        with needed("learn-torch", name):
            return importlib.import_module("vecrt.learning.losses")
    if name not in _LAZY:
        raise AttributeError(f"module 'vecrt.learning' has no attribute {name!r}")
    with needed("learn-torch" if name == "TorchArchitecture" else "learn", name):
        return getattr(importlib.import_module(f"vecrt.learning.{_LAZY[name]}"), name)
