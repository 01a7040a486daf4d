"""Watching the env underneath a stack of wrappers, for as long as the examination lasts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollbook.doctor.patient import fingerprint
from rollbook.envs.adapters.old_gym import two_values
from rollbook.envs.hooks import Hooks
from rollbook.episodes.devices import to_host

MAX_SHOWN = 50


class Spy:
    def __init__(self, base: Any, hooks: Hooks):
        self._paid: Any = 0.0
        self.steps = self.resets = 0
        self.shown: list[Any] = []
        hooks.add(base, "step", self._step)
        hooks.add(base, "reset", self._reset)

    def _step(self, step: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        result = step(*arguments, **options)
        self.steps += 1
        self._note(result[:2])
        self._paid = self._paid + to_host(result[1]).astype(float).squeeze()
        return result

    def _reset(self, reset: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        self.resets += 1
        result = reset(*arguments, **options)
        self._note(two_values(result)[0])
        return result

    def _note(self, values: Any) -> None:
        if len(self.shown) < MAX_SHOWN:
            self.shown.append(fingerprint(values))

    def take(self) -> Any:
        """What has been paid since the last call."""
        paid, self._paid = self._paid, 0.0
        return np.atleast_1d(paid)
