"""What a reader finds in a log."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollbook.episodes.table import Array, Rows
from rollbook.sinks.update import Text

LARGEST_STEP = 2**53


class Points(NamedTuple):
    """One tag's values. Times are Unix times, or NaN."""

    steps: Array
    times: Array
    values: Array

    def take(self, index: Array | slice) -> "Points":
        return Points(*(column[index] for column in self))


@dataclass
class Log:
    """One run as another trainer logged it.

    `episodes` has `episode_return` and `length` (0 where unknown, which is stored as null), and
    those other columns that the log gives. Its `step` holds ticks, which may be shared or out of
    order, and its `time` is counted from `origin`.
    """

    format: str
    read_from: dict[str, str] = field(default_factory=dict)
    episodes: Rows | None = None
    superseded: Rows | None = None
    curve: str | None = None
    scalars: dict[str, Points] = field(default_factory=dict)
    texts: list[Text] = field(default_factory=list)  # With Unix times.
    config: dict[str, Any] = field(default_factory=dict)
    origin: float | None = None  # Unix time.
    clock: int = 0  # The last step that the log mentions.
    num_envs: int | None = None
    exact_steps: bool = False
    hidden: int = 0
    notes: list[str] = field(default_factory=list)
