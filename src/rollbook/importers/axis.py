"""What a log's steps count, and how they become env steps where that can be known.

Steps are env steps only on evidence: the trainer is known to count them, a column or tag says that
it does, the episodes' lengths add up to them, or the user says so.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollbook.episodes.table import Array, take_rows
from rollbook.errors import InputError
from rollbook.importers.log import (
    ENV_STEPS,
    EVALUATION,
    LARGEST_STEP,
    LOGGED_STEPS,
    RLLIB,
    TRAINERS,
    TUNE,
    Log,
    Options,
    has_word,
    plain,
)
from rollbook.sinks.points import LENGTH_TAG
from rollbook.text import quoted

MOST = 0.9  # With this share of the episodes' lengths, their sum passes for the env steps.
FRAME_SKIP = 4
_STEPS = "(time)?steps?"
# Names of counters, surest first, and what each counts.
_COUNTERS = (
    (
        "(train(ing)?)?(total)?(num|n)?(total)?env(ironment)?"
        f"({_STEPS}|interact(ion)?s)(sampled)?(total|sofar|lifetime)?",
        ENV_STEPS,
    ),
    (f"(global|cumulative){_STEPS}|(time)?steps(total|sofar)", ENV_STEPS),
    (f"total{_STEPS}|(num|n)?timesteps?", ENV_STEPS),
    ("(total|num|global|env)?frames?(total)?", "frames"),
    ("(num|n)?steps?", LOGGED_STEPS),
    ("(training|num|n)?(iteration|iter|itr|epoch|update|generation)s?", "iterations"),
    ("(total|num|n)?(episode|ep)s?(num|number|no|index|idx)?", "episodes"),
    ("(relative|wall)?time(wall|process)?|runtime", "seconds"),
)
_KNOWN_COUNTERS = [tag.removeprefix(TUNE) for each in TRAINERS for tag in each.counters]
_FLAGS = "give --axis env-steps if they are env steps, or --step-scale N if each is N of them"


class Conversion(NamedTuple):
    """How a log's steps become env steps."""

    convert: Callable[[Array], Array]
    exact: bool
    note: str


class Counter(NamedTuple):
    rank: int  # Lower is surer.
    axis: str


def counter_named(name: str) -> Counter | None:
    """What a column or tag of this name says that it counts, if it is a counter."""
    if name.removeprefix(TUNE) in _KNOWN_COUNTERS:
        return Counter(_KNOWN_COUNTERS.index(name.removeprefix(TUNE)) - 100, ENV_STEPS)
    if name == "_step":  # W&B's own counter is the last resort.
        return Counter(len(_COUNTERS), LOGGED_STEPS)
    section, _, last = name.rpartition("/")
    # Lightning's `trainer/global_step` counts gradient steps.
    if has_word(section, f"{EVALUATION}|trainer|learners?|timers?|config|episodes?|loss(es)?"):
        return None
    for rank, (pattern, axis) in enumerate(_COUNTERS):
        if re.fullmatch(pattern, plain(last)):
            return Counter(rank, axis)
    return None


def counters_among(names: Iterable[str], *axes: str) -> list[str]:
    """Those that count one of these, surest first."""
    found = [(each, name) for name in names if (each := counter_named(name)) and each.axis in axes]
    return [name for _, name in sorted(found, key=lambda pair: pair[0].rank)]


def surest_counter(counters: Mapping[str, Array], where: Path) -> str | None:
    """The first of `counters_among`, unless one that is as sure says otherwise."""
    if not counters:
        return None
    first = next(iter(counters))
    rivals = [name for name in counters if counter_named(name) == counter_named(first)]
    if any(not np.array_equal(counters[name], counters[first], equal_nan=True) for name in rivals):
        raise InputError(f"{where}: {quoted(rivals)} could each be the steps; choose with --steps")
    return first


def axis_of_chosen(name: str) -> str:
    """What the user gives as `steps` counts env steps, unless its name says what else it counts."""
    counter = counter_named(name)
    says = counter and (counter.axis != LOGGED_STEPS or name == "_step")
    return counter.axis if counter and says else ENV_STEPS


def interpolated(known: Array, env_steps: Array) -> Callable[[Array], Array]:
    """A function through these points, which goes on at their mean rate beyond the last."""
    rate = env_steps[-1] / known[-1] if known[-1] > 0 else 0
    if known[0] > 0:
        known, env_steps = np.append(0, known), np.append(0, env_steps)
    return lambda x: np.interp(x, known, env_steps) + rate * (x - known[-1]).clip(0)


