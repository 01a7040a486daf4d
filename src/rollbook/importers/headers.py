"""Which column of a CSV holds what."""

import re

import numpy as np

from rollbook.episodes.table import Array, Rows
from rollbook.errors import InputError, unknown
from rollbook.importers.options import Options
from rollbook.importers.ordering import is_clock
from rollbook.importers.sheet import Sheet
from rollbook.importers.trainers import RLLIB_STEPS, TRAINERS, TUNE, names_a_mean
from rollbook.text import quoted

_OF_EPISODE = "(charts)?(episode|episodic|ep|total|cumulative)"
# These may count the steps of the episode, or of the run so far. Their values tell which.
LIKELY_STEPS = "(total|env|environment)(time)?steps?|step|timestep"
_LIKELY_LENGTHS = "(num|n)?(time)?steps"
EPISODE_NUMBER = "(episode|ep)(num|number|no|index|idx)?"
# For each role, patterns of names, surest first.
PATTERNS = {
    "returns": [f"{_OF_EPISODE}(return|reward|rew|ret|score)s?|returns?", "rewards?|scores?|r"],
    "lengths": [f"{_OF_EPISODE}(length|len)s?|(episode|ep)(time)?steps|lengths?|len|l"],
    "steps": [
        f"(global|timetotal|cumulative)(time)?steps?|{LIKELY_STEPS}",
        *(re.sub("[^a-z]", "", tag.removeprefix(TUNE)) for tag in RLLIB_STEPS),
    ],
    "time": ["time|walltime|timestamp|(time)?elapsed(time)?|timetotals|timetimeelapsed|seconds"],
}
_MEANS = [tag.removeprefix(TUNE) for trainer in TRAINERS for tag in trainer.means]


def plain(name: str) -> str:
    """Without its case, punctuation and unit: `Time (s)` is `time`."""
    unit = r"[(\[](s|sec|seconds|steps|points)[)\]]$"
    return re.sub(r"[\W_]", "", re.sub(unit, "", name.lower()))


def is_known(name: str, options: Options) -> bool:
    patterns = [pattern for role in PATTERNS.values() for pattern in role]
    named = options.returns, options.lengths, options.steps, options.curve
    given = [plain(each) for each in named if each]
    known = "|".join([*patterns, _LIKELY_LENGTHS, "t|episode"])
    return plain(name) in given or bool(re.fullmatch(known, plain(name))) or _is_mean_return(name)


def chosen_columns(sheet: Sheet, options: Options) -> dict[str, str]:
    """The column of each role that has one: `returns` or `curve`, `lengths`, `steps`, `time`.

    In a file of episodes, the `unsure_columns` are left without one.
    """
    names = list(sheet.columns)
    chosen = {
        role: _named(given, names)
        for role in ("returns", "curve", "lengths", "steps")
        if (given := getattr(options, role))
    }
    for role, patterns in PATTERNS.items():
        for pattern in patterns:
            found = _matching(pattern, names, chosen)
            if role == "steps" and "returns" in chosen:
                found = [name for name in found if not re.fullmatch(LIKELY_STEPS, plain(name))]
            if role in chosen or not found or (role == "returns" and "curve" in chosen):
                continue
            if len(found) > 1 and role != "time":
                raise InputError(
                    f"{sheet.path}: {quoted(found)} could each be the {role}; choose with --{role}"
                )
            chosen[role] = found[0]
    if "time" not in chosen and {"r", "l", "t"} <= set(map(plain, names)):
        chosen["time"] = _named("t", names)
    if not {"returns", "curve"} & chosen.keys():
        means = [name for name in _MEANS if name in names] or list(filter(_is_mean_return, names))
        if not means or (len(means) > 1 and means[0] not in _MEANS):
            raise InputError(
                f"{sheet.path} has no one column that is known to hold returns; name it with "
                f"--returns (a row for each episode) or --curve (means). It has {quoted(names)}"
            )
        chosen["curve"] = means[0]
    if "curve" in chosen:
        chosen.pop("lengths", None)
        for name in _matching(_LIKELY_LENGTHS, names, chosen):
            chosen.setdefault("steps", name)
    return chosen


def unsure_columns(sheet: Sheet, chosen: dict[str, str]) -> list[str]:
    """Those that may hold steps or lengths, where the file still lacks one of the two."""
    if "curve" in chosen or {"lengths", "steps"} <= chosen.keys():
        return []
    patterns = LIKELY_STEPS, _LIKELY_LENGTHS
    return [name for each in patterns for name in _matching(each, list(sheet.columns), chosen)]


def choose_for_unsure(
    sheet: Sheet, chosen: dict[str, str], columns: Rows, order: Array, numbered: bool
) -> str | None:
    """Give the unsure columns their roles in `chosen`. Returns one that could have either.

    `order` is that of the episodes, and is sure if they are `numbered`.
    """
    unsure = unsure_columns(sheet, chosen)
    likely = [name for name in unsure if re.fullmatch(LIKELY_STEPS, plain(name))]
    clocks = [name for name in unsure if _counts_up(columns[name][order])]
    if "steps" not in chosen and len(rivals := [name for name in clocks if name in likely]) > 1:
        raise InputError(
            f"{sheet.path}: {quoted(rivals)} could each be the steps; choose with --steps"
        )
    if clocks := clocks or (likely if len(order) == 1 else []):
        chosen.setdefault("steps", clocks[0])
    for name in sorted((name for name in unsure if name not in clocks), key=likely.__contains__):
        values = columns[name]
        # A file may have been sorted some other way, with nothing left to show the order.
        if name in likely and "steps" not in chosen:
            if "lengths" in chosen:
                longest = np.nan_to_num(columns[chosen["lengths"]]).max(initial=0)
                if np.nan_to_num(values).max(initial=0) > longest + 1:
                    chosen["steps"] = name
            elif _seldom_repeats(values) and (is_clock(values) or not numbered):
                chosen["steps"] = name
                return name
        chosen.setdefault("lengths", name)
    return None


def _counts_up(values: Array) -> bool:
    """Envs that report a little out of turn still give a clock, seen from afar."""
    afar = values[:: len(values) // 50 + 1]
    return is_clock(values) or (is_clock(afar) and _seldom_repeats(values))


def _seldom_repeats(values: Array) -> bool:
    return len(np.unique(values)) > 0.9 * len(values)


def _is_mean_return(name: str) -> bool:
    return len(name) < 80 and names_a_mean(name) and bool(re.search("ret|rew|score", name.lower()))


def _matching(pattern: str, names: list[str], chosen: dict[str, str]) -> list[str]:
    return [n for n in names if re.fullmatch(pattern, plain(n)) and n not in chosen.values()]


def _named(given: str, names: list[str]) -> str:
    found = [given] if given in names else [name for name in names if plain(name) == plain(given)]
    if len(found) != 1:
        raise unknown("column", given, names)
    return found[0]
