"""Which runs a path holds, and which files make up each."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rollbook.errors import InputError
from rollbook.importers.log import Options
from rollbook.importers.rllib import ITERATION
from rollbook.importers.sb3 import EVALUATIONS
from rollbook.importers.spinning_up import is_spinning_up
from rollbook.importers.table_files import read_header
from rollbook.importers.tables import is_known
from rollbook.importers.wandb import chart_runs
from rollbook.importers.write import UNFINISHED
from rollbook.text import natural, quoted

MAX_ENTRIES = 200_000
MAX_EVENT_BYTES = 8 * 10**9
MAX_TABLE_BYTES = 10**9
MAX_JSON_BYTES = 8 * 10**9
EMPTY_EVENT_BYTES = 88  # The opening record alone.
FIRST_LINE_BYTES = 1 << 24


class Source(NamedTuple):
    """One run's files. `path` is its folder, or its one file."""

    path: Path
    events: tuple[Path, ...] = ()
    monitors: tuple[Path, ...] = ()
    table: Path | None = None  # A CSV or JSON Lines file.
    evaluations: tuple[Path, ...] = ()
    chart_run: str | None = None  # Its name, where one file holds several runs.
    unread: tuple[str, ...] = ()  # Folders of event files below the run's own.

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.events, *self.monitors, *filter(None, [self.table]), *self.evaluations)

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path in self.files else self.path

    def name(self, root: Path) -> Path:
        """Where its run goes below the folder of all that `root` gives."""
        name = self.path.relative_to(root.parent if self.path == root else root)
        if self.chart_run is not None:
            run = re.sub(r"[^\w.=+-]+", "_", self.chart_run).strip("._")[:100] or "run"
            return Path(run) if self.path == root else name.with_suffix("") / run
        return name.with_suffix("") if self.path in self.files and not self.events else name

    def check_size(self) -> None:
        tables = (*self.monitors, *filter(None, [self.table]))
        for kind, files, limit in [
            ("event files", self.events, MAX_EVENT_BYTES),
            ("CSV", [file for file in tables if not is_json(file)], MAX_TABLE_BYTES),
            ("JSON", [file for file in tables if is_json(file)], MAX_JSON_BYTES),
        ]:
            if (size := sum(file.stat().st_size for file in files)) > limit:
                raise InputError(
                    f"{self.path} has {size / 1e9:,.1f} GB of {kind}, "
                    f"and the limit for one run is {limit / 1e9:g} GB"
                )


def is_json(file: Path) -> bool:
    return file.suffix.lower() in (".json", ".jsonl", ".ndjson")


def find_sources(path: Path, options: Options) -> list[Source]:
    if path.is_file():
        if _is_events(path):
            return [Source(path, events=(path,))]
        if path.suffix.lower() == ".npz":
            return [Source(path, evaluations=(path,))]
        return _runs_in_table(path, options)
    if not path.is_dir():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    if (path / "run.json").exists() and (path / "episodes").is_dir():
        raise InputError(f"{path} is already a Rollbook run")
    logs, tables, evaluations = _walk(path)
    # A trainer's other CSV files repeat its logs, so they count only where there is nothing else.
    runs = _joined(logs) or [run for table in tables for run in _runs_in_table(table, options)]
    if not (runs := _with_evaluations(runs, evaluations, path)):
        raise InputError(
            f"{path} holds no TensorBoard event files, CSV files, result.json, progress.txt "
            f"or {EVALUATIONS}"
        )
    return runs


def _runs_in_table(path: Path, options: Options) -> list[Source]:
    source, runs = Source(path, table=path), []
    with suppress(InputError):  # Reading the file will say what is wrong with it.
        source.check_size()
        header = [] if is_json(path) else read_header(path, lambda name: is_known(name, options))
        runs = list(chart_runs(header))
    if not runs:
        return [source]
    wanted = options.wanted()
    column = options.curve or options.returns or ""
    names = wanted.pop("run", [run for run in runs if column.startswith(f"{run} - ")] or runs)
    if wanted or not set(names) <= set(runs):
        raise InputError(f"{path} has the runs {quoted(runs)}; choose with --where run=NAME")
    return [source._replace(chart_run=name) for name in names]


def _walk(root: Path) -> tuple[list[Source], list[Path], list[Path]]:
    """The folders that a trainer wrote, all CSV files, and all files of evaluations."""
    logs, tables, evaluations, seen = [], [], [], 0
    for name, folders, names in os.walk(root):
        seen += len(folders) + len(names)
        if seen > MAX_ENTRIES:
            raise InputError(f"{root} has over {MAX_ENTRIES:,} files; name a folder inside it")
        folder = Path(name)
        is_ours = "run.json" in names and {"episodes", "journal"} & set(folders)
        if is_ours or UNFINISHED in names:
            folders.clear()
            continue
        files = [folder / each for each in _visible(names) if (folder / each).is_file()]
        events = tuple(filter(_is_events, files))
        if folders and all(file.stat().st_size <= EMPTY_EVENT_BYTES for file in events):
            events = ()  # A writer that was opened beside the runs, and never used.
        monitors = tuple(file for file in files if file.name.lower().endswith("monitor.csv"))
        table = next(filter(_is_trainers_table, files), None)
        if monitors and not table and folder / "progress.csv" in files:
            table = folder / "progress.csv"
        if events or monitors or table:
            logs.append(Source(folder, events, monitors, table))
        tables += [file for file in files if file.suffix.lower() in (".csv", ".tsv")]
        evaluations += [file for file in files if file.name == EVALUATIONS]
        folders[:] = _visible(folders)
    return logs, tables, evaluations


def _is_trainers_table(file: Path) -> bool:
    """Other programs give files these names too."""
    if file.name not in ("result.json", "progress.txt"):
        return False
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        line = text.readline(FIRST_LINE_BYTES)
    return f'"{ITERATION}"' in line if is_json(file) else is_spinning_up(line.split())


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
        elif len(inner) == 1 and inner[0].files == inner[0].events:  # SB3's `tensorboard_log`.
            source = source._replace(events=inner[0].events)
        else:
            inner = []
        parts.update(each.path for each in inner)
        runs.append(source)
    return runs


def _with_evaluations(runs: list[Source], files: list[Path], root: Path) -> list[Source]:
    """Join each file to the run of the nearest folder that holds any, if that holds just one."""
    below = defaultdict(list)
    for index, run in enumerate(runs):
        for folder in (run.folder, *run.folder.parents):
            below[folder].append(index)
    alone, own = [], {file.parent for file in files}
    for file in files:
        nearest = next((each for each in file.parents if each in below), root)
        found = [index for index in below[nearest] if runs[index].folder == nearest] or below[
            nearest
        ]
        # Beside a run that has its own, it is another run's.
        if len(found) == 1 and (
            runs[found[0]].folder == nearest or runs[found[0]].folder not in own
        ):
            run = runs[found[0]]
            runs[found[0]] = run._replace(evaluations=(*run.evaluations, file))
        else:
            alone.append(
                Source(file if below.get(file.parent) else file.parent, evaluations=(file,))
            )
    return runs + alone


def _is_events(file: Path) -> bool:
    lookalikes = ".csv", ".profile-empty", ".Identifier"
    return "tfevents" in file.name and not file.name.endswith(lookalikes)


def _visible(names: list[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".")), key=natural)
