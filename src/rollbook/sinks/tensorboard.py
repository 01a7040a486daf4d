"""A run's curves in TensorBoard."""

import itertools
import shlex
from collections.abc import Iterable
from pathlib import Path
from time import time as unix_time

import numpy as np

from rollbook.episodes.table import RESERVED_NAMES, Episodes, holds_text
from rollbook.sinks.events import as_records, labelled, opening_event, scalar_events, text_event
from rollbook.sinks.points import LENGTH_TAG, RETURN_TAG, Point, logged_points
from rollbook.sinks.update import About, FileSink, Update

POINTS_SERVED = 10_000_000
SHAPED_LABEL = (
    f"{RETURN_TAG} (shaped reward)",
    "These returns are of a shaped reward, not the raw score.",
)


def tensorboard_command(folder: Path) -> str:
    # Unless told otherwise, the server keeps a random 1,000 points per curve; 0 would keep none.
    return shlex.join(
        ["tensorboard", "--logdir", str(folder), "--samples_per_plugin", f"scalars={POINTS_SERVED}"]
    )


def remove_events(folder: Path) -> None:
    for file in folder.glob("events.out.tfevents.*.rollbook"):
        file.unlink()


class TensorBoardSink(FileSink):
    """A point per episode at the episode's own step, as the server keeps one point per step."""

    def open(self, about: About) -> None:
        folder, started = about.path / "tensorboard", about.started
        folder.mkdir(exist_ok=True)
        remove_events(folder)
        self._started = started
        self._last_steps: dict[str, int] = {}
        # A running server reads a file of a known name only from where it left off.
        self._file = (folder / f"events.out.tfevents.{unix_time():.6f}.rollbook").open("wb")
        self._named_shaped, self._last_episode = False, -1
        self._write([opening_event(started)])

    def write(self, update: Update) -> None:
        events = self._episode_events(update.episodes) + self._point_events(logged_points(update))
        for step, time, tag, text in update.texts:
            events.append(text_event(tag, step, self._started + time, text))
        self._write(events)

    def close(self) -> None:
        self._file.close()

    def _write(self, events: list[bytes]) -> None:
        self._file.write(as_records(events))
        self._file.flush()

    def _episode_events(self, episodes: Episodes) -> list[bytes]:
        if not len(episodes):
            return []
        # A lower step would wipe the points after it, so an episode that shows late moves on.
        order = np.arange(1, len(episodes) + 1)
        steps = (
            np.maximum.accumulate(np.maximum(episodes.steps - order, self._last_episode)) + order
        )
        self._last_episode, times = int(steps[-1]), self._started + episodes["time"]
        scores = np.column_stack([episodes.returns, episodes.lengths])
        events = scalar_events((RETURN_TAG, LENGTH_TAG), steps, times, scores)
        if len(bare := np.isnan(scores[:, 1]).nonzero()[0]):  # An imported log may lack lengths.
            returns = scalar_events((RETURN_TAG,), steps[bare], times[bare], scores[bare, :1])
            for index, event in zip(bare.tolist(), returns, strict=True):
                events[index] = event
        if episodes.context.shaped and not self._named_shaped:
            self._named_shaped, events[0] = True, labelled(events[0], *SHAPED_LABEL)
        for name, values in episodes.rows.items():
            if name not in RESERVED_NAMES and not holds_text(values):
                values, tag = values.astype(float), f"columns/{name}"
                kept = ~np.isnan(values)
                events += scalar_events((tag,), steps[kept], times[kept], values[kept, None])
        return events

    def _point_events(self, points: Iterable[Point]) -> list[bytes]:
        """In the order given, though points with the same tags are encoded together."""
        by_tags: dict[tuple[str, ...], tuple[list[int], list[float]]] = {}
        order = []
        for tags, alike in itertools.groupby(points, lambda point: tuple(point.values)):
            steps, numbers = by_tags.setdefault(tags, ([], []))
            last = max(map(self._last_steps.get, tags, itertools.repeat(-1)))
            for step, time, values in alike:
                # A second value at one step would hide the first, so it moves on by a step.
                last = step if step > last else last + 1
                steps.append(last)
                numbers.append(time)
                numbers += values.values()
                order.append(tags)
            self._last_steps.update(dict.fromkeys(tags, last))
        events = {}
        for tags, (steps, numbers) in by_tags.items():
            table = np.array(numbers, float).reshape(len(steps), -1)
            ticks, times = np.array(steps, np.int64), self._started + table[:, 0]
            events[tags] = iter(scalar_events(tags, ticks, times, table[:, 1:]))
        return [next(events[tags]) for tags in order]
