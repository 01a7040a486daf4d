"""Settling blocks of rows into episodes. All the counting rules are here."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook.episodes.block import ABSENT, Block
from rollbook.episodes.columns import Accumulator, Column
from rollbook.episodes.loop_limit import CERTAIN, LIKELY, LoopLimit
from rollbook.episodes.plain import plain, restored
from rollbook.episodes.segments import Segments
from rollbook.episodes.table import NEVER, Array, Rows, join_rows, no_rows, take_rows

ENDS = np.array(["truncated", "terminated"], object)
REASONS = np.array(["invalid", "partial"], object)
PER_ENV = ("ids", "lengths", "partial", "_returns", "_last_ticks", "_awaits_reset")


class Ledger:
    """Each env's open episode, and the ended ones that nobody has taken yet."""

    def __init__(self, num_envs: int, next_step: bool, columns: Mapping[str, Column]):
        self._next_step = next_step
        self._returns = np.zeros(num_envs)
        self._envs = np.arange(num_envs, dtype=np.int64)
        self._last_ticks = np.zeros(num_envs, np.int64)
        self._awaits_reset = np.zeros(num_envs, bool)
        self.next_id = num_envs
        self._unproven: Array | None = np.ones(num_envs, bool)  # No whole episode so far.
        self._finished: list[Rows] = []
        self._excluded: list[Rows] = []
        self.ids = self._envs.copy()
        self.lengths = np.zeros(num_envs, np.int64)
        self.partial = np.zeros(num_envs, bool)
        self.accumulators = {name: Accumulator(c.reduce, num_envs) for name, c in columns.items()}
        self.totals = dict.fromkeys(("finished", "cut", "partial", "invalid", "reset_only"), 0)
        self.early_until = int(NEVER)
        self.loop_limit = LoopLimit()
        self.waiting = self.rows_settled = 0

    def settle(self, block: Block, origin: float) -> None:
        size = block.rows
        self.rows_settled += size
        rewards, terminated = block.rewards.take(size), block.terminated.take(size)
        done = terminated | block.truncated.take(size)
        first_ticks, times = block.stamps()
        positions = None if block.positions is None else block.positions[:size]
        idle = block.marked("idle")

        if positions is None and idle is None and not self._ends_on_a_reset_row(done):
            segments = Segments(done.shape, done.ravel().nonzero()[0])
            skipped, lengths = self._count_regular(segments, done)
            np.add(self._envs, first_ticks[-1], out=self._last_ticks)
        else:
            counted = self._counted_cells(done, positions, idle)
            cells = (done & counted).ravel().nonzero()[0]
            ticks = first_ticks[:, None] + (self._envs if positions is None else positions)
            segments = Segments(done.shape, cells[ticks.ravel()[cells].argsort()])
            self._last_ticks = np.maximum(self._last_ticks, (ticks * counted).max(axis=0))
            skipped = (~counted).ravel().nonzero()[0]
            lengths = segments.reduce(np.add, self.lengths, counted, 0)

        rewards.ravel()[skipped] = 0
        rows, envs = segments.rows, segments.envs
        new_ids = np.arange(self.next_id, self.next_id + len(segments))
        self.next_id += len(segments)
        ended = {
            "episode": segments.hand_over(self.ids, new_ids),
            "step": first_ticks[rows] + (envs if positions is None else positions[rows, envs]),
            "env": envs,
            "episode_return": segments.reduce(np.add, self._returns, rewards, 0),
            "length": lengths,
            "end": ENDS.take(terminated[rows, envs].view(np.uint8)),
            "time": times[rows] - origin,
        }
        for name, (values, seen_lane) in block.columns.items():
            seen = seen_lane.take(size)
            seen.ravel()[skipped] = 0
            ended[name] = self.accumulators[name].settle(segments, values.take(size), seen)

        partial = np.zeros(len(segments), bool)
        if (marks := block.marked("partial")) is not None:
            partial = segments.reduce(np.logical_or, self.partial, marks, False)
        elif self.partial.any():
            partial = segments.hand_over(self.partial, partial)
        self._note_first_episodes(envs, first_ticks[rows], partial)
        self._file(ended, partial)
        self._file_as_cut(self.loop_limit.passed(int(lengths.max(initial=self.lengths.max()))))

    def cut(self, mask: Array, time: float) -> None:
        """The masked envs start afresh. Whatever they had open does not score."""
        self._awaits_reset &= ~mask
        self.partial &= ~mask
        if len(envs := (mask & (self.lengths > 0)).nonzero()[0]):
            self._file_as_cut([self._close(envs, time)])

    def finish(self, mask: Array, rewards: Array, time: float) -> None:
        """The masked envs' episodes turn out to have terminated at their last rows."""
        envs = (mask & (self.lengths > 0)).nonzero()[0]
        self._returns[envs] += rewards[envs]
        partial, self.partial[envs] = self.partial[envs], False
        self._file_late(self._close(envs, time), "terminated", partial)

    def hold_at_loop_limit(self, mask: Array, time: float, tick: int) -> None:
        """Before `cut`, for a reset by the user's loop, which may have a time limit of its own."""
        if len(envs := self._at_loop_limit(mask)):
            self.loop_limit.hold(self._close(envs, time), tick)
            if self.loop_limit.confirm(CERTAIN):
                self._truncate(self.loop_limit.release())

    def decide_loop_limit(self, time: float, *, finally_: bool) -> None:
        """If the loop has a limit, end the episodes that have reached it, reset or not."""
        if self.loop_limit.confirm(LIKELY):
            envs = self._at_loop_limit(np.ones(len(self.lengths), bool))
            self._truncate([*self.loop_limit.release(), self._close(envs, time)])
            self.partial[envs] = True  # Unless the reset follows.
        elif finally_:
            self._file_as_cut(self.loop_limit.release())

    def _at_loop_limit(self, mask: Array) -> Array:
        at_cap = self.lengths == max(1, self.loop_limit.length)
        return np.flatnonzero(mask & at_cap & ~self.partial)

    def _truncate(self, parts: list[Rows]) -> None:
        rows = join_rows(parts)
        self._file_late(rows, "truncated", np.zeros(len(rows["step"]), bool))

    def _close(self, envs: Array, time: float) -> Rows:
        """Take these envs' open episodes out, and give each env a new one."""
        rows = {
            **self._open_rows(envs),
            "end": np.full(len(envs), "cut", object),
            "time": np.full(len(envs), time),
            **{name: column.cut(envs) for name, column in self.accumulators.items()},
        }
        self._returns[envs] = self.lengths[envs] = 0
        self.ids[envs] = np.arange(self.next_id, self.next_id + len(envs))
        self.next_id += len(envs)
        return rows

    def _file_as_cut(self, parts: list[Rows]) -> None:
        for rows in parts:
            self._excluded.append(rows | {"reason": rows["end"]})
            self.totals["cut"] += int(rows["length"].sum())
            self.waiting += len(rows["step"])

    def _file_late(self, rows: Rows, end: str, partial: Array) -> None:
        self._note_first_episodes(rows["env"], np.maximum(rows["step"] - rows["env"], 0), partial)
        self._file(rows | {"end": np.full(len(partial), end, object)}, partial)

    @property
    def open_episodes(self) -> int:
        return int(np.count_nonzero(self.lengths)) + self.loop_limit.held_episodes

    @property
    def open_steps(self) -> int:
        return int(self.lengths.sum()) + self.loop_limit.held_episodes * self.loop_limit.length

    def open_rows(self) -> Rows:
        rows = self._open_rows(self.lengths.nonzero()[0])
        parts = [*self.loop_limit.held, rows]
        return {name: np.concatenate([part[name] for part in parts]) for name in rows}

    def _open_rows(self, envs: Array) -> Rows:
        return {
            "episode": self.ids[envs],
            "step": self._last_ticks[envs],
            "env": envs,
            "episode_return": self._returns[envs],
            "length": self.lengths[envs],
        }

    def begin_at(self, first_episode: int, early_until: int) -> None:
        self.ids, self.next_id = first_episode + self._envs, first_episode + len(self._envs)
        if early_until != NEVER:
            self.early_until, self._unproven = early_until, None

    def state_dict(self) -> dict[str, Any]:
        return {
            **{name.lstrip("_"): plain(getattr(self, name)) for name in PER_ENV},
            "next_id": self.next_id,
            "unproven": None if self._unproven is None else plain(self._unproven),
            "early_until": self.early_until,
            "totals": dict(self.totals),
            "loop_limit": self.loop_limit.state_dict(),
            "columns": {name: each.state_dict() for name, each in self.accumulators.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in PER_ENV:
            setattr(self, name, restored(state[name.lstrip("_")], getattr(self, name)))
        self.next_id, self.early_until = int(state["next_id"]), int(state["early_until"])
        unproven = state["unproven"]
        self._unproven = None if unproven is None else restored(unproven, self.partial)
        self.totals = {name: int(state["totals"][name]) for name in self.totals}
        if "loop_limit" in state:  # States of format 1 have none.
            self.loop_limit.load_state_dict(state["loop_limit"])
        for name, each in self.accumulators.items():
            each.load_state_dict(state["columns"][name])

    def take(self) -> tuple[Rows, Rows | None]:
        """The finished and the excluded rows since the last call."""
        finished, excluded = self._finished or [self._no_rows()], self._excluded
        self._finished, self._excluded, self.waiting = [], [], 0
        return join_rows(finished), join_rows(excluded) if excluded else None

    def _no_rows(self) -> Rows:
        rows = no_rows()
        return rows | {name: column.cut(rows["env"]) for name, column in self.accumulators.items()}

    def _ends_on_a_reset_row(self, done: Array) -> bool:
        return self._next_step and bool(
            (done[0] & self._awaits_reset).any() or (done[1:] & done[:-1]).any()
        )

    def _count_regular(self, segments: Segments, done: Array) -> tuple[Array, Array]:
        """Reset-only cells and episode lengths of full rows, from the ends alone."""
        size, num_envs = done.shape
        start_rows = self._awaits_reset - self.lengths
        next_starts = segments.rows + (1 + self._next_step)
        lengths = segments.rows + 1 - segments.hand_over(start_rows, next_starts)
        np.subtract(size, start_rows, out=self.lengths)
        if not self._next_step:
            return np.empty(0, np.intp), lengths
        following = (segments.rows + 1) * num_envs + segments.envs
        within = following[: following.searchsorted(done.size)]
        skipped = np.concatenate([self._awaits_reset.nonzero()[0], within])
        self._awaits_reset = done[-1].copy()
        self.lengths += self._awaits_reset
        self.totals["reset_only"] += len(skipped)
        return skipped, lengths

    def _counted_cells(self, done: Array, positions: Array | None, idle: Array | None) -> Array:
        """The cells that belong to an episode, for any pattern of absent and reset-only ones."""
        present = np.ones(done.shape, bool) if positions is None else positions != ABSENT
        counted = present.copy() if idle is None else present & ~idle
        if self._next_step:
            for row in range(len(done)):
                counted[row] &= ~self._awaits_reset
                np.copyto(self._awaits_reset, done[row] & counted[row], where=present[row])
        self.totals["reset_only"] += int(np.count_nonzero(present) - np.count_nonzero(counted))
        return counted

    def _note_first_episodes(self, envs: Array, ticks: Array, partial: Array) -> None:
        if self._unproven is None:
            return
        news = (self._unproven[envs] & ~partial).nonzero()[0]
        self._unproven[envs[news]] = False
        if not self._unproven.any():
            firsts = news[np.unique(envs[news], return_index=True)[1]]
            self.early_until, self._unproven = int(ticks[firsts.max()]), None

    def _file(self, ended: Rows, partial: Array) -> None:
        self.waiting += len(partial)
        scores = np.isfinite(ended["episode_return"]) & ~partial
        if not scores.all():
            excluded = take_rows(ended, ~scores)
            reasons = excluded["reason"] = REASONS.take(partial[~scores].view(np.uint8))
            for reason in REASONS:
                self.totals[reason] += int(excluded["length"][reasons == reason].sum())
            self._excluded.append(excluded)
            ended = take_rows(ended, scores)
        if len(ended["step"]):
            self._finished.append(ended)
            self.totals["finished"] += int(ended["length"].sum())
