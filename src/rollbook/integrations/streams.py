"""Counting the blocks of a trainer that marks episodes' starts, and may abandon an episode."""

import numpy as np

from rollbook.episodes.table import Array
from rollbook.episodes.tracker import Tracker


class Streams:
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
