"""What a reader must know before trusting a comparison: beside each number, and below them all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean

from rollbook.analysis.aggregate import in_different_envs
from rollbook.analysis.envs import UNNAMED_ENV, is_mixture, recorded, split, without_paths
from rollbook.analysis.group import CODE, Grouping, knows_less
from rollbook.analysis.load import SLACK, Measure, RunInfo
from rollbook.analysis.results import ENOUGH_RUNS, Aggregate, GroupResult, PanelResult, RunResult
from rollbook.analysis.statistics import unseen_share
from rollbook.runs.identity import as_text
from rollbook.runs.manifest import ENV_STEPS
from rollbook.text import MAX_LISTED, counted, listed

SOURCES = ("init_from", "teacher")  # Settings that name another run, often one for each seed.
RARE_FAILURE = 0.1
RUNS_TO_SEE_A_RARE_FAILURE = 29  # From here on, fewer than 5 samples in 100 miss it.
MAX_NOTES_BESIDE = 2


def run_counts(groups: Sequence[GroupResult], measure: Measure) -> list[str]:
    """What became of the runs of one label, in one panel or several. Short enough for a legend."""
    found = [f"only up to {measure.place(group.end)}" for group in groups if group.behind][:1]
    short = {each.series.run for group in groups for each in group.unscored}
    everyone = short.union(result.run for group in groups for result in group.runs)
    for status, own in sorted(split(everyone, lambda run: run.status).items()):
        if status != "finished":
            missing = len(short.intersection(own))
            which = f", {missing:,} of them" if missing < len(own) else ","
            found.append(f"{len(own):,} {status}" + f"{which} not scored" * bool(missing))
    stopped = {result.run for group in groups for result in group.runs if result.stopped}
    return found + [f"{len(stopped):,} stopped early"] * bool(stopped)


def caveats(groups: Sequence[GroupResult], measure: Measure, width: int | None = None) -> list[str]:
    """All that qualifies the score of one label. Runs' own notes are cut to `width` letters."""
    results = [result for group in groups for result in group.runs]
    episodes = {
        "cut": sum(result.series.cut for result in results),
        "invalid": sum(result.invalid for result in results),
    }
    flags: dict[str, Callable[[RunResult], object]] = {
        "shaped reward": lambda result: result.series.shaped,
        "smoothed means": lambda result: result.series.smoothed,
        "approximate steps": partial(_is_approximate, measure),
        "settings or code changed": lambda result: result.run.identity.changes,
        "budget extended": lambda result: result.run.extended,
        "early": lambda result: result.early,
        "no episode in the window": lambda result: result.stale,
    }
    notes = list(dict.fromkeys(note for result in results for note in result.run.notes))
    for note in notes[:MAX_NOTES_BESIDE]:
        short = note if width is None or len(note) <= width else f"{note[: width - 1]}…"
        flags[short.rstrip(".")] = partial(_has_note, note)

    found = run_counts(groups, measure)
    longer = [group for group in groups if group.goes_further and not group.behind]
    if measure.x == "steps" and longer:
        found.append(_later(results if len(groups) == 1 else [], measure))
    found += (counted(count, f"{kind} episode") for kind, count in episodes.items() if count)
    everyone = len({result.run for result in results})
    for text, holds in flags.items():
        if count := len({result.run for result in results if holds(result)}):
            found.append(f"{counted(count, 'run')}: " * (count < everyone) + text)
    if (more := len(notes) - MAX_NOTES_BESIDE) > 0:
        found.append(counted(more, "more note"))
    return found


def _later(results: Sequence[RunResult], measure: Measure) -> str:
    """With the score at their own end, if the runs share one."""
    ends = [result.series.end for result in results]
    if not ends or min(ends) < max(ends) * (1 - SLACK):
        return "trained on after the step that is scored"
    score = fmean(result.latest for result in results)
    text = f"{score:,.0f}" if abs(score) >= 1000 else f"{score:.4g}"
    return f"trained on, and scores {text} at {measure.place(min(ends))}"


def notes_on(
    panels: Sequence[PanelResult],
    aggregate: Aggregate | None,
    grouping: Grouping,
    left_out: Mapping[str, str],
    measure: Measure,
) -> list[str]:
    notes = [
        *_seeds(panels),
        *_intervals(panels),
        *(() if grouping.keys else _groups_of_one(panels, grouping)),
        *left_out_notes(left_out),
        *(note for panel in panels for note in _ranges(panel, measure)),
        *_behind(panels),
        *_repeats(panels, grouping),
        *_unknowns(panels, grouping),
        *_runs(panels, measure),
        *_across_envs(panels, aggregate),
    ]
    return list(dict.fromkeys(notes))


