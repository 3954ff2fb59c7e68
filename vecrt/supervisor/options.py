"""The keywords that every vector class takes, checked before anything starts."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecrt.batching.spaces import ObservationMode
from vecrt.supervisor.checks import check_count, hint_for
from vecrt.system import native


@dataclass(frozen=True, kw_only=True)
class Options:
    """`docs/api.md` describes each."""

    autoreset_mode: AutoresetMode = AutoresetMode.NEXT_STEP
    observation_mode: ObservationMode = "same"
    graphs: Literal["instances", "packed"] = "instances"
    agents: Literal["rows", "dict"] = "rows"
    pad: bool = False
    labels: Sequence[int] | None = None
    copy: bool = True
    device: str | None = None
    num_workers: int | None = None
    threads_per_worker: int | None = None
    caller_steps: bool = False
    max_concurrency: int | None = None
    context: str | None = None
    daemon: bool = True
    worker_env: Mapping[str, str] | Callable[[int], Mapping[str, str]] | None = None
    worker_init: Callable[[int], Any] | None = None
    calm_openmp: bool = True
    step_timeout: float | None = None
    max_restarts: int = 0
    recycle_steps: int | None = None
    recycle_bytes: int | None = None

    @classmethod
    def of(cls, **keywords: Any) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(keywords.keys() - known):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}; {hint_for(unknown[0], known)}")
        mode = AutoresetMode(keywords.pop("autoreset_mode", cls.autoreset_mode))
        if type(keywords.get("device")).__name__ == "device":  # Of torch, which a Ray actor need not have.
            keywords["device"] = str(keywords["device"])
        if isinstance(keywords.get("labels"), np.ndarray):
            keywords["labels"] = keywords["labels"].tolist()
        return cls(autoreset_mode=mode, **keywords)

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_padding()
        self._check_numbers()
        self._check_workers()

    def _check_choices(self) -> None:
        mode = self.observation_mode
        if isinstance(mode, tuple) and len(mode) == 2:
            if not all(isinstance(space, Space) for space in mode):
                raise TypeError(f"Expected both elements of observation_mode to be Spaces, got {mode}")
        elif mode not in ("same", "different"):
            raise ValueError(
                f"Invalid `observation_mode`, expected: 'same' or 'different' or a tuple of the batched and "
                f"the single observation space, got {mode!r}"
            )
        choices = {
            "graphs": ("instances", "packed"),
            "agents": ("rows", "dict"),
            "context": (None, *native.START_METHODS),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(
                    f"`{name}` must be {' or '.join(map(repr, allowed))}, got {getattr(self, name)!r}"
                )
        if not isinstance(self.device, str | None):
            raise TypeError(
                f"`device` must be a name such as 'cuda', a torch.device or None, got {self.device!r}"
            )

    def _check_numbers(self) -> None:
        timeout = self.step_timeout
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"`step_timeout` must be a positive number of seconds or None, got {timeout!r}")
        check_count("num_workers", self.num_workers, 0)
        check_count("threads_per_worker", self.threads_per_worker, 1)
        check_count("max_restarts", self.max_restarts, 0, optional=False)
        check_count("recycle_steps", self.recycle_steps, 1)
        check_count("recycle_bytes", self.recycle_bytes, 1)
        limit = self.max_concurrency
        if limit is not None and not isinstance(limit, numbers.Integral):
            raise ValueError(f"`max_concurrency` must be an integer or None, got {type(limit)}.")
        if limit is not None and limit < 1:
            raise ValueError(f"`max_concurrency` must be a positive or None, got {limit}.")

    def _check_workers(self) -> None:
        if self.worker_init is not None and not callable(self.worker_init):
            raise TypeError(
                f"`worker_init` must be a function of the worker's number, got {self.worker_init!r:.80}"
            )
        if self.steps_in_caller and self.threads_per_worker:
            raise ValueError("`threads_per_worker` cannot go with caller_steps or num_workers=0")
        if self.steps_in_caller and (self.recycles or self.worker_env is not None):
            what = "recycling replaces" if self.recycles else "`worker_env` is for"
            raise ValueError(f"{what} processes, so it cannot go with caller_steps or num_workers=0")

    def _check_padding(self) -> None:
        if not isinstance(self.pad, bool):
            raise TypeError(f"`pad` must be True or False, got {self.pad!r:.80}")
        if not isinstance(self.labels, Sequence | None):
            raise TypeError(f"`labels` must be a list with a number for each env, got {self.labels!r:.80}")
        for position, label in enumerate(self.labels or ()):
            check_count(f"labels[{position}]", label, 0, optional=False)
        if (self.pad or self.labels) and (self.agents == "dict" or isinstance(self.observation_mode, tuple)):
            raise ValueError(
                '`pad` and `labels` go neither with agents="dict" nor with spaces in `observation_mode`'
            )

    def variables(self, worker: int) -> dict[str, str]:
        """The environment variables that `worker_env` gives a worker."""
        given = self.worker_env(worker) if callable(self.worker_env) else self.worker_env or {}
        if not isinstance(given, Mapping):
            raise TypeError(f"`worker_env` must be a dict, or a function that returns one, got {given!r:.80}")
        for name, value in given.items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise TypeError(
                    f"`worker_env` takes strings as names and values, got {name!r}: {value!r:.80}"
                )
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"`worker_env` has {name!r}: {value!r:.80}, which no environment can hold")
        return dict(given)

    @property
    def uses_cuda(self) -> bool:
        return self.device is not None and self.device.startswith("cuda")

    @property
    def steps_in_caller(self) -> bool:
        return self.caller_steps or self.num_workers == 0

    @property
    def recycles(self) -> bool:
        return bool(self.recycle_steps or self.recycle_bytes)

    @property
    def replaces(self) -> bool:
        """Whether an env may be replaced, so that its last good results must be kept."""
        return self.recycles or self.max_restarts > 0
