"""What a run was asked to do, as `run.json` records it, and the envs and the agent that it stands for."""

import ast
import dataclasses
import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import pydantic

from vecrt.learning.agents.agent import Agent
from vecrt.learning.agents.dqn import DQN
from vecrt.learning.agents.ppo import PPO
from vecrt.learning.agents.sac import SAC
from vecrt.learning.architecture import Architecture, ArchitectureFactory, SpacesDefinition
from vecrt.learning.parameters import (
    AgentParameters,
    DQNParameters,
    NetworkParameters,
    PPOParameters,
    SACParameters,
)
from vecrt.learning.runs import names
from vecrt.supervisor.options import check_count
from vecrt.vector.registry import Wrapper, factory_for
from vecrt.worker.factories import Factory

_T = TypeVar("_T")

ALGORITHMS: dict[str, tuple[type[Agent], Any]] = {
    "ppo": (PPO, PPOParameters),
    "dqn": (DQN, DQNParameters),
    "sac": (SAC, SACParameters),
}


def hyperparameter_names(algo: str) -> list[str]:
    kinds = ALGORITHMS[algo][1], NetworkParameters
    return sorted(each.name for kind in kinds for each in dataclasses.fields(kind))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None stands for something that has no name or literal, and must be passed again from Python."""

    env: str | None
    env_kwargs: dict[str, str | None] = field(default_factory=dict)
    wrappers: list[str | None] = field(default_factory=list)
    architecture: str | None = "vecrt.learning:TorchArchitecture"
    algo: Literal["ppo", "dqn", "sac"] = "ppo"
    steps: int = 100_000
    seed: int = 0
    num_envs: int = 8
    mask_key: str | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    eval_every: int | None = None
    eval_episodes: int = 16
    log_info: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("seed", 0), ("num_envs", 1), ("eval_episodes", 1)):
            check_count(name, getattr(self, name), least, optional=False)
        check_count("eval_every", self.eval_every, 1)
        for key, text in self.env_kwargs.items():
            try:
                ast.literal_eval(text or "None")
            except (ValueError, SyntaxError, TypeError):
                raise ValueError(
                    f"env_kwargs[{key!r}] must be the text of a Python literal, such as {repr(text)!r:.60}"
                ) from None

    def parameters(self) -> AgentParameters:
        kinds: tuple[Any, ...] = ALGORITHMS[self.algo][1], NetworkParameters
        given = kinds[0].network_defaults | self.hyperparameters
        if isinstance(given.get("ignore"), str | int):
            given["ignore"] = str(given["ignore"]).split(",")
        if isinstance(given.get("hidden_sizes"), int):
            given["hidden_sizes"] = [given["hidden_sizes"]]
        fields = [[each.name for each in dataclasses.fields(kind)] for kind in kinds]
        known = hyperparameter_names(self.algo)
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(known)}"
            raise ValueError(f"{self.algo} has no hyperparameter {name!r}; {hint}")
        for each in (each for kind in kinds for each in dataclasses.fields(kind)):
            if isinstance(given.get(each.name), bool) and each.type is not bool:  # It would pass for 0 or 1.
                raise ValueError(f"`{each.name}` is not a switch, so it cannot be {given[each.name]}")
        algorithm, network = (
            validated(kind, {name: given[name] for name in own if name in given})
            for kind, own in zip(kinds, fields)
        )
        return AgentParameters(
            algorithm=algorithm, network_wrappers={"main": network}, mask_key=self.mask_key, seed=self.seed
        )

    def spelled_out(self) -> "Settings":
        """With every hyperparameter listed, so that a run does not change when a default does."""
        parameters = self.parameters()
        values = vars(parameters.algorithm) | vars(parameters.network_wrappers["main"])
        return dataclasses.replace(self, hyperparameters=values)


def validated(kind: type[_T], values: Any) -> _T:
    """Build a dataclass from plain values, or raise a `ValueError` of one line."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            problem = f"`{first['loc'][0]}`: {problem}" + f", got {first['input']!r:.60}" * (
                first["type"] != "missing"
            )
        raise ValueError(problem) from None


@dataclass(frozen=True)
class Parts:
    """What a caller passed for the env and the network. Each that is not None replaces the run's own."""

    env: str | Factory | None = None
    env_kwargs: dict[str, Any] | None = None
    wrappers: Sequence[Wrapper | str] | None = None
    architecture: ArchitectureFactory | str | None = None

    def described(self) -> dict[str, Any]:
        """The fields of `Settings` that these parts set."""
        fields: dict[str, Any] = {}
        if self.env is not None:
            fields["env"] = self.env if isinstance(self.env, str) else None
        if self.env_kwargs:
            fields["env_kwargs"] = {key: names.literal(value) for key, value in self.env_kwargs.items()}
        if self.wrappers is not None:
            fields["wrappers"] = [names.wrapper_name(wrapper) for wrapper in self.wrappers]
        if isinstance(self.architecture, str):
            fields["architecture"] = self.architecture
        elif self.architecture is not None:
            name = names.class_name(self.architecture, Architecture)
            # By its public name, which outlasts a move of the class.
            fields["architecture"] = Settings.architecture if name and name.startswith("vecrt.") else name
        return fields

    def factory(self, settings: Settings) -> Factory:
        kwargs = dict(self.env_kwargs or {})
        for key, text in settings.env_kwargs.items():
            if key not in kwargs:
                kwargs[key] = ast.literal_eval(_needed(text, f"env_kwargs[{key!r}]"))
        given = settings.wrappers if self.wrappers is None else self.wrappers
        wrappers = [
            each if callable(each) else names.load_wrapper(_needed(each, "wrappers")) for each in given
        ]
        return factory_for(self.env or _needed(settings.env, "env"), wrappers, kwargs)

    def network(self, settings: Settings) -> ArchitectureFactory:
        given = self.architecture or _needed(settings.architecture, "architecture")
        return names.load_class(given, Architecture) if isinstance(given, str) else given


def _needed(text: str | None, argument: str) -> str:
    if text is None:
        raise ValueError(
            f"this run's `{argument}` has no name that could be stored: pass it again, from Python"
        )
    return text


def make_agent(
    architecture: ArchitectureFactory,
    parameters: AgentParameters,
    spaces: SpacesDefinition,
    copy: str = "online",
) -> Agent:
    kind = next(agent for agent, own in ALGORITHMS.values() if isinstance(parameters.algorithm, own))
    return kind(architecture, parameters, spaces, copy)
