"""The report: one HTML file, with no script and nothing to fetch."""

import re
import warnings
from collections.abc import Sequence
from html import escape
from importlib import resources

from rollbook import __version__
from rollbook.analysis import figures, wording
from rollbook.analysis.grouping import value_of
from rollbook.analysis.panels import pens_for
from rollbook.analysis.results import Results
from rollbook.analysis.wording import Table
from rollbook.text import counted

POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def page(results: Results, names: Sequence[str]) -> str:
    title, measure = escape(wording.title(results)), results.measure
    style = (resources.files("rollbook.analysis") / "report.css").read_text("utf-8")
    episodes = sum(run.covered for run in results.runs if not run.run.smoothed)
    facts = [counted(len(results.runs), "run"), counted(len(results.labels), "group")]
    facts += [f"{episodes:,} {measure.episodes}", f"metric: {wording.metric_name(results)}"]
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
    heading, caption = map(escape, wording.captions(results)[name])
    tables = []
    if name == "scores":
        parts = {(env.name, env.window): wording.scores_table(results, env) for env in results.envs}
        tables = [_table(results, *parts.values(), headings=list(parts))]
    elif name == "aggregate" and (aggregate := results.aggregate):
        scale = [[env, *(f"{x:,.6g}" for x in pair)] for env, pair in aggregate.reference.items()]
        tables = [
            _table(results, wording.iqm_table(aggregate)),
            _table(results, wording.improvement_table(aggregate)),
            _table(results, Table(["env", "normalised to 0", "normalised to 1"], scale)),
        ]
    return (
        f'<section id="{name}"><h2>{heading}</h2><figure>{_svg(results, name, heading)}'
        f"<figcaption>{caption}</figcaption></figure>{''.join(tables)}</section>\n"
    )


def _svg(results: Results, name: str, heading: str) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the letters.
        svg = figures.sheet(results, [name]).encoded("svg").decode()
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
            env.name,
            group.label,
            result.run.status,
            value_of(result.run, "seed"),
            results.measure.place(result.run.end),
            f"{result.episodes:,}",
            f"{result.score:,.6g}",
        ]
        for env in results.envs
        for group in env.groups
        for result in group.runs
    ]
    header = ["run", "env", "group", "status", "seed", "ends at", "episodes scored", "final score"]
    groups = ["setting", *results.labels]
    tables = {
        "Settings that differ": Table(groups, settings, len(groups)),
        "Every run": Table(header, runs, 4),
    }
    return "".join(
        f"<details><summary>{summary} ({len(table.rows):,})</summary>"
        f"{_table(results, table)}</details>\n"
        for summary, table in tables.items()
        if table.rows
    )


def _table(results: Results, *parts: Table, headings: Sequence[tuple[str, str]] = ()) -> str:
    """Several parts share their columns. A heading stands in its part's first header cell."""
    pens = pens_for(results.labels)

    def content(text: str) -> str:
        dot = f'<i style="background: {pens[text].colour}"></i>' if text in pens else ""
        return dot + escape(text)

    def row(tag: str, cells: list[str], texts: int, first: str = "") -> str:
        names = [first or content(cells[0]), *map(content, cells[1:texts])]
        left = "".join(f"<{tag}>{name}</{tag}>" for name in names)
        right = "".join(f'<{tag} class="number">{escape(cell)}</{tag}>' for cell in cells[texts:])
        return f"<tr>{left}{right}</tr>"

    firsts = [f"<b>{escape(name)}</b> {escape(about)}" for name, about in headings] or [""]
    body = "".join(
        f"<tbody>{row('th', part.header, part.text_columns, first)}"
        f"{''.join(row('td', cells, part.text_columns) for cells in part.rows)}</tbody>"
        for part, first in zip(parts, firsts, strict=True)
        if part.rows
    )
    return body and f'<div class="table"><table>{body}</table></div>'
