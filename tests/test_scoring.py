"""Scores and labels come from what wrappers are seen to do, whatever they are called."""

import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit
from test_gymnasium import KINDS, play_single, recorded, reset_and_play, three_lives
from toys import MODES, Scripted, needs, needs_modes, play, vector, zeros
from witness import Ending, Paying, Repeating

import rollbook as rb


def steady(*lengths, reward=1):
    return Scripted([[reward] * length for length in lengths])


def bonus(env):
    return Paying(env, lambda reward: reward + 5)


class RewardLogger(Paying):
    def __init__(self, env):
        super().__init__(env, float)


class BatteryLife(Ending):
    def __init__(self, env):
        super().__init__(env, 4, terminates=True)


def label(data):
    return data.state.sources[0].reward


@needs("stable_baselines3")
def test_a_limit_outside_a_monitor_takes_the_episodes_own_total():
    from stable_baselines3.common.monitor import Monitor

    def make():
        return TimeLimit(RewardLogger(Monitor(steady(2, 99, reward=5))), 5)

    assert rb.evaluate(zeros, make(), 6).returns.tolist() == [10, 25] * 3
    assert (
        recorded(make(), lambda env: play_single(env, 21)).episodes.returns.tolist() == [10, 25] * 3
    )
    tiny = bonus(Monitor(steady(1, reward=1e-7)))
    assert rb.evaluate(zeros, tiny, 2).returns.tolist() == [1e-7] * 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", MODES)
def test_a_limit_outside_a_recorder_mixes_no_shaped_scores_in(kind, mode):
    makers = [lambda n=n: TimeLimit(bonus(RecordEpisodeStatistics(steady(n))), 6) for n in (5, 10)]
    data = recorded(vector(makers, mode, kind), reset_and_play(14, mode))
    assert (data.episodes.returns.tolist(), label(data)) == ([5, 6, 5, 6], "record")


def test_an_ending_that_resets_the_env_is_no_lost_life():
    for width in (1, 3):
        played = rb.evaluate(zeros, lambda: steady(9), 6, wrappers=[BatteryLife], num_envs=width)
        assert (played.returns.tolist(), played.summary().shaped) == ([4] * 6, False)
    ready = BatteryLife(RecordEpisodeStatistics(steady(2, 9, 3, 9, 1)))
    assert rb.evaluate(zeros, ready, 5).returns.tolist() == [2, 4, 3, 4, 1]


def test_an_ending_that_no_reset_follows_counts_only_if_its_like_were_final():
    def ends(steps):
        env = BatteryLife(RecordEpisodeStatistics(steady(9)))
        with rb.Run(f"run-{steps}") as run:
            env = run.track(env)
            for step in range(steps):
                if step % 4 == 0:
                    env.reset()
                env.step(0)
        summary = rb.read(run.path).episodes.summary()
        return summary.count, summary.cut

    assert (ends(4), ends(8)) == ((0, 1), (2, 0))


@pytest.mark.parametrize(
    ("wrapper", "score", "shaped"), [(bonus, 60, True), (RewardLogger, 10, False)]
)
def test_a_label_is_true_for_a_registered_id_and_in_other_processes(wrapper, score, shaped):
    def make():
        return wrapper(steady(10))

    gym.register(name := f"Wrapped{score}-v0", make)
    for env in (name, make, *(vector([make], kind=kind) for kind in KINDS)):
        summary = rb.evaluate(zeros, env, 2).summary()
        assert (summary.mean, summary.shaped) == (score, shaped)


@needs("jax")
def test_training_stores_a_label_that_shows_only_as_it_plays():
    def make():
        return Paying(Scripted([[1] * 5, [3] * 5]), np.sign)

    settings = {"num_envs": 1, "rollout_steps": 4, "hidden": 4, "epochs": 1, "progress": False}
    assert label(rb.train("ppo", make, steps=4, eval_episodes=0, **settings).run) == "seen"
    assert label(rb.train("ppo", make, steps=12, eval_episodes=0, **settings).run) == "shaped"


def test_a_wrapper_that_joins_games_is_labelled():
    class Trials(gym.Wrapper):
        def step(self, action):
            obs, reward, terminated, truncated, info = self.env.step(action)
            if terminated and self.unwrapped.episode % 2 == 0:
                return self.env.reset()[0], reward, False, False, info
            return obs, reward, terminated, truncated, info

    summary = rb.evaluate(zeros, Trials(RecordEpisodeStatistics(steady(3))), 2).summary()
    assert (summary.mean, summary.shaped) == (6, True)


