"""Stable-Baselines3 and SBX."""

import copy
import math
from contextlib import closing
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from rollbook.envs.adapters.sb3 import VecEnv
from rollbook.envs.config import EnvConfig
from rollbook.envs.make import open_envs
from rollbook.envs.monitor import EpisodeMonitor
from rollbook.envs.normalisers import normalisers_in
from rollbook.envs.track import watcher_of
from rollbook.envs.wrappers import walk
from rollbook.episodes.columns import ColumnSpecs
from rollbook.episodes.summary import Summary
from rollbook.errors import InputError
from rollbook.integrations.common import RunOrPath, as_run, config_of, numbers_in
from rollbook.rollouts.arguments import check_counts
from rollbook.runs.folder import replacing
from rollbook.runs.reading import read
from rollbook.runs.run import Run

BEST, BEST_NORMALISER = "best_model.zip", "best_vecnormalize.pkl"


class _Memory:
    """What outlasts one callback, as each call of `learn` may be given a new one."""

    def __init__(self, run: Run):
        self.watcher: EpisodeMonitor | None = None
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
        self._target, self._columns = run, columns
        self._eval_env, self._eval_every, self._eval_episodes = eval_env, eval_every, eval_episodes

    def _on_training_start(self) -> None:
        model, env = self.model, self.training_env
        if self._eval_env is not None:
            self._eval_env = _checked_eval_env(self._eval_env, env)
        self.run = as_run(self._target, config_of(model, vars(model)))
        _forget_closed_runs()
        self._memory = _MEMORIES[self.run] = _MEMORIES.get(self.run) or _Memory(self.run)
        self._watcher = None if self.run.tracks(env) else self._follow(env)
        self._every = self._eval_every or max(1, self.locals["total_timesteps"] // 10)
        self._evaluated = self.run.step
        self._writer, outputs = _Writer(self.run), self.logger.output_formats
        # An interrupted `learn` leaves its writer behind.
        outputs[:] = [*(each for each in outputs if not isinstance(each, _Writer)), self._writer]

    def _follow(self, env: Any) -> EpisodeMonitor:
        """What counts this env's steps, brought up to date with what `learn` has done."""
        watcher = self._memory.watcher
        if watcher is None or watcher.adapter.env is not env:
            if watcher is not None:
                watcher.cut_episodes()
            watcher = self._memory.watcher = watcher_of(self.run.track(env, self._columns))
        if self.locals["reset_num_timesteps"] or not self.model.num_timesteps:
            watcher.note_reset(None, None)
        else:
            watcher.catch_up()
        return watcher

    def _on_step(self) -> bool:
        if self._watcher is not None:
            step = self.locals
            result = step["new_obs"], step["rewards"], step["dones"], step["infos"]
            self._watcher.note_step(result, step["actions"])
        every = self._every
        if self._eval_env is not None and self.run.step // every > self._evaluated // every:
            self._evaluate()
        return True

    def _on_training_end(self) -> None:
        # The last update's values are never dumped.
        self.run.log(dict(numbers_in(self.logger.name_to_value)))
        self.logger.output_formats.remove(self._writer)
        if self._eval_env is not None:
            self._evaluate()
        if self.run is not self._target:
            self.run.close()
            _forget_closed_runs()

    def _evaluate(self) -> None:
        model, env, self._evaluated = self.model, self._eval_env, self.run.step
        normaliser = model.get_vec_normalize_env()
        policy = _Policy(model, normaliser)
        if VecEnv.accepts(env) and (own := unwrap_vec_normalize(env)) and normaliser:
            # That env normalises for itself, so it gets frozen copies of training's statistics.
            own.training, policy = False, _Policy(model, None)
            if own.norm_obs:
                own.obs_rms = copy.deepcopy(normaliser.obs_rms)
        played = self.run.evaluate(policy, env, episodes=self._eval_episodes, mode="deterministic")
        if -math.inf < (score := _score(played.summary())) >= self._memory.best:
            self._memory.best, folder = score, self.run.folder.checkpoints
            with replacing(folder / BEST) as file:
                model.save(file)
            if normaliser:
                normaliser.save(folder / BEST_NORMALISER)


def _checked_eval_env(source: Any, training_env: Any) -> Any:
    """Refuse now what would fail, or score wrongly, at the first evaluation."""
    with closing(open_envs(EnvConfig(source), None, 1)) as envs:
        built = list(envs.originals)
        if any(layer is training_env for env in built for layer in walk(env)):
            raise InputError(
                "eval_env is the training env; evaluating in it would disturb training"
            )
        ours, theirs = (sorted(each.observation_space.shape or ()) for each in (envs, training_env))
        if ours != theirs:  # In any order, since `predict` transposes images itself.
            raise InputError(
                f"eval_env observes {envs.observation_space}, but the model takes "
                f"{training_env.observation_space}; pass one wrapped like the training one"
            )
        wrappers = [each for each in normalisers_in(training_env) if not VecEnv.accepts(each)]
        if wrappers and not (callable(source) and any(map(normalisers_in, built))):
            raise InputError(
                f"training uses {type(wrappers[0]).__name__}, so eval_env must be a function that "
                "makes an env with that wrapper"
            )
    return source() if callable(source) and any(map(VecEnv.accepts, built)) else source


class _Policy:
    def __init__(self, model: Any, normaliser: Any):
        self._model, self._normaliser = model, normaliser

    def initial_state(self, num_envs: int) -> None:
        return None

    def act(self, obs: Any, state: Any, *, starts: Any, rng: Any, action_mask: Any) -> Any:
        obs = self._normaliser.normalize_obs(obs) if self._normaliser else obs
        return self._model.predict(obs, state, starts, deterministic=True)


class _Writer(KVWriter):  # type: ignore[misc]
    """Each dump of the logger ends an iteration."""

    def __init__(self, run: Run):
        self._run = run

    def write(self, key_values: dict[str, Any], key_excluded: Any, step: int = 0) -> None:
        self._run.log(dict(numbers_in(key_values)))
        self._run.mark_iteration()

    def close(self) -> None:
        """The run is not the logger's to close."""
