"""Episodes, or a curve of means, from a run's TensorBoard event files."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rollbook.episodes.table import NEVER, Array, Rows, take_rows
from rollbook.errors import InputError, unknown
from rollbook.importers.configs import logged_config
from rollbook.importers.events import EventFile, read_events
from rollbook.importers.log import LARGEST_STEP, Log, Points
from rollbook.importers.options import Options, is_env_count
from rollbook.importers.restarts import check_one_run, joined_scalars, valid_until
from rollbook.importers.trainers import RLLIB, RLLIB_STEPS, SKRL, Trainer, trainer_of
from rollbook.sinks.points import LENGTH_TAG, RETURN_TAG
from rollbook.text import quoted


def read_tensorboard(paths: Sequence[Path], options: Options, *, scalars_only: bool = False) -> Log:
    log = Log("tensorboard")
    files = [read_events(path, log.notes) for path in paths]
    files.sort(key=lambda file: np.nan_to_num(file.started))
    tags = list(dict.fromkeys(tag for file in files for tag in file.scalars))
    trainer = trainer_of(tags)
    log.format = trainer.name if trainer else log.format
    log.config = logged_config(files, log.format)
    log.origin = next((file.started for file in files if file.started > 0), None)
    log.texts = [text for file in files for text in file.texts]
    if scalars_only:
        log.scalars = joined_scalars(files, [NEVER] * len(files), log.notes)
    else:
        where = paths[0] if len(paths) == 1 else paths[0].parent
        tag, lengths, means = _chosen_tags(files, tags, trainer, options, where)
        check_one_run(files, tag)
        limits = valid_until(files, tag, lengths)
        envs = options.num_envs or log.config.get("num_envs")
        log.num_envs = envs if is_env_count(envs) else None
        if means:
            _take_curve(log, files, limits, tag)
            _curve_in_env_steps(log, trainer)
        else:
            _take_episodes(log, files, limits, tag, lengths)
            _episodes_on_ticks(log)
    for name in (log.curve, trainer and trainer.clock):
        if name and name in log.scalars:
            log.clock = max(log.clock, int(log.scalars[name].steps.max()))
    return log


def _chosen_tags(
    files: list[EventFile], tags: list[str], trainer: Trainer | None, options: Options, where: Path
) -> tuple[str, str | None, bool]:
    """The tag of returns, that of lengths, and whether they hold means."""
    if options.steps:
        raise InputError("--steps names a column of a CSV; event files carry their own steps")
    for name in filter(None, (options.returns, options.lengths, options.curve)):
        if name not in tags:
            raise unknown("tag", name, tags)
    if options.curve:
        return options.curve, None, True
    tag = options.returns or RETURN_TAG
    if tag in tags:
        usual = LENGTH_TAG if tag == RETURN_TAG and LENGTH_TAG in tags else None
        lengths = options.lengths or usual
        # Some scripts log means under the tags of episodes. No episode has a fraction of a step.
        if any((f.scalars[lengths].values % 1 > 0).any() for f in files if lengths in f.scalars):
            return tag, None, True
        return tag, lengths, False
    for tag in trainer.means if trainer else ():
        if tag in tags:
            return tag, None, True
    if not tags:
        raise InputError(f"{where} holds no scalars")
    likely = sorted(
        tags, key=lambda tag: not any(w in tag.lower() for w in ("ret", "rew", "score"))
    )
    raise InputError(
        f"{where} has no tag that is known to hold returns; name one with --returns (a point for "
        f"each episode) or --curve (means). It has {quoted(likely)}"
    )


def _take_curve(log: Log, files: list[EventFile], limits: list[int], tag: str) -> None:
    log.scalars = joined_scalars(files, limits, log.notes)
    if tag not in log.scalars:
        raise InputError(f"a restart in {files[0].path.parent} took back every point of {tag!r}")
    log.curve, log.read_from, log.exact_steps = tag, {"curve": tag}, True


def _take_episodes(
    log: Log, files: list[EventFile], limits: list[int], tag: str, lengths: str | None
) -> None:
    log.read_from = {"returns": tag} | ({"lengths": lengths} if lengths else {})
    parts, kept = [], []
    for file, limit in zip(files, limits, strict=True):
        sizes = file.scalars.pop(lengths, None) if lengths and lengths != tag else None
        if returns := file.scalars.pop(tag, None):
            parts.append((*returns, _paired(returns.steps, sizes)))
            kept.append(returns.steps < limit)
    names = "step", "time", "episode_return", "length"
    rows: Rows = dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))
    rows["time"] -= log.origin or 0
    current = np.concatenate(kept)
    log.episodes, log.superseded = take_rows(rows, current), take_rows(rows, ~current)
    log.scalars = joined_scalars(files, limits, log.notes)
    log.hidden = int((np.diff(np.sort(log.episodes["step"])) == 0).sum())


def _paired(steps: Array, sizes: Points | None) -> Array:
    """The nth return at a step goes with the nth length at that step. 0 stands for none."""
    if sizes is None:
        return np.zeros(len(steps), np.int64)
    values = np.nan_to_num(sizes.values, posinf=0).clip(0, LARGEST_STEP).astype(np.int64)
    if np.array_equal(steps, sizes.steps):
        return values
    ours, theirs = steps.argsort(kind="stable"), sizes.steps.argsort(kind="stable")
    wanted, offered = steps[ours], sizes.steps[theirs]
    places = offered.searchsorted(wanted) + np.arange(len(steps)) - wanted.searchsorted(wanted)
    found = places < offered.searchsorted(wanted, side="right")
    lengths = np.zeros(len(steps), np.int64)
    lengths[ours[found]] = values[theirs[places[found]]]
    return lengths


def _episodes_on_ticks(log: Log) -> None:
    """CleanRL's on-policy scripts log at the count of env steps taken. Its off-policy ones log
    at the index of the vector step, from 0. The first episode's length tells which."""
    assert log.episodes is not None
    assert log.superseded is not None
    steps, lengths, envs = log.episodes["step"], log.episodes["length"], log.num_envs or 1
    if not len(steps):
        return
    from_zero = int(steps[0] + 1 == lengths[0])
    scale = envs if steps[0] + from_zero == lengths[0] and (steps % envs).any() else 1
    if scale > 1:
        _restep(log, lambda steps: (steps + from_zero) * scale)
        log.notes.append(f"the log counts vector steps, which were multiplied by {envs:,} envs")
    for rows in (log.episodes, log.superseded):
        rows["step"] = np.maximum((rows["step"] + from_zero) * scale - 1, 0)
    log.exact_steps = np.array_equal(log.episodes["step"] + 1, lengths.cumsum())


def _curve_in_env_steps(log: Log, trainer: Trainer | None) -> None:
    if trainer is SKRL and log.num_envs:
        envs = log.num_envs
        _restep(log, lambda steps: steps * envs)
    elif trainer is SKRL:
        log.exact_steps = False
        log.notes.append(
            "skrl counts vector steps and does not log its number of envs; "
            "give --num-envs to turn them into env steps"
        )
    elif trainer is RLLIB and RLLIB_STEPS[0] not in log.scalars:
        # Without `timesteps_total`, Tune logs at the number of the iteration.
        totals = next((log.scalars[tag] for tag in RLLIB_STEPS if tag in log.scalars), None)
        if totals:
            _restep(log, lambda steps: np.interp(steps, totals.steps, totals.values).round())
        else:
            log.exact_steps = False
            log.notes.append("the log has no count of env steps, so its steps are iterations")


def _restep(log: Log, convert: Callable[[Array], Array]) -> None:
    log.scalars = {
        tag: points._replace(steps=convert(points.steps).astype(np.int64))
        for tag, points in log.scalars.items()
    }
