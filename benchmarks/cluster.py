"""Throughput and training on a `local_cluster`."""

import contextlib
import functools
import itertools
import tempfile
import time
from unittest import mock

import numpy as np
import ray
from gymnasium import spaces

import vecrt
from benchmarks.report import Calls, compare, judge, run_parts, show, spread
from benchmarks.workloads import Replay, Sleeper, camera, cartpole, floats
from vecrt import learning
from vecrt.cli.timing import Stepper
from vecrt.cluster import RayVectorEnv, local_cluster
from vecrt.cluster.collectors import RayCollectors
from vecrt.cluster.placement import Needs
from vecrt.learning.runs.metrics import Metrics
from vecrt.learning.runs.tasks import Tasks
from vecrt.learning.runs.trainers import Job, LaggingTrainer, LocalTrainer

_ONE_EACH = 16  # Each actor is a process, so 256 would measure the lack of memory and cores.
_STEPS = 60_000
_WAYS = {"direct": {}, "clear": {"encrypt": False}, "calls": {"direct": False}}


@ray.remote(num_cpus=0)
class _OneEnv:
    def __init__(self) -> None:
        self._env = cartpole()
        self._env.reset()

    def step(self, action: int) -> tuple:
        result = self._env.step(action)
        if result[2] or result[3]:
            self._env.reset()
        return result


class _Located(Sleeper):
    def __init__(self) -> None:
        super().__init__(0.005)

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()


class Trivial(learning.Architecture):
    """A uniform policy that learns nothing, so that only the rollouts are timed."""

    accumulated_gradients = ()

    def get_model(self):
        return []

    get_weights = get_model

    def predict(self, inputs):
        return {"logits": np.zeros((len(inputs), 2), np.float32), "values": np.zeros(len(inputs), np.float32)}

    def accumulate_gradients(self, inputs, targets):
        return learning.Losses(0.0, {}, 0.0, {})

    def reset_accumulated_gradients(self):
        pass

    def apply_gradients(self, gradients, scaler=1.0):
        pass

    def set_weights(self, weights, rate=1.0):
        pass


def lockstep() -> None:
    def actor_per_env() -> Calls:
        actors = [_OneEnv.remote() for _ in range(_ONE_EACH)]
        ray.get([actor.step.remote(0) for actor in actors])
        return Calls(lambda: ray.get([actor.step.remote(0) for actor in actors]), len(actors))

    with local_cluster(2):
        rates = compare(
            {"2 actors": lambda: Stepper(RayVectorEnv([cartpole] * 256, 2)), "actor per env": actor_per_env}
        )
    judge("CartPole x 256 on 2 actors / an actor per env", rates["2 actors"], rates["actor per env"], 30)
    show(rates)


def _trivial_job(num_envs: int) -> Job:
    parameters = learning.AgentParameters(
        algorithm=learning.PPOParameters(rollout_steps=64, epochs=1),
        network_wrappers={"main": learning.NetworkParameters(batch_size=num_envs * 64)},
    )
    return Job(tasks=Tasks([cartpole]), architecture=Trivial, parameters=parameters, num_envs=num_envs)


def rollouts() -> None:
    job = _trivial_job(256)

    def local() -> Calls:
        trainer = LocalTrainer(job)
        return Calls(trainer.update, 256 * 64, trainer.close)

    def on_ray() -> Calls:
        # With no lag, no rollout is collected outside the timed span, or during the other runner's.
        trainer = LaggingTrainer(job, RayCollectors(job, Needs(2), 0), max_lag=0)
        return Calls(trainer.update, 256 * 64, trainer.close)

    with local_cluster(2):
        rates = compare({"Ray": on_ray, "local": local}, rounds=11, seconds=1)
    judge("Rollouts of CartPole x 256, trivial policy: Ray / local", rates["Ray"], rates["local"], 0.7)
    show(rates)


