"""Targets and losses against numbers worked by hand. Networks here are their biases alone."""

import math
from functools import partial

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from gymnasium import spaces
from toys import Cue, Scripted

import rollbook as rb
from rollbook.algorithms import c51, ddpg, dqn, qdagger, sac, sac_ae, td3
from rollbook.algorithms.adam import Adam, Fit, joined
from rollbook.algorithms.updates import Followed, Sample, Update, nets_in_pieces
from rollbook.networks.encoder import Features

QUIET = {"progress": False, "eval_episodes": 0}
OBS, BOX = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))
NOTHING = Features(jnp.zeros((1, 1)), ())


def rule_of(module, actions, observations=OBS, **settings):
    small = {"hidden": (), "buffer_size": 256, "batch_size": 1}
    return module.create(rb.Settings(**small | settings), observations, actions).rule


def weights(layout, given):
    zeros = {name: np.zeros(shape, np.float32) for name, shape in layout.shapes}
    return layout.pack(zeros | {name: np.float32(values) for name, values in given.items()})


def followed(layout, online, target):
    return Followed(Fit.of(weights(layout, online)), weights(layout, target))


def sample(action=0, reward=1.0, discount=0.5, **others):
    arrays = (jnp.array([value]) for value in (action, reward, discount))
    return Sample(NOTHING, *arrays, NOTHING, **jax.tree.map(jnp.asarray, others))


def update(number=0, tau=0.25, target_every=1):
    return Update(jnp.int32(number), 0.0, Adam(0.1, False, 1e-8, None), tau, target_every)


@pytest.mark.parametrize(
    ("double", "legal", "target"),
    [(False, None, 1 + 0.5 * 8), (True, None, 1 + 0.5 * 2), (False, [[1, 1, 0]], 1 + 0.5 * 4)],
)
def test_dqn(double, legal, target):
    rule = rule_of(dqn, spaces.Discrete(3), double=double)
    nets = followed(rule.network.layout, {"0.bias": [9, 3, 1]}, {"0.bias": [2, 4, 8]})
    masks = legal and np.array(legal, bool)
    after, found = rule.step(nets, sample(action=1, next_action_masks=masks), update())
    assert (found["q_value"].item(), found["q_loss"].item()) == (3, (3 - target) ** 2 / 2)
    # Adam's first step has the size of its rate, and only the action taken moves.
    moved = [9, 3 + 0.1 * np.sign(target - 3), 1]
    np.testing.assert_allclose(after.fit.weights[3:], moved, rtol=1e-5)
    np.testing.assert_allclose(after.target[3:], np.add([1.5, 3, 6], 0.25 * np.array(moved)), 1e-5)


def test_targets_move_only_when_they_are_due():
    fit, target = Fit.of(np.ones(1, np.float32)), jnp.zeros(1)
    found = [update(n, 1.0, 3).follow(fit, target).target.item() for n in range(4)]
    assert found == [1, 0, 0, 1]


def test_c51():
    support, probs = jnp.array([0.0, 1, 2]), jnp.array([[0.2], [0.3], [0.5]])
    # The returns 1, 1.75 and 2.5: the second is split 1 to 3, and the third is clipped.
    found = c51.projected(probs, 1 + 0.75 * support[:, None], support)
    np.testing.assert_allclose(found[:, 0], [0, 0.275, 0.725], atol=1e-6)

    rule = rule_of(c51, spaces.Discrete(2), atoms=3, v_min=0, v_max=2, double=False)
    target = np.log([[0.8, 0.2], [0.1, 0.3], [0.1, 0.5]])  # By atom. The second action is better.
    online = np.log([[0.5, 0.1], [0.25, 0.1], [0.25, 0.8]])
    nets = followed(rule.network.layout, {"0.bias": online}, {"0.bias": target})
    _, found = rule.step(nets, sample(discount=0.75), update())
    assert found["q_loss"].item() == pytest.approx(math.log(4))
    assert found["q_value"].item() == pytest.approx(0.75)
    _, found = rule.step(nets, sample(reward=0.5, discount=0.0), update())
    assert found["q_loss"].item() == pytest.approx((math.log(2) + math.log(4)) / 2)


