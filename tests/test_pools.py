"""EnvPool and ale-py. In Atari, the truth is the score in the console's own memory."""

import gymnasium as gym
import numpy as np
import pytest
from toys import needs, pairs

import rollbook as rb

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
TINY = {"num_envs": 2, "rollout_steps": 64, "epochs": 1, "hidden": 4, "progress": False}


def at_random(count, seed=0):
    rng = np.random.default_rng(seed)
    return lambda obs: rng.integers(count, size=len(obs))


def pool(name, **options):
    import envpool

    return envpool.make(name, "gymnasium", **{"num_envs": 2} | options)


def asterix_score(step):
    """Three bytes of two decimal digits each."""
    digits = step.info["ram"][..., 94:97].astype(np.int32)
    return ((digits // 16 * 10 + digits % 16) * np.array([10_000, 100, 1])).sum(axis=-1)


ON_SCREEN = {"on_screen": rb.Column(asterix_score, "last")}


def track(envs, steps, actions, columns=None, name="run"):
    """(the run, and each env's rewards and endings as they were handed over)"""
    policy, seen = at_random(actions), []
    with rb.Run(name, tensorboard=False) as run:
        tracked = run.track(envs, columns)
        obs, info = tracked.reset() if hasattr(envs, "config") else tracked.reset(seed=0)
        for _ in range(steps):
            ids = (info["env_id"],) if hasattr(envs, "config") else ()
            obs, *outcome, info = tracked.step(policy(obs), *ids)
            seen.append(outcome)
    data = rb.read(name)
    assert data.books.balanced
    return data, np.array(seen)


@needs("envpool")
@pytest.mark.parametrize("batch_size", [1, 2])
def test_envpool_scores_whole_raw_games_whatever_the_learner_sees(batch_size):
    envs = pool("Asterix-v5", episodic_life=True, reward_clip=True, batch_size=batch_size)
    data, seen = track(envs, 1400 // batch_size, 9, ON_SCREEN)
    assert len(data.episodes) >= 3
    assert data.episodes.returns.tolist() == data.episodes["on_screen"].tolist()
    assert seen[:, 0].max() == 1
    assert seen[:, 1].sum() >= 3 * len(data.episodes)


@needs("envpool")
def test_envpool_ends_a_game_at_its_limit_with_lives_left():
    envs = pool("Asterix-v5", episodic_life=True, max_episode_steps=150)
    episodes = track(envs, 480, 9, ON_SCREEN)[0].episodes
    assert "truncated" in episodes["end"]
    assert episodes.lengths.max() <= 150
    assert episodes.returns.tolist() == episodes["on_screen"].tolist()


@needs("envpool")
def test_envpool_async_rows_go_by_env_id_and_masked_resets_cut_only_their_envs():
    with rb.Run("run") as run:
        envs = run.track(
            pool("CartPole-v1", num_envs=5, batch_size=2), {"own": "elapsed_step:last"}
        )
        envs.async_reset()
        for _ in range(200):
            envs.send(np.zeros(2, int), envs.recv()[-1]["env_id"])
    data = rb.read("run")
    assert (data.books.clock, data.books.balanced, data.books.partial) == (400, True, 0)
    assert data.episodes.lengths.tolist() == data.episodes["own"].tolist()
    with rb.Run("masked") as run:
        inner = pool("CartPole-v1")
        inner.reset()
        inner.step(np.zeros(1, int), np.array([1]))
        envs = run.track(inner, {"own": "elapsed_step:last"})
        for step in range(60):
            envs.step(np.zeros(2, int))
            if step == 2:
                envs.reset(np.array([0]))
    data = rb.read("masked")
    assert data.excluded["reason"].tolist()[:2] == ["cut", "partial"]
    assert data.episodes.lengths.tolist() == data.episodes["own"].tolist()


@needs("envpool", "jax")
def test_envpool_atari_trains_compiled_on_clipped_lives_and_records_raw_games():
    batches = []
    keywords = {"steps": 1400, "columns": ON_SCREEN, "eval_every": 0, "eval_episodes": 2}
    result = rb.train("ppo", "envpool/Asterix-v5", callback=batches.append, **TINY, **keywords)
    for episodes in (result.episodes, result.evaluation):
        assert episodes.returns.tolist() == episodes["on_screen"].tolist()
    assert result.episodes.returns.max() >= 50
    assert not isinstance(batches[0].batch.transitions.obs, np.ndarray)
    assert max(each.rollout.rewards.max() for each in batches) == 1
    assert sum(each.rollout.terminated.sum() for each in batches) >= 3 * len(result.episodes)


@needs("envpool", "jax")
@pytest.mark.parametrize("name", ["Hopper-v4", "CartpoleSwingup-v1", "CoinrunEasy-v0"])
def test_envpool_families_train(name):
    keywords = {"steps": 2048, "columns": {"own": "elapsed_step:last"}, "eval_episodes": 0}
    episodes = rb.train("ppo", f"envpool/{name}", **TINY, **keywords).episodes
    assert len(episodes) >= 2
    assert episodes.lengths.tolist() == episodes["own"].tolist()


@needs("envpool")
def test_envpool_by_name_is_seeded_per_episode_and_refuses_what_cannot_take_effect():
    def left(obs):
        return np.zeros(len(obs), int)

    position = {"x": rb.Column(lambda step: step.obs[:, 0], "first")}
    one, many = (
        rb.evaluate(left, "envpool/CartPole-v1", 6, num_envs=n, columns=position) for n in (1, 4)
    )
    assert one["x"].tolist() == many["x"].tolist()
    assert len(set(one["x"])) == 6
    with pytest.raises(rb.InputError, match="max_episode_steps=9 cannot take effect"):
        rb.evaluate(left, "envpool/CoinrunEasy-v0", max_episode_steps=9)
    with pytest.raises(rb.InputError, match="did you mean 'envpool/CartPole-v1'"):
        rb.evaluate(left, "envpool/Cartpole-v1")


def ale(game="asterix", **options):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, 2, **options)


@needs("ale_py")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(("game", "actions"), [("asterix", 9), ("qbert", 6)])
def test_ale_joins_lives_into_the_games_that_it_plays_without_them(mode, game, actions):
    options = {"autoreset_mode": mode, "reward_clipping": False}
    whole, seen = track(ale(game, **options), 900, actions, name="whole")
    first = int(np.flatnonzero(seen[:, 1, 0])[0])
    assert whole.episodes.where(env=0).returns[0] == seen[: first + 1, 0, 0].sum() > 1
    split, seen = track(ale(game, life_loss_info=True, **options), 900, actions, name="split")
    assert pairs(split.episodes) == pairs(whole.episodes)
    assert seen[:, 1].sum() > 2 * len(split.episodes)
    assert not split.episodes.summary().shaped


@needs("ale_py")
def test_ale_rows_go_by_env_id_when_async():
    frames = {"first": "episode_frame_number:first", "last": "episode_frame_number:last"}
    episodes = track(ale(batch_size=1, reward_clipping=False), 1400, 9, frames)[0].episodes
    assert len(episodes) >= 3
    assert (
        np.ceil((episodes["last"] - episodes["first"]) / 4) + 1
    ).tolist() == episodes.lengths.tolist()


@needs("ale_py")
@pytest.mark.parametrize("options", [{}, {"episodic_life": True, "reward_clipping": False}])
def test_ale_names_scores_that_it_cannot_give_raw(options):
    assert track(ale(**options), 400, 9)[0].episodes.summary().shaped


@needs("ale_py")
def test_ale_by_name_gives_the_learner_clipped_lives_and_the_record_raw_games():
    options = {"steps": 1, "batch_mode": "complete_episodes"}
    learner = rb.collect(at_random(9), "ALE/Asterix-v5", **options)
    plain = {"reward_clipping": False, "episodic_life": False}
    raw = rb.collect(at_random(9), "ALE/Asterix-v5", env_kwargs=plain, **options)
    assert learner.obs.shape[1:] == (4, 84, 84)
    assert (learner.rewards.max(), learner.terminated.sum(), raw.terminated.sum()) == (1, 3, 1)
    assert learner.episodes.returns.tolist() == [raw.rewards.sum()] == [50 * learner.rewards.sum()]
    limited = rb.evaluate(at_random(9), "ALE/Asterix-v5", 2, max_episode_steps=30)
    assert set(limited["end"]) == {"truncated"}
    assert set(limited.lengths) == {30}


@needs("ale_py", "stable_baselines3")
def test_a_single_atari_env_under_the_usual_wrappers_scores_whole_raw_games():
    import ale_py
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    gym.register_envs(ale_py)
    recorder = gym.wrappers.RecordEpisodeStatistics(gym.make("AsterixNoFrameskip-v4"))
    with rb.Run("run") as run:
        env = run.track(AtariWrapper(recorder))
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(900):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
    assert len(recorder.return_queue) >= 2
    assert rb.read("run").episodes.returns.tolist() == list(recorder.return_queue)


@needs("envpool")
def test_envpool_under_shaping_scores_by_its_record():
    wrappers = gym.wrappers.vector
    envs = wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(pool("CartPole-v1")))
    episodes = track(envs, 200, 2)[0].episodes
    assert len(episodes) > 5
    assert episodes.returns.tolist() == episodes.lengths.tolist()


@needs("envpool")
@pytest.mark.parametrize(("name", "action"), [("CartPole-v1", 0), ("CartpoleBalance-v1", [0.1])])
def test_a_repeat_sums_the_rewards_and_stops_at_each_envs_own_end(name, action):
    def played(**options):
        policy = lambda obs: np.array([action] * 4)  # noqa: E731
        return rb.evaluate(policy, f"envpool/{name}", 4, max_episode_steps=30, **options)

    plain, repeated = played(), played(action_repeat=4)
    assert repeated.returns.tolist() == plain.returns.tolist()
    assert repeated.lengths.tolist() == (-(-plain.lengths // 4)).tolist()


@needs("envpool")
def test_under_a_repeat_a_stack_holds_the_agents_last_frames():
    import envpool

    from rollbook.envs.adapters.envpool import RepeatingPool

    def pool(stack):
        inner = envpool.make("CartPole-v1", "gymnasium", num_envs=2, max_episode_steps=6)
        return RepeatingPool(inner, 2, stack)

    def seen(pool):
        return [pool.reset()[0], *(pool.step(np.zeros(2, int))[0].copy() for _ in range(4))]

    frames, stacks = seen(pool(1)), seen(pool(3))
    for stack, shown in zip(stacks, ["000", "001", "012", "123", "444"], strict=True):
        np.testing.assert_array_equal(stack, np.hstack([frames[int(n)] for n in shown]))


@needs("ale_py")
def test_two_limits_on_an_atari_game_must_agree():
    limits = {"max_episode_steps": 5, "env_kwargs": {"max_num_frames_per_episode": 40}}
    with pytest.raises(rb.InputError, match=r"max_episode_steps=5 .* limit of 10"):
        rb.evaluate(lambda obs: [0] * len(obs), "ALE/Pong-v5", **limits)
