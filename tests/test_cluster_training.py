"""Training on a real Ray cluster of two nodes."""

import contextlib
import copy
import csv
import dataclasses
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import ray
import torch

from tests.checks import ROOT, extra, slow
from vecrt import learning
from vecrt.cluster import local_cluster, train
from vecrt.cluster.collectors import RayCollectors
from vecrt.cluster.placement import Needs
from vecrt.cluster.training import GradientTrainer
from vecrt.learning.runs.tasks import Tasks
from vecrt.learning.runs.trainers import Job, LaggingTrainer, LocalTrainer
from vecrt.vector.registry import factory_for


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with local_cluster(nodes=2, dashboard=True) as cluster:
        yield cluster


def job(**algorithm):
    network = learning.NetworkParameters(batch_size=64, max_grad_norm=0.05)
    parameters = learning.AgentParameters(
        algorithm=learning.PPOParameters(rollout_steps=16, **algorithm), network_wrappers={"main": network}
    )
    return Job(
        tasks=Tasks([factory_for("CartPole-v1", (), {})]),
        architecture=learning.TorchArchitecture,
        parameters=parameters,
        num_envs=4,
    )


@extra
def test_two_actors_gradients_equal_one_learners_on_the_joined_batch():
    shared = job(epochs=1)
    with contextlib.closing(GradientTrainer(shared, RayCollectors(shared, Needs(2), 0))) as trainer:
        streams = trainer._collectors.gather(trainer._collectors.ask([0, 1], "__getattribute__", "stream"))
        before = trainer.agent.get_policy()
        applied, apply = [], trainer.agent.network.apply_gradients
        trainer.agent.network.apply_gradients = lambda *args: (applied.append(args), apply(*args))
        losses = trainer.update().losses
    # The same envs and seeds as each actor had, in this process.
    half = dataclasses.replace(shared, num_envs=2, vector_kwargs={"num_workers": 0})
    parts = []
    for index in range(2):
        with contextlib.closing(LocalTrainer(half, streams[index])) as local:
            local.agent.set_policy(before)
            parts.append(local.collect()[0])
    single, whole = local.agent, []
    single.network.train_on_stored = lambda *batch: (
        whole.append(single.network.accumulate_gradients(*batch)) or whole[-1]
    )
    expected = single.learn(parts)
    ((gradients, scaler),) = applied
    assert scaler < 1 and len(whole) == 1
    for actual, wanted in zip(gradients, single.network.accumulated_gradients, strict=True):
        np.testing.assert_allclose(actual * scaler, wanted, atol=1e-6)
    assert losses == pytest.approx(expected, abs=1e-5)
    for name, moments in single.normalizer.moments.items():
        np.testing.assert_allclose(trainer.agent.normalizer.moments[name].mean, moments.mean)


@slow
def test_a_callback_reaches_the_envs_on_actors_and_wrappers_keep_their_moments(tmp_path):
    seen = []

    def callback(run):
        run.envs.set_attr("gravity", [1.0, 2.0, 3.0, 4.0])
        seen.append(run.envs.get_attr("gravity"))

    settings = {"steps": 200, "num_envs": 4, "hyperparameters": {"rollout_steps": 16, "epochs": 1}}
    train(
        "CartPole-v1",
        tmp_path,
        num_actors=2,
        wrappers=["NormalizeObservation"],
        callbacks=[callback],
        **settings,
    )
    assert seen[-1] == (1.0, 2.0, 3.0, 4.0)
    assert learning.load_env(tmp_path).get_wrapper_attr("obs_rms").count > 16


@slow
def test_the_envs_of_a_lost_actor_keep_their_places_and_get_their_attributes_again():
    with contextlib.closing(RayCollectors(job(), Needs(2), max_restarts=1)) as collectors:
        envs = collectors.resting_envs()
        envs.set_attr("gravity", [1.0, 2.0, 3.0, 4.0])
        os.kill(envs.apply(lambda env: os.getpid(), indices=[0])[0], signal.SIGKILL)
        assert envs.get_attr("gravity") == (None, None, 3.0, 4.0)
        envs.set_attr("gravity", [30.0, 20.0], indices=[2, 1])
        while len(collectors.ready()) < 2:
            time.sleep(0.05)
        assert envs.get_attr("gravity") == (1.0, 20.0, 30.0, 4.0)


