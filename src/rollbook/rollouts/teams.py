"""Evaluating policies in a multi-agent env."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook.envs.adapters.pettingzoo import TeamProbe, TrackedTeam, team_columns
from rollbook.envs.batching import stacker, unstack
from rollbook.envs.hooks import Hooks
from rollbook.envs.protocol import first_seed
from rollbook.envs.proxy import stop_tracking
from rollbook.episodes.columns import Column
from rollbook.episodes.table import Episodes
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.rollouts.collector import too_long
from rollbook.rollouts.policies import Actor, as_actor


def play_team(
    policy: Any,
    env: Any,
    episodes: int,
    seed: int,
    columns: Mapping[str, Column],
    cap: int,
    deterministic: bool | None,
) -> Episodes:
    """`policy` is one for all agents, or a mapping by agent. Each acts on a batch of 1."""
    tracker = Tracker(1, "disabled", team_columns(env, columns))
    probe = TeamProbe(env, hooks := Hooks())
    tracked = TrackedTeam(env, tracker, columns, hooks)
    try:
        _play(policy, tracked, episodes, seed, cap, deterministic)
    finally:
        stop_tracking(tracked)
    played = tracker.drain().with_columns(step=lambda rows: rows["episode"])
    return played.with_context(open_counts={}, early_until=0, shaped=probe.shaped)


def _play(
    policy: Any, env: TrackedTeam, episodes: int, seed: int, cap: int, deterministic: bool | None
) -> None:
    rng = np.random.default_rng([seed, 1])
    for number in range(episodes):
        obs, infos = env.reset(seed=first_seed(seed) + number)
        seats: dict[Any, _Seat] = {}
        for _ in range(cap):
            for agent in set(env.agents) - seats.keys():
                if isinstance(policy, Mapping) and agent not in policy:
                    raise InputError(f"there is no policy for agent {agent!r}")
                own = policy[agent] if isinstance(policy, Mapping) else policy
                seats[agent] = _Seat(as_actor(own, deterministic), env.observation_space(agent))
            actions = {a: seats[a].act(obs[a], infos.get(a, {}), rng) for a in env.agents}
            obs, *_, infos = env.step(actions)
            if not env.agents:
                break
        else:
            raise too_long(cap)


class _Seat:
    """One agent's policy and its state."""

    def __init__(self, actor: Actor, space: Any):
        self._actor, self._stack = actor, stacker(space)
        self._state, self._starts = actor.initial_state(1), np.ones(1, bool)

    def act(self, obs: Any, info: Mapping[str, Any], rng: np.random.Generator) -> Any:
        mask = info.get("action_mask", obs.get("action_mask") if isinstance(obs, Mapping) else None)
        actions, self._state = self._actor.sample(
            self._stack([obs]),
            self._state,
            self._starts,
            None if mask is None else np.array([mask], bool),
            self._actor.noise(rng, 1, 1)[0],
        )
        self._starts = np.zeros(1, bool)
        return unstack(self._actor.to_env(actions), 1)[0]
