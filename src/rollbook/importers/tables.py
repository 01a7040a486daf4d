"""Episodes, evaluations or a curve of means from a table, by the names of its columns."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rollbook.episodes.table import RESERVED_NAMES, Array, Rows, take_rows
from rollbook.errors import InputError, unknown
from rollbook.importers.axis import (
    MOST,
    axis_of_chosen,
    count_from_episodes,
    counter_named,
    counters_among,
    surest_counter,
)
from rollbook.importers.log import (
    AXES,
    ENV_STEPS,
    EVALUATION,
    LOGGED_STEPS,
    TRAINERS,
    TUNE,
    Config,
    Log,
    Options,
    Points,
    has_word,
    names_a_mean,
    names_a_return,
    plain,
)
from rollbook.importers.table_files import Table
from rollbook.runs.evaluations import UNNAMED
from rollbook.text import counted, quoted

UNIX_TIMES = 10**9  # No run lasts 31 years.
_OF_EPISODE = "(charts|train|training)?(episode|episodic|ep|total|cumulative)"
# For each role, patterns of names, surest first.
_PATTERNS = {
    "returns": [f"{_OF_EPISODE}(return|reward|rew|ret|score)s?|returns?", "rewards?|scores?|r"],
    "lengths": [f"{_OF_EPISODE}(length|len)s?|(episode|ep)(time)?steps|lengths?|len|l"],
    "time": ["time|walltime|timestamp|(time|misc)?(time)?elapsed(time)?|timetotals|seconds"],
}
_MEANS = [tag.removeprefix(TUNE) for trainer in TRAINERS for tag in trainer.means]
_OF_THE_WHOLE_RUN = "global|cumulative|so.?far|lifetime|interacts|time/total|^_step$"
_EPISODE_NUMBER = "(episode|ep)(num|number|no|index|idx)?"
_RUN_LABEL = "(run|trial|exp|experiment)(id|name)?|algorithm|algo|alg|method|(run|random)?seed"
_ENV_LABEL = "(env|environment|task|game)(id|name)?"
_WORKER = "(env|worker|actor|rank|process|attempt)(id|idx|index)?"
_SPLIT = "split|phase|mode|stage|subset"
_EVAL = "eval(uat(e|ion|ing))?"
_KIND_FLAG = (
    f"(is|in)?({_EVAL}|test(ing)?|validation|(?<=is)val|(?P<training>train(ing)?))"
    "(mode|phase|episode|ep|flag)?"
)
_TRUE, _FALSE = r"true|yes|1(\.0)?", r"false|no|0(\.0)?"
_SETTINGS = {
    "algorithm": ("algorithm", str),
    "algo": ("algorithm", str),
    "env": ("env", str),
    "envid": ("env", str),
    "seed": ("seed", int),
}


def is_known(name: str, options: Options) -> bool:
    """Whether a line with this cell may be the header."""
    named = options.returns, options.lengths, options.steps, options.curve
    known = "|".join(pattern for role in _PATTERNS.values() for pattern in role)
    return len(name) < 80 and bool(
        plain(name) in [plain(each) for each in named if each]
        or re.fullmatch(f"{known}|t", plain(name))
        or counter_named(name)
        or _is_mean_return(name)
    )


def may_hold_returns(name: str, options: Options) -> bool:
    given = options.returns or options.curve
    return plain(name) == plain(given) if given else names_a_return(name) or plain(name) == "r"


def read_table(
    table: Table, options: Options, *, sparse: bool = False, monitor: bool = False
) -> Log:
    """The caller settles the axis.

    In a `sparse` table, only the rows with a return are episodes. A `monitor` has no steps, and
    its times are known to count from the start.
    """
    log = Log("csv", num_envs=options.num_envs, notes=list(table.notes))
    table = _selected(table, options)
    chosen = log.read_from = _chosen_columns(table, options)
    counters = (
        [] if options.steps or monitor else _possible_counters(table, chosen, options, sparse)
    )
    columns, mark = _typed_columns(table, chosen, counters, options.decimal)
    times = _times(log, table, mark, monitor)
    eval_names = _evaluation_names(table, options)
    scored = _scored_rows(log, table, sparse)
    is_clock = monitor or bool(log.origin)
    clock = times if times is not None and (is_clock or _is_running_total(times)) else None
    order, numbers = _episode_order(columns, np.flatnonzero((eval_names == "") & scored), clock)

    doubt = _choose_counter(chosen, columns, counters, order, numbers is not None, table.path)
    steps = None
    if name := chosen.get("steps"):
        steps, counter = columns[name], counter_named(name)
        log.axis = counter.axis if counter and not options.steps else axis_of_chosen(name)
    if times is not None and not is_clock and not _is_elapsed(times, steps, order):
        name, times = chosen.pop("time"), None
        log.notes.append(f"{name!r} does not count up over the run, so it is a plain column")
    others = {name: values for name, values in columns.items() if name not in chosen.values()}
    training = _in_order(others, order)
    log.config = _settings(training)
    if not options.one_run:
        counts = columns[doubt] if doubt else steps
        _check_one_run(table.path, training, None if counts is None else counts[order])
    if "curve" in chosen:
        means = {chosen["curve"]: columns[chosen["curve"]]}
        _take_curve(log, table.path, means | others, steps, times, eval_names)
        return log

    found = {role: columns[name] for role, name in chosen.items()}
    if not options.returns:
        _check_rows_are_episodes(table.path, _in_order(found, order), training)
    if doubt:
        raise InputError(
            f"{table.path}: {doubt!r} does not keep rising, so it could hold the episodes' lengths "
            "or steps that are out of order; name it with --lengths or --steps"
        )
    rows = {
        "episode_return": found["returns"],
        "length": np.nan_to_num(found.get("lengths", np.zeros(len(table)))).astype(np.int64),
        "step": _places(log, order, numbers, len(table))
        if steps is None
        else _filled_steps(log, steps, order, numbers is not None, scored),
    } | ({} if times is None else {"time": times})
    if sparse:
        log.scalars = _scalars(log, others, rows["step"], times)
    else:
        rows = _with_user_columns(rows, others)
    log.episodes = _in_order(rows, order)
    if (is_evaluation := (eval_names != "") & scored).any():
        log.evaluations = take_rows(rows | {"eval_name": eval_names}, is_evaluation)
    if steps is None and log.axis != "episodes":
        count_from_episodes(log)
    return log


def _scored_rows(log: Log, table: Table, sparse: bool) -> Array:
    """Which rows are of episodes. One with neither a return nor a length logs something else."""
    roles = ["returns"] if sparse else ["returns", "lengths"]
    if not log.read_from.keys() >= set(roles):
        return np.ones(len(table), bool)
    blank = np.logical_and.reduce([table.is_in(log.read_from[role], [""]) for role in roles])
    if blank.any() and not sparse:
        log.notes.append(
            f"left out {counted(int(blank.sum()), 'row')} with no return and no length"
        )
    return np.asarray(~blank)


def _in_order(rows: Rows, order: Array) -> Rows:
    """Without a copy where the order is the file's."""
    same = all(len(values) == len(order) for values in rows.values()) and not _falls(order)
    return rows if same else take_rows(rows, order)


