"""`rollbook.train` and `rollbook.resume`: check everything, and only then touch the run folder."""

import dataclasses
import itertools
import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.algorithms.catalogue import Algorithm
from rollbook.algorithms.learner import Learner, Pretraining
from rollbook.envs.protocol import first_seed
from rollbook.envs.references import remembered, without_folders
from rollbook.episodes.columns import keyed_by_name
from rollbook.episodes.table import Episodes
from rollbook.errors import InputError
from rollbook.networks.policy import Policy
from rollbook.networks.torso import encoder_for
from rollbook.rollouts.collector import Collector, player_for
from rollbook.runs.folder import PathLike, RunFolder
from rollbook.runs.reading import RunData, read
from rollbook.runs.run import Run
from rollbook.settings import Settings
from rollbook.sinks.choosing import chosen_sinks
from rollbook.sinks.terminal import TerminalSink
from rollbook.training import checkpoints, checks, setup
from rollbook.training.caching import keep_compiled_programs
from rollbook.training.configure import checked_settings, configure
from rollbook.training.loop import Callback, Loop, Position
from rollbook.training.remembering import by_name, recipe_of, stored_config, stored_settings
from rollbook.training.resuming import Resumption, check_same_run, last_good
from rollbook.training.stopping import StopRequest

TRAINING_STREAM = 1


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
    out = settings.out or (
        _usual_folder(algorithm, env, settings.seed) if settings.resume else None
    )
    if not (settings.resume and RunFolder(out or "").manifest.exists()):
        if out:
            RunFolder(out).check_unused()
        return _attempt(algorithm, env, given, out, callback, eval_env)

    folder = RunFolder(out or "")
    manifest = folder.read_manifest()
    stored, asked = manifest["config"], stored_config(algorithm.name, env, settings, eval_env)
    named = {"algorithm", "env", "eval_env", *given, *["env_literals"] * ("env_kwargs" in given)}
    check_same_run(folder, stored, {name: asked[name] for name in named & asked.keys()})
    given = checked_settings(stored_settings(stored, but=given), {}, algorithm.name) | given
    if manifest["status"] == "finished" and given["steps"] <= stored["steps"]:
        return _finished(folder, given.get("network"))
    return _attempt(algorithm, env, given, out, callback, eval_env, stored["steps"])


def resume(run: PathLike, *, callback: Callback | None = None, **keywords: Any) -> Result:
    """Go on from a run's last checkpoint. A larger `steps` extends it, also if it has finished.

    It imports the code that the run names. For code with no name, call `train` as before with
    `resume="auto"`.
    """
    stored = RunFolder(run).read_manifest()["config"]
    if "env_literals" not in stored:
        raise InputError(f"{run} was not trained by Rollbook; reopen it with Run(resume=...)")
    algorithm, env, eval_env = (
        by_name(stored.get(key)) for key in ("algorithm", "env", "eval_env")
    )
    keywords |= {"out": run, "resume": "auto", "callback": callback, "eval_env": eval_env}
    return train(algorithm, env, **keywords)


