"""Reading one column of one run."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbook.analysis.configs import BUDGET_KEYS, flattened, origin_of, shown
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.runs.manifest import attempts
from rollbook.runs.moving import config_as_moved
from rollbook.runs.read import RunData, Series, read
from rollbook.runs.tables import to_rows

RETURN = "episode_return"
# Ends that differ by less than this share of the range, as by a last rollout, are the same end.
SLACK = 0.02


@dataclass(frozen=True)
class Measure:
    """What is compared, and along which axis."""

    metric: str = RETURN
    evaluations: bool = False
    x: str = "steps"
    last: int | None = None
    counts_episodes: bool = False  # The runs have row numbers in place of steps.

    @property
    def axis(self) -> str:
        return "episodes" if self.counts_episodes else self.x

    @property
    def name(self) -> str:
        return "return" if self.metric == RETURN else shown(self.metric)

    @property
    def episodes(self) -> str:
        return f"{'evaluation' if self.evaluations else 'training'} episodes"

    def place(self, x: float) -> str:
        return f"{self.axis[:-1]} {x:,.0f}" if self.x == "steps" else f"{x:,.1f} s"

    def span(self, start: float, stop: float) -> str:
        if self.x == "steps":
            return f"{self.axis} {start:,.0f} to {stop:,.0f}"
        return f"{start:,.1f} to {stop:,.1f} s"


@dataclass(frozen=True, eq=False)
class Entry:
    """A run, less its rows. They are read again when needed, so one run is in memory at a time."""

    name: str
    path: Path
    config: dict[str, Any]  # Flattened.
    status: str
    count: int
    end: float
    shaped: bool
    smoothed: bool
    approximate: bool
    modes: frozenset[str]
    counts_episodes: bool
    extended: bool
    cut: int  # Episodes that were left out for having no end, but for those open at the run's end.
    notes: tuple[str, ...]


class Samples(NamedTuple):
    """Finite values in order of x, and where the episodes without one ended."""

    x: Array
    values: Array
    invalid: Array
    early: int  # How many of the first values came while only short episodes could have ended.


class UnusableError(InputError):
    """This run has nothing to compare, though others may."""


def survey(name: str, path: Path, measure: Measure) -> Entry:
    data = read(path)
    origin, x = origin_of(data.config), samples(data, measure).x
    end, modes = x[-1].item(), []
    if measure.evaluations:
        modes = data.table("evaluations", columns=["mode"])["mode"].unique().drop_null().to_pylist()
    elif measure.x == "steps" and not origin.curve:
        end = max(end + 1, data.state.step)
    shaped = data.state.evaluations_shaped if measure.evaluations else data.state.shaped
    return Entry(
        name,
        path,
        flattened(config_as_moved(data.config, path, loading=False)),
        data.status,
        len(x),
        end,
        shaped=shaped and measure.metric == RETURN,
        smoothed=bool(origin.curve) and not measure.evaluations,
        approximate=origin.approximate_steps and measure.x == "steps" and not data.counts_episodes,
        modes=frozenset(map(shown, modes)),
        counts_episodes=data.counts_episodes and measure.x == "steps",
        extended=_was_extended(data),
        cut=_cut_short(data, measure),
        notes=tuple(map(shown, data.state.notes)),
    )


def _cut_short(data: RunData, measure: Measure) -> int:
    steps = _excluded(data, measure, "cut", "step")
    last_row = data.state.step - sum(each.num_envs for each in data.state.sources)
    return len(steps) if measure.evaluations else int((steps < last_row).sum())


def _was_extended(data: RunData) -> bool:
    """Whether some attempt went on from a checkpoint towards another budget."""
    for before, after in itertools.pairwise(attempts(data.manifest)):
        old, new = before.get("config", {}), after.get("config", {})
        changed = any(key in old and key in new and old[key] != new[key] for key in BUDGET_KEYS)
        if changed and any(position["step"] for position in after["positions"].values()):
            return True
    return False


def samples(data: RunData, measure: Measure) -> Samples:
    axis, tag = "step" if measure.x == "steps" else "time", origin_of(data.config).curve
    if tag and not measure.evaluations:
        if measure.metric != RETURN:
            raise UnusableError("only smoothed mean returns were logged")
        (x, values), invalid = smoothed_means(data, tag, axis), np.empty(0)
        steps = np.empty(0)
    else:
        table = "evaluations" if measure.evaluations else "episodes"
        rows = to_rows(data.table(table, columns=list({"step", axis})))
        x, steps = rows[axis], rows["step"]
        values, invalid = (
            _numbers(data, table, measure.metric),
            _excluded(data, measure, "invalid", axis),
        )
        if measure.evaluations:  # If one episode never ended, the others are the short ones.
            numbers = data.table(table, columns=["evaluation"])["evaluation"].to_numpy()
            whole = ~np.isin(numbers, _excluded(data, measure, "cut", "evaluation"))
            x, steps, values = x[whole], steps[whole], values[whole]
    if not len(x):
        raise UnusableError(f"no {measure.episodes}")
    if np.isnan(x).any():
        raise UnusableError("no wall times")
    if not (finite := np.isfinite(values)).all():
        invalid, x, values = np.append(invalid, x[~finite]), x[finite], values[finite]
        steps = steps[finite]
    if not len(x):
        raise UnusableError(f"no {measure.episodes} with a finite {measure.name}")
    if (x[1:] < x[:-1]).any():
        order = x.argsort(kind="stable")
        x, values = x[order], values[order]
    early = 0 if measure.evaluations else int((steps < data.state.early_until).sum())
    return Samples(x, values, invalid, early)


def smoothed_means(data: RunData, tag: str, axis: str = "step") -> Series:
    """The finite means of a log that held no episodes, in order of the axis."""
    rows = to_rows(data.table("scalars", columns=["tag", "value", axis]))
    chosen = np.flatnonzero((rows["tag"] == tag) & np.isfinite(rows["value"]))
    chosen = chosen[rows[axis][chosen].argsort(kind="stable")]
    return Series(rows[axis][chosen], rows["value"][chosen])


def _numbers(data: RunData, table: str, metric: str) -> Array:
    if unseen := data.state.unseen_columns.get(metric):
        raise UnusableError(shown(f"column {metric!r} has no value: {unseen.why}"))
    try:
        column = data.table(table, columns=[metric])[metric]
    except InputError as error:
        raise UnusableError(shown(str(error))) from None
    if column.type == pa.string():
        raise InputError(f"column {metric!r} holds text, and the metric must be a number")
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())


def _excluded(data: RunData, measure: Measure, reason: str, column: str) -> Array:
    rows = to_rows(data.table("excluded", columns=[column, "reason", "evaluation"]))
    ours = np.isnan(rows["evaluation"]) != measure.evaluations
    return np.asarray(rows[column][ours & (rows["reason"] == reason)])
