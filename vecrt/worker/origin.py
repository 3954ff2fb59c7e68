"""The caller as it was when a vector env was built. Every worker starts from that, replacements too."""

import contextlib
import hashlib
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import sys
from dataclasses import dataclass
from typing import Any

import multiprocess
import numpy as np
import threadpoolctl

from vecrt.system import native

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_LIBRARIES = multiprocessing, multiprocess


def _generator_states() -> dict[str, int]:
    """A digest of each global generator. Drawing a seed from them would change the caller's own numbers."""
    states: dict[str, Any] = {"numpy": np.random.get_state(legacy=False), "random": random.getstate()}
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()  # type: ignore[union-attr]
    return {
        name: int.from_bytes(hashlib.sha256(pickle.dumps(each)).digest()) for name, each in states.items()
    }


_AT_IMPORT = _generator_states()
_builds = itertools.count(1)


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
    generators: dict[str, int]

    @classmethod
    def capture(cls) -> "Origin":
        folder = None
        with contextlib.suppress(OSError):  # It may have been deleted.
            folder = os.getcwd()
        build = next(_builds)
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
            # A generator that nobody has touched still gives each vector env streams of its own.
            {
                name: each + build * (each == _AT_IMPORT.get(name))
                for name, each in _generator_states().items()
            },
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

    def seed_generators(self, stream: tuple[int, ...], done: set[str]) -> None:
        """Give each global generator that is loaded, and not `done`, the stream of this worker."""
        for name in self.generators.keys() & sys.modules.keys() - done:
            words = np.random.SeedSequence(self.generators[name], spawn_key=stream).generate_state(2)
            if name == "numpy":
                is_usual = np.random.get_state(legacy=False)["bit_generator"] == "MT19937"
                np.random.seed(words if is_usual else words[0])
            else:
                getattr(sys.modules[name], "seed" if name == "random" else "manual_seed")(
                    int(words.view(np.uint64)[0])
                )
            done.add(name)
