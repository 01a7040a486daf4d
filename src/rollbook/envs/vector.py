"""How to read a vector env that somebody else built. Tracking and driving share these."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rollbook.envs.protocol import HostEnvs
from rollbook.episodes.columns import Column, StepView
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


class VectorEnvAdapter(ABC):
    """Translates what one library's vector env returns. It never steps or changes the env."""

    num_envs: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    reward: Reward
    autoreset: str  # What the env does.
    marks_idle = False  # Whether `counts` marks reset-only rows, leaving the tracker none to infer.
    counts_in_results = False  # Whether to ask `begun_before` in place of `mid_episode`.
    starts_at_random = False  # Whether an episode may begin part-way, even after a reset.

    def __init__(self, env: Any):
        self.env = env

    @abstractmethod
    def counts(self, result: Any) -> Counts:
        """To be called once for every result of `step`, in order."""

    def view(self, result: Any, actions: Any) -> StepView:
        """The result, with the final observation and info for envs that have just ended."""
        obs, rewards, terminated, truncated, info = result
        return StepView(obs, actions, rewards, terminated, truncated, info)

    def reset_mask(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Array | None:
        """The envs that a call of `reset` asks for. Read first: Gymnasium pops it from the dict."""
        mask = (keywords.get("options") or {}).get("reset_mask")
        return None if mask is None else np.array(mask, bool)

    @abstractmethod
    def after_reset(self, mask: Array | None, result: Any) -> tuple[Array | None, Array | None]:
        """Envs that began a new game (None: all), and envs whose score is lost (None: none)."""

    def mid_episode(self) -> Array:
        """Before a first step with no reset seen: envs not known to be at an episode's start."""
        return np.ones(self.num_envs, bool)

    def begun_before(self, result: Any) -> Array:
        """The same, read from a step's result, for envs whose counter is only there."""
        return self.mid_episode()

    def time_limit(self) -> int | None:
        return None

    @abstractmethod
    def driver(self, columns: Mapping[str, Column], *, owned: bool) -> HostEnvs:
        """The env in the step protocol, for Rollbook to play."""
