"""Tracking Gymnasium's envs, in every version from 0.29."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toys import MODES, ScaleReward, Scripted, needs, needs_modes, play, vector, zeros

import rollbook as rb

KINDS = [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv]
pytestmark = pytest.mark.filterwarnings("ignore:.*to get variables from other wrappers")


def recorded(env, drive, **options):
    with rb.Run("run", tensorboard=False) as run:
        drive(run.track(env, **options))
    env.close()
    data = rb.read("run")
    assert data.books.balanced
    return data


def play_single(env, steps):
    env.reset()
    for _ in range(steps):
        if any(env.step(0)[2:4]):
            env.reset()


def reset_and_play(steps, mode="same_step"):
    return lambda envs: (envs.reset(), play(envs, steps, mode))


def test_a_tracked_env_is_still_the_same_kind_and_gives_the_same_values():
    plain, inner = (vector([lambda: gym.make("CartPole-v1")] * 2) for _ in range(2))
    with rb.Run("run") as run:
        tracked = run.track(inner)
        assert isinstance(tracked, gym.vector.SyncVectorEnv)
        assert isinstance(run.track(Scripted()), gym.Env)
        assert (tracked.num_envs, tracked.envs) == (2, inner.envs)
        assert type(copy.deepcopy(tracked)) is gym.vector.SyncVectorEnv
        np.testing.assert_equal(tracked.reset(seed=0), plain.reset(seed=0))
        for _ in range(30):
            np.testing.assert_equal(tracked.step([0, 1])[:4], plain.step([0, 1])[:4])
        with pytest.raises(rb.InputError, match="count twice"):
            run.track(tracked)


@needs_modes
def test_next_step_autoreset_adds_no_step_even_under_a_reward_wrapper():
    envs = vector([lambda: Scripted([[1] * 5])], "next_step")
    data = recorded(gym.wrappers.vector.TransformReward(envs, lambda r: r - 5), reset_and_play(17))
    assert data.episodes.lengths.tolist() == [5, 5, 5]
    assert data.episodes.returns.tolist() == [-20] * 3
    assert data.episodes.summary().shaped


@needs_modes
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", MODES)
def test_a_masked_reset_leaves_the_other_envs_their_sums(mode, kind):
    def drive(envs):
        envs.reset()
        play(envs, 2, mode)
        envs.reset(options={"reset_mask": np.array([True, False])})
        play(envs, 3, mode)

    data = recorded(
        vector([lambda: Scripted([[1] * 3]), lambda: Scripted([[1] * 5])], mode, kind), drive
    )
    assert data.episodes.returns.tolist() == [3, 5]
    assert data.excluded.lengths.tolist() == [2]


@needs_modes
def test_a_masked_reset_cancels_a_pending_autoreset():
    def drive(envs):
        envs.reset()
        play(envs, 3)
        envs.reset(options={"reset_mask": np.array([True])})
        play(envs, 3)

    assert recorded(vector([Scripted], "next_step"), drive).episodes.lengths.tolist() == [3, 3]


@needs_modes
def test_the_mode_is_the_envs_own_and_not_that_of_the_last_env_made():
    envs, _ = vector([Scripted], "next_step"), vector([Scripted], "same_step")
    assert recorded(envs, reset_and_play(8)).episodes.lengths.tolist() == [3, 3]


@needs_modes
def test_native_envs_reset_everything_whatever_the_mask():
    def drive(envs):
        envs.reset(seed=0)
        play(envs, 4)
        envs.reset(options={"reset_mask": np.array([True, False])})
        play(envs, 100)

    data = recorded(gym.make_vec("CartPole-v1", 2), drive)
    assert data.excluded.lengths.tolist()[:2] == [4, 4]
    assert data.episodes.returns.tolist() == data.episodes.lengths.tolist()
    assert 8 <= data.episodes.lengths.min() <= data.episodes.lengths.max() <= 11


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("kind", [None, *KINDS])
def test_an_unseen_start_is_read_from_the_envs_own_counter(kind, steps_before):
    def make():
        return gym.wrappers.TimeLimit(Scripted([[1] * 99]), 5)

    env = make() if kind is None else vector([make], kind=kind)
    env.reset()
    action = 0 if kind is None else [0]
    for _ in range(steps_before):
        env.step(action)
    data = recorded(env, lambda env: [env.step(action) for _ in range(5 - steps_before)])
    assert (data.books.finished, data.books.partial) == ((0, 3) if steps_before else (5, 0))


def test_a_step_that_fails_while_it_is_awaited_scores_no_short_episode():
    class Failing(gym.vector.AsyncVectorEnv):
        failures = 1

        def step_wait(self):
            result = super().step_wait()
            if self.failures:
                self.failures -= 1
                raise TimeoutError
            return result

    def drive(envs):
        envs.reset()
        envs.step_async([0])
        with pytest.raises(TimeoutError):
            envs.step_wait()
        play(envs, 5)

    assert recorded(vector([Scripted], kind=Failing), drive).episodes.returns.tolist() == [3]


def test_stepping_a_dead_env_scores_nothing():
    with pytest.warns(UserWarning, match="stepped after its end"):
        data = recorded(Scripted(), lambda env: (env.reset(), [env.step(0) for _ in range(5)]))
    assert (data.episodes.lengths.tolist(), data.books.partial) == ([3], 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_columns_see_the_final_step_and_not_the_reset(mode, kind):
    class Noisy(Scripted):
        def reset(self, **options):
            return super().reset(**options)[0], {"won": True, "cost": 100.0}

    infos = [[{"won": False, "cost": 1.0}, {"won": False, "cost": 2.0, "why": {"cause": "fell"}}]]
    makers = [lambda: Noisy([[0, 0]], infos), lambda: Scripted([[0] * 99])]
    columns = {"won": "any", "cost": "sum", "cause": "why.cause:last"}
    columns["t"] = rb.Column(lambda step: step.obs[..., 1], "last")
    episodes = recorded(
        vector(makers, mode, kind), reset_and_play(6, mode), columns=columns
    ).episodes
    assert len(episodes) >= 2
    assert [set(episodes[name]) for name in columns] == [{False}, {3}, {"fell"}, {2}]


@pytest.mark.parametrize("mode", MODES)
def test_infos_may_hold_inner_dicts_and_lists_of_any_length(mode):
    def make(steps, path):
        info = {"costs": {"fuel": 2, 7: 0}, "path": path}
        return lambda: Scripted([[1] * steps], [[info] * steps])

    envs = vector([make(2, [0]), make(2, [0, 1]), make(3, [])], mode)
    played = rb.evaluate(zeros, envs, 3, columns={"fuel": "costs.fuel:sum"})
    assert played["fuel"].tolist() == [4, 4, 6]


class EpisodicLife(gym.Wrapper):
    """Ends an episode at each death, and really resets only when the game is over."""

    over = True

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.obs, self.over = obs, terminated or truncated
        return obs, reward, terminated or info["died"], truncated, info

    def reset(self, **options):
        return self.env.reset(**options) if self.over else (self.obs, {})


class SignReward(gym.RewardWrapper):
    def reward(self, reward):
        return float(np.sign(reward))


def three_lives(record=True):
    deaths = [{"died": step % 2 == 1, "lives": 3 - (step + 1) // 2} for step in range(6)]
    env = Scripted([[30, 0, 0, 0, 25, 25]], [deaths])
    return SignReward(EpisodicLife(gym.wrappers.RecordEpisodeStatistics(env) if record else env))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", [None, *MODES])
def test_three_clipped_lives_are_one_raw_episode(mode, kind):
    if mode is None:
        data = recorded(three_lives(), lambda env: play_single(env, 13))
    else:
        data = recorded(vector([three_lives], mode, kind), reset_and_play(17, mode))
    assert (data.episodes.returns.tolist(), data.episodes.lengths.tolist()) == ([80] * 2, [6] * 2)
    assert data.state.sources[0].reward == "record"


@pytest.mark.parametrize("mode", [None, *MODES])
def test_evaluation_plays_whole_games_while_the_learner_sees_lives(mode):
    def env():
        return three_lives if mode is None else vector([three_lives] * 2, mode)

    assert rb.evaluate(zeros, env(), 5).returns.tolist() == [80] * 5
    rollout = rb.collect(zeros, env(), 6, batch_mode="complete_episodes")
    assert (rollout.rewards.tolist(), rollout.terminated.sum()) == ([1, 0, 0, 0, 1, 1], 3)
    assert (rollout.t.tolist(), rollout.episodes.returns.tolist()) == (list(range(6)), [80])


def test_a_reset_that_a_lives_wrapper_swallows_scores_no_short_game():
    data = recorded(three_lives(), lambda env: (play_single(env, 3), play_single(env, 9)))
    assert (data.episodes.lengths.tolist(), data.books.cut, data.books.partial) == ([6], 3, 3)


def test_wrappers_that_rollbook_applies_cannot_change_the_score():
    def bare():
        return three_lives(record=False).unwrapped

    episodes = rb.evaluate(zeros, bare, 3, wrappers=[EpisodicLife, SignReward])
    assert (episodes.returns.tolist(), episodes.summary().shaped) == ([80] * 3, False)


def test_a_game_that_times_out_with_lives_left_ends_there():
    def make():
        alive = [{"died": step == 0, "lives": 2} for step in range(9)]
        game = Scripted([[10] * 9, [5] * 3], [alive, alive])
        return EpisodicLife(gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(game, 4)))

    assert recorded(make(), lambda env: play_single(env, 7)).episodes.returns.tolist() == [40, 15]


def test_normalised_rewards_score_raw_in_every_output(command):
    env = gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(Scripted([[20, 40]])))
    assert recorded(env, lambda env: play_single(env, 4)).episodes.returns.tolist() == [60, 60]
    assert "60 ± 0 over 2 episodes\n" in command("show", "run")[1]


def test_a_reward_known_to_be_shaped_is_named_so(command):
    data = recorded(ScaleReward(Scripted([[20, 40]])), lambda env: play_single(env, 2))
    assert data.episodes.returns.tolist() == [6]
    assert "shaped reward" in command("show", "run")[1]


def test_a_limit_outside_the_recorder_does_not_lose_episodes():
    env = gym.wrappers.TimeLimit(gym.wrappers.RecordEpisodeStatistics(Scripted([[1] * 9])), 2)
    assert recorded(env, lambda env: play_single(env, 4)).episodes.returns.tolist() == [2, 2]


@needs_modes
def test_a_vector_recorder_gives_the_raw_score_even_where_a_masked_reset_wipes_it():
    envs = gym.wrappers.vector.RecordEpisodeStatistics(vector([Scripted] * 2, "next_step"))

    def drive(envs):
        envs.reset()
        play(envs, 5)
        envs.reset(options={"reset_mask": np.array([True, False])})
        play(envs, 3)

    data = recorded(gym.wrappers.vector.NormalizeReward(envs), drive)
    assert (data.episodes.returns.tolist(), data.books.partial) == ([3] * 4, 0)


def test_a_wrapped_env_gives_the_same_episodes_and_a_second_limit_is_an_error():
    def wrapped():
        return gym.make("Pendulum-v1")

    def still(obs):
        return np.zeros((len(obs), 1), np.float32)

    by_name = rb.evaluate(still, "Pendulum-v1", 2)
    assert (
        rb.evaluate(still, wrapped, 2, max_episode_steps=200).returns.tolist()
        == by_name.returns.tolist()
    )
    assert rb.evaluate(still, "Pendulum-v1", 1, max_episode_steps=300).lengths[0] == 300
    with pytest.raises(rb.InputError, match=r"max_episode_steps=300 cannot take effect.*200"):
        rb.evaluate(still, wrapped, max_episode_steps=300)


def test_action_repeat_stops_at_the_end_and_sums_terms_over_inner_steps():
    def make():
        return Scripted([[1] * 10], [[{"term": 0.5}] * 10])

    episodes = rb.evaluate(zeros, make, 1, action_repeat=4, columns={"term": "sum"})
    assert (episodes.returns[0], episodes.lengths[0], episodes["term"][0]) == (10, 3, 5)


RECORDER = gym.wrappers.RecordEpisodeStatistics


def fifty():
    return Scripted([[10] * 5])


class ActionPenalty(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward - 3, *rest


class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 1


@pytest.mark.parametrize("make", [fifty, lambda: Bonus(RECORDER(fifty()))])
def test_a_single_env_that_resets_itself(make):
    wrapper = getattr(gym.wrappers, "Autoreset", None) or gym.wrappers.AutoResetWrapper
    data = recorded(wrapper(make()), lambda env: (env.reset(), [env.step(0) for _ in range(18)]))
    assert (data.episodes.returns.tolist(), data.episodes.lengths.tolist()) == ([50] * 3, [5] * 3)


@pytest.mark.parametrize("kind", KINDS)
def test_each_envs_own_wrappers_decide_its_score(kind):
    makers = [fifty, lambda: ActionPenalty(RECORDER(fifty())), lambda: Bonus(RECORDER(fifty()))]
    assert (
        recorded(vector(makers, kind=kind), reset_and_play(5)).episodes.returns.tolist() == [50] * 3
    )
    assert (
        rb.evaluate(zeros, lambda: vector([fifty, lambda: Bonus(fifty())], kind=kind), 2)
        .summary()
        .shaped
    )


@needs_modes
def test_a_record_under_another_key():
    def make():
        return Bonus(RECORDER(fifty(), stats_key="stats"))

    for env in (make, vector([make]), vector([make], "next_step")):
        assert rb.evaluate(zeros, env, 2).returns.tolist() == [50, 50]


@pytest.mark.parametrize("wrappers", [(), [Bonus]])
def test_a_limit_above_a_shaped_recorder_keeps_the_raw_score(wrappers):
    def make():
        return Bonus(RECORDER(fifty()))

    assert rb.evaluate(zeros, make, 2, max_episode_steps=3, wrappers=wrappers).returns.tolist() == [
        30,
        30,
    ]
    data = recorded(gym.wrappers.TimeLimit(make(), 4), lambda env: play_single(env, 8))
    assert data.episodes.returns.tolist() == [40, 40]


def test_an_ending_is_a_lost_life_only_if_lives_fell():
    class Quit(gym.Wrapper):
        def step(self, action):
            obs, reward, _, truncated, info = self.env.step(action)
            return obs, reward, obs[1] == 3, truncated, info

    def make():
        return Quit(RECORDER(Scripted([[10] * 5], [[{"lives": 3}] * 5])))

    for env in (make, vector([make])):
        assert rb.evaluate(zeros, env, 2, step_cap=99).returns.tolist() == [30, 30]


def test_a_lives_wrapper_cannot_swallow_an_episodes_seed():
    class Firing(gym.Wrapper):
        def reset(self, **options):
            self.env.reset(**options)
            return self.env.step(0)[0], {}

    class Seeded(Scripted):
        def reset(self, *, seed=None, options=None):
            self.episodes, self.infos = [[0, seed or 0]], [[{"died": False}] * 2]
            return super().reset()

    def scores(width):
        episodes = rb.evaluate(
            zeros, lambda: Firing(EpisodicLife(RECORDER(Seeded()))), 3, num_envs=width
        )
        return episodes.returns.tolist()

    assert scores(1) == scores(3)


def test_an_evaluation_gets_frozen_copies_of_the_tracked_envs_normaliser():
    def make():
        return gym.wrappers.NormalizeObservation(fifty())

    seen = []
    with rb.Run("run") as run:
        env = run.track(make())
        play_single(env, 50)
        mean, deviation = env.obs_rms.mean.copy(), env.obs_rms.var**0.5
        run.evaluate(lambda obs: seen.append(obs[0, 1]) or zeros(obs), make, episodes=4, num_envs=1)
    np.testing.assert_allclose(seen, (np.tile(range(5), 4) - mean[1]) / deviation[1], rtol=1e-5)
    np.testing.assert_array_equal(env.obs_rms.mean, mean)


@needs_modes
def test_no_repeat_is_added_to_a_frame_skip():
    def make():
        return gym.wrappers.MaxAndSkipObservation(Scripted([[1] * 10]), 4)

    assert rb.evaluate(zeros, make, 1, action_repeat=4).lengths[0] == 3


def test_an_envs_own_helper_named_env_is_not_a_wrapped_env():
    class Engine:
        def step(self):
            pass

    env = fifty()
    env.env = Engine()
    assert rb.evaluate(zeros, env, 1).returns[0] == 50
    assert rb.diagnose(env).episodes > 0


class OldTwoStep:
    observation_space = spaces.Discrete(11)
    action_space = spaces.Discrete(10)

    def reset(self):
        self.t = 0
        return 10

    def step(self, action):
        self.t += 1
        return action, action if self.t == 2 else 0, self.t == 2, {}


def test_envs_in_the_old_gym_manner():
    rollout = rb.collect(lambda obs: np.full(len(obs), 7), OldTwoStep, 4)
    assert (rollout.obs.tolist(), rollout.rewards.tolist()) == ([10, 7] * 2, [0, 7] * 2)
    with rb.Run("run") as run:
        env = run.track(OldTwoStep())
        assert (env.reset(), env.step(3), env.step(4)) == (10, (3, 0, False, {}), (4, 4, True, {}))
    assert rb.read("run").episodes.returns.tolist() == [4]


@needs("gym")
@pytest.mark.filterwarnings("ignore")
def test_the_real_old_gym():
    import gym as old

    def still(obs):
        return np.zeros((len(obs), 1), np.float32)

    first, second = (
        rb.evaluate(still, lambda: old.make("Pendulum-v1"), 3, num_envs=n) for n in (1, 3)
    )
    assert (set(first.lengths), set(first["end"])) == ({200}, {"truncated"})
    assert first.returns.tolist() == second.returns.tolist()


SPACES = [
    spaces.Box(0, 255, (3, 2), np.uint8),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(3),
    spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))]),
    spaces.Dict(b=spaces.MultiBinary(2), a=spaces.Dict(x=spaces.Box(-1, 1, ()))),
]


class Sampled(Scripted):
    def __init__(self, space):
        super().__init__()
        self.observation_space = space

    def reset(self, **options):
        return self.observation_space.sample(), super().reset(**options)[1]

    def step(self, action):
        return self.observation_space.sample(), *super().step(action)[1:]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_every_kind_of_observation_is_collected(space):
    for env in (lambda: Sampled(space), vector([lambda: Sampled(space)] * 2)):
        rollout = rb.collect(zeros, env, 6, num_envs=2)
        assert gym.vector.utils.batch_space(spaces.Tuple([space] * 2), 6).contains(
            (rollout.obs, rollout.next_obs)
        )
        assert rollout.episodes.lengths.tolist() == [3, 3]


@needs("jax")
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_every_kind_of_observation_is_trained_on_and_loads(space):
    settings = {"steps": 32, "rollout_steps": 4, "epochs": 1, "hidden": 4, "progress": False}
    result = rb.train("ppo", lambda: Sampled(space), **settings)
    assert rb.load_policy(result.path)(space.sample()) in (0, 1)
    assert result.evaluation.returns.tolist() == [3] * 10
