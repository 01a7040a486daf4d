"""What a reader must know before trusting a comparison."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from rollbook.analysis.configs import changes_the_task
from rollbook.analysis.grouping import UNNAMED_ENV, Grouping, split, value_of
from rollbook.analysis.loading import SLACK, Measure
from rollbook.analysis.results import ENOUGH_RUNS, Aggregate, EnvResult, RunResult
from rollbook.references import without_folders
from rollbook.text import MAX_LISTED, counted, listed

SOURCES = ("init_from", "teacher")  # Settings that name another run, often one for each seed.


def notes_on(
    envs: Sequence[EnvResult],
    aggregate: Aggregate | None,
    grouping: Grouping,
    left_out: dict[str, str],
    measure: Measure,
    grouped_by_user: bool,
) -> list[str]:
    return [
        *_seeds(envs),
        *(() if grouped_by_user else _split_by_source(envs)),
        *(
            f"Left out {listed(names)}: {why}."
            for why, names in split(left_out, left_out.__getitem__).items()
        ),
        *(note for env in envs for note in _ranges(env, measure)),
        *_repeats(envs, grouping),
        *_tasks(envs, grouping),
        *_runs([run for env in envs for run in env.runs], measure),
        *_envs(envs, aggregate),
    ]


def _seeds(envs: Sequence[EnvResult]) -> Iterator[str]:
    sizes = {
        group.label + f" on {env.name}" * (len(envs) > 1): len(group.runs)
        for env in envs
        for group in env.groups
    }
    for size, names in sorted(split(sizes, sizes.__getitem__).items()):
        who = listed(names)
        if len(names) == len(sizes) > 1:
            who = "each group"
        elif len(names) > MAX_LISTED:
            who = f"{len(names):,} of the {len(sizes):,} final scores"
        if size == 1:
            yield (
                f"Too few seeds: 1 run for {who}. One run gives no interval, and any difference "
                "may be luck."
            )
        elif size < ENOUGH_RUNS:
            yield (
                f"Too few seeds: {size} runs for {who}. Intervals from fewer than {ENOUGH_RUNS} "
                "are rough."
            )


def _split_by_source(envs: Sequence[EnvResult]) -> Iterator[str]:
    keys: dict[str, None] = {}
    for env in envs:
        alone = [group.runs[0].run for group in env.groups if len(group.runs) == 1]
        for key in SOURCES:
            given = [run for run in alone if run.config.get(key)]
            if all(len({value_of(run, each) for run in given}) > 1 for each in (key, "seed")):
                keys[key] = None
    if keys:
        yield (
            f"Runs that differ in {listed(keys)} stand in groups of one. If they are repeats, name "
            "the settings to compare, as in --group-by algorithm."
        )


def _ranges(env: EnvResult, measure: Measure) -> Iterator[str]:
    runs = [result.run for result in env.runs]
    shortest, longest = min(runs, key=lambda run: run.end), max(run.end for run in runs)
    if shortest.end == env.end < longest * (1 - SLACK):
        yield (
            f"Runs on {env.name} are of unequal length, so all are compared on their common range, "
            f"up to {measure.place(env.end)}, where {shortest.name} ends. The longest reaches "
            f"{measure.place(longest)}; --until leaves short runs out."
        )
    if measure.evaluations:
        earliest = min(result.window[1] for result in env.runs)
        if earliest < env.end * (1 - SLACK):
            yield (
                f"Runs on {env.name} have no evaluation at {measure.place(env.end)} in common. "
                f"Some are scored as early as {measure.place(earliest)}."
            )
        if len(modes := sorted({mode for run in runs for mode in run.modes})) > 1:
            yield f"Evaluations on {env.name} mix the action modes {listed(modes)}."


def _repeats(envs: Sequence[EnvResult], grouping: Grouping) -> Iterator[str]:
    pooled: dict[str, None] = {}
    twins, blank = [], []
    for runs in ([each.run for each in group.runs] for env in envs for group in env.groups):
        keys = grouping.differing(runs)
        pooled |= dict.fromkeys(keys)
        if len(runs) > 1 and not any("seed" in key.lower() for run in runs for key in run.config):
            blank += [run.name for run in runs]
        seeded = [run for run in runs if run.config.get("seed") is not None]
        marks = {run.name: tuple(value_of(run, key) for key in ["seed", *keys]) for run in seeded}
        alike = split(marks, marks.__getitem__).values()
        twins += [name for names in alike if len(names) > 1 for name in names]
    if pooled:
        yield f"Runs that differ in {listed(pooled)} are pooled as repeats."
    if blank:
        yield (
            f"Runs that name no seed are taken as repeats: {listed(blank)}. If they are not, use "
            "--group-by folder or run."
        )
    if twins:
        yield (
            f"Some runs share both settings and seed: {listed(twins)}. If they are copies, the "
            "intervals are too narrow."
        )


def _tasks(envs: Sequence[EnvResult], grouping: Grouping) -> Iterator[str]:
    for env in envs:
        differing = grouping.differing([result.run for result in env.runs])
        if keys := list(filter(changes_the_task, differing)):
            yield f"Runs on {env.name} differ in {listed(keys)}, which may change the task itself."
    for name, places in split((env.name for env in envs), without_folders).items():
        if len(places) > 1:
            yield (
                f"{name} was loaded from {len(places):,} folders, which are taken as different "
                "envs. If they are one, use --group-by algorithm env."
            )


def _runs(results: Sequence[RunResult], measure: Measure) -> Iterator[str]:
    invalid = counted(sum(result.invalid for result in results), "episode")
    cut = counted(sum(result.run.cut for result in results), "episode")
    caveats: dict[str, Callable[[RunResult], object]] = {
        "Only smoothed means were logged, not episodes. The curve is drawn as logged, and the "
        "final score is its last value": lambda result: result.run.smoothed,
        "Returns are of a shaped reward, not the env's own score": lambda result: result.run.shaped,
        "Extended to a larger budget on resuming, so schedules differ from a fresh run's": (
            lambda result: result.run.extended
        ),
        "Steps are approximate": lambda result: result.run.approximate,
        f"Final scores leave out {invalid} with no finite {measure.name}": lambda r: r.invalid,
        (
            f"Scores leave out whole evaluations, for {cut} that never ended"
            if measure.evaluations
            else f"Scores leave out {cut} cut short by a reset or a resume"
        ): lambda result: result.run.cut,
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
        caveats[note.rstrip(".")] = partial(_has_note, note)
    for caveat, holds in caveats.items():
        if names := [result.run.name for result in results if holds(result)]:
            yield f"{caveat}: {'every run' if len(names) == len(results) > 1 else listed(names)}."
    unfinished = (result.run for result in results if result.run.status != "finished")
    if names := [f"{run.name} ({run.status})" for run in unfinished]:
        yield f"Not finished: {listed(names)}."


def _has_note(note: str, result: RunResult) -> bool:
    return note in result.run.notes


def _envs(envs: Sequence[EnvResult], aggregate: Aggregate | None) -> Iterator[str]:
    for env in envs:
        names = [result.run.name for result in env.runs if not result.run.config.get("env")]
        if names and env.name != UNNAMED_ENV:
            yield f"No env is named in the config, so {env.name} is assumed: {listed(names)}."
    if aggregate is None:
        if len(envs) > 1:
            yield "Nothing is summed up across envs, since the groups were run on different ones."
        return
    labels = dict.fromkeys(group.label for env in envs for group in env.groups)
    if names := [label for label in labels if label not in aggregate.iqm]:
        yield f"Results across envs leave out groups that lack some env: {listed(names)}."
    if names := [env.name for env in envs if env.name not in aggregate.reference]:
        yield f"Results across envs leave out envs that lack some group: {listed(names)}."
    if len(aggregate.iqm) == 1 and not aggregate.given:
        yield "One group normalised by its own runs says nothing across envs; give --reference."
    chances = [pair.probability for pair in aggregate.improvements]
    if any(each.low is not None and each.high - each.low < 1e-9 for each in chances):
        yield (
            "A probability of improvement has an interval of no width, because in each env the "
            "groups tie or do not overlap. Resampling cannot show how sure that is."
        )
    if names := [env for env, (low, high) in aggregate.reference.items() if low == high]:
        yield f"All runs tie on {listed(names)}, so each has the normalised score 1 there."
