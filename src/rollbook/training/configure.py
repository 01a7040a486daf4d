"""From presets, a TOML file and keywords or flags to checked settings. Later ones win."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from rollbook.algorithms.catalogue import Algorithm
from rollbook.episodes.columns import parse_columns
from rollbook.errors import InputError, unknown
from rollbook.settings import ENV_SETTINGS, FIELDS, Settings, applies, setting_name
from rollbook.text import parse_number
from rollbook.training.tuned import SIGHTS, presets, tomllib

MAX_CONFIG_BYTES = 1 << 20
_FLAGS = {"true": True, "false": False}


def configure(
    algorithm: Algorithm,
    env: Any,
    given: Mapping[str, Any],
    sight: str = SIGHTS[0],
    own: Mapping[str, Any] | None = None,
) -> Settings:
    """`given` is what `checked_settings` returned. A resumed run's `own` win over presets."""
    values: dict[str, Any] = {}
    options = {name for name, value in given.items() if value} | set(given.get("env_kwargs", ()))
    for table in presets(algorithm.like or "", env, sight, options):
        values |= {name: _checked(name, value) for name, value in table.items()}
    # A preset gives way where it would leave no time to learn, or a worker with no env.
    usual = Settings(**values)
    values["learning_starts"] = min(usual.learning_starts, given.get("steps", usual.steps) // 2)
    values["num_envs"] = usual.num_envs and max(usual.num_envs, given.get("workers", 0))
    values |= own or {}
    merged = ("env_kwargs", "eval_envs")
    tables = {name: {**values.get(name, {}), **given.get(name, {})} for name in merged}
    return Settings(**{**values, **given, **tables})


def checked_settings(
    config: Any, keywords: Mapping[str, Any], algorithm: str | None = None
) -> dict[str, Any]:
    """What a file and keywords say. A setting that `algorithm` would pass over is an error."""
    values = {}
    for name, value in {**read_config(config), **keywords}.items():
        if name not in FIELDS:
            raise unknown("setting", name, FIELDS)
        values[name] = value = _checked(name, value)
        if not applies(name, algorithm):
            readers = ", ".join(FIELDS[name].metadata["only"])
            raise InputError(f"{name}={value} cannot take effect in {algorithm}, only in {readers}")
    try:
        parse_columns(values.get("columns"))
    except ValueError as error:
        raise InputError(str(error)) from None
    return values


def read_config(config: Any) -> dict[str, Any]:
    if isinstance(config, Settings):
        return config.given()
    if isinstance(config, Mapping | None):
        return dict(config or {})
    path = Path(config).expanduser()
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"it is larger than {MAX_CONFIG_BYTES:,} bytes")
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: TOML files must be saved as UTF-8") from None
    except ValueError as error:
        raise InputError(f"cannot read {path} as TOML: {error}") from None
    values = {setting_name(key): value for key, value in table.items()}
    if len(values) < len(table):
        raise InputError(f"{path} gives one setting twice, under two spellings")
    return values


def _checked(name: str, value: Any) -> Any:
    kind: Any = FIELDS[name].type
    if kind is Any:  # A name, a path or an object, which is checked where it is used.
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if get_origin(kind) in (Union, UnionType):
        if value is None or (kind != str | None and str(value).lower() == "none"):
            return None
        (kind,) = set(get_args(kind)) - {NoneType}
    origin = get_origin(kind)
    if origin is Literal:
        if str(value).lower() not in get_args(kind):
            raise unknown(name, value, get_args(kind))
        return value.lower()
    if origin is tuple:
        if get_args(kind)[0] is int and isinstance(value, str):
            value = value.replace(",", " ").split()
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(
            _number(name, int, item) if get_args(kind)[0] is int else item for item in items
        )
    if kind in (int, float):
        return _number(name, kind, value)
    if kind is bool and str(value).lower() in _FLAGS:
        return _FLAGS[str(value).lower()]
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if name == "eval_envs" and isinstance(value, Mapping):
        return {key: _held_out(key, source) for key, source in value.items()}
    if origin is Mapping and isinstance(value, Mapping):
        return dict(value)
    wanted = {bool: "true or false", str: "text"}.get(kind, "a table of names and values")
    raise InputError(f"{name} must be {wanted}, not {value!r}")


def _held_out(name: object, source: object) -> dict[str, Any]:
    """One of `eval_envs` as a table, whether it was given as one or as an env alone."""
    if not isinstance(name, str) or not name.strip() or name.count("(") != name.count(")"):
        raise InputError(f"each of eval_envs needs a name, as in icy=ENV, not {name!r}")
    if not isinstance(source, Mapping):
        source = {"env": source}
    table = {setting_name(str(key)): value for key, value in source.items()}
    for key in sorted(table.keys() - {"env", *ENV_SETTINGS}):
        raise unknown(f"option of the evaluation env {name}:", key, ("env", *ENV_SETTINGS))
    env = table.get("env", "")
    if not (isinstance(env, str) or callable(env) or hasattr(env, "step")):
        raise InputError(f"the evaluation env {name} must be a name, a function or an env")
    return {key: value if key == "env" else _checked(key, value) for key, value in table.items()}


def _number(name: str, kind: type, value: Any) -> Any:
    number = parse_number(value)
    if number is None or (kind is int and number != number.to_integral_value()):
        raise InputError(f"{name} must be a {'whole ' * (kind is int)}number, not {value!r}")
    result, low, high = kind(number), FIELDS[name].metadata["low"], FIELDS[name].metadata["high"]
    if low is not None and result < low:
        raise InputError(f"{name} must be at least {low:,}, not {value}")
    if high is not None and result > high:
        raise InputError(f"{name} must be at most {high:,}, not {value}")
    return result
