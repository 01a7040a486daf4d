"""A single-file PPO in torch, in CleanRL's manner. The run stands in for its SummaryWriter."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import rollbook

ENV, STEPS = "CartPole-v1", 50_000
NUM_ENVS, ROLLOUT, GAMMA, LAMBDA = 4, 128, 0.99, 0.95

writer = rollbook.Run("runs/single_file_ppo", config={"env": ENV, "seed": 0})
writer.add_text("notes", "PPO with the clipped objective")
envs = gym.vector.SyncVectorEnv([lambda: gym.make(ENV)] * NUM_ENVS)
envs = writer.track(envs)


def network(outputs):
    inputs = envs.single_observation_space.shape[0]
    layers = [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(64, outputs))


torch.manual_seed(0)
actor, critic = network(envs.single_action_space.n), network(1)
weights = [*actor.parameters(), *critic.parameters()]
optimiser = torch.optim.Adam(weights, lr=1e-3)
obs, global_step = torch.tensor(envs.reset(seed=0)[0]), 0

while global_step < STEPS:
    rows = []
    with torch.no_grad():
        for _ in range(ROLLOUT):
            choices = torch.distributions.Categorical(logits=actor(obs))
            action = choices.sample()
            next_obs, reward, terminated, truncated, _ = envs.step(action.numpy())
            outcome = torch.tensor(np.stack([reward, terminated | truncated]), dtype=torch.float32)
            rows.append((obs, action, choices.log_prob(action), critic(obs)[:, 0], *outcome))
            obs, global_step = torch.tensor(next_obs), global_step + NUM_ENVS
        columns = zip(*rows, strict=True)
        seen, actions, old_log_probs, values, rewards, dones = map(torch.stack, columns)
        advantages, next_value, running = torch.zeros_like(values), critic(obs)[:, 0], 0
        for t in reversed(range(ROLLOUT)):
            going = GAMMA * (1 - dones[t])
            running = rewards[t] + going * (next_value + LAMBDA * running) - values[t]
            advantages[t], next_value = running, values[t]

    for _ in range(4):
        for batch in torch.randperm(ROLLOUT).chunk(4):
            choices = torch.distributions.Categorical(logits=actor(seen[batch]))
            log_probs = choices.log_prob(actions[batch])
            ratio, gain = (log_probs - old_log_probs[batch]).exp(), advantages[batch]
            gain = (gain - gain.mean()) / (gain.std() + 1e-8)
            policy_loss = -torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
            errors = critic(seen[batch])[..., 0] - (advantages + values)[batch]
            value_loss = errors.square().mean()
            optimiser.zero_grad()
            (policy_loss + value_loss / 2).backward()
            optimiser.step()
    writer.add_scalar("losses/value_loss", value_loss, global_step)

writer.close()
