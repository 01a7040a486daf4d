"""What a sink is given."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Episodes


class Iteration(NamedTuple):
    number: int
    step: int
    time: float
    summary: Summary


class Evaluation(NamedTuple):
    step: int
    time: float
    episodes: Episodes


class Scalars(NamedTuple):
    """Logged numbers, as columns."""

    step: list[int]
    tag: list[str]
    value: list[float]
    iteration: list[int]
    time: list[float]


class Update(NamedTuple):
    """Everything new in one commit. Times are seconds since the run started."""

    step: int
    time: float
    episodes: Episodes
    evaluations: list[Evaluation]
    iterations: list[Iteration]
    scalars: Scalars


class Sink(Protocol):
    def write(self, update: Update) -> None: ...

    def close(self) -> None: ...


def summary_points(prefix: str, summary: Summary) -> Iterator[tuple[str, float]]:
    """A summary as tagged numbers. With no episodes there is no mean, least of all a zero."""
    name = f"{prefix}/shaped_return" if summary.shaped else f"{prefix}/return"
    for statistic in ("mean", "std", "min", "max") if summary.count else ():
        yield f"{name}_{statistic}", getattr(summary, statistic)
    if summary.count:
        yield f"{prefix}/episodes", summary.count
    if summary.invalid:
        yield f"{prefix}/invalid_episodes", summary.invalid
