import numpy as np
import pytest
from toys import needs

import rollbook as rb


def feed(tracker, rewards, ends, infos=None):
    for row, (reward, end) in enumerate(zip(rewards, ends, strict=True)):
        end = np.atleast_1d(end).astype(bool)
        tracker.step(np.atleast_1d(reward), end, np.zeros_like(end), infos and infos[row])
    return tracker.drain()


def test_episodes_that_end_together_each_get_a_step():
    ends = np.zeros((250, 4), bool)
    ends[-1] = True
    episodes = feed(rb.Tracker(4), np.ones((250, 4)), ends)
    assert episodes.steps.tolist() == [996, 997, 998, 999]
    assert episodes.envs.tolist() == [0, 1, 2, 3]


def test_the_mean_is_over_episodes_not_over_running_means():
    rewards = [-10, -10, -10, -1, -1, -2, -3, -3, -4]
    summary = feed(rb.Tracker(1), rewards, [0, 0, 1] * 3).summary()
    assert (summary.count, summary.min, summary.max) == (3, -30, -4)
    assert summary.mean == pytest.approx(-44 / 3)


def test_a_reset_only_row_is_in_no_episode_whatever_it_pays():
    tracker = rb.Tracker(1, "next_step")
    episodes = feed(tracker, [1, 1, 1, 1, 1, np.nan] * 3, [0, 0, 0, 0, 1, 0] * 3)
    assert episodes.lengths.tolist() == episodes.returns.tolist() == [5, 5, 5]
    assert tracker.books() == rb.Books(18, finished=15, reset_only=3)


def test_float32_rewards_are_summed_in_float64():
    tracker, reward, no = rb.Tracker(1), np.full(1, 0.1, np.float32), np.zeros(1, bool)
    for step in range(100_000):
        tracker.step(reward, no, ~no if step == 99_999 else no)
    assert tracker.drain().returns[0] == pytest.approx(10000.000149, abs=1e-6)


def test_termination_wins_when_both_flags_are_set():
    tracker = rb.Tracker(3)
    tracker.step([1, 1, 1], [True, True, False], [True, False, True])
    assert tracker.drain()["end"].tolist() == ["terminated", "terminated", "truncated"]


def test_a_non_finite_return_spoils_no_other_episode():
    episodes = feed(rb.Tracker(1), [1, np.nan, 2, np.inf, -np.inf, 3], [1, 1, 1, 0, 1, 1])
    assert episodes.returns.tolist() == [1, 2, 3]
    assert episodes.summary().invalid == 2
    assert episodes.excluded["reason"].tolist() == ["invalid", "invalid"]


def test_each_episode_is_drained_once():
    tracker = rb.Tracker(1)
    assert len(feed(tracker, [1, 1], [1, 0])) == 1
    summary = tracker.drain().summary()
    assert (summary.count, summary.mean, summary.std, summary.open) == (0, None, None, 1)


def test_reused_buffers_are_copied():
    tracker, rewards, ends = rb.Tracker(2), np.zeros(2), np.zeros(2, bool)
    for step in range(3):
        rewards[:], ends[:] = step, step == 2
        tracker.step(rewards, ends, np.zeros(2, bool))
    assert tracker.drain().returns.tolist() == [3, 3]


def test_success_ever_and_at_the_end_are_two_columns():
    tracker = rb.Tracker(1, columns={"ever": "success:any", "at_end": ("success", "last")})
    infos = [{"success": np.array([flag])} for flag in (0, 1, 0, 0, 0, 1)]
    episodes = feed(tracker, [0] * 6, [0, 0, 1] * 2, infos)
    assert episodes.summary("ever").mean == 1.0
    assert episodes.summary("at_end").mean == 0.5


