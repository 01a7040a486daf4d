"""A comparison as text for a terminal."""

from rich.cells import cell_len

from rollbook.analysis import wording
from rollbook.analysis.results import Results


def as_tables(results: Results) -> str:
    blocks = [
        [f"{env.name}: {env.window}", *_lines(wording.scores_table(results, env))]
        for env in results.envs
    ]
    if aggregate := results.aggregate:
        heading = wording.captions(results)["aggregate"][0]
        blocks.append([heading, *_lines(wording.iqm_table(aggregate))])
        if aggregate.improvements:
            blocks.append(_lines(wording.improvement_table(aggregate)))
        blocks.append([wording.normalisation(aggregate)])
    blocks.append(results.notes)
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _lines(table: wording.Table) -> list[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(index: int, cell: str) -> str:
        gap = " " * (widths[index] - cell_len(cell))
        return cell + gap if index < table.text_columns else gap + cell

    return ["  " + "  ".join(padded(*each) for each in enumerate(row)) for row in rows]
