"""Everything that it takes to build a user's env again."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollbook.episodes.columns import Column
from rollbook.errors import InputError, RollbookError, unknown
from rollbook.references import resolve


@dataclass(frozen=True)
class EnvConfig:
    env: Any  # A name, a function that makes one env, or a ready env.
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[str | Callable[[Any], Any]] = ()
    max_episode_steps: int | None = None
    action_repeat: int | None = None
    columns: Mapping[str, Column] = field(default_factory=dict)

    def wrap(self, env: Any) -> Any:
        """Apply the wrappers, first to last."""
        for wrapper in self.wrappers:
            env = checked_call(resolve(wrapper) if isinstance(wrapper, str) else wrapper, env)
        return env

    def limit(self, own: int | None) -> int | None:
        return agreed("max_episode_steps", self.max_episode_steps, own, "a time limit of")

    def add_no_limit(self, own: int | None, why: str) -> None:
        """Refuse any limit but the env's own."""
        if self.limit(own) != own:
            self.refuse(why, "max_episode_steps")

    def repeat(self, own: int | None, default: int = 1) -> int:
        return agreed("action_repeat", self.action_repeat, own, "an action repeat of") or default

    def refuse(self, why: str, *names: str) -> None:
        for name in names:
            if value := getattr(self, name):
                raise InputError(f"{name}={value!r} cannot take effect: {why}")


def agreed(setting: str, wanted: int | None, own: int | None, phrase: str) -> int | None:
    """The env's own value, or else the requested one. Rollbook never stacks one on the other."""
    if None not in (wanted, own) and wanted != own:
        raise InputError(f"{setting}={wanted} cannot take effect: the env has {phrase} {own}")
    return wanted if own is None else own


def checked_call(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    check_arguments(function, *args, **keywords)
    with errors_explained("cannot make the env"):
        return function(*args, **keywords)


@contextmanager
def errors_explained(what: str) -> Iterator[None]:
    """An env's own error in one line, with the place where it arose."""
    try:
        yield
    except RollbookError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        raise InputError(f"{what}: {error!r} at {place}") from error


def takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())


def check_arguments(function: Callable[..., Any], *args: Any, **keywords: Any) -> None:
    """Name a wrong argument in one line, rather than in a traceback from inside the env."""
    if isinstance(function, functools.partial):
        return check_arguments(function.func, *function.args, *args, **function.keywords | keywords)
    try:
        signature = inspect.signature(function)
    except ValueError:  # Compiled classes have none.
        return None
    name = getattr(function, "__name__", repr(function))
    if not takes_any_keyword(signature):
        for key in keywords.keys() - signature.parameters.keys():
            raise unknown(f"argument of {name}:", key, signature.parameters)
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        raise InputError(f"cannot call {name}: {error}") from None
