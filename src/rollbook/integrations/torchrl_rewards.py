"""Finding the score in a TorchRL batch, given the transforms and the postproc that made it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from tensordict import NestedKey, TensorDictBase
from torchrl import envs
from torchrl.data.postprocs import MultiStep

from rollbook.envs.hooks import Hooks
from rollbook.envs.scoring import ROUNDING
from rollbook.episodes.devices import to_host
from rollbook.episodes.scores import Reward

Ask = Callable[[tuple[str, ...]], list[Any]]  # From a path of attributes to each worker's value.


class Stage(NamedTuple):
    """What one transform does to the reward."""

    shapes: bool | None  # None where it may, without declaring so.
    sums_to: NestedKey | None = None


UNKNOWN = Stage(None)
OUT_OF_REACH = Stage(None, "episode_reward")  # If the batch has that, a `RewardSum` made it.


class ScoreSource:
    """A `RewardSum` that comes before all shaping holds the score. Otherwise the reward does."""

    def __init__(self, collector: Any):
        self._paid: list[Any] = []
        self._env = vars(collector).get("env")
        if self._env is not None:
            self._stages = list(_env_stages(self._env))
        elif hasattr(collector, "get_distant_attr"):
            workers = _Remote(lambda path: collector.map_fn(".".join(path)), ("env",))
            self._stages = list(_env_stages(workers))
        else:
            self._stages = [OUT_OF_REACH]
        if (postproc := getattr(collector, "postproc", None)) is not None:
            self._stages += _transform_stages(postproc)
        self.label: Reward = "shaped" if any(each.shapes for each in self._stages) else "seen"
        self._total_key: NestedKey | None = None
        # A batch of whole trajectories does not hold the steps that were taken to fill it.
        in_step = self._env is not None and not getattr(collector, "trajs_per_batch", None)
        self._watches = in_step and UNKNOWN in self._stages

    def collect(self, next_batch: Callable[[], TensorDictBase | None]) -> TensorDictBase | None:
        """Where code of the user's may change the reward, see what the envs underneath pay."""
        watched = list(_base_envs(self._env)) if self._watches and self.label == "seen" else []
        with closing(Hooks()) as hooks:
            for env in watched:
                hooks.add(env, "_step", self._step_and_note)
            batch = next_batch()
        if batch is not None:
            self._look_at(batch)
        self._paid.clear()
        return batch

    def key(self, batch: TensorDictBase) -> NestedKey:
        """Where the score is under "next". `MultiStep` moves each step's own reward aside."""
        moved = ("next", "original_reward") in batch.keys(include_nested=True)
        return self._total_key or ("original_reward" if moved else "reward")

    def _step_and_note(self, step: Callable[..., Any], *arguments: object) -> TensorDictBase:
        result = step(*arguments)
        if (reward := result.get("reward", None)) is not None:
            self._paid.append(reward.detach().clone())
        return result

    def _look_at(self, batch: TensorDictBase) -> None:
        for number, stage in enumerate(self._stages):
            key, rest = stage.sums_to, self._stages[number:]
            needed = any(each.shapes is not False for each in rest)
            overwritten = any(each.sums_to == key for each in rest[1:])
            if key and needed and not overwritten and batch["next"].get(key, None) is not None:
                self.label, self._total_key = "record", key
                return
            if stage.shapes is not False and stage != OUT_OF_REACH:
                break
        if self._paid and (given := batch["next"].get(self.key(batch), None)) is not None:
            paid = np.concatenate([to_host(each).ravel() for each in self._paid]).astype(float)
            if abs(to_host(given).sum(dtype=float) - paid.sum()) > ROUNDING * np.abs(paid).sum():
                self.label = "shaped"


class _Remote(NamedTuple):
    """An object in each worker. Only plain values are asked for, as a failure breaks the worker."""

    ask: Ask
    path: tuple[str, ...]


def _part(owner: Any, *path: str) -> Any:
    if isinstance(owner, _Remote):
        return _Remote(owner.ask, (*owner.path, *path))
    return reduce(getattr, path, owner)


def _value(owner: Any, *path: str) -> Any:
    """An attribute, or what a method returns. None if the workers disagree."""
    if not isinstance(part := _part(owner, *path), _Remote):
        return part() if callable(part) else part
    first, *others = part.ask(part.path)
    return first if all(each == first for each in others) else None


def _class_of(owner: Any) -> type:
    """`object` for a class of the workers' that this process does not have."""
    if not isinstance(owner, _Remote):
        return type(owner)
    module, name = (_value(owner, "__class__", each) for each in ("__module__", "__qualname__"))
    return getattr(sys.modules.get(module), name or "", object)


def _env_stages(env: Any) -> Iterator[Stage]:
    """Innermost first."""
    kind = _class_of(env)
    if issubclass(kind, envs.TransformedEnv):
        yield from _env_stages(_part(env, "base_env"))
        yield from _transform_stages(_part(env, "transform"))
    elif isinstance(env, envs.SerialEnv):
        first, *others = (list(_env_stages(each)) for each in env._envs)
        shapes = any(stage.shapes for each in (first, *others) for stage in each)
        yield from first if all(each == first for each in others) else [Stage(shapes or None)]
    elif isinstance(env, envs.ParallelEnv):
        caller = envs.batched_envs._dispatch_caller_parallel
        if hasattr(caller, "__getattr__"):  # Older ones cannot follow a path.
            yield from _env_stages(_Remote(lambda path: caller(path, env)(), ()))
        else:
            yield OUT_OF_REACH
    elif kind is object or issubclass(kind, envs.SerialEnv | envs.ParallelEnv):
        yield OUT_OF_REACH


def _transform_stages(transform: Any) -> Iterator[Stage]:
    kind = _class_of(transform)
    if kind is envs.Compose:
        if (count := _value(transform, "transforms", "__len__")) is None:
            yield OUT_OF_REACH
        for number in range(count or 0):
            yield from _transform_stages(_part(transform, "transforms", str(number)))
    elif kind is envs.RewardSum:
        keys = (_value(transform, each) or () for each in ("in_keys", "out_keys"))
        yield Stage(False, dict(zip(*keys, strict=False)).get("reward"))
    elif kind is not MultiStep:
        declares = issubclass(kind, envs.Transform) or hasattr(transform, "out_keys")
        written = (_value(transform, "out_keys") if declares else None) or ()
        if any(key in ("reward", ("reward",), ("next", "reward")) for key in written):
            yield Stage(True)
        elif not _is_stock(kind):
            yield UNKNOWN


def _is_stock(kind: type) -> bool:
    """Whether this is one of TorchRL's own transforms, which write only the keys they declare."""
    runs_a_function = kind.__name__ == "_CallableTransform"
    own = kind.__module__.startswith("torchrl.")
    return own and issubclass(kind, envs.Transform) and not runs_a_function


def _base_envs(env: Any) -> Iterator[Any]:
    if isinstance(env, envs.TransformedEnv):
        yield from _base_envs(env.base_env)
    elif isinstance(env, envs.SerialEnv):
        for each in env._envs:
            yield from _base_envs(each)
    else:
        yield env
