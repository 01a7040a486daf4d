"""The algorithms by name, and the spaces that each suits. This file needs no JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium

from rollbook.errors import InputError, require, unknown
from rollbook.networks.choices import Categorical
from rollbook.networks.controls import Controls
from rollbook.networks.encoder import parts_of
from rollbook.networks.heads import head_for
from rollbook.networks.observations import actor_space
from rollbook.references import is_reference, remembered, resolve
from rollbook.settings import ALGORITHMS

DISCRETE, BOUNDED = "Discrete actions", "Box actions with finite bounds"
NEEDS = {
    **dict.fromkeys(("dqn", "c51", "qdagger"), (DISCRETE,)),
    **dict.fromkeys(("ddpg", "td3", "sac-ae"), (BOUNDED,)),
    "sac": (DISCRETE, BOUNDED),
}


class Algorithm(NamedTuple):
    name: str  # For a user's own, the reference that finds it again.
    like: str | None  # The built-in algorithm whose defaults, presets and spaces it takes.
    own: Callable[..., Any] | None = None

    @classmethod
    def of(cls, source: Any) -> "Algorithm":
        """`source` is a name, or is or names a function (settings, observations, actions)."""
        if isinstance(source, str) and not is_reference(source):
            name = source.lower().replace("_", "-")
            if name not in ALGORITHMS:
                raise unknown("algorithm", source, ALGORITHMS)
            return cls(name, name)
        own = resolve(source) if isinstance(source, str) else source
        if not callable(own):
            raise InputError(f"an algorithm is a name or a function, not {source!r}")
        like = getattr(getattr(own, "func", own), "like", None)
        if like is not None and like not in ALGORITHMS:
            raise unknown("algorithm to be like:", like, ALGORITHMS)
        return cls(remembered(source), like, own)

    @property
    def create(self) -> Callable[..., Any]:
        module = f"rollbook.algorithms.{self.name.replace('-', '_')}"
        return self.own or require(module, "train").create

    def check_suits(
        self, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
    ) -> None:
        if self.like and (need := _unmet(self.like, observations, actions)):
            suited = [name for name in ALGORITHMS if not _unmet(name, observations, actions)]
            raise InputError(f"{self.name} needs {need}; for this env, use {', '.join(suited)}")


def _unmet(
    name: str, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> str | None:
    head = head_for(actions)
    met = {
        DISCRETE: isinstance(head, Categorical),
        BOUNDED: isinstance(head, Controls) and head.bounded.all(),
    }
    if name in NEEDS and not any(met[need] for need in NEEDS[name]):
        return f"{' or '.join(NEEDS[name])}, not {actions}"
    parts = parts_of(actor_space(observations), None)
    if name == "sac-ae" and not any(part.channels for part in parts):
        return f"images, not {observations}"
    return None
