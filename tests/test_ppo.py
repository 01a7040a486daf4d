import math

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from gymnasium import spaces
from toys import Scripted, Target, TwoStep, vector

import rollbook as rb
from rollbook.algorithms import fitting, ppo, returns, slicing
from rollbook.networks.layout import Layout
from rollbook.networks.normaliser import Moments
from rollbook.networks.policy import PolicyNetwork
from rollbook.rollouts.batch import Transitions

QUIET = {"progress": False, "eval_episodes": 0}


def column(*values):
    return jnp.array(values)[:, None]


def advantages(rewards, values, next_values, terminated, truncated, gamma, lam=1.0, valid=None):
    flags = (
        column(*each).astype(bool) for each in (terminated, truncated, valid or [1] * len(values))
    )
    numbers = (column(*each).astype(float) for each in (rewards, values, next_values))
    return returns.generalised_advantages(*numbers, *flags, gamma, lam)[:, 0].tolist()


def test_a_timeout_bootstraps_from_the_final_observation():
    flags = column(False, False), column(True, False)
    batch = Transitions(None, None, None, *flags, column(13.0, 5.0), None, column(True, True))
    next_values = returns.successor_values(lambda obs: obs, column(0.0, 10.0), batch)[:, 0].tolist()
    assert next_values == [13, 5]
    assert advantages([1, 0], [0, 10], next_values, [0, 0], [1, 0], 0.9)[0] == pytest.approx(12.7)


def test_termination_wins_over_a_timeout():
    assert advantages([1], [0], [13], [1], [1], 0.9) == [1]


def test_no_advantage_crosses_a_reset():
    assert advantages([1, 100], [0, 0], [0, 0], [0, 1], [1, 0], 1.0) == [1, 100]


def test_advantages_against_worked_numbers():
    # deltas: 1 + 0.5 * 2 - 1 = 1, and 2 + 0.5 * 4 - 2 = 2. The third row is padding.
    found = advantages(
        [1, 2, math.nan], [1, 2, 9], [2, 4, 9], [0] * 3, [0] * 3, 0.5, 0.5, [1, 1, 0]
    )
    assert found == [1.5, 2, 0]


def test_running_returns_restart_with_each_episode_and_skip_reset_rows():
    ended, valid = column(False, True, False, False), column(True, True, False, True)
    found, after = returns.running_returns(
        column(1.0, 1.0, 50.0, 3.0), ended, valid, jnp.array([4.0]), 0.5
    )
    assert (found[valid].tolist(), after.tolist()) == ([3, 2.5, 3], [3])


