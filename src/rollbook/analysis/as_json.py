"""A comparison as data for JSON."""

from typing import Any

from rollbook.analysis.load import Measure, RunSeries
from rollbook.analysis.notes import caveats
from rollbook.analysis.results import (
    Aggregate,
    GroupResult,
    PanelResult,
    Results,
    RunResult,
    Unscored,
)
from rollbook.analysis.statistics import Estimate
from rollbook.runs.manifest import jsonable


def as_json(results: Results) -> dict[str, Any]:
    measure = results.measure
    data: dict[str, Any] = jsonable(
        {
            "metric": measure.metric,
            "table": "evaluations" if measure.evaluations else "episodes",
            "x": measure.axis,
            "settings": results.settings,
            "groups": [
                _group(panel, group, measure) for panel in results.panels for group in panel.groups
            ],
            "aggregate": results.aggregate and _aggregate(results.aggregate, measure),
            "left_out": results.left_out,
            "notes": results.notes,
        }
    )
    return data


def _named(name: str, estimate: Estimate) -> dict[str, Any]:
    return {name: estimate.value, "low": estimate.low, "high": estimate.high}


def _numbers(group: GroupResult) -> dict[str, Any]:
    return {
        "count": len(group.runs),
        "episodes": group.episodes,
        **_named("mean", group.score),
        "curve": {"x": group.x, **_named("mean", group.curve)},
    }


def _group(result: PanelResult, group: GroupResult, measure: Measure) -> dict[str, Any]:
    panel = result.panel
    return {
        "panel": panel.name,
        "env": panel.env,
        "eval_name": panel.eval_name,
        "mode": panel.mode,
        "policy": panel.policy,
        "label": group.label,
        "end": group.end,
        "behind": group.behind,
        "window": f"so far, by {measure.place(group.end)}" if group.behind else result.window,
        **_numbers(group),
        "caveats": caveats([group], measure),
        "runs": [_scored(run) for run in group.runs],
        "unscored": [_unscored(each) for each in group.unscored],
        "columns": {
            name: _numbers(own)
            for name, column in result.columns.items()
            for own in column.groups
            if own.label == group.label and own.runs
        },
    }


def _run(series: RunSeries) -> dict[str, Any]:
    run = series.run
    return {
        "name": run.name,
        "path": run.path,
        "seed": run.config.get("seed"),
        "status": run.status,
        "end": series.end,
        "cut": series.cut,
        "shaped": series.shaped,
        "smoothed": series.smoothed,
        "approximate_steps": run.origin.approximate_steps,
        "changes": run.identity.changes,
        "notes": run.notes,
    }


def _scored(result: RunResult) -> dict[str, Any]:
    return _run(result.series) | {
        "score": result.score,
        "latest": result.latest,
        "episodes": result.episodes,
        "invalid": result.invalid,
        "early": result.early,
        "stopped_early": result.stopped,
    }


def _unscored(unscored: Unscored) -> dict[str, Any]:
    series, so_far = unscored
    curve = so_far and {"x": so_far.curve.x, "mean": so_far.curve.y}
    return _run(series) | {"latest": so_far and so_far.latest, "curve": curve}


def _aggregate(aggregate: Aggregate, measure: Measure) -> dict[str, Any]:
    return {
        "normalised_by": "reference" if aggregate.given else "lowest and highest run",
        "reference": aggregate.reference,
        "iqm": {label: _named("value", each) for label, each in aggregate.iqm.items()},
        "caveats": {label: caveats(own, measure) for label, own in aggregate.groups.items()},
        "probability_of_improvement": [
            {"first": first, "second": second, **_named("value", chance)}
            for first, second, chance in aggregate.improvements
        ],
        "thresholds": aggregate.thresholds,
        "profiles": {label: _named("value", each) for label, each in aggregate.profiles.items()},
    }
