"""`AsyncPool`, in which each asyncio task holds one env."""

import asyncio
import functools
import gc
import time

import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

import vecrt
from tests.checks import assert_all_end, assert_same
from tests.envs import SPACES, Counter, Sampler
from tests.waiting import AsyncShell, Shell, building, concurrently, shells


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


async def play(pool, *commands):
    """Returns the last observation."""
    async with pool.env() as env:
        observation, _ = await env.reset()
        for command in commands:
            observation, *_ = await env.step(command)
        return observation


@in_a_loop
async def test_more_tasks_than_envs_get_what_a_plain_env_gives(way):
    make = functools.partial(Sampler, spaces.Dict(text=SPACES["text"], nested=SPACES["nested"]))

    async def episode(seed):
        plain = make()
        async with pool.env() as env:
            observation, info = await env.reset(seed=seed, options={"level": seed})
            assert_same(info, plain.reset(seed=seed, options={"level": seed})[1])
            is_over = False
            while not is_over:
                result = await env.step(seed % 3)
                expected = plain.step(seed % 3)
                assert_same(result[1:], expected[1:])
                assert_same(result[0]["text"], expected[0]["text"])
                assert_same(result[0]["nested"]["image"], expected[0]["nested"]["image"])
                is_over = result[2] or result[3]
        return env.index

    async with building(vecrt.AsyncPool, way)([make] * 5, num_workers=2) as pool:
        assert set(await asyncio.gather(*map(episode, range(40)))) == set(range(5))


@concurrently
@pytest.mark.parametrize(("fault", "kind"), [("fail raise", ZeroDivisionError), (object, AttributeError)])
@in_a_loop
async def test_a_failure_goes_to_its_task_and_costs_no_other_episode(way, fault, kind, tmp_path):
    async with vecrt.AsyncPool(**shells(way, 2), num_workers=1, max_restarts=0) as pool:
        other = asyncio.create_task(play(pool, "ls", f"await {tmp_path}/a"))
        for _ in range(3):
            with pytest.raises(kind, match="in step"):
                await play(pool, "ls", fault)
        assert await play(pool, f"touch {tmp_path}/a") == [f"touch {tmp_path}/a"]
        assert await other == ["ls", f"await {tmp_path}/a"]


@in_a_loop
async def test_a_reset_that_always_fails_with_its_options_costs_no_other_episode(way):
    async with building(vecrt.AsyncPool, way)([Counter] * 2, num_workers=1) as pool:
        async with pool.env() as first, pool.env() as second:
            await second.reset()
            for _ in range(3):
                with pytest.raises(ZeroDivisionError, match="in reset"):
                    await first.reset(options={"fault": "raise", "env": 0})
            assert (await second.step(0))[0].tolist() == [0, 0, 1]


@in_a_loop
async def test_a_timeout_costs_no_other_episode(tmp_path):
    async with vecrt.AsyncPool([AsyncShell] * 2, num_workers=1, step_timeout=0.5) as pool:
        results = await asyncio.gather(
            play(pool, "sleep 100"), play(pool, *["sleep 0.1"] * 8), return_exceptions=True
        )
    assert isinstance(results[0], TimeoutError)
    assert results[1] == ["sleep 0.1"] * 8


@concurrently
@in_a_loop
async def test_a_crash_reaches_the_tasks_of_its_worker_alone_and_the_pool_goes_on(way):
    async with vecrt.AsyncPool(**shells(way, 4), num_workers=2) as pool:
        async with pool.env() as first, pool.env() as neighbour, pool.env() as far:
            for env in (first, neighbour, far):
                await env.reset()
            with pytest.raises(vecrt.WorkerError, match="env 0 was in step"):
                await first.step("fail exit")
            with pytest.raises(vecrt.WorkerError, match="episode of env 1 was lost.*code 7"):
                await neighbour.step("ls")
            assert (await far.step("ls"))[0] == ["ls"]
        assert await asyncio.gather(*[play(pool, "ls") for _ in range(8)]) == [["ls"]] * 8


@pytest.mark.parametrize(("kind", "seconds"), [(AsyncShell, 100), (Shell, 0.5)])
@in_a_loop
async def test_a_cancelled_task_gives_its_env_back_and_its_result_goes_to_nobody(kind, seconds):
    async with vecrt.AsyncPool([kind]) as pool:
        tasks = [asyncio.create_task(play(pool, f"sleep {seconds}")) for _ in range(3)]
        await asyncio.sleep(0.2)
        for task in tasks:
            task.cancel()
        assert await play(pool, "ls") == ["ls"]