@pytest.mark.parametrize(("progress", "weight"), [(0, 1), (0.25, 0.5), (0.9, 0)])
def test_qdagger(progress, weight):
    network = dqn.network_for(rb.Settings(), OBS, spaces.Discrete(2))
    rule = qdagger.Distilling(network, False, temperature=2.0, wean_share=0.5)
    values, teacher = 2 * jnp.log(jnp.array([[1.0, 3.0]])), np.zeros((1, 2))
    losses, _ = rule.loss(values, 2.0, sample(extras=teacher), progress)
    assert losses.item() == pytest.approx(2 + weight * math.log(4 / 3) / 2)


def test_ddpg():
    rule = rule_of(ddpg, BOX)
    actor = followed(rule.network.layout, {}, {"0.bias": [math.atanh(0.5)]})
    q, target_q = {"critic0.0.weight": [0, -1]}, {"critic0.0.weight": [0, 4], "critic0.0.bias": [3]}
    nets = ddpg.Nets(actor, followed(rule.critic.layout, q, target_q), 0.0)
    assert rule.targets(nets, sample()).item() == pytest.approx(1 + 0.5 * 5)
    after, found = rule.step(nets, sample(action=[0.5]), update())
    assert found["q_loss"].item() == pytest.approx(4**2 / 2)
    assert after.actor.fit.weights[1] == pytest.approx(-0.1, rel=1e-4)  # Up the critic's slope.


@pytest.mark.parametrize(("noise", "action"), [(-1, 0.55), (-9, 0.25), (2, 1)])
def test_td3(noise, action):
    rule = rule_of(td3, BOX, policy_delay=2)
    actor = followed(rule.network.layout, {}, {"0.bias": [math.atanh(0.75)]})
    twins = {"critic0.0.bias": [9], "critic1.0.weight": [0, 4]}
    nets = ddpg.Nets(actor, followed(rule.critic.layout, {}, twins), jnp.float32(0))
    batch = sample(action=[0.5], noise=np.full((1, 1, 1), noise, np.float32))
    assert rule.targets(nets, batch).item() == pytest.approx(1 + 0.5 * 4 * action)
    for number, moves in ((1, False), (2, True)):
        after, _ = rule.step(nets, batch, update(number))
        assert (after.critic.fit.weights != nets.critic.fit.weights).any()
        assert (after.actor.fit.weights != actor.fit.weights).any() == moves
        assert (after.critic.target != nets.critic.target).any() == moves


@pytest.mark.parametrize(("wanted", "direction"), [(None, -1), (5.0, 1)])
def test_sac(wanted, direction):
    rule = rule_of(sac, BOX, alpha=0.5, target_entropy=wanted)
    actor = weights(rule.network.layout, {"0.bias": [0, math.atanh(3 / 7)]})  # A deviation of 1.
    twins = {"critic0.0.bias": [9], "critic1.0.weight": [0, 4]}
    nets = rule.init(np.random.default_rng(0))._replace(
        actor=Fit.of(actor), critic=followed(rule.critic.layout, {}, twins)
    )
    draw = math.atanh(0.5)
    batch = sample(action=[0.5], noise=np.full((2, 1, 1), draw, np.float32))
    entropy = draw**2 / 2 + math.log(2 * math.pi) / 2 + math.log(0.75)
    assert rule.targets(nets, batch).item() == pytest.approx(1 + 0.5 * (2 + 0.5 * entropy))
    after, found = rule.step(nets, batch, update())
    assert found["entropy"].item() == pytest.approx(entropy, rel=1e-5)
    assert after.log_alpha.weights.item() == pytest.approx(math.log(0.5) + 0.1 * direction, 1e-4)


def test_discrete_sac():
    rule = rule_of(sac, spaces.Discrete(3), alpha=0.5, entropy_share=0.5)
    twins = {"critic0.0.bias": [2, 9, 50], "critic1.0.bias": [7, 4, 50]}
    nets = rule.init(np.random.default_rng(0))._replace(
        actor=Fit.of(weights(rule.network.layout, {})),
        critic=followed(rule.critic.layout, {}, twins),
    )
    legal = np.array([[True, True, False]])
    batch = sample(action_masks=legal, next_action_masks=legal)
    assert rule.targets(nets, batch).item() == pytest.approx(1 + 0.5 * (3 + 0.5 * math.log(2)))
    assert rule.wanted_entropy(batch) == pytest.approx(math.log(2) / 2)