def left_out_notes(left_out: Mapping[str, str]) -> list[str]:
    by_reason = split(left_out, left_out.__getitem__)
    return [f"Left out {listed(names)}: {why}." for why, names in by_reason.items()]


def _scored_groups(panels: Sequence[PanelResult]) -> dict[str, GroupResult]:
    return {
        group.label + f" on {panel.name}" * (len(panels) > 1): group
        for panel in panels
        for group in panel.groups
        if group.runs
    }


def _names(runs: Sequence[RunInfo]) -> str:
    return listed(dict.fromkeys(run.name for run in runs))


def _seeds(panels: Sequence[PanelResult]) -> Iterator[str]:
    sizes = {name: len(group.runs) for name, group in _scored_groups(panels).items()}
    by_label = {(group.label, len(group.runs)) for group in _scored_groups(panels).values()}
    if len(dict(by_label)) == len(by_label) > 1:  # Each label has one size, so no env is named.
        sizes = dict(sorted(by_label))
    few = (name for name, size in sizes.items() if size < ENOUGH_RUNS)
    for several, names in sorted(split(few, lambda name: sizes[name] > 1).items()):
        who, counts = listed(names), sorted({sizes[name] for name in names})
        if len(names) == len(sizes) > 1:
            who = "each group"
        elif len(names) > MAX_LISTED:
            who = f"{len(names):,} of the {len(sizes):,} final scores"
        if not several:
            yield (
                f"Too few seeds: 1 run for {who}. One run gives no interval, and any difference "
                "may be luck."
            )
        else:
            size = f"{counts[0]} to " * (len(counts) > 1) + str(counts[-1])
            yield (
                f"Too few seeds: {size} runs for {who}. Intervals from fewer than {ENOUGH_RUNS} "
                "are rough."
            )


def _intervals(panels: Sequence[PanelResult]) -> Iterator[str]:
    groups = {name: own for name, own in _scored_groups(panels).items() if len(own.runs) > 1}
    tied = {name: len(group.runs) for name, group in groups.items() if group.score.low is None}
    if tied:
        count = min(tied.values())
        yield (
            f"No interval for {listed(tied)}, where all runs tie. That is not certainty: "
            f"{count} equal runs allow that up to {unseen_share(count):.0%} of seeds end otherwise."
        )
    sizes = [len(group.runs) for name, group in groups.items() if name not in tied]
    if sizes and (count := min(sizes)) < RUNS_TO_SEE_A_RARE_FAILURE:
        yield (
            "Intervals cover 95% only if runs' scores are roughly normal. If 1 seed in 10 fails, "
            f"{count} runs show no failure {(1 - RARE_FAILURE) ** count:.0%} of the time, and "
            "their interval is then too narrow."
        )


def _groups_of_one(panels: Sequence[PanelResult], grouping: Grouping) -> Iterator[str]:
    keys: dict[str, None] = {}
    for panel in panels:
        alone = [group.runs[0].run for group in panel.groups if len(group.runs) == 1]
        if len({as_text(run.config.get("seed")) for run in alone}) > 1:
            differing = grouping.differing(alone)
            keys |= dict.fromkeys(key for key in SOURCES if key in differing)
            if differing and all(key.startswith(CODE) for key in differing):
                keys["their code"] = None
    if keys:
        yield (
            f"Runs that differ in {listed(keys)} stand in groups of one. If they are repeats, name "
            "the settings to compare, as in --group-by algorithm."
        )


def _ranges(panel: PanelResult, measure: Measure) -> Iterator[str]:
    runs = [result for group in panel.ranked for result in group.runs if not result.stopped]
    if whole := [result.series for result in runs if result.run.finished]:
        shortest, longest = min(whole, key=lambda s: s.end), max(r.series.end for r in runs)
        if shortest.end == panel.end < longest * (1 - SLACK):
            yield (
                f"Runs on {panel.name} are of unequal length, so all are scored on their common "
                f"range, up to {measure.place(panel.end)}, where {shortest.run.name} ends. The "
                f"longest reaches {measure.place(longest)}; --until leaves short runs out."
            )
    earliest = min((result.window[1] for result in runs), default=panel.end)
    if measure.evaluations and earliest < panel.end * (1 - SLACK):
        yield (
            f"Runs on {panel.name} have no evaluation at {measure.place(panel.end)} in common. "
            f"Some are scored as early as {measure.place(earliest)}."
        )


