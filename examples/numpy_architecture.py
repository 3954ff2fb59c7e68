"""`Architecture` without torch: a linear policy and value with hand-derived gradients, trained by PPO."""

import numpy as np

import vecrt
from vecrt.learning import (
    PPO,
    AgentParameters,
    Architecture,
    Collector,
    Losses,
    NetworkParameters,
    SpacesDefinition,
    check_architecture,
)


class Linear(Architecture):
    """For a flat Box and Discrete actions. The last column gives the value, the others the logits."""

    matrix = None

    def get_model(self):
        if self.matrix is None:
            self.matrix = np.zeros((self.spaces.observation.shape[0] + 1, self.spaces.action.n + 1))
            self.reset_accumulated_gradients()
        return self.get_weights()

    def predict(self, inputs):
        outputs = inputs @ self.matrix[:-1] + self.matrix[-1]
        return {"logits": outputs[:, :-1], "values": outputs[:, -1]}

    def accumulate_gradients(self, inputs, targets):
        outputs = self.predict(inputs)
        odds = np.exp(outputs["logits"] - outputs["logits"].max(axis=1, keepdims=True))
        probabilities = odds / odds.sum(axis=1, keepdims=True)
        chosen = np.eye(self.spaces.action.n)[targets.actions]
        ratios = (probabilities * chosen).sum(axis=1) / np.exp(targets.log_probs)
        clip, weight = self.variables["clip_range"], self.variables["value_coefficient"]
        gains, clipped = ratios * targets.advantages, ratios.clip(1 - clip, 1 + clip) * targets.advantages
        errors = outputs["values"] - targets.returns
        losses = {"policy_loss": -np.minimum(gains, clipped).mean(), "value_loss": (errors**2).mean()}

        by_logit = -(gains * (gains <= clipped))[:, None] * (chosen - probabilities)
        by_output = np.column_stack([by_logit, 2 * weight * errors]) / len(inputs)
        gradient = np.vstack([inputs.T @ by_output, by_output.sum(axis=0)])
        norm, limit = np.linalg.norm(gradient), self.network_parameters.max_grad_norm
        self.accumulated_gradients[0] += gradient * (limit / norm if limit and norm > limit else 1)
        return Losses(losses["policy_loss"] + weight * losses["value_loss"], losses, norm, {})

    def reset_accumulated_gradients(self):
        self.accumulated_gradients = [np.zeros_like(self.matrix)]

    def apply_gradients(self, gradients, scaler=1.0):
        self.matrix -= self.variables["learning_rate"] * scaler * gradients[0]

    def get_weights(self):
        return [self.matrix.copy()]

    def set_weights(self, weights, rate=1.0):
        self.matrix = weights[0].copy() if rate == 1 else rate * weights[0] + (1 - rate) * self.matrix


if __name__ == "__main__":
    parameters = AgentParameters(network_wrappers={"main": NetworkParameters(learning_rate=0.1)})
    check_architecture(Linear, parameters)
    with vecrt.make_vec("CartPole-v1", num_envs=8) as envs:
        agent = PPO(
            Linear, parameters, SpacesDefinition(envs.single_observation_space, envs.single_action_space)
        )
        collector = Collector(envs, seed=0)
        returns = []
        for update in range(25):
            agent.progress = update / 25
            experience = agent.collect(collector)
            agent.learn([experience])
            returns.extend(experience.episode_returns)
    print(f"mean return at first {np.mean(returns[:20]):.0f}, at last {np.mean(returns[-20:]):.0f}")
