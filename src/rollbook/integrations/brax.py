"""Brax's own PPO and SAC."""

import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import Wrapper
from brax.envs.wrappers import training
from jax.experimental import io_callback

from rollbook.envs.adapters.brax import AUTORESET, REPLACED, State, endings, is_known, reward_label
from rollbook.envs.functional import read_traced
from rollbook.envs.hooks import Hooks
from rollbook.envs.identity import identify
from rollbook.envs.tracing import Env
from rollbook.envs.wrappers import walk
from rollbook.episodes.columns import Column, ColumnSpecs, StepView, keyed_by_name, parse_columns
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError, RunExistsError
from rollbook.integrations.common import BUDGET, RunOrPath, numbers_in
from rollbook.integrations.resuming import (
    TrainerState,
    is_state_of,
    note_lost,
    reopen,
    trainer_state,
)
from rollbook.runs.folder import PathLike, RunFolder, replacing
from rollbook.runs.read import read
from rollbook.runs.run import Run

STARTED = "rollbook_started"
DEVICE_AXIS = "i"  # The name under which both trainers map over devices.
TRAINERS = "brax.training.agents."
STATE = "rollbook.json"  # In each checkpoint's folder, written once the checkpoint is whole.
SAVE_PATHS = "save_checkpoint_path", "checkpoint_logdir"  # PPO's and SAC's.
# Arguments that say where a training runs and how it is watched. The envs name themselves.
NOT_SETTINGS = {
    *("environment", "eval_env", "num_timesteps", "wrap_env_fn", "progress_fn", "policy_params_fn"),
    *("max_devices_per_host", "use_pmap_on_reset", "num_eval_envs", "deterministic_eval"),
    *("run_evals", "log_training_metrics", "training_metrics_steps", "restore_params"),
    *("restore_checkpoint_path", *SAVE_PATHS),
}

Progress = Callable[[int, Mapping[str, Any]], None]
Result = TypeVar("Result")


def hooks(
    run: RunOrPath,
    wrap_env_fn: Callable[..., Env] = training.wrap,
    progress_fn: Progress | None = None,
    *,
    columns: ColumnSpecs | None = None,
) -> dict[str, Any]:
    """Keywords for one call of `ppo.train` or `sac.train`. Pass your own functions here instead."""

    def open_run(env: Mapping[str, object]) -> tuple[Run, int]:
        settings = {**_settings_of(*_calling_trainer()), **env}
        budget = settings.get(BUDGET, 0)
        if not isinstance(run, Run):
            return Run(run, settings), budget
        if run.step and budget:  # The user has resumed it, and asks for the remaining steps.
            settings[BUDGET] += run.step * settings["action_repeat"]
            settings["pretrained"] = False
        run.add_config(settings)
        return run, budget

    return _Hooks(open_run, wrap_env_fn, progress_fn, columns).keywords()


def resumable(
    train: Callable[..., Result], path: PathLike, *, columns: ColumnSpecs | None = None
) -> Callable[..., Result]:
    """`ppo.train` or `sac.train`, recorded in `path`, and going on from its last checkpoint there.

    Call it with the same arguments each time. It closes the run.
    """

    def call(*arguments: Any, **keywords: Any) -> Result:
        bound = inspect.signature(train).bind(*arguments, **keywords)
        bound.apply_defaults()
        given, trainer = dict(bound.arguments), inspect.unwrap(getattr(train, "func", train))
        (save_path,) = given.keys() & SAVE_PATHS
        root = Path(given[save_path] or RunFolder(path).checkpoints).absolute()
        checkpoint, state = _last_checkpoint(root, path, given["num_timesteps"])
        settings = _settings_of(trainer.__module__, given)
        settings |= _env_settings(given["environment"], given)
        with reopen(path, settings, state) as run, closing(Hooks()) as patches:
            done, folder = state["steps"] if state else 0, root / f"attempt-{run.attempt}"

            def progress(steps: int, metrics: Mapping[str, Any]) -> None:
                if (saved := folder / f"{steps:012d}").exists():
                    with replacing(saved / STATE) as file:
                        file.write(json.dumps(trainer_state(run, steps=done + steps)).encode())
                given["progress_fn"](done + steps, metrics)

            changes: dict[str, object] = {save_path: str(folder)}
            if state:
                changes |= _the_rest(given, done) | {"restore_checkpoint_path": str(checkpoint)}
                lost = ["the optimisers' state"]
                if "max_replay_size" in given:
                    lost += ["the critics", "the temperature", "the replay buffer"]
                    changes["restore_checkpoint_path"] = None
                    module = sys.modules[trainer.__module__]
                    weights = module.checkpoint.load(str(checkpoint))
                    patches.add(module, "_init_training_state", partial(_restored_sac, weights))
                note_lost(run, *lost)
            wrap = given["wrap_env_fn"] or training.wrap
            own = _Hooks(lambda _: (run, 0), wrap, progress, columns, resumed=bool(state))
            return train(**given | changes | own.keywords())

    return call