def _behind(panels: Sequence[PanelResult]) -> Iterator[str]:
    if labels := dict.fromkeys(g.label for panel in panels for g in panel.groups if g.behind):
        yield (
            f"No run of {listed(labels)} has come as far as the others, so those scores are from "
            "earlier, and are not ranked. --until compares all at one point."
        )


def _repeats(panels: Sequence[PanelResult], grouping: Grouping) -> Iterator[str]:
    pooled: dict[str, None] = {}
    elsewhere: dict[str, None] = {}
    twins, blank = [], []
    for group in _scored_groups(panels).values():
        runs = [result.run for result in group.runs]
        pooled |= dict.fromkeys(grouping.differing(runs))
        for own in split(runs, grouping.setups.__getitem__).values():
            elsewhere |= dict.fromkeys(_in_other_folders(own))
        if len({grouping.setups[run].env for run in runs}) > 1:
            pooled["their env"] = None
        if len(runs) > 1 and not any("seed" in key.lower() for run in runs for key in run.config):
            blank += runs
        seeded = (run for run in runs if run.config.get("seed") is not None)
        alike = split(seeded, lambda run: (grouping.setups[run], as_text(run.config["seed"])))
        twins += [run for own in alike.values() if len(own) > 1 for run in own]
    if pooled:
        yield f"Runs that differ in {listed(pooled)} are pooled as repeats."
    if elsewhere:
        yield (
            f"Paths under {listed(elsewhere)} have one name in different folders, and are taken to "
            f"hold the same. If they do not, use --group-by {' '.join(elsewhere)}."
        )
    if blank:
        yield (
            f"Runs that name no seed are taken as repeats: {_names(blank)}. If they are not, use "
            "--group-by folder or run."
        )
    if twins:
        yield (
            f"Some runs share both settings and seed: {_names(twins)}. If they are copies, the "
            "intervals are too narrow."
        )


def _in_other_folders(repeats: Sequence[RunInfo]) -> Iterator[str]:
    """Settings that are equal only by their short names, with no digest to bear that out."""
    for key in repeats[0].identity.method_settings:
        paths = {path for run in repeats if isinstance(path := run.config.get(key), str)}
        codes = (run.identity.code or {} for run in repeats)
        if len(paths) > 1 and len(set(map(without_paths, paths))) == 1:
            is_code = any(".py:" in path for path in paths)
            if not all(code and (is_code or f"the file of {key}" in code) for code in codes):
                yield key


def _unknowns(panels: Sequence[PanelResult], grouping: Grouping) -> Iterator[str]:
    """What was assumed about runs that recorded less than the others."""
    tasks, setups = grouping.tasks, grouping.setups
    everyone = [result.series for panel in panels for result in panel.runs]
    unrecorded = (each for each in everyone if not recorded(each.envs))
    for task, own in split(unrecorded, tasks.played).items():
        name, runs = tasks.names[task], [each.run for each in own]
        if task.digests:
            yield f"The env was not recorded, so {name} is assumed: {_names(runs)}."
        elif name == UNNAMED_ENV and len(set(runs)) > 1:
            yield f"No env is recorded or named, so these are taken to share one: {_names(runs)}."
        elif task.folder:
            yield (
                f"{task.name} was loaded from several folders, which are taken as different envs. "
                "If they are one, use --group-by algorithm env_name."
            )
        elif name != UNNAMED_ENV and (
            silent := [run for run in runs if "env" not in run.config and not run.identity.envs]
        ):
            yield f"No env is named in the config, so {name} is assumed: {_names(silent)}."
    for panel in panels:
        if is_mixture(panel.runs[0].series.envs):
            yield f"Each mean on {panel.name} is over the episodes of several envs together."
    runs = [] if grouping.keys else [each.run for each in everyone]
    if joined := [run for run in runs if knows_less(run, setups[run].runs[0])]:
        yield (
            "Some runs did not record their code or their env's wrappers, and are pooled with the "
            f"only runs that they match in all else: {_names(joined)}."
        )
    if apart := [run for run in runs if setups[run].ambiguous]:
        yield (
            "Some runs recorded too little to tell which group they repeat, so they stand apart: "
            f"{_names(apart)}."
        )
    namesakes = split(runs, lambda run: (setups[run].env, grouping.fact(run, "algorithm")))
    for alike in namesakes.values():
        if len(split(alike, grouping.source)) > 1:
            yield (
                "Imports that have too few settings to show that they repeat other runs stand "
                f"apart: {_names([run for run in alike if grouping.source(run)])}. If they do, use "
                "--group-by algorithm."
            )


