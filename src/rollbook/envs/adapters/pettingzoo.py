"""PettingZoo's parallel envs. The score is the team's: the sum over all agents."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook.envs.protocol import Envs
from rollbook.envs.proxy import Tracked
from rollbook.envs.wrappers import class_names
from rollbook.episodes.agents import AGENTS, AgentTotals
from rollbook.episodes.columns import AGENT_TOTALS, ColumnSpecs, StepView
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError


def check_parallel(env: Any) -> None:
    if "ParallelEnv" not in class_names(env):
        raise InputError("PettingZoo's turn-based envs are not supported; use parallel_env()")


def team_columns(env: Any, columns: ColumnSpecs | None) -> dict[str, Any]:
    check_parallel(env)
    return {**(columns or {}), AGENTS: AGENT_TOTALS}


class TrackedTeam(Tracked):
    __slots__ = ("_playing", "_totals")

    def __init__(self, env: Any, tracker: Tracker):
        super().__init__(env, tracker)
        self._playing = False
        self._totals = AgentTotals()

    def reset(self, *args: Any, **options: Any) -> Any:
        result = self._inner.reset(*args, **options)
        self._tracker.reset()
        self._playing, self._totals = True, AgentTotals()
        return result

    def step(self, actions: Mapping[Any, Any]) -> Any:
        if not self._playing:
            self._tracker.mark_partial()
        acted = list(self._inner.agents)
        try:
            result = obs, rewards, terminated, truncated, infos = self._inner.step(actions)
        except BaseException:
            self._tracker.mark_partial()  # The step may have happened, unseen.
            raise
        team = self._totals.add(rewards, acted)
        # A leaver is in the dicts one last time, so only `agents` says when the episode is over.
        over = not self._inner.agents
        totals = np.full(1, None)
        if over:
            totals[0], self._totals = self._totals, AgentTotals()
        view = StepView(obs, actions, rewards, terminated, truncated, {**infos, AGENTS: totals})
        self._tracker.step(team, over and any(terminated.values()), over, view)
        self._playing = not over
        return result

    def _cut_episodes(self) -> None:
        self._playing = False
        super()._cut_episodes()


class Team(Envs):
    """One parallel env, to be evaluated."""

    num_envs = 1
    reward = "seen"

    def __init__(self, env: Any, *, owned: bool):
        self.env, self._owned = env, owned

    def close(self) -> None:
        if self._owned:
            self.env.close()
