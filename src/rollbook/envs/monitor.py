"""Feeding a tracker from the resets and steps of a vector env that somebody else plays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollbook.envs import infos
from rollbook.envs.columns import VectorColumns
from rollbook.envs.hooks import Hooks
from rollbook.envs.infos import VectorStep
from rollbook.envs.subenvs import SubEnvs
from rollbook.envs.vector import Counts, Restart, VectorEnvAdapter
from rollbook.episodes.columns import Column
from rollbook.episodes.table import Array
from rollbook.episodes.tracker import Tracker


class EpisodeMonitor:
    def __init__(self, adapter: VectorEnvAdapter, tracker: Tracker, columns: Mapping[str, Column]):
        self.adapter, self.tracker = adapter, tracker
        self.started = False  # Whether it is known which episodes were seen from their start.
        self._columns = VectorColumns(columns, adapter.num_envs) if columns else None
        self._last: Counts | None = None
        self._hooks = Hooks()
        self._as_it_comes = not columns and adapter.counts_as_it_comes

    def watch_single_resets(self, inside_a_call: Callable[[], bool]) -> None:
        def note(envs: list[int]) -> None:
            # These leave any autoreset pending, so they only cut the episodes that are open.
            if not inside_a_call():
                mask = np.isin(np.arange(self.adapter.num_envs), envs)
                self.tracker.reset(mask & (self.tracker.open_lengths > 0), by_loop=True)

        self._hooks.close()
        if sub_envs := SubEnvs.of(self.adapter.core):
            sub_envs.watch_resets(self._hooks, note)

    def before_step(self) -> None:
        if not self.started:
            self.tracker.mark_partial(self.adapter.mid_episode())
            self.started = True

    def note_step(self, result: Any, actions: Any) -> None:
        adapter, tracker = self.adapter, self.tracker
        if self._as_it_comes and len(result) == 5:
            tracker.step(result[1], result[2], result[3])
            return
        try:
            step = adapter.unpack(result)
            counts = self._last = adapter.counts(step)
        except BaseException:
            tracker.mark_partial()  # The envs have taken a step that is in no row.
            raise
        score, terminated, truncated, envs, idle, partial, before = counts
        if before is not None:
            self._finish(before)
            if before.began.any():
                tracker.reset(before.began)
        values = self._columns and self._read(self._columns, step, counts, actions)
        tracker.step(score, terminated, truncated, values, envs, idle, partial)

    def note_reset(self, mask: Array | None, result: Any) -> None:
        restart = self.adapter.after_reset(mask, result)
        self._finish(restart)
        # Resetting only envs that have just ended cuts nothing, and need not cost a settlement.
        last, self._last = self._last, None
        whole_row = last is not None and last.envs is None and self.adapter.marks_idle
        if not (
            last
            and whole_row
            and infos.ended(VectorStep(None, *last[:3], None))[restart.began].all()
        ):
            self.tracker.reset(restart.began, by_loop=True)
        self.started = self.started or bool(restart.began.all())
        if self._columns:
            info = self.adapter.reset_info(infos.reset_values(result)[1])
            envs = self.adapter.env_ids(info)
            self._columns.note_reset(
                info, restart.began[slice(None) if envs is None else envs], envs
            )

    def cut_episodes(self) -> None:
        """Steps or resets have gone unseen, or are about to."""
        self.finish_undecided()
        self.started, self._last = False, None
        self.tracker.reset()

    def close(self) -> None:
        self.finish_undecided()
        self._hooks.close()
        self.adapter.close()

    def _finish(self, restart: Restart) -> None:
        if restart.finished is not None and restart.late_scores is not None:
            self.tracker.finish(restart.finished, restart.late_scores)

    def finish_undecided(self) -> None:
        if (over := self.adapter.surely_over()) is not None and over.any():
            self.tracker.finish(over, np.zeros(len(over)))

    def _read(
        self, columns: VectorColumns, step: VectorStep, counts: Counts, actions: Any
    ) -> dict[str, Any]:
        """The columns' values and masks, as an info that the tracker reads by their names."""
        adapter = self.adapter
        found = columns.read(adapter.view(step, actions), counts.idle, counts.envs)
        for info, rows in () if adapter.on_device else adapter.resets_within(step, counts.idle):
            columns.note_reset(info, rows, counts.envs)
        values = {name: values for name, (values, _) in found.items()}
        return values | {f"_{name}": seen for name, (_, seen) in found.items()}
