"""`show` and `eval`: what they say of one run."""

import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
from made_runs import episodes_of, imported, make_run, make_smoothed_run, rewrite
from matplotlib.figure import Figure
from scipy import stats
from toys import needs

import rollbook as rb
from rollbook.envs.identity import identify


def test_a_crashed_run_is_shown_with_its_curve_and_books(command):
    shutil.copytree(Path(__file__).parent / "stored/format-1/crashed", "run")
    out = command("show", "run")[1]
    for part in ("crashed at step", f"= {rb.read('run').state.step} steps", "mean return, steps 0"):
        assert part in out


def test_the_window_is_marked_under_the_curve(command):
    make_run("run", np.arange(120))
    assert f"└{'─' * 10}{'━' * 5}{'─' * 45}  " in command("show", "run", "--steps", "20:30")[1]
    assert "━" not in command("show", "run", "--steps", "1k:")[1]


def test_any_config_is_shown_as_text(command):
    config = {"out": "x", "lr\ud800": "\x1b[2J", **{f"key{i}": i for i in range(50)}, "seed": 4}
    make_run("run", [1], **config)
    out = command("show", "run", "--config")[1]
    assert r"seed 4, out x, lr\ud800 \x1b[2J, key0 0" in out
    assert "more (see --config)" in out
    assert "\x1b" not in out


def test_two_evaluations_at_one_step_are_not_pooled(command):
    with rb.Run("run") as run:
        run.add_evaluation(episodes_of([1]), "stochastic")
        run.add_evaluation(episodes_of([9]), "deterministic")
    assert "9 ± 0 over 1 episode at step 0, deterministic" in command("show", "run")[1]


def test_each_named_evaluation_has_its_rows_and_curves(command):
    with rb.Run("run", tensorboard=False) as run:
        tracker = run.tracker(1, columns={"won": "last"})
        for score in (1, 3):
            tracker.step(score, True, False, {"won": score > 1})
            run.add_evaluation(episodes_of([score, 9], won=[True, score > 1]), "a", name="windy")
            run.add_evaluation(episodes_of([-score]), "a", name="icy")
    out = " ".join(command("show", "run")[1].split())
    for part in ("windy 6 ± 3", "icy -3 ± 0", "mean won, steps", "evaluation windy: mean won"):
        assert part in out
    found = json.loads(command("show", "run", "--json", "--eval-name", "windy")[1])
    (curve,) = found["evaluation_curves"]
    assert (curve["mean"], curve["columns"]["won"]["mean"]) == ([5, 6], [0.5, 1])
    assert [each["name"] for each in found["evaluations"]] == ["windy"] * 2
    assert "did you mean 'windy'" in command("show", "run", "--eval-name", "wind")[2]


@pytest.mark.filterwarnings("ignore:.*goes on with a change")
def test_a_run_says_what_it_is_of_and_what_happened_to_it(command):
    for rate, resume in (1, False), (1, "restart"), (2, True):
        with rb.Run("run", {"lr": rate}, resume=resume, tensorboard=False) as run:
            run.tracker(1, env=identify(gym.make("Pendulum-v1", g=2.0))).step(1, True, False)
            run.log({"loss": 1})
            run.add_note("Not exact.")
    out = " ".join(command("show", "run")[1].split())
    for part in ("env Pendulum-v1(g=2)", "changed lr from 1 to 2 at step 1", "note: Not exact."):
        assert part in out
    found = json.loads(command("show", "run", "--json")[1])
    assert found["superseded"] == {"episodes": 1, "scalars": 1}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device that is always full")
@pytest.mark.parametrize("flags", [(), ("--json",), ("--help",)])
def test_a_full_stdout_gets_one_line(flags, command):
    make_run("run", [1])
    with Path("/dev/full").open("w") as full, redirect_stdout(full):
        status, _, err = command("show", "run", *flags)
    assert (status, err.count("\n")) == (1, 1)
    assert "cannot write to standard output: No space left" in err


def test_smoothed_means_are_drawn_but_not_as_episodes(command):
    make_smoothed_run("run", {100: 5, 300: 20, 600: 20})
    out = command("show", "run")[1]
    for part in ("smoothed means of return as logged, not episodes, steps 0 to 600", "20 │"):
        assert part in out
    assert "whole run" not in out
    found = json.loads(command("show", "run", "--json")[1])
    assert (found["episodes"]["count"], found["smoothed_means"]["values"]) == (0, [5, 20, 20])
    assert "only smoothed means" in command("show", "run", "--last", 5)[2]