def _runs(panels: Sequence[PanelResult], measure: Measure) -> Iterator[str]:
    results = [result for panel in panels for result in panel.runs]
    invalid = counted(sum(result.invalid for result in results), "episode")
    cut = counted(sum(result.series.cut for result in results), "episode")
    sentences: dict[str, Callable[[RunResult], object]] = {
        "Only smoothed means were logged, not episodes. The curve is drawn as logged, and the "
        "final score is its last value": lambda result: result.series.smoothed,
        "Returns are of a shaped reward, not the env's own score": lambda r: r.series.shaped,
        "Extended to a larger budget on resuming, so schedules differ from a fresh run's": (
            lambda result: result.run.extended
        ),
        "Finished before the others, as at a target, so scored at their own end and held level "
        "from there in the mean curve": lambda result: result.stopped,
        "Steps are approximate": partial(_is_approximate, measure),
        f"Final scores leave out {invalid} with no finite {measure.name}": lambda r: r.invalid,
        (
            f"Scores leave out whole evaluations, for {cut} that never ended"
            if measure.evaluations
            else f"Scores leave out {cut} cut short by a reset or a resume"
        ): lambda result: result.series.cut,
        "Where one curve has several evaluations at a step, only the last one counts": (
            lambda result: result.series.curve and result.series.curve.replaced
        ),
        "No episode ended in the final window, so the last one before it stands in": (
            lambda result: result.stale
        ),
        "Final scores are early, from when only short episodes could have ended": (
            lambda result: result.early
        ),
        f"There are fewer than {measure.last or 0:,} episodes to take the last of": (
            lambda result: 0 < result.episodes < (measure.last or 0)
        ),
    }
    for note in (note for result in results for note in result.run.notes):
        sentences[note.rstrip(".")] = partial(_has_note, note)
    everyone = len({result.run for result in results})
    for sentence, holds in sentences.items():
        if runs := list(dict.fromkeys(result.run for result in results if holds(result))):
            yield f"{sentence}: {'every run' if len(runs) == everyone > 1 else _names(runs)}."
    changed = (result.run for result in results if result.run.identity.changes)
    for changes, runs in split(changed, lambda run: run.identity.changes).items():
        yield f"Changed on resuming, {listed(map(without_paths, changes))}: {_names(runs)}."

    short = [each.series.run for panel in panels for g in panel.groups for each in g.unscored]
    unfinished = dict.fromkeys(
        run for run in [*short, *(r.run for r in results)] if not run.finished
    )
    if unfinished:
        yield f"Not finished: {listed(f'{run.name} ({run.status})' for run in unfinished)}."
    if any(run.status != "running" for run in short):
        yield (
            "Runs that broke off short of the range are not scored. If they broke off because they "
            "did badly, their group's score is too good."
        )


def _has_note(note: str, result: RunResult) -> bool:
    return note in result.run.notes


def _is_approximate(measure: Measure, result: RunResult) -> bool:
    counts_steps = measure.x == "steps" and measure.counts == ENV_STEPS
    return counts_steps and result.run.origin.approximate_steps


def _across_envs(panels: Sequence[PanelResult], aggregate: Aggregate | None) -> Iterator[str]:
    labels = dict.fromkeys(group.label for panel in panels for group in panel.groups)
    if aggregate is None:
        if len({result.panel.env for result in panels}) > 1 < len(labels):
            why = "the groups were not all scored on the same ones"
            if not in_different_envs(panels):
                why = "some env has several curves; choose with --eval-name"
            yield f"Nothing is summed up across envs, since {why}."
        return
    if names := [label for label in labels if label not in aggregate.iqm]:
        yield f"Results across envs leave out groups that lack some env: {listed(names)}."
    if names := [panel.name for panel in panels if panel.name not in aggregate.reference]:
        yield f"Results across envs leave out envs that lack some group: {listed(names)}."
    if len(aggregate.iqm) == 1 and not aggregate.given:
        yield "One group normalised by its own runs says nothing across envs; give --reference."
    if names := [env for env, (low, high) in aggregate.reference.items() if low == high]:
        yield f"All runs tie on {listed(names)}, so each has the normalised score 1 there."
