"""The report: one HTML file, with no script and nothing to fetch."""

import itertools
import re
import warnings
from collections.abc import Sequence
from html import escape
from importlib import resources

from rollbook import __version__
from rollbook.analysis import figures, tables
from rollbook.analysis.plots import pens_for
from rollbook.analysis.results import Results, run_count
from rollbook.analysis.tables import Table
from rollbook.runs.identity import as_text
from rollbook.text import counted

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
TABLED = ("scores", "aggregate")  # The tables under these figures hold the caveats.


def page(results: Results, names: Sequence[str]) -> str:
    title, measure = escape(tables.title(results)), results.measure
    style = (resources.files("rollbook.analysis") / "report.css").read_text("utf-8")
    episodes = sum(run.covered for run in results.runs if not run.series.smoothed)
    groups = [group for panel in results.panels for group in panel.groups]
    runs, scored = len({each.run for group in groups for each in group.series}), run_count(groups)
    facts = [counted(runs, "run") + f", {runs - scored:,} of them not scored" * (scored < runs)]
    facts.append(counted(len(results.labels), "group"))
    facts += [f"{episodes:,} {measure.episodes}", f"metric: {tables.metric_name(results)}"]
    notes = "".join(f"<li>{escape(note)}</li>" for note in results.notes)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<header><h1>{title}</h1><p>{escape(" · ".join(facts))}</p></header>
{notes and f"<aside><h2>Read first</h2><ul>{notes}</ul></aside>"}
{"".join(_section(results, name) for name in names)}
{_appendix(results)}
<footer>Made by Rollbook {__version__}. Within a run every episode weighs once, and across runs
every run weighs once.</footer>
</body>
</html>
"""


def _section(results: Results, name: str) -> str:
    heading, caption = map(escape, tables.captions(results)[name])
    shown = []
    if name == "scores":
        for make, about in (tables.scores_table, ""), (tables.progress_table, "unfinished runs"):
            parts = [(make(results, p), (p.name, about or p.window)) for p in results.panels]
            # Parts of one table line up.
            for _, alike in itertools.groupby(parts, lambda part: part[0].header):
                shown.append(_framed("".join(_rows(results, *part) for part in alike)))
    elif name == "aggregate" and (aggregate := results.aggregate):
        scale = [[env, *(f"{x:,.6g}" for x in pair)] for env, pair in aggregate.reference.items()]
        shown = [
            _table(results, tables.iqm_table(results, aggregate)),
            _table(results, tables.improvement_table(aggregate)),
            _table(results, Table(["env", "normalised to 0", "normalised to 1"], scale)),
        ]
    return (
        f'<section id="{name}"><h2>{heading}</h2><figure>{_svg(results, name, heading)}'
        f"<figcaption>{caption}</figcaption></figure>{''.join(shown)}</section>\n"
    )


def _svg(results: Results, name: str, heading: str) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the letters.
        svg = figures.sheet(results, [name], bare=name in TABLED).encoded("svg").decode()
    # Ids must be unique in the page. Users' text is never inside a tag.
    svg = re.sub(
        r"<[^>]*>", lambda tag: re.sub(r'( id="|href="#|url\(#)', rf"\1{name}-", tag[0]), svg
    )
    opening = re.search(r'<svg [^>]*(viewBox="[^"]*")[^>]*>', svg)
    assert opening
    widest = f"max-width: {figures.width_of(results) * 110:.0f}px"
    about = f'role="img" aria-label="{heading}" style="{widest}"'
    return f"<svg {opening[1]} {about}>{svg[opening.end() :]}"


def _appendix(results: Results) -> str:
    keys = list(next(iter(results.settings.values())))
    settings = [[key, *(own[key] for own in results.settings.values())] for key in keys]
    runs = [
        [
            result.run.name,
            panel.name,
            group.label,
            result.run.status,
            result.run.identity.commit or "none",
            as_text(result.run.config.get("seed")),
            results.measure.place(result.series.end),
            f"{result.episodes:,}",
            f"{result.score:,.6g}",
        ]
        for panel in results.panels
        for group in panel.groups
        for result in group.runs
    ]
    header = ["run", "env", "group", "status", "commit", "seed", "ends at", "episodes scored"]
    groups = ["setting", *results.labels]
    parts = {
        "Settings that differ": Table(groups, settings, len(groups)),
        "Every scored run": Table([*header, "final score"], runs, 5),
    }
    return "".join(
        f"<details><summary>{summary} ({len(table.rows):,})</summary>"
        f"{_table(results, table)}</details>\n"
        for summary, table in parts.items()
        if table.rows
    )


def _table(results: Results, table: Table) -> str:
    return _framed(_rows(results, table))


def _framed(rows: str) -> str:
    return rows and f'<div class="table"><table>{rows}</table></div>'


def _rows(results: Results, table: Table, heading: tuple[str, str] | None = None) -> str:
    """A heading stands in the first header cell, and a row's caveats right under its numbers."""
    if not table.rows:
        return ""
    pens, texts = pens_for(results), table.text_columns

    def content(text: str) -> str:
        dot = f'<i style="background: {pens[text].colour}"></i>' if text in pens else ""
        return dot + escape(text)

    def row(tag: str, cells: list[str], first: str = "", caveats: str = "") -> str:
        names = [first or content(cells[0]), *map(content, cells[1:texts])]
        left = "".join(f"<{tag}>{name}</{tag}>" for name in names)
        right = "".join(f'<{tag} class="number">{escape(cell)}</{tag}>' for cell in cells[texts:])
        if not caveats:
            return f"<tr>{left}{right}</tr>"
        below = f'<td class="caveats" colspan="{len(cells)}">{escape(caveats)}</td>'
        return f'<tr class="qualified">{left}{right}</tr><tr>{below}</tr>'

    first = f"<b>{escape(heading[0])}</b> {escape(heading[1])}" if heading else ""
    body = "".join(
        row("td", cells, caveats=beside)
        for cells, beside in itertools.zip_longest(table.rows, table.caveats)
    )
    return f"<tbody>{row('th', table.header, first)}{body}</tbody>"
