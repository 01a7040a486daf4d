"""Finding runs, and reading what each is of and the values that are to be compared."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollbook.envs.identity import EnvIdentity
from rollbook.episodes.agents import AGENTS
from rollbook.episodes.table import RESERVED_NAMES, Array, Episodes, holds_text
from rollbook.errors import InputError, NoRunError, unknown
from rollbook.runs.evaluations import Curve, curves
from rollbook.runs.folder import PathLike, RunFolder
from rollbook.runs.identity import BUDGET_KEYS, Identity, as_text, flattened, shown
from rollbook.runs.manifest import ENV_STEPS, world_size_of
from rollbook.runs.moving import config_as_moved
from rollbook.runs.ranks import RANK_SCHEMA
from rollbook.runs.read import RunData, Series, read
from rollbook.runs.tables import to_rows

RETURN = "episode_return"
# Ends that differ by less than this share of the range, as by a last rollout, are the same end.
SLACK = 0.02
# Values past this many are read a second time, so that memory does not grow with the runs.
MAX_KEPT_VALUES = 4_000_000


@dataclass(frozen=True)
class Measure:
    """What is compared, and along which axis."""

    metric: str = RETURN
    columns: bool = False  # Whether the user's columns are compared beside the metric.
    evaluations: bool = False
    x: str = "steps"
    last: int | None = None
    counts: str = ENV_STEPS  # What the runs' steps count.

    @property
    def axis(self) -> str:
        return self.x if self.counts == ENV_STEPS else shown(self.counts)

    @property
    def name(self) -> str:
        return metric_label(self.metric)

    @property
    def episodes(self) -> str:
        return f"{'evaluation' if self.evaluations else 'training'} episodes"

    def place(self, x: float) -> str:
        return f"{self.axis.removesuffix('s')} {x:,.0f}" if self.x == "steps" else f"{x:,.1f} s"

    def span(self, start: float, stop: float) -> str:
        if self.x == "steps":
            return f"{self.axis} {start:,.0f} to {stop:,.0f}"
        return f"{start:,.1f} to {stop:,.1f} s"


def metric_label(metric: str) -> str:
    return "return" if metric == RETURN else shown(metric)


class Origin(NamedTuple):
    """Where an imported log was, and what it lacked. Other runs have the defaults."""

    source: str | None = None
    format: str | None = None
    approximate_steps: bool = False
    curve: str | None = None  # The scalar tag of the smoothed means that stand in for episodes.


def origin_of(config: Mapping[str, Any]) -> Origin:
    imported = config.get("imported")
    if not isinstance(imported, Mapping):
        return Origin()
    source, kind = (as_text(imported.get(key)) for key in ("source", "format"))
    return Origin(source, kind, bool(imported.get("approximate_steps")), imported.get("curve"))


@dataclass(frozen=True, eq=False)
class RunInfo:
    """A run, less its rows."""

    name: str
    path: Path
    identity: Identity
    config: dict[str, Any]  # Flattened, with the seed and all else that the identity leaves out.
    origin: Origin
    is_ours: bool  # Rollbook trained it, so its config holds all that went into its env.
    status: str
    step: int
    axis: str
    extended: bool
    notes: tuple[str, ...]

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def under_budget(self) -> bool:
        """Whether it has taken fewer steps than its own config asked for."""
        budgets = (self.config.get(key) for key in BUDGET_KEYS if self.axis == ENV_STEPS)
        return any(isinstance(n, int | float) and self.step < n * (1 - SLACK) for n in budgets)


class Samples(NamedTuple):
    """Finite values in order of x, and where the episodes without one ended."""

    x: Array
    values: Array
    invalid: Array
    early: int  # How many of the first values came while only short episodes could have ended.


@dataclass(frozen=True, eq=False)
class RunSeries:
    """A run's training episodes, or one of its evaluation curves. It may have no values yet."""

    run: RunInfo
    curve: Curve | None = None
    envs: tuple[EnvIdentity, ...] = ()  # Those that the episodes were played in, if known.
    count: int = 0
    end: float = 0
    shaped: bool = False
    smoothed: bool = False
    cut: int = 0  # Episodes left out for having no end, but for those open at the run's end.
    kept: dict[str, Samples] | None = None

    def samples(self, measure: Measure) -> dict[str, Samples]:
        """By column, starting with the metric."""
        if self.kept is not None:
            return self.kept
        data = read(self.run.path)
        if self.curve is None:
            return _training_samples(data, _training_episodes(data, measure), measure)
        found = {curve.label: episodes for curve, episodes in curves(data).items()}
        if self.curve.label not in found:
            raise InputError(f"{self.run.name} changed while it was read; compare it again")
        return _samples(data, found[self.curve.label], measure)