def test_wrappers_may_keep_their_env_under_any_name():
    class Hiding(gym.Env):
        def __init__(self, env):
            self.kept, self.observation_space = env, env.observation_space
            self.action_space = env.action_space

        def reset(self, **options):
            return self.kept.reset(**options)

        def step(self, action):
            obs, reward, *rest = self.kept.step(action)
            return obs, -reward, *rest

    assert rb.evaluate(zeros, Scripted, 2, wrappers=[Hiding]).returns.tolist() == [3, 3]


@needs("stable_baselines3")
def test_a_vec_monitor_hides_no_monitor_beneath_it():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

    envs = VecMonitor(VecNormalize(DummyVecEnv([three_lives] * 2)))
    assert rb.evaluate(zeros, envs, 4).returns.tolist() == [80] * 4


@needs_modes
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_a_vector_wrapper_that_ends_episodes_and_resets_them(mode):
    class VectorLimit(gym.vector.VectorWrapper):
        ages = 0

        def step(self, actions):
            obs, rewards, terminated, _, info = self.env.step(actions)
            self.ages = (self.ages + (rewards != 0)) * ~terminated
            if (late := self.ages >= 4).any():
                self.env.reset(options={"reset_mask": late.copy()})
                self.ages *= ~late
            return obs, rewards, terminated, late, info

    envs = VectorLimit(vector([lambda: steady(9), lambda: steady(3)], mode))
    episodes = recorded(envs, reset_and_play(16)).episodes
    assert set(zip(episodes.envs, episodes.lengths, episodes["end"], strict=True)) == {
        (0, 4, "truncated"),
        (1, 3, "terminated"),
    }
    assert (len(episodes.where(env=0)), episodes.summary().shaped) == (4, False)


@needs_modes
def test_a_vector_wrapper_that_repeats_steps_joins_no_games():
    class VectorRepeat(gym.vector.VectorWrapper):
        def step(self, actions):
            _, first, ended, _, _ = self.env.step(actions)
            obs, second, terminated, truncated, info = self.env.step(actions)
            return obs, first + second, ended | terminated, truncated, info

    makers = [lambda n=n: RecordEpisodeStatistics(steady(n)) for n in (4, 3)]
    data = recorded(VectorRepeat(vector(makers)), reset_and_play(6))
    assert data.episodes.where(env=0).returns.tolist() == [4] * 3
    assert set(data.episodes.where(env=1).returns) == {3}


class Settling(gym.Wrapper):
    def reset(self, **options):
        self.env.reset(**options)
        self.step(0)
        return self.step(0)[0], {}

    def step(self, action):
        return self.env.step(action)


def scores_of(make, mode, steps=20):
    if mode is None:
        data = recorded(make(), lambda env: play_single(env, steps))
    else:
        data = recorded(vector([make], mode), reset_and_play(steps, mode))
    return data.episodes.returns.tolist()[:3], label(data)


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize(
    ("make", "found"),
    [
        (lambda: Settling(steady(5)), ([3] * 3, "shaped")),
        (lambda: Settling(RecordEpisodeStatistics(steady(5))), ([5] * 3, "record")),
        (lambda: RewardLogger(RecordEpisodeStatistics(Settling(steady(5)))), ([3] * 3, "shaped")),
    ],
)
def test_a_wrappers_calls_of_its_own_step_are_no_steps_of_the_agent(make, found, mode):
    assert scores_of(make, mode) == found


def test_an_env_whose_reset_takes_a_step_of_its_own_is_not_shaped():
    class Lander(Scripted):
        def reset(self, **options):
            super().reset(**options)
            return self.step(0)[0], {}

    assert scores_of(lambda: RewardLogger(Lander()), None) == ([2] * 3, "seen")


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("record", [RecordEpisodeStatistics, gym.Wrapper])
def test_a_wrapper_may_put_another_env_inside_itself(mode, record):
    class Tasks(gym.Wrapper):
        turn = 0

        def reset(self, **options):
            self.env, self.turn = record(steady(5, reward=1 + self.turn % 2)), self.turn + 1
            return self.env.reset(**options)

    scores, source = scores_of(lambda: Tasks(record(steady(1))), mode)
    assert (scores, source != "shaped") == ([5, 10, 5], True)
    played = rb.evaluate(zeros, Scripted, 3, wrappers=[Tasks, bonus], num_envs=1)
    assert (played.returns.tolist(), played.summary().shaped) == ([5, 10, 5], False)


