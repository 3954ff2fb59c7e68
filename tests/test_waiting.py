"""Envs on threads, async envs and text envs. The conformance, failure and restart tests cover them too."""

import asyncio
import contextlib
import os
import random
import sqlite3
import sys
import threading
import time
from random import randrange as imported_randrange

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecrt
from tests.checks import assert_same, extra, needs_fork, needs_linux
from tests.envs import Counter, counters
from tests.waiting import AsyncShell, Awaited, Shell, concurrently, shells


@concurrently
def test_the_envs_of_a_worker_wait_at_the_same_time(way, tmp_path):
    with vecrt.AsyncVectorEnv(**shells(way, 2), num_workers=1) as envs:
        envs.reset()
        commands = f"await {tmp_path}/a", f"touch {tmp_path}/a"
        assert envs.step(commands)[0] == ([commands[0]], [commands[1]])


class Database(Counter):
    """SQLite refuses any thread but the one that has opened the connection."""

    def __init__(self, folder):
        super().__init__()
        self.connection = sqlite3.connect(":memory:")
        self.folder = folder

    def observe(self):
        return np.array(self.connection.execute("select 1, 2, ?", [self.t]).fetchone())

    def thread(self):
        return threading.get_ident()

    def close(self):
        self.connection.close()
        (self.folder / str(id(self))).touch()


def test_an_env_stays_on_one_thread(tmp_path):
    with vecrt.AsyncVectorEnv([lambda: Database(tmp_path)] * 4, num_workers=1, threads_per_worker=2) as envs:
        envs.reset()
        assert envs.step([0] * 4)[0].tolist() == [[1, 2, 1]] * 4
        threads = envs.call("thread")
    assert threads[:2] == threads[2:]
    assert threads[0] != threads[1]
    assert len(os.listdir(tmp_path)) == 4


def test_an_env_on_a_thread_may_not_change_the_folder(tmp_path):
    with pytest.raises(RuntimeError, match="share the working folder.*num_workers"):
        vecrt.AsyncVectorEnv([lambda: os.chdir(tmp_path) or Counter()], threads_per_worker=2)


class Dice(Shell):
    """Seeds the global generators, as GEM's envs do, and waits between its draws."""

    def reset(self, seed=None):
        random.seed(seed)
        np.random.seed(seed)
        return [], {}

    def step(self, command):
        first = random.random()
        time.sleep(0.002)
        return [first, imported_randrange(1000), np.random.normal()], 0.0, False, False, {}


class AsyncDice(Dice):
    async def step(self, command):
        async def draw():
            await asyncio.sleep(0.002)
            return imported_randrange(1000)

        first = random.random()
        return [first, await asyncio.create_task(draw()), np.random.normal()], 0.0, False, False, {}


@pytest.mark.parametrize(("kind", "threads"), [(Dice, 4), (AsyncDice, None)])
def test_each_env_has_its_own_global_generators_and_a_snapshot_has_them(kind, threads):
    plain = Dice()

    def second_observation(seed):
        plain.reset(seed)
        plain.step("")
        observation, *_ = plain.step("")
        return observation

    expected = tuple(second_observation(seed) for seed in range(4))
    with vecrt.AsyncVectorEnv([kind] * 4, num_workers=1, threads_per_worker=threads) as envs:
        envs.reset(seed=0)
        envs.step([""] * 4)
        states = envs.snapshot()
        assert envs.step([""] * 4)[0] == expected
        envs.restore(states)
        assert envs.step([""] * 4)[0] == expected


def test_a_seeded_env_on_a_thread_may_not_draw_from_a_shared_generator():
    class Torchy(Shell):
        def reset(self, seed=None):
            sys.modules["torch"].manual_seed(seed)
            return sys.modules["torch"].rand(1).item(), {}

    pytest.importorskip("torch")
    with vecrt.AsyncVectorEnv([Torchy], threads_per_worker=2) as envs:
        with pytest.raises(RuntimeError, match="one of torch that all threads share"):
            envs.reset(seed=0)


def test_an_async_env_has_its_own_folder(tmp_path):
    class Mover(Shell):
        async def step(self, folder):
            os.chdir(folder)
            await asyncio.sleep(0.01)
            return os.getcwd(), 0.0, False, False, {}

    folders = (os.path.realpath(tmp_path), os.path.realpath(tmp_path.parent))
    with vecrt.AsyncVectorEnv([Mover] * 2, num_workers=1) as envs:
        envs.reset()
        assert envs.step(folders)[0] == folders


