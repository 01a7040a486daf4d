"""From a path to a closed run, with a report of what was found."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollbook.episodes.books import Books
from rollbook.episodes.columns import encodable
from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Episodes
from rollbook.errors import InputError
from rollbook.importers.finding import Source, find_sources
from rollbook.importers.log import Log
from rollbook.importers.monitors import read_monitors
from rollbook.importers.options import Options
from rollbook.importers.placing import place
from rollbook.importers.tables import read_table
from rollbook.importers.tensorboard import read_tensorboard
from rollbook.importers.writing import write_run
from rollbook.runs.folder import PathLike, RunFolder
from rollbook.text import quoted


@dataclass(frozen=True)
class Imported:
    """What an import found. `rb.read(imported.run)` opens the run."""

    run: Path
    source: Path
    format: str
    read_from: dict[str, str]  # The tag or column that gave the returns, lengths and so on.
    episodes: Summary
    recovered: int  # Episodes that TensorBoard hid behind another at the same step.
    superseded: int
    curve: str | None
    scalars: list[str]
    approximate_steps: bool
    counts_episodes: bool  # In place of env steps, of which the log says nothing.
    books: Books
    config: dict[str, Any]
    notes: list[str]

    @property
    def path(self) -> Path:
        return self.run


class Imports(NamedTuple):
    imported: list[Imported]
    failed: dict[Path, str]


def import_run(path: PathLike, out: PathLike, **given: Any) -> Imported:
    """Make a run in `out` of TensorBoard event files, SB3 monitor files or a CSV of episodes.

    `algorithm`, `env`, `seed`, `num_envs` and `config` go into the run's config, over what the
    log says. `returns`, `lengths` and `steps` name tags or columns, and `curve` names one that
    holds means. `decimal` is a CSV's decimal mark. `tensorboard=False` writes no event files.
    """
    options = Options.of(given)
    root, (source, *others) = _sources(path)
    if others:
        names = quoted([str(each.path.relative_to(root)) for each in (source, *others)], most=4)
        raise InputError(
            f"{root} holds {len(others) + 1:,} runs ({names}); "
            "name one, or import all with --each or rb.import_runs"
        )
    return _import(source, RunFolder(out), options)


def import_runs(path: PathLike, out: PathLike, **given: Any) -> Imports:
    """Import every run below `path` to the same place below `out`. One that fails stops no other.

    It takes the options of `import_run`.
    """
    options, done = Options.of(given), Imports([], {})
    root, sources = _sources(path)
    for source in sources:
        name = source.path.relative_to(root.parent if source.path == root else root)
        folder = RunFolder(Path(out, name.with_suffix("") if source.table else name))
        try:
            done.imported.append(_import(source, folder, options))
        except InputError as error:
            done.failed[source.path] = str(error)
    return done


def _import(source: Source, folder: RunFolder, options: Options) -> Imported:
    folder.check_unused()
    log = _read(source, options)
    placed = place(log)
    about = {
        "source": encodable(source.path),
        "format": log.format,
        "approximate_steps": placed.approximate,
        "curve": log.curve,
    }
    config = log.config | options.settings() | {"imported": about}
    write_run(folder, log, placed, config, options.tensorboard)
    return Imported(
        run=folder.path,
        source=source.path,
        format=log.format,
        read_from=log.read_from,
        episodes=Episodes(placed.episodes, placed.excluded).summary(),
        recovered=log.hidden,
        superseded=int(np.sum(placed.excluded["reason"] == "superseded")),
        curve=log.curve,
        scalars=sorted(log.scalars),
        approximate_steps=placed.approximate,
        counts_episodes=placed.counts_episodes,
        books=placed.books,
        config=config,
        notes=log.notes,
    )


def _sources(path: PathLike) -> tuple[Path, list[Source]]:
    root = Path(path).expanduser().absolute()
    try:
        root = root.resolve() if root.is_dir() else root  # A file's own name tells its kind.
        return root, find_sources(root)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or root}: {error.strerror}") from None


def _read(source: Source, options: Options) -> Log:
    try:
        source.check_size()
        if source.table:
            log = read_table(source.table, options)
        elif source.events and (options.curve or not source.monitors):
            log = read_tensorboard(source.events, options)
        else:
            log = read_monitors(source.monitors, options)
            if source.events:
                events = read_tensorboard(source.events, options, scalars_only=True)
                log = _with_scalars(log, events)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or source.path}: {error.strerror}") from None
    if source.unread:
        log.notes.append(f"did not read the logs in the folders {quoted(source.unread)}")
    if not log.curve and not (log.episodes and len(log.episodes["length"])):
        raise InputError(f"{source.path} holds no finished episodes")
    return log


def _with_scalars(monitor: Log, events: Log) -> Log:
    return replace(
        monitor,
        # Only with the number of envs can the steps after the last episodes be accounted for.
        clock=max(monitor.clock, events.clock) if monitor.num_envs else monitor.clock,
        scalars=events.scalars,
        texts=events.texts,
        config=events.config | monitor.config,
        origin=monitor.origin or events.origin,
        notes=monitor.notes + events.notes,
    )
