"""CSV files, which grow as the run goes."""

import csv
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rollbook.episodes.agents import AGENTS
from rollbook.sinks.points import Points
from rollbook.sinks.update import About, FileSink, Update

HEADINGS = {
    "episodes": "episode,step,",
    "evaluations": "episode,step,",
    "scalars": "step,tag,",
    "curves": "step,tag,",
}
CURVE_COLUMNS = "step", "tag", "value", "time"


class CsvSink(FileSink):
    """Episodes, evaluations, scalars and mean curves, by default in the run's `csv/`."""

    def __init__(self, folder: str | Path | None = None):
        self._folder = folder
        self._tables: dict[str, _Table] = {}

    def open(self, about: About) -> None:
        self._points, where = Points(), _place(about, self._folder, "csv")
        folder = where()
        # A folder outside the run may hold another run's files, which look like this one's.
        mark = folder / f".rollbook-{about.id}"
        ours = mark.exists() or (self._folder is None and about.attempt > 0)
        self._tables = {
            name: _Table(partial(_file_in, where, name), heading if ours else None)
            for name, heading in HEADINGS.items()
        }
        if not ours:
            mark.touch()

    def write(self, update: Update) -> None:
        self._tables["episodes"].add(update.episodes.rows)
        self._tables["scalars"].add(update.scalars._asdict())
        for evaluation in update.evaluations:
            self._tables["evaluations"].add(evaluation.episodes.rows)
        points = self._points.summaries(update)
        rows = [(step, *item, time) for step, time, values in points for item in values.items()]
        if rows:
            columns = map(list, zip(*rows, strict=True))
            self._tables["curves"].add(dict(zip(CURVE_COLUMNS, columns, strict=True)))


class MonitorSink(FileSink):
    """Stable-Baselines3's `monitor.csv` layout, which its `load_results` and plots read."""

    def __init__(self, path: str | Path | None = None):
        self._path = path

    def open(self, about: About) -> None:
        title = json.dumps({"t_start": about.started, "env_id": about.config.get("env")})
        path, heading = _place(about, self._path, "monitor.csv"), f"#{title.split(',')[0]},"
        self._table = _Table(path, heading, f"#{title}\nr,l,t\n")
        self._table.columns = ["r", "l", "t"]

    def write(self, update: Update) -> None:
        episodes = update.episodes
        self._table.add({"r": episodes.returns, "l": episodes.lengths, "t": episodes["time"]})


def _place(about: About, chosen: str | Path | None, name: str) -> Callable[[], Path]:
    """The user's path, or else one in the run's folder, wherever that has been moved."""
    fixed = Path(chosen).absolute() if chosen else None
    return lambda: fixed or about.current_path / name


def _file_in(folder: Callable[[], Path], name: str) -> Path:
    return folder() / f"{name}.csv"


class _Table:
    def __init__(self, where: Callable[[], Path], heading: str | None, opening: str = ""):
        """A file that is empty or starts with `heading` is an earlier view of this run."""
        path = where()
        path.parent.mkdir(parents=True, exist_ok=True)
        if heading and path.exists():
            with path.open("rb") as old:
                earlier = old.read(len(heading)) in (b"", heading.encode())
            if earlier:
                path.unlink()
        with path.open("x", encoding="utf-8") as file:  # Never over somebody's file.
            file.write(opening)
        self._where = where
        self.columns: list[str] = []

    def add(self, rows: Mapping[str, Any]) -> None:
        count = len(next(iter(rows.values())))
        if not count:
            return
        if new := [name for name in rows if name not in self.columns and name != AGENTS]:
            self._widen(new)
        cells = [_cells(rows[name]) if name in rows else [None] * count for name in self.columns]
        with self._where().open("a", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(zip(*cells, strict=True))

    def _widen(self, new: list[str]) -> None:
        self.columns += new
        path = self._where()
        wider = path.with_suffix(".tmp")
        with (
            path.open(newline="", encoding="utf-8") as old,
            wider.open("w", newline="", encoding="utf-8") as file,
        ):
            rows, writer = csv.reader(old), csv.writer(file, lineterminator="\n")
            next(rows, None)
            writer.writerow(_cells(self.columns))
            writer.writerows(row + [""] * len(new) for row in rows)
        wider.replace(path)


def _cells(values: Any) -> list[Any]:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    items: list[Any] = values.tolist() if hasattr(values, "tolist") else values
    if hasattr(values, "dtype") and values.dtype.kind != "O":
        return items
    risky = ("=", "+", "-", "@", "\t", "\r")
    return [
        f"'{item}" if isinstance(item, str) and item.startswith(risky) else item for item in items
    ]
