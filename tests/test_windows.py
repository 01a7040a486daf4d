import numpy as np
import pytest

import rollbook as rb


def end_with(tracker, returns):
    """Each env ends a one-step episode with its return."""
    ends = np.ones(tracker.num_envs, bool)
    tracker.step(np.asarray(returns, float), ends, ~ends)


def table(*rows):
    tracker = rb.Tracker(len(rows[0]))
    for row in rows:
        end_with(tracker, row)
    return tracker.drain()


def test_an_iteration_holds_exactly_the_episodes_that_ended_in_it():
    with rb.Run("run") as run:
        one, many = run.tracker(1), run.tracker(4096)
        for value in range(10):
            end_with(one, [value])
        run.end_iteration()
        for value in range(100, 150, 10):
            end_with(one, [value])
        second = run.end_iteration()
        end_with(many, np.arange(4096))
        third = run.end_iteration()
        assert run.end_iteration().mean is None
    assert (second.mean, second.min, second.count) == (120, 100, 5)
    assert (third.mean, third.min, third.count) == (2047.5, 0, 4096)
    episodes = rb.read("run").episodes
    assert episodes.iteration(1).summary().mean == 120
    assert episodes.between(0, 15).last(10).summary().mean == 63.5


def test_merging_weighs_episodes_not_workers():
    assert (table(*[[10]] * 9).summary() + table([100]).summary()).mean == 19


def test_workers_interleave_by_time():
    assert (table([1], [9]) + table([1], [9])).last(2).summary().mean == 9


def test_windows_at_their_edges():
    episodes = table([0], [1], [np.nan], [3], [4])
    assert len(episodes.last(0)) == 0
    assert episodes.last(99).returns.tolist() == [0, 1, 3, 4]
    assert [episodes.last(n).summary().invalid for n in (1, 2)] == [0, 1]
    assert episodes.between(1, 4).returns.tolist() == [1, 3]
    assert episodes.between(2, 3).summary().invalid == 1
    assert episodes[episodes.returns > 2].steps.tolist() == [3, 4]
    with pytest.raises(KeyError, match="episode_return"):
        episodes["reward"]


def test_filtering_and_grouping_by_a_column():
    tracker = rb.Tracker(4, columns={"terrain": "last"})
    tracker.step([1, 2, 3, 8], [1] * 4, [0] * 4, {"terrain": ["ice", "mud", "ice", None]})
    episodes = tracker.drain()
    means = {key: group.summary().mean for key, group in episodes.group_by("terrain").items()}
    assert means == {"ice": 2, "mud": 2, None: 8}
    assert episodes.where(terrain="ice", env=2).returns.tolist() == [3]
    assert episodes.where(terrain=None).returns.tolist() == [8]
    with pytest.raises(ValueError, match="group_by"):
        episodes.summary("terrain")


def test_a_summary_is_early_until_every_env_has_finished_an_episode():
    tracker = rb.Tracker(2)
    tracker.step([1, 1], [True, False], [0, 0])
    first = tracker.drain()
    tracker.step([1, 1], [False, True], [0, 0])
    second = tracker.drain()
    assert (first.summary().early, first.summary().open) == (True, 1)
    assert not second.summary().early
    assert not (first + second).summary().early
    assert (first + second).between(0, 1).summary().early


def test_open_episodes_add_across_trackers_but_not_across_time():
    def summary(tracker):
        tracker.step([1, 1], [False, False], [False, False])
        return tracker.drain().summary()

    tracker = rb.Tracker(2)
    assert (summary(tracker) + summary(tracker)).open == 2
    assert (summary(tracker) + summary(rb.Tracker(2))).open == 4
