"""A learning curve small enough for a terminal."""

from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Episodes

BARS = " ▁▂▃▄▅▆▇█"


class ReturnChart:
    """Exact mean returns over equal ranges of steps, which double when the run outgrows them."""

    def __init__(self, total_steps: int, width: int = 48):
        self._bins = [Summary()] * (width + width % 2)
        self._span = max(1, -(-total_steps // len(self._bins)))

    def add(self, episodes: Episodes) -> None:
        if not len(episodes):
            return
        width = len(self._bins)
        while episodes.steps[-1] >= self._span * width:
            merged = [a + b for a, b in zip(self._bins[::2], self._bins[1::2], strict=True)]
            self._bins, self._span = merged + [Summary()] * len(merged), self._span * 2
        parts = episodes.summaries(range(self._span, self._span * width, self._span))
        self._bins = [a + b if b.count else a for a, b in zip(self._bins, parts, strict=True)]

    def lines(self, height: int = 4) -> list[str]:
        """Rows of bars, top first, labelled with the range. Where no episode ended is blank."""
        means = [each.mean for each in self._bins]
        known = [mean for mean in means if mean is not None]
        if not known:
            return []
        low, high, top = min(known), max(known), 8 * height - 1
        spread = high - low or 1
        levels = [0 if mean is None else 1 + round(top * ((mean - low) / spread)) for mean in means]
        labels = {height - 1: f"{high:.5g}", 0: f"{low:.5g}"}
        margin = max(map(len, labels.values()))
        return [
            f"{labels.get(row, ''):>{margin}} │"
            + "".join(BARS[min(8, max(0, level - 8 * row))] for level in levels)
            for row in reversed(range(height))
        ]
