"""Reaching the single envs inside a vector env, in this process or in its workers."""

import copy
import mmap
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rollbook.envs.batching import as_reward
from rollbook.envs.hooks import Hooks
from rollbook.envs.infos import any_of
from rollbook.envs.scoring import ScoreProbe
from rollbook.envs.wrappers import beneath_reward_wrappers, is_from_gym, is_instance, walk
from rollbook.episodes.table import Array
from rollbook.errors import InputError

Result = TypeVar("Result")
_TASK = "rollbook_task"


class SubEnvs:
    def __init__(self, vector_env: Any):
        self._env = vector_env
        self._sb3_workers = is_instance(vector_env, "stable_baselines3", "SubprocVecEnv")
        self.remote = self._sb3_workers or is_from_gym(vector_env, "AsyncVectorEnv")

    @classmethod
    def of(cls, vector_env: Any) -> "SubEnvs | None":
        """None if the vector env is not made of single envs that can be reached."""
        found, envs = cls(vector_env), getattr(vector_env, "__dict__", {}).get("envs", ())
        if found.remote:
            return None if getattr(vector_env, "closed", False) else found
        listed = isinstance(envs, list | tuple) and len(envs) == getattr(vector_env, "num_envs", -1)
        return found if listed and all(is_from_gym(env, "Env") for env in envs) else None

    def call(self, function: Callable[[Any], Result]) -> list[Result]:
        """The function's result for each env. It must be one that can be pickled."""
        return self.call_each([function] * self._env.num_envs)

    def watch_resets(self, hooks: Hooks, note: Callable[[list[int]], None]) -> None:
        """Tell of the resets of single envs, which a caller can make past the vector env."""

        def reset(
            index: int, call: Callable[..., object], /, *args: object, **kwargs: object
        ) -> object:
            note([index])
            return call(*args, **kwargs)

        def env_method(
            call: Callable[..., object], /, method_name: str, *args: object, **kwargs: Any
        ) -> object:
            if method_name == "reset":
                note(list(self._env._get_indices(kwargs.get("indices"))))
            return call(method_name, *args, **kwargs)

        if self._sb3_workers:
            hooks.add(self._env, "env_method", env_method)
        elif not self.remote:
            for index, env in enumerate(self._env.envs):
                hooks.add(env, "reset", partial(reset, index))

    def call_first(self, function: Callable[[Any], Result]) -> Result:
        others: list[Any] = [bool] * (self._env.num_envs - 1)
        return self.call_each([function, *others])[0]

    def call_each(self, functions: list[Callable[[Any], Result]]) -> list[Result]:
        env = self._env
        if not self.remote:
            return [function(each) for function, each in zip(functions, env.envs, strict=True)]
        tasks = list(map(_Task, functions))
        if self._sb3_workers:
            for index, task in enumerate(tasks):
                env.set_attr(_TASK, task, index)
            results = env.env_method(_TASK)
        else:
            env.set_attr(_TASK, tasks)
            results = env.call(_TASK)
        for result in results:
            if isinstance(result, InputError):
                raise result
        return list(results)


@dataclass(frozen=True)
class _Task:
    """A function to run in a worker. Workers only set and call attributes of their env."""

    function: Callable[[Any], Any]

    def __call__(self) -> object:
        # The worker's loop is the caller, and its env is the one that this was just set on.
        for env in list(sys._getframe(1).f_locals.values()):
            for layer in walk(env):
                if getattr(layer, "__dict__", {}).get(_TASK) is self:
                    del vars(layer)[_TASK]
                    try:
                        return self.function(env)
                    except InputError as error:  # Raised here, it would end the worker.
                        return error
        return InputError("the vector env's own worker function hides its env")


_STEPPED, _RESET, _PARTIAL, _GOES_ON, _SURELY_OVER, _FINISHED = _FLAGS = range(6)
_SHAPED, _EAGER, _CLOSED = _SWITCHES = range(3)


class Reports:
    """What each env's probe has seen since it was last asked."""

    __slots__ = ("_flags", "score")

    def __init__(self, score: Array, flags: Array):
        self.score, self._flags = score, flags

    stepped = property(lambda self: self._flags[_STEPPED])
    reset = property(lambda self: self._flags[_RESET])
    partial = property(lambda self: self._flags[_PARTIAL])
    goes_on = property(lambda self: self._flags[_GOES_ON])
    surely_over = property(lambda self: self._flags[_SURELY_OVER])
    finished = property(lambda self: self._flags[_FINISHED])  # An ending in doubt proved final.

    @property
    def unusual(self) -> bool:
        """Whether there is more to it than steps and resets."""
        return any_of(self._flags[_PARTIAL:])


class _Board:
    """Memory that the probes write and the vector env's process reads, in turn."""

    def __init__(self, memory: bytearray | mmap.mmap, count: int):
        view, self.count = memoryview(memory), count
        self.scores = view[: 8 * count].cast("d")
        self.flags, self.switches = view[8 * count : -len(_SWITCHES)], view[-len(_SWITCHES) :]

    @staticmethod
    def size(count: int) -> int:
        return count * (8 + len(_FLAGS)) + len(_SWITCHES)

    @classmethod
    def in_file(cls, path: Path, count: int) -> "_Board":
        with path.open("r+b") as file:
            return cls(mmap.mmap(file.fileno(), 0), count)


