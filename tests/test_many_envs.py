"""A run that tracks one env after another."""

import gc
import weakref

import gymnasium as gym
import pytest
from played import through_json
from toys import Scripted, vector

import rollbook as rb


def play(env, steps=None, seed=0):
    """Returns the steps taken."""
    env.reset(seed=seed)
    count = 1
    while not any(env.step(0)[2:4]) and count != steps:
        count += 1
    return count


@pytest.mark.parametrize("ending", ["closed and kept", "dropped"])
def test_an_env_for_each_episode_costs_no_more_than_one_env(ending):
    kept, lengths, bare = [], [], []
    with rb.Run("run") as run:
        for number in range(60):
            env = run.track(gym.make("CartPole-v1"))
            bare.append(weakref.ref(env.unwrapped))
            lengths.append(play(env, 3 if number % 10 == 9 else None, seed=number))
            if ending != "dropped":
                env.close()
                kept.append(env)
        gc.collect()
        assert sum(each() is not None for each in bare) <= len(kept) + 2
    data = rb.read("run")
    assert data.episodes.lengths.tolist() == [each for each in lengths if each != 3]
    assert data.books == rb.Books(sum(lengths), finished=sum(lengths) - 18, cut=18)
    assert len({*data.episodes.ids, *data.excluded.ids}) == 60
    assert len(data.table("envs")) == len(data.state.sources) <= 2
    assert [env.name for env in data.identity.envs] == ["CartPole-v1"]


def test_a_closed_env_that_is_used_again_is_still_counted():
    with rb.Run("run") as run:
        first = run.track(Scripted([[1, 1, 1]]))
        play(first, 1)
        first.close()
        first.step(0), first.step(0)  # Nothing has taken its place, so its episode goes on.
        play(first, 1)
        first.close()
        second = run.track(Scripted([[5, 5]]))
        play(second, 1)
        first.step(0), first.step(0)
        play(first)
        second.step(0)
    data = rb.read("run")
    assert (data.episodes.returns.tolist(), data.episodes.envs.tolist()) == ([3, 3, 10], [0, 1, 0])
    assert data.books == rb.Books(11, finished=8, cut=1, partial=2)
    assert len({*data.episodes.ids, *data.excluded.ids}) == 5


def test_the_envs_table_says_which_env_a_number_stands_for_at_each_step():
    with rb.Run("run") as run:
        for name in ("CartPole-v1", "CartPole-v1", "MountainCar-v0"):
            with run.track(gym.make(name)) as env:
                play(env, 2)
    rows = rb.read("run").table("envs", ["step", "env", "name"]).to_pylist()
    assert [tuple(row.values()) for row in rows] == [
        (0, 0, "CartPole-v1"),
        (4, 0, "MountainCar-v0"),
    ]


def test_vector_envs_that_came_and_went_resume_with_their_books():
    def level(run, reward):
        envs = run.track(vector([lambda: Scripted([[reward]])] * 2))
        envs.reset()
        for _ in range(3):
            envs.step([0, 0])
        envs.close()

    with rb.Run("run") as run:
        level(run, 1), level(run, 2)
        state = through_json(run.state_dict())
        level(run, 9)
    with rb.Run("run", resume=state) as run:
        level(run, 3), level(run, 4)
    data = rb.read("run")
    assert (sorted(set(data.episodes.returns)), data.books.balanced) == ([1, 2, 3, 4], True)
    assert len(set(data.episodes.ids)) == len(data.episodes)
