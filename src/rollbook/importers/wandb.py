"""W&B's exports: a run's history from its API, and a chart's CSV with columns for each run."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rollbook.errors import InputError
from rollbook.importers.axis import count_from_episodes, counter_named, settle_axis
from rollbook.importers.log import (
    LOGGED_STEPS,
    Config,
    Log,
    Options,
    names_a_return,
    plain,
)
from rollbook.importers.table_files import Table
from rollbook.importers.tables import column_named, mean_return_column, read_table

STEP = "_step"  # It counts calls of `wandb.log`, unless the script gave `step=`.
_CHART_COLUMN = re.compile(r"(.+) - (.+)__MIN", re.DOTALL)
_CLEANRL_NAME = re.compile(r"(.+)__(.+)__(\d+)__\d{10}")


def read_history(table: Table, options: Options) -> Log:
    """Each row is one call of `wandb.log`, so most columns are blank in most rows."""
    columns = {k: v for k, v in table.columns.items() if k not in ("column_1", "Unnamed: 0")}
    table = replace(table, columns=columns)
    log = read_table(table, _as_curve_if_means(table, options), sparse=True)
    log.format = "wandb"
    log.scalars = {tag: points for tag, points in log.scalars.items() if tag[:1] != "_"}
    rows = table.as_numbers(STEP, options.decimal)
    whole = rows is not None and (np.diff(np.sort(rows)) == 1).all() and rows.min(initial=2) <= 1
    if log.read_from.get("steps") == STEP:
        log.axis = "log rows" if whole else LOGGED_STEPS
        if whole and options.lengths and log.episodes and not (options.axis or options.step_scale):
            count_from_episodes(log)
    settle_axis(log, options)
    episodes = log.episodes
    if not whole and episodes and episodes["length"].sum() < 0.9 * episodes["step"].max(initial=0):
        log.caveats.append(
            "W&B's steps have gaps, so these episodes may be a sample, as run.history() gives; "
            "run.scan_history() gives them all"
        )
    return log


def _as_curve_if_means(table: Table, options: Options) -> Options:
    """Scripts often log means as `episode_return`. No episode has a fraction of a step."""
    pattern = "(charts|train|training)?(episode|episodic|ep)?"
    returns, lengths = (
        [name for name in table.columns if re.fullmatch(pattern + word, plain(name))]
        for word in ("(return|reward)s?", "(length|len)s?")
    )
    if options.returns or options.curve or len(returns) != 1 or len(lengths) != 1:
        return options
    return options if table.holds_counts(lengths[0]) else replace(options, curve=returns[0])


def chart_runs(header: list[str]) -> dict[str, list[str]]:
    """The metrics of each run in a chart's export, whose columns are `RUN - METRIC`."""
    runs: dict[str, list[str]] = {}
    names = set(header)
    for name in header:
        if (match := _CHART_COLUMN.fullmatch(name)) and name.removesuffix("__MIN") in names:
            runs.setdefault(match[1], []).append(match[2])
    return runs


def read_chart(table: Table, run: str, options: Options) -> Log:
    """A chart has a sample of a run's points, or one for each bucket, so it gives a curve."""
    metrics = [name for name in chart_runs(list(table.columns))[run] if name != STEP]
    x = next((name for name in table.columns if " - " not in name and name != "column_1"), None)
    if x is None:
        raise InputError(f"{table.path} is a chart's export, but lacks the column of its x axis")
    columns = {name: table.columns[f"{run} - {name}"] for name in metrics}
    steps = table.numbers([x], [], options.decimal)[0][x]  # A bucket's may be a fraction.
    if (counter := counter_named(x)) and counter.axis == "seconds":
        steps = steps - np.nanmin(steps, initial=np.inf) * (steps > 1e9)
    name = STEP if x == "Step" else x
    columns[name] = pa.array([f"{step:.0f}" for step in steps], pa.string())

    given = {role: getattr(options, role) for role in ("returns", "curve", "lengths")}
    named = {role: each and each.removeprefix(f"{run} - ") for role, each in given.items()}
    if not named["returns"] and not named["curve"]:
        named["curve"] = mean_return_column(table.path, metrics, filter(names_a_return, metrics))
    if options.steps and column_named(options.steps, table.columns) != x:
        raise InputError(f"{table.path} is a chart whose steps are {x!r}; leave out --steps")
    told = replace(options, **named, steps=name, where=None, one_run=True)
    log = read_table(replace(table, columns=columns), told, sparse=True)
    log.format, log.config, log.read_from["steps"] = "wandb", _config_of(run), x
    if not options.steps or name == STEP:
        log.axis = counter.axis if counter else LOGGED_STEPS

    column = f"{run} - {log.curve or log.read_from['returns']}"
    bounds = (table.columns.get(column + end) for end in ("__MIN", "__MAX"))
    if any(each is not None and not each.equals(table.columns[column]) for each in bounds):
        log.exact_steps = False
        log.caveats.append("W&B merged several values, of steps or of runs, into each point")
    settle_axis(log, options)
    return log


def _config_of(run: str) -> Config:
    """Only its name says what a run is, so runs pool only if they are named as CleanRL's are."""
    if named := _CLEANRL_NAME.fullmatch(run):
        return {"algorithm": named[2], "env": named[1], "seed": int(named[3]), "run_name": run}
    return {"algorithm": run, "run_name": run}
