"""Scoring a policy on the first N episodes to start."""

from contextlib import closing
from typing import Any

import numpy as np

from rollbook.envs.adapters.pettingzoo import Team
from rollbook.envs.make import open_envs
from rollbook.envs.normalisers import Statistics
from rollbook.envs.protocol import Envs, first_seed
from rollbook.episodes.columns import ColumnSpecs, keyed_by_name, warn_of_unseen
from rollbook.episodes.table import Context, Episodes
from rollbook.episodes.tracker import Tracker
from rollbook.rollouts.arguments import check_counts, env_config_for
from rollbook.rollouts.collector import Collector, player_for
from rollbook.rollouts.normalising import as_trained
from rollbook.rollouts.players import Player
from rollbook.rollouts.policies import Actor, as_actor
from rollbook.rollouts.teams import play_team
from rollbook.settings import STEP_CAP

DEFAULT_NUM_ENVS = 16


def evaluate(
    policy: Any,
    env: Any,
    episodes: int = 10,
    *,
    num_envs: int | None = None,
    seed: int = 0,
    deterministic: bool | None = None,
    columns: ColumnSpecs | None = None,
    step_cap: int = STEP_CAP,
    **env_options: Any,
) -> Episodes:
    """Play exactly `episodes` episodes, each to its end. Row k is episode k, seeded from (seed, k).

    `env` is a name, a function that makes one env, or a ready env. `env_options` are `env_kwargs`,
    `wrappers`, `max_episode_steps` and `action_repeat`. An episode longer than `step_cap` is an
    error, so that an env that never ends cannot hang the program.
    """
    played = play_evaluation(
        policy,
        env,
        episodes,
        num_envs=num_envs,
        seed=seed,
        deterministic=deterministic,
        columns=columns,
        step_cap=step_cap,
        **env_options,
    )
    warn_of_unseen(played.context.unseen)
    return played


def play_evaluation(
    policy: Any,
    env: Any,
    episodes: int = 10,
    *,
    num_envs: int | None = None,
    seed: int = 0,
    deterministic: bool | None = None,
    columns: ColumnSpecs | None = None,
    step_cap: int = STEP_CAP,
    statistics: Statistics | None = None,
    **env_options: Any,
) -> Episodes:
    """`evaluate` for a run, which brings its training's `statistics` and warns for itself."""
    check_counts(seed, episodes=episodes, num_envs=num_envs, step_cap=step_cap)
    env_config = env_config_for(env, columns, env_options)
    with closing(open_envs(env_config, num_envs, min(episodes, DEFAULT_NUM_ENVS))) as envs:
        if isinstance(envs, Team):
            return play_team(
                policy, envs.env, episodes, seed, env_config.columns, step_cap, deterministic
            )
        actor = as_actor(policy, deterministic, on_device=envs.on_device)
        with as_trained(actor, envs, statistics) as actor:
            return Evaluator(envs, env_config.columns, step_cap)(actor, episodes, seed)


class Evaluator:
    """Keeps its envs and compiled programs from one evaluation to the next."""

    def __init__(self, envs: Envs, columns: Any, step_cap: int = STEP_CAP):
        self.envs = envs
        self._columns = keyed_by_name(columns)
        self._step_cap = step_cap
        self._player: Player | None = None

    def __call__(self, actor: Actor, episodes: int, seed: int) -> Episodes:
        """Every env plays one episode a round, so the quotas are fixed before any episode ends."""
        self._player = self._player or player_for(self.envs, actor)
        rng, width, rounds = np.random.default_rng([seed, 1]), self.envs.num_envs, []
        for first in range(0, episodes, width):
            tracker = Tracker(width, columns=self._columns)
            collector = Collector(self._player, tracker, rng, samples=False)
            collector.reset(actor, first_seed(seed) + first, seed_each_episode=True)
            for _ in collector.finish(actor, first + np.arange(width) < episodes, self._step_cap):
                pass
            rounds.append(in_start_order(tracker.drain(), first))
        return Episodes.concat(rounds).with_context(shaped=self.envs.reward == "shaped")


def in_start_order(played: Episodes, first: int) -> Episodes:
    """One round's episodes, numbered from `first` by env. That number is also their step."""
    invalid = played.excluded.where(reason="invalid")
    table = Episodes(played.rows, invalid.rows, Context(unseen=played.context.unseen))
    numbered = table.with_columns(
        episode=lambda rows: first + rows["env"], step=lambda rows: first + rows["env"]
    )
    return Episodes.concat([numbered])
