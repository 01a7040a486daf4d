"""Compare runs across seeds and envs, as tables, a report or figures."""

import argparse
from typing import Any

from rollbook.cli.output import print_json
from rollbook.errors import InputError
from rollbook.text import parse_number, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="A run, or a folder that holds runs at any depth.")
    add("--out", metavar="FILE", help="A report (.html) or figures (.pdf, .svg or .png).")
    add("--figure", metavar="curves|scores|aggregate|distributions", help="Draw only this one.")
    add(
        "--group-by",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY",
        help="Config keys, or env, wrappers, code, commit, run or folder. By default, runs of the "
        "same env, settings and code are one group.",
    )
    add("--metric", metavar="COLUMN", help="Default: return, with the runs' own columns beside it.")
    add("--evaluations", action="store_true", help="Use evaluation episodes, not training ones.")
    add(
        "--eval-name",
        action="append",
        default=[],
        metavar="NAME",
        help="Use only the evaluations of this name. It may be given several times.",
    )
    add("--x", default="steps", metavar="steps|time", help="Default: steps.")
    add("--until", metavar="N", help="Stop at this step or second, leaving out shorter runs.")
    add("--last", type=int, metavar="N", help="Score the last N episodes, not the last tenth.")
    add(
        "--reference",
        nargs="+",
        action="extend",
        metavar="ENV=LOW:HIGH",
        help='The scores that normalise to 0 and 1, or a JSON file of {"ENV": [LOW, HIGH]}.',
    )


def run(arguments: argparse.Namespace) -> None:
    from rollbook.analysis.compare import compare

    until = arguments.until
    if (number := parse_number(until)) is not None:
        until = int(number) if number == int(number) else float(number)
    comparison = compare(
        arguments.runs,
        group_by=[key for keys in arguments.group_by for key in keys.split(",") if key],
        until=until,
        reference=arguments.reference and _reference(arguments.reference),
        **{
            name: getattr(arguments, name)
            for name in ("metric", "evaluations", "eval_name", "x", "last", "out", "figure")
        },
    )
    if arguments.json:
        print_json(comparison.to_dict())
        return
    print(comparison)
    if arguments.out:
        print(f"\nWrote {printable(arguments.out)}")


def _reference(items: list[str]) -> Any:
    if len(items) == 1 and ("=" not in items[0] or items[0].lower().endswith(".json")):
        return items[0]
    reference = {}
    for item in items:
        env, equals, pair = item.rpartition("=")
        if not equals:
            raise InputError(f"--reference takes ENV=LOW:HIGH pairs or one file, not {item!r}")
        reference[env] = pair.split(":")
    return reference
