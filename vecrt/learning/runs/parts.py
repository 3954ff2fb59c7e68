"""The env, the network and the algorithm of a run: as a caller passes them, and as `run.json` names them."""

import ast
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium

from vecrt.learning.agents.agent import Agent
from vecrt.learning.architecture import Architecture, ArchitectureFactory
from vecrt.learning.runs import names
from vecrt.learning.runs.settings import ALGORITHMS, Settings
from vecrt.learning.runs.tasks import Tasks, distinct_names
from vecrt.system.extras import needed
from vecrt.vector.registry import Wrapper, factory_for
from vecrt.worker.factories import Factory

Envs = str | Factory | Sequence[str | Factory]


def listed(value: Any) -> list[Any]:
    """For an argument that is one thing or a list of them."""
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What a caller passed. Each field that is not None replaces the run's own."""

    env: Envs | None = None
    env_kwargs: dict[str, Any] | None = None
    wrappers: Sequence[Wrapper | str] | None = None
    eval_env_kwargs: dict[str, Any] | None = None
    eval_wrappers: Sequence[Wrapper | str] | None = None
    architecture: ArchitectureFactory | str | None = None
    algo: type[Agent] | str | None = None
    trust: bool | None = None

    def described(self) -> dict[str, Any]:
        """The fields of `Settings` that these parts set."""
        fields: dict[str, Any] = {}
        if self.env is not None:
            found = [_env_name(env) for env in listed(self.env)]
            fields["env"] = found[0] if len(found) == 1 else found
        for name, kwargs in (("env_kwargs", self.env_kwargs), ("eval_env_kwargs", self.eval_env_kwargs)):
            if kwargs:
                fields[name] = {key: names.literal(value) for key, value in kwargs.items()}
        for name, wrappers in (("wrappers", self.wrappers), ("eval_wrappers", self.eval_wrappers)):
            if wrappers is not None:
                fields[name] = [names.wrapper_name(wrapper) for wrapper in wrappers]
        if self.architecture is not None:
            fields["architecture"] = _architecture_name(self.architecture)
        if self.algo is not None:
            fields["algo"] = _algorithm_name(self.algo)
        return fields

    def tasks(self, settings: Settings) -> Tasks:
        kwargs = dict(self.env_kwargs or {})
        for key, text in settings.env_kwargs.items():
            if key not in kwargs:
                kwargs[key] = ast.literal_eval(_needed(text, f"env_kwargs[{key!r}]"))
        given = settings.wrappers if self.wrappers is None else self.wrappers
        wrappers = [
            each if callable(each) else names.load_wrapper(_needed(each, "wrappers")) for each in given
        ]
        factories = [factory_for(env, wrappers, kwargs) for env in self._envs(settings)]
        return Tasks(factories, distinct_names(settings.env_names), settings.pad)

    def _envs(self, settings: Settings) -> Sequence[str | Factory]:
        if self.env is not None:
            envs = listed(self.env)
            if len(envs) != len(settings.env_names):
                raise ValueError(f"the run has {len(settings.env_names)} envs, and `env` has {len(envs)}")
            return envs
        stored = [_needed(name, "env") for name in settings.env_names]
        if not self.trust:
            for name in stored:
                names.check_makes_envs(name, "the run's run.json")
        return stored

    def eval_tasks(self, settings: Settings) -> Tasks:
        """The settings for evaluation go over those for training."""
        kwargs = {
            key: value
            for key, value in (self.env_kwargs or {}).items()
            if key not in settings.eval_env_kwargs
        }
        wrappers = self.wrappers if settings.eval_wrappers is None else None
        parts = dataclasses.replace(
            self,
            env_kwargs=kwargs | (self.eval_env_kwargs or {}),
            wrappers=wrappers if self.eval_wrappers is None else self.eval_wrappers,
        )
        stored = dataclasses.replace(
            settings,
            env_kwargs=settings.env_kwargs | settings.eval_env_kwargs,
            wrappers=settings.wrappers if settings.eval_wrappers is None else settings.eval_wrappers,
        )
        return parts.tasks(stored)

    def network(self, settings: Settings) -> ArchitectureFactory:
        given = self.architecture or _needed(settings.architecture, "architecture")
        if given == Settings.architecture:
            with needed("learn-torch", "TorchArchitecture"):
                import torch  # noqa: F401
        return names.load_class(given, Architecture) if isinstance(given, str) else given

    def algorithm(self, settings: Settings) -> type[Agent]:
        given = self.algo or _needed(settings.algo, "algo")
        if not isinstance(given, str):
            return given
        return ALGORITHMS.get(given) or names.load_class(given, Agent)


def _env_name(env: Any) -> str | None:
    if isinstance(env, str):
        return env
    return names.class_name(env, gymnasium.Env) or _game_name(env)


def _game_name(env: Any) -> str | None:
    return names.class_name(env, object) if isinstance(env, type) and names.is_game(env) else None


def _architecture_name(architecture: ArchitectureFactory | str) -> str | None:
    if isinstance(architecture, str):
        return architecture
    name = names.class_name(architecture, Architecture)
    # vecrt's own class is stored by its public name, which stays the same if the class moves.
    return Settings.architecture if name and name.startswith("vecrt.") else name


def _algorithm_name(algo: type[Agent] | str) -> str | None:
    if isinstance(algo, str):
        return algo
    if not (isinstance(algo, type) and issubclass(algo, Agent)):
        raise TypeError(f"`algo` must be 'ppo', 'dqn', 'sac' or a subclass of Agent, got {algo!r:.60}")
    for name, built_in in ALGORITHMS.items():
        if built_in is algo:
            return name
    return names.class_name(algo, Agent)


def _needed(text: str | None, argument: str) -> str:
    if text is None:
        raise ValueError(
            f"this run's `{argument}` has no name that could be stored: pass it again, from Python"
        )
    return text
