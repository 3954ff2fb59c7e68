"""A stored run's agent and env."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from vecrt.learning.agents.agent import Agent
from vecrt.learning.architecture import ArchitectureFactory, SpacesDefinition
from vecrt.learning.runs import watching
from vecrt.learning.runs.folder import BEST, CHECKPOINT, RunFolder
from vecrt.learning.runs.parts import Parts
from vecrt.learning.runs.tasks import Tasks
from vecrt.vector.registry import Wrapper
from vecrt.worker.factories import Factory


class Stored:
    """A run's settings and checkpoint. They are read once, since a trainer may replace them at any time."""

    def __init__(
        self, run: str | os.PathLike[str], best: bool, parts: Parts, file: str | None = None
    ) -> None:
        folder = RunFolder(run)
        self.settings = folder.read_settings()
        self._state = folder.read_checkpoint(file or (BEST if best else CHECKPOINT))
        self._parts = parts
        self.learned = watching.from_state(self._state)

    def tasks(self) -> Tasks:
        """The envs for an evaluation."""
        return watching.watched(self._parts.eval_tasks(self.settings), self.learned, evaluates=True)

    def classes(self) -> tuple[type[Agent], ArchitectureFactory]:
        return self._parts.algorithm(self.settings), self._parts.network(self.settings)

    def agent(self, spaces: SpacesDefinition, device: str = "auto") -> Agent:
        hyperparameters = {**self.settings.hyperparameters, "device": device}
        algorithm, architecture = self.classes()
        parameters = dataclasses.replace(self.settings, hyperparameters=hyperparameters).parameters(algorithm)
        agent = algorithm(architecture, parameters, spaces)
        agent.set_state(self._state)
        return agent


def load_agent(
    run: str | os.PathLike[str],
    spaces: SpacesDefinition,
    *,
    architecture: ArchitectureFactory | str | None = None,
    algo: type[Agent] | str | None = None,
    device: str = "auto",
    best: bool = False,
) -> Agent:
    """Return a run's agent. `agent.act(observations)` gives its actions.

    Args:
        run: The run folder.
        spaces: The spaces of one of the envs that the agent will act in.
        architecture: Replaces the run's own. It is needed if the run could not store a name for it.
        algo: Replaces the run's own, in the same way.
        device: A torch device, or "auto".
        best: Take the best checkpoint of `eval_every`, and not the last.
    """
    return Stored(run, best, Parts(architecture=architecture, algo=algo)).agent(spaces, device)


def load_env(
    run: str | os.PathLike[str],
    *,
    best: bool = False,
    env: str | Factory | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper | str] | None = None,
    trust: bool = False,
) -> Any:
    """Return one env as `evaluate` builds it, with the moments that the run's wrappers learned.

    Args:
        run: The run folder.
        best: Take the moments of the best checkpoint, and not of the last.
        env: Replaces the run's own env.
        env_kwargs: They go over the run's own.
        wrappers: They replace the run's own.
        trust: Let the run name any function as its env.

    Raises:
        ValueError: If the run has several envs or `pad`, whose observations only a vector env gives.
    """
    parts = Parts(env=env, eval_env_kwargs=env_kwargs, eval_wrappers=wrappers, trust=trust)
    tasks = Stored(run, best, parts).tasks()
    if tasks.has_labels:
        raise ValueError(
            "this run's agent sees padded or labelled observations, which only a vector env gives: build a "
            f"vecrt.AsyncVectorEnv of all its envs, with pad={tasks.pad} and labels={list(range(len(tasks)))}"
        )
    return tasks.factories[0]()
