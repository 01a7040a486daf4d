"""The raw score and the game's end, for Gymnasium envs whose wrappers change them."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import gymnasium
import numpy as np

from rollbook.envs.layers import Layers
from rollbook.episodes.table import Array


class Scorer(Protocol):
    def read(self, reward: float, done: bool, truncated: bool, info: Any) -> tuple[float, bool]:
        """This step's share of the score, and whether the whole game is over."""

    def restart(self) -> None:
        """Forget the game in progress."""


def _lost_a_life(layers: Layers, truncated: bool, info: Mapping[str, Any]) -> bool:
    """For an ending that the env underneath did not make."""
    return not truncated and (layers.has_lives or bool(info.get("lives")))


class RecordScorer:
    """Takes the whole score, at the game's end, from an inner recorder's `info["episode"]`."""

    def __init__(self, layers: Layers):
        self._layers = layers
        self._seen = 0.0

    def read(self, reward: float, done: bool, truncated: bool, info: Any) -> tuple[float, bool]:
        self._seen += float(reward)
        if not done:
            return 0.0, False
        record = info.get("episode")
        if record is None and _lost_a_life(self._layers, truncated, info):
            return 0.0, False
        seen, self._seen = self._seen, 0.0
        if record is not None:
            total = record["r"]
            return float(total.item() if hasattr(total, "item") else total), True
        if not self._layers.distorted:
            return seen, True
        warnings.warn(
            "a wrapper ended an episode outside the env's statistics wrapper, so its raw score is "
            "unknown and it is excluded as invalid; put that wrapper inside the statistics wrapper",
            stacklevel=1,
        )
        return math.nan, True

    def restart(self) -> None:
        self._seen = 0.0


class BatchScorer:
    """A `RecordScorer` for each env of a vector env."""

    def __init__(self, layers: Layers, num_envs: int):
        self._scorers = [RecordScorer(layers) for _ in range(num_envs)]

    def read(
        self, rewards: Array, done: Array, truncated: Array, info_of: Callable[[int], Any]
    ) -> tuple[Array, Array]:
        """(score, game over). `info_of` is asked only about envs that are done."""
        steps = zip(self._scorers, rewards.tolist(), done.tolist(), truncated.tolist(), strict=True)
        scores, over = zip(
            *(
                scorer.read(reward, ended, timed_out, info_of(env) if ended else None)
                for env, (scorer, reward, ended, timed_out) in enumerate(steps)
            ),
            strict=True,
        )
        return np.array(scores), np.array(over)

    def restart(self, mask: Array) -> None:
        for env in mask.nonzero()[0].tolist():
            self._scorers[env].restart()


class Tap(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sits below all shaping in an env that Rollbook builds, and hands the raw reward past it."""

    def __init__(self, env: gymnasium.Env[Any, Any], below: Scorer | None):
        super().__init__(env)
        self._below = below
        self._score, self._over = 0.0, False

    def reset(self, **options: Any) -> Any:
        self._score, self._over = 0.0, False
        if self._below:
            self._below.restart()
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        result = _, reward, terminated, truncated, info = self.env.step(action)
        score, over = float(reward), bool(terminated or truncated)
        if self._below:
            score, over = self._below.read(score, over, truncated, info)
        if not self._over:  # A careless repeat wrapper steps on past the end.
            self._score, self._over = self._score + score, over
        return result

    def take(self) -> tuple[float, bool]:
        score, self._score = self._score, 0.0
        return score, self._over


class TapScorer:
    def __init__(self, tap: Tap, layers: Layers):
        self._tap = tap
        self._layers = layers

    def read(self, reward: float, done: bool, truncated: bool, info: Any) -> tuple[float, bool]:
        score, over = self._tap.take()
        return score, done and (over or not _lost_a_life(self._layers, truncated, info))

    def restart(self) -> None:
        """The tap sees resets for itself."""
