"""Which runs a path holds, and which files make up each."""

import os
from pathlib import Path
from typing import NamedTuple

from rollbook.errors import InputError
from rollbook.text import natural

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
    unread: tuple[str, ...] = ()  # Folders of event files below the run's own.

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
        folders[:] = _visible(folders)
    return logs, tables


def _joined(logs: list[Source]) -> list[Source]:
    """Give each run the folders below it that are parts of it."""
    below: dict[Path, list[Source]] = {source.path: [] for source in logs}
    for source in logs:
        for parent in below.keys() & source.path.parents:
            below[parent].append(source)
    runs = []
    parts: set[Path] = set()
    for source in logs:
        if source.path in parts:
            continue
        inner = below[source.path]
        if source.events:  # `add_scalars` and `add_hparams` make folders of their own.
            names = (str(each.path.relative_to(source.path)) for each in inner)
            source = source._replace(unread=tuple(names))
        elif len(inner) == 1 and not inner[0].monitors:  # As SB3 does with `tensorboard_log`.
            source = source._replace(events=inner[0].events)
        else:
            inner = []
        parts.update(each.path for each in inner)
        runs.append(source)
    return runs


def _is_events(file: Path) -> bool:
    lookalikes = ".csv", ".profile-empty", ".Identifier"
    return "tfevents" in file.name and not file.name.endswith(lookalikes)


def _visible(names: list[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".")), key=natural)
