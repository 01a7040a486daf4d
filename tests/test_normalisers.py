"""An evaluation observes as training did, wherever a user's wrapper normalises."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation
from test_gymnasium import KINDS
from toys import Scripted, needs, needs_modes, play, vector, zeros

import rollbook as rb


class Far(Scripted):
    """Observes 100 to 104, which have a mean of 102 and a deviation of 1.41."""

    def __init__(self):
        super().__init__([[1] * 4])

    def reset(self, **options):
        return np.full(2, 100, np.float32), super().reset(**options)[1]

    def step(self, action):
        return np.full(2, 101 + self.t, np.float32), *super().step(action)[1:]


def normalising():
    return NormalizeObservation(Far())


STANDARD = pytest.approx([-1.41, -0.71, 0, 0.71], abs=0.03)


def observed(training, evaluation, *, closed=False, like=False, see=lambda obs: obs, **options):
    seen = []
    with rb.Run("run", resume="restart") as run:
        envs = run.track(training)
        envs.reset(seed=0)
        play(envs, 1000)
        if closed:
            envs.close()
        env = envs if evaluation is None else evaluation
        options |= {"normalise_like": envs} if like else {}
        run.evaluate(
            lambda obs: seen.append(see(obs)[0, 0]) or zeros(obs), env, episodes=1, **options
        )
    if closed or not hasattr(training.unwrapped, "envs"):
        training.close()
    return seen[-4:]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("evaluation", ["function", "bare", "async", "tracked", "closed"])
def test_statistics_in_sub_envs(kind, evaluation):
    ready = vector([normalising], kind=KINDS[1]) if evaluation == "async" else None
    env = {"bare": Far, "async": ready, "tracked": None}.get(evaluation, normalising)
    training = vector([normalising] * 2, kind=kind)
    assert (
        observed(training, env, closed=evaluation == "closed", like=evaluation == "bare")
        == STANDARD
    )


@needs_modes
def test_statistics_in_a_vector_wrapper():
    def training():
        return gym.wrappers.vector.NormalizeObservation(vector([Far] * 2, "next_step"))

    assert observed(training(), Far, like=True) == STANDARD
    assert observed(training(), normalising) == STANDARD
    assert observed(training(), Far, wrappers=[NormalizeObservation]) == STANDARD
    assert observed(training(), Far, normalise_like=False) == [100, 101, 102, 103]


@pytest.mark.parametrize("kind", KINDS)
def test_in_an_env_with_no_normaliser_a_policy_must_be_seen_to_normalise(kind):
    training = vector([normalising], kind=kind)
    held = training.envs[0].obs_rms if kind is KINDS[0] else None

    def see(obs):
        moments = held or training.get_attr("obs_rms")[0]
        return (obs - moments.mean) / np.sqrt(moments.var)

    assert observed(training, Far, see=see) == STANDARD
    with pytest.raises(rb.InputError, match=r"this env does not.*normalise_like="):
        observed(vector([normalising]), Far)


def test_another_task_takes_no_statistics():
    assert len(observed(vector([normalising]), "CartPole-v1")) == 4


def test_evaluating_in_the_training_env_only_pauses_its_statistics():
    training = vector([normalising, lambda: NormalizeObservation(Scripted())])
    observed(training, None)
    assert training.envs[1].obs_rms.mean[1] == pytest.approx(1.5, abs=0.01)
    count = training.envs[0].obs_rms.count
    training.reset()
    assert training.envs[0].obs_rms.count == count + 1
    assert count == pytest.approx(1 + 1000 + 250, abs=0.01)


class Doubled(gym.ObservationWrapper):
    def observation(self, obs):
        return 2 * obs


def test_the_normaliser_goes_beneath_the_wrappers_that_followed_it():
    def training():
        return vector([lambda: Doubled(normalising())])

    assert np.divide(observed(training(), lambda: Doubled(Far()), like=True), 2) == STANDARD
    with pytest.raises(rb.InputError, match="with that wrapper in the same place"):
        observed(training(), Far, like=True)


@needs("jax")
def test_training_refuses_a_normaliser_in_a_worker():
    envs = vector([normalising], kind=gym.vector.AsyncVectorEnv)
    with pytest.raises(rb.InputError, match="NormalizeObservation keeps statistics"):
        rb.train("ppo", envs)
    envs.close()