@pytest.mark.parametrize(
    ("keep", "found"), [(lambda f: f, (5, "record")), (partial, (50, "shaped"))]
)
def test_a_wrapper_that_has_kept_the_step_method(keep, found):
    class Quick(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.inner_step, self.frame_skip = keep(env.step), None

        def step(self, action):
            obs, reward, *rest = self.inner_step(action)
            return obs, 10 * reward, *rest

    scores, source = scores_of(lambda: Quick(RecordEpisodeStatistics(steady(5))), "same_step")
    assert (set(scores), source) == ({found[0]}, found[1])


@pytest.mark.filterwarnings("ignore:an env was stepped")
def test_steps_past_the_end_change_no_label():
    data = recorded(
        RewardLogger(steady(2)), lambda env: (env.reset(), [env.step(0) for _ in range(5)])
    )
    assert (data.episodes.returns.tolist(), label(data)) == ([2], "seen")


def test_rounding_in_a_repeat_is_no_shaping():
    class Single(Scripted):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, np.float32(reward), *rest

    def make():
        return Repeating(Single([[1000.1, 0.001, -1000.1] * 2]), 3, careless=False)

    assert not rb.evaluate(zeros, make, 2).summary().shaped


@pytest.mark.filterwarnings("ignore")
def test_a_tracked_env_passes_the_checker_and_can_be_saved_by_its_attributes():
    from gymnasium.utils.env_checker import check_env

    with rb.Run("run") as run:
        check_env(run.track(gym.make("CartPole-v1").unwrapped), skip_render_check=True)
        env = run.track(base := steady(9))
        env.reset()
        vars(base).update(copy.deepcopy(vars(base)))
        for _ in range(3):
            env.step(0)
    assert (base.t, "step" in vars(base)) == (3, False)


def test_watching_leaves_no_trace_on_an_env_or_its_copies():
    base = steady(5)
    env = Ending(RewardLogger(base), 3, terminates=True)
    before = [set(vars(layer)) for layer in (env, env.env, base)]
    with rb.Run("run") as run:
        tracked = run.track(env)
        tracked.reset()
        for twin in (copy.copy(base), copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
            twin.step(0)
            assert "step" not in vars(twin) | vars(twin.unwrapped)
        assert b"rollbook" not in pickle.dumps(env)
        assert base.calls == 0
        play_single(tracked, 3)
    rb.evaluate(zeros, env, 1)
    generator = {"_np_random", "_np_random_seed"}
    assert [set(vars(layer)) - generator for layer in (env, env.env, base)] == before
    assert rb.read("run").episodes.returns.tolist() == [3]


@needs_modes
def test_workers_started_afresh_are_watched_too():
    envs = gym.vector.AsyncVectorEnv([three_lives], context="spawn")
    with rb.Run("run") as run:
        tracked = run.track(envs)
        tracked.reset()
        play(tracked, 18)
    assert set(envs.step([0])[-1]) <= {"lives", "_lives", "died", "_died"}
    envs.close()
    assert rb.read("run").episodes.returns.tolist() == [80, 80]


@pytest.mark.parametrize("batched", [False, True])
def test_an_observation_that_its_space_would_change_is_refused(batched):
    class Scaled(Scripted):
        observation_space = gym.spaces.Box(0, 255, (2,), np.uint8)

        def step(self, action):
            return np.float32([0.25, 0.75]), *super().step(action)[1:]

    class Batch(gym.vector.VectorEnv):
        num_envs, metadata = 1, {"autoreset_mode": "same_step"}
        single_observation_space, single_action_space = (
            Scaled.observation_space,
            Scaled.action_space,
        )

        def __init__(self):
            self.closed = True

        def reset(self, **_):
            return np.zeros((1, 2), np.float32), {}

        def step(self, actions):
            return np.float32([[0.25, 0.75]]), np.ones(1), np.ones(1, bool), np.zeros(1, bool), {}

    with pytest.raises(rb.InputError, match=r"holds 0\.25, which Box.*uint8.* would turn into 0"):
        rb.collect(zeros, Batch() if batched else Scaled, 4)
