"""The caller as it was when a vector env was built. Every worker starts from that, replacements too."""

import contextlib
import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass

import multiprocess
import threadpoolctl

from vecrt.system import native

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_LIBRARIES = multiprocessing, multiprocess


@dataclass(frozen=True)
class Origin:
    pid: int
    environment: dict[str, str]
    folder: str | None
    path: list[str]
    arguments: list[str]
    cores: set[int] | None
    keys: list[bytes]
    handles_sigterm: bool

    @classmethod
    def capture(cls) -> "Origin":
        folder = None
        with contextlib.suppress(OSError):  # It may have been deleted.
            folder = os.getcwd()
        return cls(
            os.getpid(),
            # MPI's variables would make a worker that imports it pose as the caller's rank.
            {name: value for name, value in os.environ.items() if not name.startswith(("OMPI_", "PMI_"))},
            folder,
            [entry for entry in sys.path if isinstance(entry, str)],
            list(sys.argv),
            native.affinity(),
            [bytes(library.current_process().authkey) for library in _LIBRARIES],
            signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL,
        )

    def adopt(self, variables: dict[str, str], threads: int) -> None:
        """In a new worker. `variables` are its own, and `threads` is its share of the cores."""
        wanted = self.environment | variables
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)
        sys.argv[:] = self.arguments
        native.set_affinity(self.cores)
        for library, key in zip(_LIBRARIES, self.keys):
            library.current_process().authkey = key
        if not any(name in os.environ for name in THREAD_VARIABLES):
            os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
            if hasattr(torch := sys.modules.get("torch"), "set_num_threads"):
                torch.set_num_threads(min(threads, torch.get_num_threads()))  # type: ignore[union-attr]
            for pool in threadpoolctl.ThreadpoolController().lib_controllers:
                if pool.num_threads > threads:
                    pool.set_num_threads(threads)
