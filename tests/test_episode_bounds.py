"""Where episodes begin and end: a loop's own limit, autoreset modes, and steps that go unseen."""

import json

import gymnasium as gym
import numpy as np
import pytest
from toys import MODES, Scripted, needs, needs_modes, play, vector, zeros
from witness import Listed

import rollbook as rb


def loop(env, lengths):
    """Reset, and play up to each of these many steps."""
    for length in lengths:
        env.reset()
        for _ in range(length):
            if any(env.step(0)[2:4]):
                break


def played(lengths, natural=(99,), **options):
    with rb.Run("run", **options) as run:
        loop(run.track(Scripted([[1] * each for each in natural])), lengths)
    data = rb.read("run")
    assert data.books.balanced
    return data


def test_the_textbook_loop_keeps_its_best_episodes(command):
    rng, truth = np.random.default_rng(0), []
    with rb.Run("run") as run:
        env = run.track(gym.make("CartPole-v1"))
        for episode in range(40):
            (obs, _), clumsy, total = env.reset(seed=episode), rng.random() < 0.2, 0
            for _ in range(200):
                action = rng.integers(2) if clumsy else int(obs[2] + 0.5 * obs[3] > 0)
                obs, reward, terminated, _, _ = env.step(action)
                total += reward
                if terminated:
                    break
            truth.append(total)
    episodes = rb.read("run").episodes
    assert episodes.returns.tolist() == truth
    assert episodes.steps.tolist() == (np.cumsum(truth) - 1).tolist()
    assert (episodes["end"] == "truncated").tolist() == [total == 200 for total in truth]
    assert json.loads(command("show", "run", "--json")[1])["episodes"]["cut"] == 0


@pytest.mark.parametrize(
    ("lengths", "finished", "cut"),
    [
        ([5, 2], [], [5, 2]),
        ([5, 5], [], [5, 5]),
        ([5, 5, 5], [5, 5, 5], []),
        ([5, 3, 5, 1], [5, 5], [3, 1]),
        ([5, 5, 5, 6], [], [5, 5, 5, 6]),
        ([6, 5, 5, 5], [], [6, 5, 5, 5]),
        ([3] * 12 + [4] * 3, [3] * 12 + [4] * 3, []),
    ],
)
def test_only_repeated_resets_at_the_greatest_length_are_a_limit(lengths, finished, cut):
    data = played(lengths)
    assert (data.episodes.lengths.tolist(), data.excluded.lengths.tolist()) == (finished, cut)
    assert data.episodes.summary().cut == len(cut)


def test_every_output_counts_cut_episodes(command):
    summary = played([9, 4, 9, 2, 9], natural=(5, 99)).episodes.summary()
    assert str(summary) == "5 ± 0 over 3 episodes (2 cut)"
    assert (summary + summary).to_dict()["cut"] == 4
    assert "(2 cut)" in command("show", "run")[1]
    assert "leave out 2 episodes cut short" in command("compare", "run")[1]


def test_each_iteration_has_its_episode_once_the_limit_is_known():
    with rb.Run("run") as run:
        env, counts = run.track(Scripted([[1] * 99])), []
        for _ in range(5):
            loop(env, [7])
            counts.append(run.end_iteration().count)
    episodes = rb.read("run").episodes
    assert counts == [0, 0, 3, 1, 1] == [len(episodes.iteration(each)) for each in range(5)]


@needs("tensorboard")
def test_an_episode_that_shows_late_wipes_no_point_in_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with rb.Run("run") as run:
        env = run.track(Scripted([[1] * 99, [1] * 2]))
        for _ in range(6):
            loop(env, [5])
            run.flush()
    points = EventAccumulator("run/tensorboard").Reload().Scalars("charts/episodic_return")
    assert sorted(point.value for point in points) == [2, 2, 2, 5, 5, 5]
    assert (np.diff([point.step for point in points]) > 0).all()
    assert rb.read("run").episodes.returns.tolist() == [5, 2] * 3
    with rb.Run("run", resume=True) as run:
        loop(run.track(Scripted()), [3])
    assert rb.read("run").episodes.returns.tolist() == [5, 2] * 3 + [3]


def test_episodes_that_wait_for_the_limit_to_show_survive_a_resume():
    columns = {"t": rb.Column(lambda step: step.obs[1], "last")}
    with rb.Run("run") as run:
        loop(run.track(Scripted([[1] * 99]), columns), [4, 4, 4])
        state = json.loads(json.dumps(run.state_dict()))
        assert rb.read("run").books.balanced
    with rb.Run("run", resume=state) as run:
        loop(run.track(Scripted(), columns), [3])
    data = rb.read("run")
    assert (data.episodes["t"].tolist(), data.books.balanced) == ([4, 4, 4, 3], True)


def test_a_limit_outside_the_tracked_env_and_resets_of_a_whole_batch():
    with rb.Run("outside") as run:
        loop(gym.wrappers.TimeLimit(run.track(Scripted([[1] * 99])), 4), [99] * 3)
    with rb.Run("once") as run:
        envs = run.track(vector([lambda: Scripted([[1] * 99])] * 3))
        for steps in (4, 1):
            envs.reset()
            play(envs, steps)
    assert rb.read("outside").episodes.returns.tolist() == [4] * 3
    assert rb.read("once").episodes.summary().to_dict().items() >= {"count": 0, "cut": 6}.items()


