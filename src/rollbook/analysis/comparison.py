"""`rollbook.compare`: from run folders to results, and from results to files."""

import html
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook.analysis import wording
from rollbook.analysis.aggregating import aggregate, read_reference
from rollbook.analysis.data import as_data
from rollbook.analysis.finding import find_runs
from rollbook.analysis.grouping import (
    Grouping,
    checked_keys,
    env_names,
    in_evaluation_envs,
    split,
    value_of,
)
from rollbook.analysis.loading import RETURN, SLACK, Entry, Measure, UnusableError, survey
from rollbook.analysis.notes import notes_on
from rollbook.analysis.results import Results
from rollbook.analysis.scoring import score_env
from rollbook.analysis.terminal import as_tables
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
        return as_data(self)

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
        if (count := len(self.labels) * len(self.envs)) > MAX_DRAWN:
            raise InputError(
                f"groups × envs is {count:,}, and at most {MAX_DRAWN:,} can be drawn; name fewer "
                "runs, or group them by fewer keys"
            )
        names = list(wording.captions(self))
        if name is not None and name not in names:
            raise InputError(f"these runs have no figure {name!r}; choose from {', '.join(names)}")
        return names if name is None else [name]

    def __repr__(self) -> str:
        return as_tables(self)

    def _repr_html_(self) -> str:
        from rollbook.analysis.report import page

        # A frame keeps the page's style and the notebook's apart.
        source = html.escape(page(self, self._figures(None)))
        return f'<iframe srcdoc="{source}" style="width: 100%; height: 50em; border: 0"></iframe>'


def compare(
    *runs: Any,
    group_by: str | Sequence[str] = (),
    metric: str = RETURN,
    evaluations: bool = False,
    x: str = "steps",
    until: float | None = None,
    last: int | None = None,
    reference: Mapping[str, Any] | PathLike | None = None,
    out: PathLike | None = None,
    figure: str | None = None,
) -> Comparison:
    """Compare runs, with those that differ only in their seed as repeats.

    `runs` are run folders, folders that hold runs at any depth, what `read`, `train` or an import
    returned, or lists of those. `metric` is a column of the training episodes, or of the
    `evaluations`. `x` is "steps" or "time". Each env's runs are cut to their common range, or to
    `until`. A run's final score covers the last tenth of that range, its `last` episodes there, or
    its last evaluation. `reference` gives by env the scores that normalise to 0 and 1. `out` and
    `figure` are passed to `Comparison.save`.
    """
    measure = Measure(RETURN if metric == "return" else metric, evaluations, x, last)
    _check(measure, until, out, figure)
    given = None if reference is None else read_reference(reference)
    entries, left_out = _survey(find_runs(_paths(runs)), measure, until)
    measure = replace(measure, counts_episodes=_count_episodes(entries))
    entries = in_evaluation_envs(entries) if evaluations else entries
    keys = checked_keys(entries, [group_by] if isinstance(group_by, str) else group_by)
    grouping = Grouping(env_names(entries, keys), measure)
    groups = grouping.groups(keys)
    labels = {run: label for label, own in groups.items() for run in own}

    envs = []
    for name, own in sorted(split(labels, grouping.envs.__getitem__).items()):
        end = until or min(run.end for run in own)
        env = score_env(name, split(own, labels.__getitem__), end, measure)
        scored = {result.run for result in env.runs}
        why = f"no {measure.episodes} by {measure.place(end)}"
        left_out |= {run.name: why for run in own if run not in scored}
        envs += [env] if scored else []
    if not envs:
        raise _nothing_left(left_out)

    used, differing = {g.label for env in envs for g in env.groups}, grouping.differing(entries)
    settings = {
        label: {key: " / ".join(dict.fromkeys(value_of(r, key) for r in own)) for key in differing}
        for label, own in groups.items()
        if label in used
    }
    across = aggregate(envs, list(settings), given)
    notes = notes_on(envs, across, grouping, left_out, measure, bool(keys))
    comparison = Comparison(measure, settings, envs, across, notes)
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


def _survey(
    paths: dict[str, Path], measure: Measure, until: float | None
) -> tuple[list[Entry], dict[str, str]]:
    """The runs that can be compared, and why each of the others cannot."""
    entries, left_out = [], {}
    for name, path in paths.items():
        try:
            entry = survey(name, path, measure)
            if until and entry.end < until * (1 - SLACK):
                own = replace(measure, counts_episodes=entry.counts_episodes)
                raise UnusableError(f"ended before {own.place(until)}")
            entries.append(entry)
        except UnusableError as error:
            left_out[name] = str(error)
    if not entries:
        raise _nothing_left(left_out)
    return entries, left_out


def _count_episodes(entries: Sequence[Entry]) -> bool:
    names = [entry.name for entry in entries if entry.counts_episodes]
    if 0 < len(names) < len(entries):
        raise InputError(
            f"the other runs count env steps, but the logs of {listed(names)} gave neither steps "
            "nor lengths, so they count episodes; compare them apart, or import with --lengths"
        )
    return bool(names)


def _nothing_left(left_out: dict[str, str]) -> InputError:
    name, why = next(iter(left_out.items()))
    return InputError(f"no run can be compared; {name}: {why}")
