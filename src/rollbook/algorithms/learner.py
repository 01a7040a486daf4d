"""What the training loop asks of an algorithm."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rollbook.networks.policy import Policy
from rollbook.rollouts.batch import Batch


class Learner(Protocol):
    """All that changes lives in `state`: named tuples of arrays, which a checkpoint saves whole."""

    def init(self, rng: np.random.Generator, num_envs: int) -> Any: ...

    def policy(self, state: Any) -> Policy:
        """The policy that collects the next batch."""

    def update(
        self, state: Any, batch: Batch, rng: np.random.Generator, progress: float
    ) -> tuple[Any, Callable[[], dict[str, float]]]:
        """Launch the update: (new state, a function that waits for it and gives scalars to log).

        `progress` runs from 0 to 1. The old state stays usable, in case this update goes wrong.
        """

    def with_weights(self, state: Any, other: Any) -> Any:
        """`state`, with the networks and normalisers of another run's."""
