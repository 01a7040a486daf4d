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
