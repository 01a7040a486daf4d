"""Every env names itself: the same by any route, and differently if the task differs."""

import dataclasses
import operator
import os
import random
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.classic_control import PendulumEnv
from toys import needs

from rollbook.envs.config import EnvConfig
from rollbook.envs.identity import identify
from rollbook.envs.make import open_envs


class Ten(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)
    made, broken = 0, False

    def __init__(self, n=10, r=1.0, size=3, fuel=5, seed=None, api_key=None):
        Ten.made += 1
        self.n, self.r, self.number, self.api_key = n, float(r), Ten.made, api_key
        self.half, self.fuel, self.wind = size / 2, fuel, 0.0
        self.goal, self.job = random.random(), os.environ.get("JOB")
        self._scatter(seed)

    def _scatter(self, seed):
        self.stones = np.random.default_rng(seed).integers(99, size=self.n)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return 0, {}

    def step(self, action):
        if self.broken:
            raise OSError
        self.t, self.fuel = self.t + 1, self.fuel - 1
        return 0, self.r + self.wind, self.t >= self.n, False, {}


class Gusts(gym.Wrapper):
    def reset(self, **options):
        self.unwrapped.wind = random.random()
        return self.env.reset(**options)


class FadingBonus(gym.RewardWrapper):
    def __init__(self, env, bonus):
        super().__init__(env)
        self.bonus = bonus

    def reward(self, reward):
        self.bonus *= 0.9
        return reward + self.bonus


def opened(env, **settings):
    return open_envs(EnvConfig(env, **settings), None, 2)


def played(env):
    env.reset()
    env.step(env.action_space.sample())
    return env


def changed(env, **attributes):
    vars(env.unwrapped).update(attributes)
    return env


def one(*envs):
    """The identity that all of these have."""
    found = [identify(env) for env in envs]
    assert found == found[:1] * len(found)
    return found[0]


def test_a_library_env_is_the_same_by_any_route():
    make = partial(gym.make, "Pendulum-v1", g=2)
    workers = gym.vector.AsyncVectorEnv([make] * 2)
    found = one(
        played(make()),
        wrappers.RecordEpisodeStatistics(make(render_mode="rgb_array")),
        wrappers.TimeLimit(PendulumEnv(g=2.0), 200),
        changed(gym.make("Pendulum-v1"), g=2),
        gym.vector.SyncVectorEnv([make] * 3),
        played(workers),
        opened("Pendulum-v1", env_kwargs={"g": 2}),
        opened(lambda: gym.make("Pendulum-v1", g=2)),
    )
    workers.close()
    assert found.name == "Pendulum-v1(g=2)"


def test_digests_are_the_same_in_every_version_of_gymnasium():
    found = one(gym.make("CartPole-v1"), gym.make_vec("CartPole-v1", 3), opened("CartPole-v1"))
    assert (found.name, found.digest) == ("CartPole-v1", "94cad1b7ea035c0f")


def test_an_own_env_is_the_same_whatever_its_state_seed_and_secrets(monkeypatch):
    first = Ten(r=100, api_key="first-secret")
    monkeypatch.setenv("JOB", "7")
    monkeypatch.setitem(gym.registry, "Ten-v0", gym.envs.registration.EnvSpec("Ten-v0", Ten))
    given = {"r": 100.0, "api_key": "second-secret"}
    found = one(first, played(Ten(seed=4, **given)), opened(Ten, env_kwargs=given))
    assert found.name == "test_env_identity.py:Ten(r=100)"
    assert identify(gym.make("Ten-v0", **given)).digest == found.digest
    one(Gusts(Ten()), played(Gusts(Ten())))
    monkeypatch.setattr(Ten, "broken", True)
    assert identify(first) == found


def test_envs_that_differ_are_other_tasks():
    @dataclasses.dataclass
    class Plain(Ten):
        r: float

    envs = [
        *(Ten(), Ten(r=100), Ten(n=5), Ten(size=4), changed(Ten(), wind=1), Gusts(Ten())),
        *(Plain(1), Plain(2), wrappers.TimeLimit(Ten(), 3), opened(Ten, action_repeat=2)),
        *(wrappers.TransformReward(Ten(), lambda r, k=k: r * k) for k in (2, 3)),
        *(Ten(fuel=1), opened(lambda: Ten(fuel=2)), opened(Ten, env_kwargs={"fuel": 3})),
        changed(gym.make("CartPole-v1"), theta_threshold_radians=1),
        changed(gym.make("Acrobot-v1"), AVAIL_TORQUE=[-2, 0, 2]),
        *(gym.make("Acrobot-v1"), changed(gym.make("Acrobot-v1"), _terminal=lambda: False)),
        changed(Ten(), batch_size=3),
        gym.vector.SyncVectorEnv([Ten, lambda: Ten(r=2)]),
        *(gym.make("FrozenLake-v1", is_slippery=each) for each in (True, False)),
        *(gym.make("CartPole-v1"), changed(gym.make("CartPole-v1"), gravity=3)),
    ]
    assert len({identify(env).task for env in envs}) == len(envs)


