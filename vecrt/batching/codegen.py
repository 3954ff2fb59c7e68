"""Straight-line functions for one space. They save a recursive walk for every env in every step."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecrt.batching.leaves import ArrayLeaf, Leaf, children, split


def define(name: str, arguments: str, lines: Sequence[str], names: dict[str, Any]) -> Callable[..., Any]:
    """Compile a function. Keys and other values from the user go in `names`, never in the source."""
    source = f"def {name}({arguments}):\n" + "".join(f"    {line}\n" for line in lines or ["pass"])
    exec(compile(source, f"<vecrt {name}>", "exec"), names)
    return names.pop(name)


def _bind(names: dict[str, Any], value: Any) -> str:
    name = f"c{len(names)}"
    names[name] = value
    return name


def make_build(space: spaces.Space[Any]) -> Callable[[Sequence[Any]], Any]:
    """Return `build(parts)`, which nests one value per leaf as the space does."""
    names: dict[str, Any] = {}
    position = itertools.count()

    def nest(node: spaces.Space[Any]) -> str:
        if isinstance(node, spaces.Dict):
            return "{" + "".join(f"{_bind(names, key)}: {nest(sub)}, " for key, sub in children(node)) + "}"
        if isinstance(node, spaces.Tuple):
            return "(" + "".join(f"{nest(sub)}, " for sub in node.spaces) + ")"
        return f"parts[{next(position)}]"

    return define("build", "parts", [f"return {nest(space)}"], names)


def make_write(space: spaces.Space[Any], leaves: Sequence[Leaf], root: str) -> Callable[[Any, Any], None]:
    """Return `write(row, value)`. `Layout.row` makes the rows."""
    names: dict[str, Any] = {"ndarray": np.ndarray, "explain": lambda value: split(space, value, root)}
    fetch: list[str] = []
    found: list[str] = []

    def visit(node: spaces.Space[Any], variable: str) -> None:
        if not isinstance(node, spaces.Dict | spaces.Tuple):
            found.append(variable)
            return
        if isinstance(node, spaces.Tuple):
            fetch.append(f"if len({variable}) != {len(node)}: raise IndexError")
        for key, sub in children(node):
            part = f"v{len(fetch)}"
            fetch.append(f"{part} = {variable}[{_bind(names, key)}]")
            visit(sub, part)

    visit(space, "value")
    lines = []
    if fetch:
        lines = ["try:", *(f"    {line}" for line in fetch)]
        lines += ["except (LookupError, TypeError):", "    explain(value)", "    raise"]
    view = itertools.count(len(leaves))
    for index, (leaf, x) in enumerate(zip(leaves, found)):
        if not isinstance(leaf, ArrayLeaf):
            lines.append(f"row[{index}][0] = {x}")
            continue
        store = _bind(names, leaf.store)
        if leaf.is_vector:
            lines += [f"try: row[{next(view)}][:] = {x}", f"except Exception: {store}(row[{index}], {x})"]
            continue
        if leaf.shape:
            fits = f"type({x}) is ndarray and {x}.shape == {leaf.shape} and {x}.dtype is "
            fits += _bind(names, leaf.dtype)
        else:
            fits = f"type({x}) is {_bind(names, leaf.dtype.type)}"
            if leaf.dtype.kind in "iu":
                limits = np.iinfo(leaf.dtype)
                fits += f" or type({x}) is int and {limits.min} <= {x} <= {limits.max}"
        # NumPy skips the copy when an env drew in place, since source and target are then the same.
        lines.append(f"if {fits}: row[{index}][...] = {x}")
        lines.append(f"else: {store}(row[{index}], {x})")
    return define("write", "row, value", lines, names)
