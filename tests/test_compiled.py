"""Brax, MuJoCo Playground and gymnax."""

from functools import partial

import counting_envs
import numpy as np
import pytest
from toys import needs, zeros

import rollbook as rb
from rollbook.envs.config import EnvConfig
from rollbook.envs.make import open_envs

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")
TINY = {"num_envs": 10, "rollout_steps": 250, "epochs": 1, "hidden": 4, "progress": False}


def still(obs):
    return np.zeros((len(obs), 1), np.float32)


def created(make=counting_envs.brax_env, **options):
    from brax import envs

    envs.register_environment("counter", make)
    return envs.create("counter", **options)


@needs("brax")
@pytest.mark.parametrize("wrapped_again", [False, True])
def test_a_wrapped_brax_env_scores_whole_episodes(wrapped_again):
    from brax.envs.wrappers import training

    env = created(partial(counting_envs.brax_env, None), episode_length=1000)
    env = training.wrap(env, episode_length=1000) if wrapped_again else env
    result = rb.train("ppo", env, steps=10_000, eval_every=0, **TINY)
    for episodes in (result.episodes, result.evaluation, rb.evaluate(still, env, 10, num_envs=10)):
        assert episodes.returns.tolist() == episodes.lengths.tolist() == [1000] * 10
    rollout = rb.collect(result.policy, env, 10_000, num_envs=10, batch_mode="complete_episodes")
    assert np.bincount(rollout.episode, rollout.rewards).tolist() == [1000] * 10


@needs("brax")
def test_bare_and_wrapped_physics_give_the_same_episodes_each_from_a_fresh_start():
    from brax import envs

    options = {"backend": "spring"}
    wrapped = envs.create("inverted_pendulum", batch_size=3, **options)
    bare = rb.collect(still, "brax/inverted_pendulum", 300, env_kwargs=options, num_envs=2)
    same = rb.collect(still, wrapped, 300, num_envs=2)
    np.testing.assert_array_equal(bare.obs, same.obs)
    starts = bare.obs[bare.t == 0]
    assert len(np.unique(starts, axis=0)) == len(starts) > 4
    assert np.abs(bare.next_obs[bare.terminated][:, 1]).min() > 0.2
    assert type(wrapped.env).__name__ == "VmapWrapper"


@needs("brax")
def test_action_repeat_stops_at_the_episodes_end():
    endless = partial(counting_envs.brax_env, None)
    env = created(endless, episode_length=10, action_repeat=4)
    episodes = rb.evaluate(still, env, 2, columns={"term": "sum"})
    assert (set(episodes.returns), set(episodes.lengths), set(episodes["term"])) == ({10}, {3}, {5})
    ending = rb.evaluate(still, counting_envs.brax_env(), 20, action_repeat=4)
    assert (
        ending.returns.tolist() == rb.evaluate(still, counting_envs.brax_env(), 20).returns.tolist()
    )
    with pytest.raises(rb.InputError, match=r"action_repeat=2 cannot take effect.* 4"):
        rb.evaluate(still, env, action_repeat=2)
    with pytest.raises(rb.InputError, match=r"max_episode_steps=20 cannot take effect.* 10"):
        rb.evaluate(still, env, max_episode_steps=20)


