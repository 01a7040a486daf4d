"""What the integrations share."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from rollbook.runs.folder import PathLike
from rollbook.runs.run import Run

RunOrPath = Run | PathLike


def as_run(run: RunOrPath, config: Any = None) -> Run:
    return run if isinstance(run, Run) else Run(run, config)


def config_of(trainer: object, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config: the trainer's name and its plain public settings."""
    plain = {k: v for k, v in settings.items() if isinstance(v, int | float | str) and k[0] != "_"}
    return {"algorithm": type(trainer).__name__, **plain}


def numbers_in(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The single numbers in a trainer's nested report, by their paths."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{key}/")
        elif _is_number(value):
            yield f"{prefix}{key}", value


def _is_number(value: Any) -> bool:
    scalar_array = getattr(value, "shape", None) == () and not isinstance(value, str)
    return scalar_array or isinstance(value, Real)