def _restored_sac(weights: Sequence[object], init: Callable[..., Any], **options: Any) -> object:
    """SAC's own `restore_checkpoint_path` fails, as it does not copy the weights to the devices."""
    devices = jax.local_devices()[: options["local_devices_to_use"]]
    normaliser, policy = jax.device_put_replicated(tuple(weights[:2]), devices)
    return init(**options).replace(normalizer_params=normaliser, policy_params=policy)


def _last_checkpoint(
    root: Path, path: PathLike, budget: int
) -> tuple[Path | None, TrainerState | None]:
    """The newest whole checkpoint of the run that leaves steps to take."""
    files = sorted(root.glob(f"attempt-*/*/{STATE}"), key=_attempt_and_step, reverse=True)
    for file in files:
        if not is_state_of(path, state := json.loads(file.read_text())):
            continue
        if state["steps"] < budget:
            return file.parent, state
        if read(path).status == "finished":
            raise RunExistsError(
                f"{path} has finished its {state['steps']:,} steps; ask for more, or load the "
                f"weights from {file.parent}"
            )
    return None, None


def _attempt_and_step(file: Path) -> tuple[int, int]:
    return int(file.parent.parent.name.removeprefix("attempt-")), int(file.parent.name)


def _the_rest(given: Mapping[str, Any], done: int) -> dict[str, Any]:
    """The arguments that take the remaining steps, with as many between evaluations as before."""
    budget, epochs = given["num_timesteps"], max(given["num_evals"] - 1, 1)
    rest = {"num_timesteps": budget - done}
    if given["num_evals"] > 1:
        rest["num_evals"] = 1 + max(1, round(epochs * (budget - done) / budget))
    if "restore_params" in given:
        rest |= {"restore_params": None, "restore_value_fn": True}
    if "max_replay_size" in given:  # SAC fills its buffer again first, and insists on steps for it.
        filling = (given["min_replay_size"] + given["num_envs"]) * given["action_repeat"]
        rest["num_timesteps"] = max(budget - done, filling)
        rest["max_replay_size"] = given["max_replay_size"] or budget
    return rest