def _typed_columns(
    table: Table, chosen: dict[str, str], counters: list[str], decimal: str | None
) -> tuple[Rows, str | None]:
    whole = [chosen[role] for role in ("lengths", "steps") if role in chosen] + counters
    names = [name for role, name in chosen.items() if role != "time"] + counters
    numbers, mark = table.numbers(list(dict.fromkeys(names)), whole, decimal)
    return {n: numbers[n] if n in numbers else table.typed(n, mark) for n in table.columns}, mark


def column_named(given: str, names: Iterable[str]) -> str:
    names = list(names)
    found = [given] if given in names else [name for name in names if plain(name) == plain(given)]
    if len(found) != 1:
        raise unknown("column", given, names)
    return found[0]


def _selected(table: Table, options: Options) -> Table:
    for given, values in options.wanted().items():
        name = column_named(given, table.columns)
        for value in values:
            if not table.is_in(name, [value]).any():
                has = quoted(table.distinct(name))
                raise InputError(f"{table.path}: no row has {value!r} under {name!r}, only {has}")
        table = table.filter(table.is_in(name, values))
    return table


def _chosen_columns(table: Table, options: Options) -> dict[str, str]:
    """The column of `returns` or `curve`, and those of `lengths`, `steps` and `time` if known."""
    names = list(table.columns)
    chosen = {
        role: column_named(given, names)
        for role in ("returns", "curve", "lengths", "steps")
        if (given := getattr(options, role))
    }
    for role, patterns in _PATTERNS.items():
        for pattern in patterns:
            if role in chosen or (role != "time" and "curve" in chosen):
                break
            found = [name for name in _matching(pattern, names) if name not in chosen.values()]
            if len(found) > 1 and role != "time" and (role == "returns" or "returns" in chosen):
                raise InputError(
                    f"{table.path}: {quoted(found)} could each be the {role}; choose with --{role}"
                )
            chosen |= {role: found[0]} if found else {}
    if {"r", "l", "t"} <= set(map(plain, names)):
        chosen["time"] = column_named("t", names)
    if not {"returns", "curve"} & chosen.keys():
        chosen["curve"] = mean_return_column(table.path, names, filter(_is_mean_return, names))
    if "curve" in chosen:
        chosen.pop("lengths", None)
    return chosen


