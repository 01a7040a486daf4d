"""Stable-Baselines3's monitor files and `evaluations.npz`, and the RL Zoo's settings beside them.

OpenAI Baselines writes the same monitor files.
"""

import csv
import json
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

from rollbook.episodes.table import Array, Rows, join_rows, take_rows
from rollbook.errors import InputError
from rollbook.importers.axis import (
    FRAME_SKIP,
    Conversion,
    count_from_episodes,
    interpolated,
    settle_axis,
)
from rollbook.importers.log import (
    ENV_STEPS,
    LARGEST_STEP,
    LOGGED_STEPS,
    Config,
    Log,
    Options,
    read_config_text,
    with_our_names,
)
from rollbook.importers.table_files import Table
from rollbook.importers.tables import read_table
from rollbook.runs.evaluations import UNNAMED
from rollbook.text import counted, quoted

EVALUATIONS = "evaluations.npz"
MAX_ARRAY_BYTES = 10**9
MAX_YAML_ALIASES = 20  # Each may double the size of what is read.
ROUNDING = 1e-5  # Seconds. A monitor rounds its times to six places.
# The Zoo's other arguments say where a run went and how it was watched.
_ZOO_ARGUMENTS = ("algo", "env", "seed", "env_kwargs")
# The games that have ids of the old form, such as Pong-v4. Later ones begin with ALE/.
_GAMES = (
    "Adventure|AirRaid|Alien|Amidar|Assault|Asterix|Asteroids|Atlantis|BankHeist|BattleZone|"
    "BeamRider|Berzerk|Bowling|Boxing|Breakout|Carnival|Centipede|ChopperCommand|CrazyClimber|"
    "Defender|DemonAttack|DoubleDunk|ElevatorAction|Enduro|FishingDerby|Freeway|Frostbite|Gopher|"
    "Gravitar|Hero|IceHockey|Jamesbond|JourneyEscape|Kangaroo|Krull|KungFuMaster|MontezumaRevenge|"
    "MsPacman|NameThisGame|Phoenix|Pitfall|Pong|Pooyan|PrivateEye|Qbert|Riverraid|RoadRunner|"
    "Robotank|Seaquest|Skiing|Solaris|SpaceInvaders|StarGunner|Tennis|TimePilot|Tutankham|UpNDown|"
    "Venture|VideoPinball|WizardOfWor|YarsRevenge|Zaxxon"
)
_ATARI = re.compile(rf"NoFrameskip-v\d|(?<![\w/])(ALE/|({_GAMES})(-ram)?(Deterministic)?-v[04]\b)")


def monitor_title(table: Table) -> tuple[float, str | None] | None:
    """The start time and env of a monitor's first line, which a spreadsheet may have cut up."""
    for title in table.titles:
        if title.startswith('"#'):
            title = table.delimiter.join(next(csv.reader([title], delimiter=table.delimiter)))
        if title.startswith("#") and (start := re.search(r'"t_start": *(\d+(\.\d+)?)', title)):
            env = re.search(r'"env_id": *("[^"\\]*")', title)
            known = env and env[1] != '"None"'
            return float(start[1]), json.loads(env[1], strict=False) if env and known else None
    return None


