"""Bringing the learner and the envs to an attempt's first step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollbook.algorithms.learner import Learner, Pretraining, Scalars
from rollbook.envs.protocol import Envs, first_seed
from rollbook.episodes.table import Array
from rollbook.rollouts.players import Player
from rollbook.settings import Settings
from rollbook.training import setup
from rollbook.training.resuming import Resumption

TRAINING_STREAM = 1


class Beginning(NamedTuple):
    state: Any
    cut: Array | None = None  # Envs whose open episodes could not be brought back.
    offline: Scalars | None = None


@dataclass
class Opening:
    learner: Learner
    player: Player
    settings: Settings
    play_rng: np.random.Generator
    learn_rng: np.random.Generator

    @property
    def seed(self) -> int:
        return first_seed(self.settings.seed, TRAINING_STREAM)

    def fresh(self, state: Any, envs: Envs) -> Beginning:
        learner, offline = self.learner, None
        state = setup.with_first_weights(learner, state, self.settings, envs)
        if isinstance(learner, Pretraining):
            play = setup.rehearsal(envs, self.settings, self.play_rng)
            state, offline = learner.pretrain(state, play, self.learn_rng)
        self.player.reset(learner.policy(state), self.seed, seed_each_episode=False)
        return Beginning(state, offline=offline)

    def restored(self, like: Any, last: Resumption) -> Beginning:
        data, step = last.snapshot.data, last.checkpoint.about["step"]
        self.play_rng.bit_generator.state = data["collector"]["rng"]
        self.learn_rng.bit_generator.state = data["rng"]
        if (replay := getattr(self.learner, "replay", None)) is not None:
            from rollbook.replay.saving import restore

            restore(replay, data["replay"], last.snapshot.pieces)
        state = last.checkpoint.learner_state(like)
        # Envs that must begin anew do not repeat the run's first episodes.
        seed = first_seed(self.seed, step) if step else self.seed
        actor = self.learner.policy(state)
        cut = self.player.restore(actor, data["collector"]["player"], seed)
        return Beginning(state, cut if step else None)
