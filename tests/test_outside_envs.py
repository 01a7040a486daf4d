"""Other people's envs and wrappers, each beside a count of its own."""

import gymnasium as gym
import numpy as np
import pytest
from counting_envs import team
from toys import needs, pairs, vector, zeros

import rollbook as rb

pytestmark = pytest.mark.filterwarnings("ignore")


def track(envs, steps, act, name="run"):
    with rb.Run(name, tensorboard=False) as run:
        tracked = run.track(envs)
        tracked.reset()
        results = [tracked.step(act()) for _ in range(steps)]
    data = rb.read(name)
    assert data.books.balanced
    return data, results


@needs("gymnax")
def test_gymnaxs_vector_wrapper_resets_within_the_step():
    import gymnax
    from gymnax.wrappers.gym import GymnaxToVectorGymWrapper

    env, params = gymnax.make("CartPole-v1")
    envs = GymnaxToVectorGymWrapper(env, 4, params.replace(max_steps_in_episode=5))
    assert track(envs, 20, lambda: np.zeros(4, int))[0].episodes.returns.tolist() == [5] * 16
    assert rb.evaluate(zeros, envs, 6).returns.tolist() == [5] * 6


def supersuit_envs(base_class, cpus=0):
    import supersuit

    env = team([{"a": 1.0, "b": 2.0}] * 5)
    env.possible_agents, env.metadata, env.render_mode = ["a", "b"], {}, None
    envs = supersuit.pettingzoo_env_to_vec_env_v1(env)
    return supersuit.concat_vec_envs_v1(envs, 2, num_cpus=cpus, base_class=base_class)


@needs("supersuit")
@pytest.mark.parametrize("base_class", ["gymnasium", "stable_baselines3"])
def test_supersuit_gives_each_agent_its_episodes(base_class):
    episodes = track(supersuit_envs(base_class), 20, lambda: np.zeros(4, int))[0].episodes
    assert pairs(episodes) == [(5, 5)] * 8 + [(10, 5)] * 8
    rollout = rb.collect(zeros, supersuit_envs(base_class), 40)
    assert rollout.next_obs[rollout.terminated].tolist() == [5] * 8
    assert not rollout.episodes.summary().shaped


@needs("supersuit")
@pytest.mark.parametrize(("most", "score", "shaped"), [(1, 10, True), (9, 15, False)])
def test_a_teams_label_is_true_under_supersuits_wrappers(most, score, shaped):
    import supersuit

    def make():
        env = team([{"a": 1.0, "b": 2.0}] * 5)
        env.possible_agents, env.metadata, env.render_mode = ["a", "b"], {}, None
        return supersuit.clip_reward_v0(env, upper_bound=most)

    played = rb.evaluate(zeros, make, 2).summary()
    tracked = track(make(), 5, lambda: {"a": 0, "b": 0})[0].episodes.summary()
    assert (played.mean, played.shaped) == (tracked.mean, tracked.shaped) == (score, shaped)
    envs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(make()), 2)
    assert rb.evaluate(zeros, envs, 4).summary().shaped == shaped


@needs("mo_gymnasium")
def test_mo_gymnasium_scores_by_the_reward_that_is_made_a_number():
    import mo_gymnasium as mo
    from mo_gymnasium.wrappers import LinearReward, MORecordEpisodeStatistics

    weights = np.array([0.75, 0.25])

    def scalar(env):
        return LinearReward(MORecordEpisodeStatistics(env), weight=weights)

    def make():
        return scalar(mo.make("deep-sea-treasure-v0"))

    def down(obs):
        return np.ones(len(obs), int)

    env = mo.make("deep-sea-treasure-v0")
    env.reset()
    _, reward, terminated, _, _ = env.step(1)
    assert terminated
    truth = pytest.approx([reward @ weights] * 2)
    tables = [rb.evaluate(down, each, 2) for each in (make, vector([make]))]
    wrappers = [scalar, gym.wrappers.NormalizeReward]
    tables.append(rb.evaluate(down, "deep-sea-treasure-v0", 2, wrappers=wrappers))
    with rb.Run("run") as run:
        tracked = run.track(make())
        for _ in range(2):
            tracked.reset()
            tracked.step(1)
    for table in (*tables, rb.read("run").episodes):
        assert (table.returns.tolist(), table.summary().shaped) == (truth, False)
    with pytest.raises(rb.InputError, match="reward must be one number"):
        rb.evaluate(down, "deep-sea-treasure-v0", 1)


