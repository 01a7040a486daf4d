"""Statistics that weigh each episode once and merge without loss."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Per clock: (tick, episodes open at that tick). Keyed, so that merging two parts of one run does
# not count its open episodes twice while merging two runs adds them.
OpenCounts = Mapping[str, tuple[int, int]]


def merge_open(first: OpenCounts, second: OpenCounts) -> OpenCounts:
    later = {key: max(value, first.get(key, value)) for key, value in second.items()}
    return {**first, **later}


def statistics(values: NDArray[np.float64], edges: NDArray[np.intp]) -> list[tuple[Any, ...]]:
    """(count, mean, std, min, max) of the finite values between each pair of edges."""
    counts = np.diff(edges)
    filled = np.flatnonzero(counts)
    found: list[tuple[Any, ...]] = [(0, None, None, None, None)] * len(counts)
    if len(filled):
        starts, sizes = edges[filled], counts[filled]
        means = np.add.reduceat(values, starts) / sizes
        squares = values - means.repeat(sizes)
        squares *= squares
        stds = np.sqrt(np.add.reduceat(squares, starts) / sizes)
        ranges = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        columns = (each.tolist() for each in (filled, sizes, means, stds, *ranges))
        for index, *row in zip(*columns, strict=True):
            found[index] = tuple(row)
    return found


@dataclass(frozen=True, repr=False)
class Summary:
    """Count, mean, population deviation and range. With no episodes, all but `count` are None.

    `invalid` counts episodes left out for having no finite value, and `cut` those left out for
    having no end. `early` means that some env had not yet finished an episode, so short ones are
    over-represented. `shaped` means that wrappers changed the env's own rewards or games.
    """

    count: int = 0
    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    invalid: int = 0
    early: bool = False
    shaped: bool = False
    open_counts: OpenCounts = field(default_factory=dict, compare=False)
    cut: int = 0

    @property
    def open(self) -> int:
        """Episodes that were still running when the table was taken."""
        return sum(count for _, count in self.open_counts.values())

    def __add__(self, other: Summary) -> Summary:
        if not isinstance(other, Summary):
            return NotImplemented
        parts: list[Any] = [part for part in (self, other) if part.count]
        context: dict[str, Any] = {
            "invalid": self.invalid + other.invalid,
            "cut": self.cut + other.cut,
            "early": bool(parts) and all(part.early for part in parts),
            "shaped": self.shaped or other.shaped,
            "open_counts": merge_open(self.open_counts, other.open_counts),
        }
        if not parts:
            return Summary(**context)
        a, b = parts[0], parts[-1]
        if len(parts) == 1:
            return Summary(a.count, a.mean, a.std, a.min, a.max, **context)
        count = a.count + b.count
        share, gap = b.count / count, b.mean - a.mean
        variance = (1 - share) * a.std * a.std + share * b.std * b.std
        std = math.sqrt(variance + share * (1 - share) * gap * gap)
        low, high = min(a.min, b.min), max(a.max, b.max)
        return Summary(count, a.mean + share * gap, std, low, high, **context)

    def __radd__(self, other: int) -> Summary:
        """Lets `sum(summaries)` work."""
        return self if other == 0 else NotImplemented

    def to_dict(self) -> dict[str, Any]:
        names = ("count", "mean", "std", "min", "max", "invalid", "cut", "open", "early", "shaped")
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        text = "no episodes"
        if self.count:
            text = f"{self.mean:.6g} ± {self.std:.3g} over {self.count:,} episode"
            text += "s" * (self.count > 1)
        notes = [
            f"{self.open:,} open" if self.open else "",
            f"{self.cut:,} cut" if self.cut else "",
            f"{self.invalid:,} invalid" if self.invalid else "",
            "early" if self.early else "",
            "shaped reward" if self.shaped else "",
        ]
        return f"{text} ({', '.join(filter(None, notes))})" if any(notes) else text

    def __repr__(self) -> str:
        return f"Summary({', '.join(f'{k}={v!r}' for k, v in self.to_dict().items())})"
