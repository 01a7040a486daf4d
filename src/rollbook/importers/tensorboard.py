"""TensorBoard event files, as CleanRL, SB3, skrl, rsl_rl, Ray Tune and other trainers log them."""

import itertools
import json
import re
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray

from rollbook.episodes.table import NEVER, Array, Rows, take_rows
from rollbook.errors import InputError, unknown
from rollbook.importers.axis import (
    Conversion,
    axis_of_chosen,
    counters_among,
    interpolated,
    is_numbering,
    settle_axis,
    surest_counter,
    to_zero_based,
)
from rollbook.importers.log import (
    ENV_STEPS,
    LARGEST_STEP,
    LOGGED_STEPS,
    RLLIB,
    RSL_RL,
    SKRL,
    Config,
    Log,
    Options,
    Points,
    Trainer,
    is_env_count,
    names_a_return,
    trainer_of,
    with_our_names,
)
from rollbook.importers.rllib import trial_config
from rollbook.sinks.events import masked_checksums
from rollbook.sinks.points import LENGTH_TAG, RETURN_TAG
from rollbook.sinks.update import Text
from rollbook.text import counted, quoted

HEADER = struct.Struct("<Q4s")
BATCH_BYTES = 1 << 20
_TABLE_ROW = re.compile(r"^\|([^|\n]+)\|(.*)\|$", re.MULTILINE)
_WORDS = {"True": True, "False": False, "None": None}
# SB3 names a run's folder PPO_1, and skrl 25-01-31_12-00-00-000000_PPO.
_FOLDER_NAMES = {
    "sb3": r"^(A2C|ARS|CrossQ|DDPG|DQN|(?:Maskable|Recurrent)?PPO|QRDQN|SAC|TD3|TQC|TRPO)_\d+$",
    "skrl": r"^\d\d-\d\d-\d\d_\d\d-\d\d-\d\d-\d+_(\w+)$",
}
# The steps per second, and the seconds spent collecting and learning, in each version of rsl_rl.
_RSL_RL_SPEEDS = (
    ("Performance/steps_per_second", "Performance/collection_time", "Performance/learning_time"),
    ("Perf/total_fps", "Perf/collection_time", "Perf/learning_time"),
    ("Perf/total_fps", "Perf/collection time", "Perf/learning_time"),
)


@dataclass
class EventFile:
    path: Path
    started: float = np.nan
    scalars: dict[str, Points] = field(default_factory=dict)
    texts: list[Text] = field(default_factory=list)
    hparams: Config = field(default_factory=dict)
    purge_step: int | None = None  # Where the writer said that it took over from an earlier one.


def read_tensorboard(
    paths: Sequence[Path],
    options: Options,
    *,
    needs_returns: bool = True,
    scalars_only: bool = False,
) -> Log:
    """Episodes, or a curve of means. Without `needs_returns`, scalars alone will do."""
    log = Log("tensorboard", exact_steps=True)
    files = [read_events(path, log.notes) for path in paths]
    files.sort(key=lambda file: np.nan_to_num(file.started))
    where = paths[0] if len(paths) == 1 else paths[0].parent
    tags = list(dict.fromkeys(tag for file in files for tag in file.scalars))
    trainer = trainer_of(tags)
    if trainer is RSL_RL and not any(speed[0] in tags for speed in _RSL_RL_SPEEDS):
        trainer = RSL_RL._replace(name=log.format, axis=LOGGED_STEPS)  # Others use its tags too.
    if trainer:
        log.format, log.axis = trainer.name, trainer.axis
    log.config = _logged_config(files, trainer)
    log.origin = next((file.started for file in files if file.started > 0), None)
    log.texts = [text for file in files for text in file.texts]
    envs = options.num_envs or log.config.get("num_envs")
    log.num_envs = int(str(envs)) if is_env_count(envs) and envs is not True else None

    tag, lengths, means = _chosen_tags(files, tags, trainer, options)
    if scalars_only or not (tag or needs_returns):
        tag, limits = None, [NEVER] * len(files)
    elif tag:
        _check_one_run(files, tag)
        limits = _valid_until(files, tag, lengths)
        if not means:
            _take_episodes(log, files, limits, tag, lengths)
    elif not tags:
        raise InputError(f"{where} holds no scalars")
    else:
        likely = sorted(tags, key=lambda tag: not names_a_return(tag))
        raise InputError(
            f"{where} has no tag that is known to hold returns; name one with --returns (a point "
            f"for each episode) or --curve (means). It has {quoted(likely)}"
        )
    log.scalars = _joined_scalars(files, limits, log.notes)
    if tag and means:
        if tag not in log.scalars:
            raise InputError(f"a restart in {where} took back every point of {tag!r}")
        log.curve, log.read_from = tag, {"curve": tag}
    if not tag and any(name.startswith("eval/mean_") for name in tags):
        log.axis = ENV_STEPS  # SB3's, from a run that has logged only its evaluations.
    _settle_steps(log, trainer, options, where)
    return log


