"""The envs of a run, which may be several different ones, and what the learner must know about them."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import spaces

from vecrt.batching.masks import has_choices
from vecrt.batching.padding import MASK
from vecrt.learning.architecture import SpacesDefinition
from vecrt.vector.lockstep import AsyncVectorEnv
from vecrt.worker.factories import Factory


@dataclass(frozen=True)
class Tasks:
    """Env i of a vector env plays task i modulo their number.

    With several tasks or with `pad`, each observation has a label, which tells the tasks and agents apart.

    Attributes:
        names: For the metrics. They are needed only if there are several tasks.
    """

    factories: Sequence[Factory]
    names: Sequence[str] = ()
    pad: bool = False

    def __len__(self) -> int:
        return len(self.factories)

    @property
    def has_labels(self) -> bool:
        return self.pad or len(self) > 1

    def changed(self, change: Callable[[Factory], Factory]) -> "Tasks":
        return dataclasses.replace(self, factories=[change(factory) for factory in self.factories])

    def build(self, count: int, **keywords: Any) -> AsyncVectorEnv:
        if count < len(self):
            raise ValueError(
                f"{len(self)} different envs need `num_envs` of at least {len(self)}, on Ray for each actor, "
                f"got {count}"
            )
        numbers = [env % len(self) for env in range(count)]
        factories = [self.factories[number] for number in numbers]
        labels = numbers if self.has_labels else None
        return AsyncVectorEnv(factories, graphs="packed", pad=self.pad, labels=labels, **keywords)

    def names_by_row(self, envs: AsyncVectorEnv) -> list[str] | None:
        """None if there is only one task."""
        if len(self) == 1:
            return None
        width = len(envs.agents) or 1
        return [self.names[row // width % len(self)] for row in range(envs.num_envs)]


def distinct_names(names: Sequence[str | None]) -> list[str]:
    """Name each env. One that has no name, or shares its name with another, gets its place in the list."""
    return [
        name if name and names.count(name) == 1 else f"{name or 'env'}#{place}"
        for place, name in enumerate(names)
    ]


class Survey(NamedTuple):
    """What an agent must know about its envs."""

    spaces: SpacesDefinition
    mask_key: str | None
    takes_turns: bool


def spaces_of(envs: AsyncVectorEnv) -> SpacesDefinition:
    return SpacesDefinition(envs.single_observation_space, envs.single_action_space)


def survey(envs: AsyncVectorEnv, mask_key: str | None, is_padded: bool) -> Survey:
    return Survey(spaces_of(envs), _find_masks(envs, mask_key, is_padded), envs._plan.takes_turns)


def _find_masks(envs: AsyncVectorEnv, given: str | None, is_padded: bool) -> str | None:
    """Padded envs and turn-based games have their masks in a known place. Finding it may take a reset."""
    observation_space = envs.single_observation_space
    action_space = envs.single_action_space
    if not has_choices(action_space):
        return given
    if is_padded:
        if given not in (None, MASK, "action_masks"):
            raise ValueError(f"with `pad` the envs must give their masks as {MASK!r}, not as {given!r}")
        return MASK
    if given is None and envs._plan.takes_turns:
        is_observed = isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces
        if is_observed or MASK in envs.reset(seed=0)[1]:
            return MASK
    return given
