"""Putting final scores from several envs on one scale, and summing them up."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.analysis import statistics
from rollbook.analysis.results import Aggregate, Improvement, Panel, PanelResult
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.runs.folder import PathLike

Reference = dict[str, tuple[float, float]]
MAX_GROUPS_FOR_ALL_PAIRS = 5
MAX_REFERENCE_BYTES = 1 << 20
THRESHOLDS = 203


def read_reference(given: Mapping[str, Any] | PathLike) -> Reference:
    """By env, the scores that become 0 and 1: a mapping, or a JSON file of one."""
    table = given if isinstance(given, Mapping) else _read_json(Path(given).expanduser())
    reference = {}
    for env, pair in table.items():
        try:
            low, high = map(float, pair if isinstance(pair, list | tuple | np.ndarray) else ())
        except (TypeError, ValueError):
            low = high = math.nan
        if low == high or not math.isfinite(high - low):
            raise InputError(
                f"the reference for {env} must be two different numbers, the scores that become "
                f"0 and 1, not {pair!r}"
            )
        reference[env] = low, high
    return reference


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_REFERENCE_BYTES:
            raise ValueError(f"it is larger than {MAX_REFERENCE_BYTES:,} bytes")
        table = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(table, dict):
        raise InputError(f'{path} must hold one object, such as {{"CartPole-v1": [22, 500]}}')
    return table


def aggregate(
    panels: Sequence[PanelResult], labels: Sequence[str], given: Reference | None
) -> Aggregate | None:
    """Over the envs that every group has or, if those are too few, the groups that have all."""
    if not in_different_envs(panels):
        return None
    found = {panel.panel: {group.label: group for group in panel.ranked} for panel in panels}
    shared = {panel: own for panel, own in found.items() if len(own) == len(labels)}
    fewest = 2 if given is None or len(panels) > 1 else 1
    if len(shared) >= fewest:
        found = shared
    groups = {
        label: [own[label] for own in found.values()]
        for label in labels
        if all(label in own for own in found.values())
    }
    if len(found) < fewest or not groups:
        return None

    scores = {
        label: [np.array([run.score for run in group.runs]) for group in own]
        for label, own in groups.items()
    }
    if given is None:
        scales = [_extremes(in_panel) for in_panel in zip(*scores.values(), strict=True)]
    else:
        scales = _given_scales(list(found), given)
    strata = {
        label: [_normalised(each, *scale) for each, scale in zip(own, scales, strict=True)]
        for label, own in scores.items()
    }
    runs = {
        label: [tuple(result.run for result in group.runs) for group in own]
        for label, own in groups.items()
    }
    iqm = {label: statistics.interquartile_mean(strata[label], runs[label]) for label in groups}
    low, high = _extremes([*itertools.chain(*strata.values()), np.array([0, 1])])
    thresholds = np.linspace(low - (high - low) / 100, high, THRESHOLDS)
    ranked = sorted(groups, key=lambda label: -iqm[label].value)
    pairs = list(itertools.combinations(ranked, 2))
    if len(groups) > MAX_GROUPS_FOR_ALL_PAIRS:
        pairs = pairs[: len(groups) - 1]  # The best against each of the others.
    return Aggregate(
        {panel.name: scale for panel, scale in zip(found, scales, strict=True)},
        given is not None,
        groups,
        iqm,
        thresholds,
        {
            label: statistics.performance_profile(strata[label], thresholds, runs[label])
            for label in groups
        },
        [
            Improvement(
                a, b, statistics.probability_of_improvement(strata[a], strata[b], runs[a], runs[b])
            )
            for a, b in pairs
        ],
    )


def in_different_envs(panels: Sequence[PanelResult]) -> bool:
    """Two modes or policies in one env are not two tasks to sum over."""
    return len({result.panel.env for result in panels}) == len(panels)


def _given_scales(panels: Sequence[Panel], given: Reference) -> list[tuple[float, float]]:
    keys = {panel: next((key for key in _names(panel) if key in given), None) for panel in panels}
    if missing := [panel.eval_name or panel.env for panel, key in keys.items() if key is None]:
        raise InputError(f"the reference has no scores for {', '.join(missing)}")
    return [given[key] for key in keys.values() if key is not None]


def _names(panel: Panel) -> tuple[str | None, ...]:
    """From the most exact to the least."""
    return panel.name, panel.eval_name, panel.env, *panel.aliases


def _extremes(scores: Sequence[Array]) -> tuple[float, float]:
    pooled = np.concatenate(scores)
    return float(pooled.min()), float(pooled.max())


def _normalised(scores: Array, low: float, high: float) -> Array:
    """Where all runs tie, each is the best."""
    return np.ones_like(scores) if low == high else (scores - low) / (high - low)
