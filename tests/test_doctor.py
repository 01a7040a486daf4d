import json
from functools import partial

import counting_envs
import gymnasium as gym
import numpy as np
import pytest
from test_gymnasium import three_lives
from toys import MODES, Counting, ScaleReward, Scripted, needs, needs_modes, vector

import rollbook as rb

pytestmark = pytest.mark.filterwarnings("ignore:.*(precision lowered|Brax System|fork)")


def faults(env, **options):
    return {each.check: each.problem for each in rb.diagnose(env, **options).findings if each.fault}


@pytest.mark.parametrize(
    "name",
    [
        *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
        *("FrozenLake-v1", "Blackjack-v1"),
        *(pytest.param(name, marks=needs("ale_py")) for name in ("Hopper-v5", "ALE/Breakout-v5")),
        *(
            pytest.param(f"envpool/{name}", marks=needs("envpool"))
            for name in ("CartPole-v1", "Pendulum-v1", "Hopper-v4", "CartpoleSwingup-v1", "Pong-v5")
        ),
        *(
            pytest.param(f"gymnax/{name}", marks=needs("gymnax"))
            for name in ("CartPole-v1", "Pendulum-v1", "Breakout-MinAtar", "Catch-bsuite")
        ),
        pytest.param("brax/fast", marks=needs("brax")),
    ],
)
def test_it_stays_quiet_on_standard_envs(name, command):
    status, out, _ = command("doctor", name)
    assert (status, out.count("\n")) == (0, 1), out


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
@pytest.mark.parametrize("mode", MODES)
def test_it_stays_quiet_on_standard_vector_envs(mode, kind):
    make = partial(vector, [partial(gym.make, "CartPole-v1")] * 2, mode, kind)
    assert rb.diagnose(make).findings == []


@needs_modes
def test_it_stays_quiet_on_a_native_vector_env_and_leaves_it_as_it_was():
    envs = gym.make_vec("CartPole-v1", 2)
    assert rb.diagnose(envs).findings == []
    assert not {"step", "reset"} & set(vars(envs))


def test_stacked_limits_exit_non_zero_with_a_fix(command):
    arguments = (
        "doctor",
        "CartPole-v1",
        "--wrappers",
        "gymnasium.wrappers:TimeLimit(max_episode_steps=900)",
    )
    status, out, _ = command(*arguments)
    assert (status, out.count("FAULT"), out.count("fix:")) == (1, 2, 2)
    assert "the declared limit is 900 steps, but the real one is 500" in out
    report = json.loads(command(*arguments, "--json")[1])
    assert [each["check"] for each in report["findings"]] == ["time_limit", "doubled_wrapper"]


class Patched(gym.Wrapper):
    """CartPole with one thing broken."""

    def __init__(self, fault):
        super().__init__(gym.make("CartPole-v1"))
        self.fault, self.buffer, self.first = fault, np.zeros(4, np.float32), None

    def reset(self, *, seed=None, options=None):
        self.first = self.first if seed is None else seed
        seed = {"constant": 7, "replay": self.first, "ignored": None}.get(self.fault, seed)
        obs, info = self.env.reset(seed=seed)
        self.t = 0
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.t += 1
        if self.fault == "buffer":
            self.buffer[:] = obs
            obs = self.buffer
        if self.fault == "nan" and self.t == 9:
            obs = obs * np.nan
        return obs, reward, terminated, truncated or (self.fault == "early" and self.t == 12), info


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("early", "time_limit", "500 steps, but the real one is 12"),
        ("buffer", "reused_buffer", "changed after it was returned"),
        ("replay", "replayed_reset", "although seeds give different ones"),
        ("constant", "replayed_reset", "whatever the seed"),
        ("ignored", "seed", "the same seed"),
        ("nan", "non_finite", "observation nan"),
    ],
)
@pytest.mark.parametrize("in_a_vector_env", [False, True])
def test_each_fault_is_found_and_no_other(fault, check, words, in_a_vector_env):
    make = partial(Patched, fault)
    found = faults(partial(vector, [make] * 2) if in_a_vector_env else make)
    assert list(found) == [check]
    assert words in found[check]


def test_shaping_and_lives_are_faults_only_without_a_record():
    assert "is handed over as" in faults(lambda: ScaleReward(Counting()))["shaped_reward"]
    assert {"shaped_reward", "lives"} <= set(faults(partial(three_lives, record=False)))
    notes = {each.check for each in rb.diagnose(three_lives).findings if not each.fault}
    assert {"shaped_reward", "lives"} <= notes


def test_an_env_that_never_ends_is_noted():
    (finding,) = rb.diagnose(Counting, env_kwargs={"longest": 10**9}, steps=50).findings
    assert "no episode ended in 50 steps" in finding.problem


