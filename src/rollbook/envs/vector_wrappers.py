"""A vector env under vector wrappers that may change its rewards, endings or resets.

The core's own adapter is fed from hooks on the core, and what it finds is set against what comes
out at the top.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollbook.envs import infos
from rollbook.envs.hooks import RESETS, STEPS, Hooks
from rollbook.envs.infos import VectorStep
from rollbook.envs.scoring import ROUNDING
from rollbook.envs.vector import Counts, Restart, VectorEnvAdapter, any_of, if_any
from rollbook.envs.wrappers import is_instance, is_neutral, is_recorder
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array
from rollbook.errors import InputError


class _CoreRow:
    """What the core did during one step of the outermost wrapper."""

    def __init__(self, step: VectorStep, counts: Counts):
        no = np.zeros(len(step.rewards), bool)
        self.envs, self.ids = counts.envs, slice(None) if counts.envs is None else counts.envs
        self.idle = no if counts.idle is None else counts.idle
        self.partial = no if counts.partial is None else counts.partial
        self.rewards, self.done = step.rewards, step.terminated | step.truncated
        self.score, self.terminated = np.array(counts.score, np.float64), counts.terminated
        self.over = (counts.terminated | counts.truncated) & ~self.idle
        self.reset = self.overrun = no

    def repeat(self, later: "_CoreRow") -> None:
        """Take in another step of the core, as far as each env's game lasts."""
        if self.envs is not None or later.envs is not None:
            raise InputError(
                "a wrapper repeats the steps of an async pool, whose rows change places"
            )
        counted = ~self.over & ~later.idle
        self.overrun = self.overrun | (self.over & ~later.idle)
        self.rewards = self.rewards * ~self.idle + later.rewards * ~later.idle
        self.score = self.score * ~self.idle + later.score * counted
        self.terminated = np.where(counted, later.terminated, self.terminated)
        self.partial, self.done = self.partial | (later.partial & counted), self.done | later.done
        self.over, self.idle = self.over | (later.over & counted), self.idle & later.idle


