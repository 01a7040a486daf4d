"""A stand-in for a user's env that passes for the env itself."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

from rollbook.envs.columns import Form, Inherited, for_any_form
from rollbook.envs.hooks import RESETS, STEPS, Hooks, can_hook
from rollbook.envs.normalisers import Normaliser, Statistics, normalisers_in
from rollbook.envs.wrappers import walk_with_sub_envs
from rollbook.episodes.columns import Column
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError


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

    def _stands_for(self) -> Any:
        """Hooks go on the env itself."""
        return self._inner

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


class _Calls:
    """Tells the calls that go through a proxy from those that reach the env past it."""

    __slots__ = (
        "closed",
        "counted",
        "expected",
        "handed_over",
        "missed",
        "missed_steps",
        "own_step",
    )

    def __init__(self, env: Any, hooks: Hooks):
        self.expected = self.missed = self.missed_steps = self.counted = self.closed = False
        self.handed_over = False
        if can_hook(env):
            hooks.add_to_all(env, STEPS, self._step)
            hooks.add_to_all(env, RESETS, self._reset)
        # As long as this hook is the env's outermost, a proxy can call past it.
        self.own_step = env.step if can_hook(env) and hasattr(env.__class__, "step") else None

    def make(self, call: Callable[..., Any], args: Any, options: Any) -> Any:
        self.expected = True
        try:
            return call(*args, **options)
        finally:
            self.expected = False

    def _step(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if not self.expected:
            self.missed = self.missed_steps = True
        return step(*args, **options)

    def _reset(self, reset: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        self.missed |= not self.expected
        return reset(*args, **options)


class Tracked(Proxy):
    """A proxy whose steps a tracker counts."""

    __slots__ = (
        "__weakref__",
        "_calls",
        "_columns",
        "_form",
        "_hooks",
        "_last_normalisers",
        "_normaliser_count",
        "_on_device",
        "_on_done",
        "_tracker",
    )

    def __init__(self, env: Any, tracker: Tracker, columns: Mapping[str, Column], hooks: Hooks):
        self._on_done: Callable[[Tracked, bool], None] | None = None
        super().__init__(env)
        self._tracker, self._columns, self._hooks = tracker, columns, hooks
        self._calls = _Calls(env, hooks)
        self._form: Form = "single"
        self._on_device = False
        self._normaliser_count = len(normalisers_in(env))
        self._last_normalisers: list[Normaliser] = []

    def close(self, *args: object, **options: object) -> object:
        if self._on_done:
            self._on_done(self, False)
        return self._inner.close(*args, **options)

    def __exit__(self, *error: object) -> Any:
        if self._on_done:
            self._on_done(self, False)
        return super().__exit__(*error)

    def __del__(self) -> None:
        if self._on_done:
            self._on_done(self, True)

    def _normalisers(self) -> list[Normaliser]:
        """Those in workers are gone once the env is closed."""
        found = normalisers_in(self._inner) if self._normaliser_count else []
        if len(found) < self._normaliser_count and not (found := self._last_normalisers):
            raise InputError(
                "the training env's observation statistics went with its workers; evaluate before "
                "closing it, or close what run.track() returned"
            )
        return found

    def _cut_episodes(self) -> None:
        self._tracker.reset()
        self._calls.missed = False

    def _finish_undecided(self) -> None:
        """End the episodes that are over, though no step or reset has shown it yet."""

    def _stop(self) -> None:
        self._hooks.close()
        self._on_done = None
        self._calls.closed, self._calls.missed = True, False

    def _warn_unseen(self) -> None:
        warnings.warn("steps taken now do not reach the run: the run is closed", stacklevel=1)


def is_tracked(env: object) -> TypeGuard[Tracked]:
    return issubclass(type(env), Tracked)  # `isinstance` would also ask the env inside.


def set_aside(proxy: Tracked) -> Any:
    """The env itself, for steps that are not training's. Training's open episodes are cut."""
    proxy._cut_episodes()
    proxy._calls.counted = True
    return proxy._inner


def hooks_of(proxy: Tracked) -> Hooks:
    """Those that are removed when tracking stops."""
    return proxy._hooks


def stop_tracking(proxy: Tracked) -> None:
    proxy._stop()


def when_done(proxy: Tracked, listener: Callable[[Tracked, bool], None]) -> None:
    """It is called when the env is closed, and with True when nothing refers to the proxy."""
    proxy._on_done = listener


def end_episodes(proxy: Tracked, *, for_good: bool) -> Tracker:
    """As at the end of the run. Unless it is `for_good`, the env may be reset and go on."""
    tracker = proxy._tracker
    if for_good:
        proxy._stop()
    elif not proxy._calls.missed:
        proxy._finish_undecided()
    if not tracker.is_retired:
        tracker.close()
        if not for_good:
            proxy._cut_episodes()
    return tracker


def tracker_of(proxy: Tracked) -> Tracker:
    return proxy._tracker


def normalises(proxy: Tracked) -> bool:
    return bool(proxy._normaliser_count)


def is_simulator(proxy: Tracked) -> bool:
    return proxy._on_device


def was_used(proxy: Tracked) -> bool:
    """Whether steps have gone through the proxy, and nobody else feeds its tracker."""
    return proxy._calls.counted and not proxy._calls.handed_over


def was_bypassed(proxy: Tracked) -> bool:
    """Whether the env has been stepped, and never through its proxy."""
    return proxy._calls.missed_steps and not proxy._calls.counted


def columns_of(proxy: Tracked) -> dict[str, Column]:
    return for_any_form(proxy._columns, proxy._form, Inherited)


def statistics_of(proxy: Tracked, *, asked_for: bool) -> Statistics | None:
    found = proxy._normalisers()
    return Statistics(found, proxy._inner, asked_for) if found else None


def proxies_in(env: Any) -> list[Tracked]:
    """The tracking proxies among the layers of an env and of its sub-envs in this process."""
    return list(filter(is_tracked, walk_with_sub_envs(env)))


def trackers_in(env: Any) -> list[Tracker]:
    return [proxy._tracker for proxy in proxies_in(env)]
