"""Compiling and launching an algorithm's programs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax

# For methods of a hashable algorithm. XLA leaves AVX-512 unused unless it is asked.
compiled = partial(jax.jit, static_argnums=0, compiler_options={"xla_cpu_prefer_vector_width": 512})


def side_by_side(first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
    """Launch two independent programs at once. XLA runs one thread's programs one at a time."""
    launched = first()
    return launched, _helper().submit(second).result()


@cache
def _helper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="rollbook-launch")
