"""skrl."""

from typing import Any, TypeVar, cast

import numpy as np

from rollbook.episodes.summary import Summary
from rollbook.errors import InputError
from rollbook.runs.run import Run

__all__ = ["Run", "recorded"]  # Both in one line of the user's script.

Agent = TypeVar("Agent", bound=type)
RETURN, LENGTH = "Reward / Total reward", "Episode / Total timesteps"
STATISTICS = ("mean", "min", "max")


def recorded(agent_class: Agent, run: Run) -> Agent:
    """The agent class, with its episode curves and its choice of best agent taken from the run.

    The run must track the env: `wrap_env(run.track(env))`. The agent's other curves reach the run.
    """

    class Recorded(agent_class):  # type: ignore[misc,valid-type]
        _returns = _lengths = Summary()  # Of the episodes since the last write.

        def post_interaction(self, *, timestep: int, timesteps: int) -> None:
            steps, write, save = timestep + 1, self.write_interval, self.checkpoint_interval
            if (write > 0 and steps % write == 0) or (save > 0 and steps % save == 0):
                if run.step == run.first_step:
                    raise InputError("the run has seen no step; train on wrap_env(run.track(env))")
                self._returns += run.end_iteration()
                self._lengths += run.last_iteration.lengths
                # skrl picks its best agent by these, and no such choice may rest on an early mean.
                self._show(Summary() if self._returns.early else self._returns)
            super().post_interaction(timestep=timestep, timesteps=timesteps)

        def write_tracking_data(self, *, timestep: int, timesteps: int) -> None:
            self._show(self._returns)
            self._returns = self._lengths = Summary()
            run.log({tag: _reduced(tag, values) for tag, values in self.tracking_data.items()})
            super().write_tracking_data(timestep=timestep, timesteps=timesteps)

        def _show(self, returns: Summary) -> None:
            for name, summary in ((RETURN, returns), (LENGTH, self._lengths)):
                for statistic in STATISTICS:
                    self.tracking_data.pop(f"{name} ({statistic})", None)
                    if summary.count:
                        self.tracking_data[f"{name} ({statistic})"] = [getattr(summary, statistic)]

    Recorded.__name__ = Recorded.__qualname__ = agent_class.__name__  # skrl names folders by it.
    return cast(Agent, Recorded)


def _reduced(tag: str, values: list[float]) -> Any:
    """As skrl itself does."""
    if tag.endswith("(min)"):
        return np.min(values)
    return np.max(values) if tag.endswith("(max)") else np.mean(values)
