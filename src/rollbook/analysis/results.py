"""What a comparison found, as plain data."""

from dataclasses import dataclass
from typing import NamedTuple

from rollbook.analysis.loading import Entry, Measure
from rollbook.analysis.statistics import Estimate
from rollbook.episodes.table import Array

ENOUGH_RUNS = 5


class Line(NamedTuple):
    x: Array
    y: Array


@dataclass(frozen=True)
class RunResult:
    run: Entry
    curve: Line
    covered: int  # The episodes, or logged means, behind the curve.
    final: Array  # The values of the final window's episodes, or the last logged mean.
    window: tuple[float, float]  # Where the first and the last of them ended.
    invalid: int
    early: bool
    early_until: float  # Up to here, only short episodes could have ended.
    stale: bool  # The final window was empty, so the last episode before it stands in.

    @property
    def score(self) -> float:
        return float(self.final.mean())

    @property
    def episodes(self) -> int:
        return 0 if self.run.smoothed else len(self.final)


@dataclass(frozen=True)
class GroupResult:
    """The repeats of one setting in one env."""

    label: str
    runs: list[RunResult]
    score: Estimate
    x: Array
    curve: Estimate

    @property
    def smoothed(self) -> bool:
        return self.runs[0].run.smoothed

    @property
    def episodes(self) -> int:
        return sum(run.episodes for run in self.runs)


@dataclass(frozen=True)
class EnvResult:
    name: str
    end: float  # Of the range that all its runs share.
    window: str  # Which episodes the final scores cover.
    groups: list[GroupResult]

    @property
    def runs(self) -> list[RunResult]:
        return [run for group in self.groups for run in group.runs]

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

    reference: dict[str, tuple[float, float]]  # By env, the scores that become 0 and 1.
    given: bool  # Whether the user gave them.
    runs: dict[str, int]
    iqm: dict[str, Estimate]
    thresholds: Array
    profiles: dict[str, Estimate]
    improvements: list[Improvement]


@dataclass(frozen=True, repr=False)
class Results:
    measure: Measure
    settings: dict[str, dict[str, str]]  # By group, every setting that differs within an env.
    envs: list[EnvResult]
    aggregate: Aggregate | None
    notes: list[str]

    @property
    def labels(self) -> list[str]:
        return list(self.settings)

    @property
    def runs(self) -> list[RunResult]:
        return [run for env in self.envs for run in env.runs]
