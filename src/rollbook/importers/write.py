"""Accounting for a log's steps, and writing a whole, closed run of it, or nothing."""

import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.episodes.books import Books
from rollbook.episodes.table import Array, Episodes, Rows, join_rows, take_rows
from rollbook.errors import InputError
from rollbook.importers.log import ENV_STEPS, Config, Log
from rollbook.runs.evaluations import CurveNames, each_evaluation
from rollbook.runs.folder import TABLES, RunFolder, replacing
from rollbook.runs.manifest import Manifest, new_manifest
from rollbook.runs.state import RunState, Source
from rollbook.runs.tables import SCHEMAS, text_columns, to_arrow
from rollbook.sinks.tensorboard import TensorBoardSink, remove_events
from rollbook.sinks.update import About, Scalars, Text, Update
from rollbook.text import counted

UNFINISHED = ".importing"  # This file marks a folder whose tables are those of a killed import.
ROWS_AT_ONCE = 1 << 16


class RunRows(NamedTuple):
    """A log's episodes as a run holds them."""

    episodes: Rows
    evaluations: Rows
    excluded: Rows
    excluded_evaluations: Rows
    books: Books
    num_envs: int
    approximate: bool


def run_rows(log: Log) -> RunRows:
    """Why the books do not balance, if they do not, is added to the log's notes."""
    rows, exact = log.episodes or _no_episodes(), log.exact_steps
    changes = np.diff(rows["step"])
    if (falls := int((changes < 0).sum())) and (changes > 0).any():  # Else it is newest first.
        log.notes.append(f"steps go back {counted(falls, 'time')}; all rows were kept, by step")
    rows = dict(join_rows([rows]))
    envs = int(log.num_envs or _likely_envs(rows))
    if log.axis == ENV_STEPS and len(logged := rows["step"]):
        rows["step"] = unique_steps(logged)
        exact = exact and np.array_equal(logged, rows["step"])
        if log.num_envs == 1 and logged[-1] > len(logged) and not rows["length"].any():
            rows["length"] = np.diff(rows["step"], prepend=-1)
            log.notes.append(
                "the log has no lengths; with one env, they are the gaps between steps"
            )

    rows, evaluations = _completed(rows), _numbered(log.evaluations or _no_episodes())
    last = max(log.last_step, int(evaluations["step"].max(initial=0)))
    books = _books(log, rows, last, envs)
    (episodes, invalid), (evaluations, unscored) = _by_finite(rows), _by_finite(evaluations)
    if log.superseded:
        superseded = _completed(log.superseded, len(rows["step"]))
        invalid = join_rows([invalid, _with_reason(superseded, "superseded")])
    return RunRows(episodes, evaluations, invalid, unscored, books, envs, not exact)


def unique_steps(steps: Array) -> Array:
    """Episodes that share a step take the steps just before it, as the envs of one batch do."""
    places = np.arange(len(steps))
    slack = np.minimum.accumulate((steps - places)[::-1])[::-1]
    return np.asarray(slack.clip(0) + places)


def _no_episodes() -> Rows:
    counts = np.empty(0, np.int64)
    return {"step": counts, "length": counts, "episode_return": np.empty(0)}


def _likely_envs(rows: Rows) -> int:
    """This only bounds how many steps the books may count as open."""
    if not len(steps := rows["step"]):
        return 1
    if "env" in rows:
        return len(np.unique(rows["env"]))
    together = int(np.unique(steps, return_counts=True)[1].max())
    # Batches end on multiples of their size, and the first episode has run in all envs at once.
    batch = max(np.gcd.reduce(steps), np.gcd.reduce(steps + 1))
    first = (steps[0] + 1) // rows["length"][0] if rows["length"][0] else 1
    return max(together, int(min(batch, first)))


