"""What a stack of wrappers does to scores and endings. It is only ever looked at."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium

from rollbook.episodes.scores import Reward

RECORDERS = {"Monitor", "VecMonitor", "RecordEpisodeStatistics", "RecordEpisodeStatisticsV0"}
# Envs in other processes are known only by their wrappers' names, so names decide everywhere.
_SHAPING = re.compile("Reward|AtariWrapper")
_LIVES = re.compile("Life|Lives")
# The very classes that are known to leave rewards and endings alone. Any other might not.
_NEUTRAL = re.compile(
    "(Transform|Filter|Flatten|Gr[ae]y[sS]cale|Resize|Reshape|Rescale|Dtype|Normalize|FrameStack)"
    "Observation|(Clip|Rescale|Transform)Action|OrderEnforcing|PassiveEnvChecker|RecordVideo"
    "|FrameStack|DictInfoToList|TimeLimit|OldGym|Vec(TransposeImage|CheckNan|FrameStack)"
)
_LIBRARIES = ("brax", "mujoco_playground", "pettingzoo", "rollbook")


def walk(env: Any) -> Iterator[Any]:
    """The env and every env that it wraps, outermost first."""
    yield env
    own = getattr(env, "__dict__", {})
    inner = own.get("venv", own.get("env"))
    # An env's `env` may be any helper of its own, such as a physics engine.
    if hasattr(inner, "step") and (comes_from(inner, *_LIBRARIES) or _has_spaces(inner)):
        yield from walk(inner)


def walk_with_sub_envs(env: Any) -> Iterator[Any]:
    """`walk`, which also goes into a vector env's sub-envs in this process."""
    for layer in walk(env):
        yield layer
        sub_envs = getattr(layer, "__dict__", {}).get("envs")
        for sub_env in sub_envs if isinstance(sub_envs, list) else ():
            yield from walk_with_sub_envs(sub_env)


def _has_spaces(env: Any) -> bool:
    return any(hasattr(env, name) for name in ("observation_space", "num_envs", "action_size"))


def comes_from(env: Any, *packages: str) -> bool:
    """Whether the env's class, or one of its bases, is defined in one of these packages."""
    return any(kind.__module__.partition(".")[0] in packages for kind in env.__class__.__mro__)


def class_names(env: Any) -> set[str]:
    """Those of the env's class and of its bases."""
    return {kind.__name__ for kind in env.__class__.__mro__}


def is_gymnasium(env: Any, name: str) -> bool:
    """`isinstance` by name, since 0.29 has two sets of vector classes."""
    return any(
        k.__name__ == name and k.__module__.startswith("gymnasium.") for k in env.__class__.__mro__
    )


def wrapper_names(env: Any) -> list[str]:
    """Outermost first. A subclass is named with its bases, as in `Bonus RewardWrapper Wrapper`."""
    *wrappers, _ = walk(env)
    return [
        _with_bases(each.__class__) + " Life" * bool(vars(each).get("terminal_on_life_loss"))
        for each in wrappers
    ]


def wrapper_classes(env: Any) -> set[str]:
    """The `class_names` of all the env's wrappers."""
    *wrappers, _ = walk(env)
    return {name for wrapper in wrappers for name in class_names(wrapper)}


def names_in(descriptions: Sequence[str]) -> list[list[str]]:
    """`wrapper_names` of envs in other processes, from `str(env)`: `<Outer<Inner<Env>>>`."""
    known: dict[str, str] = {}
    kinds: list[type] = [gymnasium.Wrapper]
    for kind in kinds:
        known[kind.__name__] = _with_bases(kind)
        kinds += type.__subclasses__(kind)
    # The innermost env prints as `<Env instance>` or as `<Env<id>>`.
    chains = (re.findall(r"<(\w+)(?=<)", text) for text in descriptions)
    return [[known[name] for name in chain if name in known] for chain in chains]


def _with_bases(kind: type) -> str:
    return " ".join(base.__name__ for base in kind.__mro__)


def is_recorder(name: str) -> bool:
    return not RECORDERS.isdisjoint(name.split())


def is_limit(name: str) -> bool:
    return "TimeLimit" in name.split()


def shapes(name: str) -> bool:
    return bool(_SHAPING.search(name))


def splits_lives(name: str) -> bool:
    return bool(_LIVES.search(name))


def reward_under(names: Sequence[str]) -> Reward:
    """For a library with no recorder."""
    return "shaped" if any(map(shapes, names)) else "seen" if names else "raw"


@dataclass(frozen=True)
class Layers:
    """How to score an env, given its wrappers."""

    reward: Reward
    uses_record: bool
    has_lives: bool
    has_limit: bool
    distorted: bool  # Whether the reward as seen is known not to be the score.

    @classmethod
    def of(cls, names: list[str], *, within_reach: bool = False) -> "Layers":
        """`within_reach` says that the recorder can be asked for its total in mid-episode."""

        def distort(names: list[str]) -> bool:
            return any(shapes(name) or splits_lives(name) for name in names)

        # An outer recorder overwrites an inner one's record.
        depth = next((i for i, name in enumerate(names) if is_recorder(name)), None)
        outside, inside = names[: depth or 0], names[depth or 0 :]
        uses_record = not all(_NEUTRAL.fullmatch(name.split()[0]) for name in outside)
        # A limit outside the recorder ends episodes that the recorder never reports.
        if any(map(is_limit, outside)) and distort(outside) and not within_reach:
            uses_record = False
        shaped = distort(inside if uses_record else names)
        reward: Reward = "shaped" if shaped else "record" if uses_record else "seen"
        has_lives, has_limit = any(map(splits_lives, names)), any(map(is_limit, names))
        return cls(reward, uses_record, has_lives, has_limit, distort(names))


def weakest(each: Sequence[Layers]) -> Reward:
    """What can be said of the scores of all these envs."""
    order: list[Reward] = ["shaped", "record", "seen"]
    return min((layers.reward for layers in each), key=order.index)


def time_limits(env: Any) -> list[int]:
    """Outermost first. `spec` shows only that one."""
    return _settings(env, "_max_episode_steps")


def time_limit(env: Any) -> int | None:
    """The limit in force: of stacked ones, the smallest."""
    return min(time_limits(env), default=None)


def action_repeat(env: Any) -> int | None:
    """The repeat of the env's wrappers. A physics engine's own substeps are not one."""
    *wrappers, _ = walk(env)
    names = "num_repeats", "_skip", "frame_skip"
    repeat = math.prod(vars(wrapper).get(name, 1) for wrapper in wrappers for name in names)
    return repeat if repeat > 1 else None


def elapsed_steps(env: Any) -> int | None:
    """The env's own count of steps since its reset, if it keeps one."""
    return next(iter(_settings(env, "_elapsed_steps")), None)


def _settings(env: Any, name: str) -> list[Any]:
    values = (getattr(layer, "__dict__", {}).get(name) for layer in walk(env))
    return [value for value in values if value is not None]


def is_instance(env: Any, package: str, *names: str) -> bool:
    """`isinstance` for a library's classes, without importing the library."""
    return any(
        kind.__name__ in names and kind.__module__.partition(".")[0] == package
        for kind in env.__class__.__mro__
    )
