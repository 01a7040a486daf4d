"""The envs that a run tracks, and what its evaluations take over from them."""

import warnings
from collections.abc import Mapping
from typing import Any

from rollbook.envs.normalisers import Statistics
from rollbook.envs.proxy import (
    Tracked,
    columns_of,
    is_tracked,
    statistics_of,
    stop_tracking,
    was_bypassed,
)
from rollbook.episodes.columns import Column
from rollbook.errors import InputError

_BYPASSED = (
    "the env was stepped, but never through what run.track() returned, so none of its episodes "
    "were recorded; write envs = run.track(envs)"
)


class TrackedEnvs:
    def __init__(self) -> None:
        self.proxies: list[Tracked] = []

    @property
    def columns(self) -> Mapping[str, Column]:
        return {name: column for each in self.proxies for name, column in columns_of(each).items()}

    def statistics_for(self, env: Any, like: Any) -> Statistics | None:
        """Those of `like`, or else of the first tracked env that normalises its observations."""
        if like is False:
            return None
        if like is not None:
            return (statistics_of if is_tracked(like) else Statistics.of)(like, asked_for=True)
        found = (
            statistics_of(each, asked_for=False)
            for each in ([env] if is_tracked(env) else self.proxies)
        )
        return next(filter(None, found), None)

    def close(self, counted_nothing: bool) -> InputError | None:
        """Returns the error to raise once the run is safely closed, if it missed every step."""
        proxies, self.proxies = self.proxies, []
        for proxy in proxies:
            stop_tracking(proxy)
        if any(map(was_bypassed, proxies)):
            if counted_nothing:
                return InputError(_BYPASSED)
            warnings.warn(_BYPASSED, stacklevel=3)
        elif proxies and counted_nothing:
            warnings.warn("the run has no episodes: no tracked env was stepped", stacklevel=3)
        return None