@needs("ale_py")
def test_games_that_end_at_the_first_death_are_shaped_in_any_process():
    import ale_py

    def make():
        gym.register_envs(ale_py)
        game = gym.make("ALE/SpaceInvaders-v5", frameskip=1)
        return gym.wrappers.AtariPreprocessing(game, terminal_on_life_loss=True)

    kinds = gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv
    here, there = (rb.evaluate(zeros, lambda k=k: vector([make], kind=k), 2) for k in kinds)
    assert pairs(here) == pairs(there)
    assert (here.summary().shaped, there.summary().shaped) == (True, True)


def whole_games(results, count):
    """From EnvPool's raw channel: the return of each game that was played to its end."""
    totals, games = np.zeros(count), []
    for *_, info in results:
        totals += info["reward"]
        games += totals[info["terminated"] != 0].tolist()
        totals[info["terminated"] != 0] = 0
    return games


@needs("envpool<1")
@pytest.mark.parametrize("wrapped", [False, True])
def test_envpool_in_gyms_old_manner(wrapped):
    import envpool
    import gym as old_gym

    class Statistics(old_gym.Wrapper):
        def step(self, action):
            obs, rewards, dones, infos = super().step(action)
            return obs, rewards, dones, infos | {"r": rewards}

    def make(**options):
        pool = envpool.make("SpaceInvaders-v5", env_type="gym", num_envs=2, **options)
        return Statistics(pool) if wrapped else pool

    rng = np.random.default_rng(0)
    envs = make(episodic_life=True, reward_clip=True)
    data, results = track(envs, 1500, lambda: rng.integers(6, size=2))
    assert data.episodes.returns.tolist() == whole_games(results, 2)
    assert len(data.episodes) >= 3
    assert (data.episodes.returns.min() >= 5, data.state.sources[0].reward) == (True, "raw")
    played = rb.evaluate(
        lambda obs: rng.integers(6, size=2), make(), 2, columns={"own": "reward:sum"}
    )
    assert played.returns.tolist() == played["own"].tolist()


@needs("envpool", "stable_baselines3")
@pytest.mark.parametrize("resets_at_deaths", [False, True])
def test_envpools_atari_under_an_sb3_adapter_is_scored_from_its_raw_channel(resets_at_deaths):
    import envpool
    from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor

    seen, lives = [], []

    class Adapter(VecEnvWrapper):
        def __init__(self, pool):
            self.venv, self.num_envs, self.class_attributes = pool, 2, {}
            self.observation_space, self.action_space = pool.observation_space, pool.action_space

        def step_async(self, actions):
            self.actions = actions

        def reset(self):
            return self.venv.reset()[0]

        def step_wait(self):
            seen.append(result := self.venv.step(self.actions))
            obs, rewards, terminated, truncated, info = result
            dones = terminated | truncated
            for env in np.flatnonzero(dones if resets_at_deaths else info["terminated"]):
                lives.append(sum(each[-1]["reward"][env] for each in seen[since[env] :]))
                obs[env], since[env] = self.venv.reset(np.array([env]))[0], len(seen)
            return obs, rewards, dones, [{}, {}]

    since, rng = [0, 0], np.random.default_rng(0)
    options = {"num_envs": 2, "episodic_life": True, "reward_clip": True}
    envs = VecMonitor(Adapter(envpool.make("SpaceInvaders-v5", "gymnasium", **options)))
    episodes = track(envs, 1500, lambda: rng.integers(6, size=2))[0].episodes
    assert len(episodes) >= 3
    assert episodes.returns.tolist() == lives
    # EnvPool 1.x begins a new game at any reset, so that such games have only one life.
    assert episodes.summary().shaped == resets_at_deaths
