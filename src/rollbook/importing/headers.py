"""Which column of a CSV holds what."""

import re

import numpy as np

from rollbook.errors import InputError, unknown
from rollbook.importing.log import listed
from rollbook.importing.numbers import read_numbers
from rollbook.importing.options import Options
from rollbook.importing.sheet import Sheet
from rollbook.importing.trainers import RLLIB_STEPS, TRAINERS, TUNE, names_a_mean

_OF_EPISODE = "(charts)?(episode|episodic|ep|total|cumulative)"
# For each role, patterns of names, surest first.
PATTERNS = {
    "returns": [f"{_OF_EPISODE}(return|reward|rew|ret|score)s?|returns?", "rewards?|scores?|r"],
    "lengths": [f"{_OF_EPISODE}(length|len)s?|(episode|ep)(time)?steps|lengths?|len|l"],
    "steps": [
        "(global|total|timetotal|env|environment|cumulative)(time)?steps?|step|timestep",
        *(re.sub("[^a-z]", "", tag.removeprefix(TUNE)) for tag in RLLIB_STEPS),
    ],
    "time": ["time|walltime|timestamp|(time)?elapsed(time)?|timetotals|timetimeelapsed|seconds"],
}
_EITHER = "(num|n)?(time)?steps"  # Of the episode, or of the run so far.
_MEANS = [tag.removeprefix(TUNE) for trainer in TRAINERS for tag in trainer.means]


def plain(name: str) -> str:
    """Without its case, punctuation and unit: `Time (s)` is `time`."""
    unit = r"[(\[](s|sec|seconds|steps|points)[)\]]$"
    return re.sub(r"[\W_]", "", re.sub(unit, "", name.lower()))


def is_known(name: str, options: Options) -> bool:
    patterns = [pattern for role in PATTERNS.values() for pattern in role]
    given = [
        plain(each)
        for each in (options.returns, options.lengths, options.steps, options.curve)
        if each
    ]
    known = "|".join([*patterns, _EITHER, "t|episode"])
    return plain(name) in given or bool(re.fullmatch(known, plain(name))) or _is_mean_return(name)


def chosen_columns(sheet: Sheet, options: Options) -> dict[str, str]:
    """The column of each role that has one: `returns` or `curve`, `lengths`, `steps`, `time`."""
    names = list(sheet.columns)
    chosen = {
        role: _named(given, names)
        for role in ("returns", "curve", "lengths", "steps")
        if (given := getattr(options, role))
    }
    for role, patterns in PATTERNS.items():
        for pattern in patterns:
            found = _matching(pattern, names, chosen)
            if role in chosen or not found or (role == "returns" and "curve" in chosen):
                continue
            if len(found) > 1 and role != "time":
                raise InputError(
                    f"{sheet.path}: {listed(found)} could each be the {role}; choose with --{role}"
                )
            chosen[role] = found[0]
    if "time" not in chosen and {"r", "l", "t"} <= set(map(plain, names)):
        chosen["time"] = _named("t", names)
    if not {"returns", "curve"} & chosen.keys():
        means = [name for name in _MEANS if name in names] or list(filter(_is_mean_return, names))
        if not means or (len(means) > 1 and means[0] not in _MEANS):
            raise InputError(
                f"{sheet.path} has no one column that is known to hold returns; name it with "
                f"--returns (a row for each episode) or --curve (means). It has {listed(names)}"
            )
        chosen["curve"] = means[0]
    for name in _matching(_EITHER, names, chosen):
        if {"lengths", "steps"} <= chosen.keys():
            break
        if "curve" in chosen or _always_rises(sheet, name, chosen["returns"], options.decimal):
            chosen.setdefault("steps", name)
        else:
            chosen.setdefault("lengths", name)
    return chosen


def _is_mean_return(name: str) -> bool:
    return len(name) < 80 and names_a_mean(name) and bool(re.search("ret|rew|score", name.lower()))


def _matching(pattern: str, names: list[str], chosen: dict[str, str]) -> list[str]:
    return [n for n in names if re.fullmatch(pattern, plain(n)) and n not in chosen.values()]


def _named(given: str, names: list[str]) -> str:
    found = [given] if given in names else [name for name in names if plain(name) == plain(given)]
    if len(found) != 1:
        raise unknown("column", given, names)
    return found[0]


def _always_rises(sheet: Sheet, name: str, returns: str, decimal: str | None) -> bool:
    """Lengths may be level, as under a time limit, but over a run they do not only go up."""
    values = read_numbers(sheet, [returns, name], [name], decimal)[0][name]
    gaps = np.diff(values[~np.isnan(values)])
    return bool((gaps >= 0).all() and (gaps > 0).sum() > len(gaps) / 4)