def read_monitors(
    tables: Sequence[Table], options: Options, trainer: Log | None, evaluations: Rows | None
) -> Log:
    """One file for each env. `trainer` has the scalars that were logged beside them."""
    logs = {table.path: _read_monitor(table, options) for table in tables}
    training = [path for path, each in logs.items() if not _is_evaluation(path, each, evaluations)]
    training = training or list(logs)
    parts = [logs[path] for path in training]
    log = replace(parts[0], format="monitor", notes=[note for each in parts for note in each.notes])
    if others := [path.name for path in logs if path not in training]:
        log.notes.append(f"left out {quoted(others)}, which an evaluation's env wrote")
    if len(logs) == 1 and training[0].name[0].isdigit() and _has_siblings(training[0]):
        log.caveats.append("the steps are those of one env of several; import the folder for all")
    if any(each.config != log.config for each in parts):
        envs = sorted({str(each.config["env"]) for each in parts if "env" in each.config})
        log.config = {"env": " + ".join(envs)} if len(envs) > 1 else {}

    # Atari's wrappers go round the monitor, so it counts the steps that they skip too.
    log.config = read_zoo_config(training[0].parent) | log.config
    env = f"{log.config.get('env')} {options.settings().get('env')}"
    is_atari = _ATARI.search(env)
    if len(parts) > 1:
        _join_envs(log, parts, quiet=bool(is_atari))
    timeline = _timeline(trainer, log.origin)
    if is_atari or (timeline and _outrun(log, *timeline)):
        log.axis = "frames" if "NoFrameskip" in env else LOGGED_STEPS
        log.caveats.append("the monitor's lengths count frames, or steps that a wrapper repeats")
    conversion = None
    if log.axis != ENV_STEPS and not (options.axis or options.step_scale):
        if timeline and log.episodes and not np.isnan(log.episodes.get("time", np.nan)).any():
            _place_by_time(log, *timeline)
        elif skip := _frame_skip(log.config):
            note = (
                f"the settings name AtariWrapper, so {skip} of the monitor's steps are one env step"
            )
            conversion = Conversion(lambda steps: steps / skip, False, note)
    settle_axis(log, options, conversion)
    if trainer:
        _add_scalars(log, trainer)
    return log


def _read_monitor(table: Table, options: Options) -> Log:
    if {"r", "l", "t"} <= table.columns.keys() and not options.curve:
        told = replace(options, returns=options.returns or "r", lengths=options.lengths or "l")
        # A monitor watches one env, whatever tasks or seeds that is given.
        log = read_table(table, replace(told, one_run=True), monitor=True)
    elif (log := read_table(table, options)).curve:
        raise InputError(f"{table.path} is a monitor, which holds episodes and no curve of means")
    if title := monitor_title(table):
        log.origin = title[0]
        log.config |= {"env": title[1]} if title[1] else {}
    return log


def _has_siblings(monitor: Path) -> bool:
    return any(each != monitor for each in monitor.parent.glob("[0-9]*.monitor.csv"))


def _is_evaluation(path: Path, log: Log, evaluations: Rows | None) -> bool:
    """By its name, or by holding just the episodes that `evaluations.npz` does."""
    if "eval" in path.name.lower():
        return True
    if not evaluations or not log.episodes:
        return False
    ours, theirs = log.episodes["length"], evaluations["length"]
    same = np.array_equal(ours, theirs)
    return same and np.allclose(log.episodes["episode_return"], evaluations["episode_return"])


