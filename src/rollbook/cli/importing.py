"""Make a run of another trainer's log, a W&B export or a CSV of episodes."""

import argparse
import sys
from typing import TYPE_CHECKING

from rollbook.cli.output import print_json, print_notes, print_rows
from rollbook.errors import InputError
from rollbook.text import counted, printable

if TYPE_CHECKING:
    from rollbook.importers.importer import Imported

OPTIONS: dict[str, tuple[type, str, str]] = {
    "algorithm": (str, "NAME", "The algorithm, for the run's config."),
    "env": (str, "NAME", "The env, for the run's config."),
    "seed": (int, "S", "The seed, for the run's config."),
    "num_envs": (int, "N", "How many envs were stepped together. skrl's logs need it."),
    "returns": (str, "NAME", "The tag or column with a return for each episode."),
    "lengths": (str, "NAME", "The tag or column with the episodes' lengths."),
    "steps": (str, "NAME", "The tag or column that counts the env steps taken so far."),
    "curve": (str, "NAME", "The tag or column with mean returns, if there are no episodes."),
    "axis": (str, "WHAT", "What the log's steps count, such as env-steps, iterations or frames."),
    "step_scale": (float, "N", "How many env steps each of the log's steps is."),
    "decimal": (str, "MARK", "A CSV's decimal mark, where its numbers can be read two ways."),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="A file, or a folder of logs.")
    parser.add_argument("--out", required=True, metavar="RUN", help="The new run's folder.")
    about = "Import every run below PATH, each to a folder below --out."
    parser.add_argument("--each", action="store_true", help=about)
    for name, (kind, metavar, about) in OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=about)
    about = "Read only a table's rows with this value, or one run of a W&B chart. Can be repeated."
    parser.add_argument("--where", action="append", default=[], metavar="COLUMN=VALUE", help=about)
    about = "Read a table as one run, though its seed or env changes or its counting begins again."
    parser.add_argument("--one-run", action="store_true", help=about)
    about = "Write no event files for the new run."
    parser.add_argument("--no-tensorboard", dest="tensorboard", action="store_false", help=about)


def run(arguments: argparse.Namespace) -> int:
    from rollbook.importers.importer import import_run, import_runs

    options = {name: getattr(arguments, name) for name in (*OPTIONS, "one_run", "tensorboard")}
    options["where"] = _wanted(arguments.where)
    if not arguments.each:
        imported = import_run(arguments.path, arguments.out, **options)
        if arguments.json:
            print_json(_as_json(imported))
        else:
            _describe(imported)
        return 0

    done = import_runs(arguments.path, arguments.out, **options)
    if arguments.json:
        print_json({"imported": list(map(_as_json, done.imported)), "failed": done.failed})
    else:
        for imported in done.imported:
            _describe(imported)
            print()
        print(f"imported {len(done.imported):,} of {len(done.imported) + len(done.failed):,} runs")
    for problem in done.failed.values():
        print(f"rollbook: {printable(problem)}", file=sys.stderr)
    return 1 if done.failed else 0


def _wanted(conditions: list[str]) -> dict[str, list[str]]:
    wanted: dict[str, list[str]] = {}
    for condition in conditions:
        column, equals, value = condition.partition("=")
        if not equals:
            raise InputError(f"--where takes COLUMN=VALUE, not {condition!r}")
        wanted.setdefault(column, []).append(value)
    return wanted


def _as_json(imported: "Imported") -> dict[str, object]:
    figures = {"episodes": imported.episodes.to_dict(), "books": imported.books.to_dict()}
    return vars(imported) | figures


def _describe(imported: "Imported") -> None:
    from rollbook.runs.manifest import ENV_STEPS

    config, books = imported.config, imported.books
    main = [key for key in ("algorithm", "env", "seed") if config.get(key) is not None]
    hidden = "that TensorBoard hid behind another at the same step"
    recovered = f"{counted(imported.recovered, 'episode')} {hidden}"
    superseded = f"{counted(imported.superseded, 'episode')} that a restart took back"
    rows = {
        "run": imported.run,
        "source": f"{imported.source} ({imported.format})",
        "read": ", ".join(f"{role} from {name!r}" for role, name in imported.read_from.items()),
        "config": ", ".join(f"{key} {config[key]}" for key in main),
        "episodes": imported.episodes,
        "evaluations": imported.evaluations and f"{imported.evaluations:,}",
        "recovered": imported.recovered and recovered,
        "superseded": imported.superseded and superseded,
        "scalars": imported.scalars and counted(len(imported.scalars), "tag"),
        "steps": f"{books.clock:,}{', approximate' * imported.approximate_steps}",
        "books": "balance" if books.balanced else "do not balance",
    }
    if imported.curve:
        rows |= {"episodes": "none; kept as a curve of smoothed means", "books": None}
    elif not books.finished and not imported.episodes.count:
        rows |= {"episodes": "none of training", "books": None}
    if imported.axis != ENV_STEPS:
        rows["steps"] = f"{books.clock:,} {imported.axis}; the env steps are unknown"
    print_rows(rows)
    print_notes(imported.notes)
