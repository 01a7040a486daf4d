"""How to read a vector env that somebody else built. Tracking and driving share these."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import gymnasium

from rollbook.episodes.columns import StepView
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array


class Counts(NamedTuple):
    """One step as a tracker takes it: the raw score, and flags that end whole games only."""

    score: Any
    terminated: Any
    truncated: Any
    envs: Any = None
    idle: Any = None
    restarted: Array | None = None  # Envs that abandoned their game just before this row.


class Convention(ABC):
    """Translates what one library's vector env returns. It never steps or changes the env."""

    num_envs: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    reward: Reward
    autoreset: str  # What the env does.
    marks_idle = False  # Whether `counts` marks reset-only rows, leaving the tracker none to infer.

    def __init__(self, env: Any):
        self.env = env

    @abstractmethod
    def counts(self, result: Any) -> Counts:
        """To be called once for every result of `step`, in order."""

    def view(self, result: Any, actions: Any) -> StepView:
        """The result, with the final observation and info for envs that have just ended."""
        obs, rewards, terminated, truncated, info = result
        return StepView(obs, actions, rewards, terminated, truncated, info)

    @abstractmethod
    def after_reset(self, mask: Array | None, result: Any) -> tuple[Array | None, Array | None]:
        """Envs that began a new game (None: all), and envs whose score is lost (None: none)."""

    @abstractmethod
    def mid_episode(self) -> Array:
        """Before a first step with no reset seen: the envs that are not at an episode's start."""

    def time_limit(self) -> int | None:
        return None
