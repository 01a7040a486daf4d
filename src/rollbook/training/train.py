"""`rollbook.train`: checks everything, and only then makes the run folder."""

import dataclasses
import itertools
import re
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.algorithms.learner import Learner
from rollbook.envs.making import is_ready, open_envs
from rollbook.envs.protocol import Envs, first_seed
from rollbook.envs.recipe import Recipe
from rollbook.episodes.columns import keyed_by_name
from rollbook.episodes.table import Episodes
from rollbook.errors import InputError, require, unknown
from rollbook.networks.policy import Policy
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
from rollbook.training.configure import configure
from rollbook.training.loop import Callback, Loop
from rollbook.training.remembering import recipe_of, stored_config

ALGORITHMS = {"ppo": ("rollbook.algorithms.ppo", "PPO")}
TRAINING_STREAM = 1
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
    algorithm: str,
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
    algorithm = str(algorithm).lower()
    if algorithm not in ALGORITHMS:
        raise unknown("algorithm", algorithm, ALGORITHMS)
    settings = configure(algorithm, env, config, keywords)
    if settings.out:
        RunFolder(settings.out).check_unused()
    recipe, sinks = recipe_of(env, settings), chosen_sinks(settings.sinks)

    with ExitStack() as stack:
        envs = open_envs(
            dataclasses.replace(recipe, for_training=True), settings.num_envs, NUM_ENVS
        )
        stack.callback(envs.close)
        refuse_team(envs)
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
        partial = player.reset(
            actor, first_seed(settings.seed, TRAINING_STREAM), seed_each_episode=False
        )

        settings = dataclasses.replace(settings, num_envs=envs.num_envs)
        stored = stored_config(algorithm, env, settings)
        name = re.sub(r".*[/\\](?=[^/\\]*\.py:)", "", stored["env"])
        title = f"{algorithm} on {name}"
        stack.callback(interrupts.exit_on_sigterm())
        run = Run(
            settings.out or _new_folder(algorithm, name, settings.seed),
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
            loop.train()
    return Result(run.path, run.step, loop.policy, loop.evaluation)


def _learner(algorithm: str, settings: Settings, envs: Envs) -> Learner:
    module, name = ALGORITHMS[algorithm]
    kind = getattr(require(module, "train"), name)
    learner: Learner = kind.create(settings, envs.observation_space, envs.action_space)
    return learner


def _first_state(learner: Learner, settings: Settings, envs: Envs, rng: np.random.Generator) -> Any:
    state = learner.init(rng, envs.num_envs)
    if settings.init_from is None:
        return state
    checkpoint = checkpoints.load(settings.init_from)
    theirs, ours = checkpoint.policy().program, learner.policy(state).program
    theirs.check_fits(envs.observation_space, envs.action_space)
    if theirs.body != ours.body:
        raise InputError(
            f"init_from has {theirs.body.activation} layers {theirs.body.sizes[1:-1]}, but this "
            f"run has activation={settings.activation} and hidden={settings.hidden}"
        )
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
    stem = "-".join([algorithm, *re.findall(r"\w+", env), f"seed{seed}"])[:120]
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
