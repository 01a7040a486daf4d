import io
import threading
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from played import curves
from toys import needs

import rollbook as rb
from rollbook.sinks import background
from rollbook.sinks.points import TrackerPoints
from rollbook.sinks.terminal import TerminalSink
from rollbook.sinks.update import Evaluation, Scalars, Update


def record(*sinks):
    """Four episodes that end together, and one logged loss."""
    with rb.Run("run", {"env": "toy", "odd (key)": 1}, sinks=sinks) as run:
        tracker = run.tracker(4, columns={"cause": "last"})
        tracker.step([1, 2, 3, 6], [1] * 4, [0] * 4, {"cause": ["=1+1", "a,b", "-", None]})
        run.log({"loss (mean)": 0.5, "charts/episodic_return": -1})
        run.end_iteration()


def test_csv_keeps_every_episode_and_text_stays_text():
    record("csv")
    episodes = pd.read_csv("run/csv/episodes.csv")
    assert episodes.episode_return.tolist() == [1, 2, 3, 6]
    assert episodes.cause.tolist()[:3] == ["'=1+1", "a,b", "'-"]
    assert pd.read_csv("run/csv/scalars.csv").value.tolist() == [0.5, -1]


def test_csv_grows_a_column_that_comes_late():
    with rb.Run("run", sinks=["csv"]) as run:
        run.tracker(1).step(1, True, False)
        run.flush()
        run.tracker(1, columns={"cost": "sum"}).step(2, True, False, {"cost": 5})
    np.testing.assert_array_equal(pd.read_csv("run/csv/episodes.csv").cost, [np.nan, 5])


@needs("stable_baselines3")
def test_sb3_reads_the_monitor_layout():
    from stable_baselines3.common.monitor import load_results

    record("monitor")
    assert sorted(load_results("run").r) == [1, 2, 3, 6]


def curves_csv(tag):
    rows = pd.read_csv("run/csv/curves.csv")
    return rows[rows.tag == tag][["step", "value"]].to_numpy().tolist()


def assert_curve(tag, expected):
    """In both TensorBoard and the CSV file."""
    np.testing.assert_allclose(curves("run")[tag], expected, rtol=1e-6)
    np.testing.assert_allclose(curves_csv(tag), expected)


def test_a_columns_mean_covers_its_whole_iteration_across_commits_and_a_resume():
    columns = {"success": "any", "cost": "last"}
    with rb.Run("run", sinks=["csv"]) as run:
        tracker = run.tracker(1, columns=columns)
        for info in ({"cost": 1}, {"cost": np.nan}, {"success": True, "cost": 5}):
            tracker.step(1, True, False, info)
            run.flush()
        state = run.state_dict()
        tracker.step(1, True, False, {"success": True, "cost": 100})
    with rb.Run("run", resume=state, sinks=["csv"]) as run:
        tracker = run.tracker(1, columns=columns)
        for success in (False, True):
            tracker.step(1, True, False, {"success": success, "cost": 9})
            run.end_iteration()
    assert_curve("iteration/success_mean", [(4, 0.25), (5, 1)])
    assert_curve("iteration/cost_mean", [(4, 5), (5, 9)])


def test_a_tracker_counts_the_episodes_from_before_a_columns_key_first_showed():
    found = []

    class Tracking:
        points = TrackerPoints(episodes=False)

        def write(self, update):
            found.extend(point.values for point in self.points(update))

        def close(self):
            pass

    with rb.Run("run", sinks=[Tracking()]) as run:
        tracker = run.tracker(1, columns={"success": "any"})
        for info in ({}, {}, {}, {"success": True}):
            tracker.step(1, True, False, info)
            run.flush()
        run.end_iteration()
    assert found[-1]["iteration/success_mean"] == 0.25


def test_a_columns_mean_weighs_every_ranks_episodes_once():
    runs = [rb.Run("run", rank=rank, world_size=2, sinks=["csv"]) for rank in range(2)]
    for run, ended in zip(runs, ([1, 0, 0], [1, 1, 1]), strict=True):
        tracker = run.tracker(3, columns={"success": "last"})
        tracker.step([1] * 3, ended, [0] * 3, {"success": [run.rank == 0] * 3})
        run.end_iteration()
    for run in reversed(runs):
        run.close()
    assert_curve("iteration/success_mean", [(6, 0.25)])


def test_an_iteration_shows_how_many_episodes_were_cut_in_it():
    with rb.Run("run", sinks=["csv"]) as run:
        tracker = run.tracker(3)
        tracker.step([1] * 3, [1, 0, 0], [0] * 3)
        tracker.reset()
        run.end_iteration()
    assert_curve("iteration/cut_episodes", [(3, 2)])