def test_sac_ae():
    levels = sac_ae.reconstruction_target(jnp.array([0, 7, 8, 255]) / 255)
    np.testing.assert_allclose(levels * 64, [-31, -31, -29, 31])
    rule = rule_of(sac_ae, BOX, spaces.Box(0, 255, (3, 17, 16), np.uint8), network="autoencoder")
    nets = rule.init(np.random.default_rng(0))
    policy = rule.network.layout.unpack(rule.policy_weights(nets))
    critic = rule.critic.layout.unpack(nets.sac.critic.fit.weights)
    same = {name for name in policy.keys() & critic.keys() if (policy[name] == critic[name]).all()}
    assert {f"image0.conv{n}.weight" for n in range(4)} <= same
    assert "image0.dense4.weight" not in same
    blank = critic | rule.decoder_layout.unpack(nets.decoder * 0)
    _, error = rule.loss(blank, Features(None, (jnp.zeros((1, 3, 17, 16), jnp.uint8),)))
    assert error == pytest.approx((31 / 64) ** 2)


@pytest.mark.parametrize(("train_every", "updates"), [(0.5, 160), (3, 26), (50, 1)])
def test_steps_earn_updates_at_the_stated_rate_whatever_the_iteration(train_every, updates):
    settings = {"num_envs": 2, "rollout_steps": 7, "hidden": 4, "batch_size": 2}
    result = rb.train(
        "dqn", Scripted, steps=100, learning_starts=20, train_every=train_every, **settings, **QUIET
    )
    arrays = rb.training.checkpoints.load(result.path).arrays
    assert arrays["learner.nets.fit.adam.count"] == updates


def test_actions_are_random_at_first_and_then_less_and_less():
    settings = {"learning_starts": 200, "explore_share": 0.5, "epsilon": 0.1, "hidden": 4}
    result = rb.train("dqn", Cue, steps=1000, num_envs=4, rollout_steps=25, **settings, **QUIET)
    shares = result.run.scalars["charts/random_actions"].values
    np.testing.assert_allclose(shares, [1, 1, 0.6, 0.4, 0.2] + [0.1] * 5)


def test_a_nan_observation_is_named_before_any_update_meets_it():
    class Blind(Scripted):
        def step(self, action):
            obs, *rest = super().step(action)
            return obs + (np.nan if self.t == 3 else 0), *rest

    with pytest.raises(rb.NonFiniteError, match="env 0 gave the observation nan at step 2"):
        rb.train("dqn", Blind, num_envs=1, steps=100, **QUIET)


def test_a_nan_in_the_teachers_play_is_named():
    class Spoilt(Cue):
        def step(self, action):
            obs, *rest = super().step(action)
            return obs * np.nan, *rest

    teacher = rb.train("dqn", Cue, steps=8, **QUIET).path
    with pytest.raises(rb.NonFiniteError, match="before training began, env 0 gave the obs"):
        rb.train("qdagger", Spoilt, teacher=teacher, steps=8, **QUIET)


@pytest.mark.parametrize("module", [dqn, td3, sac])
def test_a_step_on_weights_in_pieces_equals_one_on_flat_weights(module):
    discrete = module is dqn
    rule = rule_of(module, spaces.Discrete(3) if discrete else BOX, hidden=(128, 128))
    nets, seen = rule.init(np.random.default_rng(0)), Features(jnp.ones((1, 1)), ())
    given = sample(1 if discrete else [0.5], noise=np.full((2, 1, 1), 0.3, np.float32))
    given = given._replace(features=seen, next_features=seen)
    clipping = Update(jnp.int32(0), 0.0, Adam(0.1, False, 1e-3, 0.1), 0.25, 1)
    step = jax.jit(lambda nets: rule.step(nets, given, clipping)[0])
    pieces = nets_in_pieces(rule, nets)
    assert len(jax.tree.leaves(pieces)) > len(jax.tree.leaves(nets))
    found = joined(step(pieces))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), found, step(nets))


def test_a_subclass_of_a_rule_gets_flat_weights():
    class Own(dqn.DQN):
        pass

    rule = Own(rule_of(dqn, spaces.Discrete(3), hidden=(128, 128)).network, double=False)
    nets = nets_in_pieces(rule, rule.init(np.random.default_rng(0)))
    assert nets.fit.weights.shape == (rule.network.layout.size,)
