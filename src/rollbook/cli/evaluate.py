"""Score a run's policy. The run folder is only read."""

import argparse
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rollbook.cli.flags import ENV_HELP, add_settings, given_settings
from rollbook.cli.output import print_json, print_notes, print_rows
from rollbook.errors import InputError
from rollbook.masking import masked, masked_text
from rollbook.settings import ENV_SETTINGS, STEP_CAP

if TYPE_CHECKING:
    from rollbook.envs.config import EnvConfig
    from rollbook.episodes.table import Array, Episodes
    from rollbook.runs.folder import RunFolder


class Score(NamedTuple):
    """The episodes that were played in one env."""

    env: str
    env_kwargs: dict[str, object]
    episodes: "Episodes"
    video: str | None


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", default="latest", metavar="latest|previous|best")
    parser.add_argument(
        "--network",
        dest="custom",
        metavar="NAME",
        help="The policy's own network, as file.py:Name, in place of the one that it names.",
    )
    parser.add_argument(
        "--trust-code", action="store_true", help="Run the code that someone else's run names."
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN", help="A run, or one checkpoint's file.")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="Default: 100.")
    add_policy_arguments(parser)
    parser.add_argument("--stochastic", action="store_true", help="Sample the actions.")
    parser.add_argument("--seed", dest="first_seed", type=int, default=0, metavar="N")
    parser.add_argument("--num-envs", dest="width", type=int, metavar="N", help="Default: 16.")
    parser.add_argument(
        "--env",
        help=f"In place of the run's envs and their options. {ENV_HELP} It may also be the name "
        "of one of the run's eval_envs.",
    )
    parser.add_argument("--video", metavar="FILE", help="Record to an .mp4 or a .gif.")
    parser.add_argument("--video-episodes", type=int, metavar="N", help="Default: the first.")
    parser.add_argument("--video-fps", type=float, metavar="N", help="Default: the env's own.")
    add_settings(parser, (*ENV_SETTINGS, "columns", "step_cap"))


def run(arguments: argparse.Namespace) -> None:
    from rollbook.training import checkpoints
    from rollbook.training.configure import checked_settings
    from rollbook.training.remembering import short_name, stored_columns

    checkpoint = checkpoints.load(arguments.path, arguments.checkpoint)
    folder = checkpoint.run_folder()
    if not folder and not arguments.env:
        raise InputError(f"{arguments.path} is in no run, so it names no env; pass --env")
    stored = folder.read_manifest(raw=True)["config"] if folder else {}
    flags = {k: v for k, v in given_settings(arguments).items() if k != "trust_code"}
    given = checked_settings({"step_cap": stored.get("step_cap", STEP_CAP)}, flags)
    given["columns"] = {**stored_columns(stored), **given.get("columns", {})}
    env_kwargs = given.pop("env_kwargs", {})
    config = checkpoint.trusted(
        _settings_in_use(stored, arguments, env_kwargs),
        trust_code=arguments.trust_code,
        own_network=arguments.custom,
    )
    env_configs = _env_configs(stored | config, arguments.env, env_kwargs)
    policy = checkpoint.policy(config["network"])

    scores: dict[str | None, Score] = {}
    for name, env_config in env_configs.items():
        video = _video_file(arguments.video, name if scores else None)
        episodes = _evaluation(arguments, video)(
            policy,
            episodes=arguments.episodes,
            num_envs=arguments.width,
            seed=arguments.first_seed,
            deterministic=not arguments.stochastic,
            **vars(env_config) | given,
        )
        options = masked(dict(env_config.env_kwargs))
        scores[name] = Score(short_name(env_config.env), options, episodes, video)

    mode = "stochastic" if arguments.stochastic else "deterministic"
    step, notes = checkpoint.about["step"], _notes(folder) if folder else []
    if arguments.json:
        first = _as_json(next(iter(scores.values())))
        held_out = {name: _as_json(score) for name, score in scores.items() if name is not None}
        about = {"checkpoint": checkpoint.path.stem, "step": step, "mode": mode}
        print_json(about | first | {"eval_envs": held_out, "notes": notes})
        return
    heading = {"policy": f"{checkpoint.path.stem}, from step {step:,}, {mode}"}
    for number, (name, score) in enumerate(scores.items()):
        if number:
            print()
        print_rows(({} if number else heading) | _as_rows(name, score))
    print_notes(notes)


def _settings_in_use(
    stored: Mapping[str, Any], arguments: argparse.Namespace, env_kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """The stored settings that will build an env. Only those need the user's trust."""
    held_out = stored.get("eval_envs") or {}
    if "env_literals" not in stored or (arguments.env and arguments.env not in held_out):
        return {}
    held_out = {k: v for k, v in held_out.items() if arguments.env in (None, k)}
    unused = {"wrappers"} & vars(arguments).keys()
    if arguments.env:
        unused.add("eval_env")
    elif "eval_env" in stored and not held_out:
        unused.add("env")
    used = {key: stored[key] for key in ("env", "eval_env", "wrappers") if key in stored}
    literals = {k: v for k, v in stored["env_literals"].items() if k not in env_kwargs}
    used |= {"env_literals": literals, "eval_envs": held_out}
    return {key: value for key, value in used.items() if key not in unused}


def _env_configs(
    config: Mapping[str, Any], chosen: str | None, env_kwargs: Mapping[str, object]
) -> "dict[str | None, EnvConfig]":
    """The run's own env under None, and its held-out ones under their names."""
    from rollbook.envs.config import EnvConfig
    from rollbook.training.remembering import stored_env_config, stored_eval_envs

    if chosen and chosen not in (config.get("eval_envs") or ()):
        return {None: EnvConfig(chosen, env_kwargs)}
    found: dict[str | None, EnvConfig] = {}
    if not chosen:  # As in training, `eval_env` takes the env's place and keeps its options.
        env = config.get("eval_env", config.get("env"))
        found[None] = stored_env_config({**config, "env": env}, env_kwargs)
    return found | stored_eval_envs(config, env_kwargs)


def _video_file(file: str | None, name: str | None) -> str | None:
    if file is None or name is None:
        return file
    path, suffix = Path(file), re.sub(r"[^\w.-]+", "-", name)
    return str(path.with_stem(f"{path.stem}-{suffix}"))


def _evaluation(arguments: argparse.Namespace, video: str | None) -> Callable[..., "Episodes"]:
    """`evaluate`, or the same with its first episodes filmed."""
    count, fps = arguments.video_episodes, arguments.video_fps
    if video is not None:
        from rollbook.filming.video import record_video

        count = 1 if count is None else count
        return partial(record_video, file=video, video_episodes=count, video_fps=fps)
    if count is not None or fps is not None:
        raise InputError("--video-episodes and --video-fps cannot take effect without --video FILE")
    from rollbook.rollouts.evaluate import evaluate

    return evaluate


def _notes(folder: "RunFolder") -> list[str]:
    """What qualifies the policy's training. A run may be sent without its tables."""
    from rollbook.runs.read import read

    with suppress(InputError, OSError):
        data = read(folder.path)
        status = [] if data.status == "finished" else [f"the run's status is {data.status}"]
        return [*status, *map(masked_text, data.state.notes)]
    return []


def _interval(values: "Array") -> list[float] | None:
    """Of the mean of the episodes that have a value."""
    import numpy as np

    from rollbook.analysis.statistics import mean_of_episodes

    values = np.asarray(values, np.float64)
    if not len(values := values[~np.isnan(values)]):
        return None
    _, low, high = mean_of_episodes(values)
    return None if low is None else [float(low), float(high)]


def _own_columns(episodes: "Episodes") -> "dict[str, Array]":
    from rollbook.episodes.table import RESERVED_NAMES

    return {name: values for name, values in episodes.rows.items() if name not in RESERVED_NAMES}


def _as_json(score: Score) -> dict[str, object]:
    from rollbook.episodes.table import holds_text

    episodes, columns = score.episodes, dict[str, dict[str, object]]()
    for name, values in _own_columns(episodes).items():
        columns[name] = {"values": values}
        if not holds_text(values):
            columns[name] |= episodes.summary(name).to_dict() | {"interval": _interval(values)}
    return {
        "env": score.env,
        "env_kwargs": score.env_kwargs,
        **episodes.summary().to_dict(),
        "interval": _interval(episodes.returns),
        "returns": episodes.returns,
        "lengths": episodes.lengths,
        "columns": columns,
    }


def _as_rows(name: str | None, score: Score) -> dict[str, object]:
    from rollbook.analysis.describe import column_rows
    from rollbook.episodes.table import holds_text
    from rollbook.training.remembering import without_paths

    episodes, columns = score.episodes, column_rows(score.episodes)
    summary, interval = episodes.summary(), _interval(episodes.returns)
    for column, values in _own_columns(episodes).items():
        if column in columns and not holds_text(values) and (own := _interval(values)):
            columns[column] += f"; 95% interval {own[0]:.6g} to {own[1]:.6g}"
    return {
        "env": score.env if name in (None, score.env) else f"{name}: {score.env}",
        "env arguments": without_paths(
            ", ".join(f"{k}={v!r}" for k, v in score.env_kwargs.items())
        ),
        "return": summary,
        "95% interval": interval
        and f"{interval[0]:.6g} to {interval[1]:.6g}, for the mean of this one policy",
        "range": summary.count and f"{summary.min:.6g} to {summary.max:.6g}",
        **columns,
        "video": score.video,
    }