def test_columns_take_text_nested_keys_masks_and_functions():
    columns = {
        "terrain": "first",
        "bonus": "terms.bonus:sum",
        "worst": rb.Column(lambda step: -step.rewards, "max"),
    }
    infos = [
        {"terrain": ["ice", "mud"], "terms": {"bonus": [5, 7], "_bonus": [True, False]}},
        {"terrain": ["sand", "sand"]},
    ]
    episodes = feed(rb.Tracker(2, columns=columns), [[1, 2], [3, -4]], [[0, 0], [1, 1]], infos)
    assert episodes["terrain"].tolist() == ["ice", "mud"]
    assert episodes["bonus"].tolist() == [5, 0]
    assert episodes["worst"].tolist() == [-1, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(3), np.zeros(4), np.zeros(4)), r"rewards has shape \(3,\).*\(4,\)"),
        ((np.zeros(4), np.zeros((4, 2)), np.zeros(4)), r"terminated has shape \(4, 2\)"),
        ((np.zeros(4), np.zeros(4), False), r"truncated has shape \(\)"),
        (([1, None, 1, 1], np.zeros(4), np.zeros(4)), "rewards must hold numbers"),
        ((np.array(list("abcd")), np.zeros(4), np.zeros(4)), "rewards must hold numbers"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(arguments, message):
    tracker = rb.Tracker(4)
    tracker.step(np.ones(4), np.zeros(4, bool), np.zeros(4, bool))
    with pytest.raises(ValueError, match=message):
        tracker.step(*arguments)
    assert feed(tracker, np.ones((1, 4)), np.ones((1, 4))).returns.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_envs": 0}, "num_envs"),
        ({"autoreset": "nextstep"}, "'next_step'"),
        ({"columns": {"x": "median"}}, "unknown reducer 'median'"),
        ({"columns": {"length": "sum"}}, "reserved"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        rb.Tracker(**{"num_envs": 1, **keywords})


@pytest.mark.parametrize(
    "library",
    [pytest.param("torch", marks=needs("torch")), pytest.param("jax", marks=needs("jax"))],
)
def test_device_arrays_count_the_same_with_one_transfer_a_block(library, monkeypatch):
    from rollbook.episodes.devices import DeviceRows

    module = pytest.importorskip(library if library == "torch" else "jax.numpy")
    transfers, transfer = [], DeviceRows.transfer
    monkeypatch.setattr(DeviceRows, "transfer", lambda self: transfers.append(1) or transfer(self))
    rng = np.random.default_rng(0)
    rewards, ends = rng.random((100, 8192), np.float32), rng.random((100, 8192)) < 3 / 8192
    host, device = (rb.Tracker(8192, columns={"cost": "max"}) for _ in range(2))
    for reward, end in zip(rewards, ends, strict=True):
        host.step(reward, end, end, {"cost": reward})
        reward, end = module.asarray(reward), module.asarray(end)
        device.step(reward, end, end, {"cost": reward})
    assert not transfers
    expected, found = host.drain(), device.drain()
    assert len(transfers) == 4
    assert len(found) > 200
    for name in ("episode", "step", "episode_return", "length", "cost"):
        np.testing.assert_array_equal(found[name], expected[name])


def test_blocks_between_single_steps_keep_their_ticks_and_may_be_reused():
    rng, mixed, single = np.random.default_rng(0), rb.Tracker(8), rb.Tracker(8)
    rewards, ends, never = np.empty((700, 8), np.float32), *np.zeros((2, 700, 8), bool)
    for count in [128, 128, 1, 0, 700, 1, 1, *[700] * 7, 3, 1]:
        rewards[:], ends[:] = rng.normal(size=ends.shape), rng.random(ends.shape) < 0.01
        rows = list(zip(rewards[:count], ends, never, strict=False))
        for row in rows:
            single.step(*row)
        if count == 1:
            mixed.step(*rows[0])
        else:
            mixed.step_block(rewards[:count], ends[:count], never[:count])
    ours, expected = mixed.drain(), single.drain()
    for name in ("episode", "step", "env", "episode_return", "length"):
        np.testing.assert_array_equal(ours[name], expected[name])
    assert (np.diff(ours["time"]) >= 0).all()
    assert mixed.books() == single.books()
