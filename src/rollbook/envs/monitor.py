"""Feeding a tracker from the resets and steps of a vector env that somebody else plays."""

import warnings
from typing import Any

import numpy as np

from rollbook.envs.vector import VectorEnvAdapter
from rollbook.episodes.tracker import Tracker

DEAD = "an env was stepped after its end with no reset; those steps are excluded as partial"


class EpisodeMonitor:
    def __init__(self, adapter: VectorEnvAdapter, tracker: Tracker):
        self.adapter, self._tracker = adapter, tracker
        self.started = False  # Whether it is known which episodes were seen from their start.
        self.dead: Any = None  # With autoreset disabled, the envs that wait for a reset.
        self._unchecked: Any = None

    def catch_up(self) -> None:
        """Before counting steps that somebody takes on the env itself, who may have reset it."""
        if self.started:
            self._tracker.reset(~self.adapter.mid_episode())
        self.before_step()

    def before_step(self) -> None:
        if not self.started:
            if self.adapter.counts_in_results:
                self._unchecked = np.ones(self.adapter.num_envs, bool)
            else:
                self._tracker.mark_partial(self.adapter.mid_episode())
        elif self.dead is not None:
            self._tracker.mark_partial(self.dead)
            warnings.warn(DEAD, stacklevel=3)
        self.started, self.dead = True, None

    def note_step(self, result: Any, actions: Any) -> Any:
        adapter, tracker = self.adapter, self._tracker
        score, terminated, truncated, envs, idle, restarted = adapter.counts(result)
        if restarted is not None:
            tracker.reset(restarted)
        if self._unchecked is not None:
            self._check_first_rows(result, envs)
        view = adapter.view(result, actions) if tracker.columns else None
        tracker.step(score, terminated, truncated, view, envs, idle)
        if adapter.autoreset == "disabled":
            ended = np.logical_or(terminated, truncated)
            self.dead = ended if ended.any() else None
        return result

    def note_reset(self, mask: Any, result: Any) -> Any:
        if mask is not None and not self.started:
            self.before_step()
        restarted, unknown = self.adapter.after_reset(mask, result)
        dead, self.dead = self.dead, None
        self.started = mask is not None or not self.adapter.starts_at_random
        if dead is not None and restarted is not None:
            self.dead = dead & ~restarted if (dead & ~restarted).any() else None
        # Resetting only envs that have just ended cuts nothing, and need not cost a settlement.
        if dead is None or restarted is None or (restarted & ~dead).any():
            self._tracker.reset(restarted)
        if unknown is not None and unknown.any():
            self._tracker.mark_partial(unknown)
        return result

    def before_counters_change(self) -> None:
        """The env's step counters are about to be set, and must then be read again."""
        self._tracker.mark_partial(self.adapter.mid_episode())
        self.started = False

    def cut_episodes(self) -> None:
        """Steps will follow that are not watched."""
        self.started, self.dead = False, None
        self.adapter.after_reset(None, None)
        self._tracker.reset()

    def _check_first_rows(self, result: Any, envs: Any) -> None:
        """Where the env's own counter comes with its rows, each env's first row tells."""
        self._tracker.mark_partial(self._unchecked & self.adapter.begun_before(result))
        self._unchecked[slice(None) if envs is None else envs] = False
        if not self._unchecked.any():
            self._unchecked = None
