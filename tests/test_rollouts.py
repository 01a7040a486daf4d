import gymnasium as gym
import numpy as np
import pytest
from toys import MODES, Counting, Scripted, TwoStep, needs_modes, pairs, vector, zeros

import rollbook as rb


@pytest.mark.parametrize("num_envs", [1, 4])
def test_complete_episodes_come_in_order(num_envs):
    rng = np.random.default_rng(0)

    def policy(obs):
        return rng.integers(10, size=len(obs))

    rollout = rb.collect(
        policy, TwoStep, steps=10, batch_mode="complete_episodes", num_envs=num_envs
    )
    assert rollout.episode.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert rollout.t.tolist() == [0, 1] * 5
    assert rollout.obs[::2].tolist() == [10] * 5
    assert rollout.obs[1::2].tolist() == rollout.actions[::2].tolist()
    assert rollout.rewards[::2].tolist() == [0] * 5
    assert rollout.rewards[1::2].tolist() == rollout.actions[1::2].tolist()


@needs_modes
def test_a_reset_only_row_is_no_transition():
    envs, calls = vector([Scripted], "next_step"), []
    rollout = rb.collect(lambda obs: calls.append(1) or zeros(obs), envs, steps=6)
    assert len(calls) == 7
    assert rollout.obs.tolist() == [[episode, t] for episode in (0, 1) for t in (0, 1, 2)]
    assert rollout.next_obs.tolist() == [[episode, t] for episode in (0, 1) for t in (1, 2, 3)]
    assert rollout.terminated.tolist() == [False, False, True] * 2


@pytest.mark.parametrize("batch_mode", ["truncate_episodes", "complete_episodes"])
@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("steps", [1, 7, 100, 4000])
def test_samples_name_the_episodes_that_the_tracker_counts(batch_mode, mode, steps):
    env = Counting if mode is None else vector([Counting] * 3, mode)
    rollout = rb.collect(zeros, env, steps, batch_mode=batch_mode, num_envs=3)
    ids, starts, lengths = np.unique(rollout.episode, return_index=True, return_counts=True)
    assert rollout.t.tolist() == [t for length in lengths for t in range(length)]
    follows = rollout.t[1:] > 0
    np.testing.assert_array_equal(rollout.obs[1:][follows], rollout.next_obs[:-1][follows])
    ended = (rollout.terminated | rollout.truncated)[starts + lengths - 1]
    sums = dict(zip(ids[ended], np.add.reduceat(rollout.rewards, starts)[ended], strict=True))
    assert sums == dict(zip(rollout.episodes.ids, rollout.episodes.returns, strict=True))
    if batch_mode == "truncate_episodes":
        assert len(rollout) == steps
    else:
        assert ended.all()
        assert len(rollout) - lengths[-1] < steps <= len(rollout)


def test_start_states_do_not_depend_on_the_number_of_envs():
    def first_observations(num_envs, seed=5):
        rollout = rb.collect(zeros, "CartPole-v1", 200, num_envs=num_envs, seed=seed)
        return rollout.obs[rollout.t == 0][:12].tolist()

    assert first_observations(1) == first_observations(3) == first_observations(8)
    assert len(set(map(tuple, first_observations(1) + first_observations(1, seed=6)))) == 24


def test_evaluation_gives_the_same_episodes_for_any_number_of_envs():
    results = [rb.evaluate(zeros, Counting, 25, num_envs=width, seed=3) for width in (1, 4, 32)]
    results += [rb.evaluate(zeros, vector([Counting] * 6, mode), 25, seed=3) for mode in MODES]
    assert results[0].ids.tolist() == list(range(25))
    for result in results[1:]:
        assert result.returns.tolist() == results[0].returns.tolist()
    assert pairs(rb.evaluate(zeros, Counting, 25, seed=4)) != pairs(results[0])


class ShortOrLong(Scripted):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.episodes = [[1] * self.np_random.choice([10, 100])]
        return result


def test_evaluation_does_not_favour_short_episodes():
    trials = [rb.evaluate(zeros, ShortOrLong, 16, num_envs=16, seed=seed) for seed in range(100)]
    assert np.mean([trial.summary().mean for trial in trials]) == pytest.approx(55, abs=3.5)


def test_evaluation_leaves_global_random_streams_alone():
    before = np.random.get_state()[1].tolist()  # noqa: NPY002
    rb.evaluate(zeros, "CartPole-v1", 3)
    assert np.random.get_state()[1].tolist() == before  # noqa: NPY002


def test_the_final_observation_survives_an_env_that_reuses_its_array():
    class Reusing(gym.ObservationWrapper):
        def observation(self, obs):
            self.buffer = getattr(self, "buffer", obs)
            self.buffer[:] = obs
            return self.buffer

    rollout = rb.collect(zeros, lambda: Reusing(Scripted(ending="both")), 4)
    assert rollout.obs.tolist() == [[0, 0], [0, 1], [0, 2], [1, 0]]
    assert rollout.next_obs[2].tolist() == [0, 3]
    assert (rollout.terminated[2], rollout.truncated[2]) == (True, False)


@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_stateful_policy_gets_its_state_starts_masks_and_randomness(mode):
    class Masked(gym.Wrapper):
        def reset(self, **options):
            return self.env.reset(**options)[0], {"action_mask": np.array([1, 0])}

        def step(self, action):
            return *self.env.step(action)[:4], {"action_mask": np.array([0, 1])}

    class Counter:
        def initial_state(self, num_envs):
            return np.full(num_envs, 99)

        def act(self, obs, state, *, starts, rng, action_mask):
            state = np.where(starts, 0, state + 1)
            playing = obs[:, 1] < 3
            assert state[playing].tolist() == obs[playing, 1].tolist()
            assert isinstance(rng, np.random.Generator)
            return action_mask.argmax(axis=1), state

    def make():
        return Masked(Scripted())

    rollout = rb.collect(Counter(), make if mode is None else vector([make], mode), 9)
    assert rollout.actions.tolist() == [0, 1, 1] * 3


def test_an_env_that_never_ends_stops_at_the_cap():
    with pytest.raises(rb.InputError, match=r"still going after 300 steps.*step_cap"):
        rb.evaluate(zeros, lambda: Scripted([[0] * 301]), 1, step_cap=300)
    assert rb.evaluate(zeros, lambda: Scripted([[1] * 999]), 1, max_episode_steps=7).returns[0] == 7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rb.evaluate(zeros, "Cartpole-v1"), "did you mean 'CartPole-v1'"),
        (lambda: rb.evaluate(zeros, Scripted, 0), "episodes must be"),
        (lambda: rb.evaluate(zeros, Scripted, env_kwarg={}), "did you mean 'env_kwargs'"),
        (lambda: rb.evaluate(lambda obs: 0, Scripted), r"action has shape \(\).*\(10,\)"),
        (lambda: rb.evaluate("policy", Scripted), "a policy is a callable"),
        (lambda: rb.evaluate(zeros, lambda: 3), "int is not an env"),
        (lambda: rb.evaluate(zeros, lambda env=Scripted(): env), "the same env each time"),  # noqa: B008
        (lambda: rb.evaluate(zeros, vector([Scripted] * 2), num_envs=3), "num_envs=3.*batch of 2"),
        (lambda: rb.collect(zeros, Scripted, 5, batch_mode="complete"), "complete_episodes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(rb.InputError, match=message):
        call()
