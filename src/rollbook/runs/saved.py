"""The state that goes into a checkpoint, and whether a run can still go back to it.

A position is the clock and each table's count of live rows. Resuming only ever cuts tables short,
so a position keeps its meaning whether the rows lie in a journal or in Parquet.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rollbook.episodes.agents import AGENTS
from rollbook.episodes.clock import Clock
from rollbook.episodes.columns import AGENT_TOTALS, Column
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.runs.folder import FORMAT_VERSION, TABLES
from rollbook.runs.manifest import attempts
from rollbook.runs.state import RunState

Position = dict[str, int]
Resume = Mapping[str, Any] | Literal["restart"] | bool | None


def origin() -> Position:
    return dict.fromkeys(("step", *TABLES), 0)


def within(position: Position, limit: Position) -> bool:
    return all(count <= limit[name] for name, count in position.items())


def as_plain_data(
    manifest: dict[str, Any],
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
        "attempt_started": attempts(manifest)[-1]["started"],
        "position": position,
        "counters": counters.to_json(),
        "trackers": trackers,
        "paused": paused,
    }


@dataclass(frozen=True)
class Saved:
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
    def parse(cls, resume: Resume) -> "Saved | None":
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
    def _from(cls, data: Mapping[str, Any]) -> "Saved":
        saved = cls(
            {name: int(data["position"][name]) for name in origin()},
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

    def check(self, manifest: dict[str, Any], rank: int, where: object) -> None:
        if self.run is None:
            return
        history = attempts(manifest)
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
