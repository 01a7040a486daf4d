"""`rollbook.train` and `rollbook.resume`."""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from rollbook.algorithms.catalogue import Algorithm
from rollbook.episodes.table import Episodes
from rollbook.errors import InputError
from rollbook.networks.policy import Policy
from rollbook.references import remembered, without_folders
from rollbook.runs.folder import PathLike, RunFolder
from rollbook.runs.moving import config_as_moved
from rollbook.runs.read import RunData, read
from rollbook.training import checkpoints
from rollbook.training.attempt import Attempt
from rollbook.training.configure import checked_settings, configure
from rollbook.training.loop import Callback
from rollbook.training.remembering import by_name, stored_config, stored_settings
from rollbook.training.resuming import Stored, from_last_good
from rollbook.training.tuned import SIGHTS


@dataclass
class Result:
    path: Path
    steps: int
    policy: Policy  # The last one, taking the best action.
    evaluation: Episodes | None  # Of that policy.
    resumed_at: int | None = None  # The step that this attempt began from. `steps`, if it was done.

    @cached_property
    def run(self) -> RunData:
        return read(self.path)

    @property
    def episodes(self) -> Episodes:
        """Every finished training episode."""
        return self.run.episodes


def train(
    algorithm: Any,
    env: Any,
    *,
    config: Any = None,
    callback: Callback | None = None,
    eval_env: Any = None,
    **keywords: Any,
) -> Result:
    """Train, and record the run in a new folder. With `resume="auto"`, go on with one that exists.

    `env` is a name, a function that makes one env, or a ready env. Keywords are the fields of
    `Settings`; they override `config` (a TOML file, a mapping or a `Settings`), which overrides the
    env's preset. `callback` is called with an `Iteration` after each update. Evaluations use
    `eval_env` if there is one; a ready `env` has none without it.
    """
    algorithm = Algorithm.of(algorithm)
    given = checked_settings(config, keywords, algorithm.name)
    settings = configure(algorithm, env, given)
    usual = _usual_folder(algorithm, env, settings.seed)
    folder = RunFolder(settings.out or usual)
    stored = Stored.of(folder) if settings.resume and folder.manifest.exists() else None
    chosen = settings.out or settings.resume
    place = (lambda: folder.path) if chosen else partial(_new_folder, usual)
    attempt = Attempt(algorithm, env, eval_env, given, callback, place, stored)
    if stored is None:
        if chosen:
            folder.check_unused()
        loop = attempt(None)
    else:
        config = stored.manifest["config"]
        # Whether the env gives images is not known until it is made.
        readings = map(attempt.settings, SIGHTS)
        stored.check_same_run(*(stored_config(algorithm.name, env, r, eval_env) for r in readings))
        if stored.finished and settings.steps <= stored.steps:
            checkpoint = checkpoints.load(folder.path)
            step, policy = checkpoint.about["step"], checkpoint.trusted_policy(settings.network)
            return Result(folder.path, step, policy, _last_evaluation(folder.path), step)
        given["num_envs"] = config["num_envs"]
        loop = from_last_good(stored, attempt)
    run = loop.run
    evaluation = loop.evaluation
    if evaluation is None and stored:
        evaluation = _last_evaluation(run.path)
    return Result(run.path, run.step, loop.policy, evaluation, run.first_step if stored else None)


def resume(run: PathLike, *, callback: Callback | None = None, **keywords: Any) -> Result:
    """Go on from a run's last checkpoint. A larger `steps` extends it, also if it has finished.

    It imports the code that the run names. For code with no name, call `train` as before with
    `resume="auto"`.
    """
    folder = RunFolder(run)
    config = config_as_moved(Stored.of(folder).manifest["config"], folder.path, loading=True)
    algorithm, env, eval_env = (
        by_name(config.get(key)) for key in ("algorithm", "env", "eval_env")
    )
    keywords |= {"out": run, "resume": "auto", "callback": callback, "eval_env": eval_env}
    return train(algorithm, env, config=stored_settings(config, but=keywords), **keywords)


def _last_evaluation(path: Path) -> Episodes | None:
    played = read(path).evaluations
    numbers = [table["evaluation"][-1] for table in (played, played.excluded) if len(table)]
    return played.where(evaluation=max(numbers)) if numbers else None


def _usual_folder(algorithm: Algorithm, env: Any, seed: int) -> Path:
    words = re.findall(
        r"\w+", f"{without_folders(algorithm.name)} {without_folders(remembered(env))}"
    )
    return Path("runs", f"{'-'.join(words)[:100]}-seed{seed}")


def _new_folder(usual: Path) -> Path:
    """Reserved by making it, so that commands started together get one each."""
    for number in itertools.count(1):
        path = usual if number == 1 else usual.with_name(f"{usual.name}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot write a run to {path}: {error.strerror}") from None
        break
    return path
