"""The calls that async envs hand to threads, as with `asyncio.to_thread`.

While such a call runs, the loop goes on with other envs, and swaps the global generators and the working
folder for them. So a draw is sent back to the loop, and a call is refused if it could see the wrong folder.
"""

import asyncio
import concurrent.futures
import contextvars
import functools
import socket
from collections.abc import Callable
from typing import Any

from vecrt.system.clock import SLICE
from vecrt.worker.executors import sharing
from vecrt.worker.surroundings import Surroundings

_OF_ASYNCIO = (socket.getaddrinfo, socket.getnameinfo)  # They use neither a generator nor the folder.


class Handoffs:
    """Takes the place of the loop's `run_in_executor`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, surroundings: Surroundings) -> None:
        self._loop = loop
        self._run_in_executor = loop.run_in_executor
        self._surroundings = surroundings
        self._has_replaced_functions = False

    def __call__(self, executor: Any, function: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":
        is_on_thread = executor is None or isinstance(executor, concurrent.futures.ThreadPoolExecutor)
        if not is_on_thread or function in _OF_ASYNCIO:
            return self._run_in_executor(executor, function, *args)
        if not self._has_replaced_functions:
            self._has_replaced_functions = True
            sharing.replace_functions(with_torch=False)
        self._check_folders()
        draws = _DrawsOnLoop(self._loop, contextvars.copy_context())
        return self._run_in_executor(executor, self._run, draws, functools.partial(function, *args))

    def _run(self, draws: "_DrawsOnLoop", function: Callable[[], Any]) -> Any:
        sharing.current.generators = draws
        try:
            return function()
        finally:
            sharing.current.generators = None
            self._check_folders()  # Another env may have moved meanwhile.

    def _check_folders(self) -> None:
        if self._surroundings.has_envs_in_several_folders():
            raise RuntimeError(
                "an async env has changed its working folder, so a call on a thread could see the folder of "
                "another env. Use absolute paths, and `cwd=` for programs. Or pass num_workers=len(env_fns)"
            )


class _DrawsOnLoop:
    """The generators of the env whose `context` this is, for another thread than the loop's."""

    def __init__(self, loop: asyncio.AbstractEventLoop, context: contextvars.Context) -> None:
        self._loop = loop
        self._context = context

    def call(self, function: sharing.PerEnvFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def draw() -> None:
            try:
                outcome.set_result(function(*args, **kwargs))
            except Exception as error:
                outcome.set_exception(error)

        # Only `call_soon` enters the env's surroundings, and only the loop's thread may use it.
        self._loop.call_soon_threadsafe(functools.partial(self._loop.call_soon, draw, context=self._context))
        while not concurrent.futures.wait([outcome], SLICE).done:
            if self._loop.is_closed():
                raise RuntimeError("the env has been closed")
        return outcome.result()
