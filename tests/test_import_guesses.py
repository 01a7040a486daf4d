"""What an import must not guess: what steps count, and which rows are training's episodes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from toys import needs, pairs

import rollbook as rb
from rollbook.sinks.events import as_records, opening_event, scalar_events, text_event


def imported(text, **options):
    Path("log.csv").write_text(text)
    out = f"run-{len(list(Path().iterdir()))}"
    return rb.import_run("log.csv", out, tensorboard=False, **options), rb.read(out)


def events(steps, values, text=""):
    """`values` has a list for each tag."""
    table, times = np.array(list(values.values()), float).T, np.full(len(steps), 1.7e9)
    found = scalar_events(tuple(values), np.array(steps), times, table)
    found += [text_event("hyperparameters", 0, 1.7e9, text)] * bool(text)
    Path("events.out.tfevents.1").write_bytes(as_records([opening_event(1.7e9), *found]))
    return "events.out.tfevents.1"


@pytest.mark.parametrize(
    ("text", "options", "axis", "steps"),
    [
        ("step,return\n10,1\n30,2\n", {}, "logged steps", [10, 30]),
        ("step,return\n10,1\n30,2\n", {"axis": "env-steps"}, "env steps", [10, 30]),
        ("step,return\n10,1\n30,2\n", {"steps": "step"}, "env steps", [10, 30]),
        ("step,return\n10,1\n30,2\n", {"axis": "frames"}, "frames", [10, 30]),
        ("step,return\n10,1\n30,2\n", {"step_scale": 4}, "env steps", [40, 120]),
        ("step,return,length\n10,1,10\n30,2,20\n", {}, "env steps", [10, 30]),
        ("step,return,length\n10,1,200\n20,2,200\n", {}, "logged steps", [10, 20]),
        (
            "global_step,return,length\n10,1,200\n20,2,200\n30,3,200\n",
            {},
            "logged steps",
            [10, 20, 30],
        ),
        ("step,return,length\n20,1,10\n400,2,9\n", {}, "logged steps", [20, 400]),
        (
            "global_step,return,charts/episodic_length\n" + "".join(f"{n}0,1,40\n" for n in "123"),
            {},
            "env steps",
            [10, 20, 30],
        ),
        ("episode,return,timesteps\n0,1,30\n1,2,20\n2,3,10\n", {}, "env steps", [29, 49, 59]),
        ("episode,return,length\n1,1,5\n3,2,5\n5,3,5\n", {}, "episodes", [1, 3, 5]),
        ("total_timesteps,return\n10,1\n30,2\n", {}, "env steps", [10, 30]),
        ("iteration,return\n7,1\n7,2\n", {"steps": "iteration"}, "iterations", [7, 7]),
        ("episode,return\n0,1\n1,2\n", {"step_scale": 200}, "env steps", [199, 399]),
        ("episode,return,length\n10,1,5\n20,2,5\n30,3,5\n", {}, "episodes", [10, 20, 30]),
        ("epoch,return,length\n1,1,9\n2,2,9\n", {}, "iterations", [1, 2]),
        ("epoch,return,length\n1,1,9\n2,2,9\n", {"lengths": "length"}, "env steps", [8, 17]),
        ("epoch,return,length\n1,1,9\n1,2,9\n", {}, "env steps", [8, 17]),
        ("epoch,mean_return\n1,1\n2,2\n", {}, "iterations", [1, 2]),
        ("frame,mean_return\n40,1\n80,2\n", {}, "frames", [40, 80]),
        ("step,env_steps,mean_return\n1,50,1\n2,90,2\n", {}, "env steps", [50, 90]),
        ("global_step,mean_return\n0,1\n1,2\n2,3\n", {}, "logged steps", [0, 1, 2]),
        (
            "Wall time,Step,Value\n1.7e9,5,1\n1.8e9,9,2\n",
            {"curve": "Value"},
            "logged steps",
            [5, 9],
        ),
    ],
)
def test_a_tables_steps_are_env_steps_only_on_evidence(text, options, axis, steps):
    report, data = imported(text, **options)
    found = data.scalars[report.curve] if report.curve else data.episodes
    assert (data.axis, found.steps.tolist()) == (axis, steps)
    if axis != "env steps":
        assert report.approximate_steps
        assert any("--step-scale" in note for note in report.notes)


@pytest.mark.parametrize(
    ("counter", "options", "axis", "last"),
    [
        ("Train_EnvstepsSoFar", {}, "env steps", 4040),
        ("eval/env_steps", {}, "logged steps", 3),
        ("samples", {}, "logged steps", 3),
        ("samples", {"steps": "samples"}, "env steps", 4040),
        ("samples", {"axis": "iterations"}, "iterations", 3),
    ],
)
def test_events_logged_by_iteration_take_env_steps_from_a_tag(counter, options, axis, last):
    path = events(range(4), {"AverageReturn": [1, 2, 3, 4], counter: [1013, 2020, 3031, 4040]})
    report = rb.import_run(path, "run", curve="AverageReturn", **options)
    assert (report.axis, rb.read("run").scalars["AverageReturn"].steps[-1]) == (axis, last)
    assert report.approximate_steps == (last == 3)


def test_other_axes_are_never_set_against_env_steps():
    reports = [imported(f"{name},mean_return\n10,1\n30,2\n")[0] for name in ("epoch", "env_steps")]
    with pytest.raises(rb.InputError, match="iterations"):
        rb.compare(*reports)


@needs("rsl_rl")
def test_rsl_rls_iterations_become_env_steps_by_the_speeds_that_it_logs(capsys):
    import torch
    from rsl_rl.utils.logger import Logger

    logger = Logger("log", {"num_steps_per_env": 24}, {}, 4096, False, 1, 0, "cpu")
    logger.git_status_repos = []
    logger.init_logging_writer()
    for iteration, seconds in enumerate(np.random.default_rng(0).uniform(0.5, 2, 6)):
        rewards = {"Training/mean_reward": torch.full((4096,), float(iteration))}
        logger.process_env_step(torch.ones(4096), {}, rewards)
        logger.log(iteration, 0, 6, seconds, 0.3, {}, {})
    logger.writer.close()
    report = rb.import_run("log", "run")
    series = rb.read("run").scalars[report.curve]
    assert (report.format, report.axis, report.approximate_steps) == ("rsl_rl", "env steps", False)
    assert (series.steps[-1], series.values[-1]) == (logger.tot_timesteps, 5)


def test_secrets_in_a_logs_settings_are_not_stored():
    text = "|param|value|\n|-|-|\n|env_id|Pong|\n|hf_token|hunter2hunter2|"
    report = rb.import_run(events([5], {"charts/episodic_return": [1]}, text), "run")
    assert (report.config["env"], report.config["hf_token"]) == ("Pong", "***")
    assert "hunter2" not in rb.read("run").table("texts")["text"][0].as_py()
    files = [file for file in Path("run").rglob("*") if file.is_file()]
    assert not any(b"hunter2" in file.read_bytes() for file in files)


@pytest.mark.parametrize(
    ("column", "training", "held_out"),
    [
        ("split", "train", "eval"),
        ("what", "Training", "test_hard"),
        ("is_eval", "0", "1"),
        ("training", "true", "false"),
        ("eval_mode", "no", "yes"),
        ("is_eval_episode", "", "1"),
    ],
)
@pytest.mark.parametrize("counter", ["step", "other"])
def test_evaluation_rows_are_kept_apart(column, training, held_out, counter):
    rows = [(20, training, 10), (40, training, 10), (40, held_out, 500), (40, held_out, 300)]
    text = "".join(
        f"{step},20,{label},{score}\n" for step, label, score in [*rows, (60, training, 10)]
    )
    report, data = imported(f"{counter},length,{column},return\n{text}")
    assert (report.episodes.mean, report.episodes.count, report.axis) == (10, 3, "env steps")
    assert (data.evaluations.steps.tolist(), data.evaluations.summary().mean) == ([40, 40], 400)
    assert (report.evaluations, data.books.balanced) == (1, True)


@pytest.mark.parametrize("other", ["rollout", ""])
def test_rows_beside_those_of_evaluations_are_not_taken_for_training_unasked(other):
    text = "kind,return\n" + f"{other},1\n" * 300 + "eval,9\n"
    with pytest.raises(rb.InputError, match="--where kind=VALUE"):
        imported(text)
    report, data = imported(text, where={"kind": [other, "eval"]})
    assert (report.episodes.mean, data.evaluations.returns.tolist()) == (1, [9])


def test_a_column_that_only_sounds_like_evaluation_marks_nothing():
    text = "valid,level,eval_success,return\n1,test,1,1\n0,cave,0,2\n"
    assert imported(text)[0].episodes.count == 2


def test_means_of_evaluations_get_a_tag_of_their_own():
    _, data = imported("env_steps,mode,mean_return\n10,train,1\n10,test,9\n20,train,2\n")
    assert data.scalars["mean_return"].values.tolist() == [1, 2]
    assert data.scalars["test/mean_return"].values.tolist() == [9]


def test_rows_of_no_known_kind_or_of_several_runs_must_be_chosen(command):
    text = "phase,return\nwarmup,1\ntrain,2\neval,9\n"
    with pytest.raises(rb.InputError, match=r"'warmup' could be of training.*--where phase=VALUE"):
        imported(text)
    assert imported(text, where={"phase": ["warmup", "train"]})[0].episodes.mean == 1.5
    text = "seed,return\n0,1\n1,2\n0,3\n1,4\n"
    with pytest.raises(rb.InputError, match="--where seed=VALUE, or give --one-run"):
        imported(text)
    assert imported(text, one_run=True)[0].episodes.count == 4
    report, _ = imported(text, where={"seed": 1})
    assert (report.episodes.mean, report.config["seed"]) == (3, 1)
    error = command("import", "log.csv", "--out", "run", "--where", "seed=2")[2]
    assert "no row has '2' under 'seed', only '0' and '1'" in error


@pytest.mark.parametrize(
    ("cells", "kept"),
    [
        (["1234.5", "1334.5", "1434.5", "15"], 3),
        (["1234.5", "1334.5", "1434.5", "1534."], 3),
        (["0.25", "0.50", "0.75", "0.1"], 3),
        (["1234", "1334", "1434", "153"], 3),
        (["1234", "1334", "1434", ""], 3),
        (["1234.5", "1334.5", "1434.5", "1534.5"], 4),
        (["12", "130", "14", "15"], 3),
        (["1234.5", "nan", "1434.5", "15"], 2),
        (["12", "130", "14", "150"], 4),
        (["1234.5", "1334.5", "1434.5", "15\n"], 4),
        (["1234.5", "1334.5", "1434.5", '"15"'], 4),
    ],
)
def test_a_last_cell_that_is_cut_short_is_left_out(cells, kept):
    report, data = imported("length,return" + "".join(f"\n200,{cell}" for cell in cells))
    assert (len(data.episodes), len(data.excluded)) == (kept, cells.count("nan"))
    assert any("cut short" in note for note in report.notes) == (kept < 4)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_import_goes_on_when_it_is_run_again(command):
    Path("logs").mkdir()
    for name in "abc":
        Path(f"logs/{name}.csv").write_text("return,length\n1,5\n")
    script = """if True:
        import os, rollbook as rb
        from rollbook.runs.folder import RunFolder
        write = RunFolder.write_manifest
        RunFolder.write_manifest = lambda self, manifest: (
            os.kill(os.getpid(), 9) if self.path.name == "b" else write(self, manifest)
        )
        rb.import_runs("logs", "runs")
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    Path("runs/b/notes.txt").write_text("mine")
    first = rb.read("runs/a").manifest["id"]
    assert "imported 3 of 3 runs" in command("import", "logs", "--out", "runs", "--each")[1]
    assert (rb.read("runs/a").manifest["id"], pairs(rb.read("runs/b").episodes)) == (
        first,
        [(1, 5)],
    )
    assert Path("runs/b/notes.txt").exists()
    assert len(rb.import_runs("logs", "runs", algorithm="other").failed) == 3
