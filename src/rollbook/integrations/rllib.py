"""RLlib. Each EnvRunner ships its steps' scores and flags, and the driver's tracker counts them."""

import dataclasses
import json
import re
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from rollbook.envs.detect import vector_adapter
from rollbook.envs.hooks import Hooks
from rollbook.envs.identity import EnvIdentity, identify, mixture
from rollbook.envs.vector import Counts, VectorEnvAdapter
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Episodes
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.integrations.common import numbers_in
from rollbook.integrations.resuming import (
    KEY,
    TrainerState,
    goes_on_from,
    is_state_of,
    note_lost,
    reopen,
    trainer_state,
)
from rollbook.integrations.streams import Streams
from rollbook.runs.evaluations import weights_digest
from rollbook.runs.folder import PathLike
from rollbook.runs.run import Run

STEPS = "rollbook_steps"
DEPRECATED_VALUE = -1  # What RLlib keeps under the names of settings that it no longer has.
# Settings that say where the work runs, how it is watched, or what happens when a machine fails.
NOT_SETTINGS = re.compile(
    r"""
    .*(_timeout_s|_for_main_process|_session_args|_restarts(_s)?|_failures(_tolerance)?)
    | (num_[cg]pus|custom_resources|extra_python_environs|callbacks|evaluation|metrics|log)(_.*)?
    | (restart_failed|torch_compile|output|validate)(_.*)? | .*offline_eval.*
    | placement_strategy | local_gpu_idx | _fake_gpus | create_env_on_driver | render_env
    | custom_eval_function | stats_cls_lookup | keep_per_episode_custom_metrics
    | export_native_model_files | checkpoint_trainable_policies_only | _use_msgpack_checkpoints
    | class | _is_atari | _model_config | _per_module_overrides | _prior_exploration_config
    """,
    re.VERBOSE,
)


def callbacks(path: PathLike | None = None, *, resume: bool = False) -> type:
    """For `config.callbacks(...)`. With no path, the run is `rollbook/` in the trial's folder.

    An algorithm that has loaded one of the run's checkpoints always resumes it. With `resume=True`,
    a run that was stopped before its first checkpoint may also start again.
    """
    if isinstance(path, Run):
        raise InputError("RLlib copies its callbacks to other processes, so give a path, not a Run")
    options = {"path": path and Path(path).absolute(), "resume": resume}
    return type("RollbookCallback", (_Callback,), options)


def run_of(algorithm: Algorithm) -> Run:
    """The algorithm's run, which this opens if no training has. `algorithm.stop()` closes it."""
    return next(each.driver.run for each in algorithm.callbacks if isinstance(each, _Callback))


class Parcel(NamedTuple):
    """One runner's steps from one call of `sample`."""

    runner: str  # New at each restart.
    number: int
    worker: int
    reward: Reward
    steps: list[Any]  # Per env: [step, (score, terminated, over, start)]
    env: EnvIdentity | None = None  # RLlib's checkpoints hold parcels, and older ones have no env.
    weights: str | None = None  # A digest, in evaluations.


class _Sealed:
    """Keeps RLlib's metrics, which take every list and dict apart, out of a parcel."""

    def __init__(self, parcel: Parcel):
        self.parcel = parcel


