"""Stable-Baselines3 and SBX."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter
from stable_baselines3.common.vec_env import VecEnv

from rollbook.envs.columns import for_any_form
from rollbook.envs.config import EnvConfig
from rollbook.envs.make import open_envs
from rollbook.envs.normalisers import Statistics
from rollbook.envs.proxy import hooks_of
from rollbook.envs.subenvs import SubEnvs
from rollbook.envs.track import TrackedVector, monitor_of
from rollbook.envs.wrappers import WrapperStack, mask_method, walk, walk_with_sub_envs
from rollbook.episodes.columns import Column, ColumnSpecs, parse_columns
from rollbook.episodes.summary import Summary
from rollbook.errors import InputError
from rollbook.integrations.common import RunOrPath, as_run, config_of, numbers_in
from rollbook.rollouts.arguments import check_counts
from rollbook.rollouts.global_rngs import preserved_global_rngs
from rollbook.rollouts.normalising import as_trained
from rollbook.rollouts.policies import as_actor
from rollbook.runs.folder import replacing
from rollbook.runs.read import read
from rollbook.runs.run import Run

BEST, BEST_NORMALISER = "best_model.zip", "best_vecnormalize.pkl"


class _Follower:
    """Counts the steps that `learn` takes on the env itself, and none that anybody else takes."""

    def __init__(self, tracked: TrackedVector):
        self.monitor = monitor_of(tracked)
        self.env = self.monitor.adapter.env
        self._unclaimed: object = None  # The infos of a step that may not be training's.
        self._busy = False
        self.monitor.watch_single_resets(lambda: self._busy)
        hooks = hooks_of(tracked)
        hooks.add(self.env, "step", self._step)
        hooks.add(self.env, "reset", self._reset)

    def claim(self, step: dict[str, Any]) -> None:
        """Count the step that `learn` has just taken."""
        if step["infos"] is self._unclaimed:
            self._unclaimed = None
            result = step["new_obs"], step["rewards"], step["dones"], step["infos"]
            self.monitor.note_step(result, step["actions"])
            return
        # An earlier callback has played in the env since, so the step only takes its ticks.
        nothing = np.zeros(self.env.num_envs, bool)
        self.monitor.tracker.step(np.full(len(nothing), np.nan), nothing, nothing)
        self.monitor.cut_episodes()
        self._unclaimed = None

    def _step(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if self._unclaimed is not None or not self.monitor.started:
            self._forget_unclaimed()
            self.monitor.before_step()
        self._unclaimed, self._busy = object(), True  # If it fails, some envs may have taken it.
        result = step(*args, **options)
        self._unclaimed, self._busy = result[-1], False
        return result

    def _reset(self, reset: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        self._forget_unclaimed()
        self._busy = True
        result = reset(*args, **options)
        self._busy = False
        self.monitor.note_reset(None, result)
        return result

    def _forget_unclaimed(self) -> None:
        if self._unclaimed is not None:
            self.monitor.cut_episodes()
            self._unclaimed = None


class _Memory:
    """What outlasts one callback, as each call of `learn` may be given a new one."""

    def __init__(self, run: Run):
        self.follower: _Follower | None = None
        self.best = -math.inf
        if run.attempt and (run.folder.checkpoints / BEST).exists():
            earlier = read(run.path).evaluations.group_by("evaluation").values()
            self.best = max((_score(each.summary()) for each in earlier), default=self.best)


def _score(summary: Summary) -> float:
    return -math.inf if summary.mean is None or summary.invalid else summary.mean


# Weak keys would not help: a memory's tracker refers to its run.
_MEMORIES: dict[Run, _Memory] = {}


def _forget_closed_runs() -> None:
    for run in [run for run in list(_MEMORIES) if run.closed]:
        _MEMORIES.pop(run, None)


class RollbookCallback(BaseCallback):  # type: ignore[misc]
    """Records every episode and the logger's values. With `eval_env`, also keeps the best model.

    Given a path, it opens the run and closes it when `learn` returns. Given a `Run`, it leaves that
    open. `eval_every` counts env steps over all envs; by default it is a tenth of the training.
    """

    def __init__(
        self,
        run: RunOrPath,
        eval_env: Any = None,
        *,
        eval_every: int | None = None,
        eval_episodes: int = 10,
        columns: ColumnSpecs | None = None,
    ):
        super().__init__()
        if eval_every is not None and eval_env is None:
            raise InputError("eval_every cannot take effect without an eval_env")
        if eval_every is not None and eval_every < 1:
            raise InputError(f"eval_every must be at least 1, not {eval_every}")
        if eval_env is not None:
            check_counts(0, eval_episodes=eval_episodes)
        self._target, self._columns = run, parse_columns(columns)
        self._eval_env, self._eval_every, self._eval_episodes = eval_env, eval_every, eval_episodes

    def _on_training_start(self) -> None:
        model, env = self.model, self.training_env
        # MaskablePPO's `learn` has this argument, and its `predict` then needs the masks too.
        self._masked = bool(self.locals.get("use_masking"))
        if self._eval_env is not None:
            self._eval_env = self._checked_eval_env(self._eval_env)
        self.run = as_run(self._target, config_of(model, vars(model)))
        _forget_closed_runs()
        self._memory = _MEMORIES[self.run] = _MEMORIES.get(self.run) or _Memory(self.run)
        self._follower = None if self.run.tracks(env) else self._follow(env)
        self._every = self._eval_every or max(1, self.locals["total_timesteps"] // 10)
        self._last_due, self._evaluated = self.run.step, -1
        self._writer, outputs = _Writer(self.run), self.logger.output_formats
        # An interrupted `learn` leaves its writer behind.
        outputs[:] = [*(each for each in outputs if not isinstance(each, _Writer)), self._writer]

    def _follow(self, env: Any) -> _Follower:
        follower = self._memory.follower
        if follower is None or follower.env is not env:
            if follower is not None:
                follower.monitor.cut_episodes()
            follower = self._memory.follower = _Follower(self.run.track(env, self._columns))
            if self.locals["reset_num_timesteps"] or not self.model.num_timesteps:
                follower.monitor.note_reset(None, None)  # `learn` has made it already.
        return follower

    def _on_step(self) -> bool:
        if self._follower is not None:
            self._follower.claim(self.locals)
        due = self.run.step // self._every > self._last_due // self._every
        # The last steps are followed by an update, and then by the evaluation of its policy.
        last = self.model.num_timesteps >= self.locals["total_timesteps"]
        if self._eval_env is not None and due and not last:
            self._evaluate()
        return True

    def _on_training_end(self) -> None:
        # The last update's values are never dumped.
        self.run.log(dict(numbers_in(self.logger.name_to_value)))
        self.logger.output_formats.remove(self._writer)
        if self._eval_env is not None and self._evaluated != self.run.step:
            self._evaluate()
        if self.run is not self._target:
            self.run.close()
            _forget_closed_runs()

    def _evaluate(self) -> None:
        model, normaliser = self.model, self.model.get_vec_normalize_env()
        self._last_due = self._evaluated = self.run.step
        played = self.run.evaluate(
            _Policy(model, self._masked),
            self._eval_env,
            episodes=self._eval_episodes,
            mode="deterministic",
            columns=for_any_form(self._columns, "list", Column),
            normalise_like=self.training_env,
        )
        if -math.inf < (score := _score(played.summary())) >= self._memory.best:
            self._memory.best, folder = score, self.run.folder.checkpoints
            with replacing(folder / BEST) as file:
                model.save(file)
            if normaliser:
                normaliser.save(folder / BEST_NORMALISER)

    def _checked_eval_env(self, source: Any) -> Any:
        """Refuse now what would fail, or score wrongly, at the first evaluation."""
        training = self.training_env
        with preserved_global_rngs(), closing(open_envs(EnvConfig(source), None, 1)) as envs:
            built = list(envs.originals)
            shared = {id(layer) for env in built for layer in walk(env)}
            if any(id(layer) in shared for layer in walk_with_sub_envs(training)):
                raise InputError(
                    "eval_env is the training env; evaluating in it would disturb training"
                )
            ours, theirs = (sorted(e.observation_space.shape or ()) for e in (envs, training))
            if ours != theirs:  # In any order, since `predict` transposes images itself.
                raise InputError(
                    f"eval_env observes {envs.observation_space}, but the model takes "
                    f"{training.observation_space}; pass one wrapped like the training one"
                )
            actor = as_actor(_Policy(self.model, self._masked), None)
            with as_trained(actor, envs, Statistics.of(training, asked_for=True)):
                if self._masked and not any(map(_gives_masks, built)):
                    raise InputError(
                        "the model trains with action masks, so eval_env needs the method "
                        "action_masks() too; pass one wrapped like the training one"
                    )
            keeps = callable(source) and any(isinstance(env, VecEnv) for env in built)
            return source() if keeps else source


def _gives_masks(env: Any) -> bool:
    *_, core = walk(env)
    sub_envs = SubEnvs.of(core)
    return bool(
        mask_method(env) or (sub_envs and sub_envs.call_first(WrapperStack.of).masks_actions)
    )


class _Policy:
    def __init__(self, model: Any, masked: bool):
        self._model, self._masked = model, masked

    def initial_state(self, num_envs: int) -> None:
        return None

    def act(self, obs: Any, state: Any, *, starts: Any, rng: Any, action_mask: Any) -> Any:
        masks = {"action_masks": action_mask} if self._masked else {}
        return self._model.predict(obs, state, starts, deterministic=True, **masks)


class _Writer(KVWriter):  # type: ignore[misc]
    """Each dump of the logger ends an iteration."""

    def __init__(self, run: Run):
        self._run = run

    def write(self, key_values: dict[str, Any], key_excluded: Any, step: int = 0) -> None:
        self._run.log(dict(numbers_in(key_values)))
        self._run.mark_iteration()

    def close(self) -> None:
        """The run is not the logger's to close."""
