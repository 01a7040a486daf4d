"""An SB3 run knows its settings and envs, and resumes from the model's own checkpoints."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toys import Scripted

import rollbook as rb
from rollbook.errors import RunExistsError

pytest.importorskip("stable_baselines3")

from stable_baselines3 import A2C, DQN, PPO, TD3
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from rollbook.integrations.sb3 import RollbookCallback, resumed

pytestmark = pytest.mark.filterwarnings("ignore")


def ppo(env="CartPole-v1", **options):
    return PPO("MlpPolicy", env, **{"n_steps": 8, "batch_size": 8, "n_epochs": 1} | options)


def td3(sigma=0.1, **options):
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, sigma))
    small = {"buffer_size": 99, "policy_kwargs": {"net_arch": [4]}, "learning_starts": 4}
    return TD3("MlpPolicy", "Pendulum-v1", action_noise=noise, batch_size=4, **small, **options)


def a2c(env=None):
    return A2C("MlpPolicy", env or Scripted(), n_steps=5, policy_kwargs={"net_arch": [4]})


def identity(name, model, steps=8):
    model.learn(steps, RollbookCallback(name))
    return rb.read(name).identity


def falling(first):
    return lambda left: first * left


def normalised(**options):
    return ppo(VecNormalize(make_vec_env("CartPole-v1"), **options))


@pytest.mark.parametrize(
    ("one", "other", "named"),
    [
        (ppo, lambda: ppo("Pendulum-v1"), "Pendulum"),
        (ppo, lambda: ppo(policy_kwargs={"net_arch": [8]}), "net_arch"),
        (ppo, lambda: ppo(clip_range=0.1), "clip_range"),
        (ppo, lambda: ppo(make_vec_env("CartPole-v1", 2)), "n_envs"),
        (lambda: ppo(clip_range=falling(0.1)), lambda: ppo(clip_range=falling(0.2)), "clip_range"),
        (normalised, lambda: normalised(clip_obs=5), "clip_obs"),
        (td3, lambda: td3(0.2), "sigma"),
        (td3, lambda: td3(train_freq=2), "train_freq"),
    ],
)
def test_one_difference_tells_two_runs_apart(one, other, named):
    assert named in " ".join(identity("a", one()).differences(identity("b", other())))


def test_seeds_logging_and_defaults_that_are_spelled_out_pool():
    first = identity("runs/a", ppo(seed=1))
    spelled = {"clip_range": 0.2, "policy_kwargs": {"net_arch": [64, 64], "ortho_init": True}}
    second = identity("runs/b", ppo(seed=2, verbose=1, tensorboard_log="tb", **spelled))
    assert first.differences(second) == []
    assert rb.read("runs/b").manifest["seeds"] == {"seed": 2}


@pytest.mark.parametrize("config", [None, {"note": "mine"}])
def test_the_users_own_run_gets_the_settings_and_their_later_changes(config):
    with rb.Run("run", config) as run:
        model = ppo(clip_range=0.3).learn(8, RollbookCallback(run))
        model.gamma = 0.5
        model.learn(8, RollbookCallback(run), reset_num_timesteps=False)
    stored = rb.read("run").config
    assert stored.items() >= {"clip_range": 0.3, "gamma": 0.5, **(config or {})}.items()
    assert rb.read("run").identity.changes == ("gamma from 0.99 to 0.5 at step 8",)


def test_each_evaluation_names_its_env_policy_and_seed():
    held_out = {"rich": lambda: Scripted([[9]]), "poor": lambda: Scripted([[-1]])}
    a2c().learn(20, RollbookCallback("run", eval_envs=held_out, eval_every=10, eval_episodes=2))
    rows = rb.read("run").evaluations
    found = {name: each.returns.tolist() for name, each in rows.group_by("eval_name").items()}
    assert found == {"rich": [9] * 4, "poor": [-1] * 4}
    assert len(set(rows["eval_env"])) == len(set(rows["eval_policy"])) == 2
    assert all(policy.startswith("A2C@") for policy in rows["eval_policy"])
    assert len(set(rows["eval_seed"])) == 2


def stop_at(steps):
    def step(variables, _):
        if variables["self"].num_timesteps == steps:
            raise FloatingPointError
        return True

    return ConvertCallback(step)


@pytest.mark.parametrize("order", [1, -1])
def test_an_off_policy_model_resumes_after_learn_has_raised(order):
    def learn(model, *others):
        both = [CheckpointCallback(10, "saved"), RollbookCallback("run", resume=True)][::order]
        model.learn(30 - model.num_timesteps, [*both, *others], reset_num_timesteps=False)

    def fresh():
        return DQN("MlpPolicy", Scripted(), buffer_size=99, learning_starts=5, train_freq=1)

    for stop in (7, 17):  # The first comes before any checkpoint, so the run starts again.
        with pytest.raises(FloatingPointError):
            learn(fresh(), stop_at(stop))
    with pytest.raises(RunExistsError, match="17 steps, from no checkpoint"):
        learn(fresh())
    assert rb.read("run").status == "interrupted"
    learn(DQN.load("saved/rl_model_10_steps", Scripted()))
    data = rb.read("run")
    assert data.episodes.steps.tolist() == [2, 5, 8, 12, 15, 18, 21, 24, 27]
    assert (data.status, data.identity.changes) == ("finished", ())
    assert "did not restore the replay buffer" in " ".join(data.state.notes)

    learn(DQN.load("saved/rl_model_30_steps", Scripted()))  # Nothing is left to do.
    assert rb.read("run").manifest == data.manifest


def test_a_raise_that_the_user_catches_does_not_leave_finished():
    with rb.Run("run") as run, pytest.raises(FloatingPointError):
        a2c().learn(20, [RollbookCallback(run), stop_at(7)])
    assert rb.read("run").status == "interrupted"


def test_learn_can_be_called_again_on_the_same_callback_after_a_raise():
    model, callback = a2c(), RollbookCallback("run", resume=True)
    with pytest.raises(FloatingPointError):
        model.learn(20, [callback, stop_at(7)])
    model.learn(10, callback)
    data = rb.read("run")
    assert (data.status, data.books.clock, set(data.episodes.lengths)) == ("finished", 17, {3})


def test_a_model_of_another_run_starts_a_new_one_and_resumes_none():
    a2c().learn(10, RollbookCallback("first")).save("model")
    a2c().learn(10, RollbookCallback("second"))
    with pytest.raises(RunExistsError, match="a checkpoint of another run"):
        A2C.load("model", Scripted()).learn(10, RollbookCallback("second", resume=True))
    A2C.load("model", Scripted()).learn(10, RollbookCallback("third"))
    second, third = rb.read("second"), rb.read("third")
    assert "pretrained" in " ".join(second.identity.differences(third.identity))
    assert "another run's step 10" in " ".join(third.state.notes)


@pytest.mark.parametrize(("saved_at", "best_at"), [(25, 20), (5, 50)])
def test_after_a_rollback_the_best_model_is_of_the_best_evaluation_that_stands(saved_at, best_at):
    scores = {10: 1, 20: 5, 30: 1000, 40: 2}

    class Judge(gym.RewardWrapper):
        def reward(self, reward):
            return scores.get(model.num_timesteps, 3)

    def learn(run, *others):
        callback = RollbookCallback(
            run, lambda: Judge(Scripted([[0]])), eval_every=10, eval_episodes=1
        )
        model.learn(50 - model.num_timesteps, [callback, *others], reset_num_timesteps=False)

    model = a2c()
    learn("run", CheckpointCallback(5, "saved"))
    assert A2C.load("run/checkpoints/best_model.zip").num_timesteps == 30
    model, scores = A2C.load(f"saved/rl_model_{saved_at}_steps", Scripted()), {}
    with resumed("run", model) as run:
        learn(run)
    assert A2C.load("run/checkpoints/best_model.zip").num_timesteps == best_at
    assert rb.read("run").identity.changes == ()


def test_bests_that_no_checkpoint_can_lead_back_to_are_not_kept():
    a2c().learn(30, RollbookCallback("run", Scripted, eval_every=10, eval_episodes=1))
    assert len(list(Path("run/checkpoints/bests").iterdir())) == 1
