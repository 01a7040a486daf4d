"""What the integrations share."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from rollbook.episodes.table import Array
from rollbook.episodes.tracker import Tracker
from rollbook.runs.folder import PathLike
from rollbook.runs.run import Run

RunOrPath = Run | PathLike


def as_run(run: RunOrPath, config: Any = None) -> Run:
    return run if isinstance(run, Run) else Run(run, config)


def config_of(trainer: object, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config: the trainer's name and its plain public settings."""
    plain = {k: v for k, v in settings.items() if isinstance(v, int | float | str) and k[0] != "_"}
    return {"algorithm": type(trainer).__name__, **plain}


def numbers_in(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The single numbers in a trainer's nested report, by their paths."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{key}/")
        elif isinstance(value, Real) or (
            getattr(value, "shape", None) == () and not isinstance(value, str)
        ):
            yield f"{prefix}{key}", value


class Streams:
    """Feeds a tracker from a trainer that marks episodes' starts, and may abandon an episode."""

    def __init__(self, tracker: Tracker):
        self.tracker = tracker
        self._playing = np.zeros(tracker.num_envs, bool)

    def feed(
        self, rewards: Array, terminated: Array, over: Array, starts: Array, present: Array
    ) -> None:
        """[time, env] arrays. Each env's `present` cells come first."""
        playing = np.vstack([self._playing, ~over])
        abandoned, unseen = present & starts & playing[:-1], present & ~starts & ~playing[:-1]
        breaks = [0, *np.flatnonzero((abandoned | unseen)[1:].any(axis=1)) + 1, len(over)]
        for rows in map(slice, breaks, breaks[1:]):
            if abandoned[rows.start].any():
                self.tracker.reset(abandoned[rows.start])
            if unseen[rows.start].any():
                self.tracker.mark_partial(unseen[rows.start])
            self.tracker.step_block(
                rewards[rows], terminated[rows], over[rows], present=present[rows]
            )
        self._playing = playing[present.sum(axis=0), np.arange(len(self._playing))]

    def lose(self, envs: Array) -> None:
        """Some of these envs' steps will never arrive."""
        self.tracker.reset(envs)
        self._playing &= ~envs
