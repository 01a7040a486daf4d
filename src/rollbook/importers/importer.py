"""From a path to a closed run, with a report of what was found."""

import hashlib
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollbook.episodes.books import Books
from rollbook.episodes.columns import encodable
from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Episodes, Rows
from rollbook.errors import InputError
from rollbook.importers import rllib, sb3, spinning_up, wandb
from rollbook.importers.axis import settle_axis
from rollbook.importers.find import Source, find_sources, is_json
from rollbook.importers.log import ENV_STEPS, Config, Log, Options
from rollbook.importers.table_files import Table, read_csv, read_records, table_of_records
from rollbook.importers.tables import is_known, may_hold_returns, read_table
from rollbook.importers.tensorboard import read_tensorboard
from rollbook.importers.write import clear_unfinished, run_rows, write_run
from rollbook.masking import masked, masked_text, secrets_in
from rollbook.runs.folder import PathLike, RunFolder
from rollbook.text import quoted

CsvReader = Callable[[Path], Table]


@dataclass(frozen=True)
class Imported:
    """What an import found. `rb.read(imported.run)` opens the run."""

    run: Path
    source: Path
    format: str
    read_from: dict[str, str]  # The tag or column that gave the returns, lengths and so on.
    episodes: Summary
    evaluations: int
    recovered: int  # Episodes that TensorBoard hid behind another at the same step.
    superseded: int
    curve: str | None
    scalars: list[str]
    axis: str  # What the run's steps count.
    approximate_steps: bool
    counts_episodes: bool
    books: Books
    config: Config
    notes: list[str]

    @property
    def path(self) -> Path:
        return self.run


class Imports(NamedTuple):
    imported: list[Imported]
    failed: dict[Path, str]


def import_run(path: PathLike, out: PathLike, **given: Any) -> Imported:
    """Make a run in `out` of another trainer's log, or of a table of episodes or means.

    `algorithm`, `env`, `seed`, `num_envs` and `config` go into the run's config, over what the
    log says. `returns`, `lengths` and `steps` name tags or columns, and `curve` names one that
    holds means. `axis` says what the log's steps count, and `step_scale` how many env steps each
    is. `where` maps columns to the value, or the list of values, that a row must have. `one_run`
    says that a table's rows are all of one run, and `decimal` is its decimal mark.
    `tensorboard=False` writes no event files.
    """
    options = Options.of(given)
    root, (source, *others) = _sources(path, options)
    if others:
        names = [each.chart_run or str(each.path.relative_to(root)) for each in (source, *others)]
        choose = "choose one with --where run=NAME" if source.chart_run else "name one"
        raise InputError(
            f"{root} holds {len(names):,} runs ({quoted(names, most=4)}); "
            f"{choose}, or import all with --each or rb.import_runs"
        )
    return _import(source, RunFolder(out), options, _csv_reader(options))


def import_runs(path: PathLike, out: PathLike, **given: Any) -> Imports:
    """Import every run below `path` to the same place below `out`. One that fails stops no other.

    It takes the options of `import_run`. A run that the same call has made before stays as it is.
    """
    options, done = Options.of(given), Imports([], {})
    root, sources = _sources(path, options)
    read = _csv_reader(options)
    read_once = lru_cache(maxsize=1)(read)  # A chart's runs share one file.
    for source in sources:
        folder = RunFolder(Path(out, source.name(root)))
        try:
            reader = read_once if source.chart_run else read
            done.imported.append(_import(source, folder, options, reader, keep_same=True))
        except InputError as error:
            done.failed[source.path / (folder.path.name if source.chart_run else "")] = str(error)
    return done


def _sources(path: PathLike, options: Options) -> tuple[Path, list[Source]]:
    root = Path(path).expanduser().absolute()
    try:
        root = root.resolve() if root.is_dir() else root  # A file's own name tells its kind.
        return root, find_sources(root, options)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or root}: {error.strerror}") from None


def _csv_reader(options: Options) -> CsvReader:
    known, score = (partial(each, options=options) for each in (is_known, may_hold_returns))
    return lambda path: read_csv(path, known, score)


