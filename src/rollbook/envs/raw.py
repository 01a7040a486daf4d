"""Picking the raw reward and the game's end out of a step, inside somebody's compiled loop."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class RawStep(NamedTuple):
    """What `Run.record` counts. Stack these over time, as `lax.scan` does."""

    rewards: Any
    terminated: Any
    truncated: Any
    pauses: Any  # The env's next row only resets it, or only takes up its next life.


def raw_step(
    reward: Any, done: Any, truncated: Any = None, info: Mapping[str, Any] | None = None
) -> RawStep:
    """From one step's results, as the env gave them. It only computes, so it is safe under `jit`.

    It knows EnvPool, ale-py, Brax, gymnax and gymnax's `LogWrapper` by their info keys.
    """
    info, done = info or {}, done != 0
    if truncated is None:  # `done` then covers both endings.
        truncated = done & (info.get("truncation", info.get("TimeLimit.truncated", 0)) != 0)
        done = done & ~truncated
    truncated = truncated != 0
    pauses = (done | truncated) & ("elapsed_step" in info or "episode_frame_number" in info)
    if "elapsed_step" in info and "lives" in info:
        reward, done = info["reward"], done & (info["terminated"] != 0)
    elif "returned_episode_returns" in info:
        reward = info["returned_episode_returns"] * (done | truncated)
    return RawStep(reward, done, truncated, pauses)
