"""Stable-Baselines3's monitor files, one for each env, on one clock."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rollbook.episodes.table import Array, Rows, join_rows
from rollbook.errors import InputError
from rollbook.importers.log import Log
from rollbook.importers.options import Options
from rollbook.importers.tables import read_table
from rollbook.text import counted, quoted

ROUNDING = 1e-5  # Seconds. A monitor rounds its times to six places.


def read_monitors(paths: Sequence[Path], options: Options) -> Log:
    training = [path for path in paths if "eval" not in path.name.lower()] or list(paths)
    logs = [read_table(path, options) for path in training]
    log = Log("monitor", logs[0].read_from, notes=[note for each in logs for note in each.notes])
    if others := [path.name for path in paths if path not in training]:
        log.notes.append(f"left out {quoted(others)}, named as an evaluation's")
    if len(logs) == 1:
        logs[0].notes = log.notes
        return logs[0]
    if any(each.curve for each in logs):
        raise InputError(f"{paths[0].parent} holds files of means; import one at a time")
    if all(each.config == logs[0].config for each in logs):
        log.config = logs[0].config
    log.origin = min((each.origin for each in logs if each.origin), default=None)
    log.num_envs = len(logs)
    parts = [_of_env(each, env, log) for env, each in enumerate(logs)]
    rows = log.episodes = join_rows(parts)
    if not _in_lockstep(rows["step"] // len(logs), rows["time"]):
        order = rows["time"].argsort(kind="stable")
        log.episodes = {name: values[order] for name, values in rows.items() if name != "step"}
        log.notes.append(
            f"the {counted(len(logs), 'env')} were not stepped together, so episodes go by time; "
            "if they are separate runs, import one file at a time"
        )
    elif len(rows["step"]):
        log.clock = (int(rows["step"][-1]) // len(logs) + 1) * len(logs)
    return log


def _of_env(own: Log, env: int, whole: Log) -> Rows:
    """With the ticks that its episodes have if all envs took each step together."""
    assert own.episodes is not None
    assert whole.num_envs is not None
    rows, count = own.episodes, len(own.episodes["length"])
    times = rows.get("time", np.full(count, np.nan))
    return rows | {
        "time": times + (own.origin - whole.origin if own.origin and whole.origin else 0),
        "env": np.full(count, env),
        "step": (rows["length"].cumsum() - 1).clip(0) * whole.num_envs + env,
    }


def _in_lockstep(vector_steps: Array, times: Array) -> bool:
    """Whether no episode ended before one of an earlier vector step did."""
    latest = np.concatenate([[-np.inf], np.fmax.accumulate(times)])
    return not (times + ROUNDING < latest[vector_steps.searchsorted(vector_steps)]).any()
