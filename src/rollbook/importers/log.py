"""What a reader is told about a log, what it finds there, and what trainers call their numbers."""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.episodes.table import Array, Rows
from rollbook.episodes.tracker import MAX_ENVS
from rollbook.errors import InputError, unknown
from rollbook.runs.manifest import ENV_STEPS as ENV_STEPS
from rollbook.sinks.points import RETURN_TAG
from rollbook.sinks.update import Text

Config = dict[str, object]

LARGEST_STEP = 2**53
MAX_CONFIG_BYTES = 10**7
LOGGED_STEPS = "logged steps"  # The axis of a log that does not show what its steps count.
AXES = (ENV_STEPS, "vector steps", "frames", "iterations", "episodes", "log rows", "seconds")
TUNE = "ray/tune/"  # Ray Tune puts this before every tag.
EVALUATION = r"eval(uat(e|ion|ing))?|test(ing)?|val(id(ation)?)?"


class Trainer(NamedTuple):
    name: str
    means: tuple[str, ...]  # Tags of a mean return, best first.
    axis: str  # What the steps of its event files count.
    last_tag: str = ""  # A tag that is logged until training ends.
    counters: tuple[str, ...] = ()  # Tags whose values are env steps, best first.


CLEANRL = Trainer("cleanrl", ("charts/avg_episodic_return",), ENV_STEPS, "charts/SPS")
SB3 = Trainer("sb3", ("rollout/ep_rew_mean",), ENV_STEPS, "time/fps", ("time/total_timesteps",))
SKRL = Trainer(
    "skrl",
    ("Reward / Total reward (mean)",),
    "vector steps",
    "Reward / Instantaneous reward (mean)",
)
RLLIB = Trainer(
    "rllib",
    tuple(
        f"{TUNE}{section}episode_{word}_mean"
        for section in ("env_runners/", "")
        for word in ("return", "reward")
    ),
    "iterations",
    f"{TUNE}time_this_iter_s",
    (
        f"{TUNE}num_env_steps_sampled_lifetime",
        f"{TUNE}env_runners/num_env_steps_sampled_lifetime",
        f"{TUNE}num_env_steps_sampled",
        f"{TUNE}timesteps_total",
    ),
)
RSL_RL = Trainer("rsl_rl", ("Train/mean_reward", "Training/mean_reward"), "iterations")
BASELINES = Trainer("baselines", ("eprewmean", "EpRewMean"), "log rows")
SPINNING_UP = Trainer("spinning_up", ("AverageEpRet",), LOGGED_STEPS)
TRAINERS = (CLEANRL, SB3, SKRL, RLLIB, RSL_RL, BASELINES, SPINNING_UP)


def trainer_of(tags: Collection[str]) -> Trainer | None:
    if RETURN_TAG in tags:
        return CLEANRL
    return next((t for t in TRAINERS if any(tag in tags for tag in (*t.means, t.last_tag))), None)


