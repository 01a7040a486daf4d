"""Runs with chosen episodes, for tests of what reads them."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import rollbook as rb


def make_run(
    path, returns, lengths=1, evaluations=(), reward="seen", info=None, status=None, **config
):
    """One env plays the episodes in turn. `evaluations` maps episodes played to their returns."""
    evaluations = dict(evaluations)
    with rb.Run(path, config, tensorboard=False) as run:
        tracker = run.tracker(1, columns=dict.fromkeys(info or (), "last"), reward=reward)
        for index, (value, length) in enumerate(np.broadcast(returns, lengths)):
            seen = {key: values[index] for key, values in (info or {}).items()}
            for _ in range(length - 1):
                tracker.step(0.0, False, False, seen)
            tracker.step(value, True, False, seen)
            if index + 1 in evaluations:
                run.add_evaluation(episodes_of(evaluations[index + 1]), "deterministic")
        run.close(status)
    return path


def groups(*runs, **options):
    return rb.compare(*runs, **options).to_dict()["groups"]


def notes(*runs, **options):
    return "\n".join(rb.compare(*runs, **options).notes)


def episodes_of(returns, **columns):
    tracker = rb.Tracker(1, columns=dict.fromkeys(columns, "last"))
    for index, value in enumerate(returns):
        tracker.step(value, True, False, {key: own[index] for key, own in columns.items()})
    return tracker.drain()


def rewrite(run, column, values):
    """Set a column of a closed run's episodes, for values that no tracker can be made to give."""
    (path,) = Path(run, "episodes").iterdir()
    table = pq.ParquetFile(path).read()
    pq.write_table(table.set_column(table.column_names.index(column), column, [values]), path)


def imported(curve=None, approximate_steps=False, source="logs"):
    about = {"source": source, "format": "tensorboard", "approximate_steps": approximate_steps}
    return about | {"curve": curve}


def make_smoothed_run(path, means, **config):
    """What importing a log of smoothed means gives. `means` is by step."""
    config["imported"] = imported("rollout/ep_rew_mean")
    with rb.Run(path, config, tensorboard=False) as run:
        for step, value in means.items():
            run.log({"rollout/ep_rew_mean": value, "loss": 1e6}, step)
    return path
