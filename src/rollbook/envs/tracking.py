"""Choosing the tracking proxy for an env."""

from collections.abc import Callable
from typing import Any

from rollbook.envs.kinds import comes_from, vector_convention
from rollbook.envs.layers import Layers, wrapper_names
from rollbook.envs.proxy import Proxy
from rollbook.envs.scoring import RecordScorer
from rollbook.envs.tracked import TrackedEnv, TrackedVector
from rollbook.episodes.columns import ColumnSpecs
from rollbook.episodes.scores import Reward
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError

MakeTracker = Callable[[int, str, ColumnSpecs | None, Callable[[], Reward]], Tracker]


def tracked(env: Any, make_tracker: MakeTracker, columns: ColumnSpecs | None) -> Proxy:
    if isinstance(env, type) or not (hasattr(env, "step") and callable(env.step)):
        raise InputError(f"track() takes an env, not {env!r}")
    if comes_from(env, "gymnax", "brax", "mujoco_playground"):
        raise InputError(
            f"{type(env).__name__} runs inside compiled code, where it cannot be watched; "
            "give its rewards and flags to run.tracker(num_envs).step_block(...)"
        )
    if convention := vector_convention(env):
        mode = "same_step" if convention.marks_idle else convention.autoreset
        tracker = make_tracker(convention.num_envs, mode, columns, lambda: convention.reward)
        return TrackedVector(convention, tracker)
    layers = Layers.of(wrapper_names(env))
    tracker = make_tracker(1, "disabled", columns, lambda: layers.reward)
    return TrackedEnv(env, tracker, RecordScorer(layers) if layers.uses_record else None)
