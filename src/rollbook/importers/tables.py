"""Episodes, or a curve of means, from one CSV file."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.episodes.table import RESERVED_NAMES, Array, Rows, take_rows
from rollbook.errors import InputError
from rollbook.importers.headers import (
    EPISODE_NUMBER,
    choose_for_unsure,
    chosen_columns,
    is_known,
    plain,
    unsure_columns,
)
from rollbook.importers.log import Log, Points
from rollbook.importers.numbers import as_numbers, read_numbers, typed
from rollbook.importers.options import Options
from rollbook.importers.ordering import continued, episode_order, falls, is_clock, is_unique
from rollbook.importers.shapes import check_one_run, check_rows_are_episodes
from rollbook.importers.sheet import Sheet, read_sheet
from rollbook.text import counted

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
    clock, unsure = chosen.pop("time", None), unsure_columns(sheet, chosen)
    whole = [*(chosen[role] for role in ("lengths", "steps") if role in chosen), *unsure]
    names = list(dict.fromkeys([*chosen.values(), *unsure]))
    columns, mark = read_numbers(sheet, names, whole, options.decimal)
    _read_monitor_title(sheet, log)
    times = _times(sheet, clock, mark, log) if clock else None
    numbers, order = _episode_numbers(sheet, mark), np.arange(len(sheet.lines))
    doubt = None
    if "returns" in chosen:
        maybe_steps = [columns[name] for name in whole if name != chosen.get("lengths")]
        counters = [*maybe_steps, *([] if times is None else [times])]
        order = episode_order(len(order), numbers, times if log.origin else None, counters)
        doubt = choose_for_unsure(sheet, chosen, columns, order, is_unique(numbers))
        steps = columns[chosen["steps"]] if "steps" in chosen else None
        if steps is not None and falls(steps) < falls(steps[order]):
            order = np.arange(len(order))  # Its episodes are numbered as they began.
        if times is not None and not log.origin and not _is_elapsed(times, steps, order):
            log.notes.append(f"{clock!r} does not count up over the run, so it is a plain column")
            times = None

    found = {role: columns[name] for role, name in chosen.items()}
    if clock and times is not None:
        chosen["time"], found["time"] = clock, times
    log.read_from = chosen
    others = {
        name: typed(sheet, name, mark) for name in sheet.columns if name not in chosen.values()
    }
    if falls(order):
        found, others = take_rows(found, order), take_rows(others, order)
        numbers = None if numbers is None else numbers[order]
    by_plain_name = {plain(name): values for name, values in others.items()}
    if log.format != "monitor":  # It watches one env, whatever tasks or seeds that is given.
        check_one_run(path, found.get("steps"), numbers, by_plain_name)
    log.config |= _settings(by_plain_name)
    if "curve" in chosen:
        _take_curve(log, sheet, found, others)
        return log
    if not options.returns:
        check_rows_are_episodes(path, found, numbers, by_plain_name)
    if doubt:
        raise InputError(
            f"{path}: {doubt!r} could hold lengths, or steps that are out of order; "
            "name it with --lengths or --steps"
        )
    if "steps" in found and numbers is not None and (np.diff(numbers) > 0).all():
        found["steps"] = _counted_on(found["steps"], log)
    _take_episodes(log, found, others)
    return log


def _episode_numbers(sheet: Sheet, mark: str | None) -> Array | None:
    names = [name for name in sheet.columns if re.fullmatch(EPISODE_NUMBER, plain(name))]
    numbers = as_numbers(sheet, names[0], mark) if names else None
    return None if numbers is None or not np.isfinite(numbers).all() else numbers


def _is_elapsed(times: Array, steps: Array | None, order: Array) -> bool:
    """Whether times count from the start of the run, and not of each episode."""
    orders = [order] if steps is None else [order, order[steps[order].argsort(kind="stable")]]
    return any(not falls(times[each]) or is_clock(times[each]) for each in orders)


def _counted_on(steps: Array, log: Log) -> Array:
    """Where the episodes' numbers go on and the steps begin again, training went on."""
    restarts = steps[1:] < steps[:-1] / 10
    if not restarts.any() or not is_clock(steps):
        return steps
    how_often = counted(int(restarts.sum()), "time")
    log.notes.append(f"steps begin again {how_often} while episodes go on, so they were added up")
    return continued(steps, restarts)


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
    if log.format == "monitor" and (falls(times) <= 1 or is_clock(times)):
        return continued(times, np.diff(times) < 0)  # One that appends to a file counts from 0.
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


def _is_ours(key: str, values: Array) -> bool:
    """Whether a column means what the run's own of that name does."""
    if key == "end":
        return set(values.tolist()) <= {"terminated", "truncated"}
    if key not in ("env", "episode") or values.dtype.kind != "i" or (values < 0).any():
        return False
    return key == "env" or is_unique(values)
