"""What the user says about a log."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from rollbook.episodes.tracker import MAX_ENVS
from rollbook.errors import InputError, unknown
from rollbook.importers.trainers import names_a_mean


@dataclass(frozen=True)
class Options:
    algorithm: str | None = None
    env: str | None = None
    seed: int | None = None
    num_envs: int | None = None
    config: Mapping[str, Any] | None = None
    returns: str | None = None
    lengths: str | None = None
    steps: str | None = None
    curve: str | None = None
    decimal: str | None = None
    tensorboard: bool = True

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            raise unknown("option", name, names)
        return cls(**given)

    def __post_init__(self) -> None:
        for name in ("returns", "lengths", "steps", "curve"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InputError(f"{name} takes the name of a tag or a column, not {value!r}")
        if self.returns and self.curve:
            raise InputError("give --returns for episodes or --curve for means, not both")
        if self.returns and names_a_mean(self.returns):
            raise InputError(f"{self.returns!r} holds means, not episodes; give it as --curve")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal takes '.' or ',', not {self.decimal!r}")
        if self.num_envs is not None and not is_env_count(self.num_envs):
            raise InputError(f"--num-envs takes 1 to {MAX_ENVS:,}, not {self.num_envs!r}")
        if not isinstance(self.config, Mapping | None):
            raise InputError(f"config must be a mapping, not {self.config!r}")

    def settings(self) -> dict[str, Any]:
        """What goes into the run's config."""
        named = {name: getattr(self, name) for name in ("algorithm", "env", "seed", "num_envs")}
        return dict(self.config or {}) | {k: v for k, v in named.items() if v is not None}


def is_env_count(value: Any) -> bool:
    return isinstance(value, Integral) and 1 <= int(value) <= MAX_ENVS