def mean_return_column(path: Path, names: list[str], candidates: Iterable[str]) -> str:
    """A known trainer's, or else the only candidate, where training's goes before evaluation's."""
    found = list(candidates)
    found = [name for name in found if not has_word(name, EVALUATION)] or found
    found = [name for mean in _MEANS for name in _matching(plain(mean), names)][:1] or found
    if len(found) != 1:
        raise InputError(
            f"{path} has no one column that is known to hold returns; name it with --returns "
            f"(a row for each episode) or --curve (means). It has {quoted(found or names)}"
        )
    return found[0]


def _is_mean_return(name: str) -> bool:
    return plain(name) in map(plain, _MEANS) or (names_a_mean(name) and names_a_return(name))


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, plain(name))]


def _evaluation_names(table: Table, options: Options) -> Array:
    """For each row, the name of its evaluation, or nothing if it is of training."""
    names = np.full(len(table), "", object)
    if {"episode_return", "evaluation", "mode"} <= table.columns.keys():  # A run's own CSV file.
        own = table.columns.get("eval_name")
        return np.array([each or UNNAMED for each in (own.to_pylist() if own else names)], object)
    chosen = {column_named(given, table.columns) for given in options.wanted()}
    for column in table.columns:
        values, flag = table.distinct(column), re.fullmatch(_KIND_FLAG, plain(column))
        if flag and all(re.fullmatch(f"(?i){_TRUE}|{_FALSE}|", each) for each in values):
            marks = _FALSE if flag["training"] else _TRUE
            held_out = [each for each in values if re.fullmatch(f"(?i){marks}", each)]
            names[table.is_in(column, held_out)] = UNNAMED
            continue
        training = [each for each in values if re.match("(?i)train(ing)?(?![a-z])", each)]
        # Elsewhere, `test` may name a level, and `eval_sweep` an experiment.
        is_split = training or re.fullmatch(_SPLIT, plain(column))
        marks = f"({EVALUATION})(?![a-z])" if is_split else f"({_EVAL})$"
        held_out = [each for each in values if re.match(f"(?i){marks}", each)]
        unsure = [each for each in values if each not in (*held_out, *training)]
        if held_out and unsure and column not in chosen:
            raise InputError(
                f"{table.path}: {column!r} marks evaluation rows, and {quoted(unsure)} could be of "
                f"training or of evaluation; give --where {column}=VALUE for each value to keep"
            )
        for value in held_out:
            names[table.is_in(column, [value])] = value
    return names


