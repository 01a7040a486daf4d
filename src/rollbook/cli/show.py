"""Describe a run, be it finished, live or crashed."""

import argparse
import dataclasses
import itertools
import json
from collections import Counter
from typing import TYPE_CHECKING, Any

from rollbook.cli.output import STEPS_UNKNOWN, print_json, print_notes, print_rows
from rollbook.errors import InputError
from rollbook.settings import Settings
from rollbook.text import parse_number

if TYPE_CHECKING:
    from rollbook.episodes.books import Books
    from rollbook.episodes.table import Episodes
    from rollbook.runs.read import RunData

CONFIG_WIDTH = 110


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN")
    window = parser.add_mutually_exclusive_group()
    window.add_argument("--last", type=int, metavar="N", help="The last N episodes. Default: 100.")
    window.add_argument("--iteration", type=int, metavar="I", help="One iteration, from 0.")
    window.add_argument("--steps", metavar="FROM:TO", help="A range of steps, such as 50k:100k.")
    parser.add_argument("--config", action="store_true", help="List the whole config.")


def run(arguments: argparse.Namespace) -> None:
    from rollbook.analysis.configs import shown
    from rollbook.analysis.sketch import sketch
    from rollbook.runs.read import read

    data = read(arguments.path)
    found = _Description(data, arguments)
    if arguments.json:
        print_json(found.as_json())
        return
    print_rows(found.as_rows())
    print_notes([*found.import_notes, *found.notes])
    if lines := sketch(data, found.episodes, found.window, shown(found.window_name)):
        print("", *lines, sep="\n")
    if arguments.config and data.config:
        print()
        print_rows({shown(key): json.dumps(value) for key, value in data.config.items()})


class _Description:
    def __init__(self, data: "RunData", arguments: argparse.Namespace):
        from rollbook.analysis.configs import origin_of
        from rollbook.sinks.tensorboard import tensorboard_command

        self.data = data
        self.origin = origin = origin_of(data.config)
        if origin.curve and {arguments.last, arguments.iteration, arguments.steps} != {None}:
            raise InputError("the run has no episodes to take a window of, only smoothed means")
        self.episodes = data.episodes_without(_unprinted(data, arguments))
        self.books = data.books_of(self.episodes)
        self.window_name, self.window = _window(self.episodes, data.state.iterations, arguments)
        self.evaluations = [
            (
                (table or table.excluded).steps[0],
                table["mode"][0] if table else None,
                table.summary(),
            )
            for _, table in sorted(data.evaluations.group_by("evaluation").items())
        ]
        events = data.folder.tensorboard
        self.command = tensorboard_command(events) if events.exists() else None
        self.means = data.scalars.get(origin.curve) if origin.curve else None
        self.seconds = None if origin.source and not data.state.time else data.state.time
        unseen = data.state.unseen_columns.items()
        self.notes = [
            *data.state.notes,
            *(f"Column {n!r} has no value: {u.why}" for n, u in unseen),
        ]
        self.import_notes = data.manifest.get("import_notes", [])

    def as_json(self) -> dict[str, Any]:
        data, origin = self.data, self.origin
        return {
            "run": data.path,
            "status": data.status,
            "steps": data.state.step,
            "approximate_steps": origin.approximate_steps,
            "counts_episodes": data.counts_episodes,
            "seconds": self.seconds,
            "iterations": data.state.iterations,
            "episodes": self.episodes.summary().to_dict(),
            "window": {"name": self.window_name, **self.window.summary().to_dict()},
            "smoothed_means": self.means and {"tag": origin.curve, **self.means._asdict()},
            "evaluations": [
                {"step": step, "mode": mode, **summary.to_dict()}
                for step, mode, summary in self.evaluations
            ],
            "books": self.books.to_dict(),
            "sources": data.state.sources,
            "config": data.config,
            "tensorboard": self.command,
            "notes": self.notes,
            "import_notes": self.import_notes,
        }

    def as_rows(self) -> dict[str, object]:
        from rollbook.analysis.configs import shown

        data, origin, books = self.data, self.origin, self.books
        place = f"{'episode' if data.counts_episodes else 'step'} {data.state.step:,}"
        after = "" if self.seconds is None else f", after {self.seconds:,.1f} s"
        rows: dict[str, object] = {
            "run": shown(str(data.path)),
            "status": f"{data.status} at {place}{after}",
            "config": _config_line(data.config),
            "imported": origin.source,
        }
        if data.counts_episodes:
            rows["steps"] = STEPS_UNKNOWN
        elif origin.approximate_steps:
            rows["steps"] = "approximate, since the log did not hold exact ones"
        if origin.curve:
            rows["episodes"] = f"none: the log held only smoothed means, as {origin.curve}"
            if self.means:
                steps, means = self.means
                rows["last mean"] = f"{means[-1]:.6g} (smoothed) at step {steps[-1]:,}"
        else:
            rows |= {"whole run": self.episodes.summary(), self.window_name: self.window.summary()}
            rows |= {f"  {column}": text for column, text in column_rows(self.window).items()}
        for step, mode, summary in sorted(self.evaluations, key=lambda each: each[0])[-1:]:
            rows["evaluation"] = f"{summary} at step {step:,}" + f", {mode}" * bool(mode)
        if not origin.source or (books.balanced and not origin.curve):
            rows["books"] = _balance(books)
        elif total := books.finished:
            rows["books"] = f"the log's lengths add up to {total:,}, not {books.clock:,} steps"
        return rows | {"curves": self.command}