def settle_axis(log: Log, options: Options, conversion: Conversion | None = None) -> None:
    """Turn the steps into env steps if the user or the log says how, and else name them.

    `log.axis` is what the reader takes the log's own steps to count.
    """
    if scale := options.step_scale:
        note = f"the log's {log.axis.removeprefix('logged ')} were multiplied by {scale:,g}"
        convert_steps(log, Conversion(lambda steps: steps * float(scale), False, note))
    elif conversion and options.axis in (None, ENV_STEPS):
        convert_steps(log, conversion)
    elif options.axis:
        log.axis = options.axis
    elif log.axis in (ENV_STEPS, LOGGED_STEPS) and log.format != "monitor":
        # A monitor's steps are the sum of its lengths, which therefore show nothing.
        _check_against_values(log, options)
    if log.axis == LOGGED_STEPS:
        log.notes.append(f"nothing in the log shows what its steps count; {_FLAGS}")
    elif log.axis != ENV_STEPS:
        log.notes.append(
            f"the run's steps count {log.axis}, not env steps; "
            "give --step-scale N if each is N env steps"
        )
    log.exact_steps &= log.axis == ENV_STEPS


def convert_steps(log: Log, conversion: Conversion) -> None:
    def converted(steps: Array) -> Array:
        values = np.round(conversion.convert(steps.astype(float)))
        if values.max(initial=0) > LARGEST_STEP:
            raise InputError(f"the log's steps come to {values.max():.3g} env steps, too many")
        return np.asarray(values.astype(np.int64))

    for rows in filter(None, (log.episodes, log.superseded)):
        rows["step"] = (converted(rows["step"] + log.zero_based) - log.zero_based).clip(0)
    if log.evaluations:
        log.evaluations["step"] = converted(log.evaluations["step"])
    for tag, points in log.scalars.items():
        log.scalars[tag] = points._replace(steps=converted(points.steps))
    log.last_step = log.last_step and int(converted(np.array([log.last_step]))[0])
    log.axis, log.exact_steps = ENV_STEPS, log.exact_steps and conversion.exact
    log.notes += filter(None, [conversion.note])


def is_numbering(log: Log) -> bool:
    """Whether the steps only number the episodes, or the points of the curve."""
    if log.curve:
        steps = np.unique(log.scalars[log.curve].steps)
        return len(steps) > 2 and bool((np.diff(steps) == 1).all())
    if not log.episodes or not (count := len(lengths := log.episodes["length"])):
        return False
    too_long = not lengths.any() or lengths.sum() > 2 * count
    return bool(log.episodes["step"].max() <= count and too_long and not log.zero_based)


def _check_against_values(log: Log, options: Options) -> None:
    if is_numbering(log) and log.curve:
        log.axis = LOGGED_STEPS
    elif is_numbering(log):
        count_from_episodes(log)
        if log.axis == ENV_STEPS:
            log.notes.append("the log's steps do not count env steps, so its lengths were added up")
    elif log.episodes and (lengths := log.episodes["length"]).any():
        # Some steps are in episodes that had not ended, and a log may give each one's first step.
        steps, total = log.episodes["step"], int(lengths.sum())
        room = steps.max() + 1 + lengths.max()
        # CleanRL's Atari scripts count env steps, and log lengths in frames.
        skip = FRAME_SKIP if log.read_from.get("lengths") == LENGTH_TAG else 1
        if np.ptp(steps) * 0.6 <= total <= room:
            log.axis = ENV_STEPS
        elif total > 1.5 * skip * room and not options.steps and log.format != RLLIB.name:
            log.axis = LOGGED_STEPS
            log.notes.append(f"the lengths add up to {total:,}, far more than the log's steps")


def count_from_episodes(log: Log) -> None:
    """Replace steps that only give an order: by the sum of the lengths, or by the row's number."""
    assert log.episodes is not None
    rows = log.episodes
    if (np.diff(rows["step"]) < 0).any():
        rows = log.episodes = take_rows(rows, rows["step"].argsort(kind="stable"))
    has_lengths = np.count_nonzero(rows["length"]) >= MOST * len(rows["length"])
    log.axis = ENV_STEPS if has_lengths else "episodes"
    sizes = rows["length"].clip(1) if has_lengths else np.ones(len(rows["step"]), np.int64)
    order, totals = rows["step"], np.append(0, sizes.cumsum())
    rows["step"], log.zero_based, log.exact_steps, log.last_step = totals[1:] - 1, True, False, 0
    if log.evaluations:
        log.evaluations["step"] = totals[order.searchsorted(log.evaluations["step"], "right")]
    for tag, points in log.scalars.items():
        if (
            points.steps.max() <= 2 * order.max(initial=0) + 1
        ):  # Others have a counter of their own.
            log.scalars[tag] = points._replace(
                steps=totals[order.searchsorted(points.steps, "right")]
            )


def to_zero_based(log: Log) -> None:
    """An episode that was logged once 1,000 env steps had been taken ended on step 999."""
    if log.axis == ENV_STEPS and not log.zero_based:
        for rows in filter(None, (log.episodes, log.superseded)):
            rows["step"] = (rows["step"] - 1).clip(0)
        log.zero_based = True
