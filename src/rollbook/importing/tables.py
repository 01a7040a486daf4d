"""Episodes, or a curve of means, from one CSV file."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.episodes.table import RESERVED_NAMES, Array, Rows, take_rows
from rollbook.errors import InputError
from rollbook.importing.headers import chosen_columns, is_known, plain
from rollbook.importing.log import Log, Points, counted
from rollbook.importing.numbers import as_numbers, read_numbers, typed
from rollbook.importing.options import Options
from rollbook.importing.sheet import Sheet, read_sheet

UNIX_TIMES = 10**9  # No run lasts 31 years.
_SETTINGS = {
    "algorithm": ("algorithm", str),
    "algo": ("algorithm", str),
    "env": ("env", str),
    "envid": ("env", str),
    "seed": ("seed", int),
}


def read_table(path: Path, options: Options) -> Log:
    log = Log("csv", num_envs=options.num_envs)
    sheet = read_sheet(path, lambda name: is_known(name, options), log.notes)
    chosen = chosen_columns(sheet, options)
    clock = chosen.pop("time", None)
    if "curve" in chosen:
        chosen.pop("lengths", None)
    whole = [chosen[role] for role in ("lengths", "steps") if role in chosen]
    numbers, mark = read_numbers(sheet, list(chosen.values()), whole, options.decimal)
    found = {role: numbers[name] for role, name in chosen.items()}
    _read_monitor_title(sheet, log)
    if clock and (times := _times(sheet, clock, mark, log)) is not None:
        chosen["time"], found["time"] = clock, times
    log.read_from = chosen
    others = {
        name: typed(sheet, name, mark) for name in sheet.columns if name not in chosen.values()
    }
    by_plain_name = {plain(name): values for name, values in others.items()}
    _check_one_run(sheet, found, by_plain_name)
    log.config |= _settings(by_plain_name)
    if "curve" in chosen:
        _take_curve(log, sheet, found, others)
    else:
        if not options.returns:
            _check_rows_are_episodes(sheet, found, by_plain_name)
        _take_episodes(log, found, others)
    return log


def _settings(columns: Rows) -> dict[str, Any]:
    """The algorithm, env and seed, where every row names the same."""
    return {
        setting: values[:1].tolist()[0]
        for name, (setting, kind) in _SETTINGS.items()
        if len(values := columns.get(name, np.empty(0)))
        and isinstance(values[:1].tolist()[0], kind)
        and (values == values[0]).all()
    }


def _read_monitor_title(sheet: Sheet, log: Log) -> None:
    """SB3's first line is JSON, which a spreadsheet may have cut into quoted cells."""
    for title in sheet.titles:
        if title.startswith('"#'):
            title = sheet.delimiter.join(next(csv.reader([title], delimiter=sheet.delimiter)))
        if title.startswith("#") and (start := re.search(r'"t_start": *(\d+(\.\d+)?)', title)):
            log.format, log.origin = "monitor", float(start[1])
            env = re.search(r'"env_id": *("[^"\\]*")', title)
            if env and env[1] != '"None"':
                log.config["env"] = json.loads(env[1], strict=False)


def _times(sheet: Sheet, name: str, mark: str | None, log: Log) -> Array | None:
    """Seconds since the start. Dates, and times in other units, stay a column of the user's."""
    times = as_numbers(sheet, name, mark)
    if times is None or (times >= 10 * UNIX_TIMES).any():
        return None
    if (times > UNIX_TIMES).any():
        log.origin = float(times[times > UNIX_TIMES].min())
        return times - log.origin
    if log.format == "monitor" and _restarts_at_most(times):
        # One that appends to an old file counts from 0 again.
        ends = np.where(np.diff(times) < 0, times[:-1], 0)
        return np.concatenate([times[:1], times[1:] + ends.cumsum()])
    return times


def _take_curve(log: Log, sheet: Sheet, found: Rows, others: Rows) -> None:
    log.curve, log.exact_steps = log.read_from["curve"], True
    if "steps" not in found:
        raise InputError(f"{sheet.path} holds means but no steps; name their column with --steps")
    times = found.get("time", np.full(len(sheet.lines), np.nan)) + (log.origin or 0)
    for tag, values in ({log.curve: found["curve"]} | others).items():
        if values.dtype != object and (kept := ~np.isnan(values + found["steps"])).any():
            steps = found["steps"][kept].astype(np.int64)
            log.scalars[tag] = Points(steps, times[kept], values[kept].astype(float))
    if log.curve not in log.scalars:
        raise InputError(f"{sheet.path} has no values under {log.curve!r}")
    log.clock = int(np.nanmax(found["steps"]))


def _check_rows_are_episodes(sheet: Sheet, found: Rows, columns: Rows) -> None:
    unfinished = "done" in columns and (columns["done"] == 0).any()
    ids = columns.get("episode", np.arange(2))
    repeated = len(ids) > 2 and (ids[1:] == ids[:-1]).mean() > 0.5 and "env" not in columns
    if "lengths" not in found and (unfinished or repeated):
        raise InputError(
            f"{sheet.path} seems to have a row for each step, not for each episode; "
            "if its rows are episodes, name the column of returns with --returns"
        )


def _check_one_run(sheet: Sheet, found: Rows, columns: Rows) -> None:
    counter = found.get("steps", columns.get("episode"))
    if counter is None or counter.dtype == object:
        return
    stands = counter[1:] <= counter[:-1]
    for name in ("run", "runid", "seed", "algorithm", "algo"):
        if name in columns:
            # A seed for each episode marks no run.
            labels, codes = np.unique(columns[name].astype(str), return_inverse=True)
            if len(labels) <= len(counter) / 2 and (stands & (np.diff(codes) != 0)).any():
                raise InputError(
                    f"{sheet.path} holds several runs, which differ in {name}; "
                    "save each in a file of its own"
                )


def _take_episodes(log: Log, found: Rows, others: Rows) -> None:
    returns = found["returns"]
    lengths = np.nan_to_num(found.get("lengths", np.zeros(len(returns)))).astype(np.int64)
    rows = log.episodes = {"episode_return": returns, "length": lengths}
    if "time" in found:
        rows["time"] = found["time"]
    if "steps" in found and (known := ~np.isnan(found["steps"])).any():
        places = np.arange(len(returns))
        rows["step"] = np.interp(places, places[known], found["steps"][known]).astype(np.int64)
        log.exact_steps = bool(known.all())
        if missing := int((~known).sum()):
            log.notes.append(f"{counted(missing, 'episode')} had no step, and went between others")
    for name, values in others.items():
        key = plain(name)
        if key not in rows and _is_ours(key, values):
            rows[key] = values
            continue
        while name.lower() in RESERVED_NAMES or name in rows:
            name = f"source_{name}"
        rows[name] = values
    if "step" not in rows:
        # Rows that were sorted some other way go back into the order in which they ended.
        if "time" in rows and not _restarts_at_most(rows["time"]):
            log.episodes = take_rows(rows, rows["time"].argsort(kind="stable"))
        elif "time" not in rows and "episode" in rows:
            log.episodes = take_rows(rows, rows["episode"].argsort())


def _restarts_at_most(times: Array) -> bool:
    """Whether times go back so seldom that restarts explain it."""
    return int((np.diff(times) < 0).sum()) <= max(1, len(times) // 10)


def _is_ours(key: str, values: Array) -> bool:
    """Whether a column means what the run's own of that name does."""
    if key == "end":
        return set(values.tolist()) <= {"terminated", "truncated"}
    if key not in ("env", "episode") or values.dtype.kind != "i" or (values < 0).any():
        return False
    return key == "env" or len(np.unique(values)) == len(values)
