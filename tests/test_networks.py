import math

import numpy as np
import pytest
from gymnasium import spaces
from toys import needs

import rollbook as rb
from rollbook.networks import layers
from rollbook.networks.choices import Greedy
from rollbook.networks.controls import Deterministic, Squashed
from rollbook.networks.encoder import Encoder
from rollbook.networks.heads import head_for, head_of
from rollbook.networks.lstm import LSTM
from rollbook.networks.policy import Policy, PolicyNetwork, PolicyParams
from rollbook.networks.products import product_in


def image(*shape, high=255, dtype=np.uint8):
    return spaces.Box(0, high, shape, dtype)


def network_for(observations, **settings):
    return PolicyNetwork.of(rb.Settings(**settings), observations, head_for(spaces.Discrete(3)))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("space", "cnns"),
    [
        (image(4, 84, 84), [("nature", (4, 84, 84))]),
        (image(210, 160, 3), [("nature", (3, 210, 160))]),
        (image(4, 64, 64, 3), [("nature", (12, 64, 64))]),
        (image(84, 84), [("nature", (1, 84, 84))]),
        (image(10, 10, 4, high=1, dtype=np.float32), [("small", (4, 10, 10))]),
        (spaces.Dict(eye=image(7, 7, 3), arm=image(9)), [("small", (3, 7, 7))]),
        (image(128), []),
        (image(4, 128), []),
        (image(3, 3, 2), []),
        (image(8, 8, 8, high=np.inf, dtype=np.float32), []),
    ],
)
def test_networks_are_chosen_from_the_space(space, cnns, rng):
    network = network_for(space)
    assert [(cnn.kind, cnn.planes) for cnn in network.torso.cnns] == cnns
    assert PolicyNetwork.from_json(network.to_json()) == network
    assert Policy(network, PolicyParams(network.init(rng), None))(space.sample()) in range(3)


def test_networks_have_their_papers_sizes():
    def count(space, name):
        return sum(map(math.prod, network_for(space, network=name).torso.shapes.values()))

    assert count(image(4, 84, 84), "nature") == 8224 + 32832 + 36928 + 3137 * 512
    convolutions = 448 + 4 * 2320 + 4640 + 9 * 9248
    assert count(image(64, 64, 3), "impala") == convolutions + 2049 * 256
    assert count(image(10, 10, 4), "small") == 592 + 1025 * 128


def test_a_network_that_cannot_see_the_observations_says_why():
    for name, space, message in [
        ("nature", image(9), "needs images"),
        ("nature", image(10, 10, 4), "too small"),
        ("impalla", image(9), "did you mean 'impala'"),
        ("lstm", image(9), "lstm=128"),
        ("auto", image(3, 2000, 2000), "limit is 4,194,304"),
    ]:
        with pytest.raises(rb.InputError, match=message):
            network_for(space, network=name)


def test_channels_come_first_whatever_the_layout(rng):
    stack = rng.integers(0, 255, (2, 4, 6, 5, 3), np.uint8)
    (found,) = Encoder.of(image(4, 6, 5, 3))(stack, np).images
    np.testing.assert_array_equal(found[1, 3 * 2 + 1], stack[1, 2, :, :, 1])


@needs("jax")
@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1), (3, 2)])
def test_convolutions_agree_with_xlas_own(size, stride, rng):
    x, weight = rng.normal(size=(2, 19, 22, 3)), rng.normal(size=(size, size, 3, 5))
    expected = layers.convolve_natively(x, weight, stride, np)
    np.testing.assert_allclose(
        layers.convolve_by_patches(x, weight, stride, np), expected, atol=1e-4
    )


@needs("torch")
def test_the_lstm_and_the_pooling_agree_with_torchs(rng):
    import torch

    lstm, cell = LSTM(3, 4), torch.nn.LSTMCell(3, 4)
    params = lstm.init(rng)

    def in_torchs_order(array):
        return torch.tensor(array.T.reshape(4, 4, -1)[[0, 1, 3, 2]].reshape(16, -1)).squeeze()

    cell.weight_ih.data, cell.weight_hh.data, cell.bias_ih.data = map(
        in_torchs_order, params.values()
    )
    cell.bias_hh.data *= 0
    x, memory = rng.standard_normal((2, 3), np.float32), rng.standard_normal((2, 8), np.float32)
    _, found = lstm.step(params, x, memory, np.array([False, True]), np)
    memory[1] = 0
    expected = torch.cat(cell(torch.tensor(x), torch.tensor(memory).chunk(2, 1)), 1)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-6)

    x = rng.normal(size=(2, 7, 8, 3))
    pooled = torch.max_pool2d(torch.tensor(x).permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)
    np.testing.assert_array_equal(layers.Layers("", {}, np).max_pool(x), pooled)


