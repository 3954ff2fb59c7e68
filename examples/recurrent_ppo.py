"""Recurrent PPO in plain torch, on `rollout`. In POPGym's RepeatPrevious it names an earlier card.

Random play returns -0.5, and so does any policy without memory. The best return is 1.

    python examples/recurrent_ppo.py [UPDATES]
"""

import sys

import numpy as np
import torch
from popgym.envs.repeat_previous import RepeatPreviousEasy
from torch import nn
from torch.distributions import Categorical

import vecrt

UPDATES = int(sys.argv[1]) if len(sys.argv) > 1 else 100
NUM_ENVS, STEPS, EPOCHS, MINIBATCHES, HIDDEN = 64, 16, 4, 4, 64
GAMMA, GAE_LAMBDA, CLIP, LEARNING_RATE = 0.5, 0.8, 0.2, 3e-3


class Agent(nn.Module, vecrt.Policy):
    def __init__(self, cards):
        super().__init__()
        self.embedding = nn.Embedding(cards, HIDDEN)
        self.memory = nn.GRUCell(HIDDEN, HIDDEN)
        self.actor = nn.Linear(HIDDEN, cards)
        self.critic = nn.Linear(HIDDEN, 1)

    def initial_state(self):
        return torch.zeros(HIDDEN)

    @torch.no_grad()
    def act(self, observations, context):
        state = self.memory(self.embedding(observations), context.state)
        distribution = Categorical(logits=self.actor(state))
        actions = distribution.sample()
        extras = {"log_probs": distribution.log_prob(actions), "states": state}
        return vecrt.Decision(actions, state=state, extras=extras)

    def replay(self, observations, starts, state):
        """The states of (T, n) steps again, this time with gradients."""
        states = []
        for inputs, is_start in zip(self.embedding(observations), starts):
            state = self.memory(inputs, torch.where(is_start[:, None], 0.0, state))
            states.append(state)
        return torch.stack(states)


@torch.no_grad()
def values_of(agent, rollout):
    """One value for each row of `rollout.observations`, each with the memory that led to it."""
    before = torch.zeros(len(rollout.observations), HIDDEN)
    before[rollout.next_rows] = rollout.extras["states"]
    states = agent.memory(agent.embedding(rollout.observations), before)
    states[: STEPS * NUM_ENVS] = rollout.extras["states"].flatten(0, 1)
    return agent.critic(states).squeeze(1)


def learn(agent, optimizer, rollout):
    values = values_of(agent, rollout)
    advantages = rollout.advantages(values, GAMMA, GAE_LAMBDA)
    returns = advantages + values[: STEPS * NUM_ENVS].view(STEPS, NUM_ENVS)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    observations = rollout.observations[: STEPS * NUM_ENVS].view(STEPS, NUM_ENVS)
    for _ in range(EPOCHS):
        for rows in torch.randperm(NUM_ENVS).chunk(MINIBATCHES):
            states = agent.replay(observations[:, rows], rollout.starts[:, rows], rollout.first_state[rows])
            distribution = Categorical(logits=agent.actor(states))
            log_probs = distribution.log_prob(rollout.actions[:, rows])
            ratios = (log_probs - rollout.extras["log_probs"][:, rows]).exp()
            gains = torch.min(
                ratios * advantages[:, rows], ratios.clamp(1 - CLIP, 1 + CLIP) * advantages[:, rows]
            )
            errors = (agent.critic(states).squeeze(2) - returns[:, rows]) ** 2
            losses = 0.5 * errors - gains - 0.01 * distribution.entropy()
            optimizer.zero_grad()
            losses[rollout.valid[:, rows]].mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


torch.manual_seed(0)
torch.set_num_threads(1)  # The network is too small to gain from more.
with vecrt.AsyncVectorEnv([RepeatPreviousEasy] * NUM_ENVS, autoreset_mode="SameStep", device="cpu") as envs:
    agent = Agent(int(envs.single_action_space.n))
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE)
    envs.reset(seed=0)
    episode_returns = []
    for _ in range(UPDATES):
        rollout = envs.rollout(agent, STEPS)
        episode_returns.extend(rollout.episode_returns)
        learn(agent, optimizer, rollout)
print(
    f"at first {np.mean(episode_returns[:NUM_ENVS]):.2f}, at last {np.mean(episode_returns[-NUM_ENVS:]):.2f}"
)
