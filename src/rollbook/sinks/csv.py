"""CSV files, which grow as the run goes."""

import csv
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollbook.episodes.agents import AGENTS
from rollbook.sinks.update import About, FileSink, Update

HEADINGS = {"episodes": "episode,step,", "evaluations": "episode,step,", "scalars": "step,tag,"}


class CsvSink(FileSink):
    """`episodes.csv`, `evaluations.csv` and `scalars.csv`, by default in the run's `csv/`."""

    def __init__(self, folder: str | Path | None = None):
        self._folder = folder
        self._tables: dict[str, _Table] = {}

    def open(self, about: About) -> None:
        folder = Path(self._folder or about.path / "csv")
        # A folder outside the run may hold another run's files, which look like this one's.
        mark = folder / f".rollbook-{about.id}"
        ours = mark.exists() or (self._folder is None and about.attempt > 0)
        self._tables = {
            name: _Table(folder / f"{name}.csv", heading if ours else None)
            for name, heading in HEADINGS.items()
        }
        if not ours:
            mark.touch()

    def write(self, update: Update) -> None:
        self._tables["episodes"].add(update.episodes.rows)
        self._tables["scalars"].add(update.scalars._asdict())
        for evaluation in update.evaluations:
            self._tables["evaluations"].add(evaluation.episodes.rows)


class MonitorSink(FileSink):
    """Stable-Baselines3's `monitor.csv` layout, which its `load_results` and plots read."""

    def __init__(self, path: str | Path | None = None):
        self._path = path

    def open(self, about: About) -> None:
        title = json.dumps({"t_start": about.started, "env_id": about.config.get("env")})
        path, heading = Path(self._path or about.path / "monitor.csv"), f"#{title.split(',')[0]},"
        self._table = _Table(path, heading, f"#{title}\nr,l,t\n")
        self._table.columns = ["r", "l", "t"]

    def write(self, update: Update) -> None:
        episodes = update.episodes
        self._table.add({"r": episodes.returns, "l": episodes.lengths, "t": episodes["time"]})


class _Table:
    def __init__(self, path: Path, heading: str | None, opening: str = ""):
        """A file that is empty or starts with `heading` is an earlier view of this run."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if heading and path.exists():
            with path.open("rb") as old:
                earlier = old.read(len(heading)) in (b"", heading.encode())
            if earlier:
                path.unlink()
        with path.open("x", encoding="utf-8") as file:  # Never over somebody's file.
            file.write(opening)
        self._path = path
        self.columns: list[str] = []

    def add(self, rows: Mapping[str, Any]) -> None:
        count = len(next(iter(rows.values())))
        if not count:
            return
        if new := [name for name in rows if name not in self.columns and name != AGENTS]:
            self._widen(new)
        cells = [_cells(rows[name]) if name in rows else [None] * count for name in self.columns]
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(zip(*cells, strict=True))

    def _widen(self, new: list[str]) -> None:
        self.columns += new
        wider = self._path.with_suffix(".tmp")
        with (
            self._path.open(newline="", encoding="utf-8") as old,
            wider.open("w", newline="", encoding="utf-8") as file,
        ):
            rows, writer = csv.reader(old), csv.writer(file, lineterminator="\n")
            next(rows, None)
            writer.writerow(_cells(self.columns))
            writer.writerows(row + [""] * len(new) for row in rows)
        wider.replace(self._path)


def _cells(values: Any) -> list[Any]:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    items: list[Any] = values.tolist() if hasattr(values, "tolist") else values
    if hasattr(values, "dtype") and values.dtype.kind != "O":
        return items
    risky = ("=", "+", "-", "@", "\t", "\r")
    return [
        f"'{item}" if isinstance(item, str) and item.startswith(risky) else item for item in items
    ]
