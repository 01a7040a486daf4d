import itertools
import math

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from toys import Counting, Cue, Target, TwoStep, vector

import rollbook as rb
from rollbook.algorithms import fitting, pg, ppo, returns, slicing, trpo
from rollbook.algorithms.adam import Adam, Fit
from rollbook.algorithms.advantages import Samples
from rollbook.networks.choices import Categorical
from rollbook.networks.layout import Layout
from rollbook.networks.normaliser import Moments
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
    batch = Transitions(None, None, None, *flags, None, None, column(True, True))
    found = returns.successor_values(lambda obs: obs, column(13.0, 5.0), column(0.0, 10.0), batch)
    next_values = found[:, 0].tolist()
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


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (ppo.ClippedLoss(0.2), [-1.2, 2, -0.5, 0.8]),
        (trpo.surrogate_loss, [-2, 2, -0.5, 0.5]),
        (pg.policy_loss, np.log(2) * np.array([1, -1, 1, -1])),
    ],
)
def test_policy_losses_against_worked_numbers(loss, expected):
    old = jnp.log(jnp.array([0.25, 0.25, 1.0, 1.0]))  # The ratios are 2, 2, 0.5 and 0.5.
    samples = Samples(*[None] * 4, old, jnp.array([1.0, -1.0, 1.0, -1.0]), None)
    np.testing.assert_allclose(loss(jnp.log(jnp.full(4, 0.5)), samples)[0], expected, rtol=1e-6)


def test_the_natural_step_against_worked_numbers():
    # F = diag(1, 4) and g = (-3, -8) give the direction (3, 2), where s'Fs / 2 is 12.5.
    def step(gradient):
        return trpo.natural_step(jnp.array(gradient), lambda v: v * jnp.array([1, 4]), 0.125)

    np.testing.assert_allclose(step([-3.0, -8.0]), [0.3, 0.2], rtol=1e-5)
    assert step([0.0, 0.0]).tolist() == [0, 0]
    assert trpo.line_search(lambda share: share < 0.7) == pytest.approx(0.64)
    assert trpo.line_search(lambda share: share < 0) == 0


def test_trpo_moves_to_the_edge_of_its_region_and_no_further():
    seen, rng = [], np.random.default_rng(0)
    settings = {"steps": 1024, "rollout_steps": 32, "normalise_obs": False, "damping": 1e-3}
    rb.train("trpo", Cue, max_kl=0.02, callback=seen.append, **settings, **QUIET)
    for before, after in itertools.pairwise(seen):
        policies = (each.policy.with_mode(deterministic=False) for each in (before, after))
        obs = after.rollout.obs.repeat(200, axis=0)
        right = obs[:, 0] > 0
        old, new = (policy.act(obs, None, starts=False, rng=rng)[0] == right for policy in policies)
        p, q = old.mean(), new.mean()
        assert q > p
        assert 0.005 < p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q)) < 0.023
        assert 0.005 < after.scalars["losses/kl"] <= 0.02


def test_each_sample_is_used_once_an_epoch_and_padding_goes_last():
    order = fitting.schedule(np.array([9, 4, 2, 7, 0]), 12, 4, 2, np.random.default_rng(0))
    assert (order.steps, order.indices.shape) == (4, (6, 4))
    for epoch in order.indices[:4].reshape(2, 8):
        assert (sorted(epoch[:5]), epoch[5:].tolist()) == ([0, 2, 4, 7, 9], [-1] * 3)


def test_slicing_a_minibatch_does_not_change_the_fit():
    data = jnp.array(np.random.default_rng(0).normal(size=(23, 2)), jnp.float32).at[0].set(jnp.nan)
    order = fitting.schedule(np.arange(1, 23), 23, 13, 2, None)

    def fitted(size):
        def loss(params, rows):
            losses = slicing.in_slices(lambda x: ((x - params["w"]) ** 2).sum(axis=1), rows, size)
            return losses, {"loss": losses}

        on_device = order._replace(indices=jnp.asarray(order.indices))
        objective = fitting.Objective(loss, Layout.of({"w": (2,)}), data, on_device, size)
        fit, found = objective.fit(Adam(0.1, False, 1e-5, None), Fit.of(np.ones(2, np.float32)), 0)
        return np.append(fit.weights, list(found.values()))

    assert np.isfinite(fitted(512)).all()
    np.testing.assert_allclose(fitted(4), fitted(512), rtol=1e-5)