def _chosen_tags(
    files: list[EventFile], tags: list[str], trainer: Trainer | None, options: Options
) -> tuple[str | None, str | None, bool]:
    """The tag of returns, that of lengths, and whether they hold means."""
    for name in filter(None, (options.returns, options.lengths, options.curve, options.steps)):
        if name not in tags:
            raise unknown("tag", name, tags)
    tag = options.returns or RETURN_TAG
    if options.curve or tag not in tags:
        known = (tag for tag in (trainer.means if trainer else ()) if tag in tags)
        return options.curve or next(known, None), None, True
    lengths = options.lengths or (LENGTH_TAG if tag == RETURN_TAG and LENGTH_TAG in tags else None)
    # Some scripts log means under the tags of episodes. No episode has a fraction of a step.
    if any((f.scalars[lengths].values % 1 > 0).any() for f in files if lengths in f.scalars):
        return tag, None, True
    return tag, lengths, False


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


def _settle_steps(log: Log, trainer: Trainer | None, options: Options, where: Path) -> None:
    if trainer is RSL_RL:
        # These repeat other tags against seconds, and the rest are logged from iteration 0.
        log.scalars = {
            tag: points._replace(steps=points.steps + 1)
            for tag, points in log.scalars.items()
            if tag == log.curve or not tag.endswith("/time")
        }
    conversion = _by_counter(log, options, where) or _by_vector_steps(log)
    if not conversion and trainer is SKRL and (envs := log.num_envs):
        conversion = Conversion(lambda steps: steps * envs, True, "")
    elif not conversion and trainer is RSL_RL:
        conversion = _by_rsl_rl_speed(log)
    settle_axis(log, options, conversion)
    if trainer is SKRL and log.axis != ENV_STEPS:
        log.notes[-1] = (
            "skrl counts vector steps and does not log its number of envs; "
            "give --num-envs to turn them into env steps"
        )
    for tag in (log.curve, trainer and trainer.last_tag):
        if tag and tag in log.scalars and log.axis != "episodes":
            log.last_step = max(log.last_step, int(log.scalars[tag].steps.max()))
    if log.episodes:
        to_zero_based(log)
        totals = log.episodes["length"].cumsum()
        log.exact_steps &= np.array_equal(log.episodes["step"] + 1, totals)


def _by_counter(log: Log, options: Options, where: Path) -> Conversion | None:
    """A log whose own steps are not env steps may have a tag that counts those."""
    name = options.steps
    if name and (axis := axis_of_chosen(name)) != ENV_STEPS:
        raise InputError(f"--steps names a tag that counts env steps, and {name!r} counts {axis}")
    if not name and (log.axis != ENV_STEPS or log.curve or is_numbering(log)):
        counters = {tag: log.scalars[tag].values for tag in counters_among(log.scalars, ENV_STEPS)}
        rising = {tag: values for tag, values in counters.items() if _rises(values)}
        name = surest_counter(rising, where)
    if not name:
        return None
    if name not in log.scalars or not _rises(log.scalars[name].values):
        raise InputError(f"{where}: {name!r} does not count up, so it cannot be the steps")
    counter = log.scalars[name]
    counter = counter.take(counter.steps.argsort(kind="stable"))
    steps = log.scalars[log.curve].steps if log.curve else counter.steps
    log.read_from["steps"] = name
    exact = np.array_equal(counter.steps, counter.values) or bool(
        np.isin(steps, counter.steps).all()
    )
    return Conversion(interpolated(counter.steps, counter.values), exact, "")


def _rises(values: Array) -> bool:
    grows = len(values) == 1 or values[-1] > values[0]
    whole = np.isfinite(values).all() and not (values % 1).any()
    return bool(whole and grows and values[0] >= 0 and (np.diff(values) >= 0).all())


