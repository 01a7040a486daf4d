"""RLlib's `result.json` and `progress.csv`, as Ray Tune writes them, with `params.json`.

The new API stack reports only means. The old one also lists its latest episodes in `hist_stats`.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from rollbook.episodes.table import Array, Rows, take_rows
from rollbook.importers.axis import settle_axis, to_zero_based
from rollbook.importers.log import (
    ENV_STEPS,
    RLLIB,
    TUNE,
    Config,
    Log,
    Options,
    is_env_count,
    read_json_config,
)
from rollbook.importers.table_files import Record, Table, table_of_records
from rollbook.importers.tables import read_table
from rollbook.runs.evaluations import UNNAMED
from rollbook.text import counted

ITERATION = "training_iteration"
_TRIAL_FOLDER = re.compile(r"(APPO|BC|CQL|DQN|DreamerV3|IMPALA|IQL|MARWIL|PPO|SAC)_")
_NOT_RESULTS = re.compile(r"config/.*|pid|done|time_since_restore|iterations_since_restore")
Episode = tuple[float, int]  # Its return and its length.


def is_rllib(names: Collection[str]) -> bool:
    return ITERATION in names and any(tag.removeprefix(TUNE) in names for tag in RLLIB.means)


def trial_config(folder: Path) -> Config:
    named = _TRIAL_FOLDER.match(folder.name)
    config: Config = {"algorithm": named[1].lower()} if named else {}
    return config | read_json_config(folder / "params.json")


class EpisodeLists:
    """The new episodes of each result, whose lists are padded with earlier ones for smoothing."""

    def __init__(self, prefix: str):
        self._prefixes = f"{prefix}env_runners/", prefix
        self._history: list[Episode] = []
        self.lines: list[int] = []  # For each episode, the line that reported it.
        self.whole = True  # Whether every result's new episodes could be told from the padding.

    def add(self, line: int, record: Record) -> None:
        for prefix in self._prefixes:
            returns = record.get(f"{prefix}hist_stats/episode_reward")
            lengths = record.get(f"{prefix}hist_stats/episode_lengths")
            count = record.get(f"{prefix}episodes_this_iter", record.get(f"{prefix}num_episodes"))
            if isinstance(returns, list) and isinstance(lengths, list):
                new = self._new(returns, lengths, count)
                self.whole &= new is not None
                self._history += new or []
                self.lines += [line] * len(new or [])
                return

    def _new(self, returns: list[float], lengths: list[int], count: object) -> list[Episode] | None:
        if not isinstance(count, int | float) or count not in range(len(returns) + 1):
            return None
        numeric = all(isinstance(each, int | float) for each in (*returns, *lengths))
        if not numeric or len(returns) != len(lengths) or not all(0 <= n < 2**40 for n in lengths):
            return None
        listed = list(zip(returns, lengths, strict=True))
        padding = len(listed) - int(count)
        earlier = self._history[len(self._history) - padding :]
        if listed[:padding] == earlier:
            return listed[padding:]
        new = len(listed) - padding  # Early versions list the new ones first.
        return listed[:new] if listed[new:] == earlier else None

    def rows(self, lines: Array, steps: Array, times: Array) -> Rows:
        """Each episode takes the step and the time of its result."""
        result = lines.searchsorted(self.lines)
        returns, lengths = np.array(self._history, float).reshape(-1, 2).T
        columns = {"episode_return": returns, "length": lengths.astype(np.int64)}
        return columns | {"step": steps[result], "time": times[result], "result": result}


def read_results(
    path: Path, records: Iterable[tuple[int, Record]], options: Options, notes: list[str]
) -> Log:
    config = trial_config(path.parent)
    training, evaluation = EpisodeLists(""), EpisodeLists("evaluation/")

    def noting_episodes() -> Iterator[tuple[int, Record]]:
        for line, record in records:
            interval, iteration = config.get("evaluation_interval"), record.get(ITERATION)
            if (
                isinstance(interval, int)
                and isinstance(iteration, int)
                and iteration % (interval or 1)
            ):
                # Between evaluations, RLlib repeats the last one's results.
                record = {k: v for k, v in record.items() if not k.startswith("evaluation/")}
            training.add(line, record)
            evaluation.add(line, record)
            yield line, record

    table = table_of_records(path, noting_episodes(), notes)
    log, current = _read_curve(table, options)
    if not (training.whole and evaluation.whole):
        log.notes.append("hist_stats does not show which episodes are new, so only means were read")
    if not options.curve:
        _take_episodes(log, table, current, training, evaluation)
    settle_axis(log, options)
    to_zero_based(log)
    return log


def read_progress(table: Table, options: Options) -> Log:
    log, _ = _read_curve(table, options)
    settle_axis(log, options)
    return log


def _read_curve(table: Table, options: Options) -> tuple[Log, Array]:
    """The means, and which rows stand: a trial that is restored reports some iterations again."""
    iterations = table.numbers([ITERATION], [ITERATION], options.decimal)[0][ITERATION]
    later = np.append(np.fmin.accumulate(iterations[::-1])[::-1][1:], np.inf)
    newest_first = len(table) > 2 and (np.diff(iterations) < 0).all()
    current = (iterations < later) | newest_first
    columns = {k: v for k, v in table.columns.items() if not _NOT_RESULTS.fullmatch(k)}
    given = {role: getattr(options, role) for role in ("returns", "lengths", "steps", "curve")}
    named = {role: name and name.removeprefix(TUNE) for role, name in given.items()}
    if not named["returns"] and not named["curve"]:
        means = (tag.removeprefix(TUNE) for tag in RLLIB.means)
        named["curve"] = next((name for name in means if name in columns), None)
    told = replace(options, **named, one_run=True)
    log = read_table(replace(table, columns=columns).filter(current), told)
    log.format, log.config = RLLIB.name, trial_config(table.path.parent)
    if table.path.suffix == ".json":  # The tags are then those of the trial's event files.
        log.scalars = {TUNE + tag: points for tag, points in log.scalars.items()}
        log.curve = log.curve and TUNE + log.curve
    if taken_back := int((~current).sum()):
        log.notes.append(f"left out {counted(taken_back, 'result')} that a restart took back")
    return log, current


def _take_episodes(
    log: Log, table: Table, current: Array, training: EpisodeLists, evaluation: EpisodeLists
) -> None:
    if log.axis != ENV_STEPS or not log.curve:
        return
    counter, clock = log.read_from["steps"], log.read_from.get("time")
    steps = np.nan_to_num(table.numbers([counter], [counter], ".")[0][counter]).astype(np.int64)
    times = table.as_numbers(clock, ".") if clock else None
    times = np.full(len(table), np.nan) if times is None else times - (log.origin or 0)
    if evaluation.whole and evaluation.lines:
        rows = evaluation.rows(table.lines, steps, times)
        rows = take_rows(rows, current[rows.pop("result")])
        log.evaluations = rows | {"eval_name": np.full(len(rows["step"]), UNNAMED, object)}
    if training.whole and training.lines:
        rows = training.rows(table.lines, steps, times)
        rows["step"] = _spread(rows["length"], rows["result"], steps)
        stands = current[rows.pop("result")]
        log.episodes, log.superseded = take_rows(rows, stands), take_rows(rows, ~stands)
        log.curve, log.exact_steps = None, False
        del log.read_from["curve"]
        log.read_from |= {"returns": "hist_stats/episode_reward"}
        log.read_from |= {"lengths": "hist_stats/episode_lengths"}
        log.notes.append("each iteration's episodes are spread over its steps by their lengths")
        runners = log.config.get("num_env_runners", log.config.get("num_workers"))
        each = log.config.get("num_envs_per_env_runner", log.config.get("num_envs_per_worker"))
        if (
            isinstance(runners, int)
            and isinstance(each, int)
            and is_env_count(each * (runners or 1))
        ):
            log.num_envs = log.num_envs or each * (runners or 1)


def _spread(lengths: Array, result: Array, ends: Array) -> Array:
    """Steps for episodes, of which only the result is known. `ends` has each result's step."""
    starts = np.minimum(np.append(0, ends[:-1]), ends)
    totals = np.bincount(result, lengths, len(ends))
    share = (lengths.cumsum() - (totals.cumsum() - totals)[result]) / totals[result].clip(1)
    return np.asarray(starts[result] + share * (ends - starts)[result]).round().astype(np.int64)
