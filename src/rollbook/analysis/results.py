"""What a comparison found, as plain data. Tables, figures and the report only present it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rollbook.analysis.load import SLACK, Measure, RunInfo, RunSeries
from rollbook.analysis.statistics import Estimate
from rollbook.episodes.table import Array

ENOUGH_RUNS = 5


class Line(NamedTuple):
    x: Array
    y: Array


@dataclass(frozen=True)
class RunResult:
    series: RunSeries
    curve: Line  # As far as the run has come, which may be past the range that is scored.
    curve_end: float  # Where the curve's last slice ends.
    covered: int  # The episodes, or logged means, behind the curve.
    final: Array  # The values of the final window's episodes, or the last logged mean.
    window: tuple[float, float]  # Where the first and the last of them ended.
    latest: float  # The score at the run's own end.
    binary: bool  # Every value is 0 or 1, so a mean is a proportion.
    invalid: int
    early: bool
    early_until: float  # Up to here, only short episodes could have ended.
    stale: bool  # The final window was empty, so the last episode before it stands in.
    stopped: bool  # It finished before the range's end, and is scored where it stopped.

    @property
    def run(self) -> RunInfo:
        return self.series.run

    @property
    def score(self) -> float:
        return float(self.final.mean())

    @property
    def episodes(self) -> int:
        return 0 if self.series.smoothed else len(self.final)


class Unscored(NamedTuple):
    """An unfinished run that falls short of its group's range."""

    series: RunSeries
    so_far: RunResult | None  # At its own end. None if it has no episodes.


@dataclass(frozen=True)
class GroupResult:
    """The repeats of one setting in one panel. With no scored run, `score.value` is None."""

    label: str
    runs: list[RunResult]
    unscored: list[Unscored]
    end: float  # Of the range that is scored.
    behind: bool  # That is short of the panel's, so the score is not ranked against the others.
    score: Estimate
    x: Array
    curve: Estimate

    @property
    def smoothed(self) -> bool:
        return any(run.series.smoothed for run in self.runs)

    @property
    def episodes(self) -> int:
        return sum(run.episodes for run in self.runs)

    @property
    def goes_further(self) -> bool:
        """Whether some curve goes on past the range that is scored."""
        return any(run.curve_end * (1 - SLACK) > self.end for run in self.runs)

    @property
    def series(self) -> list[RunSeries]:
        """Of the scored runs, then of the others."""
        return [run.series for run in self.runs] + [each.series for each in self.unscored]

    @property
    def drawn(self) -> list[RunResult]:
        """Every run that has a curve."""
        return [*self.runs, *(each.so_far for each in self.unscored if each.so_far)]


class Panel(NamedTuple):
    """What one table or plot is of: an env, and for evaluations one curve in it."""

    name: str  # Unique in the comparison.
    env: str
    aliases: tuple[str, ...] = ()  # What the runs' configs call the env.
    eval_name: str | None = None
    mode: str | None = None
    policy: str | None = None


@dataclass(frozen=True)
class PanelResult:
    panel: Panel
    metric: str
    end: float  # Of the range that is scored.
    window: str  # Which episodes the final scores cover.
    groups: list[GroupResult]
    columns: dict[str, "PanelResult"] = field(default_factory=dict)  # The same for each column.

    @property
    def name(self) -> str:
        return self.panel.name

    @property
    def runs(self) -> list[RunResult]:
        return [run for group in self.groups for run in group.runs]

    @property
    def ranked(self) -> list[GroupResult]:
        """The groups whose scores are of the same range."""
        return [group for group in self.groups if group.runs and not group.behind]

    @property
    def goes_further(self) -> bool:
        return any(group.goes_further for group in self.ranked)

    @property
    def binary(self) -> bool:
        return all(run.binary for run in self.runs)

    @property
    def early_until(self) -> float:
        """0, unless the early episodes reach a curve's first point."""
        reaching = (run.early_until for run in self.runs if run.early_until >= run.curve.x[0])
        return max(reaching, default=0)


class Improvement(NamedTuple):
    first: str
    second: str
    probability: Estimate


@dataclass(frozen=True)
class Aggregate:
    """Normalised final scores, across envs."""

    reference: dict[str, tuple[float, float]]  # By panel, the scores that become 0 and 1.
    given: bool  # Whether the user gave them.
    groups: dict[str, list[GroupResult]]  # By label, the results in each of those panels.
    iqm: dict[str, Estimate]
    thresholds: Array
    profiles: dict[str, Estimate]
    improvements: list[Improvement]


@dataclass(frozen=True, repr=False)
class Results:
    measure: Measure
    settings: dict[str, dict[str, str]]  # By group, every setting that differs within an env.
    colours: dict[str, int]  # By group, its place in a palette.
    panels: list[PanelResult]
    aggregate: Aggregate | None
    left_out: dict[str, str]  # By run, why it is in no group.
    notes: list[str]

    @property
    def labels(self) -> list[str]:
        return list(self.settings)

    @property
    def runs(self) -> list[RunResult]:
        return [run for panel in self.panels for run in panel.runs]


def run_count(groups: Sequence[GroupResult]) -> int:
    """A run that is scored in several panels counts once."""
    return len({result.run for group in groups for result in group.runs})