class Session(gymnasium.Env):
    """Its constructor uses asyncio, it keeps a task going, and its `step` awaits its own `reset`."""

    observation_space = spaces.Discrete(100)
    action_space = spaces.Discrete(3)

    def __init__(self):
        asyncio.run(asyncio.sleep(0))
        self.beats, self.tasks = 0, set()

    async def beat(self):
        while True:
            self.beats += 1
            await asyncio.sleep(0.005)

    async def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tasks.add(asyncio.current_task())
        self.heart = asyncio.create_task(self.beat())
        self.t = 0
        return 0, {}

    async def step(self, action):
        self.tasks.add(asyncio.current_task())
        if action == 1:
            await self.reset()
        if action == 2:
            raise ConnectionError
        self.t += 1
        return self.t, 1.0, False, False, {"tasks": len(self.tasks)}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_async_env_works_under_gymnasiums_wrappers_and_after_a_restart(workers):
    spec = gymnasium.envs.registration.EnvSpec("Session-v0", Session, max_episode_steps=3)
    with vecrt.make_vec(spec, 1, vector_kwargs={"num_workers": workers, "max_restarts": 1}) as envs:
        envs.reset(seed=0)
        steps = [envs.step([action]) for action in (0, 0, 1, 0, 2, 0, 0)]
    assert [step[0][0] for step in steps] == [1, 2, 1, 0, 0, 0, 1]
    assert [step[3][0] for step in steps] == [False, False, True, False, True, False, False]
    assert steps[2][4]["tasks"].tolist() == [1]


def test_an_async_envs_own_tasks_run_between_steps():
    with vecrt.AsyncVectorEnv([Session]) as envs:
        envs.reset()
        time.sleep(0.5)
        assert envs.get_attr("beats")[0] > 5


def test_async_envs_and_threads_do_not_go_together():
    with pytest.raises(ValueError, match="`step` is async.*leave out `threads_per_worker`"):
        vecrt.AsyncVectorEnv([AsyncShell], threads_per_worker=2)


def test_only_some_workers_have_async_envs():
    with vecrt.Pool([Shell, Shell, AsyncShell], num_workers=2) as pool:
        pool.async_reset()
        assert pool.step(["a", "b", "c"], pool.recv()[4]["env_id"])[0] == (["a"], ["b"], ["c"])


@needs_fork
def test_an_env_runs_its_own_loop_if_the_caller_is_inside_one():
    class Client(Counter):
        def step(self, action):
            asyncio.run(asyncio.sleep(0))
            return super().step(action)

    async def notebook():
        with vecrt.AsyncVectorEnv([Client]) as envs, vecrt.AsyncVectorEnv([AsyncShell]) as others:
            envs.reset()
            others.reset()
            return envs.step([0])[1].tolist(), others.step(["ls"])[0]

    assert asyncio.run(notebook()) == ([1.0], (["ls"],))


def test_step_timeout_cancels_one_coroutine():
    with vecrt.AsyncVectorEnv([AsyncShell] * 2, num_workers=1, step_timeout=0.3, max_restarts=1) as envs:
        envs.reset()
        pid = envs.processes[0].pid
        observations, _, _, truncated, _ = envs.step(["sleep 100", "ls"])
        assert observations == ([], ["ls"])
        assert truncated.tolist() == [True, False]
        assert envs.processes[0].pid == pid
        envs.step(["", "ls"])
        with pytest.raises(TimeoutError, match="step_timeout=0.3 s.*env 0, in step") as caught:
            envs.step(["sleep 100", "ls"])
    assert "await asyncio.sleep(seconds)" in "".join(caught.value.__notes__)


def test_a_coroutine_that_ignores_its_cancellation_costs_its_worker():
    class Deaf(Shell):
        async def step(self, command):
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(100)

    with vecrt.AsyncVectorEnv([AsyncShell, Deaf], num_workers=1, step_timeout=0.2) as envs:
        envs.reset()
        with pytest.raises(TimeoutError, match="hung past step_timeout=0.2 s while env 1 was in step"):
            envs.step(["ls", "ls"])


