"""The arguments that every kind of vector env shares, checked before anything starts."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecrt.batching.spaces import ObservationMode
from vecrt.supervisor.backend import divide
from vecrt.supervisor.local import LocalBackend
from vecrt.system import linux as system
from vecrt.worker.factories import Factory


def check_count(name: str, value: Any, least: int, optional: bool = True) -> None:
    if value is None and optional:
        return
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, got {value!r}")


def check_factories(env_fns: Iterable[Factory]) -> list[Factory]:
    if not isinstance(env_fns, Iterable):
        raise TypeError(f"`env_fns` must be a list of functions that each make an env, got {env_fns!r:.80}")
    factories = list(env_fns)
    if not factories:
        raise ValueError("`env_fns` is empty: at least one env is needed")
    for index, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(f"`env_fns[{index}]` must be a function that makes an env, got {factory!r:.80}")
    return factories


@dataclass(frozen=True)
class Options:
    """How a fleet behaves, wherever its workers run."""

    autoreset_mode: AutoresetMode
    observation_mode: ObservationMode = "same"
    graphs: str = "instances"
    step_timeout: float | None = None
    max_restarts: int = 0
    max_concurrency: int | None = None
    recycle_steps: int | None = None
    recycle_bytes: int | None = None

    def __post_init__(self) -> None:
        mode = self.observation_mode
        if isinstance(mode, tuple) and len(mode) == 2:
            if not all(isinstance(space, Space) for space in mode):
                raise TypeError(f"Expected both elements of observation_mode to be Spaces, got {mode}")
        elif mode not in ("same", "different"):
            raise ValueError(
                f"Invalid `observation_mode`, expected: 'same' or 'different' or a tuple of the batched and "
                f"the single observation space, got {mode!r}"
            )
        if self.graphs not in ("instances", "packed"):
            raise ValueError(f"`graphs` must be 'instances' or 'packed', got {self.graphs!r}")
        timeout = self.step_timeout
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"`step_timeout` must be a positive number of seconds or None, got {timeout!r}")
        check_count("max_restarts", self.max_restarts, 0, optional=False)
        check_count("recycle_steps", self.recycle_steps, 1)
        check_count("recycle_bytes", self.recycle_bytes, 1)
        limit = self.max_concurrency
        if limit is not None and not isinstance(limit, numbers.Integral):
            raise ValueError(f"`max_concurrency` must be an integer or None, got {type(limit)}.")
        if limit is not None and limit < 1:
            raise ValueError(f"`max_concurrency` must be a positive or None, got {limit}.")

    @property
    def recycles(self) -> bool:
        return bool(self.recycle_steps or self.recycle_bytes)

    @property
    def replaces(self) -> bool:
        """Whether an env may be replaced, so that its last good observation must be kept."""
        return self.recycles or self.max_restarts > 0


def local_backend(
    n: int,
    options: Options,
    num_workers: int | None,
    caller_steps: bool,
    context: str | None,
    daemon: bool,
    first_ready: bool = False,
) -> LocalBackend:
    check_count("num_workers", num_workers, 0)
    if context not in (None, "fork", "forkserver", "spawn"):
        raise ValueError(f"`context` must be None, 'fork', 'forkserver' or 'spawn', got {context!r}")
    if num_workers is None:
        num_workers = min(system.usable_cores(), options.max_concurrency or n)
    inline = caller_steps or num_workers == 0
    if inline and options.recycles:
        raise ValueError("recycling replaces processes, so it cannot go with caller_steps or num_workers=0")
    spans = divide(range(n), max(1, min(num_workers, n)))
    first_ready = first_ready or options.max_concurrency is not None
    return LocalBackend(spans, inline, first_ready, context, daemon, options.step_timeout)
