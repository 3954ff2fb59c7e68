"""Checks of arguments that several public functions share."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


def check_count(name: str, value: Any, least: int, optional: bool = True) -> None:
    if value is None and optional:
        return
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, got {value!r}")


def hint_for(name: str, known: Iterable[str]) -> str:
    """The end of an error about a name that is not known."""
    names = list(known)
    close = difflib.get_close_matches(name, names, 1)
    return f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(names)}"
