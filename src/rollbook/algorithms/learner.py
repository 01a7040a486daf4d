"""What the training loop asks of an algorithm."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from rollbook.networks.encoder import Encoder
from rollbook.networks.policy import Policy
from rollbook.rollouts.batch import Batch
from rollbook.settings import FIELDS, Settings

# Waits for an update, and gives the numbers to log.
Scalars = Callable[[], dict[str, float]]
Configured = TypeVar("Configured")


class Learner(Protocol):
    """What changes lives in `state`: tuples and dicts of arrays, which a checkpoint saves whole.

    A replay buffer is too large to copy, so it is the learner's attribute `replay` instead.
    """

    def init(self, rng: np.random.Generator, num_envs: int) -> Any: ...

    def policy(self, state: Any) -> Policy:
        """The policy that collects the next batch."""

    def update(
        self, state: Any, batch: Batch, rng: np.random.Generator, progress: float
    ) -> tuple[Any, Scalars]:
        """Launch the update, and return the new state.

        `progress` runs from 0 to 1. The old state stays usable, in case this update goes wrong.
        """

    def with_weights(self, state: Any, other: Any) -> Any:
        """`state`, with the networks and normalisers of another run's."""


@runtime_checkable
class Pretraining(Protocol):
    def pretrain(
        self, state: Any, play: Callable[[Policy], Batch], rng: np.random.Generator
    ) -> tuple[Any, Scalars]:
        """Learn before step 0. What `play` collects, one iteration a call, is not recorded."""


def centred(batch: Batch, encoder: Encoder) -> Batch:
    """The batch with `encoder.centred` observations, to pass to a compiled program."""
    if not encoder.centred_parts:
        return batch
    moves = batch.transitions
    moves = moves._replace(obs=encoder.centred(moves.obs), next_obs=encoder.centred(moves.next_obs))
    return Batch(moves, lambda: batch.labels, batch.memory)


def configured(kind: type[Configured], settings: Settings, **given: Any) -> Configured:
    """A dataclass whose other fields are the settings of the same names, or else their defaults.

    It holds no seed or path, so runs that agree on these fields share compiled programs.
    """
    names = {field.name for field in dataclasses.fields(kind)} - given.keys()  # type: ignore[arg-type]
    return kind(**{name: getattr(settings, name) for name in names & FIELDS.keys()}, **given)
