"""PettingZoo's parallel envs. The score is the team's: the sum over all agents."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollbook.envs.batching import as_reward
from rollbook.envs.columns import read_single
from rollbook.envs.hooks import Hooks
from rollbook.envs.protocol import Envs
from rollbook.envs.proxy import Tracked
from rollbook.envs.scoring import ROUNDING
from rollbook.envs.wrappers import comes_from, is_instance, walk
from rollbook.episodes.agents import AGENTS, AgentTotals
from rollbook.episodes.columns import AGENT_TOTALS, Column, StepView, keyed_by_name
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError


def check_parallel(env: Any) -> None:
    if not is_instance(env, "pettingzoo", "ParallelEnv"):
        raise InputError("PettingZoo's turn-based envs are not supported; use parallel_env()")


def team_columns(env: Any, columns: Mapping[str, Column]) -> dict[str, Column]:
    check_parallel(env)
    return {**keyed_by_name(columns), AGENTS: AGENT_TOTALS}


class TeamProbe:
    """Sees whether wrappers change what the env at the bottom pays the team."""

    def __init__(self, env: Any, hooks: Hooks):
        self.shaped = False
        self._paid: list[float] = []
        *_, self._base = walk(env)
        while inner := vars(self._base).get("aec_env"):  # A turn-based env, made parallel.
            *_, self._base = walk(inner)
        if self._base is not env:
            hooks.add_outermost(self._base, {"step": self._base_steps})
            hooks.add_outermost(env, {"step": self._top_steps})

    def _base_steps(self, step: Callable[..., Any], /, *args: object, **options: object) -> object:
        result = step(*args, **options)
        rewards = self._base.rewards if result is None else result[1]
        self._paid += map(as_reward, rewards.values())
        return result

    def _top_steps(self, step: Callable[..., Any], /, *args: object, **options: object) -> object:
        self._paid = []
        result = step(*args, **options)
        difference = sum(map(as_reward, result[1].values())) - sum(self._paid)
        self.shaped |= abs(difference) > ROUNDING * sum(map(abs, self._paid))
        return result


def team_probes(vector_env: object, hooks: Hooks) -> list[TeamProbe]:
    """For the parallel envs that one of SuperSuit's vector envs has in this process."""
    own = vars(vector_env) if comes_from(vector_env, "supersuit") else {}
    probes = [probe for each in own.get("vec_envs", ()) for probe in team_probes(each, hooks)]
    return [TeamProbe(own["par_env"], hooks)] if "par_env" in own else probes


class TrackedTeam(Tracked):
    __slots__ = ("_playing", "_reset_info", "_totals")

    def __init__(self, env: Any, tracker: Tracker, columns: Mapping[str, Column], hooks: Hooks):
        super().__init__(env, tracker, columns, hooks)
        self._reset_info: object = None
        self._playing = False
        self._totals = AgentTotals()

    def reset(self, *args: Any, **options: Any) -> Any:
        if self._calls.missed:
            self._cut_episodes()
        result = self._calls.make(self._inner.reset, args, options)
        self._tracker.reset(by_loop=True)
        self._reset_info = result[1] if isinstance(result, tuple) else None
        self._playing, self._totals = True, AgentTotals()
        return result

    def step(self, actions: Mapping[Any, Any]) -> Any:
        if self._calls.closed:
            self._warn_unseen()
            return self._inner.step(actions)
        if self._calls.missed:
            self._cut_episodes()
        if not self._playing:
            self._tracker.mark_partial()
        acted = list(self._inner.agents)
        try:
            result = self._calls.make(self._inner.step, (actions,), {})
        except BaseException:
            self._tracker.mark_partial()  # The step may have happened, unseen.
            raise
        obs, rewards, terminated, truncated, infos = result
        team = self._totals.add(rewards, acted)
        # A leaver is in the dicts one last time, so only `agents` says when the episode is over.
        over = not self._inner.agents
        view = StepView(obs, actions, rewards, terminated, truncated, infos)
        values = read_single(self._columns, view, self._reset_info)
        # The totals so far go with every step, since the loop may end the episode at any.
        values[AGENTS] = np.full(1, None)
        values[AGENTS][0] = self._totals
        self._tracker.step(team, over and any(terminated.values()), over, values)
        self._calls.counted, self._reset_info = True, None
        if over:
            self._totals = AgentTotals()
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
