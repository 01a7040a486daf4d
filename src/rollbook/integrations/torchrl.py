"""TorchRL's collectors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rollbook.envs.proxy import Proxy
from rollbook.episodes.devices import to_host
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.integrations.common import Streams
from rollbook.runs.run import Run

__all__ = ["Run", "recorded"]  # Both in one line of the user's script.

FREE = -1


def recorded(collector: Any, run: Run) -> Any:
    """The same collector. Each batch that it yields is counted, and ends an iteration."""
    if getattr(collector, "replay_buffer", None) is not None:
        raise InputError("a collector that fills a replay buffer itself yields no batches to count")
    return _Collector(collector, _Counter(collector, run))


class _Collector(Proxy):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return map(self._tracker.count, self._inner)

    def next(self) -> Any:
        batch = self._inner.next()
        return None if batch is None else self._tracker.count(batch)


class _Counter:
    """Follows trajectories by their ids, which hold across batches whatever their layout."""

    def __init__(self, collector: Any, run: Run):
        self._run = run
        self._streams: Streams | None = None
        self._workers = getattr(collector, "num_workers", 1)
        self._one_at_a_time = (
            "Async" in type(collector).__name__ and not collector.reset_at_each_iter
        )
        self._joined_axis = getattr(collector, "cat_results", None)
        self._transforms = _transforms(vars(collector).get("env"))

    def count(self, batch: Any) -> Any:
        if self._streams is None:
            summed = batch.get(("next", "episode_reward"), None) is not None
            self._reward = _reward_source(self._transforms, summed)
        ids, rewards, terminated, over, valid = self._lanes(batch)
        if self._streams is None:
            width = len(ids) * (self._workers if self._one_at_a_time else 1)
            self._streams = Streams(self._run.tracker(width, reward=self._reward))
            self._open = np.full(width, FREE)  # The trajectory that each env is in.
        if not self._one_at_a_time:
            self._open[~np.isin(self._open, ids[:, 0])] = FREE
        starts = ids != np.hstack(
            [np.where(np.isin(ids[:, :1], self._open), ids[:, :1], FREE), ids[:, :-1]]
        )
        starts[:, 1:] |= over[:, :-1]
        waiting = np.argsort(starts[:, 0], kind="stable").tolist()  # Those that go on come first.
        while waiting:
            seats = self._seat(waiting, ids[:, 0], starts[:, 0])
            envs, lanes = list(seats), list(seats.values())
            block = [
                np.zeros((ids.shape[1], len(self._open)), a.dtype) for a in (rewards, *[over] * 4)
            ]
            for whole, part in zip(block, (rewards, terminated, over, starts, valid), strict=True):
                whole[:, envs] = part[lanes].T
            self._streams.feed(*block)
            last = lanes, valid[lanes].sum(axis=1) - 1
            self._open[envs] = np.where(over[last], FREE, ids[last])
            waiting = [lane for lane in waiting if lane not in set(lanes)]
        self._run.mark_iteration()
        return batch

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
        score = "episode_reward" if self._reward == "record" else "reward"
        keys = [
            ("collector", "traj_ids"),
            ("next", score),
            ("next", "terminated"),
            ("next", "done"),
        ]
        arrays = []
        for key in keys:
            if (values := batch.get(key, None)) is None or values.numel() != batch.numel():
                raise InputError(f"a batch must hold one {key} per step, as single-agent ones do")
            arrays.append(to_host(values))
        mask = batch.get(("collector", "mask"), None)
        arrays.append(np.ones(batch.shape, bool) if mask is None else to_host(mask))
        length = batch.shape[-1]
        if mask is None and (
            self._joined_axis == -1 or (self._joined_axis == 0 and batch.ndim == 1)
        ):
            length //= self._workers
        ids, rewards, *flags = (array.reshape(-1, length) for array in arrays)
        return [
            ids,
            np.where(flags[1], rewards, 0) if self._reward == "record" else rewards,
            *flags,
        ]


def _transforms(env: Any) -> list[Any] | None:
    """Innermost first. None where some lie in other processes."""
    kinds = {kind.__name__ for kind in type(env).__mro__}
    if env is None or "ParallelEnv" in kinds:
        return None
    if "SerialEnv" in kinds:
        return _transforms(env._envs[0])
    if "TransformedEnv" not in kinds:
        return []
    inner = _transforms(env.base_env)
    return (
        None
        if inner is None
        else inner + list(getattr(env.transform, "transforms", [env.transform]))
    )


def _reward_source(transforms: list[Any] | None, summed: bool) -> Reward:
    """A `RewardSum` that comes before all shaping holds the raw score."""
    if transforms is None:
        return "record" if summed else "seen"
    shaping = [
        type(each).__name__ != "RewardSum"
        for each in transforms
        if type(each).__name__ == "RewardSum"
        or any("reward" in (key, key[-1]) for key in getattr(each, "out_keys", None) or ())
    ]
    return "seen" if not any(shaping) else "record" if summed and not shaping[0] else "shaped"
