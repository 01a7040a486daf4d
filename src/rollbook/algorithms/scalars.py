"""Named numbers that leave a compiled program as one array, and so in one transfer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    values: Any
    names: tuple[str, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, numbers: Mapping[str, Any]) -> "Packed":
        return cls(jnp.array(list(numbers.values()), jnp.float32), tuple(numbers))

    def read(self, divisor: int = 1) -> dict[str, float]:
        """Waits for the program."""
        pairs = zip(self.names, np.asarray(self.values).tolist(), strict=True)
        return {f"losses/{name}": value / divisor for name, value in pairs}