class _Callback(RLlibCallback):  # type: ignore[misc]
    path: Path | None
    resume: bool | None = None  # None in older versions' checkpoints, which hold no state.

    # On each EnvRunner.

    def on_environment_created(self, *, env_runner: Any, env: Any, **_: Any) -> None:
        count = env_runner.config.num_envs_per_env_runner
        self._runner, self._sent = uuid.uuid4().hex, 0
        self._steps: list[list[Any]] = [[] for _ in range(count)]
        self._starts, self._between_lives = [True] * count, [False] * count
        self._teams = env_runner.config.is_multi_agent
        self._env = mixture(map(identify, env.envs if self._teams else [env]))
        self._adapter: VectorEnvAdapter | None = None
        self._counts: Counts | None = None
        if not self._teams and isinstance(env, gymnasium.vector.VectorEnv):
            self._adapter = adapter = vector_adapter(env)
            assert adapter is not None
            adapter.prepare_to_play()  # Rows are sent as they come, so none can end later.
            hooks = Hooks()
            hooks.add(env, "step", partial(self._env_steps, adapter))
            hooks.add(env, "reset", partial(self._env_resets, adapter))

    def _env_steps(self, adapter: VectorEnvAdapter, step: Callable[..., Any], actions: Any) -> Any:
        result = step(actions)
        self._counts = adapter.counts(adapter.unpack(result))
        return result

    def _env_resets(
        self, adapter: VectorEnvAdapter, reset: Callable[..., Any], **options: Any
    ) -> Any:
        mask = adapter.reset_mask((), options)
        result = reset(**options)
        adapter.after_reset(mask, result)
        return result

    def on_episode_start(self, *, env_index: int, **_: Any) -> None:
        self._starts[env_index] = not self._between_lives[env_index]

    def on_episode_step(self, *, episode: Any, env_index: int, **_: Any) -> None:
        # A team's rewards may reach an agent late, so its score is taken at the end.
        score, over = 0.0 if self._teams else episode.rewards.data[-1], episode.is_done
        starts, self._starts[env_index] = self._starts[env_index], False
        if (counts := self._counts) is not None:
            score, over = (
                counts.score[env_index],
                over and bool(counts.truncated[env_index] or counts.terminated[env_index]),
            )
            starts = starts and (counts.partial is None or not counts.partial[env_index])
            self._between_lives[env_index] = episode.is_done and not over
        self._steps[env_index].append([score, over and episode.is_terminated, over, starts])

    def on_episode_end(
        self, *, episode: Any, env_index: int, prev_episode_chunks: Any = None, **_: Any
    ) -> None:
        if self._teams:
            chunks = [*(prev_episode_chunks or ()), episode]
            self._steps[env_index][-1][0] = sum(chunk.get_return() for chunk in chunks)

    def on_sample_end(self, *, env_runner: Any, metrics_logger: Any, **_: Any) -> None:
        steps = [np.array(own, np.float64).reshape(-1, 4) for own in self._steps]
        reward = self._adapter.reward if self._adapter else "seen"
        weights = None
        if env_runner.config.in_evaluation and (module := env_runner.module) is not None:
            weights = weights_digest(module.get_state(inference_only=True))
        worker = env_runner.worker_index or 0
        parcel = Parcel(self._runner, self._sent, worker, reward, steps, self._env, weights)
        metrics_logger.log_value(STEPS, _Sealed(parcel), reduce="item_series")
        self._steps, self._sent = [[] for _ in steps], self._sent + 1

    # On the driver.

    def on_algorithm_init(self, *, algorithm: Algorithm, **_: Any) -> None:
        if not algorithm.config.enable_env_runner_and_connector_v2:
            raise InputError("RLlib's old API stack is not supported")
        self.driver = _Driver(algorithm, self.path, self.resume)

    def on_train_result(self, *, result: dict[str, Any], **_: Any) -> None:
        self.driver.end_iteration(result)

    def on_evaluate_end(self, *, evaluation_metrics: Mapping[str, Any], **_: Any) -> None:
        self.driver.end_evaluation(evaluation_metrics)


