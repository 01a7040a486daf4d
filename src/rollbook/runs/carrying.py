"""Starting a new attempt's journal with the run's rows so far.

Nothing is changed in place. The old files stay the run until `run.json` names the new journal.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from rollbook.errors import InputError
from rollbook.runs import history
from rollbook.runs.folder import replacing
from rollbook.runs.journal import Chunk, encode
from rollbook.runs.past import Past
from rollbook.runs.saved import Position, Saved, origin, within
from rollbook.runs.tables import is_superseded, stacked, with_columns

MAX_WAITING_PARTS = 1024


def carry(chunks: Iterable[Chunk], saved: Saved | None, journal: Path) -> Past:
    """Write every row, or with a `saved` state the rows up to it and the rest as superseded."""
    past, held = Past(), origin()
    with replacing(journal) as file:
        for chunk in _gathered(_rolled_back(chunks, saved, held)):
            past.add(chunk)
            file.write(encode(chunk))
        if saved and not within(saved.position, held):
            raise InputError(
                f"the state at step {saved.position['step']:,} is beyond the rows of "
                f"{journal.parent.parent}, which are damaged after step {held['step']:,}; "
                "resume from an earlier state, or with resume=True"
            )
        last = Chunk(saved.counters, {}) if saved else Chunk(past.state, {}, past.open_rows)
        past.add(last)
        file.write(encode(last))
    past.position = saved.position if saved else held
    if saved:
        past.trackers, past.paused = saved.trackers, saved.paused
    return past


def _rolled_back(
    chunks: Iterable[Chunk], saved: Saved | None, held: Position
) -> Iterator[tuple[Chunk, list[tuple[str, pa.Table]]]]:
    """Each chunk with its rows as they now stand. `held` counts the rows that were live."""
    for chunk in chunks:
        held["step"], parts = chunk.state.step, []
        for name, part in chunk.tables.items():
            live = ~is_superseded(part) if name == "excluded" else np.ones(len(part), bool)
            first, held[name] = held[name], held[name] + int(live.sum())
            if saved and held[name] > saved.position[name]:
                late = live & (first + live.cumsum() > saved.position[name])
                parts.append((name, part.filter(~late)))
                if name in ("episodes", "evaluations", "excluded"):
                    parts.append(("excluded", _superseded(part.filter(late))))
            else:
                parts.append((name, part))
        past_it = saved and not within(held, saved.position)
        yield Chunk(saved.counters, {}) if saved and past_it else chunk, parts


def _superseded(part: pa.Table) -> pa.Table:
    part = part.select([name for name in part.column_names if name != "mode"])
    return with_columns(part, reason=pa.repeat("superseded", len(part)))


def _gathered(items: Iterable[tuple[Chunk, list[tuple[str, pa.Table]]]]) -> Iterator[Chunk]:
    """Many small commits as a few large ones."""
    waiting: dict[str, list[pa.Table]] = {}
    rows, chunk = 0, None

    def gathered(last: Chunk) -> Chunk:
        tables = {name: stacked(name, parts).combine_chunks() for name, parts in waiting.items()}
        waiting.clear()
        return last._replace(tables=tables)

    for chunk, parts in items:
        for name, part in parts:
            if len(part):
                waiting.setdefault(name, []).append(part)
                rows += len(part)
        if rows >= history.CHUNK_ROWS or sum(map(len, waiting.values())) >= MAX_WAITING_PARTS:
            yield gathered(chunk)
            rows = 0
    if chunk:
        yield gathered(chunk)
