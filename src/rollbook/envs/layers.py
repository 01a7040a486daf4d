"""What a stack of Gymnasium wrappers does to scores and endings. It is only ever looked at."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollbook.episodes.scores import Reward

RECORDERS = {"Monitor", "VecMonitor", "RecordEpisodeStatistics", "RecordEpisodeStatisticsV0"}
# Envs in other processes are known only by their wrappers' names, so names decide everywhere.
_SHAPING = re.compile("Reward|AtariWrapper")
_LIVES = re.compile("Life|Lives")
_NEUTRAL = re.compile(
    "Observation|Action(?!Repeat)|OrderEnforcing|PassiveEnvChecker|RecordVideo|FrameStack|Render"
    "|DictInfoToList|TimeLimit|OldGym|VecTransposeImage|VecCheckNan|VecVideoRecorder|VecExtractDictObs"
)


def walk(env: Any) -> Iterator[Any]:
    """The env and everything that it wraps, outermost first."""
    while env is not None:
        yield env
        own = getattr(env, "__dict__", {})
        env = own.get("venv", own.get("env"))


def comes_from(env: Any, *packages: str) -> bool:
    """Whether the env's class, or one of its bases, is defined in one of these packages."""
    return any(kind.__module__.partition(".")[0] in packages for kind in env.__class__.__mro__)


def wrapper_names(env: Any) -> list[str]:
    """Outermost first. A subclass is named with its bases, as in `Bonus RewardWrapper Wrapper`."""
    *wrappers, _ = walk(env)
    names = []
    for wrapper in wrappers:
        name = " ".join(kind.__name__ for kind in wrapper.__class__.__mro__)
        names.append(name + " Life" * bool(vars(wrapper).get("terminal_on_life_loss")))
    return names


def names_in(description: str) -> list[str]:
    """The wrappers' names in `str(env)`, which reads `<Outer<Inner<Env instance>>>`."""
    return re.findall(r"<(\w+)(?=<)", description)


def is_recorder(name: str) -> bool:
    return not RECORDERS.isdisjoint(name.split())


def is_limit(name: str) -> bool:
    return "TimeLimit" in name.split()


def shapes(name: str) -> bool:
    return bool(_SHAPING.search(name))


def splits_lives(name: str) -> bool:
    return bool(_LIVES.search(name))


@dataclass(frozen=True)
class Layers:
    """How to score an env, given its wrappers."""

    reward: Reward
    uses_record: bool
    has_lives: bool
    has_limit: bool
    distorted: bool  # Whether the reward as seen is known not to be the score.

    @classmethod
    def of(cls, names: list[str]) -> "Layers":
        def distort(names: list[str]) -> bool:
            return any(shapes(name) or splits_lives(name) for name in names)

        # An outer recorder overwrites an inner one's record.
        depth = next((i for i, name in enumerate(names) if is_recorder(name)), None)
        outside, inside = names[: depth or 0], names[depth or 0 :]
        # A limit outside the recorder ends episodes that the recorder never reports.
        uses_record = not any(map(is_limit, outside)) and (
            distort(outside) or not all(map(_NEUTRAL.search, outside))
        )
        shaped = distort(inside if uses_record else names)
        reward: Reward = "shaped" if shaped else "record" if uses_record else "seen"
        has_lives, has_limit = any(map(splits_lives, names)), any(map(is_limit, names))
        return cls(reward, uses_record, has_lives, has_limit, distort(names))


def time_limits(env: Any) -> list[int]:
    """Outermost first. `spec` shows only that one."""
    return [
        n for layer in walk(env) if (n := getattr(layer, "__dict__", {}).get("_max_episode_steps"))
    ]


def time_limit(env: Any) -> int | None:
    """The limit in force: of stacked ones, the smallest."""
    return min(time_limits(env), default=None)


def elapsed_steps(env: Any) -> int | None:
    """The env's own count of steps since its reset, if it keeps one."""
    counts = (getattr(layer, "__dict__", {}).get("_elapsed_steps") for layer in walk(env))
    return next((count for count in counts if count is not None), None)
