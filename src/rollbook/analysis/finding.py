"""Finding the runs that paths stand for."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rollbook.analysis.configs import shown
from rollbook.errors import InputError, NoRunError
from rollbook.runs.folder import PathLike, RunFolder


def find_runs(paths: Iterable[PathLike]) -> dict[str, Path]:
    """Each run at or below the paths, once, by a name that tells it from the others."""
    found: dict[Path, Path] = {}
    for path in paths:
        root = Path(os.path.normpath(RunFolder(path).path))
        if not (runs := list(_runs_below(root))):
            why = "there is no run.json in it or below it" if root.is_dir() else "it is no folder"
            raise NoRunError(f"{root} holds no run: {why}")
        for run in runs:
            found.setdefault(run.resolve(), run)
    if not found:
        raise InputError("name at least one run, or a folder of runs")
    shared = os.path.commonpath([run.parent for run in found.values()])
    return {shown(run.relative_to(shared).as_posix()): run for run in found.values()}


def _runs_below(root: Path) -> Iterator[Path]:
    seen = set()
    for name, inside, _ in os.walk(root, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:  # Links may lead in a circle.
            inside.clear()
        elif RunFolder(folder).manifest.is_file():
            inside.clear()
            yield folder
        seen.add(folder.resolve())
        inside[:] = sorted(each for each in inside if not each.startswith("."))
