"""Writing a whole, closed run, or nothing."""

import time
import uuid
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.episodes.table import Episodes, Rows
from rollbook.errors import InputError
from rollbook.importers.log import Log
from rollbook.importers.placing import Placed
from rollbook.runs.folder import TABLES, RunFolder, replacing
from rollbook.runs.manifest import new_manifest
from rollbook.runs.state import RunState, Source
from rollbook.runs.tables import SCHEMAS, text_columns, to_arrow
from rollbook.sinks.tensorboard import TensorBoardSink
from rollbook.sinks.update import About, Scalars, Text, Update

ROWS_AT_ONCE = 1 << 16


def write_run(
    folder: RunFolder, log: Log, placed: Placed, config: dict[str, Any], tensorboard: bool
) -> None:
    """The manifest goes last, so no reader ever finds a part of a run."""
    origin = log.origin or 0
    texts = [text._replace(time=text.time - origin) for text in log.texts]
    tables = {
        "episodes": _table("episodes", placed.episodes),
        "excluded": _table("excluded", placed.excluded),
        "scalars": _scalars(log),
        "texts": pa.Table.from_pylist(
            [text._asdict() | {"attempt": 0} for text in texts], SCHEMAS["texts"]
        ),
    }
    times = [table["time"].to_numpy() for table in tables.values()]
    state = RunState(
        step=placed.books.clock,
        time=max(float(each.max(initial=0, where=np.isfinite(each))) for each in times),
        open_steps=placed.books.open,
        reset_only=placed.books.reset_only,
        sources=(Source(0, placed.num_envs, "seen"),),
    )
    manifest: dict[str, Any] = new_manifest(uuid.uuid4().hex, config) | {
        "status": "finished",
        "started": log.origin or time.time(),
        "folded_attempt": 0,
        "state": asdict(state),
        "import_notes": log.notes,
        "counts_episodes": placed.counts_episodes,
    }
    created = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
    lock = folder.claim()
    try:
        for name in TABLES:
            table = tables.get(name, SCHEMAS[name].empty_table())
            with replacing(folder.parquet(name, 0)) as file:
                pq.write_table(table, file, use_dictionary=text_columns(table.schema))
        if tensorboard:
            about = About(folder.path, manifest["started"], manifest["config"])
            _write_events(about, placed.episodes, tables["scalars"], texts)
        folder.write_manifest(manifest)
    except BaseException as error:
        folder.discard()
        with suppress(OSError):
            for path in created[1:]:
                path.rmdir()
            if not created:
                folder.path.mkdir()
        if isinstance(error, OSError):
            raise InputError(f"cannot write {folder.path}: {error.strerror or error}") from None
        raise
    finally:
        lock.release()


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


def _write_events(about: About, rows: Rows, scalars: pa.Table, texts: list[Text]) -> None:
    lengths = np.where(rows["length"] > 0, rows["length"], np.nan)
    episodes = Episodes(rows | {"time": np.nan_to_num(rows["time"]), "length": lengths})
    sink = TensorBoardSink()
    sink.open(about)
    try:
        for start in range(0, max(len(episodes), len(scalars), 1), ROWS_AT_ONCE):
            part = scalars.slice(start, ROWS_AT_ONCE)
            columns = {name: part[name].to_numpy() for name in Scalars._fields}
            columns["time"] = np.nan_to_num(columns["time"])
            logged = Scalars(*(values.tolist() for values in columns.values()))
            some = episodes[start : start + ROWS_AT_ONCE]
            sink.write(Update(0, 0.0, some, [], [], logged, [] if start else texts))
    finally:
        sink.close()
