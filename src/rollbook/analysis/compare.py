"""`rollbook.compare`: from run folders to results, and from results to files."""

import html
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook.analysis import tables
from rollbook.analysis.aggregate import aggregate, read_reference
from rollbook.analysis.as_json import as_json
from rollbook.analysis.envs import Tasks, split
from rollbook.analysis.group import Grouping, Groups
from rollbook.analysis.load import RETURN, SLACK, Loaded, Measure, RunSeries, find_runs, load
from rollbook.analysis.notes import notes_on
from rollbook.analysis.results import Panel, PanelResult, Results
from rollbook.analysis.score import score_panel
from rollbook.errors import InputError, unknown
from rollbook.runs.folder import PathLike
from rollbook.runs.outputs import output_path, writing
from rollbook.text import listed

if TYPE_CHECKING:
    from rollbook.analysis.figures import Sheet

FORMATS = (".html", ".pdf", ".svg", ".png")
FIGURES = ("curves", "scores", "aggregate", "distributions")
MAX_DRAWN = 1000  # Groups × envs.


class Comparison(Results):
    """Prints as tables, and shows as the report in a notebook."""

    def to_dict(self) -> dict[str, Any]:
        return as_json(self)

    def figure(self, name: str | None = None) -> "Sheet":
        """A matplotlib figure: curves, scores, aggregate or distributions, or else all of them."""
        from rollbook.analysis.figures import sheet

        return sheet(self, self._figures(name))

    def save(self, path: PathLike, figure: str | None = None) -> Path:
        """Write the HTML report, or the figures as PDF, SVG or PNG."""
        from rollbook.analysis.report import page

        path = output_path(path, *FORMATS)
        if (kind := path.suffix.lower()[1:]) == "html":
            content = page(self, self._figures(figure)).encode()
        else:
            content = self.figure(figure).encoded(kind)
        with writing(path) as file:
            file.write(content)
        return path

    def _figures(self, name: str | None) -> list[str]:
        if (count := len(self.labels) * len(self.panels)) > MAX_DRAWN:
            raise InputError(
                f"groups × envs is {count:,}, and at most {MAX_DRAWN:,} can be drawn; name fewer "
                "runs, or group them by fewer keys"
            )
        names = list(tables.captions(self))
        if name is not None and name not in names:
            raise InputError(f"these runs have no figure {name!r}; choose from {', '.join(names)}")
        return names if name is None else [name]

    def __repr__(self) -> str:
        return tables.as_text(self)

    def _repr_html_(self) -> str:
        from rollbook.analysis.report import page

        # A frame keeps the page's style and the notebook's apart.
        source = html.escape(page(self, self._figures(None)))
        return f'<iframe srcdoc="{source}" style="width: 100%; height: 50em; border: 0"></iframe>'


def compare(
    *runs: Any,
    group_by: str | Sequence[str] = (),
    metric: str | None = None,
    evaluations: bool = False,
    eval_name: str | Sequence[str] = (),
    x: str = "steps",
    until: float | None = None,
    last: int | None = None,
    reference: Mapping[str, Any] | PathLike | None = None,
    out: PathLike | None = None,
    figure: str | None = None,
) -> Comparison:
    """Compare runs, with those of the same env, settings and code as repeats.

    `runs` are run folders, folders that hold runs at any depth, what `read`, `train` or an import
    returned, or lists of those. `metric` is one column of the training episodes, or of the
    `evaluations`; by default it is the return, with the runs' own columns beside it. `eval_name`
    picks evaluations by name. `x` is "steps" or "time". Runs are scored on the range that an env's
    finished runs share, or up to `until`. A run's final score covers the last tenth of that range,
    its `last` episodes there, or its last evaluation. `reference` gives by env the scores that
    normalise to 0 and 1. `out` and `figure` are passed to `Comparison.save`.
    """
    eval_names, column = _as_list(eval_name), RETURN if metric in (None, "return") else str(metric)
    measure = Measure(column, metric is None, evaluations or bool(eval_names), x, last)
    _check(measure, until, out, figure)
    given = None if reference is None else read_reference(reference)
    loaded = load(find_runs(_paths(runs)), measure)
    left_out = {run.name: why for run, why in loaded.unusable.items()}
    if not loaded.series:
        raise _nothing_left(left_out)
    measure = replace(measure, counts=_common_axis(loaded.series)) if x == "steps" else measure

    tasks = Tasks(loaded.runs, loaded.series)
    grouping = Grouping(loaded.runs, tasks, measure, _as_list(group_by))
    members = _chosen(tasks.panels(grouping.keys), eval_names)
    groups, colours = grouping.groups(_with_empty_runs(members, loaded, grouping))
    panels = _score(groups, measure, until, left_out)

    shown = split((group for panel in panels for group in panel.groups), lambda g: g.label)
    by_label = {
        label: [series.run for group in shown[label] for series in group.series]
        for label in colours
        if label in shown
    }
    differing = grouping.differing(run for own in by_label.values() for run in own)
    settings = {
        label: {
            key: " / ".join(dict.fromkeys(grouping.fact(run, key) for run in own))
            for key in differing
        }
        for label, own in by_label.items()
    }
    # One group's held-out envs, each scaled to its own runs, would sum up to nothing.
    pointless = measure.evaluations and len(settings) == 1 and given is None
    across = None if pointless else aggregate(panels, list(settings), given)
    notes = notes_on(panels, across, grouping, left_out, measure)
    comparison = Comparison(measure, settings, colours, panels, across, left_out, notes)
    if out is not None:
        comparison.save(out, figure)
    return comparison


