"""Which runs are repeats of one another, and what to call them."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from rollbook.analysis.configs import (
    ALGORITHM_KEYS,
    BUDGET_KEYS,
    ENV_KEYS,
    FORMAT_KEY,
    as_text,
    can_matter,
)
from rollbook.analysis.loading import Entry, Measure
from rollbook.errors import unknown
from rollbook.references import without_folders
from rollbook.text import natural

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Parts = tuple[tuple[str, str], ...]  # A label's (key, value) pairs.

UNNAMED_ENV = "unnamed env"
MAX_VALUE = 48
_PLACES: dict[str, Callable[[Entry], str]] = {
    "run": lambda run: run.name,
    "folder": lambda run: run.name.rpartition("/")[0] or as_text(run.path.parent.name),
}
_BARE = ("algorithm", "env", *_PLACES)


def split(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    parts: dict[Key, list[Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts


def value_of(run: Entry, key: str) -> str:
    if key in _PLACES and key not in run.config:
        return _PLACES[key](run)
    return as_text(run.config.get(key))


def checked_keys(runs: Sequence[Entry], names: Iterable[str]) -> list[str]:
    """The config keys that `group_by` names. The name of a table stands for every key in it."""
    known, keys = dict.fromkeys([*(key for run in runs for key in run.config), *_PLACES]), []
    for name in names:
        if name not in known:
            name = name.replace("-", "_")
        if name not in known:
            name = "env" if name in ENV_KEYS else "algorithm" if name in ALGORITHM_KEYS else name
        if not (found := [key for key in known if f"{key}.".startswith(f"{name}.")]):
            raise unknown("config key", name, known)
        keys += found
    return list(dict.fromkeys(keys))


def in_evaluation_envs(runs: list[Entry]) -> list[Entry]:
    """With the env that scored each run as its env, and the one it trained in as `train_env`."""

    def moved(run: Entry) -> Entry:
        trained, scored = run.config.get("env"), run.config.get("eval_env")
        if not isinstance(scored, str) or not scored:
            scored = trained
        elif scored.startswith("<"):  # It had no name, so it may differ from env to env.
            scored = f"eval_env of {without_folders(trained or UNNAMED_ENV)}"
        envs = {"env": scored and as_text(scored), "train_env": trained}
        return replace(run, config=run.config | envs)

    return list(map(moved, runs)) if any(run.config.get("eval_env") for run in runs) else runs


def env_names(runs: Sequence[Entry], group_by: Sequence[str]) -> dict[Entry, str]:
    """The env of each run. Runs that name none join the others, if those share one."""
    named = list(dict.fromkeys(run.config["env"] for run in runs if run.config.get("env")))
    if "env" in group_by and len(named) > 1:
        return dict.fromkeys(runs, "all envs")
    short = {env: without_folders(env) for env in named}
    # A bare file name joins the one full path that ends in it.
    full = Counter(name for env, name in short.items() if env != name)
    short = {env: env if full[name] > 1 else name for env, name in short.items()}
    default = short[named[0]] if len(set(short.values())) == 1 else UNNAMED_ENV
    return {run: short.get(run.config.get("env"), default) for run in runs}


class Grouping:
    """Settings count only where they differ within an env, since each env may have its preset."""

    def __init__(self, envs: dict[Entry, str], measure: Measure):
        self.envs = envs
        keys = dict.fromkeys(key for run in envs for key in run.config)
        unused = {"env", "eval_env"} | (set() if measure.evaluations else {"eval_deterministic"})
        used = {FORMAT_KEY} | ({"workers"} if measure.x == "time" else set())
        self._keys = [key for key in keys if key in used or (can_matter(key) and key not in unused)]

    def differing(self, runs: Sequence[Entry]) -> list[str]:
        envs = len({self.envs[run] for run in runs})
        return [key for key in self._keys if self._cells(runs, key) > envs]

    def groups(self, group_by: Sequence[str]) -> dict[str, list[Entry]]:
        runs = list(self.envs)
        if group_by:
            found = split(runs, lambda run: tuple((key, value_of(run, key)) for key in group_by))
        else:
            by_name = split(runs, lambda run: run.config.get("algorithm") or "unnamed")
            found = {
                _named(name, parts, len(by_name) > 1): repeats
                for name, own in by_name.items()
                for parts, repeats in self._told_apart(own)
            }
        groups: dict[str, list[Entry]] = {}
        taken: Counter[str] = Counter()
        for parts in sorted(found, key=lambda parts: [_order(value) for _, value in parts]):
            # Shaped returns and smoothed means are other quantities, never pooled with the rest.
            for caveat, repeats in sorted(split(found[parts], _caveat).items()):
                label = _label(parts) + caveat
                taken[label] += 1
                groups[label + f" #{taken[label]}" * (taken[label] > 1)] = repeats
        return groups

    def _told_apart(self, runs: list[Entry]) -> Iterator[tuple[Parts, list[Entry]]]:
        """Split by the most telling key, then each part again, until only repeats are left."""

        def dullness(key: str) -> tuple[bool, bool, bool, int, int]:
            is_name = all(isinstance(run.config.get(key), str) for run in runs)
            values = len({value_of(run, key) for run in runs})
            # An imported config lacks most keys of ours, which says nothing of how it was run.
            not_format = key != FORMAT_KEY
            return not_format, key in BUDGET_KEYS, not is_name, -self._cells(runs, key), values

        if not (keys := self.differing(runs)):
            yield (), runs
            return
        key = min(keys, key=dullness)
        for value, part in self._by_value(runs, key).items():
            for parts, repeats in self._told_apart(part):
                yield ((key, value), *parts), repeats

    def _by_value(self, runs: list[Entry], key: str) -> dict[str, list[Entry]]:
        """Where one value was tried in every env against each env's own, the own ones join."""
        parts = split(runs, lambda run: value_of(run, key))
        envs = {value: {self.envs[run] for run in part} for value, part in parts.items()}
        every = {self.envs[run] for run in runs}
        own = sorted((value for value in parts if envs[value] != every), key=_order)
        uses = Counter(env for value in own for env in envs[value])
        if len(own) < len(parts) and all(uses[env] == 1 for env in every):
            parts[f"{'/'.join(own)} by env"] = [run for value in own for run in parts.pop(value)]
        return parts

    def _cells(self, runs: Sequence[Entry], key: str) -> int:
        return len({(self.envs[run], value_of(run, key)) for run in runs})


def _named(algorithm: str, parts: Parts, several: bool) -> Parts:
    """The algorithm goes without saying only where settings alone tell the groups apart."""
    if parts and parts[0][0] == FORMAT_KEY:
        source = parts[0][1]
        return ("algorithm", algorithm), *[("imported", source)] * (source != "none"), *parts[1:]
    return *[("algorithm", algorithm)] * (several or not parts), *parts


def _caveat(run: Entry) -> str:
    return " (smoothed means)" * run.smoothed + " (shaped reward)" * run.shaped


def _label(parts: Parts) -> str:
    if parts == (("algorithm", "unnamed"),):
        return "unnamed runs"
    half = MAX_VALUE // 2
    return ", ".join(
        f"{key}=" * (key not in _BARE)
        + (value if len(value) <= MAX_VALUE else f"{value[:half]}…{value[-half:]}")
        for key, value in parts
    )


def _order(value: str) -> tuple[float, str]:
    """Numbers by size, then text, in which digits count as numbers too."""
    if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", value):
        return float(value), ""
    return float("inf"), natural(value)
