"""RLlib. Each EnvRunner ships its steps' scores and flags, and the driver's tracker counts them."""

import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from ray.rllib.callbacks.callbacks import RLlibCallback

from rollbook.envs.detect import vector_adapter
from rollbook.envs.hooks import Hooks
from rollbook.envs.vector import Counts, VectorEnvAdapter
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Episodes
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.integrations.common import config_of, numbers_in
from rollbook.integrations.streams import Streams
from rollbook.runs.folder import PathLike
from rollbook.runs.run import Run

KEY = "rollbook_steps"


def callbacks(path: PathLike | None = None) -> type:
    """For `config.callbacks(...)`. With no path, the run is `rollbook/` in the trial's folder."""
    if isinstance(path, Run):
        raise InputError("RLlib copies its callbacks to other processes, so give a path, not a Run")
    return type("RollbookCallback", (_Callback,), {"path": path and Path(path).absolute()})


def run_of(algorithm: Any) -> Run:
    """The algorithm's run, to log to or to close. It closes by itself when Python exits."""
    return next(each.run for each in algorithm.callbacks if isinstance(each, _Callback))


class Parcel(NamedTuple):
    """One runner's steps from one call of `sample`."""

    runner: str  # New at each restart.
    number: int
    worker: int
    reward: Reward
    steps: list[Any]  # Per env: [step, (score, terminated, over, start)]


class _Sealed:
    """Keeps RLlib's metrics, which take every list and dict apart, out of a parcel."""

    def __init__(self, parcel: Parcel):
        self.parcel = parcel


class _Callback(RLlibCallback):  # type: ignore[misc]
    path: Path | None

    # On each EnvRunner.

    def on_environment_created(self, *, env_runner: Any, env: Any, **_: Any) -> None:
        count = env_runner.config.num_envs_per_env_runner
        self._runner, self._sent = uuid.uuid4().hex, 0
        self._steps: list[list[Any]] = [[] for _ in range(count)]
        self._starts, self._between_lives = [True] * count, [False] * count
        self._teams = env_runner.config.is_multi_agent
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
        parcel = Parcel(self._runner, self._sent, env_runner.worker_index or 0, reward, steps)
        metrics_logger.log_value(KEY, _Sealed(parcel), reduce="item_series")
        self._steps, self._sent = [[] for _ in steps], self._sent + 1

    # On the driver.

    def on_algorithm_init(self, *, algorithm: Any, **_: Any) -> None:
        config = algorithm.config
        if not config.enable_env_runner_and_connector_v2:
            raise InputError("RLlib's old API stack is not supported")
        about = config_of(algorithm, config.to_dict())
        self.run = Run(self.path or Path(algorithm.logdir, "rollbook"), about)
        self._training: Streams | None = None
        self._received: dict[str, int] = {}
        self._runners: dict[int, str] = {}
        self._evaluations: list[tuple[Episodes, str]] = []
        self._sampled = 0
        self._label: Reward = "seen"

    def on_train_result(self, *, algorithm: Any, result: dict[str, Any], **_: Any) -> None:
        self._count_training(algorithm.config, result.get("env_runners", {}).pop(KEY, []))
        result.get("evaluation", {}).get("env_runners", {}).pop(KEY, None)
        self._sampled = _sampled(algorithm)
        self._record_evaluations()
        self.run.log(dict(numbers_in(result.get("learners", {}), "learners/")))
        result["rollbook"] = self.run.end_iteration().to_dict()

    def on_evaluate_end(
        self, *, algorithm: Any, evaluation_metrics: Mapping[str, Any], **_: Any
    ) -> None:
        parcels = self._new(evaluation_metrics.get("env_runners", {}).get(KEY, []))
        if not parcels:
            return
        self._received |= {parcel.runner: parcel.number + 1 for parcel in parcels}
        config = algorithm.evaluation_config
        streams = Streams(Tracker(_width(algorithm.config.evaluation_num_env_runners, parcels[0])))
        _feed(streams, parcels)
        played = streams.tracker.drain()
        whole = Episodes(played.rows, played.excluded.where(reason="invalid").rows)
        mode = "stochastic" if config.explore else "deterministic"
        self._evaluations.append((whole.with_context(shaped=_label(parcels) == "shaped"), mode))
        # Within `train`, an evaluation comes before the steps that it follows have been counted.
        if _sampled(algorithm) == self._sampled:
            self._record_evaluations()

    def on_checkpoint_loaded(self, *, algorithm: Any, **_: Any) -> None:
        self._sampled = _sampled(algorithm)

    def _record_evaluations(self) -> None:
        while self._evaluations:
            self.run.add_evaluation(*self._evaluations.pop(0))

    def _new(self, found: Any) -> list[Parcel]:
        """Each parcel once, in the order of sending. RLlib unwraps a list of one."""
        sealed = found if isinstance(found, list) else [found]
        parcels = {each.parcel[:2]: each.parcel for each in sealed if isinstance(each, _Sealed)}
        received = self._received
        new = [each for each in parcels.values() if each.number >= received.get(each.runner, 0)]
        return sorted(new, key=lambda each: (each.runner not in received, each.number))

    def _count_training(self, config: Any, found: Any) -> None:
        rounds: list[dict[int, Parcel]] = []
        for parcel in self._new(found):
            if not rounds or parcel.worker in rounds[-1]:
                rounds.append({})
            rounds[-1][parcel.worker] = parcel
        for parcels in (list(each.values()) for each in rounds):
            if self._label != "shaped":
                self._label = _label(parcels)
            if self._training is None:
                width = _width(config.num_env_runners, parcels[0])
                self._training = Streams(self.run.tracker(width, reward=lambda: self._label))
            for parcel in parcels:
                restarted = self._runners.setdefault(parcel.worker, parcel.runner) != parcel.runner
                if restarted or parcel.number > self._received.get(parcel.runner, 0):
                    envs = np.arange(self._training.tracker.num_envs)
                    self._training.lose(envs // len(parcel.steps) == max(0, parcel.worker - 1))
                self._runners[parcel.worker] = parcel.runner
                self._received[parcel.runner] = parcel.number + 1
            _feed(self._training, parcels)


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
