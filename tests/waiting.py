"""Envs that wait, and the ways in which a worker can run them."""

import asyncio
import functools
import os
import time

import gymnasium
import pytest

from tests.envs import fail


class Awaited(gymnasium.Wrapper):
    """Makes any env an async one."""

    async def reset(self, *, seed=None, options=None):
        await asyncio.sleep(0)
        return self.env.reset(seed=seed, options=options)

    async def step(self, action):
        await asyncio.sleep(0)
        return self.env.step(action)

    async def close(self):
        await asyncio.sleep(0)
        self.env.close()


def _awaited(factory):
    return Awaited(factory())


def building(kind, way, **defaults):
    """Returns a function like `kind`, whose envs take "turns", or are on "threads", or are "async"."""

    def build(factories, *args, **keywords):
        if way == "threads":
            keywords["threads_per_worker"] = 4
        if way == "async":
            factories = [functools.partial(_awaited, factory) for factory in factories]
        return kind(factories, *args, **defaults | keywords)

    return build


class Shell:
    """A text env with no spaces, as GEM's are. It observes the commands of its episode so far.

    The commands are `sleep SECONDS`, `await PATH`, `touch PATH`, `fail KIND`, `quit` and any other text.
    """

    def reset(self, seed=None):
        self.seed, self.history = seed, []
        return self.history, {"seed": seed}

    def step(self, command):
        for seconds in self.waits(command):
            time.sleep(seconds)
        return self.finish(command)

    def hold(self, command):
        for seconds in self.waits(command):
            time.sleep(seconds)
        return command

    @staticmethod
    def waits(command):
        verb, _, argument = command.partition(" ")
        if verb == "sleep":
            yield float(argument)
        elif verb == "fail":
            fail(argument)
        elif verb == "touch":
            open(argument, "w").close()
        deadline = time.monotonic() + 20
        while verb == "await" and not os.path.exists(argument):
            assert time.monotonic() < deadline, f"{argument} never came"
            yield 0.01

    def finish(self, command):
        self.history.append(command)
        return self.history, 1.0, command == "quit", False, {"command": command}


class AsyncShell(Shell):
    async def step(self, command):
        for seconds in self.waits(command):
            await asyncio.sleep(seconds)
        return self.finish(command)

    async def hold(self, command):
        for seconds in self.waits(command):
            await asyncio.sleep(seconds)
        return command


def shells(way, count):
    """The factories and the keywords for `count` shells that wait at the same time."""
    if way == "async":
        return {"env_fns": [AsyncShell] * count}
    return {"env_fns": [Shell] * count, "threads_per_worker": count}


concurrently = pytest.mark.parametrize("way", ["threads", "async"])
