"""Runs that fail, stop or are still going, and all else that must stand beside a number."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from made_runs import episodes_of, groups, make_run, notes

import rollbook as rb


def texts(figure):
    return " ".join(
        " ".join(text.get_text().split()) for part in figure.subfigs for text in part.texts
    )


@pytest.mark.parametrize("status", ["failed", "crashed", "interrupted"])
def test_a_run_that_broke_off_is_counted_and_sets_nobodys_range(status):
    for seed in range(2):
        make_run(f"runs/quick{seed}", [10 + seed] * 20, algorithm="quick")
        make_run(f"runs/good{seed}", np.arange(20) + seed, algorithm="good")
    make_run("runs/short", [0, 1], algorithm="good", status=status)
    make_run("runs/empty", [], algorithm="good", status=status)
    good, quick = groups("runs")
    assert (good["mean"], good["count"], quick["mean"], good["end"]) == (19, 2, 10.5, 20)
    assert good["caveats"] == [f"2 {status}, not scored"]
    assert [(run["name"], run["latest"]) for run in good["unscored"]] == [
        ("short", 1),
        ("empty", None),
    ]


def test_a_setting_whose_runs_all_failed_has_a_row_without_a_rank():
    for env in "AB":
        make_run(f"runs/{env}/ok", [1, 2] * 10, algorithm="ok", env=env)
        make_run(f"runs/{env}/early", [9, 9], algorithm="early", env=env, status="failed")
        make_run(f"runs/{env}/never", [], algorithm="never", env=env, status="failed")
    found = rb.compare("runs").to_dict()
    rows = [(g["label"], g["mean"], g["behind"]) for g in found["groups"][:3]]
    assert rows == [("early", 9, True), ("never", None, False), ("ok", 1.5, False)]
    assert found["groups"][0]["caveats"] == ["only up to step 2", "1 failed"]
    assert list(found["aggregate"]["iqm"]) == ["ok"]


def test_a_live_sweep_shows_each_run_as_far_as_it_has_come():
    with ExitStack() as stack:
        for name, steps in {"a0": 100, "a1": 60, "a2": 5, "b0": 20}.items():
            run = stack.enter_context(
                rb.Run(f"runs/{name}", {"algorithm": name[0]}, tensorboard=False)
            )
            ends = np.ones((steps, 1), bool)
            run.record(np.arange(steps)[:, None], ends, ~ends)
            run.flush()
        comparison = rb.compare("runs")
        assert [group["mean"] for group in groups("runs", until=20)] == [18.5, 18.5]
    a, b = comparison.to_dict()["groups"]
    assert (a["end"], a["mean"], a["caveats"][0]) == (60, 56.5, "3 running, 1 of them not scored")
    assert [run["latest"] for run in a["runs"] + a["unscored"]] == [94.5, 56.5, 4]
    assert (b["end"], b["mean"], b["behind"]) == (20, 18.5, True)
    assert "a0 a running step 100 94.5" in " ".join(str(comparison).split())
    assert comparison.figure("curves").axes[0].get_xlim()[1] > 95


@pytest.mark.parametrize("budget", [{"steps": 40}, {}])
def test_a_run_that_stopped_at_its_target_keeps_its_last_score(budget):
    for seed, returns in enumerate([[0] * 9 + [50], [20] * 40, [20] * 40]):
        make_run(f"runs/{seed}", returns, seed=seed, **budget)
    (group,) = groups("runs")
    assert (group["end"], group["mean"], group["curve"]["mean"][-1]) == (40, 30, 30)
    assert group["caveats"] == ["1 stopped early"]
    until = rb.compare("runs", until=30)
    assert len(until.runs) == (3 if budget else 2)
    assert budget or "Left out 0: ended before step 30" in texts(until.figure("scores"))


def test_finished_runs_with_other_budgets_are_scored_at_one_step_and_drawn_whole():
    for steps in (20, 80):
        make_run(f"runs/{steps}", np.arange(steps), steps=steps)
    short, long = groups("runs")
    assert (short["mean"], long["mean"], long["curve"]["mean"][-1]) == (18.5, 18.5, 77.5)
    assert (short["caveats"], long["caveats"]) == ([], ["trained on, and scores 75.5 at step 80"])


@pytest.mark.parametrize("status", [None, "interrupted"])
def test_one_short_trial_among_many_runs_sets_nobodys_range(status):
    for seed in range(3):
        make_run(f"runs/quick{seed}", [10] * 20, algorithm="quick", steps=20, status=status)
        make_run(f"runs/good{seed}", np.arange(20), algorithm="good", steps=20, status=status)
    make_run("runs/trial", [0, 1], algorithm="good", steps=2)
    found = groups("runs")
    assert [group["mean"] for group in found] == [1, 18.5, 10]
    assert found[0]["caveats"] == ["only up to step 2"]


def test_a_column_that_only_some_runs_have_says_so():
    make_run("runs/with", [1], info={"cost": [7]})
    make_run("runs/without", [2])
    assert "7.000 (1 run)" in str(rb.compare("runs"))


def test_a_group_keeps_its_colour_when_other_algorithms_join():
    for algorithm, rate in [("ppo", 1), ("ppo", 2), ("dqn", 1), ("trpo", 1), ("a2c", 1)]:
        make_run(f"runs/{algorithm}/{rate}", [1], algorithm=algorithm, lr=rate)
    every = rb.compare("runs").colours
    assert rb.compare("runs/ppo").colours == {f"lr={n}": every[f"ppo, lr={n}"] for n in (1, 2)}
    assert rb.compare("runs/trpo").colours == {"trpo": every["trpo"]}


def test_caveats_stand_beside_the_number_in_every_output():
    with rb.Run("runs/a", tensorboard=False) as run:
        tracker = run.tracker(1, reward="shaped")
        tracker.step(1, False, False)
        tracker.reset()
        for _ in range(20):
            tracker.step(2, True, False)
        run.add_note("The resume was not exact.")
    make_run("runs/b", [2], reward="shaped", status="failed")
    expected = "1 failed, not scored; 1 cut episode; shaped reward; The resume was not exact"
    comparison = rb.compare("runs", out="report.html", figure="scores")
    assert "; ".join(comparison.to_dict()["groups"][0]["caveats"]) == expected
    assert str(comparison).splitlines()[2].endswith(f"({expected})")
    assert expected in Path("report.html").read_text("utf-8")
    for name in ("curves", "scores", "distributions"):
        assert expected in texts(comparison.figure(name))


def test_a_success_rate_is_a_curve_with_an_interval_between_0_and_1():
    for seed in range(3):
        with rb.Run(f"runs/{seed}", {"seed": seed}, tensorboard=False) as run:
            tracker = run.tracker(1, columns={"won": "last", "cause": "last"})
            for step in range(20):
                tracker.step(5, True, False, {"won": step >= 17 + seed, "cause": "fell"})
            run.add_evaluation(episodes_of([3, 4], won=[False, False]), "a")
    comparison = rb.compare("runs")
    (won,) = comparison.to_dict()["groups"][0]["columns"].values()
    assert won["curve"]["mean"] == pytest.approx([0] * 8 + [1 / 6, 5 / 6])
    assert (won["mean"], won["high"], min(won["curve"]["low"])) == pytest.approx((5 / 6, 1, 0))
    assert [ax.get_ylabel() for ax in comparison.figure("curves").axes] == ["return", "won"]
    assert not groups("runs", metric="return")[0]["columns"]
    never = groups("runs", evaluations=True)[0]["columns"]["won"]
    assert (never["mean"], never["low"], round(never["high"], 2)) == (0, 0, 0.71)
    assert rb.compare("runs", metric="won").figure("distributions").axes[0].get_xlim() == (0, 1)
    assert "3 equal runs allow that up to 71% of seeds end otherwise" in notes("runs")


def test_a_figure_holds_whole_bands_and_a_group_keeps_its_colour():
    for seed, score in enumerate([0, 5, 100]):
        make_run(f"runs/{seed}", [score] * 10, evaluations={10: [2]}, algorithm="b")
    make_run("runs/a", [2] * 10, algorithm="a")
    every = rb.compare("runs")
    ax, band = every.figure("curves").axes[0], every.to_dict()["groups"][1]["curve"]
    assert ax.get_ylim()[0] < min(band["low"]) < max(band["high"]) < ax.get_ylim()[1]
    for other in rb.compare("runs", evaluations=True), rb.compare("runs/0"):
        assert other.figure("scores").axes[0].lines[-1].get_color() == ax.lines[-1].get_color()
