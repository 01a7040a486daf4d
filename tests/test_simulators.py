"""Torch simulators. Isaac Sim needs its own GPU runtime, so a small env stands in for it."""

import numpy as np
import pytest

pytest.importorskip("rsl_rl")

import torch
from counting_envs import simulator
from torch.overrides import TorchFunctionMode
from toys import needs, pairs

import rollbook as rb


def runner_for(env):
    from rsl_rl.runners import OnPolicyRunner

    model = {"class_name": "MLPModel", "hidden_dims": [8]}
    config = {
        "num_steps_per_env": 16,
        "save_interval": 99,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 1},
        "actor": {**model, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
    }
    torch.manual_seed(0)
    return OnPolicyRunner(env, config)


def test_rsl_rls_runner_trains_on_a_tracked_simulator_and_is_evaluated_in_it():
    inner = simulator(16)
    with rb.Run("run") as run:
        env = run.track(inner)
        runner = runner_for(env)
        runner.learn(3, init_at_random_ep_len=True)
        trained = list(inner.truth)
        evaluation = run.evaluate(runner.get_inference_policy(), env, episodes=20)
        assert set(pairs(evaluation)) <= set(inner.truth[len(trained) :])
        inner.truth.clear()
        runner.learn(2, init_at_random_ep_len=True)
    data = rb.read("run")
    assert (data.books.clock, data.books.balanced, len(data.evaluations)) == (5 * 16 * 16, True, 20)
    assert pairs(data.episodes.between(0, 3 * 16 * 16)) == sorted(trained)
    assert set(pairs(data.episodes.between(3 * 16 * 16))) <= set(inner.truth)
    assert data.books.partial > 0


def test_a_first_episode_that_starts_part_way_is_partial():
    with rb.Run("run") as run:
        env = run.track(simulator(1, limit=10, steady=True))
        env.episode_length_buf = torch.tensor([7])
        for _ in range(23):
            env.step(torch.zeros(1, 1))
    data = rb.read("run")
    assert (data.excluded.lengths.tolist(), data.excluded["reason"].tolist()) == ([3], ["partial"])
    assert (data.episodes.summary().mean, len(data.episodes)) == (10, 2)


class Waits(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        waits = ("cpu", "numpy", "item", "__bool__", "__array__", "nonzero", "__float__", "__int__")
        self.count += function.__name__ in waits
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("manner", ["rsl_rl", "isaac"])
def test_no_step_of_8192_envs_waits_for_the_device(manner):
    with rb.Run("run", tensorboard=False) as run:
        env, actions = run.track(simulator(8192, 3000, manner, steady=True)), torch.zeros(8192, 1)
        env.step(actions)
        with Waits() as waits:
            for _ in range(100):
                env.step(actions)
    assert waits.count == 0


def test_evaluation_waits_once_a_block_and_hands_the_policy_tensors():
    def policy(obs):
        return torch.zeros_like(obs["policy"][:, :1])

    with Waits() as waits:
        episodes = rb.evaluate(policy, simulator(8, 320, "isaac", steady=True), 8)
    np.testing.assert_array_equal(episodes.returns, 320)
    assert waits.count < 320


@needs("jax")
def test_training_makes_one_simulator_and_evaluates_in_it_at_the_end():
    made = []

    def make():
        made.append(simulator(4, steady=True))
        return made[-1]

    result = rb.train("ppo", make, steps=160, rollout_steps=8, epochs=1, hidden=4, progress=False)
    assert (len(made), len(result.episodes)) == (1, 16)
    assert result.run.evaluations.steps.tolist() == [160] * 10
    with pytest.raises(rb.InputError, match="evaluated only at the end"):
        rb.train("ppo", make, eval_every=8)