@slow
def test_buffers_reach_the_global_copy_in_the_gradient_mode():
    class Normed(learning.TorchArchitecture):
        def build_encoder(self):
            return torch.nn.BatchNorm1d(4)

    shared = dataclasses.replace(job(epochs=3, normalize_observations=False), architecture=Normed)
    with contextlib.closing(GradientTrainer(shared, RayCollectors(shared, Needs(1), 0))) as trainer:
        trainer.update()
    (norm,) = [each for each in trainer.agent.network.model.modules() if hasattr(each, "running_var")]
    assert norm.num_batches_tracked == 3
    # Three steps leave 0.9 ** 3 of the first variance, 1. The cart and the pole move little in 16 steps.
    assert norm.running_var[[0, 2]].tolist() == pytest.approx([0.729, 0.729], abs=0.01)


@slow
@pytest.mark.parametrize(("max_lag", "ages"), [(0, [0] * 5), (2, [0, 1, 2, 2, 2])])
def test_a_rollouts_weights_are_at_most_max_lag_updates_old(max_lag, ages):
    shared, versions, found = job(epochs=1, normalize_observations=False), [], []
    with contextlib.closing(LaggingTrainer(shared, RayCollectors(shared, Needs(1), 0), max_lag)) as trainer:
        for _ in ages:
            versions.insert(0, copy.deepcopy(trainer.agent.network.model))
            samples = trainer.update().collected[0].experience.samples
            observations, targets = samples.observations[samples.rows], samples.targets
            values = [model(torch.tensor(observations))["values"].detach().numpy() for model in versions]
            found += np.flatnonzero(
                [np.allclose(x, targets.returns - targets.advantages, atol=1e-5) for x in values]
            ).tolist()
    assert found == ages


@slow
@pytest.mark.parametrize("mode", ["rollouts", "gradients"])
def test_memory_evaluation_and_infos_work_on_actors(mode, tmp_path):
    settings = {"memory": "lstm", "epochs": 1, "rollout_steps": 32}
    train(
        "CartPole-v1",
        tmp_path,
        mode=mode,
        num_actors=1,
        steps=500,
        hyperparameters=settings,
        eval_every=400,
        wrappers=["RecordEpisodeStatistics"],
    )
    with open(tmp_path / "metrics.csv") as file:
        last = list(csv.DictReader(file))[-1]
    assert last["env_return"] == last["mean_return"] and float(last["eval/mean_return"]) > 5


@slow
def test_the_gradient_mode_learns(tmp_path):
    train("CartPole-v1", tmp_path, mode="gradients", steps=8000, hyperparameters={"epochs": 5})
    assert learning.evaluate(tmp_path, 16, num_workers=0)["mean_return"] > 150


@slow
def test_a_job_runs_to_its_end(cluster, tmp_path):
    command = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", cluster.dashboard_url]
    command += ["--working-dir", ROOT / "workers", "--", sys.executable, "job.py", "CartPole-v1"]
    command += ["--algo", "dqn", "--steps", "8000", "--num-actors", "1", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "succeeded" in done.stdout, done.stdout + done.stderr
    assert learning.evaluate(tmp_path, 16, num_workers=0)["mean_return"] > 60


@slow
def test_a_step_timeout_in_an_actor_is_survived(tmp_path, caplog):
    def make():
        def hang_once(reward):
            if not (tmp_path / "hung").exists():
                (tmp_path / "hung").touch()
                time.sleep(100)
            return reward

        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), hang_once)

    train(make, tmp_path / "run", num_actors=1, steps=100, vector_kwargs={"step_timeout": 0.5})
    assert "hung past step_timeout" in caplog.text and (tmp_path / "run/metrics.csv").exists()


@slow
def test_training_goes_on_with_the_actors_that_are_left(cluster, tmp_path, monkeypatch, caplog):
    update, actors = LaggingTrainer.update, []

    def update_and_kill(self):
        if actors.count(2) == 2 and len(cluster.nodes) == 2:
            cluster.kill_node()
        result = update(self)
        actors.append(len(result.collected))
        return result

    monkeypatch.setattr(LaggingTrainer, "update", update_and_kill)
    train(lambda: gymnasium.make("CartPole-v1"), tmp_path, steps=10_000)
    assert actors[-1] == 1 and "was lost" in caplog.text and ray.is_initialized()
    with open(tmp_path / "metrics.csv") as file:
        assert int(list(csv.DictReader(file))[-1]["steps"]) >= 10_000
    assert learning.evaluate(tmp_path, 16, env="CartPole-v1", num_workers=0)["mean_return"] > 150
