"""Errors whose message alone says what to do. The command line prints them as one line."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class RollbookError(Exception):
    """The base of every error that Rollbook explains."""


class InputError(RollbookError, ValueError):
    """A setting, env, array or folder that cannot be used."""


class RunExistsError(InputError, FileExistsError):
    """The output folder holds a run, or another process is writing to it."""


class NoRunError(InputError, FileNotFoundError):
    """The folder holds no run, or not the part of one that was asked for."""


class NonFiniteError(RollbookError, FloatingPointError):
    """Training met a NaN or an infinity, and stopped."""


class MissingExtraError(RollbookError, ImportError):
    """An optional dependency is not installed."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that does not exist, suggesting the nearest that does."""
    by_lower = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    message = f"unknown {kind} {name!r}"
    if nearest:
        return InputError(f"{message}; did you mean {by_lower[nearest[0]]!r}?")
    if 0 < len(by_lower) <= 12:
        return InputError(f"{message}; choose from {', '.join(by_lower.values())}")
    return InputError(message)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed; run: pip install 'rollbook[{extra}]'"
        ) from None
