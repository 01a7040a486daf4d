"""Counting the [time, env] blocks of a loop that is compiled whole."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollbook.envs.raw import RawStep
from rollbook.episodes.columns import ColumnSpecs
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
    """Makes its tracker at the first block, whose width it takes."""

    def __init__(
        self,
        make_tracker: Callable[..., Tracker],
        log: Callable[[list[str], list[float], int], None],
        first_step: int,
        paused: list[bool] | None,
    ):
        self.tracker: Tracker | None = None
        self._make_tracker, self._log = make_tracker, log
        self._held: dict[str, list[float]] = {}
        self._last_steps: dict[str, int] = {}
        self._first_step, self._saved_pauses = first_step, paused

    @property
    def paused(self) -> list[bool] | None:
        """The envs whose next row only resets them."""
        return self._saved_pauses if self.tracker is None else self._paused[0].tolist()

    def feed(
        self,
        block: RawStep,
        info: Any,
        autoreset: str,
        columns: ColumnSpecs | None,
        continues: bool,
    ) -> None:
        shape = block.rewards.shape
        if len(shape) != 2:
            raise InputError(
                f"record() takes [time, env] arrays, not shape {shape}; give it one iteration at a "
                "time, or give vmapped seeds to rollbook.record_seeds"
            )
        if self.tracker is None:
            self.tracker = self._make_tracker(shape[1], autoreset, columns, continues=continues)
            self._form = shape[1], autoreset, set(columns or ())
            self._paused = np.zeros((1, shape[1]), bool)  # On the last row of the block before.
            if continues and self._saved_pauses:
                self._paused[0] = self._saved_pauses
        if self._form != (shape[1], autoreset, set(columns or self._form[2])):
            raise InputError("record() must keep its first block's envs, autoreset and columns")
        self.release()
        paused = np.vstack([self._paused, block.pauses])
        self.tracker.step_block(*block[:3], info, idle=paused[:-1])
        self._paused = paused[-1:]

    def hold(self, tag: str, value: float) -> None:
        """A value reported after its block. Its step depends on how many more follow."""
        self._held.setdefault(tag, []).append(value)

    def release(self) -> None:
        """Spread each tag's held values evenly over the steps since its last one."""
        held, self._held = self._held, {}
        now = self.tracker.clock.now if self.tracker else 0
        for tag, values in held.items():
            start, self._last_steps[tag] = self._last_steps.get(tag, self._first_step), now
            for number, value in enumerate(values, 1):
                self._log([tag], [value], start + (now - start) * number // len(values))