def test_gaussian_against_worked_numbers():
    head, params = head_for(spaces.Box(-1, 1, (2,))), {"log_std": np.log([1.0, 2.0])}
    log_prob, entropy = head.log_prob_and_entropy(
        params, np.ones((1, 2)), None, np.array([[2, 5]]), np
    )
    assert log_prob[0] == pytest.approx(-0.5 - 2 - math.log(4 * math.pi))
    assert entropy[0] == pytest.approx(1 + math.log(4 * math.pi))
    unit = {"log_std": np.zeros(2)}, np.array([[0.0, 1.0]])
    assert head.kl((params, np.ones((1, 2))), unit, None, np)[0] == pytest.approx(2 - math.log(2))


def test_multi_discrete_against_worked_numbers():
    head, logits = head_for(spaces.MultiDiscrete([2, 3])), np.log([[1, 3, 1, 1, 98.0]])
    legal = np.array([[1, 1, 1, 1, 0]], bool)
    log_prob, entropy = head.log_prob_and_entropy({}, logits, legal, np.array([[1, 0]]), np)
    assert log_prob[0] == pytest.approx(math.log(0.75 * 0.5))
    assert entropy[0] == pytest.approx(math.log(8) - 0.75 * math.log(3))
    assert head.kl(({}, logits * 0), ({}, logits), legal, np)[0] == pytest.approx(
        math.log(4 / 3) / 2
    )
    assert head.sample({}, logits, None, np.zeros((1, 5)), np).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("head", "explore", "legal", "shares"),
    [
        (head_for(spaces.Discrete(3)), 0, None, [0.1, 0.2, 0.7]),
        (head_for(spaces.Discrete(3)), 1, [1, 0, 1], [0.5, 0, 0.5]),
        (Greedy(3), 0.3, None, [0.1, 0.1, 0.8]),
        (Greedy(3), 0.3, [1, 1, 0], [0.15, 0.85, 0]),
    ],
)
def test_sampled_choices_follow_their_probabilities(head, explore, legal, shares, rng):
    noise = head.noise(rng, (100_000,), explore)
    choices = head.sample({}, np.log([0.1, 0.2, 0.7]), legal, noise, np)
    np.testing.assert_allclose(np.bincount(choices, minlength=3) / 100_000, shares, atol=0.005)


def test_squashed_densities_are_those_of_the_actions_taken(rng):
    head, outputs = head_of(Squashed, spaces.Box(-1, 1, (1,))), np.array([[0.5, 0.3]])
    noise = head.noise(rng, (200_000,))
    actions, log_probs = head.with_log_prob(outputs, noise[:, :1], np)
    np.testing.assert_array_equal(actions, head.sample({}, outputs, None, noise, np))
    near = np.abs(actions[:, 0] - 0.7) < 0.02
    assert np.exp(log_probs[near]).mean() == pytest.approx(near.mean() / 0.04, rel=0.03)
    assert np.isfinite(head.with_log_prob(np.float32([[200, 0]]), noise[:1, :1], np)[1])


def test_random_controls_cover_the_bounds_evenly(rng):
    head = head_of(Deterministic, spaces.Box(10, 30, (1,)))
    actions = head.sample({}, np.full((1, 1), 9.0), None, head.noise(rng, (50_000,), 1), np)
    np.testing.assert_allclose(
        np.quantile(head.to_env(actions, np), [0.1, 0.9]), [12, 28], atol=0.2
    )


def test_actions_stay_inside_float64_bounds():
    space = spaces.Box(-0.1, 0.1, (2,), np.float64)
    assert space.contains(head_for(space).to_env(np.float32([-9, 9]), np))


@needs("jax")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(40, 2, 9), (40, 9, 2)])
def test_a_layers_product_has_the_derivatives_of_a_plain_one(rng, sizes, transposed):
    import jax

    rows, inputs, outputs = sizes
    shapes = (rows, inputs), (inputs, outputs)
    point, direction = (tuple(np.float32(rng.normal(size=s)) for s in shapes) for _ in range(2))

    def derivatives(product):
        def loss(x, weight):
            return jax.numpy.sin(product(x, weight)).sum()

        apart = [jax.grad(loss, side)(*point) for side in (0, 1)]
        return apart, jax.jvp(loss, point, direction), jax.jvp(jax.grad(loss, 1), point, direction)

    products = product_in(jax.numpy, transposed=transposed), jax.numpy.matmul
    both = (jax.tree.leaves(jax.jit(derivatives, static_argnums=0)(each)) for each in products)
    for found, plain in zip(*both, strict=True):
        np.testing.assert_allclose(found, plain, rtol=1e-4, atol=1e-4)


def test_a_policy_that_was_trained_with_masks_asks_for_them(rng):
    network = network_for(spaces.Box(0, 1, (1,)))
    policy = Policy(network, PolicyParams(network.init(rng), None), masked=True)
    assert policy([0.5], [False, False, True]) == 2
    with pytest.warns(UserWarning, match="may choose illegal actions; pass action_mask="):
        policy([0.5])


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.MultiBinary(2), spaces.Box(-1, 1)])
def test_an_env_gets_actions_that_it_may_change(space):
    actions = np.array([space.sample()], np.float32 if isinstance(space, spaces.Box) else np.int64)
    assert not np.shares_memory(head_for(space).to_env(actions, np), actions)
