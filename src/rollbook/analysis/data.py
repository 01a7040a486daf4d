"""A comparison as data for JSON."""

from typing import Any

from rollbook.analysis.results import Aggregate, GroupResult, Results, RunResult
from rollbook.analysis.statistics import Estimate
from rollbook.runs.manifest import jsonable


def as_data(results: Results) -> dict[str, Any]:
    measure = results.measure
    data: dict[str, Any] = jsonable(
        {
            "metric": measure.metric,
            "table": "evaluations" if measure.evaluations else "episodes",
            "x": measure.axis,
            "settings": results.settings,
            "groups": [
                {"env": env.name, "end": env.end, "window": env.window, **_group(group)}
                for env in results.envs
                for group in env.groups
            ],
            "aggregate": results.aggregate and _aggregate(results.aggregate),
            "notes": results.notes,
        }
    )
    return data


def _named(name: str, estimate: Estimate) -> dict[str, Any]:
    return {name: estimate.value, "low": estimate.low, "high": estimate.high}


def _group(group: GroupResult) -> dict[str, Any]:
    return {
        "label": group.label,
        "count": len(group.runs),
        "episodes": group.episodes,
        **_named("mean", group.score),
        "runs": [_run(run) for run in group.runs],
        "curve": {"x": group.x, **_named("mean", group.curve)},
    }


def _run(result: RunResult) -> dict[str, Any]:
    run = result.run
    return {
        "name": run.name,
        "path": run.path,
        "seed": run.config.get("seed"),
        "status": run.status,
        "end": run.end,
        "score": result.score,
        "episodes": result.episodes,
        "invalid": result.invalid,
        "early": result.early,
        "shaped": run.shaped,
        "smoothed": run.smoothed,
        "approximate_steps": run.approximate,
    }


def _aggregate(aggregate: Aggregate) -> dict[str, Any]:
    return {
        "normalised_by": "reference" if aggregate.given else "lowest and highest run",
        "reference": aggregate.reference,
        "iqm": {label: _named("value", each) for label, each in aggregate.iqm.items()},
        "probability_of_improvement": [
            {"first": first, "second": second, **_named("value", chance)}
            for first, second, chance in aggregate.improvements
        ],
        "thresholds": aggregate.thresholds,
        "profiles": {label: _named("value", each) for label, each in aggregate.profiles.items()},
    }
