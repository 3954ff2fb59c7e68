"""MuJoCo's models and data. They are restored in place, since renderers and views point into them."""

import pickle
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from vecrt.batching.pickling import Recipe
from vecrt.worker.snapshots import memory

_STRUCTS = ("opt", "stat", "vis")


def is_simulation(value: Any) -> bool:
    return type(value).__name__ in ("MjData", "MjModel") and type(value).__module__.startswith("mujoco")


def _is_data(value: Any) -> bool:
    return type(value).__name__ == "MjData"


def save(simulation: Any, beside: Iterable[Any]) -> bytes | None:
    """All of the data, since envs such as Ant read positions that the last step derived.

    That includes its model, which envs may randomize. So a model needs nothing if its data lies `beside` it.
    """
    if not _is_data(simulation) and any(_is_data(each) and each.model is simulation for each in beside):
        return None
    return pickle.dumps(simulation, pickle.HIGHEST_PROTOCOL)


def check_fits(target: Any, saved: Any) -> None:
    own, other = (target.model, saved.model) if _is_data(target) else (target, saved)
    for size in ("nq", "nv", "nu", "nbody", "ngeom", "nbuffer"):
        if getattr(own, size) != getattr(other, size):
            raise ValueError(f"this state is of another MuJoCo model: its {size} is {getattr(other, size)}")


def restore(target: Any, saved: Any) -> None:
    import mujoco

    own, other = (target.model, saved.model) if _is_data(target) else (target, saved)
    _copy_numbers(own, other)
    _copy_numbers(own.opt, other.opt)
    _copy_numbers(own.stat, other.stat)
    if _is_data(target):
        mujoco.mj_copyData(target, own, saved)


def _fields(struct: Any) -> Iterator[tuple[str, property, Any]]:
    for name, field in vars(type(struct)).items():
        if isinstance(field, property) and not name.startswith("_"):
            yield name, field, getattr(struct, name)


def _copy_numbers(target: Any, source: Any) -> None:
    for name, field, value in _fields(source):
        if isinstance(value, np.ndarray) and value.size and value.flags.writeable:
            own = getattr(target, name)
            if value.shape != own.shape:
                raise ValueError(
                    f"this state is of another MuJoCo model: its {name} has the shape {value.shape}"
                )
            own[...] = value
        elif isinstance(value, int | float) and field.fset:
            setattr(target, name, value)


def call_member(owner: Any, name: str, *arguments: Any) -> Any:
    return getattr(owner, name)(*arguments)


def find_member(value: Any, simulations: list[Any]) -> Recipe | None:
    """For an object such as `data.body("torso")` or `model.opt`."""
    accessor = re.fullmatch(r"_(MjData|MjModel)(\w+)Views", type(value).__name__)
    for owner in simulations:
        if accessor and accessor[1] == type(owner).__name__:
            name = accessor[2].lower()
            try:
                if getattr(owner, name)(value.id) is value:
                    return Recipe(call_member, (owner, name, value.id))
            except (AttributeError, IndexError):
                continue
        for name in _STRUCTS:
            if getattr(owner, name, None) is value:
                return Recipe(getattr, (owner, name))
    return None


def list_arrays(simulations: list[Any]) -> list[tuple[int, int, Recipe]]:
    """For each array of the simulations: the addresses of its start and end, and how to get it again."""
    found = []
    for owner in simulations:
        structs = [(owner, owner)]
        for name in _STRUCTS:
            if hasattr(owner, name):
                structs.append((Recipe(getattr, (owner, name)), getattr(owner, name)))
        for reference, struct in structs:
            for name, _, value in _fields(struct):
                if isinstance(value, np.ndarray) and value.size and value.base is not None:
                    found.append((*memory.bounds(value), Recipe(getattr, (reference, name))))
    return found
