"""Choosing the tracking proxy for an env."""

from collections.abc import Callable
from typing import Any

from rollbook.envs.adapters.pettingzoo import TrackedTeam, team_columns
from rollbook.envs.adapters.pools import Pool
from rollbook.envs.detect import compiled_adapter, vector_adapter
from rollbook.envs.proxy import Tracked
from rollbook.envs.scoring import RecordScorer
from rollbook.envs.track import TrackedEnv, TrackedPool, TrackedVector
from rollbook.envs.wrappers import comes_from, wrapper_classes
from rollbook.episodes.columns import ColumnSpecs
from rollbook.episodes.scores import Reward
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError

MakeTracker = Callable[[int, str, ColumnSpecs | None, Callable[[], Reward]], Tracker]


def tracked(env: Any, make_tracker: MakeTracker, columns: ColumnSpecs | None) -> Tracked:
    if isinstance(env, type) or not (hasattr(env, "step") and callable(env.step)):
        raise InputError(f"track() takes an env, not {env!r}")
    if compiled_adapter(env):
        raise InputError(
            f"{type(env).__name__} runs inside compiled code, where it cannot be watched; "
            "give its rewards and flags to run.record()"
        )
    if comes_from(env, "pettingzoo"):
        tracker = make_tracker(1, "disabled", team_columns(env, columns), lambda: "seen")
        return TrackedTeam(env, tracker)
    if adapter := vector_adapter(env):
        mode = "same_step" if adapter.marks_idle else adapter.autoreset
        tracker = make_tracker(adapter.num_envs, mode, columns, lambda: adapter.reward)
        return (TrackedPool if isinstance(adapter, Pool) else TrackedVector)(adapter, tracker)
    scorer, layers = RecordScorer.of(env)
    tracker = make_tracker(1, _single_autoreset(env), columns, lambda: layers.reward)
    return TrackedEnv(env, tracker, scorer)


def _single_autoreset(env: Any) -> str:
    """Gymnasium's wrapper resets on the next step from 1.0 on, and within the step before that."""
    wrappers = wrapper_classes(env)
    if "Autoreset" in wrappers:
        return "next_step"
    return "same_step" if "AutoResetWrapper" in wrappers else "disabled"