def test_approximate_steps_are_named(command):
    make_run("run", [1, 2], imported=imported(approximate_steps=True))
    assert "approximate steps 0 to 2" in command("show", "run")[1]
    assert json.loads(command("show", "run", "--json")[1])["approximate_steps"]


def test_lengths_that_a_log_lacked_are_not_counted_as_zero(command):
    rewrite(make_run("run", [1, 2], 5, imported=imported()), "length", [None, 5])
    out = command("show", "run")[1]
    assert "mean 5, 5 to 5" in out
    assert "lengths add up to 5, not 10 steps" in out


def test_an_import_shows_its_notes_and_claims_no_time_or_steps(command):
    Path("log.csv").write_text("episode,reward\n1,5\n2,7\n")
    notes = rb.import_run("log.csv", "run").notes
    out = command("show", "run")[1]
    for part in ("finished at episode 2\n", "mean return, episodes 0 to 2", f"note: {notes[0]}"):
        assert part in out
    found = json.loads(command("show", "run", "--json")[1])
    assert (found["seconds"], found["counts_episodes"], found["import_notes"]) == (
        None,
        True,
        notes,
    )
    assert rb.read("run").episodes.plot(ax=Figure().subplots()).get_xlabel() == "episode"


def test_ranks_are_not_averaged_but_a_users_column_of_that_name_is(command):
    shutil.copytree(Path(__file__).parent / "stored/format-1/two-ranks", "shared")
    assert "  rank" not in command("show", "shared")[1]
    make_run("own", [1, 2], info={"rank": [1, 4]})
    assert "mean 2.5, 1 to 4" in command("show", "own")[1]


def test_only_the_columns_that_are_shown_are_read(command, monkeypatch):
    make_run("run", [1, 2], info={"won": [True, False]})
    read, found = pq.ParquetFile.read, []

    def noting(*arguments):
        found.append(table := read(*arguments))
        return table

    monkeypatch.setattr(pq.ParquetFile, "read", noting)
    assert command("show", "run")[0] == 0
    assert [table.column_names for table in found if len(table) == 2] == [
        ["step", "episode_return", "length", "won"]
    ]


@needs("jax")
def test_eval_uses_the_runs_eval_env_and_takes_a_checkpoints_file(command):
    Path("far.py").write_text("import toys\ndef make(): return toys.Target(300)\n")
    settings = {"steps": 64, "rollout_steps": 8, "eval_episodes": 1, "eval_env": "far.py:make"}
    rb.train("ppo", "toys:Target", out="run", **settings)

    def scored(*flags):
        return json.loads(command("eval", *flags, "--json", "--episodes", 2)[1])

    assert -200 <= scored("run")["mean"] <= -100
    best = scored("run", "--checkpoint", "best")
    assert scored("run/checkpoints/best.safetensors") == best
    shutil.copy("run/checkpoints/best.safetensors", ".")
    assert scored("best.safetensors", "--env", "far.py:make")["returns"] == best["returns"]
    assert "pass --env" in command("eval", "best.safetensors")[2]


@needs("jax")
def test_eval_gives_an_interval_and_scores_on_another_env(command):
    rb.train("ppo", "toys:Target", steps=64, rollout_steps=8, eval_episodes=0, out="run")

    def scored(*flags):
        return json.loads(command("eval", "run", "--json", *flags)[1])

    own = scored("--stochastic", "--episodes", 20)
    low, high = stats.ttest_1samp(own["returns"], 0).confidence_interval()
    assert low < high
    assert own["interval"] == pytest.approx([low, high])
    text = command("eval", "run", "--stochastic", "--episodes", 20)[1]
    assert f"95% interval  {low:.6g} to {high:.6g}" in text
    assert scored("--episodes", 1)["interval"] is None

    # Actions lie between 100 and 200, so a goal that is 100 further off costs exactly 100 more.
    Path("far.py").write_text("import toys\ndef make(goal=300): return toys.Target(goal)\n")
    far = scored("--env", "far.py:make")
    assert far["env"] == "far.py:make"
    assert -200 <= far["mean"] <= -100
    further = scored("--env", "far.py:make", "--env-kwargs", "goal=400")
    assert further["mean"] == pytest.approx(far["mean"] - 100)
    status, _, err = command("eval", "run", "--env", "CartPole-v1")
    assert (status, err.count("\n")) == (2, 1)
    assert "the policy observes shape (1,)" in err
