"""Seeing the calls of one env object, from inside a stack of wrappers that somebody else built.

A hook is an attribute of the object, which hides its class's method until it is removed. Copies
and pickles of the object have no hooks.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

# It gets the method that it stands in for, and then the call's own arguments.
Hook = Callable[..., Any]
STEPS = ("step", "step_wait", "recv")
RESETS = ("reset", "reset_wait", "async_reset")
_REDUCE = "__reduce_ex__"  # Both `copy` and `pickle` look this up on the object.


class Hooks:
    """Hooks that are removed together."""

    def __init__(self) -> None:
        self._removals: list[Callable[[], None]] = []

    def add(self, env: object, method: str, hook: Hook) -> None:
        while stands_for := getattr(type(env), "_stands_for", None):
            env = stands_for(env)
        hooked = vars(env).get(_REDUCE)
        if not isinstance(hooked, _Hooked):
            hooked = vars(env)[_REDUCE] = _Hooked(env)
        hooked.add(method, hook)
        self.on_close(functools.partial(hooked.remove, method, hook))

    def add_to_all(self, env: object, methods: tuple[str, ...], hook: Hook) -> None:
        """To those of these methods that the env's class has."""
        for method in methods:
            if hasattr(env.__class__, method):
                self.add(env, method, hook)

    def add_outermost(self, env: object, hooks: Mapping[str, Hook]) -> None:
        """Hooks that pass over the calls which these methods make of each other or themselves.

        A `reset` that takes a step of its own, as LunarLander's does, has not been stepped.
        """
        busy = False

        def outermost(hook: Hook, call: Hook, /, *args: object, **options: object) -> object:
            nonlocal busy
            if busy:
                return call(*args, **options)
            busy = True
            try:
                return hook(call, *args, **options)
            finally:
                busy = False

        for method, hook in hooks.items():
            if hasattr(env.__class__, method) or method in vars(env):
                self.add(env, method, functools.partial(outermost, hook))

    def on_close(self, removal: Callable[[], None]) -> None:
        self._removals.append(removal)

    def close(self) -> None:
        while self._removals:
            self._removals.pop()()


def can_hook(env: object) -> bool:
    return hasattr(env, "__dict__")


def own_method(env: object, method: str) -> object:
    """What the object itself has in place of its class's method, hooks aside, or None."""
    own = getattr(env, "__dict__", {})
    hooked = own.get(_REDUCE)
    if isinstance(hooked, _Hooked) and method in hooked.hidden:
        return hooked.hidden[method]
    return own.get(method)


class _Installed(functools.partial[object]):
    """A hooked method. An env that copies its own attributes gives its copy the plain one."""

    env: object
    method: str

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        twin = memo.get(id(self.env))
        return self if twin is None else getattr(twin, self.method)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self.env, self.method)


class _Hooked:
    """All the hooks of one object."""

    def __init__(self, env: Any):
        self._env = env
        self.hidden: dict[str, object] = {}
        self._chains: dict[str, tuple[Hook, list[Hook]]] = {}
        self._installed: dict[str, Hook] = {}

    def add(self, method: str, hook: Hook) -> None:
        own = vars(self._env)
        if method not in self._chains or own.get(method) is not self._installed[method]:
            self.hidden[method] = own.get(method)
            inner = own.get(method) or getattr(self._env.__class__, method).__get__(self._env)
            self._chains[method] = inner, []
        self._chains[method][1].append(hook)
        self._install(method)

    def remove(self, method: str, hook: Hook) -> None:
        own, (_, hooks) = vars(self._env), self._chains.get(method, (None, []))
        # If somebody has patched the method since, theirs calls ours, and both must stay.
        if hook not in hooks or own.get(method) is not self._installed[method]:
            return
        hooks.remove(hook)
        if hooks:
            self._install(method)
            return
        del self._chains[method], own[method]
        if hidden := self.hidden.pop(method):
            own[method] = hidden
        if not self._chains:
            del own[_REDUCE]

    def _install(self, method: str) -> None:
        call, hooks = self._chains[method]
        for hook in hooks:
            installed = _Installed(hook, call)
            installed.env, installed.method = self._env, method
            call = functools.update_wrapper(installed, call, updated=())
        vars(self._env)[method] = self._installed[method] = call

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        twin = memo.get(id(self._env))
        return self if twin is None else getattr(twin, _REDUCE)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._env, _REDUCE)

    def __call__(self, protocol: int) -> object:
        env, own = self._env, vars(self._env)
        plain = {k: v for k, v in own.items() if k != _REDUCE and k not in self.hidden}
        env.__dict__ = plain | {method: own for method, own in self.hidden.items() if own}
        try:
            return env.__class__.__reduce_ex__(env, protocol)
        finally:
            env.__dict__ = own
