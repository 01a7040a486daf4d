"""What can be known of a stack of wrappers by looking at it.

Only libraries' own classes are recognised. What any other wrapper does is learned by watching it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np

from rollbook.envs.hooks import own_method

_GYMS = ("gymnasium", "gym")
_SB3 = "stable_baselines3"
_LIBRARIES = ("brax", "mujoco_playground", "pettingzoo", "rollbook")

# Classes whose own `step` and `reset` pass rewards and endings on as they are, by package. A
# subclass counts only as long as it overrides neither.
_NEUTRAL_IN_GYM = {
    *("Wrapper", "ObservationWrapper", "ActionWrapper", "OrderEnforcing", "PassiveEnvChecker"),
    *("TimeLimit", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("FrameStack", "FrameStackObservation", "NormalizeObservation", "TimeAwareObservation"),
    *("DelayObservation", "StickyAction", "VectorWrapper", "VectorEnvWrapper"),
    *("VectorObservationWrapper", "VectorActionWrapper", "VectorizeTransformObservation"),
}
_NEUTRAL = {
    **dict.fromkeys(_GYMS, _NEUTRAL_IN_GYM),
    _SB3: {
        *("Monitor", "StickyActionEnv", "VecEnv", "VecEnvWrapper", "VecMonitor", "VecCheckNan"),
        *("VecFrameStack", "VecTransposeImage", "VecVideoRecorder", "VecExtractDictObs"),
    },
    "rollbook": {"OldGym"},
}
_KEEP_OBSERVATIONS = {
    *("", "Wrapper", "ActionWrapper", "RewardWrapper", "NormalizeReward", "TimeLimit", "OldGym"),
    *("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo", "Autoreset"),
    *("VectorWrapper", "VectorActionWrapper", "VectorRewardWrapper", "DictInfoToList", "Monitor"),
    *("VecEnv", "VecMonitor", "VecCheckNan", "VecVideoRecorder", "VecTransposeImage"),
    "VecNormalize",  # One that normalises them is looked at for itself.
}


def walk(env: Any) -> Iterator[Any]:
    """The env and every env that it wraps, outermost first."""
    yield env
    own = getattr(env, "__dict__", {})
    inner = own.get("venv", own.get("env"))
    # An env's `env` may be any helper of its own, such as a physics engine.
    wraps = hasattr(inner, "step") and (comes_from(inner, *_LIBRARIES) or _has_spaces(inner))
    hosted = gymnasium.Env | gymnasium.vector.VectorEnv
    # mjlab's envs are not Gymnasium's.
    if (
        wraps
        or isinstance(inner := own.get("_env"), hosted)
        or hasattr(inner, "episode_length_buf")
    ):
        yield from walk(inner)


def wrappers_above(env: object, core: object) -> list[Any]:
    """Outermost first."""
    return list(itertools.takewhile(lambda layer: layer is not core, walk(env)))


def walk_with_sub_envs(env: Any) -> Iterator[Any]:
    """`walk`, which also goes into a vector env's sub-envs in this process."""
    for layer in walk(env):
        yield layer
        sub_envs = getattr(layer, "__dict__", {}).get("envs")
        for sub_env in sub_envs if isinstance(sub_envs, list) else ():
            yield from walk_with_sub_envs(sub_env)


def _has_spaces(env: object) -> bool:
    return any(hasattr(env, name) for name in ("observation_space", "num_envs", "action_size"))


def comes_from(env: object, *packages: str) -> bool:
    """Whether the env's class, or one of its bases, is defined in one of these packages."""
    return any(_package(kind.__module__) in packages for kind in env.__class__.__mro__)


def is_instance(env: object, package: str, *names: str) -> bool:
    """`isinstance` for a library's classes, without importing the library."""
    return any(
        kind.__name__ in names and _package(kind.__module__) == package
        for kind in env.__class__.__mro__
    )


def is_from_gym(env: object, *names: str) -> bool:
    """`is_instance` for Gymnasium's classes and their namesakes in Gym."""
    return any(is_instance(env, package, *names) for package in _GYMS)


def _package(module: str) -> str:
    return module.partition(".")[0]


def author(env: object, method: str) -> tuple[str, str]:
    """The package and the class whose code this method runs. Both are empty if there is none."""
    if (function := own_method(env, method) or getattr(env.__class__, method, None)) is None:
        return "", ""
    module = getattr(function, "__globals__", {}).get("__name__", "unknown")
    return _package(module), getattr(function, "__qualname__", "").partition(".")[0]


def passes_on(wrapper: object, *methods: str) -> bool:
    """Whether these methods are known to reach the env inside once, and to leave its score be."""
    authors = (author(wrapper, each) for each in methods if hasattr(wrapper.__class__, each))
    return all(name in _NEUTRAL.get(package, ()) for package, name in authors)


def is_neutral(wrapper: object) -> bool:
    known = comes_from(wrapper, *_NEUTRAL)
    return known and passes_on(wrapper, "step", "step_wait", "reset")


