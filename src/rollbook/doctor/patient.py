"""An env as the doctor plays it, whatever its library."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium

from rollbook.episodes.devices import to_host
from rollbook.trees import tree_leaves

OPENING_STEPS = 5


class Row(NamedTuple):
    """One step of a batch, with nothing corrected."""

    held: Any  # The observation as the env returned it, not a copy.
    rewards: Any
    terminated: Any
    truncated: Any
    starts: dict[int, bytes]  # The first observation of each episode that now begins, by env.
    inner_rewards: Any = None  # What the env underneath paid, where that can be seen.
    game_goes_on: Any = False  # Endings that did not end the game underneath.
    idle: Any = False
    inner_steps: int = 1  # How many steps the env underneath took.


class Patient(ABC):
    num_envs = 1
    wrappers: Sequence[str] = ()  # The libraries' classes among them, outermost first.
    limits: Sequence[int] = ()  # Every limit that the env is wrapped in.
    declared_limit: int | None = None
    declared_mode: str | None = None
    real_mode: str | None = None
    known_shaping: str | None = None
    splits_lives = False
    has_raw_score = False  # Whether Rollbook can find the raw score, whatever the wrappers do.
    seedable = True
    lost_finals = False  # Whether final observations turn out to be the next episode's first.
    from_a_library = False
    as_designed = False  # Whether shaping and lives are Rollbook's own doing.

    @abstractmethod
    def reset(self, seed: int) -> Any:
        """A batch of observations."""

    @abstractmethod
    def step(self) -> Row:
        """Take random actions, drawn from the last seed, and restart whatever ends."""

    def opening(self, seed: int) -> list[bytes] | None:
        """The first observation under this seed, and what a few steps give. None if unknowable."""
        first = fingerprint(self.reset(seed))
        return [first, *(fingerprint(self.step()[:2]) for _ in range(OPENING_STEPS))]

    def close(self) -> None:  # noqa: B027 - Most have nothing to undo.
        """Leave the env as it was found."""


def is_standard(base: Any) -> bool:
    """A library's own env, whose fixed starts and lengths are by design."""
    return type(base).__module__.partition(".")[0] in ("gymnasium", "ale_py", "pettingzoo")


def fingerprint(obs: Any, env: Any = ...) -> bytes:
    return b"".join(to_host(leaf)[env].tobytes() for leaf in tree_leaves(obs))


def seeded(space: gymnasium.Space[Any], seed: int) -> gymnasium.Space[Any]:
    space.seed(seed)
    return space
