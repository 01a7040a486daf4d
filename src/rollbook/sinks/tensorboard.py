"""A run's curves in TensorBoard."""

import itertools
import shlex
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from rollbook.episodes.table import Episodes
from rollbook.sinks.events import (
    EVENT_FILES,
    as_records,
    labelled,
    new_event_file,
    opening_event,
    scalar_events,
    text_event,
)
from rollbook.sinks.media_events import EMBEDDINGS, MediaEvents
from rollbook.sinks.points import LENGTH_TAG, NOTES_TAG, RETURN_TAG, Point, Points, numeric_columns
from rollbook.sinks.update import About, FileSink, Text, Update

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
    """Remove the files that Rollbook derived. Those of another writer stay."""
    shutil.rmtree(folder / EMBEDDINGS, ignore_errors=True)
    for file in [*folder.glob(EVENT_FILES), *folder.glob(f"*/{EVENT_FILES}")]:
        file.unlink()
        if file.parent != folder:
            with suppress(OSError):
                file.parent.rmdir()


class TensorBoardSink(FileSink):
    """A point per episode at the episode's own step, as the server keeps one point per step."""

    def open(self, about: About) -> None:
        def folder() -> Path:
            return about.current_path / "tensorboard"

        remove_events(folder())
        self._started = about.started
        self._points, self._media_events = Points(), MediaEvents(folder, about.started)
        self._last_steps: dict[str, int] = {}
        self._notes: tuple[str, ...] = ()
        self._file = new_event_file(folder())
        self._named_shaped, self._last_episode = False, -1
        self._write([opening_event(about.started)])

    def write(self, update: Update) -> None:
        events = self._episode_events(update.episodes) + self._point_events(self._points(update))
        texts = list(update.texts)
        if update.notes and tuple(update.notes) != self._notes:
            self._notes = tuple(update.notes)
            texts.append(Text(update.step, update.time, NOTES_TAG, "\n\n".join(self._notes)))
        for step, time, tag, text in texts:
            events.append(text_event(tag, step, self._started + time, text))
        for row in update.media:
            events += self._media_events(row)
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
        for name, values in numeric_columns(episodes).items():
            kept, tag = ~np.isnan(values), f"columns/{name}"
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