class Loaded(NamedTuple):
    runs: list[RunInfo]
    series: list[RunSeries]
    unusable: dict[RunInfo, str]  # Why each of these has no series.


class UnusableError(InputError):
    """This run has nothing to compare, though others may."""


def find_runs(paths: Iterable[PathLike]) -> dict[str, Path]:
    """Each run at or below the paths, once, by a name that tells it from the others."""
    found: dict[Path, Path] = {}
    for path in paths:
        root = Path(os.path.normpath(RunFolder(path).path))
        if not (runs := list(_runs_below(root))):
            why = "there is no run.json in it or below it" if root.is_dir() else "it is no folder"
            raise NoRunError(f"{root} holds no run: {why}")
        for run in runs:
            found.setdefault(run.resolve(), run)
    if not found:
        raise InputError("name at least one run, or a folder of runs")
    return dict(zip(_short_names(list(found.values())), found.values(), strict=True))


def _short_names(runs: Sequence[Path]) -> list[str]:
    """From below the folder that they share. With none, as little of each path as will do."""
    shared = len(os.path.commonprefix([run.parent.parts for run in runs]))  # noqa: RUF071
    starts = [shared] if shared > 1 else range(-2, -max(len(run.parts) for run in runs) - 1, -1)
    for start in starts:
        names = [shown(Path(*run.parts[start:]).as_posix()) for run in runs]
        if len(set(names)) == len(names):
            break
    return names