@concurrently
def test_step_timeout_counts_for_each_env_while_its_neighbours_keep_going(way):
    with vecrt.Pool(**shells(way, 2), batch_size=1, num_workers=1, step_timeout=0.5) as pool:
        pool.async_reset()
        pool.recv()
        pool.recv()
        pool.send(["sleep 100", "ls"], [0, 1])
        with pytest.raises(TimeoutError, match="env 0(, | was )in step"):
            for _ in range(1000):
                pool.send(["sleep 0.01"], pool.recv()[4]["env_id"])


@concurrently
def test_several_envs_fail_in_one_step(way):
    with vecrt.AsyncVectorEnv(**shells(way, 4), num_workers=1, max_restarts=1) as envs:
        envs.reset()
        observations, _, _, truncated, infos = envs.step(["fail raise", "ls", "fail stubborn", "ls"])
    assert observations == ([], ["ls"], [], ["ls"])
    assert truncated.tolist() == [True, False, True, False]
    assert infos["command"].tolist() == [None, "ls", None, "ls"]


@concurrently
def test_max_concurrency_counts_envs(way):
    class Crowd(Shell):
        inside = []

        def waits(self, command):
            self.inside.append(self)
            self.most = len(self.inside)
            yield 0.02
            self.inside.remove(self)

    class AsyncCrowd(Crowd, AsyncShell):
        pass

    settings = shells(way, 6) | {"env_fns": [AsyncCrowd if way == "async" else Crowd] * 6}
    with vecrt.AsyncVectorEnv(**settings, num_workers=1, max_concurrency=2) as envs:
        envs.reset()
        envs.step([""] * 6)
        assert max(envs.get_attr("most")) == 2


@concurrently
def test_in_a_pool_neither_a_step_nor_a_call_holds_up_another_env(way, tmp_path):
    with vecrt.Pool(**shells(way, 5), batch_size=1, num_workers=1) as pool:
        pool.async_reset()
        for _ in range(5):
            pool.recv()
        pool.send([f"await {tmp_path}/a"], [0])
        assert pool.get_attr("history", [2]) == ([],)
        called = []

        def holds(env):
            return env.hold(f"await {tmp_path}/b")

        caller = threading.Thread(target=lambda: called.extend(pool.apply(holds, [4])))
        caller.start()
        for command in ("ls", "sleep 0.2", f"touch {tmp_path}/b"):
            assert pool.step([command], [2])[4]["env_id"].tolist() == [2]
        caller.join()
        (tmp_path / "a").touch()
        assert pool.recv()[4]["env_id"].tolist() == [0]
    assert called == [f"await {tmp_path}/b"]


@concurrently
@pytest.mark.parametrize("fault", ["raise", "kill", "segfault"])
@pytest.mark.parametrize("kind", [vecrt.AsyncVectorEnv, vecrt.Pool])
def test_run_episodes_blames_the_one_scenario_that_failed(kind, way, fault):
    class Scripted(AsyncShell if way == "async" else Shell):
        def waits(self, command):
            yield 0.02 if self.seed == 2 else 0.05
            if self.seed == 2 and command == "quit":
                yield from super().waits(f"fail {fault}")

    def policy(histories):
        return ["quit" if history else "ls" for history in histories]

    with kind(**shells(way, 4) | {"env_fns": [Scripted] * 4}, num_workers=1) as envs:
        episodes = vecrt.run_episodes(
            envs, policy, [(seed, None) for seed in range(6)], on_error="record", record=True
        )
    assert [episode.error is not None for episode in episodes] == [False, False, True, False, False, False]
    assert episodes[0].observations == ([], ["ls"], ["ls", "quit"])


TEXTS = ["", "\0end\0", "水🙂\r\n" * 300_000, "\ud800", " padded "]
CHATS = [[], [{"role": "user", "content": "hi"}, {"content": None, "tool_calls": [{"id": 1}], "role": "x"}]]


