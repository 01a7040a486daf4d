"""The sentences and tables that the terminal, the report and the figures share."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from rollbook.analysis.results import Aggregate, EnvResult, Results
from rollbook.analysis.statistics import Estimate
from rollbook.text import MAX_LISTED, counted, listed


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # The rest are numbers, and stand to the right.


def decimals_for(values: Iterable[float]) -> int:
    """Enough for four digits of the largest value, and two of the values' spread."""
    values = list(values)
    sizes = [(max(map(abs, values)), 3), (max(values) - min(values), 1)]
    wanted = [digits - math.floor(math.log10(size)) for size, digits in sizes if size] or [0]
    return max(0, min(max(wanted), wanted[0] + 4))


def cells(estimate: Estimate, decimals: int) -> list[str]:
    value, low, high = (each is not None and f"{each:,.{decimals}f}" for each in estimate)
    return [str(value), f"{low} to {high}" if low else "none"]


def title(results: Results) -> str:
    algorithms = dict.fromkeys(run.run.config.get("algorithm") for run in results.runs)
    who = counted(len(results.labels), "group")
    if all(algorithms) and len(algorithms) <= MAX_LISTED:
        who = listed(map(str, algorithms))
        if len(results.labels) > len(algorithms):
            who = f"{counted(len(results.labels), 'setting')} of {who}"
    envs = [env.name for env in results.envs]
    return f"{who} on {listed(envs) if len(envs) <= MAX_LISTED else counted(len(envs), 'env')}"


def metric_name(results: Results, env: EnvResult | None = None) -> str:
    runs = [result.run for result in (env or results).runs]
    smoothed, shaped = all(run.smoothed for run in runs), all(run.shaped for run in runs)
    return "smoothed mean " * smoothed + "shaped " * shaped + results.measure.name


def scores_table(results: Results, env: EnvResult) -> Table:
    decimals, rows = decimals_for(run.score for run in env.runs), []
    for group in env.groups:
        scores = [run.score for run in group.runs]
        rows.append(
            [
                group.label,
                f"{len(scores):,}",
                "none" if group.smoothed else f"{group.episodes:,}",
                *cells(group.score, decimals),
                *(f"{score:,.{decimals}f}" for score in (min(scores), max(scores))),
            ]
        )
    header = ["runs", "episodes", metric_name(results, env), "95% interval", "lowest", "highest"]
    return Table(["group", *header], rows)


def iqm_table(aggregate: Aggregate) -> Table:
    rows = [
        [label, f"{aggregate.runs[label]:,}", *cells(estimate, 3)]
        for label, estimate in aggregate.iqm.items()
    ]
    return Table(["group", "runs", "IQM", "95% interval"], rows)


def improvement_table(aggregate: Aggregate) -> Table:
    rows = [[first, second, *cells(chance, 2)] for first, second, chance in aggregate.improvements]
    return Table(["a run of", "beats a run of", "probability", "95% interval"], rows, 2)


def final_window(results: Results) -> str:
    """For all envs at once."""
    measure = results.measure
    if all(result.run.smoothed for result in results.runs):
        return "the last logged mean"
    if measure.evaluations:
        return "the last evaluation"
    if measure.last:
        return f"the last {counted(measure.last, 'episode')}"
    return f"the last tenth of the {measure.axis}"


def normalisation(aggregate: Aggregate) -> str:
    if aggregate.given:
        return "Scores are normalised in each env by the given reference scores, which are 0 and 1."
    return (
        "Scores are normalised in each env so that the lowest of these runs is 0 and the highest "
        "is 1: they rank the groups, and mean nothing outside this comparison."
    )


def captions(results: Results) -> dict[str, tuple[str, str]]:
    """The heading and the caption of each figure that these results have, by its name."""
    measure, name = results.measure, metric_name(results)
    smoothed = [result.run.smoothed for result in results.runs]
    point = f"the mean {name} of the {measure.episodes} that ended in one slice of the x axis"
    score = f"the mean {name} of its {measure.episodes} in the window above the panel"
    if measure.evaluations:
        point = f"the mean {name} of the episodes of one evaluation"
    if all(smoothed):
        point, score = "a smoothed mean as it was logged, not episodes", "its last logged mean"
    mixed = " Smoothed means are drawn as logged, and are not episodes." * (
        any(smoothed) and not all(smoothed)
    )
    early = " In the grey stretch, only short episodes could have ended." * any(
        env.early_until for env in results.envs
    )
    found = {
        "curves": (
            "Learning curves",
            f"Each point of a run is {point}. Lines are means over runs and bands are pointwise "
            f"95% t intervals; thin lines are single runs, in a group of two or where some run "
            f"has no point.{mixed}{early}",
        ),
        "scores": (
            "Final scores",
            f"Each small dot is one run: {score}. Diamonds are means over runs, and bars are 95% "
            "t intervals.",
        ),
    }
    if aggregate := results.aggregate:
        found["aggregate"] = (
            f"Across {counted(len(aggregate.reference), 'env')}",
            f"From each run's final score on {listed(aggregate.reference)}, which covers "
            f"{final_window(results)}. "
            f"{normalisation(aggregate)} The interquartile mean (IQM) is the mean of the middle "
            "half of the runs. Bars and bands are 95% stratified bootstrap intervals, widened for "
            "few runs (after Agarwal et al. 2021).",
        )
    if not all(smoothed):
        found["distributions"] = (
            f"Distribution of {name}",
            f"Histograms of the single {measure.episodes} behind the final scores. Every run "
            "weighs the same, and each histogram is scaled to its peak.",
        )
    return found
