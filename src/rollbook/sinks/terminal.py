"""Progress in the terminal: a live display, or plain lines when piped."""

import sys
from collections import deque
from datetime import timedelta
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollbook.episodes.summary import Summary
from rollbook.sinks.curve import Curve
from rollbook.sinks.update import About, Sink, Update
from rollbook.text import printable

LINE_SECONDS = 5.0
SPEED_WINDOW = 20  # Commits, so about ten seconds.


class TerminalSink(Sink):
    def __init__(self, title: str, total_steps: int | None = None, file: TextIO | None = None):
        self._title = printable(title)
        self._total = total_steps
        self._file = file or sys.stdout
        self._curve = Curve(total_steps or 1)
        self._recent: deque[tuple[int, float]] = deque([(0, 0.0)], maxlen=SPEED_WINDOW)
        self._window = "return", Summary()
        self._evaluation = ""
        self._printed = (0, -LINE_SECONDS)
        self._live: Live | None = None

    def open(self, about: About) -> None:
        self._recent[0] = about.step, about.time
        self._printed = about.step, about.time - LINE_SECONDS

    def recall(self, update: Update) -> None:
        self._take_window(update)
        self._curve.add(update.episodes)

    def write(self, update: Update) -> None:
        if update.step > self._recent[-1][0]:
            self._recent.append((update.step, update.time))
        self._take_window(update)
        for evaluation in update.evaluations:
            self._evaluation = f"{evaluation.episodes.summary()} at step {evaluation.step:,}"
            if not self._file.isatty():
                self._print(f"evaluation: {self._evaluation}")
        if self._file.isatty():
            self._curve.add(update.episodes)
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
        ended = [each for each in update.iterations if each.summary.count or each.summary.invalid]
        if ended:
            self._window = f"iteration {ended[-1].number:,}", ended[-1].summary
        elif name == "return":
            self._window = name, summary + update.episodes.summary()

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
            self._print(f"{self._progress()}  {self._window[0]}: {self._window[1]}")

    def _print(self, line: str) -> None:
        print(line, file=self._file, flush=True)

    def _display(self) -> RenderableType:
        rows = Table.grid(padding=(0, 2))
        rows.add_row(Text(self._window[0], "dim"), Text(str(self._window[1])))
        if self._evaluation:
            rows.add_row(Text("evaluation", "dim"), Text(self._evaluation))
        parts: list[RenderableType] = [Text(self._title, "bold")]
        if self._total:
            parts.append(Group(ProgressBar(self._total, self._recent[-1][0], width=56), Text()))
        curve = Text("\n".join(self._curve.lines()), "cyan", no_wrap=True)
        return Group(*parts, Text(self._progress()), rows, curve)
