"""PufferLib's vector envs, through `send` and `recv` or through `step`.

Each agent has a row of its own, as in PufferLib's buffers, so an episode is one agent's. Native
envs reset within the step. An emulated env takes a reset-only step once all its agents are done.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollbook.envs import infos
from rollbook.envs.hooks import Hooks
from rollbook.envs.infos import VectorStep, any_of, if_any
from rollbook.envs.vector import Counts, Restart, VectorEnvAdapter
from rollbook.envs.wrappers import comes_from, is_from_gym, is_instance
from rollbook.episodes.columns import StepView
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array
from rollbook.errors import InputError


def is_puffer(layer: object) -> bool:
    """EnvPool and ale-py have the same three calls, with other values."""
    calls = all(hasattr(layer.__class__, name) for name in ("async_reset", "send", "recv"))
    other = comes_from(layer, "envpool", "ale_py") or is_from_gym(layer, "VectorEnv")
    return calls and not other and hasattr(layer, "single_observation_space")


class _Batch(NamedTuple):
    ids: Array
    present: Array  # PufferLib's masks.
    stepped: Array  # False for the rows that answer a reset.


class _Infos(dict[str, object]):
    """PufferLib leaves out empty infos and averages others, so a row's own cannot be found."""

    def __contains__(self, key: object) -> bool:
        raise InputError(
            f"a column cannot read {key!r}, since PufferLib's infos do not say which env they are "
            "of; give a function of the step, which finds their list in step.info['infos']"
        )


