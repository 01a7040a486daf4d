"""How a run remembers its env, so that it can be built again."""

import ast
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rollbook.envs.config import EnvConfig
from rollbook.episodes.columns import Column, parse_columns
from rollbook.errors import InputError
from rollbook.references import is_literal, remembered
from rollbook.runs.folder import RunFolder
from rollbook.settings import FIELDS, Settings, applies


def env_config_of(env: Any, settings: Settings) -> EnvConfig:
    limits = settings.max_episode_steps, settings.action_repeat
    return EnvConfig(
        env, settings.env_kwargs, settings.wrappers, *limits, parse_columns(settings.columns)
    )


def stored_config(algorithm: str, env: Any, settings: Settings, eval_env: Any) -> dict[str, Any]:
    columns = {
        name: f"{column.source}:{column.reduce}" if isinstance(column.source, str) else "<function>"
        for name, column in parse_columns(settings.columns).items()
    }
    return {
        "algorithm": algorithm,
        "env": remembered(env),
        **({} if eval_env is None else {"eval_env": remembered(eval_env)}),
        **{name: value for name, value in vars(settings).items() if applies(name, algorithm)},
        "network": remembered(settings.network),
        **({} if settings.teacher is None else {"teacher": _teacher(settings.teacher)}),
        "wrappers": [remembered(wrapper) for wrapper in settings.wrappers],
        "columns": columns,
        "sinks": [s if isinstance(s, str) else type(s).__name__ for s in settings.sinks],
        # JSON has no tuples and no integer keys, so the arguments are also kept as Python literals.
        "env_literals": {
            key: repr(value) if is_literal(value) else f"<{type(value).__name__}>"
            for key, value in settings.env_kwargs.items()
        },
    }


def stored_settings(config: Mapping[str, Any], but: Collection[str]) -> dict[str, Any]:
    """The run's settings as `train` takes them, leaving out those that the caller has."""
    ways_back: dict[str, Callable[[Any], Any]] = {
        "network": by_name,
        "teacher": by_name,
        "wrappers": lambda wrappers: list(map(by_name, wrappers)),
        "columns": lambda columns: {name: by_name(spec) for name, spec in columns.items()},
        "sinks": lambda sinks: [name for name in sinks if name.islower()],  # Not objects' classes.
        "env_kwargs": lambda _: {
            key: ast.literal_eval(by_name(text)) for key, text in config["env_literals"].items()
        },
    }
    names = (config.keys() & FIELDS.keys()) - set(but)
    return {name: ways_back.get(name, lambda same: same)(config[name]) for name in names}


def by_name(text: Any) -> Any:
    if isinstance(text, str) and text.startswith("<"):
        raise InputError(
            f"the run was made with {text}, which cannot be built again by name; "
            'call rollbook.train as before, with resume="auto"'
        )
    return text


def _teacher(teacher: Any) -> str:
    return str(RunFolder(teacher).path) if isinstance(teacher, str) else remembered(teacher)


def stored_env_config(config: Mapping[str, Any]) -> EnvConfig:
    if "env_literals" not in config:
        raise InputError("this run was not trained by Rollbook, so it names no env; pass --env")
    for text in (config["env"], *config["wrappers"], *config["env_literals"].values()):
        if text.startswith("<"):
            raise InputError(
                f"the run's env was made with {text}, which cannot be built again by name; "
                "pass --env, or use rollbook.evaluate in Python"
            )
    return EnvConfig(
        config["env"],
        {key: ast.literal_eval(text) for key, text in config["env_literals"].items()},
        config["wrappers"],
        config["max_episode_steps"],
        config["action_repeat"],
        stored_columns(config),
    )


def stored_columns(config: Mapping[str, Any]) -> Mapping[str, Column]:
    """The columns of a run that Rollbook trained, less those that were functions."""
    specs = config["columns"] if "env_literals" in config else {}
    return parse_columns({name: spec for name, spec in specs.items() if not spec.startswith("<")})
