"""What a sink is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Episodes


class Iteration(NamedTuple):
    number: int
    step: int
    time: float
    summary: Summary
    lengths: Summary


class Evaluation(NamedTuple):
    step: int
    time: float
    episodes: Episodes
    curve: str = ""  # Its label, or empty for the first curve that the user did not name.


class Scalars(NamedTuple):
    """Logged numbers, as columns."""

    step: list[int]
    tag: list[str]
    value: list[float]
    iteration: list[int]
    time: list[float]


class Text(NamedTuple):
    step: int
    time: float
    tag: str
    text: str


class Media(NamedTuple):
    """An image, a histogram or the like. `metadata` is JSON text."""

    step: int
    time: float
    tag: str
    kind: str
    data: bytes
    metadata: str


class Update(NamedTuple):
    """Everything new in one commit. Times are seconds that the run has run."""

    step: int
    time: float
    episodes: Episodes
    evaluations: list[Evaluation]
    iterations: list[Iteration]
    scalars: Scalars
    texts: list[Text]
    media: Sequence[Media] = ()
    notes: Sequence[str] = ()  # All of the run's notes so far, not only the new ones.


class About(NamedTuple):
    path: Path
    started: float  # Unix time.
    config: dict[str, Any]
    id: str = ""
    attempt: int = 0
    step: int = 0  # Where a reopened run goes on from.
    time: float = 0.0
    locate: Callable[[], Path] | None = None

    @property
    def current_path(self) -> Path:
        """Where the folder is now, since it may be moved while the run is live."""
        return self.locate() if self.locate else self.path

    @property
    def title(self) -> str:
        return self.path.name + f" (attempt {self.attempt})" * (self.attempt > 0)


class Sink(ABC):
    """One that has `recall(update)` is first given the rows that a reopened run has kept.

    One that has `set_status(status)` is told how the run ended, just before `close`.
    One that takes long over an update shows that it is not stuck by raising its `progress`.
    """

    def open(self, about: About) -> None:  # noqa: B027 - Optional.
        """Called once, when the run's folder exists."""

    @abstractmethod
    def write(self, update: Update) -> None: ...

    def close(self) -> None:  # noqa: B027 - Optional.
        """Called once, after the last update."""


class FileSink(Sink):
    """One whose files are derived from the rows, so that `open` may start them afresh."""

    def recall(self, update: Update) -> None:
        self.write(update)