def _check(measure: Measure, until: Any, out: PathLike | None, figure: str | None) -> None:
    if measure.x not in ("steps", "time"):
        raise unknown("x axis", measure.x, ("steps", "time"))
    if until is not None and not (isinstance(until, Real) and 0 < float(until) < math.inf):
        raise InputError(f"until must be a number above 0, not {until!r}")
    if measure.last is not None:
        if not isinstance(measure.last, Integral) or measure.last < 1:
            raise InputError(f"last must be a count of 1 or more, not {measure.last!r}")
        if measure.evaluations:
            raise InputError("last cannot take effect: evaluations are scored whole")
    if figure is not None and figure not in FIGURES:
        raise unknown("figure", figure, FIGURES)
    if out is not None:
        output_path(out, *FORMATS)
    elif figure is not None:
        raise InputError("figure cannot take effect without a file to write; give out")


def _paths(runs: Iterable[Any]) -> Iterable[PathLike]:
    for run in runs:
        if isinstance(path := getattr(run, "path", run), str | os.PathLike):
            yield path
        elif isinstance(run, Iterable):
            yield from _paths(getattr(run, "imported", run))
        else:
            raise InputError(f"compare() takes runs or their folders, not {type(run).__name__}")


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _common_axis(series: Sequence[RunSeries]) -> str:
    by_axis = split(dict.fromkeys(each.run for each in series), lambda run: run.axis)
    if len(by_axis) > 1:
        counts = (f"{axis} in {listed(r.name for r in own)}" for axis, own in by_axis.items())
        raise InputError(
            f"these runs' steps count different things ({'; '.join(counts)}); compare them apart, "
            "or import the logs again with --axis env-steps or --step-scale N"
        )
    return next(iter(by_axis))


def _chosen(
    panels: dict[Panel, list[RunSeries]], eval_names: Sequence[str]
) -> dict[Panel, list[RunSeries]]:
    """The panels that have one of these names, or all of them."""
    known = {
        panel: [panel.eval_name or panel.env, panel.name, *(s.curve.label for s in own if s.curve)]
        for panel, own in panels.items()
    }
    for name in eval_names:
        if not any(name in names for names in known.values()):
            raise unknown("evaluation", name, (names[0] for names in known.values()))
    return {
        p: own for p, own in panels.items() if not eval_names or set(known[p]) & set(eval_names)
    }


def _with_empty_runs(
    panels: dict[Panel, list[RunSeries]], loaded: Loaded, grouping: Grouping
) -> dict[Panel, list[RunSeries]]:
    """A run that failed before its first episode still counts against its group.

    It stands where its repeats do or, with none, wherever runs from its env do.
    """
    setups, empty = grouping.setups, [run for run in loaded.unusable if not run.finished]
    placed, found = {setups[series.run] for series in loaded.series}, {}
    for panel, own in panels.items():
        here = {setups[series.run] for series in own}
        envs = {setup.env for setup in here}
        found[panel] = own + [
            RunSeries(run)
            for run in empty
            if setups[run] in here or (setups[run] not in placed and setups[run].env in envs)
        ]
    return found


def _score(
    panels: Mapping[Panel, Groups], measure: Measure, until: float | None, left_out: dict[str, str]
) -> list[PanelResult]:
    """Adds to `left_out` why each run that is in no result is missing."""
    results = []
    for panel, groups in panels.items():
        everyone = [series for own in groups.values() for series in own]
        short = {s for s in everyone if until and s.count and s.end < until * (1 - SLACK)}
        # A run that stopped at its target stays, or the best runs would be the ones to go.
        dropped = {s for s in short if s.run.finished and not s.run.under_budget}
        if until and all(series in short or not series.count for series in everyone):
            dropped = set(everyone)
        kept = {label: [s for s in own if s not in dropped] for label, own in groups.items()}
        result = score_panel(panel, {k: own for k, own in kept.items() if own}, measure, until)
        found = {series for group in result.groups if result.runs for series in group.series}
        for series in everyone:
            where = f" on {panel.name}" * (measure.evaluations and len(panels) > 1)
            if series in found:
                if left_out.get(series.run.name) == f"no {measure.episodes}":
                    del left_out[series.run.name]  # It is counted beside its group.
            elif series in short:
                left_out[series.run.name + where] = f"ended before {measure.place(result.end)}"
            elif series.count:
                left_out[series.run.name + where] = (
                    f"no {measure.episodes} by {measure.place(result.end)}"
                )
        results += [result] if result.runs else []
    if not results:
        raise _nothing_left(left_out)
    return results


def _nothing_left(left_out: dict[str, str]) -> InputError:
    name, why = next(iter(left_out.items()))
    return InputError(f"no run can be compared; {name}: {why}")
