"""Errors from workers, and how they reach the caller."""

import contextlib
import multiprocessing
import traceback
from typing import NamedTuple

from vecrt.batching import pickling


class WorkerError(RuntimeError):
    """A worker died, or the vector env cannot go on after an earlier failure."""


class Deadlock(WorkerError):
    """A forked worker waits for a thread of the caller, which it does not have."""


class CutOff(BaseException):
    """Raised in an env's `close` that has used up its time."""


class WaitTimeout(multiprocessing.TimeoutError, TimeoutError):
    """Caught as the built-in `TimeoutError`, and as the one of `multiprocessing` that Gymnasium raises."""


class Failure(NamedTuple):
    """An exception raised in a worker, in a form that can always be pickled."""

    env: int | None
    phase: int
    call: str
    summary: str
    trace: str
    pickled: bytes | None

    @classmethod
    def capture(cls, error: BaseException, env: int | None, phase: int, call: str) -> "Failure":
        pickled = None
        attributes = {name: value for name, value in vars(error).items() if _try_dumps(value)}
        with contextlib.suppress(Exception):
            pickled = pickling.dumps_reply((type(error), error.args, attributes, _try_dumps(error)))
        summary = f"{type(error).__name__}: {error}"
        return cls(env, phase, call, summary, "".join(traceback.format_exception(error)), pickled)

    @property
    def where(self) -> str:
        return f"in {self.call}" if self.env is None else f"env {self.env}, in {self.call}"

    def exception(self) -> BaseException:
        """The original exception where it can be restored, with the env and the worker's traceback."""
        error = self._restore()
        if not isinstance(error, Exception):
            # Also for `SystemExit` and its like, which must not end the caller.
            error = RuntimeError(self.summary)
        if len(error.args) <= 1 and all(isinstance(text, str) for text in error.args):
            error.args = (" ".join([*error.args, f"({self.where})"]),)
        error.add_note(f"The worker's traceback ({self.where}):\n{self.trace.rstrip()}")
        if "CUDA in forked subprocess" in self.summary:  # torch's words.
            error.add_note(
                'This process had used CUDA before it forked the worker: pass context="forkserver".'
            )
        if "coroutine object" in self.summary:  # Python's words.
            error.add_note(
                "A wrapper that is not async can go around an async env only if it is a gymnasium.Wrapper, "
                "and no async wrapper is around it. Otherwise give it async methods."
            )
        return error

    def _restore(self) -> object:
        with contextlib.suppress(Exception):
            kind, args, attributes, whole = pickling.loads(self.pickled or b"")
            with contextlib.suppress(Exception):
                error = pickling.loads(whole)
                if isinstance(error, BaseExceptionGroup) or error.args == args:
                    return error
            # An exception whose constructor takes other arguments than `args` cannot be rebuilt by it.
            error = kind.__new__(kind)
            error.args = args
            vars(error).update(attributes)
            return error
        return None


def _try_dumps(value: object) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickling.dumps_reply(value)
    return None


def name_envs(envs: range) -> str:
    return f"env {envs[0]}" if len(envs) == 1 else f"env {envs[0]} to env {envs[-1]}"