def _possible_counters(
    table: Table, chosen: dict[str, str], options: Options, sparse: bool
) -> list[str]:
    """Columns that may say how far the run had got, surest first."""
    names = [name for name in table.columns if name not in chosen.values()]
    of_steps = counters_among(names, ENV_STEPS, LOGGED_STEPS)
    found = of_steps
    if "curve" in chosen or sparse:
        found = counters_among(names, *AXES[:-1], LOGGED_STEPS)
    elif not (found or options.lengths or _matching(_EPISODE_NUMBER, names)):
        # With a row for each iteration, the lengths may be means, whose sum is no count of steps.
        axes = ["iterations"] + ["frames"] * ("lengths" not in chosen)
        values = {
            name: table.as_numbers(name, options.decimal) for name in counters_among(names, *axes)
        }
        found = [
            n for n, v in values.items() if v is not None and _is_unique(v) and _is_running_total(v)
        ]
    # A trainer's timers, say, may have such names too, and an epoch may be a fraction.
    return [n for n in found if (n in of_steps and "/" not in n) or table.holds_counts(n)]


def _choose_counter(
    chosen: dict[str, str],
    columns: Rows,
    counters: list[str],
    order: Array,
    is_numbered: bool,
    path: Path,
) -> str | None:
    """Add `steps` to `chosen`, and `lengths` if a column named like `steps` plainly holds those.

    Returns the name of a column that could hold either.
    """
    totals, doubt = {}, None
    longest = np.nan_to_num(columns[chosen["lengths"]]).max(initial=0) if "lengths" in chosen else 0
    for name in counters:
        values = columns[name][order]
        if len(order) and np.isnan(columns[name]).all():
            continue
        if (
            re.search(_OF_THE_WHOLE_RUN, name.lower())
            or (_is_running_total(values) and not (is_numbered and _falls(values)))
            or ("curve" in chosen and len(counters) == 1)
            or np.nan_to_num(values).max(initial=0) > longest + 1 > 1
        ):
            totals[name] = columns[name]
        elif "curve" in chosen or "lengths" in chosen or "_step" in counters:
            continue
        elif _are_lengths(values, is_numbered or bool(totals) or plain(name) == "steps"):
            chosen["lengths"] = name
        else:
            doubt = doubt or name
    if steps := surest_counter(totals, path):
        chosen["steps"] = steps
    return None if "steps" in chosen else doubt


def _is_running_total(values: Array) -> bool:
    """Whether values only rise, or only fall as in a file saved newest first, and seldom stay."""
    changes = np.diff(values[~np.isnan(values)])
    one_way = (changes >= 0).all() or ((changes <= 0).all() and len(changes) > 1)
    return bool(one_way and np.count_nonzero(changes) >= len(changes) / 2)


def _are_lengths(values: Array, in_order: bool) -> bool:
    """Whether values stay level, or fall too often and too far for a total that was resumed."""
    changes = np.diff(values[~np.isnan(values)])
    changes = changes[changes != 0]
    if not len(changes):
        return True
    falls = (changes < 0).mean() >= 1 / 4 and -changes.min() >= np.nanmax(values) / 10
    return bool(falls and in_order)


def _times(log: Log, table: Table, mark: str | None, monitor: bool) -> Array | None:
    """Seconds since the start. Dates, and times in other units, stay a column of the user's."""
    name = log.read_from.get("time")
    times = table.as_numbers(name, mark) if name else None
    if times is None or (times >= 10 * UNIX_TIMES).any():
        log.read_from.pop("time", None)
        return None
    if (times > UNIX_TIMES).any():
        log.origin = float(times[times > UNIX_TIMES].min())
        return times - log.origin
    if monitor and 0 < _falls(times) <= max(1, len(times) / 10):
        # One that appends to a file counts its seconds from 0 again.
        ends = np.where(np.diff(times) < 0, times[:-1], 0)
        return np.asarray(times + np.append(0, ends.cumsum()))
    return times


def _is_elapsed(times: Array, steps: Array | None, order: Array) -> bool:
    """Whether times count from the start of the run, and not of each episode."""
    orders = [order] if steps is None else [order, order[steps[order].argsort(kind="stable")]]
    return any(not _falls(times[each]) for each in orders)


def _falls(values: Array) -> int:
    return int((np.diff(values[~np.isnan(values)]) < 0).sum())


