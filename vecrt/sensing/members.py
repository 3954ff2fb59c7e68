"""Reading observables from an env, with code generated once per class."""

import enum
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecrt.batching.adapter import WriteAdapter
from vecrt.sensing.observable import VECTORS, Member
from vecrt.sensing.sensors import Sensor

Reader = Callable[[Any, np.ndarray, int], None]


def _define(name: str, arguments: str, lines: Sequence[str], names: dict[str, Any]) -> Callable[..., Any]:
    """Compile a function. Keys and other values from the user go in `names`, never in the source."""
    source = f"def {name}({arguments}):\n" + "".join(f"    {line}\n" for line in lines or ["pass"])
    exec(compile(source, f"<vecrt {name}>", "exec"), names)
    return names.pop(name)


@functools.lru_cache(1024)
def make_reader(members: tuple[Member, ...]) -> Reader:
    """Return `read(env, array, byte_offset)`, which stores the members, in order, as float32.

    One `struct` call for all of them is faster than building an array from a list.
    """
    names: dict[str, Any] = {
        "pack": struct.Struct(f"{sum(member.size for member in members)}f").pack_into,
        "explain": functools.partial(_explain, members),
    }
    lines, arguments = [], []
    for index, member in enumerate(members):
        value = f"env.{member.attribute}"
        parts = ", ".join(f"v{index}_{part}" for part in range(member.size))
        if issubclass(member.kind, enum.Enum):
            names[f"hot{index}"] = dict(zip(member.kind, np.eye(member.size).tolist()))
            lines.append(f"{parts}, = hot{index}[{value}]")
        elif issubclass(member.kind, VECTORS):
            lines.append(f"{parts} = {value}")
        arguments.append(parts if issubclass(member.kind, (enum.Enum, *VECTORS)) else value)
    lines.append(f"pack(array, offset, {', '.join(arguments)})")
    body = ["try:", *(f"    {line}" for line in lines), "except Exception:", "    explain(env)", "    raise"]
    return _define("read", "env, array, offset", body, names)


def _explain(members: Sequence[Member], env: Any) -> None:
    for member in members:
        value = getattr(env, member.attribute)
        try:
            if issubclass(member.kind, enum.Enum):
                list(member.kind).index(value)
            else:
                struct.pack(f"{member.size}f", *(value if member.size > 1 else [value]))
        except (TypeError, ValueError, struct.error):
            raise TypeError(
                f"observable {member.name!r}: expected {member.kind.__name__}, got {value!r:.80}"
            ) from None


class MemberSensor(Sensor):
    """One observable as a sensor."""

    def __init__(self, env: Any, member: Member) -> None:
        self.name = member.name
        self.shape = (member.size,)
        self.member = member
        self._env = env

    def write(self, writer: WriteAdapter) -> int:
        make_reader((self.member,))(self._env, writer.array, 0)
        return self.member.size
