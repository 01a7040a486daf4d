"""Watching the env underneath a stack of wrappers, for as long as the examination lasts."""

from typing import Any

import numpy as np

from rollbook.doctor.patient import fingerprint
from rollbook.envs.adapters.old_gym import five_values, two_values
from rollbook.episodes.devices import to_host

MAX_SHOWN = 50


class Spy:
    def __init__(self, base: Any):
        self._base = base
        self._own = {name: vars(base).get(name) for name in ("step", "reset")}
        self._step, self._reset = base.step, base.reset
        self._paid: Any = 0.0
        self.steps = self.resets = 0
        self.shown: list[Any] = []
        base.step, base.reset = self.step, self.reset

    def step(self, *arguments: Any, **options: Any) -> Any:
        result = self._step(*arguments, **options)
        self.steps += 1
        self._note(result[:2])
        self._paid = self._paid + to_host(five_values(result)[1]).astype(float).squeeze()
        return result

    def reset(self, *arguments: Any, **options: Any) -> Any:
        self.resets += 1
        result = self._reset(*arguments, **options)
        self._note(two_values(result)[0])
        return result

    def _note(self, values: Any) -> None:
        if len(self.shown) < MAX_SHOWN:
            self.shown.append(fingerprint(values))

    def take(self) -> Any:
        """What has been paid since the last call."""
        paid, self._paid = self._paid, 0.0
        return np.atleast_1d(paid)

    def remove(self) -> None:
        for name, own in self._own.items():
            if own is None:
                delattr(self._base, name)
            else:
                setattr(self._base, name, own)
