"""What a run was asked to do, as `run.json` records it."""

import ast
import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pydantic

from vecrt.learning.agents.agent import Agent
from vecrt.learning.agents.dqn import DQN
from vecrt.learning.agents.ppo import PPO
from vecrt.learning.agents.sac import SAC
from vecrt.learning.parameters import AgentParameters, NetworkParameters
from vecrt.supervisor.checks import check_count, hint_for

_T = TypeVar("_T")

ALGORITHMS: dict[str | None, type[Agent]] = {"ppo": PPO, "dqn": DQN, "sac": SAC}
# PPO's other defaults for self-play. Without entropy it soon plays one line, and knows no answer to others.
_FOR_GAMES = {
    "entropy_coefficient": 0.15,
    "learning_rate": 0.003,
    "hidden_sizes": (128, 128),
    "activation": "relu",
    "rollout_steps": 512,
    "batch_size": 512,
    "epochs": 4,
}


def hyperparameter_names(algorithm: type[Agent]) -> list[str]:
    kinds = algorithm.parameters_class, NetworkParameters
    return sorted(each.name for kind in kinds for each in dataclasses.fields(kind))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None stands for something that has no name or literal, and must be passed again from Python."""

    env: str | list[str | None] | None
    pad: bool = False
    env_kwargs: dict[str, str | None] = field(default_factory=dict)
    wrappers: list[str | None] = field(default_factory=list)
    architecture: str | None = "vecrt.learning:TorchArchitecture"
    algo: str | None = "ppo"
    steps: int = 100_000
    seed: int = 0
    num_envs: int = 8
    mask_key: str | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    eval_every: int | None = None
    eval_episodes: int = 16
    eval_env_kwargs: dict[str, str | None] = field(default_factory=dict)
    eval_wrappers: list[str | None] | None = None
    eval_in_place: bool = False
    opponent: str | None = None
    log_info: list[str] = field(default_factory=list)
    init_from: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    later_versions: dict[str, dict[str, str]] = field(default_factory=dict)  # By the step of a resume.

    def __post_init__(self) -> None:
        if self.algo is not None and self.algo not in ALGORITHMS and ":" not in self.algo:
            raise ValueError(f"`algo` must be 'ppo', 'dqn', 'sac' or module:Class, got {self.algo!r:.60}")
        if not self.env_names:
            raise ValueError("`env` is an empty list")
        check_count("steps", self.steps, 1, optional=False)
        check_count("seed", self.seed, 0, optional=False)
        check_count("num_envs", self.num_envs, 1, optional=False)
        check_count("eval_episodes", self.eval_episodes, 1, optional=False)
        check_count("eval_every", self.eval_every, 1)
        for key, text in [*self.env_kwargs.items(), *self.eval_env_kwargs.items()]:
            try:
                ast.literal_eval(text or "None")
            except (ValueError, SyntaxError, TypeError):
                raise ValueError(
                    f"env_kwargs[{key!r}] must be the text of a Python literal, such as {repr(text)!r:.60}"
                ) from None

    @property
    def env_names(self) -> list[str | None]:
        return self.env if isinstance(self.env, list) else [self.env]

    @property
    def env_title(self) -> str:
        return " + ".join(name or "custom env" for name in self.env_names)

    def parameters(self, agent: type[Agent]) -> AgentParameters:
        """Check the hyperparameters, and share them out between the algorithm and its network."""
        given = _with_lists(agent.parameters_class.network_defaults | self.hyperparameters)
        known = hyperparameter_names(agent)
        if unknown := sorted(given.keys() - known):
            owner = self.algo or agent.__name__
            raise ValueError(f"{owner} has no hyperparameter {unknown[0]!r}; {hint_for(unknown[0], known)}")
        _check_switches(agent.parameters_class, given)
        _check_switches(NetworkParameters, given)
        algorithm = _from_own_fields(agent.parameters_class, given)
        network = _from_own_fields(NetworkParameters, given)
        return AgentParameters(
            algorithm=algorithm, network_wrappers={"main": network}, mask_key=self.mask_key, seed=self.seed
        )

    def spelled_out(self, agent: type[Agent]) -> "Settings":
        """With every hyperparameter listed, so that a run does not change when a default does."""
        return self.with_parameters(self.parameters(agent))

    def parameters_for_games(self, given: Collection[str]) -> AgentParameters | None:
        """A new run's parameters if its env is a turn-based game. The hyperparameters `given` stay."""
        if self.algo != "ppo" or self.init_from:
            return None
        defaults = {name: value for name, value in _FOR_GAMES.items() if name not in given}
        return dataclasses.replace(self, hyperparameters=self.hyperparameters | defaults).parameters(PPO)

    def with_parameters(self, parameters: AgentParameters) -> "Settings":
        values = vars(parameters.algorithm) | vars(parameters.network_wrappers["main"])
        return dataclasses.replace(self, hyperparameters=values, mask_key=parameters.mask_key)


def _with_lists(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """Turn the short forms that flags and configs allow into lists."""
    given = dict(hyperparameters)
    if isinstance(given.get("parts"), dict):
        given["parts"] = [f"{path}:{kind}" for path, kind in given["parts"].items()]
    for name in ("ignore", "parts"):
        if isinstance(given.get(name), str | int):
            given[name] = str(given[name]).split(",")
    if isinstance(given.get("hidden_sizes"), int):
        given["hidden_sizes"] = [given["hidden_sizes"]]
    return given


def _check_switches(kind: type[Any], given: dict[str, Any]) -> None:
    """Refuse a bool for a field that is not one, where it would pass for 0 or 1."""
    for each in dataclasses.fields(kind):
        is_switch = each.type in (bool, "bool")
        if isinstance(given.get(each.name), bool) and not is_switch:
            raise ValueError(f"`{each.name}` is not a switch, so it cannot be {given[each.name]}")


def _from_own_fields(kind: type[Any], given: dict[str, Any]) -> Any:
    own = {each.name: given[each.name] for each in dataclasses.fields(kind) if each.name in given}
    return validated(kind, own)


def validated(kind: type[_T], values: Any) -> _T:
    """Build a dataclass from plain values, or raise a `ValueError` of one line."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            problem = f"`{first['loc'][0]}`: {problem}"
            if first["type"] != "missing":
                problem += f", got {first['input']!r:.60}"
        raise ValueError(problem) from None
