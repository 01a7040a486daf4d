"""A policy gradient loop that is compiled whole and vmapped over seeds. Each seed gets a run."""

import gymnax
import jax
import jax.numpy as jnp

import rollbook

ENV, STEPS = "CartPole-v1", 500_000
NUM_ENVS, ROLLOUT, SEEDS = 16, 128, [0, 1, 2]
env, params = gymnax.make(ENV)


def logits(weights, obs):
    return jnp.tanh(obs @ weights[0]) @ weights[1]


def iteration(carry, key):
    weights, *playing = carry

    def step(playing, key):
        obs, state = playing
        keys = jax.random.split(key, NUM_ENVS + 1)
        action = jax.random.categorical(keys[0], logits(weights, obs))
        stepped = jax.vmap(env.step, (0, 0, 0, None))(keys[1:], state, action, params)
        next_obs, state, reward, *flags, info = stepped  # One flag in gymnax 0.0.9, two in 1.x.
        raw = rollbook.raw_step(reward, *flags, info=info)
        return [next_obs, state], (obs, action, reward, flags[0] | flags[-1], raw)

    def discount(later, row):
        total = row[0] + 0.98 * ~row[1] * later
        return total, total

    playing, (obs, actions, rewards, dones, raw) = jax.lax.scan(
        step, playing, jax.random.split(key, ROLLOUT)
    )
    _, returns = jax.lax.scan(discount, jnp.zeros(NUM_ENVS), (rewards, dones), reverse=True)
    gains = returns - returns.mean(axis=1, keepdims=True)

    def objective(weights):
        log_probs = jax.nn.log_softmax(logits(weights, obs))
        return (jnp.take_along_axis(log_probs, actions[..., None], -1)[..., 0] * gains).mean()

    weights = jax.tree.map(lambda w, g: w + 0.1 * g, weights, jax.grad(objective)(weights))
    return [weights, *playing], raw


def train(seed):
    first, start, rest = jax.random.split(jax.random.PRNGKey(seed), 3)
    obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(start, NUM_ENVS), params)
    weights = [jax.random.normal(first, (obs.shape[1], 32)), jnp.zeros((32, 2))]
    keys = jax.random.split(rest, STEPS // (NUM_ENVS * ROLLOUT))
    (weights, *_), raw = jax.lax.scan(iteration, [weights, obs, state], keys)
    return weights, raw


weights, raw = jax.jit(jax.vmap(train))(jnp.array(SEEDS))
rollbook.record_seeds("runs/compiled_loop", raw, seeds=SEEDS, config={"env": ENV})
