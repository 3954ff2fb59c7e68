"""Saying which extra an import needs."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needed(extra: str, by: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        hint = f"{error}: `{by}` needs vecrt's extra `{extra}`. In a clone, run: pip install '.[{extra}]'"
        raise ModuleNotFoundError(hint, name=error.name) from error
