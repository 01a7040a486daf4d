"""A stand-in for a user's env that passes for the env itself."""

import copy
from typing import Any

from rollbook.envs.wrappers import walk_with_sub_envs
from rollbook.episodes.tracker import Tracker


class Proxy:
    """Forwards everything that a subclass does not define, `isinstance` included.

    Every library checks envs against its own base classes, and a proxy satisfies them all without
    touching the user's wrappers. Subclasses keep their own attributes in `__slots__`, under private
    names, so that they hide none of the env's.
    """

    __slots__ = ("_inner",)

    def __init__(self, inner: Any):
        self._inner = inner

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._inner.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._inner, name, value)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __bool__(self) -> bool:
        return bool(self._inner)

    def __enter__(self) -> "Proxy":
        self._inner.__enter__()
        return self

    def __exit__(self, *error: object) -> Any:
        return self._inner.__exit__(*error)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is another env, so it is not tracked."""
        return copy.copy, (self._inner,)


class Tracked(Proxy):
    """A proxy whose steps a tracker counts."""

    __slots__ = ("_tracker",)

    def __init__(self, env: Any, tracker: Tracker):
        super().__init__(env)
        self._tracker = tracker

    def _cut_episodes(self) -> None:
        self._tracker.reset()


def is_tracked(env: Any) -> bool:
    return issubclass(type(env), Tracked)  # `isinstance` would also ask the env inside.


def set_aside(proxy: Tracked) -> Any:
    """The env itself, for steps that are not training's. Training's open episodes are cut."""
    proxy._cut_episodes()
    return proxy._inner


def proxies_in(env: Any) -> list[Tracked]:
    """The tracking proxies among the layers of an env and of its sub-envs in this process."""
    return list(filter(is_tracked, walk_with_sub_envs(env)))


def trackers_in(env: Any) -> list[Tracker]:
    return [proxy._tracker for proxy in proxies_in(env)]
