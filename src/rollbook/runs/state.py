"""The counters that go with every commit: what cannot be derived from the rows."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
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

    @property
    def shaped(self) -> bool:
        return any(source.reward == "shaped" for source in self.sources)

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = vars(self) | {"sources": list(map(asdict, self.sources))}
        unseen = {name: list(each) for name, each in data.pop("unseen_columns").items()}
        rare = {"unseen_columns": unseen, "notes": list(data.pop("notes"))}
        return data | {key: value for key, value in rare.items() if value}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "RunState":
        nested: dict[str, Any] = {
            "sources": tuple(Source(**each) for each in data.get("sources", ())),
            "unseen_columns": {k: Unseen(*v) for k, v in data.get("unseen_columns", {}).items()},
            "notes": tuple(data.get("notes", ())),
        }
        return cls(**data | nested)
