"""The arguments of `train` in a TOML file."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic

from vecrt.learning.runs import names
from vecrt.learning.runs.parts import listed
from vecrt.learning.runs.settings import ALGORITHMS, hyperparameter_names
from vecrt.supervisor.checks import hint_for

_TABLES = ("env_kwargs", "eval_env_kwargs", "hyperparameters", "vector_kwargs")
_VECTOR_KEYS = ("num_workers", "max_restarts", "step_timeout")  # Also allowed outside [vector_kwargs].


def _whole(value: Any) -> Any:
    """TOML reads 1e6 as a float."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


class _Kind(NamedTuple):
    annotation: Any
    words: str


_TEXT = _Kind(str, "text")
_TEXTS = _Kind(list[str], "a list of texts")
_COUNT = _Kind(Annotated[int, pydantic.BeforeValidator(_whole)], "a whole number")
_SWITCH = _Kind(bool, "true or false")
_KINDS = {
    "env": _Kind(str | list[str], "text, or a list of texts"),
    **dict.fromkeys(["out", "algo", "mask_key", "architecture", "init_from", "opponent"], _TEXT),
    **dict.fromkeys(["steps", "seed", "num_envs", "eval_every", "eval_episodes", "stop_after"], _COUNT),
    **dict.fromkeys(["max_lag", "num_workers", "max_restarts"], _COUNT),
    **dict.fromkeys(["resume", "exact_resume", "eval_in_place", "save_replay", "pad"], _SWITCH),
    **dict.fromkeys(["wrappers", "eval_wrappers", "log_info"], _TEXTS),
    **dict.fromkeys(_TABLES, _Kind(dict[str, Any], "a table")),
    "step_timeout": _Kind(float, "a number"),
}
_LARGEST_FILE = 1 << 20
_DEEPEST_KEY = 32  # The parser's time and memory grow with the square of a key's parts.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{_DEEPEST_KEY}}}", re.MULTILINE)


def configured(config: str | os.PathLike[str] | None, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the file's settings, overridden by the `arguments` that are not None. Tables merge by key."""
    given = {name: value for name, value in arguments.items() if value is not None}
    found = {} if config is None else _read(Path(config))
    if not given.get("trust"):
        _check_harmless(found, given, str(config))
    merged_tables = {name: found[name] | given[name] for name in _TABLES if name in found and name in given}
    return found | given | merged_tables


def _check_harmless(found: dict[str, Any], given: dict[str, Any], source: str) -> None:
    if "env" in found and "env" not in given:
        for name in listed(found["env"]):
            names.check_makes_envs(name, source)
    if "worker_env" in found.get("vector_kwargs", {}):
        raise ValueError(f"{source} sets `worker_env`, which can make workers load any code: pass --trust")


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    try:
        if len(data) > _LARGEST_FILE:
            raise ValueError(f"a config may have at most {_LARGEST_FILE:,} bytes")
        text = data.decode("utf-8-sig")
        if _DEEP_KEY.search(text):
            raise ValueError(f"a key may have at most {_DEEPEST_KEY} parts")
        return _checked(tomllib.loads(text))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be saved as UTF-8: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def _checked(document: dict[str, Any]) -> dict[str, Any]:
    if not document:
        raise ValueError("it sets nothing")
    values: dict[str, Any] = {}
    for key, value in document.items():
        name = key.replace("-", "_")  # As in the flags.
        if name not in _KINDS:
            raise ValueError(f"unknown key {key!r}; {_advice(name)}")
        if name in values:
            raise ValueError(f"`{name}` is set twice")
        kind = _KINDS[name]
        try:
            values[name] = pydantic.TypeAdapter(kind.annotation).validate_python(value, strict=True)
        except pydantic.ValidationError:
            raise ValueError(f"`{key}` must be {kind.words}, got {value!r:.60}") from None
    for name in values.keys() & _VECTOR_KEYS:
        if name in values.setdefault("vector_kwargs", {}):
            raise ValueError(f"`{name}` is set twice")
        values["vector_kwargs"][name] = values.pop(name)
    for name, value in values.get("hyperparameters", {}).items():
        if name in _KINDS:
            raise ValueError(f"`{name}` is under [hyperparameters]: move it above the first table")
        if isinstance(value, str) and value.lower() == "none":  # TOML has no word for it.
            values["hyperparameters"][name] = None
    return values


def _advice(name: str) -> str:
    if any(name in hyperparameter_names(algo) for algo in ALGORITHMS.values()):
        return "it belongs under [hyperparameters]"
    return hint_for(name, _KINDS)
