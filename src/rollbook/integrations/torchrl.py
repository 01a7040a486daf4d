"""TorchRL's collectors."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from rollbook.envs.proxy import Proxy
from rollbook.envs.wrappers import is_instance
from rollbook.episodes.devices import to_host
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.integrations.resuming import KEY, goes_on_from, reopen, trainer_state
from rollbook.integrations.streams import Streams
from rollbook.integrations.torchrl_rewards import ScoreSource
from rollbook.integrations.torchrl_settings import describe
from rollbook.runs.folder import PathLike
from rollbook.runs.run import Run

__all__ = ["Run", "recorded", "resumed"]  # All in one line of the user's script.

FREE = -1
ASYNC_COLLECTORS = "MultiAsyncCollector", "MultiaSyncDataCollector"


def resumed(
    path: PathLike, state: Mapping[str, Any] | None, config: object = None, **options: Any
) -> Run:
    """The run as it was at a recorded collector's `state_dict()`. `options` are `Run`'s."""
    return reopen(path, config, state.get(KEY) if state else None, **options)


def recorded(collector: Any, run: Run) -> Any:
    """The same collector. Each batch that it yields is counted, and ends an iteration.

    The run gets its settings and envs, and its `state_dict()` holds the run's state.
    """
    if getattr(collector, "replay_buffer", None) is not None:
        raise InputError("a collector that fills a replay buffer itself yields no batches to count")
    settings, envs = describe(collector)
    run.add_config(settings)
    for env in envs:
        run.add_env(env)
    return _Collector(collector, run)


class _Collector(Proxy):
    __slots__ = ("_counter", "_run")

    def __init__(self, collector: Any, run: Run):
        super().__init__(collector)
        self._counter, self._run = _Counter(collector, run), run

    def __iter__(self) -> Iterator[Any]:
        next_batch = partial(next, iter(self._inner), None)
        while (batch := self._counter.collect(next_batch)) is not None:
            yield batch

    def next(self) -> Any:
        return self._counter.collect(self._inner.next)

    def state_dict(self) -> Any:
        state = self._inner.state_dict()
        if not self._run.closed:
            state[KEY] = trainer_state(self._run)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], **options: Any) -> None:
        self._inner.load_state_dict(state_dict, **options)
        goes_on_from(self._run, state_dict.get(KEY))


class _Counter:
    """Follows trajectories by their ids, which hold across batches whatever their layout."""

    def __init__(self, collector: Any, run: Run):
        self._run = run
        self._streams: Streams | None = None
        self._workers = getattr(collector, "num_workers", 1)
        is_async = is_instance(collector, "torchrl", *ASYNC_COLLECTORS)
        self._one_at_a_time = is_async and not collector.reset_at_each_iter
        self._joined_axis = getattr(collector, "cat_results", None)
        self._score = ScoreSource(collector)

    def collect(self, next_batch: Callable[[], Any]) -> Any:
        self._run.unfinished = True  # It stays so if the collector raises.
        if (batch := self._score.collect(next_batch)) is not None:
            self._count(batch)
        self._run.unfinished = False
        return batch

    def _count(self, batch: Any) -> None:
        ids, rewards, terminated, over, valid = self._lanes(batch)
        if self._streams is None:
            width = len(ids) * (self._workers if self._one_at_a_time else 1)
            # The label is asked for anew, since shaping may first show in a later batch.
            tracker = self._run.tracker(width, reward=lambda: self._score.label)
            self._streams = Streams(tracker)
            self._open = np.full(width, FREE)  # The trajectory that each env is in.
        if not self._one_at_a_time:
            self._open[~np.isin(self._open, ids[:, 0])] = FREE
        continued = np.where(np.isin(ids[:, :1], self._open), ids[:, :1], FREE)
        starts = ids != np.hstack([continued, ids[:, :-1]])
        starts[:, 1:] |= over[:, :-1]
        waiting = np.argsort(starts[:, 0], kind="stable").tolist()  # Those that go on come first.
        while waiting:
            seats = self._seat(waiting, ids[:, 0], starts[:, 0])
            envs, lanes = list(seats), list(seats.values())
            shape = ids.shape[1], len(self._open)
            block = [np.zeros(shape, dtype) for dtype in (rewards.dtype, bool, bool, bool, bool)]
            for whole, part in zip(block, (rewards, terminated, over, starts, valid), strict=True):
                whole[:, envs] = part[lanes].T
            self._streams.feed(*block)
            last = lanes, valid[lanes].sum(axis=1) - 1
            self._open[envs] = np.where(over[last], FREE, ids[last])
            seated = set(lanes)
            waiting = [lane for lane in waiting if lane not in seated]
        self._run.mark_iteration()

    def _seat(self, lanes: list[int], first_ids: Array, fresh: Array) -> dict[int, int]:
        """Lanes by env: the env that their trajectory is in, or a free one, at best their own."""
        env_of = {trajectory: env for env, trajectory in enumerate(self._open.tolist())}
        seats = {env_of[first_ids[lane]]: lane for lane in lanes if not fresh[lane]}
        free = dict.fromkeys(np.flatnonzero(self._open == FREE).tolist())
        for lane in (lane for lane in lanes if fresh[lane]):
            if free:
                env = lane if lane in free else next(iter(free))
                seats[env] = lane
                del free[env]
        return seats or {0: lanes[0]}  # With no env free, one's trajectory has been abandoned.

    def _lanes(self, batch: Any) -> list[Array]:
        """[lane, time] arrays. A lane is one env's steps, or one padded trajectory."""
        score = self._score.key(batch)
        keys = ("collector", "traj_ids"), ("next", score), ("next", "terminated"), ("next", "done")
        arrays = []
        for key in keys:
            if (values := batch.get(key, None)) is None or values.numel() != batch.numel():
                raise InputError(f"a batch must hold one {key} per step, as single-agent ones do")
            arrays.append(to_host(values))
        mask = batch.get(("collector", "mask"), None)
        arrays.append(np.ones(batch.shape, bool) if mask is None else to_host(mask))
        length = batch.shape[-1]
        joined_in_time = self._joined_axis == -1 or (self._joined_axis == 0 and batch.ndim == 1)
        if mask is None and joined_in_time:
            length //= self._workers
        ids, rewards, terminated, over, valid = (array.reshape(-1, length) for array in arrays)
        rewards = np.where(over, rewards, 0) if self._score.label == "record" else rewards
        return [ids, rewards, terminated, over, valid]
