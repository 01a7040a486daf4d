"""Putting final scores from several envs on one scale, and summing them up."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.analysis import statistics
from rollbook.analysis.results import Aggregate, EnvResult, Improvement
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
    envs: Sequence[EnvResult], labels: Sequence[str], given: Reference | None
) -> Aggregate | None:
    """Over the envs that every group has or, if those are too few, the groups that have all."""
    scores = {
        env.name: {group.label: np.array([r.score for r in group.runs]) for group in env.groups}
        for env in envs
    }
    shared = {env: own for env, own in scores.items() if len(own) == len(labels)}
    fewest = 2 if given is None or len(envs) > 1 else 1
    if len(shared) >= fewest:
        scores = shared
    labels = [label for label in labels if all(label in own for own in scores.values())]
    if len(scores) < fewest or not labels:
        return None
    if given is not None and (missing := [env for env in scores if env not in given]):
        raise InputError(f"the reference has no scores for {', '.join(missing)}")

    reference = {
        env: _extremes([own[label] for label in labels]) if given is None else given[env]
        for env, own in scores.items()
    }
    strata = {
        label: [_normalised(own[label], *reference[env]) for env, own in scores.items()]
        for label in labels
    }
    iqm = {label: statistics.interquartile_mean(own) for label, own in strata.items()}
    low, high = _extremes([*itertools.chain(*strata.values()), np.array([0, 1])])
    thresholds = np.linspace(low - (high - low) / 100, high, THRESHOLDS)
    ranked = sorted(labels, key=lambda label: -iqm[label].value)
    pairs = list(itertools.combinations(ranked, 2))
    if len(labels) > MAX_GROUPS_FOR_ALL_PAIRS:
        pairs = pairs[: len(labels) - 1]  # The best against each of the others.
    return Aggregate(
        reference,
        given is not None,
        {label: sum(map(len, own)) for label, own in strata.items()},
        iqm,
        thresholds,
        {label: statistics.performance_profile(own, thresholds) for label, own in strata.items()},
        [
            Improvement(a, b, statistics.probability_of_improvement(strata[a], strata[b]))
            for a, b in pairs
        ],
    )


def _extremes(scores: Sequence[Array]) -> tuple[float, float]:
    pooled = np.concatenate(scores)
    return float(pooled.min()), float(pooled.max())


def _normalised(scores: Array, low: float, high: float) -> Array:
    """Where all runs tie, each is the best."""
    return np.ones_like(scores) if low == high else (scores - low) / (high - low)