@pytest.mark.parametrize("declares_text", [False, True])
@pytest.mark.parametrize("values", [TEXTS, CHATS, [*TEXTS, *CHATS, {"answer": {1, 2}}, None]])
def test_texts_and_chats_pass_as_they_are(values, declares_text):
    class Echo(gymnasium.Env if declares_text else object):
        if declares_text:
            observation_space = action_space = spaces.Text(5)

        def reset(self, **arguments):
            return "", {}

        def step(self, action):
            return action, 0, False, False, {}

    with vecrt.AsyncVectorEnv([Echo] * len(values), num_workers=2) as envs:
        envs.reset()
        assert_same(envs.step(values)[0], tuple(values))
        if None not in values:
            rollout = envs.rollout(lambda observations: values, 2, where="caller")
            assert rollout.actions[1].tolist() == values


def test_mistakes_with_text_envs_are_named():
    class Bare(Shell):
        def reset(self, seed=None):
            return "ok"

    with vecrt.AsyncVectorEnv([Shell] * 2) as envs:
        envs.reset()
        with pytest.raises(TypeError, match="a list with one action for each env"):
            envs.step("ls")
    with vecrt.AsyncVectorEnv([Bare]) as envs, pytest.raises(TypeError, match=r"\(observation, info\)"):
        envs.reset()
    with pytest.raises(TypeError, match="with `reset` and `step`"):
        vecrt.AsyncVectorEnv([lambda: Shell])


def test_an_observation_that_cannot_be_pickled_restarts_its_env_alone(make_envs):
    class Careless(Counter):
        observation_space = spaces.Text(5)

        def observe(self):
            return threading.Lock() if (self.name, self.t) == (1, 2) else str(self.t)

    with make_envs(
        [lambda name=name: Careless(name) for name in range(3)], num_workers=1, max_restarts=1
    ) as envs:
        envs.reset()
        envs.step([0] * 3)
        observations, _, _, truncated, _ = envs.step([0] * 3)
    assert observations == ("2", "1", "2")
    assert truncated.tolist() == [False, True, False]


@concurrently
def test_closing_does_not_wait_for_one_stuck_env(way, tmp_path, caplog):
    class Tidy(Counter):
        def close(self):
            time.sleep(100 if self.name == 0 else 0)
            (tmp_path / str(self.name)).touch()

    factories = [lambda name=name: Tidy(name) for name in range(3)]
    if way == "async":
        envs = vecrt.AsyncVectorEnv([lambda make=make: Awaited(make()) for make in factories], num_workers=1)
    else:
        envs = vecrt.AsyncVectorEnv(factories, num_workers=1, threads_per_worker=3)
    envs.close(timeout=0.5)
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]
    assert caplog.messages == ["the `close` of env 0 took more than 0.5 s, so it was cut off"]


@needs_linux
def test_the_warning_about_waiting_envs_names_the_threads():
    with vecrt.AsyncVectorEnv(counters(6, pause=0.005), num_workers=2) as envs:
        envs.reset()
        with pytest.warns(UserWarning, match="mostly wait.*threads_per_worker=3"):
            for _ in range(8):
                envs.step([0] * 6)


def test_an_async_env_that_exits_is_not_blamed_on_its_neighbour():
    class Leaving(AsyncShell):
        async def reset(self, seed=None):
            self.leaves = seed == 1
            return "", {}

        async def step(self, command):
            await asyncio.sleep(0.05 if self.leaves else 0.3)
            if self.leaves:
                sys.exit(3)
            return "", 1.0, True, False, {}

    with vecrt.Pool([Leaving] * 3, num_workers=1) as pool:
        scenarios = [(seed, None) for seed in range(3)]
        episodes = vecrt.run_episodes(pool, list, scenarios, on_error="record")
    assert [episode.error is None for episode in episodes] == [True, False, True]


def test_a_rebuilt_async_env_leaves_no_task_of_its_own_and_ends_no_shared_one():
    class Beating(AsyncShell):
        async def reset(self, seed=None):
            self.heart = asyncio.create_task(self.beat(), name="heart")
            if "shared" not in self.tasks():
                self.shared = asyncio.create_task(asyncio.sleep(60), name="shared")
            return super().reset()

        async def beat(self):
            await asyncio.sleep(60)

        def tasks(self):
            names = [task.get_name() for task in asyncio.all_tasks() if not task.cancelling()]
            return sorted(name for name in names if name in ("heart", "shared"))

    with vecrt.AsyncVectorEnv([Beating], max_restarts=1) as envs:
        envs.reset()
        envs.step(["fail raise"])
        envs.step(["reset"])
        assert envs.call("tasks") == (["heart", "shared"],)