def _by_vector_steps(log: Log) -> Conversion | None:
    """CleanRL's on-policy scripts log at the count of env steps taken. Its off-policy ones log
    at the index of the vector step, from 0. The first episode's length tells which."""
    if not log.episodes or not len(log.episodes["step"]) or is_numbering(log):
        return None
    steps, first, envs = log.episodes["step"], log.episodes["length"][0], log.num_envs or 1
    from_zero = int(steps[0] + 1 == first)
    if envs > 1 and steps[0] + from_zero == first and (steps % envs).any():
        note = f"the log counts vector steps, which were multiplied by {envs:,} envs"
        return Conversion(lambda steps: (steps + from_zero) * envs, False, note)
    log.zero_based = bool(from_zero)
    return None


def _by_rsl_rl_speed(log: Log) -> Conversion | None:
    """rsl_rl logs `int(batch / seconds)` and the seconds, so each iteration bounds the batch."""
    for tags in _RSL_RL_SPEEDS:
        found = [log.scalars[tag].values for tag in tags if tag in log.scalars]
        if len(found) == 3 and len(set(map(len, found))) == 1:
            speeds, seconds = found[0], found[1] + found[2]
            low = np.ceil((speeds * seconds).max() * (1 - 2e-7))  # For float32's rounding.
            high = np.floor(((speeds + 1) * seconds).min() * (1 + 2e-7))
            if 0 < low <= high <= low * 1.001:
                batch = (low + high) // 2
                note = (
                    f"the log's speeds and times show that an iteration is {batch:,.0f} env steps"
                )
                return Conversion(lambda steps: steps * batch, low == high, note)  # noqa: B023
    return None


def _logged_config(files: list[EventFile], trainer: Trainer | None) -> Config:
    folder, config = files[0].path.parent, Config()
    if trainer and (named := re.match(_FOLDER_NAMES.get(trainer.name, "(?!)"), folder.name)):
        config["algorithm"] = named[1].lower()
    for file in files:
        config |= _hyperparameters(file)
    return with_our_names(config | (trial_config(folder) if trainer is RLLIB else {}))


def _hyperparameters(file: EventFile) -> Config:
    """Those of TensorBoard's own plugin, and CleanRL's Markdown table."""
    tables = [text.text for text in file.texts if text.tag == "hyperparameters"]
    rows = [row for table in tables for row in _TABLE_ROW.findall(table)[2:]]
    plugin: Config = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in file.hparams.items()  # It keeps every number as a float.
    }
    return plugin | {name.strip(): _setting(text.strip()) for name, text in rows}


