"""The one owner of episode counts for a batch of envs."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np
from numpy import ndarray

from rollbook.episodes.block import ABSENT, Block, Lane, Mark
from rollbook.episodes.books import Books
from rollbook.episodes.checks import FLAG, checked, checked_column, checked_envs, checked_mask
from rollbook.episodes.clock import Clock
from rollbook.episodes.columns import ColumnSpecs, StepView, parse_columns
from rollbook.episodes.devices import to_host
from rollbook.episodes.ledger import Ledger
from rollbook.episodes.table import Array, Context, Episodes, Rows, Unseen

AUTORESET_MODES = ("same_step", "next_step", "disabled")
MAX_ENVS = 1 << 24

Writes = list[tuple[Lane, Any]]


class Tracker:
    """Turns rewards and flags into one row per episode.

    `autoreset` says what follows an episode's last row:

    - "same_step": the first row of the next episode.
    - "next_step": a reset-only row, which belongs to no episode.
    - "disabled": the first row of the next episode, as the caller resets the env in between.

    Rows are copied into a bounded block and settled a block at a time. No result depends on where
    blocks or drains fall.
    """

    def __init__(
        self,
        num_envs: int,
        autoreset: str = "same_step",
        columns: ColumnSpecs | None = None,
        *,
        clock: Clock | None = None,
        on_settled: Callable[[int], None] | None = None,
        before_late_rows: Callable[[], None] = lambda: None,
        on_used_again: Callable[["Tracker"], None] = lambda _: None,
    ):
        if not isinstance(num_envs, int | np.integer) or not 1 <= num_envs <= MAX_ENVS:
            raise ValueError(
                f"num_envs must be a whole number, 1 to {MAX_ENVS:,}, not {num_envs!r}"
            )
        autoreset = getattr(autoreset, "name", autoreset)  # Gymnasium's AutoresetMode.
        if str(autoreset).lower() not in AUTORESET_MODES:
            modes = ", ".join(map(repr, AUTORESET_MODES))
            raise ValueError(f"autoreset must be one of {modes}, not {autoreset!r}")
        self.num_envs = int(num_envs)
        self.autoreset = autoreset.lower()
        self.columns = parse_columns(columns)
        self.clock = clock or Clock()
        self._shape = (self.num_envs,)
        self._block = Block(self.num_envs, self.columns)
        self._ledger = self._new_ledger()
        self._on_settled, self._before_late_rows = on_settled, before_late_rows
        self._on_used_again = on_used_again

    def begin_at(self, first_episode: int, early_until: int) -> None:
        """Before any step: go on from the ids and the early stretch of another tracker."""
        self._ledger.begin_at(first_episode, early_until)

    def retire(self) -> "Tracker":
        """Hand everything so far to a copy, and hold no buffer until the next use."""
        with self.clock.lock:
            self._settle()
            successor = copy.copy(self)
            successor._on_used_again = lambda _: None
            self._ledger = self._new_ledger()
            del self._block
            return successor

    @cached_property
    def _block(self) -> Block:
        """Only a retired tracker comes here, which keeps a check out of every step."""
        self._block = block = Block(self.num_envs, self.columns)
        self._on_used_again(self)
        return block

    def _new_ledger(self) -> Ledger:
        return Ledger(self.num_envs, self.autoreset == "next_step", self.columns)

    def step(
        self,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        envs: Any = None,
        idle: Any = None,
        partial: Any = None,
    ) -> None:
        """Count one vector step of NumPy, torch or JAX arrays, one value per env.

        `info` feeds the columns. `envs` names the env of each value, where only some envs stepped.
        `idle` marks rows that only reset their env, beyond those that `autoreset` implies.
        `partial` marks rows of episodes that were not seen whole, which then do not score.
        """
        block, clock, shape = self._block, self.clock, self._shape
        clock.lock.acquire()  # Twice as quick as `with`.
        try:
            row, delivered = block.rows, self.num_envs
            if (
                type(rewards) is type(terminated) is type(truncated) is ndarray
                and rewards.shape == terminated.shape == truncated.shape == shape
                and envs is partial is None
                and not self.columns
                and (idle is None or (type(idle) is ndarray and idle.shape == shape))
            ):
                if idle is not None:
                    block.put_marks("idle", row, idle)
                if rewards.dtype is block.raw_dtype and terminated.dtype is truncated.dtype is FLAG:
                    block.raw += rewards.tobytes(), terminated.tobytes(), truncated.tobytes()
                else:
                    block.put_plain(rewards, terminated, truncated)
            else:
                marks: dict[Mark, Any] = {"idle": idle, "partial": partial}
                delivered = self._put_row(row, rewards, terminated, truncated, info, envs, marks)
            block.first_ticks.append(clock.now)
            clock.now += delivered
            block.times.append(monotonic())
            block.rows = rows = row + 1
            if rows < block.limit:
                return
            self._settle()
        finally:
            clock.lock.release()
        self._announce()

    def step_block(
        self,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        *,
        present: Any = None,
        idle: Any = None,
        partial: Any = None,
    ) -> None:
        """Count many vector steps, given as [time, env] arrays.

        `present` is False where an env did not step; such a cell takes no tick.
        """
        block, clock, count = self._block, self.clock, len(rewards)
        shape = (count, self.num_envs)
        idle = checked_mask("idle", idle, shape, False)
        partial = checked_mask("partial", partial, shape, False)
        present = checked_mask("present", present, shape, True)
        with clock.lock:
            if (
                type(rewards) is type(terminated) is type(truncated) is ndarray
                and rewards.shape == terminated.shape == truncated.shape == shape
                and rewards.dtype is block.raw_dtype
                and terminated.dtype is truncated.dtype is FLAG
                and present is idle is partial is None
                and not self.columns
                and 0 < count < block.capacity - block.rows
            ):
                block.raw += rewards.tobytes(), terminated.tobytes(), truncated.tobytes()
                block.stamp_full_rows(count, clock.now, monotonic())
                clock.now += count * self.num_envs
            else:
                writes = self._checked(shape, rewards, terminated, truncated, info)
                self._put_rows(writes, present, {"idle": idle, "partial": partial})
        self._announce()

    def reset(self, mask: Any = None, *, by_loop: bool = False) -> None:
        """Note that the masked envs (all, by default) were reset. Open episodes are cut.

        A reset `by_loop` may turn out to be a time limit that the loop keeps for itself.
        """
        mask = self._mask(mask)
        with self.clock.lock:
            self._settle()
            if by_loop:
                if self._ledger.loop_limit.resets:
                    self._before_late_rows()
                self._ledger.hold_at_loop_limit(mask, self.clock.elapsed(), self.clock.now)
            self._ledger.cut(mask, self.clock.elapsed())

    def finish(self, mask: Array, rewards: Array) -> None:
        """Note that the masked envs' episodes terminated at their last rows, with `rewards` due."""
        with self.clock.lock:
            self._settle()
            self._before_late_rows()
            self._ledger.finish(mask, rewards, self.clock.elapsed())

    def end_iteration(self) -> None:
        """Count the episodes that have reached the loop's own time limit, if it has one."""
        with self.clock.lock:
            if self._ledger.loop_limit.resets:
                self._decide_loop_limit(finally_=False)

    def close(self) -> None:
        """No more steps follow. Open episodes are cut, unless they have reached such a limit."""
        with self.clock.lock:
            self._decide_loop_limit(finally_=True)
            self.reset()

    def _decide_loop_limit(self, *, finally_: bool) -> None:
        self._settle()
        if self._ledger.loop_limit.resets:
            self._before_late_rows()
            self._ledger.decide_loop_limit(self.clock.elapsed(), finally_=finally_)

    def mark_partial(self, mask: Any = None) -> None:
        """Note that the masked envs' current episodes began unseen, so that they do not score."""
        mask = self._mask(mask)
        with self.clock.lock:
            self._settle()
            self._ledger.partial |= mask

    def drain(self) -> Episodes:
        """Every episode that has ended since the last drain, once."""
        with self.clock.lock:
            self._settle()
            open_counts = {self.clock.id: (self.clock.now, self.open_episodes)}
            context = Context(open_counts, self._ledger.early_until)
            return Episodes(*self._ledger.take(), context).without_values(self.unseen_columns())

    @property
    def steps(self) -> int:
        """The vector steps so far."""
        with self.clock.lock:
            return self._ledger.rows_settled + (0 if self.is_retired else self._block.rows)

    @property
    def is_retired(self) -> bool:
        return "_block" not in vars(self)

    @property
    def has_ended_episodes(self) -> bool:
        """Whether a drain would give any."""
        with self.clock.lock:
            self._settle()
            return bool(self._ledger.waiting)

    def settle_in_its_loop(self) -> bool:
        """Whether rows lie on a GPU. If so, the next step settles them and tells the listener."""
        if found := self._block.holds_gpu_rows:
            self._block.limit = 0
        return found

    @property
    def open_episodes(self) -> int:
        with self.clock.lock:
            self._settle()
            return self._ledger.open_episodes

    @property
    def open_ids(self) -> Array:
        """The id of each env's open episode, or of the one that it is about to start."""
        return self._snapshot("ids")

    @property
    def open_lengths(self) -> Array:
        """The steps so far of each env's open episode."""
        return self._snapshot("lengths")

    @property
    def next_id(self) -> int:
        """The id that an env gets when the next episode ends or is cut."""
        with self.clock.lock:
            self._settle()
            return self._ledger.next_id

    @property
    def early_until(self) -> int:
        """The tick at which the last env finished its first episode."""
        with self.clock.lock:
            self._settle()
            return self._ledger.early_until

    def open_rows(self) -> Rows:
        """The id, last step, env, return and length of each open episode."""
        with self.clock.lock:
            self._settle()
            return self._ledger.open_rows()

    def state_dict(self) -> dict[str, Any]:
        """The open episodes and counters, as plain data. Ended episodes are left to `drain`."""
        with self.clock.lock:
            self._settle()
            return {**self._form(), "step": self.clock.now, "ledger": self._ledger.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the state of a tracker with the same envs, autoreset and reducers."""
        for name, own in self._form().items():
            if state[name] != own:
                raise ValueError(f"the saved tracker has {name}={state[name]!r}, not {own!r}")
        with self.clock.lock:
            self._settle()
            self._ledger.load_state_dict(state["ledger"])
            self.clock.now = max(self.clock.now, state["step"])

    def books(self) -> Books:
        """The clock, beside what became of every row that this tracker was given."""
        with self.clock.lock:
            self._settle()
            return Books(self.clock.now, open=self._ledger.open_steps, **self._ledger.totals)

    def unseen_columns(self) -> dict[str, Unseen]:
        """Columns for which no step has had a value."""
        with self.clock.lock:
            self._settle()
            totals = self._ledger.accumulators.items()
            return {
                name: self.columns[name].unseen() for name, each in totals if not each.ever_seen
            }

    def _form(self) -> dict[str, Any]:
        reducers = {name: column.reduce for name, column in self.columns.items()}
        return {"num_envs": self.num_envs, "autoreset": self.autoreset, "columns": reducers}

    def _snapshot(self, name: str) -> Array:
        with self.clock.lock:
            self._settle()
            values: Array = getattr(self._ledger, name).copy()
        values.flags.writeable = False
        return values

    def _settle(self) -> None:
        if self._block.rows:
            try:
                self._block.unpack_raw()
                self._ledger.settle(self._block, self.clock.origin)
            except BaseException:
                self._ledger.partial[:] = True  # Half-settled sums must never score.
                raise
            finally:
                self._block.clear()

    def _announce(self) -> None:
        # Outside the lock, since the listener may wait for a thread that needs it.
        if self._on_settled:
            self._on_settled(self._ledger.waiting)

    def _mask(self, mask: Any) -> Array:
        if mask is None:
            return np.ones(self._shape, bool)
        return to_host(checked("mask", mask, self._shape)).astype(bool)

    def _put_row(
        self,
        row: int,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        envs: Any,
        marks: Mapping[Mark, Any],
    ) -> int:
        """Buffer a row of any kind, and return its number of cells. Checks come before writes."""
        block, shape = self._block, self._shape
        block.unpack_raw()
        if envs is not None:
            envs = checked_envs(envs, self.num_envs)
            shape = envs.shape
        writes = self._checked(shape, rewards, terminated, truncated, info)
        marks = {k: checked(k, cells, shape) for k, cells in marks.items() if cells is not None}
        if envs is None:
            for lane, value in writes:
                lane.put(row, value)
            for mark, cells in marks.items():
                block.put_marks(mark, row, cells)
            return self.num_envs
        positions = np.full(self._shape, ABSENT)
        positions[envs] = np.arange(len(envs))
        if np.count_nonzero(positions != ABSENT) < len(envs):
            raise ValueError(f"envs names an env twice: {envs.tolist()}")
        block.put_positions(row, positions)
        for lane, value in writes:
            lane.put((row, envs), to_host(value))
        for mark, cells in marks.items():
            block.put_marks(mark, (row, envs), to_host(cells))
        return len(envs)

    def _put_rows(
        self, writes: Writes, present: Array | None, marks: Mapping[Mark, Array | None]
    ) -> None:
        """Buffer [time, env] arrays of any kind, and settle whenever the block is full."""
        block, clock, rewards, start = self._block, self.clock, writes[0][1], 0
        block.expect_raw(rewards.dtype)
        while count := min(len(rewards) - start, block.capacity - block.rows):
            source, target = slice(start, start + count), slice(block.rows, block.rows + count)
            for lane, value in writes:
                lane.put(target, value[source])
            for mark, cells in marks.items():
                if cells is not None:
                    block.put_marks(mark, target, cells[source])
            if present is None:
                block.stamp_full_rows(count, clock.now, monotonic())
                clock.now += count * self.num_envs
            else:
                places = present[source].cumsum(axis=1)
                block.put_positions(target, np.where(present[source], places - 1, ABSENT))
                *firsts, clock.now = (clock.now + np.append(0, places[:, -1].cumsum())).tolist()
                block.first_ticks += firsts
                block.times += [monotonic()] * count
                block.rows += count
            start += count
            if block.rows == block.capacity:
                self._settle()

    def _checked(
        self, shape: tuple[int, ...], rewards: Any, terminated: Any, truncated: Any, info: Any
    ) -> Writes:
        block = self._block
        writes = [
            (block.rewards, checked("rewards", rewards, shape)),
            (block.terminated, checked("terminated", terminated, shape)),
            (block.truncated, checked("truncated", truncated, shape)),
        ]
        if not self.columns:
            return writes
        if not isinstance(info, StepView):
            info = StepView(None, None, rewards, terminated, truncated, info)
        for name, column in self.columns.items():
            arrays = checked_column(name, column, info, shape)
            writes += zip(block.columns[name], arrays, strict=True)
        return writes