def played(returns, successes):
    tracker = rb.Tracker(2, columns={"success": "last"})
    tracker.step(returns, [1, 1], [0, 0], {"success": successes})
    return tracker.drain()


def test_each_named_evaluation_has_curves_of_its_own():
    shown = io.StringIO()
    for resume in (None, True):
        with rb.Run("run", resume=resume, sinks=["csv", TerminalSink("", file=shown)]) as run:
            run.tracker(1).step(1, True, False)
            run.log({"eval/icy/success_mean": 7})
            run.flush()
            run.add_evaluation(played([1, 3], [True, True]), "deterministic")
            run.add_evaluation(played([10, 30], [True, False]), "deterministic", name="windy")
            run.add_evaluation(played([-1, -3], [False, False]), "deterministic", name="icy")
    for tag, value in {
        "eval/return_mean": 2,
        "eval/success_mean": 1,
        "eval/windy/return_mean": 20,
        "eval/windy/success_mean": 0.5,
        "eval/icy/return_mean": -2,
        "rollbook/eval/icy/success_mean": 0,
    }.items():
        assert_curve(tag, [(1, value), (2, value)])
    assert curves("run")["eval/icy/success_mean"] == [(1, 7), (2, 7)]
    assert "evaluation windy: 20 ± 10 over 2 episodes at step 2  success 0.5\n" in shown.getvalue()


def test_files_follow_a_folder_that_is_moved():
    with rb.Run("old", sinks=["csv", "monitor"]) as run:
        Path("old").rename("run")
        run.tracker(1).step(3, True, False)
        run.end_iteration()
        run.add_hparams({"lr": 1}, {})
    assert curves_csv("iteration/return_mean") == [[1, 3]]
    assert (Path("run/tensorboard/hparams").is_dir(), Path("old").exists()) == (True, False)


@pytest.mark.parametrize("trouble", ["open", "write", "exit", "stall", "backlog"])
def test_a_sink_in_trouble_says_so_once_and_costs_no_row(trouble, monkeypatch):
    monkeypatch.setattr(background, "CLOSE_SECONDS", 0.05)
    monkeypatch.setattr(background, "MAX_WAITING_ROWS", 150 if trouble == "backlog" else 10**6)
    release = threading.Event()

    class Flaky:
        def open(self, about):
            assert trouble != "open"

        def write(self, update):
            assert trouble != "write", "postgres://me:hunter2hunter2@db/runs"
            if trouble == "exit":
                raise SystemExit
            release.wait()

        def close(self):
            pass

    def train():
        with rb.Run("run", sinks=[Flaky()]) as run:
            tracker = run.tracker(1)
            for reward in range(5):
                tracker.step(reward, True, False)
                run.flush()

    with pytest.warns(UserWarning, match="Flaky failed and is turned off") as warned:
        train()
    release.set()
    assert len(warned) == 1
    assert "hunter2" not in str(warned[0].message)
    assert rb.read("run").episodes.returns.tolist() == [0, 1, 2, 3, 4]


def test_a_failed_sink_is_still_closed_and_stops_nothing_where_warnings_are_errors(capsys):
    calls = []

    class Broken:
        write = None
        set_status = calls.append

        def close(self):
            calls.append("close")

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run = rb.Run("run", sinks=[Broken()])
        for reward in range(3):
            run.log({"reward": reward})
            run.flush()
        run.close("failed")
    assert calls == ["failed", "close"]
    assert capsys.readouterr().err.count("Broken failed and is turned off") == 1
    assert [value for _, value in curves("run")["reward"]] == [0, 1, 2]


def test_an_unknown_sink_leaves_no_folder():
    with pytest.raises(rb.InputError, match="did you mean 'wandb'"):
        rb.Run("run", sinks=["wanb"])
    assert not Path("run").exists()


@pytest.mark.parametrize("shaped", [False, True])
def test_no_logged_tag_joins_a_curve_of_ours(shaped):
    tracker, none = rb.Tracker(2), Scalars([], [], [], [], [])
    tracker.step([1, np.nan], [1, 1], [0, 0])
    episodes = tracker.drain().with_context(shaped=shaped)
    update = Update(2, 0.0, episodes, [Evaluation(2, 0.0, episodes)], [], none, [])
    points = TrackerPoints(episodes=True)
    ours = {tag for point in points(update) for tag in point.values}
    assert "eval/invalid_episodes" in ours
    for tag in ours:
        logged = update._replace(evaluations=[], scalars=Scalars([2], [tag], [0.5], [0], [0.0]))
        assert points(logged)[-1].values == {f"trainer/{tag}": 0.5}