class _Driver:
    """Opens the run only when training begins, so that loading a checkpoint to act changes none."""

    def __init__(self, algorithm: Algorithm, path: Path | None, resume: bool | None):
        self._algorithm, self._path, self._resume = algorithm, path, resume
        self._run: Run | None = None
        self._loaded, self._state = False, cast(TrainerState | None, None)
        self._received: dict[str, int] = {}
        self._evaluations: list[Callable[[Run], object]] = []
        self._sampled = 0
        self._label: Reward = "seen"
        hooks = Hooks()
        for name in ("step", "get_state", "set_state", "cleanup"):
            hooks.add(algorithm, name, getattr(self, f"_{name}"))

    @property
    def run(self) -> Run:
        if self._run is None:
            self._run = run = self._open(_settings_of(self._algorithm))
            self._training: Streams | None = None
            self._runners: dict[int, str] = {}
            buffer = self._algorithm.local_replay_buffer
            if goes_on_from(run, self._state) and buffer is not None and not len(buffer):
                note_lost(run, "the replay buffer")
            if self._state is None and run.step not in (0, self._sampled):
                run.add_note(
                    f"At step {run.step:,}, training went on from a checkpoint of step "
                    f"{self._sampled:,}, which did not hold the run's state."
                )
            self._record_evaluations()
        return self._run

    def _open(self, settings: Mapping[str, object]) -> Run:
        path, state = self._path or _trial_folder(self._algorithm) / "rollbook", self._state
        # In Tune's workers, the running script is Ray's own.
        options: dict[str, Any] = (
            {"code": [type(self._algorithm)]} if self._algorithm._storage else {}
        )
        if self._loaded and not is_state_of(path, state):
            # Population based training gives a trial the checkpoint of another.
            if self._path is None or self._resume is None:
                return Run(path, settings, resume=True, **options)
        elif self._loaded or (self._path is None and self._algorithm._storage):
            return Run(path, settings, resume=state["run"] if state else "restart", **options)
        return reopen(path, settings, None) if self._resume else Run(path, settings, **options)

    def _step(self, step: Callable[[], Any]) -> Any:
        self.run.unfinished = True  # It stays so if the iteration raises.
        result = step()
        self.run.unfinished = False
        return result

    def _get_state(self, get_state: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        state = get_state(*arguments, **options)
        if not (arguments or options.get("components")):
            is_open = self._run is not None and not self._run.closed
            state[KEY] = json.dumps(self._taken(saved=True) if is_open else self._state)
        return state

    def _taken(self, *, saved: bool) -> TrainerState:
        return trainer_state(self.run, saved=saved, received=dict(self._received))

    def _set_state(self, set_state: Callable[[Any], None], state: Mapping[str, Any]) -> None:
        set_state(state)
        self._sampled = _sampled(self._algorithm)
        if "training_iteration" not in state:  # Only a part, such as the weights.
            return
        self._loaded, self._state = True, json.loads(state.get(KEY, "null"))
        self._evaluations.clear()
        # The checkpoint's metrics hold parcels that have been counted.
        self._received = (self._state["received"] if self._state else {}) | self._received
        if (run := self._run) is not None:
            # The next iteration goes back to the checkpoint, or on from here if that is another's.
            if run.closed or is_state_of(run.path, self._state):
                run.close()
                self._run = None
            else:
                goes_on_from(run, self._state)

    def _cleanup(self, cleanup: Callable[[], None]) -> None:
        try:
            if self._run is not None:
                self._run.close()
        finally:
            cleanup()

    def end_iteration(self, result: dict[str, Any]) -> None:
        self._count_training(result.get("env_runners", {}).pop(STEPS, []))
        result.get("evaluation", {}).get("env_runners", {}).pop(STEPS, None)
        self._sampled = _sampled(self._algorithm)
        self._record_evaluations()
        self.run.log(dict(numbers_in(result.get("learners", {}), "learners/")))
        result["rollbook"] = self.run.end_iteration().to_dict()
        self._state = self._taken(saved=False)  # For a checkpoint after the run's close.

    def end_evaluation(self, metrics: Mapping[str, Any]) -> None:
        algorithm = self._algorithm
        parcels = self._new(metrics.get("env_runners", {}).get(STEPS, []))
        if not parcels:
            return
        self._received |= {parcel.runner: parcel.number + 1 for parcel in parcels}
        streams = Streams(Tracker(_width(algorithm.config.evaluation_num_env_runners, parcels[0])))
        _feed(streams, parcels)
        played = streams.tracker.drain()
        whole = Episodes(played.rows, played.excluded.where(reason="invalid").rows)
        self._evaluations.append(
            partial(
                Run.add_evaluation,
                episodes=whole.with_context(shaped=_label(parcels) == "shaped"),
                mode="stochastic" if algorithm.evaluation_config.explore else "deterministic",
                env=parcels[0].env,
                policy="@".join(filter(None, [type(algorithm).__name__, parcels[0].weights])),
            )
        )
        # Within `train`, an evaluation comes before the steps that it follows have been counted.
        if _sampled(algorithm) == self._sampled and (self._run is not None or not self._loaded):
            self._record_evaluations()

    def _record_evaluations(self) -> None:
        while self._evaluations:
            self._evaluations.pop(0)(self.run)

    def _new(self, found: Any) -> list[Parcel]:
        """Each parcel once, in the order of sending. RLlib unwraps a list of one."""
        sealed = found if isinstance(found, list) else [found]
        parcels = {each.parcel[:2]: each.parcel for each in sealed if isinstance(each, _Sealed)}
        received = self._received
        new = [each for each in parcels.values() if each.number >= received.get(each.runner, 0)]
        new = [each for each in new if each.env]
        return sorted(new, key=lambda each: (each.runner not in received, each.number))

    def _count_training(self, found: Any) -> None:
        rounds: list[dict[int, Parcel]] = []
        for parcel in self._new(found):
            if not rounds or parcel.worker in rounds[-1]:
                rounds.append({})
            rounds[-1][parcel.worker] = parcel
        for parcels in (list(each.values()) for each in rounds):
            if self._label != "shaped":
                self._label = _label(parcels)
            if self._training is None:
                width = _width(self._algorithm.config.num_env_runners, parcels[0])
                self._training = Streams(self.run.tracker(width, reward=lambda: self._label))
            for parcel in parcels:
                self.run.add_env(parcel.env)
                restarted = self._runners.setdefault(parcel.worker, parcel.runner) != parcel.runner
                if restarted or parcel.number > self._received.get(parcel.runner, 0):
                    envs = np.arange(self._training.tracker.num_envs)
                    self._training.lose(envs // len(parcel.steps) == max(0, parcel.worker - 1))
                self._runners[parcel.worker] = parcel.runner
                self._received[parcel.runner] = parcel.number + 1
            _feed(self._training, parcels)


def _settings_of(algorithm: Algorithm) -> dict[str, object]:
    config = algorithm.config
    settings = {
        name.lstrip("_"): value
        for name, value in config.to_dict().items()
        if not NOT_SETTINGS.fullmatch(name)
        and not (isinstance(value, int) and value == DEPRECATED_VALUE)
    }
    settings["model_config"] = dataclasses.asdict(DefaultModelConfig()) | config.model_config
    return {"algorithm": type(algorithm).__name__, "library": "rllib", **settings}


def _trial_folder(algorithm: Algorithm) -> Path:
    """Under Tune, `logdir` is a scratch folder, and only the storage lasts."""
    storage = algorithm._storage
    is_local = storage is not None and storage.storage_filesystem.type_name == "local"
    return Path(storage.trial_fs_path if is_local else algorithm.logdir)


def _label(parcels: list[Parcel]) -> Reward:
    return "shaped" if any(each.reward == "shaped" for each in parcels) else parcels[0].reward


def _sampled(algorithm: Any) -> int:
    return int(algorithm.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0))


def _width(runners: int, parcel: Parcel) -> int:
    return max(1, runners) * len(parcel.steps)


def _feed(streams: Streams, parcels: list[Parcel]) -> None:
    """Side by side, so that runners interleave by time, then env."""
    by_env: list[list[Any]] = [[] for _ in range(streams.tracker.num_envs)]
    for parcel in parcels:
        for env, steps in enumerate(parcel.steps, max(0, parcel.worker - 1) * len(parcel.steps)):
            by_env[env].append(steps)
    counts = np.array([sum(map(len, own)) for own in by_env])
    block = np.zeros((4, counts.max(), len(by_env)))
    for env, own in enumerate(by_env):
        if own:
            block[:, : counts[env], env] = np.concatenate(own).T
    if counts.any():
        terminated, over, starts = block[1:].astype(bool)
        streams.feed(block[0], terminated, over, starts, np.arange(counts.max())[:, None] < counts)
