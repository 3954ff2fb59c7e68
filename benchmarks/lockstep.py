"""Bare env loops that wait for each other after every step: what no vector env in lockstep can beat."""

import mmap
import multiprocessing
import os
from multiprocessing.connection import Connection
from time import perf_counter

from vecrt.cli.timing import BareLoop
from vecrt.supervisor.backend import divide
from vecrt.system import native
from vecrt.worker.factories import Factory

_LINE = 16  # Counters from one process's to the next, so that they share no cache line.


class Lockstep:
    """The limit adds up the cores' rates. This goes at the pace of the slowest, and passes nothing on."""

    def __init__(self, factory: Factory, num_envs: int) -> None:
        self._num_envs = num_envs
        self._shares = divide(range(num_envs), min(num_envs, native.usable_cores()))
        counters = memoryview(mmap.mmap(-1, 8 * _LINE * (len(self._shares) + 1))).cast("q")[::_LINE]
        self._steps, self._last = counters[1:], counters[:1]
        context = multiprocessing.get_context("fork")
        self._pipes, ends = zip(*[context.Pipe() for _ in self._shares])
        self._processes = [
            context.Process(target=self._serve, args=(factory, index, end), daemon=True)
            for index, end in enumerate(ends)
        ]
        for process in self._processes:
            process.start()
        self.run(0)

    def _serve(self, factory: Factory, index: int, pipe: Connection) -> None:
        loop, steps, last = BareLoop(factory, self._shares[index]), self._steps, self._last
        while True:
            seconds = pipe.recv()
            start, first = perf_counter(), steps[index]
            step = first
            while step == first or step != last[0]:
                loop.step_all()
                step += 1
                if index == 0 and perf_counter() - start >= seconds:
                    last[0] = step
                steps[index] = step
                while min(steps) < step:
                    os.sched_yield()
            pipe.send((step - first) / (perf_counter() - start))

    def run(self, seconds: float) -> float:
        for pipe in self._pipes:
            pipe.send(seconds)
        return self._num_envs * [pipe.recv() for pipe in self._pipes][0]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