def has_word(name: str, pattern: str) -> bool:
    """Whether one of the words of `snake_case`, `CamelCase` or `a/path` matches."""
    words = re.findall("[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return any(re.fullmatch(pattern, word) for word in words)


def names_a_mean(name: str) -> bool:
    return has_word(name, "mean|avg|average|smoothed|moving|running|ema")


def names_a_return(name: str) -> bool:
    return bool(re.search("ret|rew|score", name.lower()))


def plain(name: str) -> str:
    """Without its case, punctuation and unit: `Time (s)` is `time`."""
    unit = r"[(\[](s|sec|seconds|steps|points)[)\]]$"
    return re.sub(r"[\W_]", "", re.sub(unit, "", name.lower()))


def is_env_count(value: object) -> bool:
    return isinstance(value, Integral) and 1 <= int(value) <= MAX_ENVS


@dataclass(frozen=True)
class Options:
    """What the user says about a log. `import_run` describes each field."""

    algorithm: str | None = None
    env: str | None = None
    seed: int | None = None
    num_envs: int | None = None
    config: Mapping[str, object] | None = None
    returns: str | None = None
    lengths: str | None = None
    steps: str | None = None
    curve: str | None = None
    axis: str | None = None
    step_scale: float | None = None
    where: Mapping[str, object] | None = None
    one_run: bool = False
    decimal: str | None = None
    tensorboard: bool = True

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            raise unknown("option", name, names)
        if isinstance(axis := given.get("axis"), str):
            given = {**given, "axis": re.sub("[-_]", " ", axis.lower())}
        return cls(**given)

    def __post_init__(self) -> None:
        for name in ("returns", "lengths", "steps", "curve"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InputError(f"{name} takes the name of a tag or a column, not {value!r}")
        for name in ("config", "where"):
            if not isinstance(value := getattr(self, name), Mapping | None):
                raise InputError(f"{name} must be a mapping, not {value!r}")
        if self.returns and self.curve:
            raise InputError("give --returns for episodes or --curve for means, not both")
        if self.returns and names_a_mean(self.returns):
            raise InputError(f"{self.returns!r} holds means, not episodes; give it as --curve")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal takes '.' or ',', not {self.decimal!r}")
        if self.num_envs is not None and not is_env_count(self.num_envs):
            raise InputError(f"--num-envs takes 1 to {MAX_ENVS:,}, not {self.num_envs!r}")
        if self.axis is not None and self.axis not in AXES:
            raise unknown("axis", self.axis, [axis.replace(" ", "-") for axis in AXES])
        scale: object = self.step_scale
        if scale is not None and not (isinstance(scale, Real) and 0 < float(scale) < math.inf):
            raise InputError(f"--step-scale takes a number above 0, not {scale!r}")
        if self.axis and self.step_scale:
            raise InputError("--step-scale turns the steps into env steps, so leave out --axis")

    def settings(self) -> Config:
        """What goes into the run's config."""
        named = {name: getattr(self, name) for name in ("algorithm", "env", "seed", "num_envs")}
        return dict(self.config or {}) | {k: v for k, v in named.items() if v is not None}

    def wanted(self) -> dict[str, list[str]]:
        """The values that `where` allows in each column, as text."""
        return {
            str(name): [
                str(each) for each in (value if isinstance(value, list | tuple) else [value])
            ]
            for name, value in (self.where or {}).items()
        }


class Points(NamedTuple):
    """One tag's values. Times are Unix times, or seconds since the start if that is unknown."""

    steps: Array
    times: Array
    values: Array

    def take(self, rows: Array | slice) -> "Points":
        return Points(*(column[rows] for column in self))


@dataclass
class Log:
    """One run as another trainer logged it.

    The tables of episodes have `step`, `episode_return`, `length` (0 where unknown) and any other
    columns that the log gives. Steps may be shared or out of order, and `time` is counted from
    `origin`. `evaluations` also has `eval_name`, and may have `evaluation`.
    """

    format: str
    read_from: dict[str, str] = field(default_factory=dict)
    episodes: Rows | None = None
    superseded: Rows | None = None
    evaluations: Rows | None = None
    curve: str | None = None
    scalars: dict[str, Points] = field(default_factory=dict)
    texts: list[Text] = field(default_factory=list)  # With Unix times.
    config: Config = field(default_factory=dict)
    origin: float | None = None  # Unix time.
    num_envs: int | None = None
    axis: str = LOGGED_STEPS
    last_step: int = 0
    exact_steps: bool = False
    # An episode's step is the index of its last step, as in a run, and not a count of steps.
    zero_based: bool = False
    hidden: int = 0  # Episodes that TensorBoard hid behind another at the same step.
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # Notes that stand beside the run's figures.


def read_config_text(path: Path) -> bytes:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} has over {MAX_CONFIG_BYTES / 1e6:g} MB of settings; move it")
    # Objects are written with their addresses, which would make every run's config differ.
    return re.sub(rb" at 0x[0-9a-fA-F]+", b"", path.read_bytes())


def read_json_config(path: Path) -> Config:
    if not path.is_file():
        return {}
    text = read_config_text(path)
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON object ({error}); mend or move it") from None


def with_our_names(config: Config) -> Config:
    """With the algorithm and the env under the keys that a run of ours has them."""
    config = dict(config)
    for theirs, ours in [("algo", "algorithm"), ("exp_name", "algorithm"), ("env_id", "env")]:
        if theirs in config and ours not in config:
            config[ours] = config.pop(theirs)
    return config
