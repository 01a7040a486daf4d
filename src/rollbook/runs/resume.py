"""Resuming: the state that goes into a checkpoint, and taking a run back to it.

A position is the clock and each table's count of live rows. Resuming only ever cuts tables short,
so a position keeps its meaning whether the rows lie in a journal or in Parquet. What is cut off is
kept as superseded. Nothing is changed in place: the rows are copied into the new attempt's journal,
and the old files stay the run until `run.json` names that.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from rollbook.episodes.agents import AGENTS
from rollbook.episodes.clock import Clock
from rollbook.episodes.columns import AGENT_TOTALS, Column
from rollbook.episodes.plain import restored
from rollbook.episodes.summary import Summary
from rollbook.episodes.table import CORE_COLUMNS, Array, Episodes, no_rows
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.runs import compact
from rollbook.runs.evaluations import CurveNames
from rollbook.runs.feed import evaluations_in, training_episodes
from rollbook.runs.folder import TABLES, replacing
from rollbook.runs.journal import Chunk, OpenRows, encode, gathered
from rollbook.runs.manifest import FORMAT_VERSION, Manifest
from rollbook.runs.state import RunState
from rollbook.runs.tables import (
    EPISODE_TABLES,
    is_superseded,
    is_training,
    live_rows,
    stacked,
    with_columns,
)

Position = dict[str, int]
Resume = Mapping[str, Any] | Literal["restart"] | bool | None

# Each tracked batch numbers its episodes in a range of its own, so that ids never depend on the
# order in which batches are settled.
IDS_PER_SOURCE = 10**12


def origin() -> Position:
    return dict.fromkeys(("step", *TABLES), 0)


def within(position: Position, limit: Position) -> bool:
    return all(count <= limit.get(name, 0) for name, count in position.items())


def state_dict(
    manifest: Manifest,
    rank: int,
    paused: list[bool] | None,
    position: Position,
    counters: RunState,
    trackers: list[dict[str, Any]],
) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "run": manifest["id"],
        "rank": rank,
        "attempt": manifest["attempt"],
        "attempt_started": manifest["attempts"][-1]["started"],
        "position": position,
        "counters": counters.to_json(),
        "trackers": trackers,
        "paused": paused,
    }


@dataclass(frozen=True)
class SavedState:
    """A point to go back to. By default, the start of any run."""

    position: Position = field(default_factory=origin)
    counters: RunState = field(default_factory=RunState)
    trackers: list[dict[str, Any]] = field(default_factory=list)
    paused: list[bool] | None = None
    run: str | None = None
    rank: int = 0
    attempt: int = 0
    attempt_started: float = 0.0

    @classmethod
    def parse(cls, resume: Resume) -> "SavedState | None":
        """None if nothing is to be taken back."""
        if resume is None or isinstance(resume, bool):
            return None
        if isinstance(resume, str) and resume == "restart":
            return cls()
        if not isinstance(resume, Mapping) or "attempt_started" not in resume:
            found = repr(resume) if isinstance(resume, str) else f"this {type(resume).__name__}"
            raise InputError(f"resume takes a run's state_dict(), True or 'restart', not {found}")
        try:
            if (version := resume["format"]) <= FORMAT_VERSION:
                return cls._from(resume)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(f"the state to resume from is damaged: {error!r}") from None
        raise InputError(f"the state has format version {version}; upgrade Rollbook")

    @classmethod
    def _from(cls, data: Mapping[str, Any]) -> "SavedState":
        saved = cls(
            origin() | {name: int(count) for name, count in data["position"].items()},
            RunState.from_json(data["counters"]),
            list(data["trackers"]),
            data["paused"],
            str(data["run"]),
            int(data["rank"]),
            int(data["attempt"]),
            float(data["attempt_started"]),
        )
        # Whatever is wrong with it must show before the folder is changed.
        clock, counters = Clock(), saved.counters
        clock.set(counters.step, counters.time)
        trackers = [saved_tracker(each, clock) for each in saved.trackers]
        if (
            [each.num_envs for each in trackers] != [each.num_envs for each in counters.sources]
            or sum(each.books().open for each in trackers) != counters.open_steps
            or not clock.now == counters.step == saved.position["step"]
            or min(saved.position.values()) < 0
        ):
            raise ValueError("its trackers, counters and position disagree")
        return saved

    def check(self, manifest: Manifest, rank: int, where: object) -> None:
        if self.run is None:
            return
        history = manifest["attempts"]
        if self.run != manifest["id"]:
            raise InputError(f"the state is from another run than the one in {where}")
        if self.rank != rank:
            raise InputError(f"the state is rank {self.rank}'s; rank {rank} must save its own")
        if self.attempt >= len(history) or history[self.attempt]["started"] != self.attempt_started:
            raise InputError(f"the state is from another copy of the run in {where}")
        for number, later in enumerate(history[self.attempt + 1 :], self.attempt + 1):
            start = later["positions"].get(str(rank))
            if start and not within(self.position, start):
                raise InputError(
                    f"the state at step {self.position['step']:,} is superseded: attempt {number} "
                    f"of {where} went on from an earlier point, at step {start['step']:,}"
                )


def saved_tracker(state: Mapping[str, Any], clock: Clock) -> Tracker:
    """A tracker that holds these open episodes, to be continued or cut."""
    columns = {
        name: AGENT_TOTALS if name == AGENTS else Column(name, reduce)
        for name, reduce in state["columns"].items()
    }
    tracker = Tracker(state["num_envs"], state["autoreset"], columns, clock=clock)
    tracker.load_state_dict(state)
    return tracker


@dataclass
class ResumeState:
    """What an attempt takes over from the ones before it."""

    state: RunState = field(default_factory=RunState)
    position: Position = field(default_factory=origin)
    open_rows: OpenRows = None
    next_ids: dict[int, int] = field(default_factory=dict)  # By range.
    next_evaluation: int = 0
    curves: CurveNames = field(default_factory=CurveNames)
    columns: set[str] = field(default_factory=set)
    unmarked: tuple[Summary, Summary] = (Summary(), Summary())  # The open iteration so far.
    trackers: list[dict[str, Any]] | None = None  # Only a saved state has these two.
    paused: list[bool] | None = None

    def add(self, chunk: Chunk) -> None:
        """Take in the next of the rows that are kept."""
        if chunk.state.iterations != self.state.iterations:
            self.unmarked = Summary(), Summary()
        self.state, self.open_rows = chunk.state, chunk.open_rows
        for name in chunk.tables.keys() & EPISODE_TABLES:
            part = live_rows(name, chunk.tables[name])
            self.columns.update(part.column_names)
            self._note_ids(part["episode"].to_numpy()[is_training(name, part)])
            if name != "episodes":
                last = int(part["evaluation"].fill_null(-1).to_numpy().max(initial=-1))
                self.next_evaluation = max(self.next_evaluation, last + 1)
        for episodes in evaluations_in(chunk):
            self.curves.label(episodes, chunk.state.main_evaluation)
        episodes = training_episodes(chunk).iteration(self.state.iterations)
        returns, lengths = self.unmarked
        self.unmarked = returns + episodes.summary(), lengths + episodes.summary("length")

    def cut_open(self, first_range: int) -> Episodes:
        """The episodes that a crash left open. Where the journal has only their total, one row."""
        state = self.state
        listed = self.open_rows or {
            "episode": [self.next_ids.get(first_range, first_range * IDS_PER_SOURCE)],
            "step": [state.step - 1],
            "env": [0],
            "episode_return": [np.nan],
            "length": [state.open_steps],
        }
        rows = {
            name: restored(items, np.empty(len(items), CORE_COLUMNS[name]))
            for name, items in listed.items()
        }
        self._note_ids(rows["episode"])
        return Episodes(no_rows(), rows).with_columns(
            end="cut", time=state.time, reason="cut", iteration=state.iterations
        )

    def _note_ids(self, ids: Array) -> None:
        ranges = ids // IDS_PER_SOURCE
        for number in np.unique(ranges).tolist():
            following = int(ids[ranges == number].max()) + 1
            self.next_ids[number] = max(following, self.next_ids.get(number, 0))


def copy_rows(chunks: Iterable[Chunk], saved: SavedState | None, journal: Path) -> ResumeState:
    """Write every row, or with a `saved` state the rows up to it and the rest as superseded."""
    resumed, held = ResumeState(), origin()
    with replacing(journal) as file:
        for chunk in gathered(_rolled_back(chunks, saved, held), compact.CHUNK_ROWS):
            resumed.add(chunk)
            file.write(encode(chunk))
        if saved and not within(saved.position, held):
            raise InputError(
                f"the state at step {saved.position['step']:,} is beyond the rows of "
                f"{journal.parent.parent}, which are damaged after step {held['step']:,}; "
                "resume from an earlier state, or with resume=True"
            )
        last = Chunk(saved.counters, {}) if saved else Chunk(resumed.state, {}, resumed.open_rows)
        resumed.add(last)
        file.write(encode(last))
    resumed.position = saved.position if saved else held
    if saved:
        resumed.trackers, resumed.paused = saved.trackers, saved.paused
    return resumed


def _rolled_back(
    chunks: Iterable[Chunk], saved: SavedState | None, held: Position
) -> Iterator[Chunk]:
    """Each chunk with its rows as they now stand. `held` counts the rows that were live."""
    for chunk in chunks:
        held["step"] = chunk.state.step
        parts: dict[str, list[pa.Table]] = {}
        for name, part in chunk.tables.items():
            live = ~is_superseded(name, part)
            first, held[name] = held[name], held[name] + int(live.sum())
            if saved and held[name] > saved.position[name]:
                late = live & (first + live.cumsum() > saved.position[name])
                parts.setdefault(name, []).append(part.filter(~late))
                target, rows = _superseded(name, part.filter(late))
                parts.setdefault(target, []).append(rows)
            else:
                parts.setdefault(name, []).append(part)
        tables = {name: stacked(name, own) for name, own in parts.items() if any(map(len, own))}
        if saved and not within(held, saved.position):
            yield Chunk(saved.counters, tables)
        else:
            yield chunk._replace(tables=tables)


def _superseded(table: str, part: pa.Table) -> tuple[str, pa.Table]:
    """The table that keeps these rows from now on, and the rows as it holds them."""
    if table in EPISODE_TABLES:
        return "excluded", with_columns(part, reason=pa.repeat("superseded", len(part)))
    return "superseded", with_columns(part, table=pa.repeat(table, len(part)))