def test_an_argument_that_is_used_up_counts_as_it_was_at_first():
    found = one(env := Ten(fuel=50), opened(lambda: Ten(fuel=50)))
    assert one(played(env), opened(Ten, env_kwargs={"fuel": 50})) == found
    assert found.name == "test_env_identity.py:Ten(fuel=50)"


def test_an_envs_tables_and_the_files_that_it_has_read_count():
    class Market(Ten):
        def __init__(self, path="prices.txt"):
            self.path, self.fees = path, {"buy": 1}
            self.counts = {"steps": 0}
            with Path(self.path).open() as lines:
                self.prices = [float(line) for line in lines]

        def step(self, action):
            operator.setitem(self.counts, "steps", 1)
            return 0, self.prices[0] - self.fees["buy"], True, False, {}

    Path("prices.txt").write_text("1")
    first, cheaper = one(Market(), played(Market())), Market()
    cheaper.fees["buy"] = 0
    Path("prices.txt").write_text("2")
    assert len({first.task, identify(cheaper).task, identify(Market()).task}) == 3


@needs("highway_env")
def test_highway_env_is_known_by_its_config_however_that_was_set():
    make = partial(gym.make, "highway_env:merge-v1")
    edited = make(render_mode="rgb_array")
    edited.unwrapped.configure({"collision_reward": -5})
    found = one(edited, played(make(config={"collision_reward": -5})))
    assert found.name == "merge-v1(collision_reward=-5)"
    assert found.task != identify(make()).task


def test_what_leaves_the_score_alone_is_method():
    def make():
        return gym.make("CartPole-v1")

    envs = [
        make(),
        wrappers.NormalizeObservation(make()),
        wrappers.NormalizeReward(make()),
        wrappers.NormalizeReward(make(), gamma=0.9),
        wrappers.TransformReward(wrappers.RecordEpisodeStatistics(make()), abs),
        *(opened("CartPole-v1", wrappers=[partial(FadingBonus, bonus=b)]) for b in (1, 2)),
    ]
    found = [identify(env) for env in envs]
    assert {(each.name, each.task) for each in found} == {("CartPole-v1", found[0].task)}
    assert len({each.digest for each in found}) == len(envs)
    assert (
        found[1].difference(found[0]) == "CartPole-v1 under NormalizeObservation, not no wrappers"
    )


def test_an_env_is_not_disturbed_and_nothing_is_raised():
    class Touchy(Ten):
        @property
        def observation_space(self):
            raise RuntimeError

        @property
        def __dict__(self):
            raise RuntimeError

    env, touchy = played(Ten()), Touchy()
    before = dict(vars(env)), random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    assert (identify(touchy).name, identify(env).method) == ("Touchy", ())
    assert before == (vars(env), random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002


@needs("stable_baselines3", "torchrl")
def test_other_trainers_envs_are_the_same_task():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
    from torchrl.envs import GymEnv

    plain = one(gym.make("CartPole-v1"), make_vec_env("CartPole-v1", 2), GymEnv("CartPole-v1"))
    stacks = (VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), n) for n in (2, 4))
    found = [plain, *map(identify, stacks)]
    assert (len({each.task for each in found}), len({each.digest for each in found})) == (1, 3)


@needs("mujoco")
def test_a_changed_mujoco_model_is_another_task():
    before = one(gym.make("Hopper-v5"), env := played(gym.make("Hopper-v5")))
    env.unwrapped.model.body_mass *= 2
    assert identify(env).task != before.task


@needs("envpool")
def test_a_pool_is_the_same_by_name_and_ready_made():
    named = opened("envpool/CartPole-v1")
    make = partial(__import__("envpool").make, "CartPole-v1", "gymnasium")
    assert one(named, make(num_envs=3, seed=5)).name == "envpool/CartPole-v1"
    assert identify(make(max_episode_steps=9)).name == "envpool/CartPole-v1(max_episode_steps=9)"


@needs("gymnax")
def test_gymnax_is_known_by_its_params():
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    named = opened("gymnax/CartPole-v1", env_kwargs={"gravity": 3.0})
    found = one(named, opened((env, params.replace(gravity=3.0))))
    assert found.name == "gymnax/CartPole-v1(gravity=3)"


@needs("brax")
def test_brax_is_the_same_under_its_own_wrappers():
    from brax import envs

    found = one(opened("brax/fast", max_episode_steps=9), envs.create("fast", episode_length=9))
    assert found.name == "brax/fast(max_episode_steps=9)"