@in_a_loop
async def test_mistakes_are_errors():
    async with vecrt.AsyncPool([AsyncShell]) as pool:
        async with pool.env() as env:
            with pytest.raises(ResetNeeded, match="just been taken"):
                await env.step("ls")
            await env.reset(seed=3)
            assert await env.call("seed") == 3
            assert await env.call("hold", "ls") == "ls"
            with pytest.raises(AttributeError, match="nothing"):
                await env.call("nothing")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(env.step("sleep 100"), 0.1)
            with pytest.raises(ResetNeeded, match="did not finish"):
                await env.step("ls")
            await env.reset()
            await env.step("quit")
            with pytest.raises(ResetNeeded, match="has ended"):
                await env.step("ls")
        with pytest.raises(RuntimeError, match="gone back"):
            await env.reset()
    with pytest.raises(ValueError, match="needs workers"):
        vecrt.AsyncPool([Shell], num_workers=0)


@in_a_loop
async def test_closing_ends_every_wait():
    async with vecrt.AsyncPool([AsyncShell]) as pool:
        tasks = [asyncio.create_task(play(pool, "sleep 100")) for _ in range(2)]
        await asyncio.sleep(0.2)
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert list(map(type, errors)) == [ClosedEnvironmentError] * 2


@concurrently
@in_a_loop
async def test_recycling_waits_for_the_episodes(way):
    async with vecrt.AsyncPool(**shells(way, 3), num_workers=1, recycle_steps=2) as pool:
        first = pool.stats()[0].pid
        scripts = [["ls"] * (1 + number % 4) for number in range(20)]
        assert await asyncio.gather(*[play(pool, *script) for script in scripts]) == scripts
        assert pool.stats()[0].pid != first


class SlowToReset(Shell):
    def reset(self, seed=None, options=None):
        time.sleep(options["seconds"] if options else 0)
        return super().reset(seed)


@in_a_loop
async def test_recycling_waits_for_an_episode_whose_reset_is_under_way():
    async with vecrt.AsyncPool(
        [SlowToReset] * 2, num_workers=1, threads_per_worker=2, recycle_steps=1
    ) as pool:
        async with pool.env() as slow, pool.env() as quick:
            await quick.reset()
            resetting = asyncio.create_task(slow.reset(options={"seconds": 0.5}))
            for _ in range(4):  # Now the worker is due.
                await quick.step("ls")
            await quick.reset()
            await resetting
            observation, *_ = await slow.step("pwd")
    assert observation == ["pwd"]


def test_a_pool_outlives_a_loop_and_ends_with_its_last_reference():
    async def play_three():
        return await asyncio.gather(*[play(pool, "ls") for _ in range(3)])

    pool = vecrt.AsyncPool([Shell])
    assert asyncio.run(play_three()) == asyncio.run(play_three()) == [["ls"]] * 3
    pids = [worker.pid for worker in pool.stats()]
    pool = None
    gc.collect()
    assert_all_end(pids)


@pytest.mark.parametrize("threads", [None, 2])
@in_a_loop
async def test_a_call_is_not_answered_by_the_env_that_has_replaced_the_holders(threads):
    class Essay(Shell):
        def step(self, command):
            return super().step(command)[0], 0.0, True, False, {}

    async with vecrt.AsyncPool([Essay] * 2, num_workers=1, threads_per_worker=threads) as pool:
        async with pool.env() as graded, pool.env() as crashing:
            await graded.reset()
            await crashing.reset()
            await graded.step("my answer")
            assert await graded.call("history") == ["my answer"]
            with pytest.raises(vecrt.WorkerError):
                await crashing.step("fail exit")
            with pytest.raises(vecrt.WorkerError, match="was lost with its worker"):
                await graded.call("history")
            await graded.reset()
            assert await graded.call("history") == []


@in_a_loop
async def test_an_action_goes_as_it_was_when_the_step_began():
    class Echo(Shell):
        def step(self, messages):
            return messages, 0.0, False, False, {}

    async with vecrt.AsyncPool([Echo]) as pool, pool.env() as env:
        await env.reset()
        messages = ["one"]
        step = asyncio.create_task(env.step(messages))
        await asyncio.sleep(0)
        messages.append("two")
        assert (await step)[0] == ["one"]
