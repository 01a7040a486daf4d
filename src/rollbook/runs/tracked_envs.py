"""The envs that a run tracks, and what its evaluations take over from them."""

import warnings
from collections.abc import Mapping
from typing import Any

from rollbook.envs.make import is_compiled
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

    def columns_for(self, env: object) -> Mapping[str, Column]:
        """A compiled env has other infos, and cannot run the functions of a tracked one."""
        tracked = () if is_compiled(env) else self.proxies
        return {name: column for each in tracked for name, column in columns_of(each).items()}

    def statistics_for(self, env: Any, like: Any) -> Statistics | None:
        """Those of `like`, or else of the first tracked env that normalises its observations."""
        if like is False:
            return None
        if like is not None:
            return statistics_of(like) if is_tracked(like) else Statistics.of(like)
        return next(
            filter(None, map(statistics_of, [env] if is_tracked(env) else self.proxies)), None
        )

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
