"""Progress in the terminal: a live display, or plain lines when piped."""

import sys
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollbook.episodes.summary import Summary
from rollbook.sinks.chart import ReturnChart
from rollbook.sinks.points import IterationColumns, column_means
from rollbook.sinks.update import About, Sink, Update
from rollbook.text import printable

LINE_SECONDS = 5.0
SPEED_WINDOW = 20  # Commits, so about ten seconds.


class TerminalSink(Sink):
    def __init__(self, title: str, total_steps: int | None = None, file: TextIO | None = None):
        self._title = printable(title)
        self._total = total_steps
        self._file = file or sys.stdout
        self._chart = ReturnChart(total_steps or 1)
        self._recent: deque[tuple[int, float]] = deque([(0, 0.0)], maxlen=SPEED_WINDOW)
        self._window = "return", Summary()
        self._columns, self._means = IterationColumns(), dict[str, float]()
        self._evaluations: dict[str, str] = {}  # The newest of each curve.
        self._printed = (0, -LINE_SECONDS)
        self._live: Live | None = None

    def open(self, about: About) -> None:
        self._recent[0] = about.step, about.time
        self._printed = about.step, about.time - LINE_SECONDS

    def recall(self, update: Update) -> None:
        self._take_window(update)
        self._chart.add(update.episodes)

    def write(self, update: Update) -> None:
        if update.step > self._recent[-1][0]:
            self._recent.append((update.step, update.time))
        self._take_window(update)
        for evaluation in update.evaluations:
            name, episodes = (
                printable(f"evaluation {evaluation.curve}".strip()),
                evaluation.episodes,
            )
            summary = episodes.summary()
            means = _means_text({} if summary.cut else column_means(episodes))
            self._evaluations[name] = f"{summary} at step {evaluation.step:,}{means}"
            if not self._file.isatty():
                self._print(f"{name}: {self._evaluations[name]}")
        if self._file.isatty():
            self._chart.add(update.episodes)
            self._live = self._live or Live(console=Console(file=self._file), auto_refresh=False)
            self._live.start()
            self._live.update(self._display(), refresh=True)
        elif update.time - self._printed[1] >= LINE_SECONDS:
            self._print_progress()

    def close(self) -> None:
        if self._live:
            self._live.stop()
        else:
            self._print_progress()

    def _take_window(self, update: Update) -> None:
        """Show the newest iteration that ended an episode, or the whole run if none are marked."""
        name, summary = self._window
        iterations = zip(update.iterations, self._columns.add(update), strict=True)
        if ended := [
            pair for pair in iterations if pair[0].summary.count or pair[0].summary.invalid
        ]:
            newest, self._means = ended[-1]
            self._window = f"iteration {newest.number:,}", newest.summary
        elif name == "return":
            self._window = name, summary + update.episodes.summary()
            self._means = self._columns.so_far()

    def _window_text(self) -> str:
        return f"{self._window[1]}{_means_text(self._means)}"

    def _progress(self) -> str:
        step = self._recent[-1][0]
        # Start-up is left out of the speed as soon as there is a later mark to measure from.
        start, since = self._recent[1 if len(self._recent) > 2 else 0]
        speed = (step - start) / max(self._recent[-1][1] - since, 1e-9)
        if not self._total:
            return f"step {step:,}  {speed:,.0f} steps/s"
        left = timedelta(seconds=round(max(0, self._total - step) / speed)) if speed else "?"
        return f"step {step:,}/{self._total:,}  {speed:,.0f} steps/s  {left} left"

    def _print_progress(self) -> None:
        if self._recent[-1][0] > self._printed[0]:
            self._printed = self._recent[-1]
            self._print(f"{self._progress()}  {self._window[0]}: {self._window_text()}")

    def _print(self, line: str) -> None:
        print(line, file=self._file, flush=True)

    def _display(self) -> RenderableType:
        rows = Table.grid(padding=(0, 2))
        rows.add_row(Text(self._window[0], "dim"), Text(self._window_text()))
        for name, text in self._evaluations.items():
            rows.add_row(Text(name, "dim"), Text(text))
        parts: list[RenderableType] = [Text(self._title, "bold")]
        if self._total:
            parts.append(Group(ProgressBar(self._total, self._recent[-1][0], width=56), Text()))
        curve = Text("\n".join(self._chart.lines()), "cyan", no_wrap=True)
        return Group(*parts, Text(self._progress()), rows, curve)


def _means_text(means: Mapping[str, float]) -> str:
    return "".join(f"  {printable(name)} {mean:.4g}" for name, mean in means.items())
