"""What a run's config says, be it ours, an outside trainer's or an imported log's."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rollbook.episodes.columns import encodable
from rollbook.text import printable

ENV_KEYS = ("env", "env_id", "env_name", "gym_id", "env.id", "env.name", "task")
ALGORITHM_KEYS = ("algorithm", "algo", "alg", "method", "exp_name", "algorithm.name")
BUDGET_KEYS = ("steps", "total_timesteps")
FORMAT_KEY = "imported.format"

# Keys that tell where a run went, how it was watched or which repeat it is, but not what it did.
_BOOKKEEPING = re.compile(
    r"""
    (imported|env_literals|columns|sinks|wandb|mlflow)([._].*)?
    # Inside a table these may mean anything, as in lora.rank.
    | rank | out | output | progress | track | resume | workers | timestamp | step_cap
    | target_return
    | (.*\.)? (
        (.*_)?seeds? | verbose | ray_address | tensorboard(_log)? | checkpoint_every | eval_every
        | eval_episodes | capture_video | save_model | upload_model | hf_entity
        | (out|output|log|save|run|checkpoint|video|results?)_?(dir|path|folder)
        | (run|job|trial)_(name|id) | start_time | hostname
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_ENV_ARGUMENT = re.compile(r"(^|\.)env_(kwargs|config|args)\.")


class Origin(NamedTuple):
    """Where an imported log was, and what it lacked. Other runs have the defaults."""

    source: str | None = None
    approximate_steps: bool = False
    curve: str | None = None  # The scalar tag of the smoothed means that stand in for episodes.


def origin_of(config: Mapping[str, Any]) -> Origin:
    imported = config.get("imported")
    if not isinstance(imported, Mapping):
        return Origin()
    source = as_text(f"{imported.get('source')} ({imported.get('format')})")
    return Origin(source, bool(imported.get("approximate_steps")), imported.get("curve"))


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Nested keys joined by dots, with the env under `env` and the algorithm under `algorithm`."""
    flat = dict(_leaves(config, ""))
    named = {}
    for name, keys in (("algorithm", ALGORITHM_KEYS), ("env", ENV_KEYS)):
        if key := next((key for key in keys if flat.get(key) not in (None, "")), None):
            named[name] = as_text(flat.pop(key))
    return named | {key: value for key, value in flat.items() if key not in named}


def can_matter(key: str) -> bool:
    return bool(_ENV_ARGUMENT.search(key)) or not _BOOKKEEPING.fullmatch(key)


def changes_the_task(key: str) -> bool:
    return bool(_ENV_ARGUMENT.search(key)) or key in ("max_episode_steps", "action_repeat")


def as_text(value: Any) -> str:
    """One spelling for each value, so that 1 and 1.0 are the same setting."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if value is None:
        return "none"
    return shown(value) if isinstance(value, str) else json.dumps(value, sort_keys=True)


def shown(text: str) -> str:
    """Users' text in a form that a terminal, a page and a figure can all hold."""
    return printable(encodable(text))


def _leaves(config: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield shown(f"{prefix}{key}"), value