@extra
@needs_linux
def test_the_child_of_a_rebuilt_async_env_holds_up_no_neighbour():
    class Parent(AsyncShell):
        async def step(self, command):
            if command == "fail":
                self.child = await asyncio.create_subprocess_exec("sleep", "60")
                raise ValueError(command)
            await asyncio.sleep(0.3)
            return command, 1.0, False, False, {}

    with vecrt.Pool([Parent] * 2, num_workers=1, batch_size=1, max_restarts=1) as pool:
        pool.async_reset()
        pool.recv()
        pool.recv()
        pool.send(["fail", "wait"], [0, 1])
        assert pool.recv()[0] == ("wait",)
        pool.send(["again"], [1])
        assert pool.recv()[0] == ("again",)


def test_a_call_that_an_async_env_hands_to_a_thread_draws_the_envs_own_numbers():
    def roll():
        time.sleep(0.01)
        return random.random(), np.random.random()

    class Rolling(AsyncShell):
        async def reset(self, seed=None):
            random.seed(seed)
            np.random.seed(seed)
            return "", {}

        async def step(self, command):
            return await asyncio.to_thread(roll), 0.0, False, False, {}

    with vecrt.AsyncVectorEnv([Rolling] * 3, num_workers=1) as envs:
        envs.reset(seed=0)
        rolls = envs.step([""] * 3)[0]
    assert rolls == tuple((random.Random(n).random(), np.random.RandomState(n).random()) for n in range(3))


def test_async_envs_in_folders_of_their_own_may_not_hand_calls_to_threads(tmp_path):
    class Moving(AsyncShell):
        async def reset(self, seed=None):
            (tmp_path / str(seed)).mkdir()
            os.chdir(tmp_path / str(seed))
            return "", {}

        async def step(self, command):
            return await asyncio.to_thread(os.getcwd), 0.0, False, False, {}

    with vecrt.AsyncVectorEnv([Moving] * 2, num_workers=1) as envs:
        envs.reset(seed=0)
        with pytest.raises(RuntimeError, match="could see the folder of another env"):
            envs.step(["", ""])


def test_an_exception_keeps_its_type_and_what_can_be_pickled_of_it():
    class Refused(Exception):
        def __init__(self, status):
            self.status = status
            self.connection = threading.Lock()

    class Failing(AsyncShell):
        async def step(self, command):
            raise ExceptionGroup("tools", [KeyError("search")]) if command == "group" else Refused(429)

    with vecrt.AsyncVectorEnv([Failing]) as envs:
        envs.reset()
        with pytest.raises(ExceptionGroup) as group:
            envs.step(["group"])
        envs.reset()
        with pytest.raises(Exception) as refused:
            envs.step(["request"])
    assert group.value.exceptions[0].args == ("search",)
    assert type(refused.value).__name__ == "Refused"
    assert refused.value.status == 429


def test_a_dict_is_no_batch_of_actions():
    with vecrt.AsyncVectorEnv([Shell] * 2) as envs:
        envs.reset()
        with pytest.raises(TypeError, match="a list with one action for each env"):
            envs.step({"role": "user", "content": "hello"})


def test_an_async_wrapper_around_a_plain_one_around_an_async_env_is_explained():
    class Judge(gymnasium.Wrapper):
        async def step(self, action):
            return await self.env.step(action)

    with vecrt.AsyncVectorEnv([lambda: Judge(gymnasium.wrappers.TimeLimit(Awaited(Counter()), 5))]) as envs:
        envs.reset()
        with pytest.raises(TypeError, match="give it async methods"):
            envs.step([0])


def test_a_text_policy_gets_no_none_for_an_env_that_has_failed():
    class Quiz(Shell):
        def reset(self, seed=None):
            self.fails, self.turns = seed == 0, 0
            return "question", {}

        def step(self, answer):
            if self.fails:
                raise ValueError("no")
            self.turns += 1
            return "question", 1.0, self.turns == 3, False, {}

    with vecrt.AsyncVectorEnv([Quiz] * 2) as envs:
        episodes = vecrt.run_episodes(
            envs, lambda texts: [text.upper() for text in texts], [(0, None), (1, None)], on_error="record"
        )
    assert [episode.total_reward for episode in episodes] == [0, 3]