@needs_modes
@pytest.mark.parametrize("pay", [0, 1])
@pytest.mark.parametrize(
    ("real", "declared"), [("next_step", "same_step"), ("same_step", "next_step")]
)
def test_the_real_autoreset_mode_is_found(real, declared, pay):
    class Custom(gym.vector.VectorEnv):
        def __init__(self):
            self.inner = vector([lambda: Scripted([[pay, pay, 1]])] * 2, real)
            self.num_envs, self.reset = 2, self.inner.reset
            self.single_observation_space = Scripted.observation_space
            self.single_action_space = Scripted.action_space
            self.metadata = {"autoreset_mode": gym.vector.AutoresetMode[declared.upper()]}

        def step(self, actions):
            return *self.inner.step(actions)[:4], {}

    assert f"is {declared}, but the real one is {real}" in faults(Custom)["autoreset"]


@needs("brax")
def test_brax_wrapped_twice():
    from brax.envs.wrappers import training

    def once():
        return training.wrap(counting_envs.brax_env(None), episode_length=100)

    def twice():
        inner = training.EpisodeWrapper(counting_envs.brax_env(None), 100, 1)
        return training.wrap(training.AutoResetWrapper(inner), episode_length=100)

    assert list(faults(once)) == ["replayed_reset"]
    found = faults(twice)
    assert "100 steps, but the real one is 50" in found["time_limit"]
    assert "EpisodeWrapper" in found["doubled_wrapper"]


@needs("ale_py")
def test_ale_defaults_and_episodic_life():
    from ale_py.vector_env import AtariVectorEnv

    assert list(faults(partial(AtariVectorEnv, "asterix", 2), steps=300)) == ["shaped_reward"]
    restarting = partial(AtariVectorEnv, "asterix", 2, episodic_life=True, reward_clipping=False)
    assert list(faults(restarting, steps=300)) == ["lives"]


@needs("rsl_rl")
@pytest.mark.parametrize("manner", ["rsl_rl", "isaac"])
def test_a_simulator_is_healthy(manner):
    assert rb.diagnose(counting_envs.simulator(manner=manner), steps=100).healthy


@needs_modes
@pytest.mark.parametrize("kind", [None, gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_normalisers_and_frame_skips_are_no_faults(kind):
    def make():
        env = gym.wrappers.MaxAndSkipObservation(gym.make("Pendulum-v1"), 4)
        return gym.wrappers.NormalizeObservation(env)

    assert faults(make if kind is None else partial(vector, [make], "next_step", kind)) == {}


def test_faults_in_resets_in_rewards_and_in_other_processes():
    class Blind(Counting):
        def reset(self, **options):
            return super().reset(**options)[0] * np.nan, {}

    class Lucky(Counting):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, np.random.default_rng().random(), *rest

    class Reusing(Counting):
        buffer = np.zeros(2, np.float32)

        def reset(self, **options):
            self.buffer[:] = super().reset(**options)[0]
            return self.buffer, {}

        def step(self, action):
            self.buffer[:], *rest = super().step(action)
            return self.buffer, *rest

    assert list(faults(Blind)) == ["non_finite"]
    assert list(faults(Lucky)) == ["seed"]
    assert list(faults(partial(vector, [Reusing], kind=gym.vector.AsyncVectorEnv))) == [
        "reused_buffer"
    ]


def test_a_limit_is_added_to_an_env_in_the_old_gym_manner():
    class Old:
        observation_space, action_space = Scripted.observation_space, Scripted.action_space

        def reset(self):
            return np.zeros(2, np.float32)

        def step(self, action):
            return self.reset(), 0.0, False, {}

    assert rb.diagnose(Old, max_episode_steps=5, steps=20).episodes == 4


@pytest.mark.parametrize("setting", ["max_episode_steps", "action_repeat"])
def test_a_setting_that_cannot_take_effect_is_refused(setting):
    with pytest.raises(rb.InputError, match=f"{setting}=3 cannot take effect"):
        rb.diagnose(vector([Counting]), **{setting: 3})


@needs("pettingzoo")
def test_teams_are_played_and_turn_based_envs_are_refused():
    from pettingzoo import AECEnv

    assert rb.diagnose(counting_envs.team([{"A": 1, "B": 2}] * 2), steps=10).episodes == 5
    with pytest.raises(rb.InputError, match="turn-based"):
        rb.diagnose(AECEnv())


def test_what_training_would_refuse_for_its_shape_is_refused():
    def spoilt(change):
        env = gym.make("CartPole-v1").unwrapped
        env.reset = lambda reset=env.reset, **options: change(*reset(**options))
        return env

    with pytest.raises(rb.InputError, match=r"observation has shape \(3,\)"):
        rb.diagnose(spoilt(lambda obs, info: (obs[:3], info)))
    with pytest.raises(rb.InputError, match=r"action mask has shape \(3,\)"):
        rb.diagnose(spoilt(lambda obs, info: (obs, {"action_mask": np.ones(3)})))


def test_shaping_by_wrappers_that_training_reads_under_is_only_a_note():
    report = rb.diagnose("CartPole-v1", wrappers=[ScaleReward], steps=50)
    assert [(each.check, each.fault) for each in report.findings] == [("shaped_reward", False)]