def test_moments_equal_those_of_the_valid_rows():
    rng = np.random.default_rng(0)
    x, valid = rng.normal(1000, 3, (300, 2)).astype(np.float32), rng.random(300) < 0.8
    x[~valid], moments = np.nan, Moments.empty((2,))
    for rows in np.split(np.arange(300), [7, 120]):
        moments = moments.updated(x[rows], valid[rows], np)
    np.testing.assert_allclose(moments.mean, x[valid].mean(axis=0, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(moments.var, x[valid].var(axis=0, dtype=float), rtol=1e-4)


def test_the_clipped_loss_against_worked_numbers():
    network = PolicyNetwork.of(spaces.Box(0, 1, (1,)), spaces.Discrete(2), (), "tanh")
    params = {"0.weight": jnp.zeros((2, 1)), "0.bias": jnp.zeros((2, 1))}
    old = jnp.log(jnp.array([0.25, 0.25, 1.0, 1.0]))  # The ratios are 2, 2, 0.5 and 0.5.
    gains = jnp.array([1.0, -1.0, 1.0, -1.0])
    samples = ppo.Samples(jnp.zeros((4, 1)), jnp.zeros(4, int), None, None, old, gains, *[None] * 3)
    losses, _ = ppo.policy_loss(network, 0.2, 0.1, params, samples)
    np.testing.assert_allclose(losses + 0.1 * math.log(2), [-1.2, 2, -0.5, 0.8], rtol=1e-6)


def test_gaussian_log_probabilities_against_worked_numbers():
    head = PolicyNetwork.of(spaces.Discrete(1), spaces.Box(-1, 1, (2,)), (), "tanh").head
    params = {"log_std": np.log([1.0, 2.0])}
    log_prob, entropy = head.log_prob_and_entropy(
        params, np.ones((1, 2)), None, np.array([[2, 5]]), np
    )
    assert log_prob[0] == pytest.approx(-0.5 - 2 - math.log(4 * math.pi))
    assert entropy[0] == pytest.approx(1 + math.log(4 * math.pi))


def test_sampled_choices_follow_their_probabilities():
    head = PolicyNetwork.of(spaces.Discrete(1), spaces.Discrete(3), (), "tanh").head
    noise = head.noise(np.random.default_rng(0), (100_000,))
    choices = head.sample({}, np.log([0.1, 0.2, 0.7]), None, noise, np)
    np.testing.assert_allclose(np.bincount(choices) / 100_000, [0.1, 0.2, 0.7], atol=0.005)


def test_each_sample_is_used_once_an_epoch_and_padding_goes_last():
    order = fitting.schedule(np.array([9, 4, 2, 7, 0]), 12, 4, 2, np.random.default_rng(0))
    assert (order.steps, order.indices.shape) == (4, (6, 4))
    for epoch in order.indices[:4].reshape(2, 8):
        assert (sorted(epoch[:5]), epoch[5:].tolist()) == ([0, 2, 4, 7, 9], [-1] * 3)


def test_slicing_a_minibatch_does_not_change_the_fit(monkeypatch):
    data = jnp.array(np.random.default_rng(0).normal(size=(23, 2)), jnp.float32).at[0].set(jnp.nan)
    order = fitting.schedule(np.arange(1, 23), 23, 13, 2, None)

    def fitted(size):
        monkeypatch.setattr(slicing, "CPU_SLICE", size)

        def loss(params, rows):
            losses = slicing.in_slices(lambda x: ((x - params["w"]) ** 2).sum(axis=1), rows)
            return losses, losses[None]

        start, layout = fitting.Fit.of(np.ones(2, np.float32)), Layout.of({"w": (2,)})
        on_device = order._replace(indices=jnp.asarray(order.indices))
        state, statistics = fitting.fit(loss, layout, start, data, on_device, 0.1, 100.0)
        return np.append(state.weights, statistics)

    assert np.isfinite(fitted(512)).all()
    np.testing.assert_allclose(fitted(4), fitted(512), rtol=1e-5)


@pytest.mark.parametrize("num_envs", [1, 4])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_loss_receives_samples_that_name_their_episode(num_envs, shuffle, monkeypatch):
    received, real_loss = [], ppo.policy_loss

    def spying_loss(*arguments):
        jax.debug.callback(received.append, arguments[-1])
        return real_loss(*arguments)

    monkeypatch.setattr(ppo, "policy_loss", spying_loss)
    settings = {"batch_mode": "complete_episodes", "rollout_steps": 10, "epochs": 1}
    # A learning rate that no other test uses makes JAX compile anew, with the spy.
    settings |= {"shuffle": shuffle, "num_envs": num_envs, "learning_rate": 0.00123}
    rb.train("ppo", TwoStep, steps=10 * num_envs, **settings, **QUIET)
    (batch,) = jax.tree.map(lambda array: np.asarray(array)[: 10 * num_envs], received)
    order = np.lexsort((batch.t, batch.episode))
    assert (order.tolist() == sorted(order)) != shuffle
    obs, actions, rewards = (
        batch.features.argmax(axis=1)[order],
        batch.actions[order],
        batch.rewards[order],
    )
    assert batch.t[order].tolist() == [0, 1] * 5 * num_envs
    assert set(obs[::2]) == {10}
    assert obs[1::2].tolist() == actions[::2].tolist()
    assert (set(rewards[::2]), rewards[1::2].tolist()) == ({0}, actions[1::2].tolist())


@pytest.mark.parametrize("batch_mode", ["complete_episodes", "truncate_episodes"])
def test_the_two_step_game_is_learned(batch_mode):
    result = rb.train(
        "ppo", TwoStep, steps=12_000, rollout_steps=32, batch_mode=batch_mode, **QUIET
    )
    assert result.episodes.last(200).summary().mean > 8.7


def test_continuous_actions_are_learned_far_from_unit_scales():
    result = rb.train("ppo", Target, steps=24_000, rollout_steps=64, **QUIET)
    assert rb.evaluate(result.policy, Target, 100).summary().mean > -3


@pytest.mark.parametrize(("ending", "value"), [("truncated", 10), ("terminated", 1)])
@pytest.mark.parametrize("mode", [None, "next_step"])
def test_values_reach_the_discounted_sum_only_under_a_time_limit(ending, value, mode):
    class Constant(Scripted):
        def reset(self, **options):
            return super().reset(**options)[0] * 0, {}

        def step(self, action):
            obs, *rest = super().step(action)
            return obs * 0, *rest

    def make():
        return Constant([[1]], ending=ending)

    settings = {"gamma": 0.9, "normalise_reward": False, "rollout_steps": 8, "learning_rate": 0.01}
    env = make if mode is None else vector([make] * 8, mode)
    result = rb.train("ppo", env, steps=6400, hidden=8, **settings, **QUIET)
    learner = ppo.PPO.create(
        rb.Settings(hidden=(8,)), Constant.observation_space, Constant.action_space
    )
    weights = rb.training.checkpoints.load(result.path).arrays["learner.critic.weights"]
    found = learner.critic(learner.critic_layout.unpack(weights), np.zeros((1, 2)), np)
    assert found.item() == pytest.approx(value, rel=0.02)
