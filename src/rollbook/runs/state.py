"""The counters that go with every commit: what cannot be derived from the rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Unseen


@dataclass(frozen=True)
class Source:
    """One tracked batch of envs, and where its scores come from."""

    first_env: int
    num_envs: int
    reward: Reward


@dataclass(frozen=True)
class RunState:
    step: int = 0
    time: float = 0.0
    iterations: int = 0
    open_episodes: int = 0
    open_steps: int = 0
    reset_only: int = 0
    early_until: int = 0
    sources: tuple[Source, ...] = ()
    evaluations_shaped: bool = False
    # The journal holds these columns' defaults, which count only once some step has had a value.
    unseen_columns: Mapping[str, Unseen] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # What a reader of the run's figures must know.
    main_evaluation: str | None = None  # The first name that the user did not choose.

    @property
    def shaped(self) -> bool:
        return any(source.reward == "shaped" for source in self.sources)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "sources": [dict(vars(each)) for each in self.sources],
            "unseen_columns": {name: list(each) for name, each in self.unseen_columns.items()},
            "notes": list(self.notes),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RunState":
        """A counter that is missing has its default, and one of a later version is passed over."""
        known = {name: data[name] for name in cls.__dataclass_fields__ if name in data}
        known["sources"] = tuple(Source(**each) for each in data.get("sources", ()))
        known["unseen_columns"] = {k: Unseen(*v) for k, v in data.get("unseen_columns", {}).items()}
        known["notes"] = tuple(data.get("notes", ()))
        return cls(**known)
