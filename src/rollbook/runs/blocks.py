"""Counting the [time, env] blocks of a loop that is compiled whole."""

from typing import Any

import numpy as np

from rollbook.envs.raw import RawStep
from rollbook.episodes.devices import to_host
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError


def as_block(rewards: Any, terminated: Any, truncated: Any) -> RawStep:
    if isinstance(rewards, RawStep):
        return RawStep(*map(to_host, rewards))
    if terminated is None:
        raise InputError("record() takes rewards and flags, or the stacked results of raw_step()")
    no = np.zeros(np.shape(rewards), bool)
    return RawStep(
        to_host(rewards), to_host(terminated), no if truncated is None else to_host(truncated), no
    )


class BlockFeed:
    """Carries over which envs paused on the last row of the block before."""

    def __init__(self, tracker: Tracker):
        self.tracker = tracker
        self._paused = np.zeros((1, tracker.num_envs), bool)

    def feed(self, block: RawStep, info: Any) -> None:
        idle = None
        if block.pauses.shape[1:] == self._paused.shape[1:]:  # If not, the tracker says so.
            idle = np.vstack([self._paused, block.pauses])
        self.tracker.step_block(*block[:3], info, idle=None if idle is None else idle[:-1])
        self._paused = self._paused if idle is None else idle[-1:]
