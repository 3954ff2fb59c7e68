"""The caller as it was when a vector env was built. Every worker starts from that, replacements too."""

import contextlib
import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass

import multiprocess

from vecrt.system import native, openmp

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_LIBRARIES = multiprocessing, multiprocess


@dataclass(frozen=True)
class Origin:
    pid: int
    environment: dict[str, str]
    withheld: list[str]  # The names of the caller's variables that workers must not have.
    folder: str | None
    path: list[str]
    arguments: list[str]
    cores: set[int] | None
    keys: list[bytes]  # The `authkey` of each of `_LIBRARIES`.
    handles_sigterm: bool

    @classmethod
    def capture(cls) -> "Origin":
        folder = None
        with contextlib.suppress(OSError):  # It may have been deleted.
            folder = os.getcwd()
        # MPI's variables would make a worker that imports it pose as the caller's rank.
        withheld = [name for name in os.environ if name.startswith(("OMPI_", "PMI_"))]
        return cls(
            pid=os.getpid(),
            environment={name: value for name, value in os.environ.items() if name not in withheld},
            withheld=withheld,
            folder=folder,
            path=[entry for entry in sys.path if isinstance(entry, str)],
            arguments=list(sys.argv),
            cores=native.affinity(),
            keys=[bytes(library.current_process().authkey) for library in _LIBRARIES],
            handles_sigterm=signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL,
        )

    def divides_cores(self, variables: dict[str, str]) -> bool:
        """Whether the user has left the number of math threads to vecrt."""
        return not any(name in self.environment or name in variables for name in THREAD_VARIABLES)

    def adopt(self, variables: dict[str, str], threads: int) -> None:
        """In a new worker. `variables` are its own, and `threads` is its share of the cores."""
        for name in self.withheld:
            os.environ.pop(name, None)
        os.environ.update(variables)
        sys.argv[:] = self.arguments
        native.set_affinity(self.cores)
        for library, key in zip(_LIBRARIES, self.keys):
            if library.current_process().authkey != key:
                library.current_process().authkey = key
        if self.divides_cores(variables):
            os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
            if hasattr(torch := sys.modules.get("torch"), "set_num_threads"):
                torch.set_num_threads(min(threads, torch.get_num_threads()))  # type: ignore[union-attr]
            for pool in openmp.thread_pools().lib_controllers:
                if pool.num_threads > threads:
                    pool.set_num_threads(threads)
