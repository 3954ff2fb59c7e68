"""PPO with a loss of your own: the features must also be enough to rebuild the observation.

python examples/auxiliary_loss.py
"""

import tempfile

from torch import nn

from vecrt import learning


class Rebuilding(learning.TorchArchitecture):
    def build_encoder(self):
        return nn.Sequential(nn.Linear(4, 32), nn.Tanh())

    def build_model(self):
        model = super().build_model()
        model.decoder = nn.Linear(model.feature_size, 4)
        return model

    def loss(self, outputs, targets):
        total, parts = super().loss(outputs, targets)
        error = nn.functional.mse_loss(self.model.decoder(outputs["features"]), outputs["observations"])
        return total + 0.5 * error, parts | {"rebuilding_loss": error}


if __name__ == "__main__":
    errors = []
    with tempfile.TemporaryDirectory() as out:
        learning.train(
            "CartPole-v1",
            out,
            steps=5000,
            architecture=Rebuilding,
            callbacks=[lambda run: errors.append(run.metrics["train/rebuilding_loss"])],
        )
    print(f"the error fell from {errors[0]:.2f} to {errors[-1]:.2f}")
