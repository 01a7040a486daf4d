"""One stretch of training, new or resumed. Everything is checked before the folder is touched."""

import dataclasses
import errno
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.algorithms.catalogue import Algorithm
from rollbook.episodes.columns import keyed_by_name
from rollbook.errors import InputError, RollbookError, RunExistsError, require
from rollbook.networks.torso import encoder_for
from rollbook.references import remembered, without_folders
from rollbook.rollouts.collector import Collector, player_for
from rollbook.runs.moving import PLACE
from rollbook.runs.run import Run
from rollbook.settings import Settings
from rollbook.sinks.choosing import chosen_sinks
from rollbook.sinks.terminal import TerminalSink
from rollbook.training import checks, setup
from rollbook.training.caching import keep_compiled_programs
from rollbook.training.configure import configure
from rollbook.training.loop import Callback, Loop, Position
from rollbook.training.opening import Opening
from rollbook.training.remembering import env_config_of, stored_config
from rollbook.training.resuming import Resumption, Stored, UnusableError
from rollbook.training.saver import Saver
from rollbook.training.stopping import StopRequest
from rollbook.training.tuned import SIGHTS, sight_of

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@dataclass
class Attempt:
    algorithm: Algorithm
    env: Any
    eval_env: Any
    given: dict[str, Any]
    callback: Callback | None
    folder: Callable[[], Path]  # Called only once all is checked, as it may make one.
    stored: Stored | None

    def __call__(self, last: Resumption | None) -> Loop:
        """Returns the loop, when it has ended."""
        stop_request = StopRequest()
        try:
            with ExitStack() as stack:
                loop = self._train(last, stop_request, stack)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise RollbookError(f"{error.strerror}; make room, then resume the run") from None
        stop_request.obey()
        return loop

    def settings(self, sight: str = SIGHTS[0]) -> Settings:
        first_steps = self.stored.first_steps if self.stored else None
        return configure(self.algorithm, self.env, self.given, sight, first_steps)

    def _train(self, last: Resumption | None, stop_request: StopRequest, stack: ExitStack) -> Loop:
        algorithm, settings = self.algorithm, self.settings()
        env_config, sinks = env_config_of(self.env, settings), chosen_sinks(settings.sinks)
        at = self._position(last, settings)
        keep_compiled_programs()
        maker = setup.EnvMaker(settings, stack)
        envs = maker.for_training(env_config)
        observations = setup.observation_space(envs, settings, last)
        algorithm.check_suits(observations, envs.action_space)
        sight = sight_of(encoder_for(observations, settings.network))
        settings = self.settings(sight)
        settings = dataclasses.replace(settings, num_envs=envs.num_envs)
        config = stored_config(algorithm.name, self.env, settings, self.eval_env)
        evaluator = maker.evaluator(env_config, self.eval_env, envs)
        if evaluator and evaluator.envs is envs:
            settings = dataclasses.replace(settings, eval_every=0)

        learner_for = partial(setup.make_learner, algorithm, settings, actions=envs.action_space)
        learner = learner_for(observations)
        init_rng, play_rng, learn_rng = np.random.default_rng(settings.seed).spawn(3)
        state = learner.init(init_rng, envs.num_envs)
        actor = learner.policy(state)
        checks.check_size(settings, envs, actor)
        if evaluator and evaluator.envs is not envs:
            checks.check_evaluation_envs(envs, evaluator.envs, actor)
        # After a wide policy acts in NumPy, its idle threads would spin on the learner's cores.
        stack.enter_context(require("threadpoolctl", "train").threadpool_limits(1, "blas"))
        player = player_for(envs, actor)
        opening = Opening(learner, player, settings, play_rng, learn_rng)
        begun = opening.restored(state, last) if last else opening.fresh(state, envs, learner_for)

        name = without_folders(remembered(self.env))
        if settings.progress:
            sinks.append(
                TerminalSink(f"{without_folders(algorithm.name)} on {name}", settings.steps)
            )
        stack.enter_context(stop_request.listening())
        run = self._open(config, last, tensorboard=settings.tensorboard, sinks=sinks)
        # Some faults of an env show only at its first step.
        kept = run.attempt or begun.offline
        stack.callback(lambda: None if run.step or kept else run.folder.discard())
        stack.enter_context(run)
        columns = keyed_by_name(env_config.columns)
        tracker = run.tracker(
            envs.num_envs, columns=columns, reward=lambda: envs.reward, continues=bool(last)
        )
        collector = Collector(player, tracker, play_rng)
        collector.cut(begun.cut)
        saver = Saver(run.folder, settings.checkpoint_every, at.step, last and last.name)
        parts = (
            begun.learner,
            begun.state,
            envs,
            collector,
            evaluator,
            run,
            learn_rng,
            self.callback,
        )
        loop = Loop(name, settings, *parts, stop_request, saver, at)
        if begun.offline:
            run.log(begun.offline())
            loop.save(must=False)
        loop.train()
        return loop

    def _position(self, last: Resumption | None, settings: Settings) -> Position:
        if last is None or self.stored is None:
            return Position()
        about = last.checkpoint.about
        at = Position(*(about[field.name] for field in dataclasses.fields(Position)))
        if settings.steps < min(at.step, self.stored.steps):
            raise InputError(f"steps={settings.steps:,}, but the run has trained for {at.step:,}")
        at.stopped &= settings.steps <= self.stored.steps
        return at

    def _open(self, config: dict[str, Any], last: Resumption | None, **outputs: Any) -> Run:
        path = self.folder()
        config = config | {PLACE: str(path.absolute())}
        if self.stored is None:
            return Run(path, config, **outputs)
        self.stored.check_unchanged()  # Making the envs took time, and held no lock.
        if last is None:
            return Run(path, config, resume="restart", **outputs)
        try:
            run = Run(path, config, resume=last.snapshot.data["run"], **outputs)
        except RunExistsError:
            raise
        except InputError as error:
            raise UnusableError(str(error).partition(";")[0]) from None
        last.warn_of_faults()
        return run