def _episode_numbers(columns: Rows) -> Array | None:
    values = next((columns[name] for name in _matching(_EPISODE_NUMBER, columns)), None)
    return values if values is not None and values.dtype.kind == "i" else None


def _is_unique(values: Array | None) -> bool:
    if values is None:
        return False
    return bool((np.diff(values) > 0).all()) or len(np.unique(values)) == len(values)


def _episode_order(columns: Rows, rows: Array, clock: Array | None) -> tuple[Array, Array | None]:
    """The rows by the episodes' numbers, with those numbers; else by time; else as in the file."""
    numbers = _episode_numbers(columns)
    if numbers is not None and _is_unique(numbers[rows]):
        rows = rows[numbers[rows].argsort()]
        return rows, numbers[rows]
    if clock is not None and not np.isnan(clock[rows]).any():
        return rows[clock[rows].argsort(kind="stable")], None
    return rows, None


def _places(log: Log, order: Array, numbers: Array | None, count: int) -> Array:
    """In place of steps: each episode's place, and for other rows that of the episode above."""
    places = np.arange(1, len(order) + 1)
    if numbers is not None and len(order) > 2 and np.ptp(numbers) > count / MOST:
        # Only some episodes were logged, so their lengths would not add up.
        places, log.axis = numbers.clip(0), "episodes"
    filled = np.full(count, -1)
    filled[order] = places
    return np.where(filled < 0, np.maximum.accumulate(filled.clip(0)), filled)


def _filled_steps(log: Log, steps: Array, order: Array, is_numbered: bool, scored: Array) -> Array:
    known, rows = ~np.isnan(steps), np.arange(len(steps))
    missing = int((~known & scored).sum())
    log.exact_steps = not missing
    if not known.all():
        steps = np.interp(rows, rows[known], steps[known]) if known.any() else np.zeros(len(rows))
    if missing:
        log.notes.append(f"{counted(missing, 'episode')} had no step, and went between others")
    if is_numbered and (restarts := _restarts(steps[order])).any():
        # The episodes' numbers go on where the steps begin again, so training went on.
        added = np.zeros(len(rows))
        added[order[1:]] = np.where(restarts, steps[order[:-1]], 0).cumsum()
        steps, log.exact_steps = steps + np.maximum.accumulate(added), False
        times = counted(int(restarts.sum()), "time")
        log.notes.append(f"steps begin again {times} while episodes go on, so they were added up")
    return steps.astype(np.int64)


def _restarts(steps: Array) -> Array:
    """The rows after which steps that otherwise rise begin again from near 0."""
    return np.asarray((steps[1:] < steps[:-1] / 10) & (_falls(steps) <= len(steps) / 10))


def _check_one_run(path: Path, columns: Rows, steps: Array | None) -> None:
    """Refuse a table in which counting stops or begins again, as it does between two runs."""
    numbers = _episode_numbers(columns)
    workers = [name for name in _matching(_WORKER, columns) if columns[name].dtype != object]
    if steps is not None and _is_running_total(steps) and _falls(steps):
        steps = -steps  # It was saved newest first.
    stands = [np.diff(counter) <= 0 for counter in (steps, numbers) if counter is not None]
    why = choice = ""
    for name in _matching(f"{_RUN_LABEL}|{_ENV_LABEL}", columns):
        values = columns[name]
        # A seed for each episode marks no run, and two envs of one run may end on the same step.
        if name not in workers and 1 < len(np.unique(values.astype(str))) <= len(values) / 2:
            changes, most = values[1:] != values[:-1], 0.5 if _matching(_ENV_LABEL, [name]) else 0
            if not stands or any(each[changes].mean() > most for each in stands):
                why, choice = f"which differ in {name}", name
    if not why and not workers and not _is_unique(numbers):
        again = _restarts(steps.clip(0)) if numbers is None and steps is not None else np.zeros(0)
        if numbers is not None and len(numbers):
            again = (numbers[1:] == numbers.min()) & (np.diff(numbers) < 0) & stands[0]
        why = "since its counting begins again" if again.any() else ""
    if why:
        raise InputError(
            f"{path} seems to hold several runs, {why}; choose one with "
            f"--where {choice or 'COLUMN'}=VALUE, or give --one-run if all its rows are of one run"
        )