def _calling_trainer() -> tuple[str, dict[str, Any]]:
    """The module and the arguments of the `train` that is running. Brax shows them nowhere else."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "train" and module.startswith(TRAINERS):
            found = inspect.getargvalues(frame)
            return module, {name: found.locals[name] for name in found.args}
        frame = frame.f_back
    return "", {}


def _settings_of(module: str, given: Mapping[str, Any]) -> dict[str, Any]:
    if not given:
        return {}
    settings = {name: value for name, value in given.items() if name not in NOT_SETTINGS}
    if "max_replay_size" in given:
        settings["max_replay_size"] = given["max_replay_size"] or given["num_timesteps"]
    if not given.get("num_resets_per_eval"):  # Only then does it leave the training alone.
        settings.pop("num_evals", None)
    restored = given.get("restore_checkpoint_path"), given.get("restore_params")
    settings["pretrained"] = any(each is not None for each in restored)
    algorithm = module.removeprefix(TRAINERS).partition(".")[0].upper()
    return {"algorithm": algorithm, "library": "brax", BUDGET: given["num_timesteps"], **settings}


def _env_settings(env: Env, options: Mapping[str, Any]) -> dict[str, Any]:
    limits = {name: options[name] for name in ("episode_length", "action_repeat")}
    return {"env": type(env.unwrapped).__name__, **limits}


class _Hooks:
    """`open_run` gets the env's settings, and returns the run and the steps that it is to take."""

    def __init__(
        self,
        open_run: Callable[[Mapping[str, object]], tuple[Run, int]],
        wrap_env_fn: Callable[..., Env],
        progress_fn: Progress | None,
        columns: ColumnSpecs | None,
        resumed: bool = False,
    ):
        self._open_run, self._wrap_env_fn, self._progress_fn = open_run, wrap_env_fn, progress_fn
        self._columns, self._resumed = parse_columns(columns), resumed
        self._run: Run | None = None

    def keywords(self) -> dict[str, Any]:
        return {"wrap_env_fn": self._wrap, "progress_fn": self._progress}

    def _wrap(self, env: Env, **options: Any) -> Env:
        if doubled := {type(each).__name__ for each in walk(env) if is_known(each, *REPLACED)}:
            raise InputError(
                f"the env is already wrapped in {', '.join(sorted(doubled))}, and wrapping it "
                "again halves episodes and scores; use envs.get_environment, not envs.create"
            )
        wrapped = self._wrap_env_fn(env, **options)
        if self._run:  # The trainers wrap the training env first, and then the one for evaluation.
            return wrapped
        repeat = options["action_repeat"]
        if repeat > 1 and any(each.reduce != "last" for each in self._columns.values()):
            raise InputError("under Brax's action_repeat, a column can only use the reducer 'last'")
        run, budget = self._open_run(_env_settings(env, options))
        run.add_env(identify(wrapped))
        # Brax tells no hook that it has ended, but it never returns short of its budget.
        self._run, run.unfinished = run, budget > 0
        end = run.step + budget / repeat / jax.process_count()
        # An autoreset wrapper overwrites an episode's last observation, and Playground's can also
        # erase its info and `truncation`. So steps are recorded just beneath it.
        for layer in walk(wrapped):
            if is_known(layer, *AUTORESET):
                layer.env = _Recorder(layer.env, run, self._columns, end)
                return wrapped
        return _Recorder(wrapped, run, self._columns, end)

    def _progress(self, steps: int, metrics: Mapping[str, Any]) -> None:
        if self._run is None:
            raise InputError("Rollbook records Brax through wrap_env_fn, so it needs wrap_env=True")
        if steps or not self._resumed:  # The checkpoint's weights have been reported already.
            self._run.log(dict(numbers_in(metrics, "brax/")))
            self._run.mark_iteration()
        if self._progress_fn:
            self._progress_fn(steps, metrics)


class _Recorder(Wrapper):  # type: ignore[misc]
    def __init__(self, env: Env, run: Run, columns: Mapping[str, Column], end: float):
        super().__init__(env)
        self._run, self._columns, self._end = run, columns, end
        self._reward: Reward | None = None
        self._trackers: dict[int, Tracker] = {}
        self._playing: dict[int, Array] = {}

    def reset(self, rng: jax.Array) -> State:
        state = self.env.reset(rng)
        return state.replace(info={**state.info, STARTED: jnp.zeros(state.done.shape, bool)})

    def step(self, state: State, action: jax.Array) -> State:
        info = dict(state.info)
        started = info.pop(STARTED)
        state = state.replace(info=info)
        self._reward = self._reward or reward_label(self.env, state)
        state = self.env.step(state, action)
        flags = endings(state)
        view = StepView(state.obs, action, state.reward, *flags, {**state.info, **state.metrics})
        values = {
            name: read_traced(name, column, view, started.shape)
            for name, column in self._columns.items()
        }
        # One array costs one transfer. Each call needs the last one's result, which orders them.
        device = jnp.full(started.shape, jax.lax.axis_index(DEVICE_AXIS))
        row = jnp.stack([state.reward, *flags, started, device])
        started = io_callback(self._count, started, row, values)
        return state.replace(info={**state.info, STARTED: started})

    def _count(self, row: jax.Array, values: Mapping[str, jax.Array]) -> Array:
        rewards, terminated, truncated, started, devices = np.asarray(row)
        if (tracker := self._trackers.get(device := int(devices[0]))) is None:
            assert self._reward
            tracker = self._trackers[device] = self._run.tracker(
                len(rewards), columns=keyed_by_name(self._columns), reward=self._reward
            )
        elif (cut := self._playing[device] & (started == 0)).any():
            tracker.reset(cut)
        tracker.step(rewards, terminated > 0, truncated > 0, jax.tree.map(np.asarray, values))
        self._playing[device] = terminated + truncated == 0
        if self._run.step >= self._end:
            self._run.unfinished = False
        return np.ones(len(rewards), bool)