def _import(
    source: Source, folder: RunFolder, options: Options, read: CsvReader, *, keep_same: bool = False
) -> Imported:
    try:
        digest = _digest(source, options)
        clear_unfinished(folder)
        is_done = keep_same and _stored_digest(folder) == digest
        if not is_done:
            folder.check_unused()
        log = _read(source, options, read)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {error.filename or source.path}: {error.strerror}") from None
    rows = run_rows(log)
    about = {
        "source": encodable(source.path),
        "format": log.format,
        "approximate_steps": rows.approximate,
        "curve": log.curve,
    }
    config = log.config | options.settings() | {"imported": about}
    secrets = secrets_in(config)
    log.texts = [text._replace(text=masked_text(text.text, secrets)) for text in log.texts]
    log.notes = [masked_text(note, secrets) for note in log.notes]
    if not is_done:
        fields = {"import_digest": digest}
        write_run(folder, log, rows, config, fields, tensorboard=options.tensorboard)
    evaluations = [each["evaluation"] for each in (rows.evaluations, rows.excluded_evaluations)]
    return Imported(
        run=folder.path,
        source=source.path,
        format=log.format,
        read_from=log.read_from,
        episodes=Episodes(rows.episodes, rows.excluded).summary(),
        evaluations=len(np.union1d(*evaluations)),
        recovered=log.hidden,
        superseded=int(np.sum(rows.excluded["reason"] == "superseded")),
        curve=log.curve,
        scalars=sorted(log.scalars),
        axis=log.axis,
        approximate_steps=rows.approximate,
        counts_episodes=log.axis == "episodes",
        books=rows.books,
        config=masked(config),
        notes=log.notes + log.caveats,
    )


def _digest(source: Source, options: Options) -> str:
    """Equal for two imports of unchanged files with the same options."""
    files = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in source.files]
    told = replace(options, config=masked(dict(options.config or {})), where=options.wanted())
    return hashlib.sha256(ascii((files, source.chart_run, told)).encode()).hexdigest()[:16]


def _stored_digest(folder: RunFolder) -> str | None:
    with suppress(InputError):
        return folder.read_manifest().get("import_digest")
    return None


def _read(source: Source, options: Options, read: CsvReader) -> Log:
    source.check_size()
    notes: list[str] = []
    evaluations = sb3.read_evaluations(source.evaluations, notes) if source.evaluations else None
    log = _read_training(source, options, read, evaluations)
    log.notes += notes
    if log.format != "monitor" and (source.evaluations or source.path.name == "progress.csv"):
        log.config = log.config | sb3.read_zoo_config(source.folder)
    if evaluations:
        sb3.add_evaluations(log, evaluations)
    if source.unread:
        log.notes.append(f"did not read the logs in the folders {quoted(source.unread)}")
    if not log.curve and not any(
        len(each["step"]) for each in (log.episodes, log.evaluations) if each
    ):
        raise InputError(f"{source.path} holds no finished episodes")
    return log


def _read_training(
    source: Source, options: Options, read: CsvReader, evaluations: Rows | None
) -> Log:
    """Monitors go before a trainer's own table, and that before its event files."""
    if source.monitors and not (options.curve and (source.events or source.table)):
        trainer = _read_beside_monitors(source, options, read)
        return sb3.read_monitors(list(map(read, source.monitors)), options, trainer, evaluations)
    if source.events and (not source.table or options.curve or options.returns):
        return read_tensorboard(source.events, options, needs_returns=not evaluations)
    if source.table and source.chart_run is not None:
        return wandb.read_chart(read(source.table), source.chart_run, options)
    if source.table:
        return _read_file(source.table, options, read, evaluations)
    return Log("sb3", axis=ENV_STEPS, exact_steps=True)


def _read_beside_monitors(source: Source, options: Options, read: CsvReader) -> Log | None:
    """The options are about the monitors, so the trainer's log is read without them."""
    if source.events:
        return read_tensorboard(source.events, Options(), scalars_only=True)
    if source.table:
        try:
            return _read_file(source.table, Options(decimal=options.decimal), read, None)
        except InputError as error:
            return Log("csv", notes=[f"left out the trainer's scalars: {error}"])
    return None


def _read_file(path: Path, options: Options, read: CsvReader, evaluations: Rows | None) -> Log:
    """A table, whose format its header tells."""
    if is_json(path):
        notes: list[str] = []
        records = read_records(path, notes)
        first = list(itertools.islice(records, 1))
        if first and rllib.ITERATION in first[0][1]:
            return rllib.read_results(path, itertools.chain(first, records), options, notes)
        table = table_of_records(path, itertools.chain(first, records), notes)
    else:
        table = read(path)
    if sb3.monitor_title(table) and not options.curve:
        return sb3.read_monitors([table], options, None, evaluations)
    if wandb.STEP in table.columns:
        return wandb.read_history(table, options)
    if rllib.is_rllib(table.columns):
        return rllib.read_progress(table, options)
    if spinning_up.is_spinning_up(list(table.columns)):
        return spinning_up.read_spinning_up(table, options)
    log = read_table(table, options)
    settle_axis(log, options)
    return log