class WrappedVector(VectorEnvAdapter):
    def __init__(self, inner: VectorEnvAdapter, wrappers: Sequence[Any]):
        """`wrappers` lie above the core, outermost first."""
        super().__init__(inner.env, inner.core)
        self.inner, self.num_envs = inner, inner.num_envs
        inner.marks_idle = True
        self._hooks, self._in_core = Hooks(), False
        self._hooks.add_to_all(self.core, STEPS, self._core_steps)
        self._hooks.add_to_all(self.core, RESETS, self._core_resets)
        self._hooks.add_to_all(self.env, STEPS + RESETS, self._top_is_called)

        # VecNormalize marks the score as a recorder does: it hands out the rewards that it got.
        marks = [
            depth
            for depth, layer in enumerate(wrappers)
            if is_recorder(layer) or is_instance(layer, "stable_baselines3", "VecNormalize")
        ]
        self._as_seen = not (marks or inner.has_own_score)
        self._recorded = inner.has_own_score or any(is_recorder(wrappers[at]) for at in marks[-1:])
        self._marked_rewards: Array | None = None
        beneath = wrappers[marks[-1] + 1 :] if marks and not inner.has_own_score else ()
        if not all(map(is_neutral, beneath)):
            self._hooks.add_to_all(beneath[0], STEPS, self._marked_layer_steps)

        self._row: _CoreRow | None = None
        self._restart: Restart | None = None  # Since the last row.
        self._shaped = self._watched = False
        self._no = no = np.zeros(self.num_envs, bool)
        self._playing, self._reset_in_step = no.copy(), no
        self._loose = no.copy()  # Envs whose game went on where its episode ended.
        self._partial = no.copy()

    @property
    def autoreset(self) -> str | None:  # type: ignore[override]
        return self.inner.autoreset

    @property
    def reward(self) -> Reward:
        label = self.inner.reward
        return (
            "shaped" if self._shaped else "record" if self._recorded and label == "seen" else label
        )

    def counts(self, step: VectorStep) -> Counts:
        row, self._row, before, self._restart = self._row, None, self._restart, None
        if row is None:
            raise InputError(
                f"{type(self.env).__name__} did not step the {type(self.core).__name__} inside it, "
                "so its episodes cannot be followed"
            )
        _, rewards, terminated, truncated, _ = infos.on_host(step)
        if rewards.shape != row.rewards.shape:
            raise InputError(
                f"{type(self.env).__name__} gives {len(rewards)} rewards for the "
                f"{len(row.rewards)} envs inside it; track the env beneath that wrapper"
            )
        ids, played, score = row.ids, ~row.idle, row.score
        if self._as_seen or self._marked_rewards is not None:
            score = rewards if self._marked_rewards is None else self._marked_rewards
            self._shaped = self._shaped or differ(score, row.rewards, played)
        partial = row.partial | self._partial[ids]
        if any_of(self._loose) and any_of(loose := self._loose[ids] & played):
            self._shaped |= self._as_seen
            partial = partial if self._as_seen else partial | loose
        added = (terminated | truncated) & ~row.done & played
        over, self._reset_in_step = row.over | added, row.reset
        if before is not None:
            before = before._replace(began=before.began & self._playing)
        if any_of(abandoned := row.reset & ~over & (played | self._playing[ids])):
            self._restart = Restart(self._of_all(ids, abandoned))
        self._playing[ids] = ~over & (played | self._playing[ids])
        self._loose[ids] = (added | (self._loose[ids] & row.idle)) & ~row.reset
        self._partial[ids] = (row.overrun | (partial & row.idle)) & ~row.reset
        terminated = np.where(row.over, row.terminated, terminated) & over
        return Counts(score, terminated, over, row.envs, if_any(row.idle), if_any(partial), before)

    def after_reset(self, mask: Array | None, result: Any) -> Restart:
        if not self._watched:  # This reset came before the hooks.
            return self.inner.after_reset(mask, None)
        restart, self._restart = self._restart or Restart(self._no), None
        if (row := self._row) is not None:  # What a wrapper's reset played is in no row.
            self._partial[row.ids] |= (row.over | (row.score != 0)) & ~row.idle
            self._row = None
        self._playing &= ~restart.began
        return restart

    def _top_is_called(self, call: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if self._row is not None:  # Steps that nobody has counted.
            self._row, self._partial = None, self.inner.mid_episode() & self._playing
        return call(*args, **options)

    def _core_steps(self, call: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if self._in_core:
            return call(*args, **options)
        result = self._in_the_core(call, args, options)
        step = infos.on_host(self.inner.unpack(result))  # Wrappers may write into these arrays.
        counts = self.inner.counts(step)
        if counts.before is not None:
            self._note_restart(counts.before)
        if self._row is None:
            self._row = _CoreRow(step, counts)
        else:
            self._row.repeat(_CoreRow(step, counts))
        return result

    def _core_resets(self, call: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if self._in_core:
            return call(*args, **options)
        mask = self.inner.reset_mask(args, options)
        result = self._in_the_core(call, args, options)
        self._note_restart(self.inner.after_reset(mask, result))
        return result

    def _in_the_core(self, call: Callable[..., Any], args: Any, options: Any) -> Any:
        """A core's `step` may call its own `step_wait` or `reset`, which is no wrapper's doing."""
        self._in_core = self._watched = True
        try:
            return call(*args, **options)
        finally:
            self._in_core = False

    def _marked_layer_steps(self, call: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        result = call(*args, **options)
        self._marked_rewards = infos.on_host(infos.vector_step(result)).rewards
        return result

    def _note_restart(self, restart: Restart) -> None:
        self._loose &= ~restart.began
        self._partial &= ~restart.began
        if (row := self._row) is None:
            if (earlier := self._restart) is not None:
                began = earlier.began | restart.began
                restart = (restart if earlier.finished is None else earlier)._replace(began=began)
            self._restart = restart
            return
        row.reset = row.reset | restart.began[row.ids]
        if restart.finished is not None and restart.late_scores is not None:
            finished = restart.finished[row.ids]
            row.over, row.terminated = row.over | finished, row.terminated | finished
            row.score += restart.late_scores[row.ids] * finished

    def _of_all(self, ids: Array | slice, values: Array) -> Array:
        mask = self._no.copy()
        mask[ids] = values
        return mask

    def awaits_reset(self, done: Array) -> Array:
        return self.inner.awaits_reset(done) & ~self._reset_in_step

    def reset_mask(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Array | None:
        return self.inner.reset_mask(arguments, keywords)

    def mid_episode(self) -> Array:
        return self.inner.mid_episode()

    def surely_over(self) -> Array | None:
        return self.inner.surely_over()

    def time_limit(self) -> int | None:
        return self.inner.time_limit()

    def reset_env(self, seed: int) -> Any:
        return self.inner.reset_env(seed)

    def prepare_to_play(self) -> None:
        self.inner.prepare_to_play()

    def check_playable(self, *, failed: bool) -> None:
        self.inner.check_playable(failed=failed)

    def action_masks(self) -> Any:
        return self.inner.action_masks()

    def close(self) -> None:
        self._hooks.close()
        self.inner.close()


def differ(first: Array, second: Array, rows: Array) -> bool:
    """Whether two rewards for the same rows differ by more than rounding to float32."""
    if first.tobytes() == second.astype(first.dtype).tobytes() and first.dtype.kind == "f":
        return False
    return not np.allclose(first[rows], second[rows], ROUNDING, 0, equal_nan=True)