def nodes() -> None:
    """Half a CPU for each actor lets both vector envs stand at once. Their envs sleep, and use no core."""

    def build(count: int) -> Stepper:
        envs = RayVectorEnv([_Located] * 8 * count, count, cpus_per_actor=0.5)
        assert len(set(envs.call("node"))) == count, "two actors share a node"
        return Stepper(envs)

    with local_cluster(4):
        rates = compare({"4 nodes": lambda: build(4), "1 node": lambda: build(1)}, 9, 0.5)
    ideal = [4 * rate for rate in rates["1 node"]]
    judge("8 envs a node that sleep 5 ms: 4 nodes / 4 x 1 node", rates["4 nodes"], ideal, 0.9)
    show(rates)


def direct() -> None:
    """A quarter of a CPU for each actor lets all the vector envs stand at once."""

    def build(factories, where: str) -> Stepper:
        if where == "local":
            return Stepper(vecrt.AsyncVectorEnv(factories, num_workers=2))  # One for each actor.
        return Stepper(RayVectorEnv(factories, 2, cpus_per_actor=0.25, **_WAYS[where]))

    with local_cluster(2):
        for label, factories in (("CartPole x 64", [cartpole] * 64), ("Camera x 8", [camera] * 8)):
            builders = {where: functools.partial(build, factories, where) for where in ("local", *_WAYS)}
            rates = compare(builders, rounds=11)
            is_small = factories[0] is cartpole
            judge(
                f"{label} on 2 actors: direct / local",
                rates["direct"],
                rates["local"],
                0.5 if is_small else None,
            )
            judge(f"{label}: direct / Ray calls", rates["direct"], rates["calls"], 3 if is_small else 2)
            judge(f"{label}: direct / encrypt=False", rates["direct"], rates["clear"])
            show(rates)


def costs() -> None:
    """The driver's CPU time, with Ray's and ZeroMQ's threads, for the estimates in the docs."""
    spaces_by_name = {"tiny": floats(4), "1 MB": spaces.Box(0, 255, (10**6,), np.uint8)}
    with local_cluster(4):
        for (label, space), way in itertools.product(spaces_by_name.items(), _WAYS):
            runner = Stepper(RayVectorEnv([functools.partial(Replay, space)] * 4, 4, **_WAYS[way]))
            runner.run(0.5)
            cpu, start = time.process_time(), time.perf_counter()
            messages = runner.run(2) * (time.perf_counter() - start)
            each = (time.process_time() - cpu) / messages
            print(f"4 x {label}, {way}: CPU {each * 1e3:.3f} ms for an actor's step")
            runner.close()


def driver() -> None:
    """The driver's CPU time for an actor's training rollout of 64 envs and 64 steps. It learns nothing."""
    job = _trivial_job(128)
    with local_cluster(2), contextlib.closing(RayCollectors(job, Needs(2), 0)) as collectors:
        behaviour = job.make_agent(collectors.survey).get_policy()
        found = []
        for _ in range(6):
            cpu = time.process_time()
            rollouts = sum(len(collectors.finish(collectors.begin(behaviour))) for _ in range(10))
            found.append(1e3 * (time.process_time() - cpu) / rollouts)
    # The target is a third of what the same loop takes at commit 9d9a290.
    print(f"The driver's CPU time for an actor's rollout: {spread(found[1:])} ms")


def returns() -> None:
    for mode, kills in itertools.product(("rollouts", "gradients"), (False, True)):
        with local_cluster(2) as cluster, tempfile.TemporaryDirectory() as out:
            with _killing_midway(cluster) if kills else contextlib.nullcontext():
                vecrt.cluster.train("CartPole-v1", out, mode=mode, steps=_STEPS)
            score = learning.evaluate(out)["mean_return"]
            print(f"PPO on CartPole, {mode}, {len(cluster.nodes)} of 2 nodes left: {score:.1f}; target 475")


def _killing_midway(cluster: vecrt.cluster.LocalCluster) -> contextlib.AbstractContextManager:
    add = Metrics.add

    def add_and_kill(metrics: Metrics, update) -> None:
        add(metrics, update)
        if metrics.steps > _STEPS / 2 and len(cluster.nodes) == 2:
            cluster.kill_node()

    return mock.patch.object(Metrics, "add", add_and_kill)


if __name__ == "__main__":
    run_parts(__doc__, lockstep, direct, rollouts, nodes, costs, driver, returns)