def _runs_below(root: Path) -> Iterator[Path]:
    seen = set()
    for name, inside, _ in os.walk(root, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:  # Links may lead in a circle.
            inside.clear()
        elif RunFolder(folder).manifest.is_file():
            inside.clear()
            yield folder
        seen.add(folder.resolve())
        inside[:] = sorted(each for each in inside if not each.startswith("."))


def load(paths: Mapping[str, Path], measure: Measure) -> Loaded:
    loaded, room = Loaded([], [], {}), MAX_KEPT_VALUES
    for name, path in paths.items():
        data = read(path)
        loaded.runs.append(run := _run_info(name, data))
        try:
            if measure.evaluations:
                own = _evaluation_series(run, data, measure)
            else:
                own = [_training_series(run, data, measure)]
        except UnusableError as error:
            loaded.unusable[run] = shown(str(error))
            continue
        for series in own:
            room -= series.count * len(series.kept or ())
            loaded.series.append(series if room >= 0 else replace(series, kept=None))
    return loaded


def _run_info(name: str, data: RunData) -> RunInfo:
    return RunInfo(
        name,
        data.path,
        data.identity,
        flattened(config_as_moved(data.config, data.path, loading=False)),
        origin_of(data.config),
        "env_literals" in data.config,
        data.status,
        data.state.step,
        data.axis,
        _was_extended(data),
        tuple(map(shown, data.state.notes)),
    )


def _was_extended(data: RunData) -> bool:
    """Whether some attempt went on from a checkpoint towards another budget."""
    for before, after in itertools.pairwise(data.manifest["attempts"]):
        old, new = before.get("config") or {}, after.get("config") or {}
        changed = any(key in old and key in new and old[key] != new[key] for key in BUDGET_KEYS)
        if changed and any(position["step"] for position in after["positions"].values()):
            return True
    return False


def _training_series(run: RunInfo, data: RunData, measure: Measure) -> RunSeries:
    episodes = _training_episodes(data, measure)
    samples = _training_samples(data, episodes, measure)
    x, smoothed = samples[measure.metric].x, bool(run.origin.curve)
    end = x[-1].item()
    if measure.x == "steps" and not smoothed:
        end = max(end + 1, run.step)
    last_row = run.step - sum(each.num_envs for each in data.state.sources)
    cut = int((episodes.excluded.where(reason="cut").steps < last_row).sum())
    shaped = data.state.shaped and measure.metric == RETURN
    return RunSeries(run, None, run.identity.envs, len(x), end, shaped, smoothed, cut, samples)


def _evaluation_series(run: RunInfo, data: RunData, measure: Measure) -> list[RunSeries]:
    series, problem = [], UnusableError(f"no {measure.episodes}")
    for curve, episodes in curves(data).items():
        try:
            samples = _samples(data, episodes, measure)
        except UnusableError as error:
            problem = error
            continue
        x, cut = samples[measure.metric].x, len(episodes.excluded.where(reason="cut"))
        envs = tuple(data.envs[digest] for digest in curve.envs if digest in data.envs)
        shaped = episodes.context.shaped and measure.metric == RETURN
        series.append(
            RunSeries(run, curve, envs, len(x), x[-1].item(), shaped, False, cut, samples)
        )
    if not series:
        raise problem
    return series


def bookkeeping_columns(data: RunData) -> list[str]:
    """The columns of the training episodes that no summary or curve needs."""
    # With one writer, a column named rank is the user's.
    ranks = RANK_SCHEMA.names if world_size_of(data.manifest) > 1 else []
    return ["episode", "env", "end", "time", "attempt", "iteration", *ranks]


def numeric_columns(data: RunData, episodes: Episodes) -> list[str]:
    """The user's columns that have a mean."""
    others = {*RESERVED_NAMES, *bookkeeping_columns(data), *data.state.unseen_columns}
    return [name for name in episodes.columns if not (name in others or holds_text(episodes[name]))]


def whole_evaluations(episodes: Episodes) -> Episodes:
    """If one episode of an evaluation never ended, the others are the short ones."""
    cut = episodes.excluded.where(reason="cut").steps
    return episodes[~np.isin(episodes.steps, cut)] if len(cut) else episodes


def smoothed_means(data: RunData, tag: str, axis: str = "step") -> Series:
    """The finite means of a log that held no episodes, in order of the axis."""
    rows = to_rows(data.table("scalars", columns=["tag", "value", axis]))
    chosen = np.flatnonzero((rows["tag"] == tag) & np.isfinite(rows["value"]))
    chosen = chosen[rows[axis][chosen].argsort(kind="stable")]
    return Series(rows[axis][chosen], rows["value"][chosen])


def _training_episodes(data: RunData, measure: Measure) -> Episodes:
    unused = {*bookkeeping_columns(data), "length"}
    return data.episodes_without(unused - {measure.metric, measure.x})


def _training_samples(data: RunData, episodes: Episodes, measure: Measure) -> dict[str, Samples]:
    if not (tag := origin_of(data.config).curve):
        return _samples(data, episodes, measure)
    if measure.metric != RETURN:
        raise UnusableError("only smoothed mean returns were logged")
    x, values = smoothed_means(data, tag, "step" if measure.x == "steps" else "time")
    _check_axis(x, measure)
    return {RETURN: Samples(x, values, np.empty(0), 0)}


def _samples(data: RunData, episodes: Episodes, measure: Measure) -> dict[str, Samples]:
    axis, metric = "step" if measure.x == "steps" else "time", measure.metric
    if unseen := data.state.unseen_columns.get(metric):
        raise UnusableError(f"column {metric!r} has no value: {unseen.why}")
    invalid = episodes.excluded.where(reason="invalid")[axis]
    episodes = whole_evaluations(episodes) if measure.evaluations else episodes
    x, steps = np.asarray(episodes[axis]), episodes.steps
    _check_axis(x, measure)
    if metric not in episodes.rows:
        known = dict.fromkeys([RETURN, "length", *episodes.columns])
        raise UnusableError(str(unknown("column", metric, known)))
    if metric == AGENTS or holds_text(episodes[metric]):
        raise InputError(f"column {metric!r} holds text, and the metric must be a number")
    if measure.evaluations:  # The parts of one evaluation, as from several ranks, are one point.
        x = x[steps.searchsorted(steps, side="right") - 1]
    order = x.argsort(kind="stable") if (x[1:] < x[:-1]).any() else slice(None)
    x, steps, found = x[order], steps[order], {}
    early = steps < (0 if measure.evaluations else data.state.early_until)
    for name in [metric, *(numeric_columns(data, episodes) if measure.columns else ())]:
        values = np.asarray(episodes[name], np.float64)[order]
        if (finite := np.isfinite(values)).all():
            found[name] = Samples(x, values, invalid, int(early.sum()))
        elif finite.any():
            missing = np.append(invalid, x[~finite])
            found[name] = Samples(x[finite], values[finite], missing, int(early[finite].sum()))
    if metric not in found:
        raise UnusableError(f"no {measure.episodes} with a finite {measure.name}")
    return found


def _check_axis(x: Array, measure: Measure) -> None:
    if not len(x):
        raise UnusableError(f"no {measure.episodes}")
    if np.isnan(x).any():
        raise UnusableError("no wall times")