def spy_on_the_loss(algorithm, monkeypatch):
    """A list that gathers (log-probabilities, samples) as the policy's loss receives them."""
    received, real = [], ppo.ClippedLoss(0.2) if algorithm == "ppo" else pg.policy_loss

    def spy(*arguments):
        jax.debug.callback(lambda *seen: received.append(seen), *arguments)
        return real(*arguments)

    monkeypatch.setattr(ppo, "ClippedLoss", lambda clip: spy)
    monkeypatch.setattr(pg, "policy_loss", spy)
    return received


@pytest.mark.parametrize("algorithm", ["ppo", "pg"])
@pytest.mark.parametrize(("num_envs", "shuffle"), [(1, False), (4, False), (4, True)])
def test_the_loss_receives_samples_that_name_their_episode(
    algorithm, num_envs, shuffle, monkeypatch
):
    received = spy_on_the_loss(algorithm, monkeypatch)
    settings = {"batch_mode": "complete_episodes", "rollout_steps": 10, "epochs": 1}
    settings |= {"shuffle": shuffle, "num_envs": num_envs}
    rb.train(algorithm, TwoStep, steps=10 * num_envs, **settings, **QUIET)
    ((_, batch),) = jax.tree.map(lambda array: np.asarray(array)[: 10 * num_envs], received)
    order = np.lexsort((batch.t, batch.episode))
    assert (order.tolist() == sorted(order)) != shuffle
    obs = batch.features.vector.argmax(axis=1)[order]
    actions, rewards = batch.actions[order], batch.rewards[order]
    assert batch.t[order].tolist() == [0, 1] * 5 * num_envs
    assert set(obs[::2]) == {10}
    assert obs[1::2].tolist() == actions[::2].tolist()
    assert (set(rewards[::2]), rewards[1::2].tolist()) == ({0}, actions[1::2].tolist())


@pytest.mark.parametrize("algorithm", ["ppo", "pg"])
@pytest.mark.parametrize("batch_mode", ["complete_episodes", "truncate_episodes"])
def test_the_two_step_game_is_learned(algorithm, batch_mode):
    steps = {"ppo": 12_000, "pg": 40_000}[algorithm]
    result = rb.train(
        algorithm, TwoStep, steps=steps, rollout_steps=32, batch_mode=batch_mode, **QUIET
    )
    assert result.episodes.last(200).summary().mean > 8.7


@pytest.mark.parametrize("mode", [None, "next_step"])
def test_an_lstm_learns_from_ordered_sequences_with_the_memory_that_acted(mode, monkeypatch):
    received, acted, real = spy_on_the_loss("ppo", monkeypatch), [], Categorical.sample

    def note(self, params, outputs, mask, noise, xp):
        actions = real(self, params, outputs, mask, noise, xp)
        acted.append(self.log_prob_and_entropy(params, outputs, mask, actions, xp)[0])
        return actions

    monkeypatch.setattr(Categorical, "sample", note)
    settings = {"lstm": 8, "rollout_steps": 7, "epochs": 1, "shuffle": False, "num_envs": 3}
    env = Counting if mode is None else vector([Counting] * 3, mode)
    rb.train("ppo", env, steps=63, learning_rate=0.3, normalise_obs=False, **settings, **QUIET)
    assert len(received) == 3
    for played, (log_probs, samples) in zip(np.reshape(acted, (3, 7, 3)), received, strict=True):
        t, episode = samples.t.reshape(3, 7), samples.episode.reshape(3, 7)
        assert (np.diff(t)[np.diff(episode) == 0] == 1).all()
        valid = samples.t >= 0
        np.testing.assert_allclose(log_probs[valid], played.T.ravel()[valid], atol=1e-4)
        np.testing.assert_allclose(log_probs[valid], samples.log_probs[valid], atol=1e-4)


def test_continuous_actions_are_learned_far_from_unit_scales():
    result = rb.train("ppo", Target, steps=24_000, rollout_steps=64, **QUIET)
    assert rb.evaluate(result.policy, Target, 100).summary().mean > -3