@needs("brax")
def test_brax_wrappers_are_kept_and_the_score_stays_raw_under_those_that_rollbook_applies():
    from brax.envs.base import Wrapper

    class HalveReward(Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(reward=state.reward / 2)

    env = created(partial(counting_envs.brax_env, None), episode_length=4)
    rollout = rb.collect(still, env, 4, wrappers=[HalveReward])
    assert (rollout.rewards.sum(), rollout.episodes.returns[0]) == (2, 4)
    handed = rb.evaluate(still, HalveReward(env), 1).summary()
    assert (handed.mean, handed.shaped) == (2, True)


@needs("mujoco_playground")
@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_playground_bare_and_wrapped(impl):
    from mujoco_playground import registry, wrapper

    keywords = {"steps": 200, "rollout_steps": 10, "eval_episodes": 0, "max_episode_steps": 8}
    bare = rb.train(
        "ppo", "playground/CartpoleBalance", env_kwargs={"impl": impl}, **TINY | keywords
    )
    assert bare.episodes.lengths.tolist() == [8] * 20
    assert len(set(bare.episodes.returns)) == 20
    if impl == "jax":
        env = registry.load("CartpoleBalance", config_overrides={"impl": impl})
        wrapped = rb.train("ppo", wrapper.wrap_for_brax_training(env, 8), **TINY | keywords)
        assert wrapped.episodes.returns.tolist() == bare.episodes.returns.tolist()


@needs("gymnax")
def test_gymnax_tells_timeouts_from_terminations_in_every_version():
    ends = rb.evaluate(zeros, counting_envs.gymnax_env(), 200)
    assert set(ends[ends.lengths < 5]["end"]) == {"terminated"}
    assert set(ends[ends.lengths == 5]["end"]) == {"terminated", "truncated"}
    assert set(rb.evaluate(still, "gymnax/Pendulum-v1", 2, max_episode_steps=7)["end"]) == {
        "truncated"
    }


@needs("gymnax")
def test_gymnax_episodes_do_not_depend_on_the_width_or_on_compiling_the_policy():
    policy = rb.train("ppo", "gymnax/CartPole-v1", steps=2500, eval_episodes=0, **TINY).policy
    lengths = [
        rb.evaluate(each, "gymnax/CartPole-v1", 7, num_envs=width).lengths.tolist()
        for each, width in ((policy, 7), (policy, 2), (lambda obs: policy(obs), 3))
    ]
    assert lengths[0] == lengths[1] == lengths[2]
    assert len(set(lengths[0])) > 1


@needs("gymnax")
def test_gymnax_wrappers_are_not_bypassed():
    import gymnax
    from gymnax.wrappers.purerl import FlattenObservationWrapper

    env, params = gymnax.make("Catch-bsuite")
    if not hasattr(env, "is_truncated"):
        with pytest.raises(rb.InputError, match=r"gymnax>=1\.1"):
            rb.collect(zeros, (FlattenObservationWrapper(env), params), 20)
        return
    flat = rb.collect(zeros, "gymnax/Catch-bsuite", 20, wrappers=[FlattenObservationWrapper])
    assert flat.obs.shape == flat.next_obs.shape == (20, 50)
    assert flat.episodes.lengths.tolist() == [9, 9]


def brax_wrapper(name, reward_of=lambda state: state.reward, repeat=1):
    import jax
    from brax.envs.base import Wrapper

    def step(self, state, action):
        def once(state, _):
            state = self.env.step(state, action)
            return state, reward_of(state)

        state, rewards = jax.lax.scan(once, state, length=repeat)
        return state.replace(reward=rewards.sum(axis=0))

    return type(name, (Wrapper,), {"step": step})


def label_of(env, **options):
    return open_envs(EnvConfig(env, **options), 1, 1).reward


@needs("brax")
@pytest.mark.parametrize(
    ("name", "reward_of", "repeat", "total", "label"),
    [
        ("Bonus", lambda state: state.reward + 5, 1, 24, "shaped"),
        ("Tiny", lambda state: state.reward + 1e-7, 1, pytest.approx(4), "shaped"),
        ("Clip", lambda state: state.reward.clip(-99, 99), 1, 4, "shaped"),
        ("Goal", lambda state: state.reward + (state.obs[0] > 999), 1, 4, "shaped"),
        ("RewardLogger", lambda state: state.reward, 1, 4, "seen"),
        ("Repeat", lambda state: state.reward, 3, 12, "seen"),
        ("EpisodeWrapper", lambda state: state.reward * 2, 1, 8, "shaped"),
        ("NoDomainRandomization", lambda state: state.reward, 1, 4, "seen"),
    ],
)
def test_a_brax_wrapper_is_known_by_what_it_does(name, reward_of, repeat, total, label):
    wrapper, env = brax_wrapper(name, reward_of, repeat), counting_envs.brax_env(None)
    assert rb.evaluate(still, wrapper(env), 1, max_episode_steps=4).returns[0] == total
    assert (label_of(wrapper(env)), label_of(env, wrappers=[wrapper])) == (label, "raw")
    applied = rb.evaluate(still, env, 1, max_episode_steps=4, wrappers=[wrapper])
    assert applied.returns[0] == 4 * repeat


@needs("brax")
@pytest.mark.parametrize("batch_size", [None, 3])
def test_the_doctor_names_the_brax_wrapper_that_shapes(batch_size):
    bonus = brax_wrapper("Bonus", lambda state: state.reward + 5)
    logger = brax_wrapper("RewardLogger")

    def shaping(wrap):
        env = logger(created(lambda: wrap(counting_envs.brax_env()), batch_size=batch_size))
        findings = rb.diagnose(env, steps=50).findings
        return [each.problem.split()[-1] for each in findings if each.check == "shaped_reward"]

    assert (shaping(bonus), shaping(logger)) == (["Bonus"], [])


@needs("brax")
def test_learning_about_a_wrapper_runs_none_of_its_callbacks():
    import jax

    logged = []
    logger = brax_wrapper("Log", lambda s: jax.debug.callback(logged.append, s.reward) or s.reward)
    assert (label_of(logger(counting_envs.brax_env())), logged) == ("seen", [])


@needs("brax")
def test_a_changed_copy_of_a_wrapper_that_is_replaced_is_refused():
    from brax.envs.wrappers import training

    class Mine(training.EpisodeWrapper):
        def step(self, state, action):
            return super().step(state, action).replace(reward=0.0)

    with pytest.raises(rb.InputError, match="Mine overrides a wrapper"):
        label_of(Mine(counting_envs.brax_env(), 10, 1))


@needs("gymnax", "brax")  # That is gymnax 1.x.
def test_a_gymnax_wrapper_is_known_by_what_it_does():
    from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper

    class Bonus(GymnaxWrapper):
        def step(self, *arguments):
            obs, state, reward, *rest = self._env.step(*arguments)
            return obs, state, reward + 5, *rest

    class RewardLogger(GymnaxWrapper):
        pass

    env = counting_envs.gymnax_env()
    labels = [label_of(each) for each in (env, Bonus(env), RewardLogger(env), LogWrapper(env))]
    assert labels == ["raw", "shaped", "seen", "seen"]
    assert label_of(Bonus(env), wrappers=[RewardLogger]) == "shaped"
    own = {"own": rb.Column(lambda step: step.obs[1], "last")}
    for wrapper in (Bonus, RewardLogger):
        applied = rb.evaluate(zeros, env, 9, wrappers=[wrapper], columns=own)
        assert applied.returns.tolist() == applied["own"].tolist()
    handed = rb.evaluate(zeros, Bonus(env), 9, columns=own)
    assert handed.returns.tolist() == (handed["own"] + 5 * handed.lengths).tolist()


@needs("mujoco_playground")
def test_playgrounds_physics_uses_the_highest_precision_and_nothing_else_does():
    import jax

    envs = open_envs(EnvConfig("playground/CartpoleBalance", {"impl": "jax"}), 2, 2)
    state, _ = jax.eval_shape(lambda: envs.reset(0))
    program = str(jax.make_jaxpr(envs.step)(state, still(range(2))))
    products = program.count("dot_general[")
    assert 0 < products == program.count("precision=(Precision.HIGHEST, Precision.HIGHEST)")
    assert "HIGHEST" not in str(jax.make_jaxpr(lambda x: x @ x)(np.eye(2)))
