"""A single-file DQN in JAX, in CleanRL's manner.

Like such scripts, it counts vector steps, marks no iterations, and calls its replay buffer `rb`.
"""

import itertools

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

import rollbook

ENV, STEPS = "CartPole-v1", 40_000
NUM_ENVS = 2

writer = rollbook.Run("runs/single_file_dqn", config={"env": ENV, "seed": 0})
envs = gym.vector.SyncVectorEnv([lambda: gym.make(ENV)] * NUM_ENVS)
envs = writer.track(envs)

rng, optimiser = np.random.default_rng(0), optax.adam(1e-3)
sizes = [envs.single_observation_space.shape[0], 120, 84, envs.single_action_space.n]
weights = [rng.normal(0, (a + 1) ** -0.5, (a + 1, b)) for a, b in itertools.pairwise(sizes)]
target, state, rb = weights, optimiser.init(weights), []


@jax.jit
def q_values(weights, x):
    for layer in weights[:-1]:
        x = jax.nn.relu(x @ layer[1:] + layer[0])
    return x @ weights[-1][1:] + weights[-1][0]


@jax.jit
def update(weights, target, state, obs, actions, rewards, terminated, next_obs):
    goal = rewards + 0.99 * ~terminated * q_values(target, next_obs).max(axis=1)

    def error(weights):
        return jnp.square(q_values(weights, obs)[jnp.arange(len(obs)), actions] - goal).mean()

    loss, gradients = jax.value_and_grad(error)(weights)
    steps, state = optimiser.update(gradients, state)
    return optax.apply_updates(weights, steps), state, loss


obs, resetting = envs.reset(seed=0)[0], np.zeros(NUM_ENVS, bool)
for global_step in range(STEPS // NUM_ENVS):
    explore = rng.random(NUM_ENVS) < max(0.05, 1 - 4 * global_step * NUM_ENVS / STEPS)
    greedy = np.asarray(q_values(weights, obs)).argmax(axis=1)
    actions = np.where(explore, rng.integers(sizes[-1], size=NUM_ENVS), greedy)
    next_obs, rewards, terminated, truncated, _ = envs.step(actions)
    rows = zip(obs, actions, rewards, terminated, next_obs, strict=True)
    rb += [row for row, skip in zip(rows, resetting, strict=True) if not skip]
    obs, resetting = next_obs, terminated | truncated
    if global_step >= 100 and global_step % 2 == 0:
        batch = zip(*(rb[index] for index in rng.integers(len(rb), size=128)), strict=True)
        weights, state, loss = update(weights, target, state, *map(np.array, batch))
        if global_step % 100 == 0:
            target = weights
            writer.add_scalar("losses/td_loss", float(loss), global_step)

writer.close()