def keeps_observations(wrapper: object) -> bool:
    """Whether it is known to leave observations alone. SB3's policies transpose for themselves."""
    authors = (author(wrapper, each) for each in ("step", "step_wait", "reset"))
    return all(
        name in _KEEP_OBSERVATIONS and package in ("", *_NEUTRAL) for package, name in authors
    )


def is_recorder(wrapper: object) -> bool:
    """A recorder marks the place in a stack at which its user takes the score."""
    recorders = "RecordEpisodeStatistics", "RecordEpisodeStatisticsV0"
    return is_from_gym(wrapper, *recorders) or is_instance(wrapper, _SB3, "Monitor", "VecMonitor")


def beneath_reward_wrappers(env: object) -> object:
    """Where to read the score, if all that differs from it is known to lie in the rewards above.

    That is the layer beneath the libraries' reward wrappers, where the only other wrappers are
    neutral and a recorder lies lower still. Otherwise it is None.
    """
    *wrappers, base = layers = list(walk(env))
    others = [depth for depth, wrapper in enumerate(wrappers) if not is_neutral(wrapper)]
    reward_wrappers = {
        (gym, name) for gym in _GYMS for name in ("RewardWrapper", "NormalizeReward")
    }
    known = all(
        author(wrappers[depth], "step") in reward_wrappers and passes_on(wrappers[depth], "reset")
        for depth in others
    )
    recorded = others and any(map(is_recorder, wrappers[others[-1] + 1 :]))
    # A multi-objective env declares its `reward_space`, and pays vectors down there.
    return (
        layers[others[-1] + 1] if known and recorded and not hasattr(base, "reward_space") else None
    )


def recorded_so_far(recorder: Any) -> tuple[float, int]:
    """The return and length of the episode that a single env's recorder has open."""
    if is_instance(recorder, _SB3, "Monitor"):
        return sum(recorder.rewards, 0.0), len(recorder.rewards)
    total, length = (np.ravel(vars(recorder).get(f"episode_{n}")) for n in ("returns", "lengths"))
    # They are None before Gym's first reset, and vectors in multi-objective envs.
    return (float(total[0] or 0), int(length[0] or 0)) if total.size == 1 else (0.0, 0)


def library_names(env: object) -> list[str]:
    """For each wrapper that is or extends a library's, that class's name. Outermost first."""
    *wrappers, _ = walk(env)
    libraries = (*_GYMS, _SB3, *_LIBRARIES[:2])
    return [
        name
        for wrapper in wrappers
        for name in [
            kind.__name__
            for kind in wrapper.__class__.__mro__
            if _package(kind.__module__) in libraries
        ][:1]
    ]


@dataclass(frozen=True)
class WrapperStack:
    """The facts about one env's wrappers, in a form that can be sent between processes."""

    neutral: bool
    shapes_only_rewards: bool  # And only above a recorder.
    resets_plainly: bool
    recorded: bool
    limits: list[int]
    repeat: int | None
    library_names: list[str]
    masks_actions: bool

    @classmethod
    def of(cls, env: object) -> "WrapperStack":
        *wrappers, _ = walk(env)
        neutral, recorded = all(map(is_neutral, wrappers)), any(map(is_recorder, wrappers))
        limits, repeat, masks = time_limits(env), action_repeat(env), mask_method(env) is not None
        plainly = all(passes_on(wrapper, "reset") for wrapper in wrappers)
        only_rewards = beneath_reward_wrappers(env) is not None
        return cls(
            neutral, only_rewards, plainly, recorded, limits, repeat, library_names(env), masks
        )


def mask_method(env: object) -> Callable[[], Any] | None:
    """The outermost `action_masks()`, as envs written for SB3's MaskablePPO have."""
    layers = (layer for layer in walk(env) if hasattr(layer.__class__, "action_masks"))
    return next((layer.action_masks for layer in layers), None)


def time_limits(env: object) -> list[int]:
    """Outermost first. `spec` shows only that one."""
    return _settings(env, "_max_episode_steps")


def time_limit(env: object) -> int | None:
    """The limit in force: of stacked ones, the smallest."""
    return min(time_limits(env), default=None)


def action_repeat(env: object) -> int | None:
    """The repeat of the env's wrappers. A physics engine's own substeps are not one."""
    *wrappers, _ = walk(env)
    names = "num_repeats", "_skip", "frame_skip"
    declared = (
        getattr(wrapper, "__dict__", {}).get(name) for wrapper in wrappers for name in names
    )
    repeat = math.prod(int(each) for each in declared if isinstance(each, Integral))
    return repeat if repeat > 1 else None


def elapsed_steps(env: object) -> int | None:
    """The env's own count of steps since its reset, if it keeps one."""
    return next(iter(_settings(env, "_elapsed_steps")), None)


def _settings(env: object, name: str) -> list[int]:
    values = (getattr(layer, "__dict__", {}).get(name) for layer in walk(env))
    return [value for value in values if value is not None]
