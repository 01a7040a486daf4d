"""Per-agent returns, which travel with their episode's row."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

AGENTS = "agents"  # The column that holds each episode's `AgentTotals`.


class AgentTotals(dict[str, tuple[float, int]]):
    """(return, steps acted) by agent, in one episode."""

    def add(self, rewards: Mapping[Any, Any], acted: Collection[Any]) -> float:
        """Take in one step, and return the team's reward. An agent may be paid before it acts."""
        team = 0.0
        for agent in {**dict.fromkeys(acted), **rewards}:
            reward = float(np.asarray(rewards.get(agent, 0.0)).item())
            total, length = self.get(str(agent), (0.0, 0))
            self[str(agent)] = total + reward, length + (agent in acted)
            team += reward
        return team


def agent_rows(rows: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """One row per agent and episode: the episode's own columns, with the agent's figures."""
    found = [
        (index, agent, *figures)
        for index, totals in enumerate(rows.get(AGENTS, ()))
        for agent, figures in (totals or {}).items()
    ]
    indices, agents, returns, lengths = zip(*found, strict=True) if found else ((),) * 4
    shared = {name: values[list(indices)] for name, values in rows.items() if name != AGENTS}
    return shared | {
        "agent": np.array(agents, object),
        "episode_return": np.array(returns, np.float64),
        "length": np.array(lengths, np.int64),
    }
