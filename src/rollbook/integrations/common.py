"""What the integrations share: reading a trainer's settings, and the numbers in its reports."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Any

from rollbook.runs.folder import PathLike
from rollbook.runs.run import Run

RunOrPath = Run | PathLike
BUDGET = "total_timesteps"  # In env steps from the run's start, so that a resume leaves it alone.


def parameters_of(kind: type) -> dict[str, object]:
    """The named arguments of a class's constructor and of its bases', with their defaults."""
    found: dict[str, object] = {}
    for base in reversed(kind.__mro__[:-1]):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            _, *parameters = inspect.signature(constructor).parameters.values()
            found |= {
                each.name: None if each.default is each.empty else each.default
                for each in parameters
                if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            }
    return found


def arguments_of(instance: object, without: Collection[str] = ()) -> dict[str, Any]:
    """What an object has kept of its constructor's arguments.

    Its other attributes are left out, since counters and buffers are among them.
    """
    found = {}
    for name in sorted(parameters_of(instance.__class__).keys() - set(without)):
        # SBX keeps `ent_coef` as `ent_coef_init`, and its current value under the plain name.
        places = f"{name}_init", name, f"_{name}", f"{name}_schedule"
        if place := next((each for each in places if each in instance.__dict__), None):
            found[name] = instance.__dict__[place]
    return found


def layers_of(network: Any) -> list[str]:
    """A torch module's innermost layers, as torch prints them, without weights or devices."""
    leaves = (each for each in network.modules() if next(each.children(), None) is None)
    return [f"{type(each).__name__}({each.extra_repr()})" for each in leaves]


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