def _join_envs(log: Log, parts: list[Log], *, quiet: bool) -> None:
    """Give each episode the step that it has if all envs took each step together."""
    count = log.num_envs = len(parts)
    log.origin = min((each.origin for each in parts if each.origin), default=None)
    tables = []
    for env, part in enumerate(parts):
        assert part.episodes is not None
        lengths = part.episodes["length"]
        times = part.episodes.get("time", np.full(len(lengths), np.nan))
        times = times + (part.origin - log.origin if part.origin and log.origin else 0)
        steps = (lengths.cumsum() - 1).clip(0) * count + env
        tables.append(
            part.episodes | {"time": times, "env": np.full(len(lengths), env), "step": steps}
        )
    rows = log.episodes = join_rows(tables)
    log.axis, log.zero_based, log.exact_steps = ENV_STEPS, True, False
    if not _in_lockstep(rows["step"] // count, rows["time"]):
        rows["step"] = rows["time"].argsort(kind="stable").argsort()
        count_from_episodes(log)
        if not quiet:
            log.notes.append(
                f"the {counted(count, 'env')} were not stepped together, so episodes go by time; "
                "if they are separate runs, import one file at a time"
            )
    elif len(rows["step"]):
        log.last_step = (int(rows["step"][-1]) // count + 1) * count


def _in_lockstep(vector_steps: Array, times: Array) -> bool:
    """Whether no episode ended before one of an earlier vector step did."""
    latest = np.concatenate([[-np.inf], np.fmax.accumulate(times)])
    return not (times + ROUNDING < latest[vector_steps.searchsorted(vector_steps)]).any()


def _timeline(trainer: Log | None, origin: float | None) -> tuple[Array, Array] | None:
    """Seconds since the monitors' start, and the env steps that the trainer had then taken."""
    if not trainer or trainer.axis != ENV_STEPS or not trainer.scalars or not origin:
        return None
    points = max(trainer.scalars.values(), key=lambda points: len(points.steps))
    seconds = points.times - (origin if trainer.origin else 0)
    known = seconds > 0
    if not known.any() or (np.diff(seconds[known]) < 0).any():
        return None
    return seconds[known], points.steps[known]


def _outrun(log: Log, seconds: Array, steps: Array) -> bool:
    """Whether whole episodes had far more steps between two times than the trainer took."""
    if not log.episodes or "time" not in log.episodes or steps[-1] <= steps[0]:
        return False
    lengths, times = log.episodes["length"], log.episodes["time"]
    inside = lengths[(seconds[0] < times) & (times < seconds[-1])]
    begun_before = np.sort(inside)[-len(np.unique(log.episodes.get("env", [0]))) :].sum()
    return bool(inside.sum() - begun_before > 1.5 * (steps[-1] - steps[0]))


def _place_by_time(log: Log, seconds: Array, steps: Array) -> None:
    assert log.episodes is not None
    rows = log.episodes = take_rows(log.episodes, log.episodes["time"].argsort(kind="stable"))
    rows["step"] = interpolated(seconds, steps)(rows["time"]).astype(np.int64)
    log.axis, log.exact_steps, log.last_step = ENV_STEPS, False, int(steps[-1])
    log.notes.append("episodes were placed on the trainer's own count of env steps by their times")


def _frame_skip(config: Config) -> int | None:
    """The Zoo lists each wrapper as its name, or as a mapping from that to its arguments."""
    wrappers = config.get("env_wrapper")
    for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
        for name, given in (wrapper if isinstance(wrapper, dict) else {wrapper: {}}).items():
            if name == "stable_baselines3.common.atari_wrappers.AtariWrapper":
                skip = (
                    given.get("frame_skip", FRAME_SKIP) if isinstance(given, dict) else FRAME_SKIP
                )
                return skip if isinstance(skip, int) and skip > 0 else None
    return None


def _add_scalars(log: Log, trainer: Log) -> None:
    log.config = trainer.config | log.config
    log.origin = log.origin or trainer.origin
    if trainer.scalars and trainer.axis == ENV_STEPS != log.axis:
        log.notes.append(
            f"left out the trainer's scalars, whose steps are {trainer.axis} and not {log.axis}; "
            "import their file alone"
        )
        return
    start = 0 if trainer.origin else log.origin or 0
    log.scalars = {tag: p._replace(times=p.times + start) for tag, p in trainer.scalars.items()}
    log.texts, log.notes = trainer.texts, log.notes + trainer.notes
    if log.num_envs:  # Only then can the steps after the last episodes be accounted for.
        log.last_step = max(log.last_step, trainer.last_step)


def read_evaluations(paths: Sequence[Path], notes: list[str]) -> Rows:
    """What `EvalCallback` saved. Several files are named by their folders."""
    parts, first = [], 0
    folders = [path.parent.name for path in paths]
    for path in paths:
        rows = _read_npz(path, notes)
        depth = 1 if len(set(folders)) == len(folders) else 2
        name = "/".join(path.parent.parts[-depth:]) if len(paths) > 1 else UNNAMED
        rows["eval_name"] = np.full(len(rows["step"]), name, object)
        rows["evaluation"] += first
        first = int(rows["evaluation"].max(initial=first - 1)) + 1
        parts.append(rows)
    return join_rows(parts)


def _read_npz(path: Path, notes: list[str]) -> Rows:
    arrays = _load_arrays(path, notes)
    if "timesteps" not in arrays or "results" not in arrays:
        raise InputError(f"{path} lacks `timesteps` or `results`, which SB3's EvalCallback saves")
    # Stable-Baselines 2 saved each return as an array of one.
    arrays = {k: v[..., 0] if v.ndim == 3 and v.shape[2] == 1 else v for k, v in arrays.items()}
    steps, returns = arrays["timesteps"], arrays["results"].astype(float)
    lengths = arrays.get("ep_lengths", np.zeros(returns.shape))
    if returns.ndim != 2 or steps.shape != returns.shape[:1] or lengths.shape != returns.shape:
        shapes = ", ".join(f"{name} {values.shape}" for name, values in arrays.items())
        raise InputError(
            f"{path} must have a row of episodes for each evaluation, but has {shapes}"
        )
    for name, values in {"timesteps": steps, "ep_lengths": lengths}.items():
        if not ((values >= 0) & (values <= LARGEST_STEP) & (values == np.round(values))).all():
            raise InputError(f"{path}: {name} has values that are not counts of steps")
    if (np.diff(steps.astype(np.int64)) < 0).any():
        notes.append(f"{path.name}: its steps go back, as they do when `learn` is called again")
    count, size = returns.shape
    rows = {
        "step": steps.astype(np.int64).repeat(size),
        "evaluation": np.arange(count).repeat(size),
        "episode_return": returns.ravel(),
        "length": lengths.astype(np.int64).ravel(),
    }
    if (successes := arrays.get("successes")) is not None:
        if successes.shape == returns.shape:
            rows["is_success"] = successes.ravel()
        else:
            notes.append(f"{path.name}: left out `successes`, which not every episode has")
    return rows


def _load_arrays(path: Path, notes: list[str]) -> Rows:
    """Never with pickle, which NumPy needs for rows of unequal length."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise InputError(f"{path} unpacks to over {MAX_ARRAY_BYTES / 1e9:g} GB")
            for name in ("timesteps", "results", "ep_lengths", "successes"):
                if f"{name}.npy" not in archive.namelist():
                    continue
                try:
                    with archive.open(f"{name}.npy") as file:
                        values = np.lib.format.read_array(file, allow_pickle=False)
                except (ValueError, MemoryError):
                    values = None
                if values is not None and values.dtype.kind in "biuf":
                    arrays[name] = values
                elif name == "successes":
                    notes.append(f"{path.name}: left out `successes`, which is not plain numbers")
                else:
                    raise InputError(
                        f"{path}: {name} is not a plain array of numbers, and Rollbook never "
                        "unpickles a file; save it again with rows of one length, or move it"
                    )
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is not an .npz file ({error}); move it") from None
    return arrays


def add_evaluations(log: Log, evaluations: Rows) -> None:
    if log.axis != ENV_STEPS:
        log.notes.append(
            f"left out {EVALUATIONS}, whose steps are env steps and not {log.axis}; "
            "give --step-scale, or import that file alone"
        )
        return
    log.evaluations, log.read_from["evaluations"] = evaluations, EVALUATIONS


def read_zoo_config(folder: Path) -> Config:
    """The Zoo saves `args.yml` and `config.yml` in a folder that is named after the env."""
    found = sorted(folder.glob("*/args.yml"))
    if len(found) != 1:
        return {}
    arguments = _read_yaml(found[0])
    if not {"algo", "env"} <= arguments.keys():
        return {}
    settings = found[0].with_name("config.yml")
    config = _read_yaml(settings) if settings.is_file() else {}
    if isinstance(budget := arguments.get("n_timesteps"), int) and budget > 0:
        config["n_timesteps"] = budget
    chosen = {key: arguments[key] for key in _ZOO_ARGUMENTS if arguments.get(key) is not None}
    return with_our_names(config | chosen)


def _read_yaml(path: Path) -> Config:
    """The Zoo's files name Python's classes, which are read as plain data and never imported."""

    def as_data(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> object:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        if isinstance(node, yaml.ScalarNode):
            return node.value or tag.partition(":")[2]
        items = loader.construct_sequence(node, deep=True)
        return dict(*items) if tag.endswith("collections.OrderedDict") else items

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Its own class, so that `safe_load` stays as it is for the rest of the program."""

    Loader.add_multi_constructor("tag:yaml.org,2002:python/", as_data)
    text = read_config_text(path)
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > MAX_YAML_ALIASES:
            raise ValueError(f"it has over {MAX_YAML_ALIASES} aliases")
        data = json.loads(json.dumps(yaml.load(text, Loader), default=str))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        problem = " ".join(str(error).split())
        raise InputError(f"cannot read {path} ({problem}); mend or move it") from None
    return dict(data) if isinstance(data, Mapping) else {}
