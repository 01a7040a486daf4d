"""Describe a run, be it finished, live or crashed."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING

from rollbook.cli.output import print_json, print_rows
from rollbook.errors import InputError

if TYPE_CHECKING:
    from rollbook.episodes.table import Episodes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN")
    window = parser.add_mutually_exclusive_group()
    window.add_argument("--last", type=int, metavar="N", help="The last N episodes. Default: 100.")
    window.add_argument("--iteration", type=int, metavar="I", help="One iteration, from 0.")
    window.add_argument("--steps", metavar="FROM:TO", help="A range of steps, such as 50k:100k.")
    parser.add_argument("--config", action="store_true", help="List the whole config.")


def run(arguments: argparse.Namespace) -> None:
    from rollbook.runs.reading import read
    from rollbook.sinks.curve import Curve
    from rollbook.sinks.tensorboard import tensorboard_command

    data = read(arguments.path)
    episodes, books, state = data.episodes, data.books, data.state
    name, window = _window(episodes, state.iterations, arguments)
    evaluations = [
        {"step": int(table.steps[0]), **table.summary().to_dict()}
        for table in data.evaluations.group_by("evaluation").values()
        if len(table)
    ]
    events = data.folder.tensorboard
    command = tensorboard_command(events) if events.exists() else None
    if arguments.json:
        print_json(
            {
                "run": data.path,
                "status": data.status,
                "steps": state.step,
                "seconds": state.time,
                "iterations": state.iterations,
                "episodes": episodes.summary().to_dict(),
                "window": {"name": name, **window.summary().to_dict()},
                "evaluations": evaluations,
                "books": {**dataclasses.asdict(books), "balanced": books.balanced},
                "sources": state.sources,
                "config": data.config,
                "tensorboard": command,
            }
        )
        return

    shares = {k.replace("_", "-"): v for k, v in dataclasses.asdict(books).items() if k != "clock"}
    parts = " + ".join(f"{count:,} {kind}" for kind, count in shares.items() if count) or "0"
    balance = "=" if books.balanced else "DO NOT BALANCE against"
    last = evaluations and data.evaluations.between(evaluations[-1]["step"])
    main = [key for key in ("algorithm", "env", "env_id", "seed") if key in data.config]
    print_rows(
        {
            "run": data.path,
            "status": f"{data.status} at step {state.step:,}, after {state.time:,.1f} s",
            "config": ", ".join(f"{key} {data.config[key]}" for key in main),
            "whole run": episodes.summary(),
            name: window.summary(),
            **{f"  {column}": text for column, text in column_rows(window).items()},
            "evaluation": last and f"{last.summary()} at step {evaluations[-1]['step']:,}",
            "books": f"{parts} {balance} {books.clock:,} steps",
            "curves": command,
        }
    )
    curve = Curve(state.step)
    curve.add(episodes)
    if lines := curve.lines(height=6):
        print(
            f"\nmean {'shaped ' * state.shaped}return, steps 0 to {state.step:,}", *lines, sep="\n"
        )
    if arguments.config and data.config:
        print()
        print_rows({key: json.dumps(value) for key, value in data.config.items()})


def column_rows(episodes: "Episodes") -> dict[str, str]:
    """A line for the length and for each of the user's columns."""
    from collections import Counter

    from rollbook.episodes.table import RESERVED_NAMES

    rows = {}
    for name in ["length", *(each for each in episodes.columns if each not in RESERVED_NAMES)]:
        values = episodes[name]
        if values.dtype == object and any(isinstance(value, str) for value in values):
            common = Counter(values.tolist()).most_common(5)
            rows[name] = ", ".join(f"{value} {count:,}" for value, count in common)
        elif (summary := episodes.summary(name)).count:
            rows[name] = f"mean {summary.mean:.6g}, {summary.min:.6g} to {summary.max:.6g}"
    return rows | {f"agent {name}": str(own.summary()) for name, own in episodes.agents.items()}


def _window(
    episodes: "Episodes", iterations: int, arguments: argparse.Namespace
) -> tuple[str, "Episodes"]:
    if arguments.iteration is not None:
        if not 0 <= arguments.iteration <= iterations:
            raise InputError(f"the run has iterations 0 to {iterations}, not {arguments.iteration}")
        return f"iteration {arguments.iteration:,}", episodes.iteration(arguments.iteration)
    if arguments.steps is not None:
        from rollbook.training.configure import parse_number

        first, colon, last = arguments.steps.partition(":")
        start, stop = parse_number(first or 0), parse_number(last or 2**63 - 1)
        if not colon or start is None or stop is None or not 0 <= start <= stop < 2**63:
            raise InputError(f"--steps takes FROM:TO, such as 50k:100k, not {arguments.steps!r}")
        return f"steps {arguments.steps}", episodes.between(int(start), int(stop))
    count = 100 if arguments.last is None else arguments.last
    if count < 1:
        raise InputError(f"--last takes a count of 1 or more, not {count}")
    return f"last {count:,}", episodes.last(count)
