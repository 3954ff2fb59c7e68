"""A Ray Tune sweep whose trials each train on an actor of their own. It needs `pip install 'ray[tune]'`."""

import os
import tempfile

from ray import tune

import vecrt


def trial(config):
    out = os.path.abspath("run")  # Tune gives each trial a working folder.
    vecrt.cluster.train("CartPole-v1", out, steps=4000, num_actors=1, hyperparameters=config)
    tune.report({"score": vecrt.learning.evaluate(out, 16, num_workers=0)["mean_return"]})


if __name__ == "__main__":
    # On a real cluster, call ray.init(address) instead, and give `storage_path` a shared folder.
    with vecrt.cluster.local_cluster(nodes=2, cpus_per_node=2), tempfile.TemporaryDirectory() as folder:
        results = tune.Tuner(
            tune.with_resources(trial, tune.PlacementGroupFactory(vecrt.cluster.bundles(num_actors=1))),
            param_space={"learning_rate": tune.grid_search([1e-6, 1e-3])},
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        print(
            f"{len(results)} trials, {results.num_errors} errors; best:",
            results.get_best_result("score", "max").config,
        )
