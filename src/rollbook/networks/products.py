"""The matrix product of a layer."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np


def tuned_for_cpu(xp: Any) -> bool:
    """Whether `xp` is JAX on a CPU. An export asks for `native_layers` instead."""
    if xp is np or hasattr(xp, "native_layers"):
        return False
    import jax

    return bool(jax.default_backend() == "cpu")


def product_in(xp: Any, *, transposed: bool = False) -> Callable[[Any, Any], Any]:
    """`x @ weight`. `transposed` says that `weight` is a view of a matrix stored the other way."""
    if xp is np:
        return np.ndarray.dot
    return _cpu_product(transposed) if tuned_for_cpu(xp) else operator.matmul


@cache
def _cpu_product(transposed: bool) -> Callable[[Any, Any], Any]:
    """A product whose weight gradient suits XLA's quick CPU kernels.

    Those cannot sum over the rows of both operands, so the smaller one is transposed first. The
    barriers stop XLA from folding that back into the product.
    """
    import jax
    from jax.custom_derivatives import SymbolicZero

    kept: Any = jax.lax.optimization_barrier

    def along_weight(x: Any, change: Any) -> Any:
        """`x @ change`, in a form whose reverse is the gradient that is wanted."""
        # The gradient needs transposing too, unless it comes out as the weight is stored.
        if x.size + (change.size if transposed else -change.size) < len(x) * change.shape[1]:
            return jax.numpy.einsum("ir,io->ro", kept(x.T), kept(change))
        return kept(jax.numpy.einsum("oi,ri->or", kept(change.T), x)).T

    def derivative(inputs: Any, changes: Any) -> tuple[Any, Any]:
        (x, weight), (of_x, of_weight) = inputs, changes
        if isinstance(of_weight, SymbolicZero):
            return x @ weight, of_x @ weight
        change = along_weight(x, of_weight)
        return x @ weight, change if isinstance(of_x, SymbolicZero) else change + of_x @ weight

    tuned = jax.custom_jvp(lambda x, weight: x @ weight)
    tuned.defjvp(derivative, symbolic_zeros=True)
    return tuned
