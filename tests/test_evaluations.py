"""An evaluation's rows say what they are of, and only like ones form a curve."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from played import curves as drawn
from played import through_json
from toys import Scripted, needs, zeros

import rollbook as rb
from rollbook.runs.evaluations import curves


def balance(obs):
    return (obs[:, 2] + obs[:, 3] > 0).astype(int)


def scored(*returns):
    tracker = rb.Tracker(len(returns))
    tracker.step(returns, [1] * len(returns), [0] * len(returns))
    return tracker.drain()


def means(path="run"):
    """Each curve's mean at each of its steps."""
    return {
        curve.label: [each.summary().mean for each in episodes.group_by("step").values()]
        for curve, episodes in curves(rb.read(path)).items()
    }


def test_two_envs_at_one_step_are_two_curves_and_a_rows_seed_repeats_its_episode():
    with rb.Run("run") as run:
        cart = run.evaluate(zeros, "CartPole-v1", episodes=3).summary().mean
        run.evaluate(zeros, "MountainCar-v0", episodes=2)
        run.evaluate(zeros, "MountainCar-v0", episodes=1, name="short", max_episode_steps=5)
    assert means() == {"CartPole-v1": [cart], "MountainCar-v0": [-200], "short": [-5]}
    tags = {tag: points[0][1] for tag, points in drawn("run").items() if "return_mean" in tag}
    assert tags == {
        "eval/return_mean": pytest.approx(cart),
        "eval/MountainCar-v0/return_mean": -200,
        "eval/short/return_mean": -5,
    }
    data, rows = rb.read("run"), pd.read_parquet("run/evaluations")
    assert (set(rows.eval_policy), rows.eval_env.nunique()) == ({"zeros"}, 3)
    for row in rows[:3].itertuples():
        env = gym.make(data.envs[row.eval_env].name)
        env.reset(seed=row.eval_seed)
        assert [env.step(0)[2] for _ in range(row.length)][-2:] == [False, True]


def test_an_env_that_is_evaluated_again_keeps_its_curve_also_after_a_resume():
    ready, state = gym.make("CartPole-v1"), None
    for _ in range(2):
        with rb.Run("run", resume=state) as run:
            tracker = run.tracker(1)
            for env in (ready, "CartPole-v1", lambda: gym.make("CartPole-v1")):
                tracker.step(1, True, False)
                run.evaluate(zeros, env, episodes=1)
            state = through_json(run.state_dict())
            run.evaluate(zeros, "MountainCar-v0", episodes=1, max_episode_steps=2)
    found = means()
    assert (len(found), len(found["CartPole-v1"])) == (2, 6)
    assert len(drawn("run")["eval/return_mean"]) == 6


def test_envs_of_one_name_that_differ_are_told_apart():
    with rb.Run("run") as run:
        for reward in (1, 2):
            run.evaluate(zeros, lambda: Scripted([[reward]]), episodes=1)  # noqa: B023
    assert list(means().values()) == [[1], [2]]


def test_policies_and_modes_at_one_step_are_never_pooled():
    with rb.Run("run") as run:
        run.evaluate(balance, "CartPole-v1", episodes=1, max_episode_steps=50, name="short")
        run.evaluate(zeros, "CartPole-v1", episodes=1, max_episode_steps=50, name="short")
        run.add_evaluation(scored(1), "deterministic", name="held out")
        run.add_evaluation(scored(3), "stochastic", name="held out")
    found = means()
    assert list(found) == [
        *("short (balance)", "short (zeros)"),
        *("held out (deterministic)", "held out (stochastic)"),
    ]
    assert found["short (zeros)"][0] < found["short (balance)"][0] == 50
    assert sum(tag.endswith("return_mean") for tag in drawn("run")) == 4


def test_a_baseline_at_a_step_of_its_own_is_no_point_of_the_agents_curve():
    with rb.Run("run") as run:
        tracker = run.tracker(1)
        for policy, score in (("agent", 5), ("agent", 9), ("random", 1)):
            tracker.step(1, True, False)
            run.add_evaluation(scored(score), "custom", policy=policy)
    assert means() == {"evaluation (agent)": [5, 9], "evaluation (random)": [1]}
    assert [value for _, value in drawn("run")["eval/return_mean"]] == [5, 9]


@pytest.mark.parametrize(
    ("policies", "mean"), [(("pi@1", "pi@2"), 9), (("pi@1", "pi@1"), 5), (("pi", "pi"), 9)]
)
def test_at_one_step_the_last_evaluation_stands_unless_the_weights_are_the_same(policies, mean):
    with rb.Run("run") as run:
        for policy, score in zip(policies, (1, 9), strict=True):
            run.add_evaluation(scored(score), "custom", policy=policy)
    assert means() == {"evaluation": [mean]}


def test_ranks_evaluations_at_one_step_are_pooled():
    for rank in range(2):
        with rb.Run("run", rank=rank, world_size=2) as run:
            run.add_evaluation(scored(1 + 8 * rank), "custom", name="test")
    assert means() == {"test": [5]}


@needs("torch")
def test_a_torch_modules_weights_are_in_its_name():
    import torch

    class Agent(torch.nn.Linear):
        def act(self, obs):
            return np.zeros(len(obs), int)

    agent = Agent(1, 1)
    with rb.Run("run") as run:
        for change in (0, 0, 1):
            agent.bias.data += change
            run.evaluate(agent.act, Scripted, episodes=1)
    first, same, other = rb.read("run").evaluations["eval_policy"]
    assert (first == same != other, first.partition("@")[0]) == (True, "Agent.act")


def test_a_value_that_only_cut_episodes_have_makes_no_group():
    tracker = rb.Tracker(2, columns={"level": "last"})
    tracker.step([1, 1], [1, 0], [0, 0], {"level": ["easy", "hard"]})
    tracker.reset()
    assert list(tracker.drain().group_by("level")) == ["easy"]


def test_a_name_must_be_text():
    with rb.Run("run") as run, pytest.raises(rb.InputError, match="name must be some text"):
        run.evaluate(zeros, Scripted, name=3)
