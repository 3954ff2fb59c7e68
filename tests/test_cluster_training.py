"""Training on a real Ray cluster of two nodes."""

import contextlib
import csv
import dataclasses
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import ray
import torch

from tests.checks import ROOT
from vecrt import learning
from vecrt.cluster import local_cluster, train
from vecrt.cluster.crew import Crew
from vecrt.cluster.placement import Needs
from vecrt.cluster.training import GradientTrainer, RolloutTrainer
from vecrt.learning.runs.trainers import Job, LocalTrainer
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
    return Job(factory_for("CartPole-v1", (), {}), learning.TorchArchitecture, parameters, 4, {}, 0)


def test_two_actors_gradients_equal_one_learners_on_the_joined_batch():
    shared = job(epochs=1)
    with contextlib.closing(GradientTrainer(shared, Crew(shared, Needs(2), 0))) as trainer:
        while len(trainer._crew.ready()) < 2:
            pass
        before = trainer.agent._snapshot()
        applied, apply = [], trainer.agent.network.apply_gradients
        trainer.agent.network.apply_gradients = lambda *args: (applied.append(args), apply(*args))
        experiences, losses = trainer.update()
    # The same envs and seeds as each actor had, in this process.
    half = dataclasses.replace(shared, num_envs=2, vector_kwargs={"num_workers": 0})
    parts = []
    for index in range(2):
        with contextlib.closing(LocalTrainer(half, (index, 0))) as local:
            local.agent._follow(before)
            parts.append(local.agent.collect(local.collector))
    single, whole = local.agent, []
    single.network.train_on_batch = lambda *batch: (
        whole.append(single.network.accumulate_gradients(*batch)) or whole[-1]
    )
    expected = single.learn(parts)
    ((gradients, scaler),) = applied
    assert scaler < 1 and len(whole) == 1
    for actual, wanted in zip(gradients, single.network.accumulated_gradients, strict=True):
        np.testing.assert_allclose(actual * scaler, wanted, atol=1e-6)
    assert losses == pytest.approx(expected, abs=1e-5)
    for name, moments in single._normalizer.moments.items():
        np.testing.assert_allclose(trainer.agent._normalizer.moments[name].mean, moments.mean)


def test_buffers_reach_the_global_copy_in_the_gradient_mode():
    class Normed(learning.TorchArchitecture):
        def build_encoder(self):
            return torch.nn.BatchNorm1d(4)

    shared = dataclasses.replace(job(epochs=3), architecture=Normed)
    with contextlib.closing(GradientTrainer(shared, Crew(shared, Needs(1), 0))) as trainer:
        trainer.update()
    (norm,) = [each for each in trainer.agent.network.model.modules() if hasattr(each, "running_var")]
    assert norm.num_batches_tracked == 3 and (norm.running_var != 1).all()


def test_the_lag_is_bounded():
    shared = job(epochs=1)
    with contextlib.closing(RolloutTrainer(shared, Crew(shared, Needs(1), 0), max_lag=2)) as trainer:
        for _ in range(4):
            assert len(trainer.update()[0]) == 1 and len(trainer._rounds) == 2


def test_the_gradient_mode_learns(tmp_path):
    train("CartPole-v1", tmp_path, mode="gradients", steps=8000, hyperparameters={"epochs": 5})
    assert learning.evaluate(tmp_path, 16, num_workers=0)["mean_return"] > 150


def test_a_job_runs_to_its_end(cluster, tmp_path):
    command = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", cluster.dashboard_url]
    command += ["--working-dir", ROOT / "workers", "--", sys.executable, "job.py", "CartPole-v1"]
    command += ["--algo", "dqn", "--steps", "1500", "--num-actors", "1", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "succeeded" in done.stdout, done.stdout + done.stderr
    assert learning.evaluate(tmp_path, 2, num_workers=0)["mean_return"] > 0


def test_training_goes_on_with_the_actors_that_are_left(cluster, tmp_path, monkeypatch, caplog):
    update, actors = RolloutTrainer.update, []

    def update_and_kill(self):
        if actors.count(2) == 2 and len(cluster.nodes) == 2:
            cluster.kill_node()
        experiences, losses = update(self)
        actors.append(len(experiences))
        return experiences, losses

    monkeypatch.setattr(RolloutTrainer, "update", update_and_kill)
    train(lambda: gymnasium.make("CartPole-v1"), tmp_path, steps=10_000)
    assert actors[-1] == 1 and "was lost" in caplog.text and ray.is_initialized()
    with open(tmp_path / "metrics.csv") as file:
        assert int(list(csv.DictReader(file))[-1]["steps"]) >= 10_000
    assert learning.evaluate(tmp_path, 16, env="CartPole-v1", num_workers=0)["mean_return"] > 150
