"""Bringing the learner and the envs to an attempt's first step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollbook.algorithms.learner import Learner, Pretraining, Scalars
from rollbook.envs.protocol import Envs, first_seed
from rollbook.episodes.table import Array
from rollbook.networks.observations import Space, first_origins, with_origins
from rollbook.rollouts.players import Player
from rollbook.settings import Settings
from rollbook.training import setup
from rollbook.training.resuming import Resumption

TRAINING_STREAM = 1


class Beginning(NamedTuple):
    learner: Learner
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

    def fresh(self, state: Any, envs: Envs, learner_for: Callable[[Space], Learner]) -> Beginning:
        learner, settings, offline = self.learner, self.settings, None
        state = setup.with_first_weights(learner, state, settings, envs)
        self.player.reset(learner.policy(state), self.seed, seed_each_episode=False)
        if settings.init_from is None:
            space, first = envs.observation_space, self.player.observations()
            if origins := first_origins(space, first, centre=settings.normalise_obs):
                learner = learner_for(with_origins(space, origins))  # Its state stays the same.
        if isinstance(learner, Pretraining):
            play = setup.rehearsal(envs, settings, self.play_rng)
            state, offline = learner.pretrain(state, play, self.learn_rng)
            self.player.reset(learner.policy(state), self.seed, seed_each_episode=False)
        return Beginning(learner, state, offline=offline)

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
        return Beginning(self.learner, state, cut if step else None)