def _unprinted(data: "RunData", arguments: argparse.Namespace) -> list[str]:
    from rollbook.runs.manifest import world_size_of
    from rollbook.runs.ranks import RANK_SCHEMA

    names = ["episode", "env", "end", "time", "attempt"]
    if arguments.iteration is None:
        names.append("iteration")
    if world_size_of(data.manifest) > 1:  # Otherwise a column named rank is the user's.
        names += RANK_SCHEMA.names
    return names


def _config_line(config: dict[str, Any]) -> str:
    """What names the run, then as many settings as fit. Our own defaults go without saying."""
    from rollbook.analysis.configs import as_text, can_matter, flattened

    flat = flattened(config)
    usual = flattened(vars(Settings())) if "env_literals" in config else {}
    main = [key for key in ("algorithm", "env", "seed") if key in flat]
    keys = main + [
        key
        for key, value in flat.items()
        if key not in main and can_matter(key) and as_text(value) != as_text(usual.get(key))
    ]
    parts = [f"{key} {as_text(flat[key])}" for key in keys]
    ends = itertools.accumulate(len(part) + 2 for part in parts)
    fitting = max(len(main), sum(end <= CONFIG_WIDTH for end in ends))
    more = [f"{len(parts) - fitting:,} more (see --config)"] * (fitting < len(parts))
    return ", ".join(parts[:fitting] + more)


def _balance(books: "Books") -> str:
    shares = {k.replace("_", "-"): v for k, v in dataclasses.asdict(books).items() if k != "clock"}
    parts = " + ".join(f"{count:,} {kind}" for kind, count in shares.items() if count) or "0"
    return f"{parts} {'=' if books.balanced else 'DO NOT BALANCE against'} {books.clock:,} steps"


def column_rows(episodes: "Episodes") -> dict[str, str]:
    """A line for the length and for each of the user's columns."""
    from rollbook.episodes.table import RESERVED_NAMES, holds_text

    rows = {}
    for name in ["length", *(each for each in episodes.columns if each not in RESERVED_NAMES)]:
        values = episodes[name]
        if holds_text(values):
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
        first, colon, last = arguments.steps.partition(":")
        start, stop = parse_number(first or 0), parse_number(last or 2**63 - 1)
        if not colon or start is None or stop is None or not 0 <= start <= stop < 2**63:
            raise InputError(f"--steps takes FROM:TO, such as 50k:100k, not {arguments.steps!r}")
        return f"steps {arguments.steps}", episodes.between(int(start), int(stop))
    count = 100 if arguments.last is None else arguments.last
    if count < 1:
        raise InputError(f"--last takes a count of 1 or more, not {count}")
    return f"last {count:,}", episodes.last(count)
