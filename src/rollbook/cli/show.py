"""Describe a run, be it finished, live or crashed."""

import argparse
import json
from typing import TYPE_CHECKING

from rollbook.cli.output import print_json, print_notes, print_rows
from rollbook.errors import InputError
from rollbook.text import parse_number

if TYPE_CHECKING:
    from rollbook.episodes.table import Episodes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN")
    window = parser.add_mutually_exclusive_group()
    window.add_argument("--last", type=int, metavar="N", help="The last N episodes. Default: 100.")
    window.add_argument("--iteration", type=int, metavar="I", help="One iteration, from 0.")
    window.add_argument("--steps", metavar="FROM:TO", help="A range of steps, such as 50k:100k.")
    parser.add_argument("--config", action="store_true", help="List the whole config.")
    about = "Show only the evaluations of this name. It may be given several times."
    parser.add_argument("--eval-name", action="append", default=[], metavar="NAME", help=about)


def run(arguments: argparse.Namespace) -> None:
    from rollbook.analysis.describe import Description
    from rollbook.analysis.load import bookkeeping_columns, origin_of
    from rollbook.runs.read import read

    data = read(arguments.path)
    asked = {arguments.last, arguments.iteration, arguments.steps} != {None}
    if asked and origin_of(data.config).curve:
        raise InputError("the run has no episodes to take a window of, only smoothed means")
    unread = set(bookkeeping_columns(data))
    if arguments.iteration is not None:
        unread.remove("iteration")
    episodes = data.episodes_without(unread)
    window = _window(episodes, data.state.iterations, arguments)
    found = Description(data, episodes, window, arguments.eval_name)
    if arguments.json:
        print_json(found.as_json())
        return
    print_rows(found.as_rows())
    print_notes([*found.import_notes, *found.notes])
    for lines in found.sketches():
        print("", *lines, sep="\n")
    if arguments.config and data.config:
        print()
        print_rows({key: json.dumps(value) for key, value in data.config.items()})


def _window(
    episodes: "Episodes", iterations: int, arguments: argparse.Namespace
) -> tuple[str, "Episodes"]:
    if arguments.iteration is not None:
        if not 0 <= arguments.iteration <= iterations:
            raise InputError(f"the run has iterations 0 to {iterations}, not {arguments.iteration}")
        return f"iteration {arguments.iteration:,}", episodes.iteration(arguments.iteration)
    if arguments.steps is not None:
        first, colon, last = arguments.steps.partition(":")
        start, stop = parse_number(first or 0), parse_number(last or 2**63 - 1)
        if not colon or start is None or stop is None or not 0 <= start <= stop < 2**63:
            raise InputError(f"--steps takes FROM:TO, such as 50k:100k, not {arguments.steps!r}")
        return f"steps {arguments.steps}", episodes.between(int(start), int(stop))
    count = 100 if arguments.last is None else arguments.last
    if count < 1:
        raise InputError(f"--last takes a count of 1 or more, not {count}")
    return f"last {count:,}", episodes.last(count)
