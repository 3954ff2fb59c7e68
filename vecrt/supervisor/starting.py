"""Choosing how each worker starts, and starting it."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from vecrt.batching import pickling
from vecrt.supervisor import hazards
from vecrt.supervisor.launching import Process, Template
from vecrt.system import native, openmp
from vecrt.worker import life
from vecrt.worker.errors import Deadlock
from vecrt.worker.factories import pickle_registry


class Starter:
    """Forks by default, so that a worker sees the caller as it was when the vector env was built.

    | Method | A worker is |
    |---|---|
    | "fork" | Forked from the caller or, if it may be replaced, from a template that is forked once |
    | "forkserver" | Forked from a template that starts clean |
    | "spawn" | A new Python |
    """

    def __init__(
        self, specs: Sequence[life.WorkerSpec], context: str | None, daemon: bool, replaces: bool
    ) -> None:
        self._specs, self._daemon, self._replaces = specs, daemon, replaces
        self._template: Template | None = None
        self._has_warned = False
        self._method = context or native.START_METHODS[0]
        may_choose = context is None and self._method == "fork"
        if may_choose and (reason := hazards.live_runtime()):
            self._method, may_choose = "forkserver", False
            self._warn(reason)
        self._gpu = hazards.gpu_context() if may_choose else None
        self.may_deadlock = self._method == "fork" and threading.active_count() > 1
        self._may_retry = may_choose and bool(self._gpu or self.may_deadlock)
        self._spawned = {spec.worker for spec in specs if self._must_spawn(spec)}
        if specs and self._method == "fork":
            openmp.thread_pools(is_fresh=True)
            self._spawn_where_variables_come_late()
        self._freeze_factories()
        if specs and self._method == "fork":
            distinct = {id(each): each for spec in specs for each in spec.factories.callables}
            pickling.prepare_fork(distinct.values())

    def _spawn_where_variables_come_late(self) -> None:
        """A worker needs a new Python if one of its variables would have no effect after a fork."""
        why_too_late = functools.cache(hazards.late_variable)
        for spec in self._specs:
            for name in _changed_variables(spec):
                if reason := why_too_late(name):
                    self._spawned.add(spec.worker)
                    self._warn(reason)
                    break

    def _freeze_factories(self) -> None:
        """Pickle the factories of each worker that starts clean, or that may have to after a failed fork."""
        may_start_clean = bool(self._spawned) or self._may_retry or self._method != "fork"
        registry = pickle_registry() if may_start_clean else {}
        for spec in self._specs:
            if self._method != "fork" or spec.worker in self._spawned:
                spec.factories.freeze(registry, for_child=True)
            elif self._may_retry:
                with contextlib.suppress(TypeError):  # The fork needs no pickle. Only the retry is lost.
                    spec.factories.freeze(registry, for_child=False)

    @contextlib.contextmanager
    def forking_many(self) -> Iterator[None]:
        """Wrap the first starts in this, so that the forks inherit their limit on BLAS threads."""
        specs = self._specs
        divides = all(spec.origin.divides_cores(spec.variables) for spec in specs)
        with contextlib.ExitStack() as stack:
            if specs and divides and self._method == "fork":
                stack.callback(openmp.limit_blas(specs[0].math_threads))
            yield

    def _must_spawn(self, spec: life.WorkerSpec) -> bool:
        return self._method == "spawn" or (self._method == "forkserver" and bool(_changed_variables(spec)))

    def start(self, worker: int, lifeline: Any) -> Process:
        spec = self._specs[worker]
        name = f"vecrt-worker-{spec.span.start}"
        process = Process(target=life.main, args=(spec, lifeline), name=name, daemon=self._daemon)
        if worker in self._spawned:
            handles = [*spec.handles, *spec.factories.handles, lifeline]
            return process.spawn(handles, spec.origin, spec.variables)
        if self._method == "fork" and not self._replaces:
            return process.fork([*spec.handles, lifeline])
        if self._template is None:
            clean = functools.partial(Process.spawn, origin=spec.origin, variables={})
            self._template = Template(self._specs, Process.fork if self._method == "fork" else clean)
        template = self._template
        return process.launch(lambda _: template.fork(worker, lifeline))

    def retry_clean(self, worker: int, error: BaseException) -> bool:
        """Whether a fork may be why this worker did not get going. If so, its next start is clean."""
        if isinstance(error, Deadlock):
            reason = "a forked worker waited for a thread of this process"
        elif self._gpu:
            reason = f"a forked worker failed, and {self._gpu}"
        else:
            return False
        can_start_clean = self._may_retry and self._specs[worker].factories.is_frozen
        if not can_start_clean or worker in self._spawned:
            return False
        self._spawned.add(worker)
        self._warn(reason)
        return True

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"vecrt starts workers clean, because {reason}. Their envs do not see what this process has "
                "changed in imported modules, such as patches, defaults and logging: set that up in the "
                "factory "
                'or in `worker_init`. To choose for yourself, pass context="forkserver" or context="fork".',
                stacklevel=2,
            )

    def close(self) -> None:
        template = self._template
        self._template = None
        self._specs = ()
        if template:
            template.close()


def _changed_variables(spec: life.WorkerSpec) -> list[str]:
    return [name for name, value in spec.variables.items() if spec.origin.environment.get(name) != value]