def _setting(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _WORDS.get(text, text)


def _check_one_run(files: list[EventFile], tag: str) -> None:
    """Files that both log returns must follow one another, with the same seed and env."""
    for first, second in itertools.pairwise(file for file in files if tag in file.scalars):
        before, after = _hyperparameters(first), _hyperparameters(second)
        differing = [
            key
            for key in ("seed", "env_id")
            if key in before and key in after and before[key] != after[key]
        ]
        if differing or second.scalars[tag].times[0] < first.scalars[tag].times[-1]:
            why = f"differ in {differing[0]}" if differing else "were written at the same time"
            raise InputError(
                f"{first.path} and {second.path.name} {why}, so they are not one run; "
                "import one file at a time"
            )


def _valid_until(files: list[EventFile], tag: str, lengths: str | None) -> list[int]:
    """For each file, the step from which a later one replaces it."""
    limits, limit = [], NEVER
    first = next(file for file in files if tag in file.scalars)
    for file in reversed(files):
        limits.append(limit if tag in file.scalars else NEVER)
        if file.purge_step is not None:
            limit = min(limit, file.purge_step)
        elif tag in file.scalars:
            pace = _steps_per_length(file, tag, lengths)
            anew = pace is not None and pace == _steps_per_length(first, tag, lengths)
            limit = 0 if anew else min(limit, int(file.scalars[tag].steps.min()))
    return limits[::-1]


def _steps_per_length(file: EventFile, tag: str, lengths: str | None) -> int | None:
    """From step 0, the first episode ends at its length times the number of envs."""
    if lengths is None or lengths not in file.scalars:
        return None
    step, length = file.scalars[tag].steps[0], file.scalars[lengths].values[0]
    if step + 1 == length:
        return 1
    return int(step // length) if length >= 1 and step % length == 0 else None


def _joined_scalars(
    files: list[EventFile], limits: list[int], notes: list[str]
) -> dict[str, Points]:
    """One curve for each tag, without the points that a restart logged again."""
    parts: dict[str, list[Points]] = defaultdict(list)
    resumed: dict[str, int] = {}
    taken_back = 0
    for file, limit in zip(reversed(files), reversed(limits), strict=True):
        for tag, points in file.scalars.items():
            again = resumed.get(tag, NEVER)
            resumed[tag] = min(again, int(points.steps.min()))
            kept: Array = points.steps < min(limit, again)
            taken_back += int((~kept).sum())
            if kept.any():
                parts[tag].insert(0, points if kept.all() else points.take(kept))
    if taken_back:
        notes.append(f"left out {counted(taken_back, 'scalar')} that a restart took back")
    return {
        tag: Points(*map(np.concatenate, zip(*pieces, strict=True)))
        for tag, pieces in parts.items()
    }


def read_events(path: Path, notes: list[str]) -> EventFile:
    found, parse = EventFile(path), Event.FromString
    columns: dict[str, array[float]] = {}  # Step, time and value, point after point.
    with path.open("rb") as file:
        records = itertools.chain.from_iterable(_intact_records(file, path, notes))
        try:
            if first := next(records, b""):
                found.started = parse(first).wall_time
            for record in itertools.chain([first], records):
                event = parse(record)  # A reused message would keep the memory of every record.
                values = event.summary.value[:]
                if not values and event.session_log.status == SessionLog.START:
                    found.purge_step = event.step
                for value in values:
                    number = value.simple_value
                    if not number and (number := _other_value(value, event, found)) is None:
                        continue
                    point = [event.step, event.wall_time, number]
                    try:
                        columns[value.tag].fromlist(point)
                    except KeyError:
                        columns[value.tag] = array("d", point)
        except DecodeError:
            raise InputError(f"{path} holds records that are not TensorBoard events") from None
    for tag, column in columns.items():
        steps, times, numbers = np.frombuffer(column).reshape(-1, 3).T
        found.scalars[tag] = Points(steps.clip(0, LARGEST_STEP).astype(np.int64), times, numbers)
    return found


def _other_value(value: Summary.Value, event: Event, found: EventFile) -> float | None:
    """A zero, or a scalar written as a tensor. Text and hyperparameters are put in `found`."""
    if value.HasField("simple_value"):
        return 0.0
    plugin, tensor = value.metadata.plugin_data, value.tensor
    if plugin.plugin_name == "hparams":
        given = HParamsPluginData.FromString(plugin.content).session_start_info.hparams
        found.hparams |= {
            name: setting
            for name in sorted(given)
            for _, setting in given[name].ListFields()
            if isinstance(setting, bool | float | str)
        }
    elif plugin.plugin_name == "text":
        text = b"\n".join(tensor.string_val).decode(errors="replace")
        tag = value.tag.removesuffix("/text_summary")
        found.texts.append(Text(event.step, event.wall_time, tag, text))
    elif tensor.dtype not in (0, DT_STRING) and not tensor.tensor_shape.dim:
        return float(make_ndarray(tensor))
    return None


def _intact_records(file: BinaryIO, path: Path, notes: list[str]) -> Iterator[list[bytes]]:
    """Batches of the records whose checksums hold."""
    sizes: dict[bytes, int] = {}  # Few headers differ, so each is checked once.
    data, unread, damaged = b"", path.stat().st_size, 0
    total, wanted = unread, BATCH_BYTES
    while wanted and (more := file.read(min(wanted, unread))):
        data, unread, wanted = data + more, unread - len(more), BATCH_BYTES
        records, checksums, start, end = [], [], 0, len(data)
        while (body := start + HEADER.size) <= end:
            header = data[start:body]
            if (size := sizes.get(header)) is None:
                size, checksum = HEADER.unpack(header)
                if [checksum] != masked_checksums([header[:8]]):
                    wanted = 0
                    break
                sizes[header] = size
            if (stop := body + size) + 4 > end:
                wanted += size
                break
            start = stop + 4
            records.append(data[body:stop])
            checksums.append(data[stop:start])
        data = data[start:]
        if (computed := masked_checksums(records)) != checksums:
            intact = [a == b for a, b in zip(computed, checksums, strict=True)]
            records = list(itertools.compress(records, intact))
            damaged += intact.count(False)
        yield records

    if damaged:
        notes.append(f"{path.name}: left out {counted(damaged, 'damaged record')}")
    left = len(data) + unread
    if not wanted and data.strip(b"\0"):  # A crash can leave zeros, but nothing else.
        if left == total:
            raise InputError(f"{path} is not a TensorBoard event file")
        notes.append(
            f"{path.name} is damaged at byte {total - left:,}; "
            f"the {left / total:.0%} of it that follows could not be read"
        )
    elif left:
        notes.append(f"{path.name}: ignored a torn tail of {counted(left, 'byte')}")
