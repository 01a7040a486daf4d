"""The actions of open episodes, from which host envs can be brought back to where they were."""

from collections import deque
from typing import Any

import numpy as np

from rollbook.episodes.table import Array

MAX_BYTES = 1 << 28  # Episodes that reach back further than this are cut by a resume.
BLOCK_BYTES = 512  # What keeping a block costs beside its values.


class History:
    def __init__(self, num_envs: int):
        self.ages = np.zeros(num_envs, np.int64)  # Steps since each env's last reset.
        self._blocks: deque[tuple[Array, Array]] = deque()
        self._rows = self._bytes = 0

    def add(self, actions: Array, rewards: Array, over: Array) -> None:
        """A [time, env] block. The actions are as the envs took them."""
        self.ages = np.where(over.any(axis=0), over[::-1].argmax(axis=0), self.ages + len(over))
        blocks, oldest = self._blocks, self.ages.max()
        blocks.append((actions, rewards))
        self._count(blocks[-1], 1)
        while len(blocks) > 1 and (
            self._rows - len(blocks[0][1]) >= oldest or self._bytes > MAX_BYTES
        ):
            self._count(blocks.popleft(), -1)

    def saved(self) -> dict[str, Any]:
        actions, rewards = (np.concatenate(each) for each in zip(*self._blocks, strict=True))
        return {"actions": actions, "rewards": rewards, "ages": self.ages}

    def restore(self, saved: dict[str, Any], continued: Array) -> None:
        self.add(saved["actions"], saved["rewards"], np.zeros(saved["rewards"].shape, bool))
        self.ages = saved["ages"] * continued

    def __len__(self) -> int:
        return self._rows

    def _count(self, block: tuple[Array, Array], sign: int) -> None:
        self._rows += sign * len(block[1])
        self._bytes += sign * (block[0].nbytes + block[1].nbytes + BLOCK_BYTES)