def _books(log: Log, rows: Rows, last_step: int, envs: int) -> Books:
    if not len(lengths := rows["length"]):
        held = "means" if log.curve else "evaluations"
        log.notes.insert(0, f"the log holds only {held}, so no episode accounts for its steps")
        return Books(last_step)
    clock, total = max(last_step, int(rows["step"][-1]) + 1), int(lengths.sum())
    left, room = clock - total, envs * int(lengths.max())
    open_steps = reset_only = 0
    if unknown := int((lengths == 0).sum()):
        log.notes.append(
            f"the log gives no length for {counted(unknown, 'episode')}, "
            "so the books cannot balance"
        )
    elif 0 <= left <= room:
        open_steps = left
    elif log.axis != ENV_STEPS:
        pass  # Lengths cannot add up to steps of another kind.
    elif 0 <= left - (len(lengths) - envs) <= room + envs:
        reset_only = min(left, len(lengths))
        open_steps = left - reset_only
        log.notes.append("one step for each episode is in none, as under next-step autoreset")
    elif left > 0:
        log.notes.append(
            f"{counted(left, 'step')} are in no logged episode, more than {counted(envs, 'env')} "
            "would have had open, so the trainer probably did not log every episode"
        )
    else:
        log.notes.append(
            f"lengths add up to {total / clock:.3g} times the steps; they may count frames, or "
            "the steps may be vector steps or have started again"
        )
    finished = int(lengths[np.isfinite(rows["episode_return"])].sum())
    return Books(clock, finished, invalid=total - finished, open=open_steps, reset_only=reset_only)


def _completed(rows: Rows, first_id: int = 0) -> Rows:
    count = len(rows["step"])
    zeros = np.zeros(count, np.int64)
    ids, times = first_id + np.arange(count), np.full(count, np.nan)
    return {
        "episode": ids,
        "env": zeros,
        "time": times,
        **rows,
        "iteration": zeros,
        "attempt": zeros,
    }


def _numbered(rows: Rows) -> Rows:
    """Unless the log numbers them, the episodes of one name at one step are one evaluation."""
    rows = join_rows([{"eval_name": np.empty(0, object), **rows}])
    if "evaluation" not in rows:
        numbers: dict[tuple[int, str], int] = {}
        keys = zip(rows["step"].tolist(), rows["eval_name"].tolist(), strict=True)
        found = [numbers.setdefault(key, len(numbers)) for key in keys]
        rows = rows | {"evaluation": np.array(found, np.int64)}
    return _completed(rows)


def _by_finite(rows: Rows) -> tuple[Rows, Rows]:
    finite = np.isfinite(rows["episode_return"])
    invalid = _with_reason(take_rows(rows, ~finite), "invalid")
    return rows if finite.all() else take_rows(rows, finite), invalid


def _with_reason(rows: Rows, reason: str) -> Rows:
    return rows | {"reason": np.full(len(rows["step"]), reason, object)}


def clear_unfinished(folder: RunFolder) -> None:
    """Remove what a killed import left. One that is still going holds the folder's lock."""
    if (marker := folder.path / UNFINISHED).exists():
        lock = folder.lock()
        try:
            if marker.exists() and not folder.manifest.exists():
                folder.tidy(keep=())
                remove_events(folder.tensorboard)
            marker.unlink(missing_ok=True)
        finally:
            lock.release()