class Puffer(VectorEnvAdapter):
    def __init__(self, env: Any, core: Any, autoreset: str | None):
        super().__init__(env, core)
        self.num_envs = getattr(core, "num_agents", None) or core.num_envs
        driver = getattr(core, "driver_env", None)
        self._emulated = is_instance(
            driver, "pufferlib", "GymnasiumPufferEnv", "PettingZooPufferEnv"
        )
        self._agents_per_env = getattr(driver, "num_agents", 1)
        self.autoreset = autoreset
        if self._emulated:
            self.autoreset = "next_step"
        elif driver is not None and not _asks_for_resets(driver):
            self.autoreset = "same_step"
        self._all = np.arange(self.num_envs)
        self._batch: _Batch | None = None
        self._last_ids = self._all
        self._sent = np.ones(self.num_envs, bool)
        self._playing, self._ended, self._env_over = np.zeros((3, self.num_envs), bool)
        self._awaits_first_ending = False
        self._hooks = Hooks()
        self._hooks.add(core, "async_reset", self._async_resets)
        self._hooks.add(core, "send", self._sends)
        self._hooks.add(core, "recv", self._receives)
        self._hooks.add_to_all(core, ("step",), self._steps)

    @property
    def reward(self) -> Reward:
        return "seen"

    def _async_resets(
        self, call: Callable[..., object], /, *args: object, **options: Any
    ) -> object:
        self._sent[:] = False
        return call(*args, **options)

    def _sends(self, call: Callable[..., object], /, *args: object, **options: Any) -> object:
        result = call(*args, **options)
        self._sent[self._last_ids] = True
        return result

    def _receives(self, call: Callable[..., Any], /, *args: object, **options: Any) -> object:
        result = call(*args, **options)
        if len(result) not in (7, 8):
            raise InputError(
                f"{type(self.core).__name__}.recv() returned {len(result)} values, and not "
                "PufferLib's 7 or 8, so it is not known which envs they are of"
            )
        ids = self._last_ids = np.array(result[-2]).ravel()
        self._batch = _Batch(ids, np.array(result[-1], bool).ravel(), self._sent[ids])
        self._sent[ids] = False
        return result

    def _steps(self, call: Callable[..., object], /, *args: object, **options: Any) -> object:
        self._batch = None
        result = call(*args, **options)
        if self._batch is None:  # A native env steps without `recv`.
            stepped = np.ones(self.num_envs, bool)
            present = np.array(getattr(self.core, "masks", stepped), bool)
            self._batch = _Batch(self._all, present, stepped)
        return result

    def unpack(self, result: Any) -> VectorStep:
        # pufferlib-core has a teacher's actions before the infos.
        info = result[-1] if len(result) == 5 else result[-3]
        obs, rewards, terminated, truncated = result[:4]
        return infos.on_host(VectorStep(obs, rewards, terminated, truncated, _Infos(infos=info)))

    def counts(self, step: VectorStep) -> Counts:
        assert self._batch is not None
        ids, present, stepped = self._batch
        flagged = (step.terminated | step.truncated) & stepped
        played, before = present & stepped, None
        if self.autoreset is None and any_of(after_end := self._ended[ids] & played):
            if not step.rewards[after_end].any() or flagged[after_end].any():
                raise self._unknown_mode()
            self.autoreset = "same_step"
        if self.autoreset == "next_step":
            resets = self._env_over[ids] & stepped
            if self._emulated and (step.rewards[resets].any() or flagged[resets].any()):
                raise InputError(
                    "PufferLib played an emulated env on after all its agents were done, "
                    "so it is not known where its episodes begin"
                )
            # An agent that is done keeps its flag until its env is reset.
            played &= ~resets & ~(self._ended[ids] & flagged)
            by_env = ((flagged | ~present) & stepped & ~resets).reshape(-1, self._agents_per_env)
            self._env_over[ids] = by_env.all(axis=1).repeat(self._agents_per_env)
            self._ended[ids] &= ~resets
            if any_of(left := self._playing[ids] & ~present & flagged):
                gone = np.isin(self._all, ids[left])  # With no flag on their own last rows.
                before = Restart(gone, gone, np.zeros(self.num_envs))
                self._playing &= ~gone
        done = flagged & played
        self._ended[ids] = np.where(played, done, self._ended[ids])
        self._playing[ids] = np.where(played, ~done, self._playing[ids])
        self._check_endings(done, step.info["infos"])
        envs = None if np.array_equal(ids, self._all) else ids
        rewards = np.where(played, step.rewards, 0)
        return Counts(rewards, step.terminated & done, done, envs, if_any(~played), None, before)

    def _check_endings(self, done: Array, logs: object) -> None:
        self._awaits_first_ending &= not any_of(done)
        for log in logs if self._awaits_first_ending and isinstance(logs, list) else ():
            if not self._emulated and isinstance(log, Mapping) and log.get("episode_length"):
                raise InputError(
                    "this PufferLib env logs episodes, but sets neither `terminals` nor "
                    "`truncations` when they end, so they cannot be counted"
                )

    def _unknown_mode(self) -> InputError:
        return InputError(
            f"it is not known whether {type(self.core).__name__} resets its envs within the step; "
            "pass run.track(envs, autoreset=...) 'same_step' or 'next_step'"
        )

    def view(self, step: VectorStep, actions: Any) -> StepView:
        # With several batches under way, the last actions sent were for other envs.
        in_order = self._batch is not None and len(self._batch.ids) == self.num_envs
        return StepView(step.obs, actions if in_order else None, *step[1:])

    def reset_info(self, info: Any) -> Any:
        return {}

    def after_reset(self, mask: Array | None, result: Any) -> Restart:
        self._awaits_first_ending = True
        return Restart(self.mid_episode())

    def mid_episode(self) -> Array:
        self._playing[:] = self._ended[:] = self._env_over[:] = False
        return np.ones(self.num_envs, bool)

    def prepare_to_play(self) -> None:
        if getattr(self.core, "agents_per_batch", self.num_envs) != self.num_envs:
            raise InputError(
                "Rollbook plays PufferLib's envs all at once; make them with batch_size=num_envs"
            )

    def close(self) -> None:
        self._hooks.close()


def _asks_for_resets(driver: object) -> bool:
    """A native env that has its own `done` is reset by the vector env, at a time of its choice."""
    owner = next((kind for kind in driver.__class__.__mro__ if "done" in vars(kind)), None)
    return "done" in vars(driver) or (owner is not None and owner.__name__ != "PufferEnv")