def _attempt(
    algorithm: Algorithm,
    env: Any,
    given: dict[str, Any],
    out: PathLike | None,
    callback: Callback | None,
    eval_env: Any,
    steps_before: int | None = None,  # What the stored run was to train for, if there is one.
) -> Result:
    settings = configure(algorithm, env, given)
    recipe, sinks = recipe_of(env, settings), chosen_sinks(settings.sinks)
    last = last_good(RunFolder(out)) if out and steps_before else None
    at = _position(last, settings, steps_before)

    keep_compiled_programs()
    with ExitStack() as stack:
        maker = setup.EnvMaker(settings, stack)
        envs = maker.for_training(recipe)
        algorithm.check_suits(envs.observation_space, envs.action_space)
        if encoder_for(envs.observation_space, settings.network).images:
            settings = configure(algorithm, env, given, images=True)
        settings = dataclasses.replace(settings, num_envs=envs.num_envs)
        evaluator = maker.evaluator(recipe, eval_env, envs)
        if evaluator and evaluator.envs is envs:
            settings = dataclasses.replace(settings, eval_every=0)
        learner = setup.make_learner(algorithm, settings, envs)
        init_rng, play_rng, learn_rng = np.random.default_rng(settings.seed).spawn(3)
        state = learner.init(init_rng, envs.num_envs)
        actor = learner.policy(state)
        checks.check_size(settings, envs, actor)
        if evaluator and evaluator.envs is not envs:
            checks.check_evaluation_envs(envs, evaluator.envs, actor)

        player, seed, offline = (
            player_for(envs, actor),
            first_seed(settings.seed, TRAINING_STREAM),
            None,
        )
        if last:
            state, saved = (
                _restored(learner, state, last, learn_rng),
                last.snapshot.data["collector"],
            )
            play_rng.bit_generator.state = saved["rng"]
            cut, partial = player.restore(actor, saved["player"], first_seed(seed, at.step))
        else:
            state = setup.with_first_weights(learner, state, settings, envs)
            if isinstance(learner, Pretraining):
                play = setup.rehearsal(envs, settings, play_rng)
                state, offline = learner.pretrain(state, play, learn_rng)
            cut, partial = None, player.reset(actor, seed, seed_each_episode=False)

        label, name = without_folders(algorithm.name), without_folders(remembered(env))
        stack.enter_context((stop_request := StopRequest()).listening())
        run = Run(
            out or _new_folder(_usual_folder(algorithm, env, settings.seed)),
            stored_config(algorithm.name, env, settings, eval_env),
            resume=last.snapshot.data["run"] if last else "restart" if steps_before else False,
            tensorboard=settings.tensorboard,
            sinks=[
                *sinks,
                *[TerminalSink(f"{label} on {name}", settings.steps)] * settings.progress,
            ],
        )
        # Some faults of an env show only at its first step.
        stack.callback(
            lambda: None if run.step or steps_before or offline else run.folder.discard()
        )
        with run:
            columns = keyed_by_name(recipe.columns)
            tracker = run.tracker(
                envs.num_envs, "same_step", columns, envs.reward, continues=bool(last)
            )
            collector = Collector(player, tracker, play_rng)
            collector.note_start(partial, cut)
            parts = learner, state, collector, evaluator, run, learn_rng, callback, stop_request
            resumed_at, loop = run.step if steps_before else None, Loop(name, settings, *parts, at)
            if offline:
                run.log(offline())
                loop.save(must=False)
            loop.train()
    evaluation = loop.evaluation if loop.evaluation is not None else _last_evaluation(run.path)
    return Result(run.path, run.step, loop.policy, evaluation, resumed_at)


def _position(last: Resumption | None, settings: Settings, steps_before: int | None) -> Position:
    if last is None:
        return Position()
    at = Position(*(last.checkpoint.about[field.name] for field in dataclasses.fields(Position)))
    if settings.steps < min(at.step, steps_before or 0):
        raise InputError(f"steps={settings.steps:,}, but the run has trained for {at.step:,}")
    at.stopped &= settings.steps <= (steps_before or 0)
    return at


def _restored(learner: Learner, like: Any, last: Resumption, rng: np.random.Generator) -> Any:
    data = last.snapshot.data
    rng.bit_generator.state = data["rng"]
    if (replay := getattr(learner, "replay", None)) is not None:
        from rollbook.replay.saving import restore

        restore(replay, data["replay"], last.snapshot.pieces)
    return last.checkpoint.learner_state(like)


def _finished(folder: RunFolder, network: Any) -> Result:
    checkpoint = checkpoints.load(folder.path)
    step = checkpoint.about["step"]
    policy = checkpoint.trusted_policy(network)
    return Result(folder.path, step, policy, _last_evaluation(folder.path), step)


def _last_evaluation(path: Path) -> Episodes | None:
    played = read(path).evaluations
    return played.where(evaluation=played["evaluation"][-1]) if len(played) else None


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
