"""Loading a run, and measuring its return."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from vecrt.learning.agents.actions import first_masks, read_masks
from vecrt.learning.agents.agent import Agent
from vecrt.learning.architecture import ArchitectureFactory, SpacesDefinition
from vecrt.learning.runs.folder import RunFolder
from vecrt.learning.runs.settings import Parts, make_agent
from vecrt.supervisor.options import check_count
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.vector.registry import Wrapper
from vecrt.worker.factories import Factory

# Fixed, since the size of a batch can change a network's outputs in the last digit.
_ENVS = 16


def load_agent(
    run: str | os.PathLike[str],
    spaces: SpacesDefinition,
    *,
    architecture: ArchitectureFactory | str | None = None,
    device: str = "auto",
) -> Agent:
    """Return a run's agent, for envs that have `spaces`. `agent.act(observations)` gives its actions."""
    folder = RunFolder(run)
    settings = folder.read_settings()
    settings = dataclasses.replace(settings, hyperparameters={**settings.hyperparameters, "device": device})
    state = folder.read_checkpoint()
    agent = make_agent(Parts(architecture=architecture).network(settings), settings.parameters(), spaces)
    agent._load_state(state)
    return agent


def evaluate(
    run: str | os.PathLike[str],
    episodes: int = 100,
    *,
    seed: int = 0,
    max_steps: int = 100_000,
    num_workers: int | None = None,
    env: str | Factory | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper | str] | None = None,
    architecture: ArchitectureFactory | str | None = None,
) -> dict[str, Any]:
    """Play `episodes` episodes with a run's best actions. Episode k starts from the seed `seed + k`.

    An episode is cut after `max_steps`. The last four arguments replace the run's own.
    Returns "mean_return", "std_return", "mean_length", "episodes", and the lists "returns" and "lengths".
    """
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0), ("max_steps", max_steps, 1)):
        check_count(name, value, least, optional=False)
    factories = [Parts(env, env_kwargs, wrappers).factory(RunFolder(run).read_settings())] * min(
        episodes, _ENVS
    )
    mode = AutoresetMode.DISABLED
    with AsyncVectorEnv(factories, autoreset_mode=mode, graphs="packed", num_workers=num_workers) as envs:
        spaces = SpacesDefinition(envs.single_observation_space, envs.single_action_space)
        returns, lengths = _play(
            load_agent(run, spaces, architecture=architecture), envs, episodes, seed, max_steps
        )
    return {
        "mean_return": float(returns.mean()),
        "std_return": float(returns.std()),
        "mean_length": float(lengths.mean()),
        "episodes": episodes,
        "returns": returns.tolist(),
        "lengths": lengths.tolist(),
    }


def _play(
    agent: Agent, envs: VectorEnv[Any, Any, Any], episodes: int, seed: int, max_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Every episode that counts is played to its end. Envs that are left over play ones that do not."""
    n, key = envs.num_envs, agent.parameters.mask_key
    returns, lengths = np.zeros(episodes), np.zeros(episodes, np.int64)
    playing, started = np.arange(n), n
    observations, infos = envs.reset(seed=seed)
    masks: Any = None if key is None else first_masks(infos, key, envs.single_action_space, n)
    while (counted := playing < episodes).any():
        observations, rewards, terminated, truncated, infos = envs.step(agent.act(observations, masks))
        masks = None if key is None else read_masks(infos, key, masks)
        returns[playing[counted]] += rewards[counted]
        lengths[playing[counted]] += 1
        ended = terminated | truncated
        ended[counted] |= lengths[playing[counted]] >= max_steps
        if count := int(ended.sum()):
            playing[ended] = range(started, started + count)
            started += count
            seeds: Any = (seed + playing).tolist()
            observations, infos = envs.reset(seed=seeds, options={"reset_mask": ended})
            masks = None if key is None else read_masks(infos, key, masks)
    return returns, lengths
