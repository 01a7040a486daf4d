"""A single-file policy gradient that can be killed at any moment. Run it again to resume it."""

from pathlib import Path

import gymnasium as gym
import torch

import rollbook

ENV, STEPS = "CartPole-v1", 50_000
NUM_ENVS, ROLLOUT, GAMMA, SAVE_EVERY = 4, 64, 0.95, 5

folder = Path("runs/single_file_resuming")
checkpoint = folder / "checkpoint.pt"
saved = torch.load(checkpoint, weights_only=True) if checkpoint.exists() else None
# "restart" starts the run, also after a kill that came before the first checkpoint.
writer = rollbook.Run(folder, {"env": ENV, "seed": 0}, resume=saved["run"] if saved else "restart")
envs = writer.track(gym.vector.SyncVectorEnv([lambda: gym.make(ENV)] * NUM_ENVS))

first = writer.iterations
torch.manual_seed(first)
actor = torch.nn.Linear(envs.single_observation_space.shape[0], envs.single_action_space.n)
optimiser = torch.optim.Adam(actor.parameters(), lr=3e-2)
if saved:
    actor.load_state_dict(saved["actor"])
    optimiser.load_state_dict(saved["optimiser"])

# A new seed, so that a resumed run does not start the same episodes again.
obs, _ = envs.reset(seed=writer.step)
iterations = STEPS // (NUM_ENVS * ROLLOUT)
for iteration in range(first, iterations):
    log_probs, outcomes = [], []
    for _ in range(ROLLOUT):
        choices = torch.distributions.Categorical(logits=actor(torch.tensor(obs)))
        action = choices.sample()
        obs, reward, terminated, truncated, _ = envs.step(action.numpy())
        log_probs.append(choices.log_prob(action))
        outcomes.append((torch.tensor(reward), torch.tensor(terminated | truncated)))
    returns, running = torch.zeros(ROLLOUT, NUM_ENVS), 0
    for t, (reward, done) in reversed(list(enumerate(outcomes))):
        returns[t] = running = reward + GAMMA * running * ~done
    loss = -(torch.stack(log_probs) * (returns - returns.mean(1, keepdim=True))).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    writer.add_scalar("losses/policy_loss", loss)
    writer.add_histogram("weights", actor.weight)
    writer.end_iteration()

    if writer.iterations % SAVE_EVERY == 0 or iteration == iterations - 1:
        state = {"actor": actor.state_dict(), "optimiser": optimiser.state_dict()}
        torch.save({**state, "run": writer.state_dict()}, folder / "checkpoint.tmp")
        (folder / "checkpoint.tmp").replace(checkpoint)  # A kill never leaves half a checkpoint.

writer.close()
