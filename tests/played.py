"""A loop whose every step is known in advance, and ways to compare the runs that it leaves."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import rollbook as rb

COLUMNS = {name: f"x:{name}" for name in ("sum", "mean", "max", "min", "any")}
COLUMNS |= {"first": "word:first", "last": "x:last"}
LIVE_TABLES = ("episodes", "evaluations", "scalars", "iterations", "texts")


def play(run, tracker, start, stop, seed=0):
    """Vector steps `start` to `stop`, with logs, iterations, evaluations and resets among them."""
    width = tracker.num_envs
    for step in range(start, stop):
        rng = np.random.default_rng([seed, step])
        rewards = np.where(rng.random(width) < 0.02, np.nan, rng.normal(size=width))
        info = {"x": rng.normal(size=width), "word": rng.choice(["nan", "ice"], width)}
        info["_x"] = rng.random(width) < 0.7
        tracker.step(rewards, rng.random(width) < 0.15, rng.random(width) < 0.05, info)
        if step % 23 == 22:
            tracker.reset(rng.random(width) < 0.5)
        if step % 17 == 16:
            tracker.mark_partial(rng.random(width) < 0.5)
        if step % 7 == 6:
            run.log({"loss": step + seed})
            run.mark_iteration()
        if step % 19 == 18:
            evaluator = rb.Tracker(3)
            evaluator.step([step, 1, np.nan], [1, 1, 1], [0, 0, 0])
            run.add_evaluation(evaluator.drain(), "custom")
            run.add_text("note", f"step {step}")


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def crashed_copy(path, copy):
    """The folder as a kill at this moment would leave it."""
    shutil.copytree(path, copy)
    manifest = json.loads(Path(copy, "run.json").read_text())
    for seat in manifest.get("ranks", {0: manifest}).values():
        seat["writer"] = {"host": "elsewhere", "pid": 1}
    Path(copy, "run.json").write_text(json.dumps(manifest))
    for journal in Path(copy).glob("journal/*.log"):
        os.utime(journal, (0, 0))
    return copy


def files(path):
    found = (each for each in Path(path).rglob("*") if each.name != ".lock")
    return {str(each.relative_to(path)): each.is_file() and each.read_bytes() for each in found}


def curves(path):
    """Every point of every event file, by tag."""
    found = {}
    for file in Path(path, "tensorboard").iterdir():
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def assert_same_rows(path, expected):
    for table in (*LIVE_TABLES, "excluded"):
        ours, theirs = (pd.read_parquet(f"{each}/{table}") for each in (path, expected))
        if table == "excluded":
            ours, theirs = (
                each[each.reason != "superseded"]
                .sort_values(["step", "evaluation", "episode"], ignore_index=True)
                .astype(theirs.dtypes)
                for each in (ours, theirs)
            )
        ours, theirs = (each.drop(columns=["time", "attempt"]) for each in (ours, theirs))
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True, check_like=True)
    ours, theirs = rb.read(path), rb.read(expected)
    assert (ours.books, ours.books.balanced) == (theirs.books, True)
    assert ours.state.early_until == theirs.state.early_until


def assert_same_curves(path, expected):
    ours, theirs = curves(path), curves(expected)
    assert ours.keys() == theirs.keys()
    for tag, points in theirs.items():
        np.testing.assert_allclose(ours[tag], points, rtol=1e-6, atol=1e-7, err_msg=tag)
