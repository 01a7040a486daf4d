"""The raw score and the game's end, for Gymnasium envs whose wrappers change them."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rollbook.envs.wrappers import Layers, is_recorder, walk, wrapper_names
from rollbook.episodes.table import Array


class Scorer(Protocol):
    def read(self, reward: float, done: bool, truncated: bool, info: Any) -> tuple[float, bool]:
        """This step's share of the score, and whether the whole game is over."""

    def restart(self) -> bool:
        """Forget the game in progress. Returns whether a lives wrapper may be going on with it."""


class Lives:
    """Tells a lost life from other endings that the env underneath did not make."""

    def __init__(self, layers: Layers):
        self._named, self._before = layers.has_lives, None

    def lost(self, truncated: bool, info: Mapping[str, Any]) -> bool:
        """To be asked at every step."""
        before, lives = self._before, info.get("lives")
        self._before = lives
        fell = before is not None and lives is not None and 0 < lives < before
        return not truncated and (self._named or fell)


class RecordScorer:
    """Takes the whole score, at the game's end, from an inner recorder's entry in the info."""

    def __init__(self, layers: Layers, recorder: Any = None):
        self._layers, self._lives, self._recorder = layers, Lives(layers), recorder
        self._seen, self._playing = 0.0, False

    @classmethod
    def of(cls, env: Any) -> "tuple[RecordScorer | None, Layers]":
        """For a single env in this process: a scorer if it needs one, and its layers."""
        names = wrapper_names(env)
        layers = Layers.of(names, within_reach=True)
        named = zip(walk(env), names, strict=False)
        recorders = (layer for layer, name in named if is_recorder(name))
        return cls(layers, next(recorders)) if layers.uses_record else None, layers

    def read(self, reward: float, done: bool, truncated: bool, info: Any) -> tuple[float, bool]:
        if not self._layers.uses_record:
            return reward, done
        self._seen, self._playing = self._seen + float(reward), True
        lost_a_life = self._lives.lost(truncated, info)
        if not done:
            return 0.0, False
        # A recorder can be given any key to write under.
        entries = (info.get("episode"), *info.values())
        record = next(filter(_is_record, entries), None)
        if record is None and lost_a_life:
            return 0.0, False
        seen, self._seen, self._playing = self._seen, 0.0, False
        if record is not None:
            return float(np.sum(record["r"])), True
        if self._recorder is not None:  # A wrapper outside it has ended the episode.
            own = vars(self._recorder)
            return float(np.sum(own.get("episode_returns", own.get("rewards")), dtype=float)), True
        if not self._layers.distorted:
            return seen, True
        warnings.warn(
            "a wrapper ended an episode outside the env's statistics wrapper, so its raw score is "
            "unknown and it is excluded as invalid; put that wrapper inside the statistics wrapper",
            stacklevel=1,
        )
        return math.nan, True

    def restart(self) -> bool:
        doubtful, self._seen, self._playing = self._playing and self._layers.has_lives, 0.0, False
        return doubtful


def _is_record(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "r" in entry and "l" in entry


class BatchScorer:
    """A `RecordScorer` for each env of a vector env."""

    def __init__(self, each: Sequence[Layers]):
        self._scorers = [RecordScorer(layers) for layers in each]

    @classmethod
    def of(cls, each: Sequence[Layers]) -> "BatchScorer | None":
        return cls(each) if any(layers.uses_record for layers in each) else None

    def read(
        self,
        rewards: Array,
        done: Array,
        truncated: Array,
        info_of: Callable[[int], Any],
        lives: Any,
    ) -> tuple[Array, Array]:
        """(score, game over). `info_of` is asked only about envs that are done."""
        scores, over = [], []
        steps = zip(self._scorers, rewards.tolist(), done.tolist(), truncated.tolist(), strict=True)
        for env, (scorer, reward, ended, timed_out) in enumerate(steps):
            info = info_of(env) if ended else {} if lives is None else {"lives": lives[env]}
            score, game_over = scorer.read(reward, ended, timed_out, info)
            scores.append(score)
            over.append(game_over)
        return np.array(scores), np.array(over)

    def restart(self, mask: Array) -> Array:
        """Returns the envs whose game may be going on all the same."""
        pairs = zip(self._scorers, mask, strict=True)
        return np.array([bool(wanted) and scorer.restart() for scorer, wanted in pairs])
