"""Classes and values as text, for the command line and for run folders. Nothing here evaluates code."""

import ast
import contextlib
import functools
import pkgutil
import re
from typing import Any

import gymnasium

from vecrt.vector.registry import Wrapper, find_factory

_LONGEST_LITERAL = 200_000


def load_class(name: str, base: type) -> Any:
    """Import `module:Class`, which must be a subclass of `base`."""
    _refuse_script(name)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {name!r}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"{name!r} is not a subclass of {base.__name__}")
    return found


def _refuse_script(name: str) -> None:
    if "__main__" in re.split("[.:]", name)[1:]:
        raise ValueError(f"{name!r} is in a package's script, which an import would run")


def is_game(kind: type) -> bool:
    return any(base.__module__.startswith("pettingzoo.") for base in kind.__mro__)


def check_makes_envs(name: str, source: str) -> None:
    """Raise if `name`, which only the file `source` gives, is a function that might do anything else."""
    _refuse_script(name)
    found = find_factory(name)
    if isinstance(found, str):
        return
    if isinstance(found, type):
        is_known = is_game(found) or issubclass(found, gymnasium.Env)
    else:  # PettingZoo's games have `env` and `parallel_env`, which are functions.
        is_in_pettingzoo = name.startswith("pettingzoo.") and name.endswith((":env", ":raw_env"))
        is_known = is_in_pettingzoo or name.endswith(":parallel_env")
    if not is_known:
        raise ValueError(
            f"{source} names {name!r} as its env, and that is not known to make one. If you trust the file, "
            "pass --trust, or name the env yourself"
        )


def class_name(value: Any, base: type) -> str | None:
    """The name under which another process can import the class `value`, if there is one."""
    if isinstance(value, type) and value.__module__ != "__main__":
        name = f"{value.__module__}:{value.__qualname__}"
        with contextlib.suppress(ValueError):
            return name if load_class(name, base) is value else None
    return None


def literal(value: Any) -> str | None:
    """`value` as a Python literal, if it has one. JSON would turn a tuple into a list."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        text = repr(value)
        if len(text) <= _LONGEST_LITERAL and type(parsed := ast.literal_eval(text)) is type(value):
            return text if parsed == value else None
    return None


def load_wrapper(text: str) -> Wrapper:
    """Read `module:Class` or `module:Class(key=literal)`. The module defaults to `gymnasium.wrappers`."""
    name, bracket, rest = text.partition("(")
    name = name.strip()
    has_module = ":" in name or "." in name
    wrapper = load_class(name if has_module else f"gymnasium.wrappers:{name}", gymnasium.Wrapper)
    try:
        call = ast.parse(f"f({rest if bracket else ')'}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise ValueError
        return functools.partial(
            wrapper, **{item.arg or "": ast.literal_eval(item.value) for item in call.keywords}
        )
    except (SyntaxError, TypeError, ValueError):
        raise ValueError(
            f"the wrapper {text!r} must have the form {name}(key=value), with literals"
        ) from None


def wrapper_name(wrapper: Wrapper | str) -> str | None:
    """The inverse of `load_wrapper`, for a wrapper class or a `functools.partial` of one."""
    if isinstance(wrapper, str):
        return wrapper
    if not isinstance(wrapper, functools.partial):
        return class_name(wrapper, gymnasium.Wrapper)
    name = class_name(wrapper.func, gymnasium.Wrapper)
    values = {key: literal(value) for key, value in wrapper.keywords.items()}
    if name is None or wrapper.args or None in values.values():
        return None
    return f"{name}({', '.join(f'{key}={value}' for key, value in values.items())})"
