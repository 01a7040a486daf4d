import os
from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    """Contenders (Rollbook first) return {"rate": work per second} and any further figures."""

    name: str
    unit: str
    target: float | None
    contenders: dict[str, Callable[[], dict[str, float]]]
    environment: str = "latest"
    starts_ray: bool = False
    rounds: int = 3


def this_round() -> int:
    """From 0. Rows whose work is random take it as their seed."""
    return int(os.environ.get("BENCHMARK_ROUND", 0))