def write_run(
    folder: RunFolder,
    log: Log,
    rows: RunRows,
    config: Config,
    fields: Mapping[str, object],
    *,
    tensorboard: bool,
) -> None:
    """The manifest, which gains `fields`, goes last, so no reader ever finds a part of a run."""
    texts = [text._replace(time=text.time - (log.origin or 0)) for text in log.texts]
    tables = {
        "episodes": _table("episodes", rows.episodes),
        "evaluations": _table("evaluations", rows.evaluations),
        "excluded": _table("excluded", join_rows([rows.excluded, rows.excluded_evaluations])),
        "scalars": _scalars(log),
        "texts": pa.Table.from_pylist(
            [text._asdict() | {"attempt": 0} for text in texts], SCHEMAS["texts"]
        ),
    }
    times = [table["time"].to_numpy() for table in tables.values()]
    state = RunState(
        step=rows.books.clock,
        time=max(float(each.max(initial=0, where=np.isfinite(each))) for each in times),
        open_steps=rows.books.open,
        reset_only=rows.books.reset_only,
        sources=(Source(0, rows.num_envs, "seen"),),
        notes=tuple(log.caveats),
        main_evaluation=_main_evaluation(rows),
    )
    started = log.origin or time.time()
    manifest: Manifest = new_manifest(uuid.uuid4().hex, config) | {
        "status": "finished",
        "started": started,
        "axis": log.axis,
        "compacted_attempt": 0,
        "tables": TABLES,
        "state": state.to_json(),
        "import_notes": log.notes,
        **fields,
    }
    created = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
    marker, lock = folder.path / UNFINISHED, folder.claim()
    try:
        marker.touch()
        for name in TABLES:
            table = tables.get(name, SCHEMAS[name].empty_table())
            with replacing(folder.parquet(name, 0)) as file:
                pq.write_table(table, file, use_dictionary=text_columns(table.schema))
        if tensorboard:
            about = About(folder.path, started, manifest["config"])
            _write_events(about, rows, tables["scalars"], texts)
        folder.write_manifest(manifest)
        marker.unlink()
    except BaseException as error:
        folder.discard()
        marker.unlink(missing_ok=True)
        with suppress(OSError):
            for path in filter(Path.exists, created):
                path.rmdir()
            if not created:
                folder.path.mkdir(exist_ok=True)
        if isinstance(error, OSError):
            raise InputError(f"cannot write {folder.path}: {error.strerror or error}") from None
        raise
    finally:
        lock.release()


def _main_evaluation(rows: RunRows) -> str | None:
    """A log's only curve of evaluations is the one that other runs' main curves compare with."""
    names = set(rows.evaluations["eval_name"])
    return names.pop() if len(names) == 1 else None


def _table(name: str, rows: Rows) -> pa.Table:
    """An unknown length is null, so that no reader averages it."""
    return to_arrow(name, rows | {"length": np.ma.masked_equal(rows["length"], 0)})


def _scalars(log: Log) -> pa.Table:
    if not log.scalars:
        return SCHEMAS["scalars"].empty_table()
    steps, times, values = map(np.concatenate, zip(*log.scalars.values(), strict=True))
    tags = np.arange(len(log.scalars)).repeat([len(each.steps) for each in log.scalars.values()])
    order, zeros = steps.argsort(kind="stable"), np.zeros(len(steps), np.int64)
    columns = [steps[order], pa.array(list(log.scalars)).take(tags[order]), values[order]]
    columns += [zeros, times[order] - (log.origin or 0), zeros]
    return pa.table(columns, schema=SCHEMAS["scalars"])


def _for_sinks(rows: Rows) -> Episodes:
    lengths = np.where(rows["length"] > 0, rows["length"], np.nan)
    return Episodes(rows | {"time": np.nan_to_num(rows["time"]), "length": lengths})


def _write_events(about: About, rows: RunRows, scalars: pa.Table, texts: list[Text]) -> None:
    episodes, names, main = _for_sinks(rows.episodes), CurveNames(), _main_evaluation(rows)
    played = each_evaluation(_for_sinks(rows.evaluations))
    evaluations = [names.evaluation(each, main) for each in played]
    sink = TensorBoardSink()
    sink.open(about)
    try:
        sink.write(
            Update(0, 0.0, episodes[:0], evaluations, [], Scalars([], [], [], [], []), texts)
        )
        for start in range(0, max(len(episodes), len(scalars)), ROWS_AT_ONCE):
            part = scalars.slice(start, ROWS_AT_ONCE)
            columns = {name: part[name].to_numpy() for name in Scalars._fields}
            columns["time"] = np.nan_to_num(columns["time"])
            logged = Scalars(*(values.tolist() for values in columns.values()))
            sink.write(Update(0, 0.0, episodes[start : start + ROWS_AT_ONCE], [], [], logged, []))
    finally:
        sink.close()
