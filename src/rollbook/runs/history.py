"""One rank's rows so far, in order and on its own clock, from its journal or from Parquet."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.errors import InputError
from rollbook.runs.folder import TABLES, RunFolder
from rollbook.runs.interleaving import Delivery, Interleaver, ticks_needed
from rollbook.runs.journal import Chunk, read_chunks
from rollbook.runs.manifest import is_folded, journals, seats
from rollbook.runs.ranks import SharedClock
from rollbook.runs.state import RunState
from rollbook.runs.tables import is_superseded, is_training, live_rows, stacked

CHUNK_ROWS = 1 << 16


def history(folder: RunFolder, manifest: dict[str, Any], rank: int) -> Iterator[Chunk]:
    try:
        if is_folded(manifest):
            yield from _unfolded(folder, manifest, rank)
        else:
            yield from read_chunks(journals(folder, manifest)[rank])
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read the rows of {folder.path}: {error}") from None


def _unfolded(folder: RunFolder, manifest: dict[str, Any], rank: int) -> Iterator[Chunk]:
    states = {r: RunState.from_json(seat.get("state", {})) for r, seat in seats(manifest).items()}
    final = states[rank]

    def parts(table: str) -> Iterator[pa.Table]:
        path = folder.parquet(table, manifest["folded_attempt"])
        with pq.ParquetFile(path, pre_buffer=False) as file:
            for batch in file.iter_batches(CHUNK_ROWS, use_threads=False):
                part = pa.Table.from_batches([batch])
                yield SharedClock(states).to_rank(rank, table, part) if len(states) > 1 else part

    def deliveries(table: str) -> Iterator[Delivery]:
        for part in parts(table):
            live = live_rows(table, part)
            due = ticks_needed(table, live, final.step)
            # The rest of an evaluation may be in the next batch.
            reach = int(due.max(initial=0)) - (table in ("evaluations", "excluded"))
            yield Delivery(reach, {table: live}, {table: due})

    interleaver = Interleaver({table: deliveries(table) for table in TABLES})
    ended = iterations = 0
    for released in interleaver:
        names = dict.fromkeys(name for _, name, _ in released)
        tables = {n: stacked(n, [part for _, name, part in released if name == n]) for n in names}
        ended += sum(_lengths(name, part) for name, part in tables.items())
        iterations += len(tables.get("iterations", ()))
        step = int(min(max(0, interleaver.moment), final.step))
        # The counters of that moment are gone. These keep the books in balance at every chunk.
        state = replace(final, step=step, iterations=iterations, open_steps=step - ended)
        yield Chunk(replace(state, reset_only=0), tables)
    yield Chunk(final, {})
    for part in parts("excluded"):
        yield Chunk(final, {"excluded": part.filter(is_superseded(part))})


def _lengths(table: str, part: pa.Table) -> int:
    """The ticks that these rows account for."""
    if table == "excluded":
        part = part.filter(is_training(table, part))
    counts = table in ("episodes", "excluded")
    return int(part["length"].fill_null(0).to_numpy().sum()) if counts else 0
