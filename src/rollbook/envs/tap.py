"""The raw score of a Gymnasium env, from beneath the wrappers that Rollbook applies."""

from typing import Any

import gymnasium

from rollbook.envs.scoring import Lives, Scorer
from rollbook.envs.wrappers import Layers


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

    def take(self, done: bool, truncated: bool) -> tuple[float, bool]:
        if self._below and done and truncated and not self._over:  # A limit above has ended it.
            self._score += self._below.read(0.0, True, True, {})[0]
        score, self._score = self._score, 0.0
        return score, self._over


class TapScorer:
    def __init__(self, tap: Tap, layers: Layers):
        self._tap, self._lives = tap, Lives(layers)

    def read(self, reward: float, done: bool, truncated: bool, info: Any) -> tuple[float, bool]:
        score, over = self._tap.take(done, truncated)
        lost_a_life = self._lives.lost(truncated, info)
        return score, done and (over or not lost_a_life)

    def restart(self) -> bool:
        return False  # The tap sees resets for itself.
