"""The SB3 callback evaluates the policy as it was trained, and counts only training's steps."""

import gymnasium as gym
import numpy as np
import pytest
from test_normalisers import Far
from toys import Scripted, needs, pairs

import rollbook as rb

pytest.importorskip("stable_baselines3")

from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from rollbook.integrations.sb3 import RollbookCallback

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}
pytestmark = pytest.mark.filterwarnings("ignore")


class OneLegalAction(Scripted):
    action_space = gym.spaces.Discrete(5)

    def __init__(self):
        super().__init__([[1] * 5])

    def action_masks(self):
        return np.arange(5) == self.t

    def step(self, action):
        reward = 1.0 if action == self.t else -100.0
        obs, _, *rest = super().step(action)
        return obs, reward, *rest


@needs("sb3_contrib")
@pytest.mark.parametrize("as_vec_env", [False, True])
def test_maskable_ppo_is_evaluated_with_its_masks(as_vec_env):
    from sb3_contrib import MaskablePPO

    judge = DummyVecEnv([OneLegalAction] * 2) if as_vec_env else OneLegalAction
    model = MaskablePPO("MlpPolicy", OneLegalAction(), **SMALL)
    model.learn(64, RollbookCallback("run", judge, eval_every=32))
    data = rb.read("run")
    assert set(data.episodes.returns) == set(data.evaluations.returns) == {5}
    with pytest.raises(rb.InputError, match=r"needs the method action_masks\(\)"):
        model.learn(64, RollbookCallback("other", Scripted))


class Paid(Far):
    """Pays the action, so that a return shows what the policy was given."""

    action_space = gym.spaces.Box(-9, 9, (1,), np.float32)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action[0]), *rest


def by_hand(model, env):
    """One episode's return, with the training env's statistics held still."""
    if normaliser := model.get_vec_normalize_env():
        normaliser.training = normaliser.norm_reward = False
    obs, state, total = env.reset(), None, 0.0
    for step in range(4):
        action, state = model.predict(obs, state, np.array([step == 0]), deterministic=True)
        obs, reward, _, _ = env.step(action)
        total += reward.item()
    return total


@needs("sb3_contrib")
def test_recurrent_ppo_forgets_between_evaluation_episodes():
    from sb3_contrib import RecurrentPPO

    model = RecurrentPPO("MlpLstmPolicy", Paid(), policy_kwargs={"lstm_hidden_size": 4}, **SMALL)
    model.learn(64, RollbookCallback("run", Paid(), eval_every=999, eval_episodes=3))
    data = rb.read("run")
    assert data.evaluations.returns == pytest.approx([by_hand(model, model.env)] * 3, rel=1e-5)
    assert data.episodes.lengths.tolist() == [4] * 16


@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize("stacks_first", [False, True])
def test_a_normaliser_keeps_its_place_beside_a_frame_stack(stacks_first, normalises):
    def wrapped(normalise):
        env = DummyVecEnv([Paid])
        return (
            normalise(VecFrameStack(env, 3)) if stacks_first else VecFrameStack(normalise(env), 3)
        )

    model = PPO("MlpPolicy", env := wrapped(VecNormalize), **SMALL)
    judge = wrapped(VecNormalize if normalises else lambda env: env)
    model.learn(64, RollbookCallback("run", judge, eval_every=999, eval_episodes=2))
    assert rb.read("run").evaluations.returns == pytest.approx([by_hand(model, env)] * 2, rel=1e-4)


def test_the_last_step_has_the_last_policys_evaluation_alone_and_the_columns():
    model = PPO("MlpPolicy", Paid(), **SMALL)
    columns = {"seen": rb.Column(lambda step: step.obs[:, 0], "last")}
    model.learn(64, RollbookCallback("run", Paid, eval_every=32, eval_episodes=2, columns=columns))
    data = rb.read("run")
    assert data.evaluations.steps.tolist() == [32, 32, 64, 64]
    assert data.evaluations.returns[2:] == pytest.approx([by_hand(model, model.env)] * 2, rel=1e-5)
    assert set(data.evaluations["seen"]) == set(data.episodes["seen"]) == {104}


@pytest.mark.parametrize("order", [1, -1])
def test_another_callbacks_steps_in_the_training_env_spoil_no_row(order):
    model = A2C("MlpPolicy", Scripted([[1] * 5]), seed=0)
    other = EvalCallback(model.env, eval_freq=17, n_eval_episodes=2, verbose=0)
    model.learn(200, [RollbookCallback("run"), other][::order])
    data = rb.read("run")
    assert (data.books.clock, data.books.balanced) == (200, True)
    assert len(data.episodes) > 15
    assert set(pairs(data.episodes)) == {(5, 5)}


@pytest.mark.parametrize("in_processes", [False, True])
def test_resetting_one_env_of_a_vec_env_cuts_only_its_episode(in_processes):
    makers = [lambda: Scripted([[1] * 5])] * 2
    with rb.Run("run") as run:
        envs = run.track(SubprocVecEnv(makers, "fork") if in_processes else DummyVecEnv(makers))
        envs.reset()
        for step in range(8):
            envs.step(np.zeros(2, int))
            if step == 2:
                envs.env_method("reset", indices=[0])
    envs.close()
    data = rb.read("run")
    assert (data.episodes.returns.tolist(), data.excluded.lengths.tolist()) == ([5, 5], [3, 3])
