"""Files that are made from a run, such as a report, a policy to ship or a video."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rollbook.errors import InputError
from rollbook.runs.folder import TABLES, PathLike, RunFolder, replacing


def output_path(file: PathLike, *suffixes: str) -> Path:
    """The suffix is demanded, so that a slip cannot overwrite a file of another kind."""
    path = Path(file).expanduser().absolute()
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must be a file name that ends in {' or '.join(suffixes)}")
    if os.path.isdir(path):  # noqa: PTH112 - Path's own raises for a name that is too long.
        raise InputError(f"cannot write {path}: it is a folder")
    for folder in path.parents:
        if folder.name in TABLES and RunFolder(folder.parent).manifest.exists():
            raise InputError(f"{folder} is one of a run's tables; write {path.name} elsewhere")
    return path


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Atomically, making any folders that are missing."""
    with write_errors_explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            yield file


@contextmanager
def write_errors_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
