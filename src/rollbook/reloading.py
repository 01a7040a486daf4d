"""Making Python import a user's files again once they are edited, as happens beside a notebook."""

import ast
import importlib
import site
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import NamedTuple


class Source(NamedTuple):
    text: bytes
    imports: frozenset[Path]  # Only the user's own files.
    found_in: tuple[Path, int]  # A folder and its time, which changes when a neighbour is added.


_sources: dict[Path, Source] = {}
_added_folders: list[str] = []


def put_on_path(folder: Path) -> None:
    """After the installed packages, but before the folders of files that were named earlier."""
    if (name := str(folder)) in _added_folders or name not in sys.path:
        earlier = [each for each in _added_folders if each != name]
        sys.path[:] = [each for each in sys.path if each not in _added_folders]
        _added_folders[:] = [name, *earlier]
        sys.path.extend(_added_folders)


def files_of(folder: Path, module: str) -> list[Path]:
    """The files in this folder that importing the module would run, its packages' included."""
    parts = module.split(".")
    stems = [folder.joinpath(*parts[: n + 1]) for n in range(len(parts)) if parts[n]]
    files = (file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py"))
    return [file for file in files if file.is_file()]


def modules_by_file() -> dict[str, list[ModuleType]]:
    found: dict[str, list[ModuleType]] = {}
    for module in list(sys.modules.values()):
        if file := getattr(module, "__dict__", {}).get("__file__"):
            found.setdefault(file, []).append(module)
    return found


def forget_edited(folder: Path, files: Iterable[Path]) -> None:
    """Drop these files' modules, if they or what they import from `folder` have changed."""
    if str(folder) in (*site.getsitepackages(), site.getusersitepackages()):
        return  # Its neighbours would be every installed library.
    found_in = folder, folder.stat().st_mtime_ns
    stale: set[Path] = set()
    first_seen: set[Path] = set()
    waiting, reached = list(files), set()
    while waiting:
        if (file := waiting.pop()) in reached or not file.is_file():
            continue
        reached.add(file)
        text, known = file.read_bytes(), _sources.get(file)
        if known is None or known.text != text:
            (stale if known else first_seen).add(file)
        if known is None or (known.text, known.found_in) != (text, found_in):
            _sources[file] = Source(text, frozenset(_imports(folder, file, text)), found_in)
        waiting += _sources[file].imports
    stale |= set(filter(edited_since_compiled, first_seen))
    for file in stale:  # Bytecode goes by the size and by whole seconds, so it misses quick edits.
        with suppress(OSError):
            Path(cache_from_source(str(file))).unlink()
    stale |= _namesakes(folder, reached)
    if stale or first_seen:
        importlib.invalidate_caches()
    if stale:
        _forget(stale)


def _imports(folder: Path, file: Path, text: bytes) -> Iterable[Path]:
    """Imports inside functions count too, as do the packages that the file lies in."""
    yield from files_of(folder, ".".join(file.parent.relative_to(folder).parts))
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # Importing it will say so.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, prefix = getattr(node, "level", 0), getattr(node, "module", None) or ""
            start = file.parents[min(level, len(file.parents)) - 1] if level else folder
            if start.is_relative_to(folder):
                for alias in node.names:
                    yield from files_of(start, f"{prefix}.{alias.name}".strip("."))


def edited_since_compiled(file: Path) -> bool:
    """The user may have imported it before Rollbook saw it. Its bytecode says what was read."""
    with suppress(OSError, struct.error), Path(cache_from_source(str(file))).open("rb") as compiled:
        _, hashed, time, size = struct.unpack("<4I", compiled.read(16))
        now = file.stat()
        return not hashed and (time, size) != (int(now.st_mtime), now.st_size)
    return False


def _namesakes(folder: Path, files: Iterable[Path]) -> set[Path]:
    """Neighbours of a file in another folder, whose modules have the names that these need."""
    found = set()
    for file in files:
        relative = file.relative_to(folder)
        name = ".".join(relative.with_suffix("").parts).removesuffix(".__init__")
        held = Path(getattr(sys.modules.get(name), "__file__", None) or file)
        if held != file and any(held == Path(each, relative) for each in _added_folders):
            found.add(held)
    return found


def _forget(files: set[Path]) -> None:
    while importers := {f for f, source in _sources.items() if source.imports & files} - files:
        files |= importers
    loaded = modules_by_file()
    for module in (module for file in files for module in loaded.get(str(file), ())):
        if module.__name__ != "__main__":  # Loading the main script again would run it again.
            sys.modules.pop(module.__name__, None)
            # `from package import module` would still find it.
            package, _, name = module.__name__.rpartition(".")
            getattr(sys.modules.get(package), "__dict__", {}).pop(name, None)
