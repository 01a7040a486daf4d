"""Flags made from the fields of `Settings`."""

import argparse
import ast
import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

from rollbook.errors import InputError
from rollbook.settings import ALGORITHMS, FIELDS, PERMISSIONS

METAVARS: dict[Any, str] = {str | None: "TEXT", Any: "NAME", FIELDS["resume"].type: "auto"}
PAIRS = {"eval_envs": "NAME=ENV"}
ENV_HELP = (
    "A Gymnasium id, my_env.py:MyEnv, package.module:make, or a name after envpool/, gymnax/, "
    "brax/ or playground/."
)


def add_settings(
    parser: argparse.ArgumentParser, names: Iterable[str] = FIELDS, *, defaults: bool = True
) -> None:
    """A flag that is not given stays out of the namespace, so presets and files can fill it."""
    for name in names:
        field, flag = FIELDS[name], "--" + name.replace("_", "-")
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": field.metadata["help"]}
        if defaults and field.default not in (None, (), dataclasses.MISSING):
            options["help"] += f" Default: {field.default}."
        if field.metadata["only"] != ALGORITHMS:
            options["help"] += f" For {', '.join(field.metadata['only'])}."
        origin = get_origin(field.type)
        if name in PERMISSIONS:
            options["action"] = "store_true"
        elif field.type is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif origin is Mapping:
            options |= {"nargs": "+", "action": "extend", "metavar": PAIRS.get(name, "KEY=VALUE")}
        elif origin is tuple:
            options |= {"nargs": "+", "action": "extend", "metavar": "ITEM"}
        elif origin is Literal:
            options["metavar"] = "|".join(get_args(field.type))
        else:
            options["metavar"] = METAVARS.get(field.type, "N")
        parser.add_argument(flag, **options)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(arguments).items() if name in FIELDS}
    for name, value in given.items():
        if get_origin(FIELDS[name].type) is Mapping:
            given[name] = _mapping(name, value)
        elif FIELDS[name].type == tuple[int, ...]:
            given[name] = " ".join(value)
    return given


def _mapping(name: str, items: list[str]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for item in items:
        key, equals, value = item.partition("=")
        if isinstance(whole := literal(item), dict):
            mapping |= whole
        elif name == "eval_envs" and key in mapping:
            raise InputError(f"eval_envs has the name {key} twice; give each env its own")
        elif equals and not key.startswith("{") and key.count("(") == key.count(")"):
            mapping[key] = literal(value)
        else:
            pairs = PAIRS.get(name, "KEY=VALUE")
            raise InputError(f"{name} takes {pairs} pairs or one JSON object, not {item!r}")
    return mapping


def literal(text: str) -> Any:
    """A JSON or Python literal, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError):
            continue
    return text
