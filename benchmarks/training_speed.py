"""The learners' steps per second beside Stable-Baselines3's, with equal networks and updates."""

import functools
import tempfile
import time
from collections.abc import Callable

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import vecrt
from benchmarks.report import Calls, compare, faster, judge, run_parts, show
from vecrt import learning
from vecrt.learning.runs.names import load_wrapper
from vecrt.vector.registry import factory_for

ENVS, THREADS = 8, torch.get_num_threads()
PLAIN = {"anneal": False, "normalize_observations": False}
VECTOR_ENVS = {
    "DummyVecEnv": DummyVecEnv,
    "SubprocVecEnv": functools.partial(SubprocVecEnv, start_method="fork"),
}


def env_of(env_id: str) -> Callable:
    if env_id != "Pong":
        return factory_for(env_id, [], {})
    wrappers = ["AtariPreprocessing", "FrameStackObservation(stack_size=4)"]
    return factory_for("ale_py:ALE/Pong-v5", list(map(load_wrapper, wrappers)), {"frameskip": 1})


def ours(env_id: str, steps: int, algo: str, hyperparameters: dict) -> float:
    """Transitions per second by the run's own clock, which starts once the envs and the network are built."""
    with tempfile.TemporaryDirectory() as out:
        learning.train(
            env_of(env_id), out, algo=algo, steps=steps, num_envs=ENVS, hyperparameters=hyperparameters
        )
        with open(f"{out}/metrics.csv") as file:
            steps, seconds, *_ = file.readlines()[-1].split(",")
    return float(steps) / float(seconds)


def theirs(env_id: str, steps: int, make_model: Callable, kind: type, device: str) -> float:
    envs = kind([env_of(env_id)] * ENVS)
    model = make_model(env=envs, device=device)
    start = time.perf_counter()
    model.learn(steps)
    elapsed = time.perf_counter() - start
    envs.close()
    return model.num_timesteps / elapsed


def _race(
    env_id: str, steps: int, algo: str, own: dict, make_model: Callable, target: float, device: str
) -> None:
    if device != "cpu":
        steps *= 10  # Starting CUDA and its libraries takes seconds.
    runners = {"vecrt": functools.partial(ours, env_id, steps, algo, PLAIN | own | {"device": device})}
    runners |= {
        name: functools.partial(theirs, env_id, steps, make_model, kind, device)
        for name, kind in VECTOR_ENVS.items()
    }
    rounds = [[run() for run in runners.values()] for _ in range(3)]
    rates = dict(zip(runners, map(list, zip(*rounds))))
    judge(f"{algo.upper()} on {env_id}: vecrt / SB3", rates["vecrt"], faster(rates, *VECTOR_ENVS), target)
    show(rates)


def ppo(device: str) -> None:
    """SB3's defaults: two separate 64 x 64 tanh networks."""
    torch.set_num_threads(1)  # What `train` does for small networks, so SB3 gets it too.
    shared = {"batch_size": 64, "learning_rate": 3e-4}
    own = {"rollout_steps": 256, "normalize_rewards": False, **shared}
    for env_id, target in (("CartPole-v1", 2.2), ("Hopper-v5", 1.7)):
        _race(
            env_id,
            8192,
            "ppo",
            own,
            functools.partial(PPO, "MlpPolicy", n_steps=256, **shared),
            target,
            device,
        )


def pong(device: str) -> None:
    """The network of Mnih et al., and 4 epochs in batches of 256."""
    torch.set_num_threads(THREADS)
    shared = {"batch_size": 256, "learning_rate": 2.5e-4, "clip_range": 0.1}
    model = functools.partial(PPO, "CnnPolicy", n_steps=128, n_epochs=4, **shared)
    own = {"epochs": 4, "hidden_sizes": [], "normalize_rewards": False, **shared}
    _race("Pong", 1024, "ppo", own, model, 1.3 if device == "cpu" else 3, device)


def recurrent(device: str) -> None:
    """One LSTM of 64 before two 64 x 64 networks, and 10 epochs in batches of 128."""
    from sb3_contrib import RecurrentPPO

    torch.set_num_threads(1)
    network = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
    model = functools.partial(RecurrentPPO, "MlpLstmPolicy", learning_rate=1e-3, policy_kwargs=network)
    own = {"memory": "lstm", "normalize_rewards": False}
    _race("popgym:popgym-PositionOnlyCartPoleEasy-v0", 4096, "ppo", own, model, 2, device)


def sac(device: str) -> None:
    """Three 256 x 256 networks, and one gradient step on 256 transitions for each env step."""
    torch.set_num_threads(THREADS)
    shared = {"learning_starts": 32, "learning_rate": 3e-4}
    model = functools.partial(SAC, "MlpPolicy", train_freq=4, gradient_steps=-1, **shared)
    _race("HalfCheetah-v5", 320, "sac", shared, model, 1.2 if device == "cpu" else 5, device)


def _agent(kind: type, envs: vecrt.AsyncVectorEnv, device: str, **algorithm: int) -> learning.Agent:
    networks = {"main": learning.NetworkParameters(device=device)}
    parameters = learning.AgentParameters(
        algorithm=kind.parameters_class(**algorithm), network_wrappers=networks
    )
    spaces = learning.SpacesDefinition(envs.single_observation_space, envs.single_action_space)
    return kind(learning.TorchArchitecture, parameters, spaces)


def _collecting(env_id: str, device: str, is_bare: bool) -> Calls:
    envs = vecrt.AsyncVectorEnv([env_of(env_id)] * ENVS)
    agent, collector = _agent(learning.PPO, envs, device), learning.Collector(envs, seed=0)
    agent.normalizer.merge(agent.collect(collector).moments)  # As after the first update.
    if not is_bare:
        return Calls(functools.partial(agent.collect, collector), 128 * ENVS, envs.close)
    actions = [envs.action_space.sample() for _ in range(128)]

    def steps_and_forward_passes() -> None:
        for batch in actions:
            agent.network.predict(envs.step(batch)[0])

    return Calls(steps_and_forward_passes, 128 * ENVS, envs.close)


def collect(device: str) -> None:
    for env_id, threads in (("CartPole-v1", 1), ("Hopper-v5", 1), ("Pong", THREADS)):
        torch.set_num_threads(threads)
        build = functools.partial(_collecting, env_id, device)
        rates = compare(
            {"bare": functools.partial(build, True), "collect": functools.partial(build, False)}, 7
        )
        judge(
            f"{env_id}: the time of collect / of steps and forward passes",
            rates["bare"],
            rates["collect"],
            1.15,
            most=True,
        )
        show(rates)


def replay(device: str) -> None:
    """The bytes of a buffer that has been filled and has wrapped around."""
    size = 4000
    with vecrt.AsyncVectorEnv([env_of("Pong")] * ENVS) as envs:
        agent = _agent(learning.DQN, envs, device, buffer_size=size)
        collector = learning.Collector(envs, seed=0)
        while agent.replay.added < 2 * size:
            agent.replay.add(agent.collect(collector).samples)
    gigabytes = agent.replay.nbytes / size * 1e6 / 1e9
    verdict = "met" if gigabytes < 8 else "MISSED"
    print(f"GB for a million steps of Pong: {gigabytes:.2f}; target under 8: {verdict}")


if __name__ == "__main__":
    run_parts(__doc__, ppo, pong, recurrent, sac, collect, replay, device="cpu")