_Attach = Callable[[Hooks, _Board, int, Any], str]  # Returns the env's label.


class _Watchers:
    """Something in each sub-env. Shared memory spares every step a message to the workers."""

    def __init__(self, sub_envs: SubEnvs, count: int, attach: _Attach):
        self._hooks = Hooks()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            if sub_envs.remote:
                (path := Path(folder, "board")).write_bytes(bytes(_Board.size(count)))
                board, each = _Board.in_file(path, count), partial(_in_worker, attach, path, count)
            else:
                board = _Board(bytearray(_Board.size(count)), count)
                each = partial(attach, self._hooks, board)
            labels = sub_envs.call_each([partial(each, index) for index in range(count)])
        self.uses_recorder = "record" in labels
        self._switches, self._scores = board.switches, np.asarray(board.scores)
        self._flags = np.frombuffer(board.flags, bool).reshape(-1, count)

    def close(self) -> None:
        self._switches[_CLOSED] = True  # Those in workers then remove themselves.
        self._hooks.close()


class SubEnvRewards(_Watchers):
    """For envs whose wrappers change nothing but rewards. It costs a fraction of a probe."""

    def __init__(self, sub_envs: SubEnvs, count: int):
        super().__init__(sub_envs, count, _attach_tap)

    def last(self) -> Array:
        """What each env paid at its last step, beneath those wrappers."""
        return self._scores.copy()


class SubEnvProbes(_Watchers):
    """A `ScoreProbe` in each sub-env."""

    def __init__(self, sub_envs: SubEnvs, count: int):
        super().__init__(sub_envs, count, _attach_probe)

    @property
    def shaped(self) -> bool:
        return bool(self._switches[_SHAPED])

    def take(self) -> Reports:
        reports = Reports(self._scores.copy(), self._flags.copy())
        self._scores.fill(0)
        self._flags.fill(False)
        return reports

    def reset_at_once(self) -> None:
        """Have an ending that is in doubt tried out in its own step, and not in the next."""
        self._switches[_EAGER] = True


def _in_worker(attach: _Attach, path: Path, count: int, index: int, env: Any) -> str:
    return attach(Hooks(), _Board.in_file(path, count), index, env)


def _attach_tap(hooks: Hooks, board: _Board, index: int, env: Any) -> str:
    scores, switches = board.scores, board.switches

    def tap(step: Callable[..., Any], /, *args: object, **options: object) -> object:
        result = step(*args, **options)
        scores[index] = result[1] if type(result[1]) is float else as_reward(result[1])
        if switches[_CLOSED]:
            hooks.close()
        return result

    hooks.add(beneath_reward_wrappers(env), "step", tap)
    return "record"


def _attach_probe(hooks: Hooks, board: _Board, index: int, env: Any) -> str:
    reporter = _Reporter(env, hooks, board, index)
    hooks.add_outermost(env, {"step": reporter.step, "reset": reporter.reset})
    return reporter.probe.reward


class _Reporter:
    def __init__(self, env: Any, hooks: Hooks, board: _Board, index: int):
        self.probe = ScoreProbe(env, hooks)
        self._env, self._hooks, self._index = env, hooks, index
        self._scores, self._switches = board.scores, board.switches
        self._flags = board.flags[index :: board.count]
        self._early_reset: object = None

    def step(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        result, probe, flags = step(*args, **options), self.probe, self._flags
        self._early_reset = None
        if self._switches[_CLOSED]:
            self._hooks.close()
            return result
        self._scores[self._index] += probe.score
        flags[_STEPPED] = not probe.idle
        if probe.shaped:
            self._switches[_SHAPED] = True
        if probe.partial or probe.goes_on or probe.in_doubt or probe.restarted:
            flags[_PARTIAL], flags[_RESET] = probe.partial, probe.restarted
            flags[_GOES_ON], flags[_SURELY_OVER] = probe.goes_on, probe.surely_over
            if probe.in_doubt and self._switches[_EAGER]:
                result = copy.deepcopy(result[0]), *result[1:]  # The reset may reuse it.
                self._early_reset = self._env.reset()
                self._report_reset()
        return result

    def reset(self, reset: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        result, self._early_reset = self._early_reset, None
        if result is None or args or options.get("seed") is not None or options.get("options"):
            result = reset(*args, **options)
            self._report_reset()
        self._flags[_RESET], self._flags[_GOES_ON] = True, self.probe.goes_on
        return result

    def _report_reset(self) -> None:
        probe = self.probe
        self._flags[_GOES_ON] = probe.goes_on
        if probe.late_score is not None:
            self._scores[self._index] += probe.late_score
            self._flags[_FINISHED] = True
        if probe.shaped:  # Only ever set, since all workers write this one byte.
            self._switches[_SHAPED] = True