def _check_rows_are_episodes(path: Path, found: Rows, columns: Rows) -> None:
    """`found` is by role, and `columns` are the others."""

    def mostly(flags: Array) -> bool:
        return bool(flags.sum() > len(flags) / 2)

    numbers = _episode_numbers(columns)
    if _is_unique(numbers) or ("lengths" in found and not mostly(np.diff(found["lengths"]) == 1)):
        return
    done, terminated, truncated = (
        [columns[name] == 0 for name in _matching(f"(is)?({pattern})", columns)]
        for pattern in (
            "dones?|last",
            "terminated|terminals?|terminations?",
            "truncat(ed|ions?)|timeouts?",
        )
    )
    unfinished = np.logical_and.reduce([*done, *terminated, *truncated] or [np.zeros(1, bool)])
    if done or (terminated and truncated):
        has_steps = bool(unfinished.any())
    else:  # With one flag of the two, an episode may have ended in the other way.
        leaps = "steps" in found and mostly(np.diff(found["steps"]) > 1)
        has_steps = mostly(unfinished) and not leaps
    repeated = numbers is not None and len(numbers) > 2 and mostly(np.diff(numbers) == 0)
    if has_steps or (repeated and not _matching("env", columns)):
        raise InputError(
            f"{path} seems to have a row for each step, not for each episode; "
            "if its rows are episodes, name the column of returns with --returns"
        )


def _settings(columns: Rows) -> Config:
    """The algorithm, env and seed, where every row names the same."""
    return {
        setting: values[:1].tolist()[0]
        for pattern, (setting, kind) in _SETTINGS.items()
        for values in (columns[name] for name in _matching(pattern, columns))
        if len(values) and isinstance(values[:1].tolist()[0], kind) and (values == values[0]).all()
    }


def _take_curve(
    log: Log, path: Path, columns: Rows, steps: Array | None, times: Array | None, eval_names: Array
) -> None:
    """Evaluation rows give tags of their own, such as `test/mean_reward`."""
    if steps is None:
        raise InputError(f"{path} holds means but no steps; name their column with --steps")
    log.curve, log.exact_steps = log.read_from["curve"], True
    labels = list(dict.fromkeys(eval_names))
    for label in labels:
        prefix = f"{label}/" if label and len(labels) > 1 else ""
        found = _scalars(log, columns, np.where(eval_names == label, steps, np.nan), times)
        log.scalars |= {prefix + tag: points for tag, points in found.items()}
    if log.curve not in log.scalars:
        raise InputError(f"{path} has no values of training under {log.curve!r}")
    if has_word(log.curve, EVALUATION) or "" not in labels:
        log.caveats.append(f"the means of {log.curve!r} are of evaluations, not of training")
    log.last_step = int(np.nan_to_num(steps).max(initial=0))


def _scalars(log: Log, columns: Rows, steps: Array, times: Array | None) -> dict[str, Points]:
    times = np.full(len(steps), np.nan) if times is None else times + (log.origin or 0)
    order = steps.argsort(kind="stable")
    return {
        tag: Points(steps[kept].astype(np.int64), times[kept], values[kept].astype(float))
        for tag, values in columns.items()
        if values.dtype != object and len(kept := order[~np.isnan((values + steps)[order])])
    }


def _with_user_columns(rows: Rows, columns: Rows) -> Rows:
    """`episode`, `env` and `end` become the run's own columns where they mean the same."""
    rows = dict(rows)
    for name, values in columns.items():
        key = plain(name)
        is_index = values.dtype.kind == "i" and not (values < 0).any()
        if key not in rows and (
            (key == "end" and set(values.tolist()) <= {"terminated", "truncated"})
            or (key == "env" and is_index)
            or (key == "episode" and is_index and _is_unique(values))
        ):
            rows[key] = values
            continue
        while name.lower() in RESERVED_NAMES or name in rows:
            name = f"source_{name}"
        rows[name] = values
    return rows
