"""Which runs a path holds, and which files make up each."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from rollbook.errors import InputError

MAX_ENTRIES = 200_000
MAX_EVENT_BYTES = 8 * 10**9
MAX_CSV_BYTES = 10**9
EMPTY_EVENT_BYTES = 88  # The opening record alone.


class Source(NamedTuple):
    """One run's files."""

    path: Path
    events: tuple[Path, ...] = ()
    monitors: tuple[Path, ...] = ()
    table: Path | None = None

    def check_size(self) -> None:
        tables = (self.table,) if self.table else self.monitors
        for kind, files, limit in [
            ("event files", self.events, MAX_EVENT_BYTES),
            ("CSV", tables, MAX_CSV_BYTES),
        ]:
            if (size := sum(file.stat().st_size for file in files)) > limit:
                raise InputError(
                    f"{self.path} has {size / 1e9:,.1f} GB of {kind}, "
                    f"and the limit for one run is {limit / 1e9:g} GB"
                )


def find_sources(path: Path) -> list[Source]:
    if path.is_file():
        return [Source(path, events=(path,)) if _is_events(path) else Source(path, table=path)]
    if not path.is_dir():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    if (path / "run.json").exists() and (path / "episodes").is_dir():
        raise InputError(f"{path} is already a Rollbook run")
    logs, tables = _walk(path)
    if not logs and not tables:
        raise InputError(f"{path} holds no TensorBoard event files and no CSV files")
    # A trainer's other CSV files repeat its logs, so they count only where there is nothing else.
    return _joined(logs) or tables


def _walk(root: Path) -> tuple[list[Source], list[Source]]:
    logs, tables, seen = [], [], 0
    for name, folders, names in os.walk(root):
        seen += len(folders) + len(names)
        if seen > MAX_ENTRIES:
            raise InputError(f"{root} has over {MAX_ENTRIES:,} files; name a folder inside it")
        folder = Path(name)
        if "run.json" in names and {"episodes", "journal"} & set(folders):
            folders.clear()
            continue
        files = [folder / each for each in _visible(names) if (folder / each).is_file()]
        events = tuple(filter(_is_events, files))
        if folders and all(file.stat().st_size <= EMPTY_EVENT_BYTES for file in events):
            events = ()  # A writer that was opened beside the runs, and never used.
        monitors = tuple(file for file in files if file.name.lower().endswith("monitor.csv"))
        if events or monitors:
            logs.append(Source(folder, events, monitors))
        tables += [Source(f, table=f) for f in files if f.suffix.lower() in (".csv", ".tsv")]
        # Below a run's event files lie only its own `add_scalars` and `add_hparams` folders.
        folders[:] = [] if events else _visible(folders)
    return logs, tables


def _joined(logs: list[Source]) -> list[Source]:
    """SB3 puts its event files in a folder below the one that its monitors are given."""
    joined = {source.path: source for source in logs}
    for source in logs:
        if source.monitors and not source.events:
            below = [each for each in logs if source.path in each.path.parents]
            if len(below) == 1 and not below[0].monitors:
                joined[source.path] = source._replace(events=below[0].events)
                del joined[below[0].path]
    return list(joined.values())


def _is_events(file: Path) -> bool:
    return "tfevents" in file.name and not file.name.endswith(
        (".csv", ".profile-empty", ".Identifier")
    )


def _visible(names: list[str]) -> list[str]:
    """In natural order, where 2 comes before 10."""

    def padded(name: str) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)

    return sorted((name for name in names if not name.startswith(".")), key=padded)
