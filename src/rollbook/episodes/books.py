"""Where every tick of the clock went."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Books:
    """Rows delivered, and the same rows by what became of them."""

    clock: int = 0
    finished: int = 0
    cut: int = 0
    partial: int = 0
    invalid: int = 0
    open: int = 0
    reset_only: int = 0

    @property
    def balanced(self) -> bool:
        ended = self.finished + self.cut + self.partial + self.invalid
        return ended + self.open + self.reset_only == self.clock

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "balanced": self.balanced}
