"""The counters that go with every commit: what cannot be derived from the rows."""

from dataclasses import dataclass
from typing import Any

from rollbook.episodes.scores import Reward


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

    @property
    def shaped(self) -> bool:
        return any(source.reward == "shaped" for source in self.sources)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "RunState":
        return cls(**{**data, "sources": tuple(Source(**s) for s in data.get("sources", ()))})
