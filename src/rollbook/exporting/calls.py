"""What a rule that translates one of JAX's primitives is given, and how it refuses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollbook.exporting.graph import BATCH, Node, apply, constant, is_dynamic

Rule = Callable[..., Node | list[Node]]  # Of a `Call` and the operands.


class Call(NamedTuple):
    """One use of a primitive."""

    params: dict[str, Any]
    given: list[Any]  # The shape and dtype of each operand.
    result: Any  # Those of its first result.
    batch: Node  # The batch's size when the file is run.

    def number(self, value: float) -> Node:
        return constant(value, self.result.dtype)

    def lengths(self, shape: Sequence[int]) -> Node:
        """A shape in which the traced batch size gives way to the real one."""
        parts = [
            apply("Mul", self.batch, [n // BATCH]) if is_dynamic(n) else constant([n], np.int64)
            for n in shape
        ]
        return apply("Concat", *parts, axis=0)


class UnsupportedError(Exception):
    """The primitive has a rule, but not for this use, which the message names."""


def only_if(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)
