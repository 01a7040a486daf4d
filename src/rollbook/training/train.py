"""`rollbook.train`: checks everything, and only then makes the run folder."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.algorithms.catalogue import Algorithm
from rollbook.algorithms.learner import Learner, Pretraining
from rollbook.envs.making import is_ready, open_envs
from rollbook.envs.protocol import Envs, first_seed
from rollbook.envs.recipe import Recipe, check_arguments
from rollbook.episodes.columns import keyed_by_name
from rollbook.episodes.table import Episodes
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.networks.policy import Policy
from rollbook.networks.torso import encoder_for
from rollbook.rollouts.batch import Batch
from rollbook.rollouts.collector import Collector, player_for, refuse_team
from rollbook.rollouts.evaluate import DEFAULT_NUM_ENVS, Evaluator
from rollbook.runs import interrupts
from rollbook.runs.folder import RunFolder
from rollbook.runs.reading import RunData, read
from rollbook.runs.run import Run
from rollbook.settings import Settings
from rollbook.sinks.choosing import chosen_sinks
from rollbook.sinks.terminal import TerminalSink
from rollbook.training import checkpoints, checks
from rollbook.training.configure import checked_settings, configure
from rollbook.training.loop import Callback, Loop
from rollbook.training.remembering import recipe_of, stored_config

TRAINING_STREAM, REHEARSAL_STREAM = 1, 3
NUM_ENVS = 8


@dataclass
class Result:
    path: Path
    steps: int
    policy: Policy  # The last one, taking the likeliest action.
    evaluation: Episodes | None  # Of that policy.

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
    """Train, and record the run in a new folder.

    `env` is a name, a function that makes one env, or a ready env. Keywords are the fields of
    `Settings`; they override `config` (a TOML file, a mapping or a `Settings`), which overrides the
    env's preset. `callback` is called with an `Iteration` after each update. Evaluations use
    `eval_env` if there is one; a ready `env` has none without it.
    """
    algorithm = Algorithm.of(algorithm)
    given = checked_settings(config, keywords, algorithm.name)
    settings = configure(algorithm, env, given)
    if settings.out:
        RunFolder(settings.out).check_unused()
    recipe, sinks = recipe_of(env, settings), chosen_sinks(settings.sinks)

    with ExitStack() as stack:
        envs = open_envs(
            dataclasses.replace(recipe, for_training=True), settings.num_envs, NUM_ENVS
        )
        stack.callback(envs.close)
        refuse_team(envs)
        algorithm.check_suits(envs.observation_space, envs.action_space)
        if encoder_for(envs.observation_space, settings.network).images:
            settings = configure(algorithm, env, given, images=True)
        settings = dataclasses.replace(settings, num_envs=envs.num_envs)
        evaluator: Evaluator | None
        if envs.on_device and eval_env is None and settings.eval_episodes:
            # A process may have only one simulator, so it is evaluated in, once training is over.
            checks.check_nothing_needs_evaluation(
                settings, "a simulator is evaluated only at the end"
            )
            settings = dataclasses.replace(settings, eval_every=0)
            evaluator = Evaluator(envs, recipe.columns, settings.step_cap)
        else:
            evaluator = _evaluator(recipe, eval_env, settings, stack)
        learner = _learner(algorithm, settings, envs)
        init_rng, play_rng, learn_rng = np.random.default_rng(settings.seed).spawn(3)
        state = _first_state(learner, settings, envs, init_rng)
        actor = learner.policy(state)
        checks.check_size(settings, envs, actor)
        checks.check_wrappers(envs)
        if evaluator and evaluator.envs is not envs:
            checks.check_evaluation_envs(envs, evaluator.envs, actor)
        player = player_for(envs, actor)
        offline = None
        if isinstance(learner, Pretraining):
            state, offline = learner.pretrain(
                state, _rehearsal(envs, settings, play_rng), learn_rng
            )
        partial = player.reset(
            actor, first_seed(settings.seed, TRAINING_STREAM), seed_each_episode=False
        )

        stored = stored_config(algorithm.name, env, settings)
        label, name = (
            re.sub(r".*[/\\](?=[^/\\]*\.py:)", "", stored[key]) for key in ("algorithm", "env")
        )
        title = f"{label} on {name}"
        stack.callback(interrupts.exit_on_sigterm())
        run = Run(
            settings.out or _new_folder(label, name, settings.seed),
            stored,
            tensorboard=settings.tensorboard,
            sinks=[*sinks, *[TerminalSink(title, settings.steps)] * settings.progress],
        )
        # Some faults of an env show only at its first step.
        stack.callback(lambda: None if run.step else run.folder.discard())
        with run:
            tracker = run.tracker(
                envs.num_envs, columns=keyed_by_name(recipe.columns), reward=envs.reward
            )
            collector = Collector(player, tracker, play_rng)
            collector.note_start(partial)
            loop = Loop(
                name, settings, learner, state, collector, evaluator, run, learn_rng, callback
            )
            if offline:
                run.log(offline())
            loop.train()
    return Result(run.path, run.step, loop.policy, loop.evaluation)


def _learner(algorithm: Algorithm, settings: Settings, envs: Envs) -> Learner:
    if isinstance(settings.teacher, str):
        teacher = checkpoints.load(settings.teacher).trusted_policy()
        settings = dataclasses.replace(settings, teacher=teacher)
    spaces = envs.observation_space, envs.action_space
    check_arguments(algorithm.create, settings, *spaces)
    learner: Learner = algorithm.create(settings, *spaces)
    return learner


def _rehearsal(
    envs: Envs, settings: Settings, rng: np.random.Generator
) -> Callable[[Policy], Batch]:
    """Collects outside the run: another policy's episodes are not this one's."""
    collector: Collector | None = None

    def play(actor: Policy) -> Batch:
        nonlocal collector
        if collector is None:
            collector = Collector(player_for(envs, actor), Tracker(envs.num_envs), rng)
            collector.reset(actor, first_seed(settings.seed, REHEARSAL_STREAM))
        return collector.collect(actor, settings.rollout_steps)

    return play


def _first_state(learner: Learner, settings: Settings, envs: Envs, rng: np.random.Generator) -> Any:
    state = learner.init(rng, envs.num_envs)
    if settings.init_from is None:
        return state
    checkpoint = checkpoints.load(settings.init_from)
    ours = learner.policy(state).program
    theirs = checkpoint.trusted_policy(settings.network if ours.torso.custom else None).program
    theirs.check_fits(envs.observation_space, envs.action_space)
    if (theirs.layout, theirs.body.activation) != (ours.layout, ours.body.activation):
        raise InputError(f"init_from has {theirs.describe()}, but this run has {ours.describe()}")
    return learner.with_weights(state, checkpoint.learner_state(state))


def _evaluator(
    recipe: Recipe, eval_env: Any, settings: Settings, stack: ExitStack
) -> Evaluator | None:
    why_not = None
    if not settings.eval_episodes:
        why_not = "eval_episodes is 0"
    elif eval_env is None and is_ready(recipe.env):
        why_not = "evaluating in the ready env would disturb training; pass eval_env"
    if why_not:
        checks.check_nothing_needs_evaluation(settings, why_not)
        return None
    if eval_env is not None:
        own = is_ready(eval_env) or is_ready(recipe.env)
        recipe = (
            Recipe(eval_env, columns=recipe.columns)
            if own
            else dataclasses.replace(recipe, env=eval_env)
        )
    envs = open_envs(recipe, None, min(settings.eval_episodes, DEFAULT_NUM_ENVS))
    return Evaluator(stack.enter_context(closing(envs)), recipe.columns, settings.step_cap)


def _new_folder(algorithm: str, env: str, seed: int) -> Path:
    """Reserved by making it, so that commands started together get one each."""
    stem = "-".join([*re.findall(r"\w+", f"{algorithm} {env}"), f"seed{seed}"])[:120]
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot write a run to {path}: {error.strerror}") from None
        break
    return path