@needs("torch")
def test_rewards_and_flags_may_be_columns():
    import torch

    for make in (np.array, torch.tensor):
        tracker = rb.Tracker(2)
        tracker.step(make([[1.0], [2.0]]), make([[False], [True]]), make([[False], [False]]))
        tracker.step_block(make([[[4.0], [8.0]]]), make([[[True], [True]]]), make([[[0], [0]]]))
        assert tracker.drain().returns.tolist() == [2, 5, 8]


def opaque(mode, rewards=(1,) * 5, declared=None, finals=False):
    envs = Listed([lambda: Scripted([rewards])] * 2, mode, False, True, finals)
    envs.metadata = {"autoreset_mode": declared} if declared else {}
    return envs


def lengths_of(envs, mode, **options):
    with rb.Run("run", resume="restart") as run:
        envs = run.track(envs, **options)
        envs.reset()
        play(envs, 18, mode)
    return rb.read("run").episodes.lengths.tolist()


@needs_modes
def test_a_mode_that_is_not_declared_is_seen():
    assert lengths_of(opaque("same_step"), "same_step") == [5] * 6
    assert lengths_of(opaque("same_step", (0,) * 5, finals=True), "same_step") == [5] * 6
    assert lengths_of(opaque("disabled"), "disabled") == [5] * 6


@needs_modes
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_a_mode_that_cannot_be_seen_is_asked_for(mode):
    sparse = (0, 0, 0, 0, 1)
    with pytest.raises(rb.InputError, match=r"run\.track\(envs, autoreset=\.\.\.\)"):
        lengths_of(opaque(mode, sparse), mode)
    assert rb.read("run").episodes.lengths.tolist() == [5, 5]
    assert lengths_of(opaque(mode, sparse), mode, autoreset=mode) == [5] * 6
    assert rb.evaluate(zeros, opaque(mode, sparse), 5).lengths.tolist() == [5] * 5
    with pytest.raises(rb.InputError, match="autoreset_mode"):
        rb.collect(zeros, opaque(mode, sparse), 20)


@needs_modes
def test_a_declared_mode_is_checked():
    with pytest.raises(rb.InputError, match="declares next-step autoreset, but"):
        lengths_of(opaque("same_step", declared="next_step"), "same_step")
    with pytest.raises(rb.InputError, match="known to have the mode 'next_step'"):
        lengths_of(vector([Scripted], "next_step"), "next_step", autoreset="same_step")
    with pytest.raises(rb.InputError, match="did you mean 'same_step'"):
        lengths_of(opaque("same_step"), "same_step", autoreset="same")


@needs_modes
def test_another_librarys_mode_in_the_base_class_is_no_declaration(monkeypatch):
    monkeypatch.setitem(gym.vector.VectorEnv.metadata, "autoreset_mode", "next_step")
    envs = opaque("same_step")
    del envs.metadata
    assert lengths_of(envs, "same_step") == [5] * 6


@needs_modes
def test_a_record_shows_shaping_in_a_vector_env_that_cannot_be_looked_into():
    def make():
        return gym.wrappers.TransformReward(
            gym.wrappers.RecordEpisodeStatistics(Scripted()), np.negative
        )

    assert rb.evaluate(zeros, Listed([make], "next_step", True, True, False), 1).summary().shaped


@needs_modes
def test_a_worker_without_shared_memory_resets_again_after_a_reset():
    envs = gym.vector.AsyncVectorEnv([Scripted], shared_memory=False)
    with rb.Run("run") as run:
        envs = run.track(envs)
        for _ in range(3):
            envs.reset()
            while not envs.step([0])[2].any():
                pass
    envs.close()
    assert rb.read("run").episodes.lengths.tolist() == [3] * 3


@pytest.mark.parametrize("mode", [None, *MODES])
def test_steps_taken_past_the_tracked_env_spoil_no_row(mode):
    def make():
        return gym.wrappers.TimeLimit(Scripted([[1] * 99]), 5)

    inner = make() if mode is None else vector([make], mode)
    action = 0 if mode is None else [0]
    with rb.Run("run") as run:
        env = run.track(inner)
        env.reset()
        env.step(action)
        inner.step(action)
        for _ in range(3):
            env.step(action)
        inner.reset()
        for _ in range(5):
            env.step(action)
    data = rb.read("run")
    assert (data.episodes.returns.tolist(), data.books.cut, data.books.partial) == ([5], 1, 3)


def test_an_env_that_is_only_stepped_untracked_is_an_error():
    def forget():
        with rb.Run("run") as run:
            run.track(envs := vector([Scripted]))
            envs.reset()
            play(envs, 9)
            run.log({"loss": 1})

    with pytest.raises(rb.InputError, match=r"write envs = run\.track\(envs\)"):
        forget()
    data = rb.read("run")
    assert (data.status, list(data.scalars)) == ("failed", ["loss"])
