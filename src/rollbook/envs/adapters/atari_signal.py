"""What the learner sees of an Atari game that Rollbook builds. The record keeps the whole game."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollbook.envs.protocol import Step


class AtariSignal(NamedTuple):
    clip: bool
    lives_end_episodes: bool

    @classmethod
    def take(cls, keywords: dict[str, Any], clip: str, *lives: str) -> "AtariSignal":
        """Remove the library's own options, which would spoil the score. Both default to on."""
        given = [keywords.pop(name) for name in lives if name in keywords]
        return cls(bool(keywords.pop(clip, True)), any(given) or not given)

    def apply(self, step: Step, lives_before: Any, info: Mapping[str, Any], xp: Any) -> Step:
        over = (step.terminated | step.truncated) & ~step.idle
        lost = (info["lives"] < lives_before) & ~step.idle & self.lives_end_episodes
        return step._replace(
            reward=xp.sign(step.reward) if self.clip else step.reward,
            terminated=step.terminated | (lost & ~over),
            score=step.reward,
            game_over=over,
        )
