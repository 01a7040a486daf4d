"""Score a run's policy. The run folder is only read."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from rollbook.cli.flags import ENV_HELP, add_settings, given_settings
from rollbook.cli.output import print_json, print_rows
from rollbook.cli.show import column_rows
from rollbook.errors import InputError
from rollbook.settings import ENV_SETTINGS, STEP_CAP

if TYPE_CHECKING:
    from rollbook.episodes.table import Episodes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN", help="A run, or one checkpoint's file.")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="Default: 100.")
    parser.add_argument("--checkpoint", default="latest", metavar="latest|previous|best")
    parser.add_argument("--stochastic", action="store_true", help="Sample the actions.")
    parser.add_argument("--seed", dest="first_seed", type=int, default=0, metavar="N")
    parser.add_argument("--num-envs", dest="width", type=int, metavar="N", help="Default: 16.")
    parser.add_argument("--env", help=f"In place of the run's env and its options. {ENV_HELP}")
    parser.add_argument("--video", metavar="FILE", help="Record to an .mp4 or a .gif.")
    parser.add_argument("--video-episodes", type=int, metavar="N", help="Default: the first.")
    parser.add_argument("--video-fps", type=float, metavar="N", help="Default: the env's own.")
    add_settings(parser, (*ENV_SETTINGS, "columns", "step_cap"))


def run(arguments: argparse.Namespace) -> None:
    from rollbook.analysis.statistics import mean
    from rollbook.envs.config import EnvConfig
    from rollbook.training import checkpoints
    from rollbook.training.configure import checked_settings
    from rollbook.training.remembering import stored_columns, stored_env_config

    checkpoint = checkpoints.load(arguments.path, arguments.checkpoint)
    config, name = _config(arguments), checkpoint.path.stem
    if "eval_env" in config:  # As in training, it takes the env's place and keeps its options.
        config["env"] = config["eval_env"]
    env_config = EnvConfig(arguments.env) if arguments.env else stored_env_config(config)
    stored = {"step_cap": config.get("step_cap", STEP_CAP)}
    options = vars(env_config) | checked_settings(stored, given_settings(arguments))
    options["env_kwargs"] = {**env_config.env_kwargs, **options["env_kwargs"]}
    options["columns"] = {**stored_columns(config), **options["columns"]}
    evaluate = _evaluation(arguments)
    episodes = evaluate(
        checkpoint.trusted_policy(),
        episodes=arguments.episodes,
        num_envs=arguments.width,
        seed=arguments.first_seed,
        deterministic=not arguments.stochastic,
        **options,
    )
    summary, step = episodes.summary(), checkpoint.about["step"]
    mode = "stochastic" if arguments.stochastic else "deterministic"
    interval = list(mean(episodes.returns)[1:]) if summary.count > 1 else None
    if arguments.json:
        about = {"env": env_config.env, "checkpoint": name, "step": step, "mode": mode}
        rows = {"returns": episodes.returns, "lengths": episodes.lengths}
        columns = {"columns": _columns(episodes)}
        print_json(about | summary.to_dict() | {"interval": interval} | rows | columns)
        return
    print_rows(
        {
            "policy": f"{name}, from step {step:,}, {mode}",
            "env": env_config.env,
            "env arguments": ", ".join(f"{k}={v!r}" for k, v in options["env_kwargs"].items()),
            "return": summary,
            "95% interval": interval
            and f"{interval[0]:.6g} to {interval[1]:.6g}, for the mean of this one policy",
            "range": summary.count and f"{summary.min:.6g} to {summary.max:.6g}",
            **column_rows(episodes),
            "video": arguments.video,
        }
    )


def _columns(episodes: "Episodes") -> dict[str, dict[str, object]]:
    """Each of the user's columns: its value in every episode and, for numbers, their summary."""
    from rollbook.episodes.table import RESERVED_NAMES, holds_text

    return {
        name: ({} if holds_text(values) else episodes.summary(name).to_dict()) | {"values": values}
        for name, values in episodes.rows.items()
        if name not in RESERVED_NAMES
    }


def _evaluation(arguments: argparse.Namespace) -> Callable[..., Any]:
    """`evaluate`, or the same with its first episodes filmed."""
    count, fps = arguments.video_episodes, arguments.video_fps
    if arguments.video is not None:
        from rollbook.filming.video import record_video

        count = 1 if count is None else count
        return partial(record_video, file=arguments.video, video_episodes=count, video_fps=fps)
    if count is not None or fps is not None:
        raise InputError("--video-episodes and --video-fps cannot take effect without --video FILE")
    from rollbook.rollouts.evaluate import evaluate

    return evaluate


def _config(arguments: argparse.Namespace) -> dict[str, Any]:
    """The run's. A checkpoint's file has one only while it lies in its run."""
    from rollbook.runs.folder import RunFolder
    from rollbook.runs.moving import config_as_moved

    folder = RunFolder(arguments.path)
    if (file := folder.path.resolve()).is_file():
        folder = RunFolder(file.parent.parent)
        if file.parent != folder.checkpoints or not folder.manifest.is_file():
            if not arguments.env:
                raise InputError(f"{arguments.path} is in no run, so it names no env; pass --env")
            return {}
    return config_as_moved(folder.read_manifest()["config"], folder.path, loading=True)
