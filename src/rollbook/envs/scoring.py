"""One env's score and the ends of its games, learned by watching what its wrappers do.

The score is taken at the innermost recorder, or beneath the wrappers that Rollbook applies, or
else as the env returns it. A meter beneath each unknown wrapper sees what is paid and reset there.
That gives the score, and shows whether it is still the reward of the env at the bottom.
"""

import itertools
from collections.abc import Callable
from numbers import Real
from types import MethodType
from typing import Any

from rollbook.envs.adapters.old_gym import five_values
from rollbook.envs.batching import as_reward
from rollbook.envs.hooks import Hooks, can_hook
from rollbook.envs.wrappers import (
    elapsed_steps,
    is_neutral,
    is_recorder,
    passes_on,
    recorded_so_far,
    walk,
)
from rollbook.episodes.scores import Reward
from rollbook.errors import InputError

ROUNDING = 1e-6  # A reward that has only passed through float32 is the same reward.


class _Meter:
    """What one layer has paid since it was last asked, up to its game's end."""

    __slots__ = ("earned", "final", "frozen", "gross", "over", "stepped", "usable", "was_over")

    def __init__(self, earned: float):
        self.earned, self.over, self.stepped = earned, False, False
        self.frozen = False  # From the game's end to the episode's: a careless repeat steps on.
        self.gross = 0.0  # The sum of the rewards' sizes, which bounds any rounding.
        self.usable: bool | None = None  # Whether its rewards are numbers, once it has paid one.
        self.final: float | None = None  # After a reset: what the game before it had still earned.
        self.was_over = False

    def step(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        result = step(*args, **options)
        self.stepped = True
        if not self.frozen and self.usable is not False:
            try:
                reward = result[1] if type(result[1]) is float else as_reward(result[1])
                self.earned, self.gross = self.earned + reward, self.gross + abs(reward)
                self.frozen = bool(result[2] or (len(result) == 5 and result[3]))
                self.over, self.usable = self.over or self.frozen, True
            except (InputError, LookupError, TypeError, ValueError, RuntimeError):
                self.usable = False
        return result

    def reset(self, reset: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        self.restart()
        return reset(*args, **options)

    def restart(self) -> None:
        if self.final is None:
            self.final, self.was_over = self.earned, self.over
        self.earned, self.over, self.frozen, self.stepped = 0.0, False, False, False

    @property
    def ended(self) -> bool:
        return self.over if self.final is None else self.was_over

    def take(self, done: bool) -> float:
        if self.final is None:
            earned, self.earned = self.earned, 0.0
        elif done:  # What has been paid since the reset belongs to the next game.
            earned, self.final = self.final, 0.0
        else:
            earned, self.earned, self.final = self.final + self.earned, 0.0, None
        return earned


def _layers(env: object, beneath: object) -> list[Any]:
    """A wrapper may keep the env that it was given under any name."""
    layers = list(walk(env))
    in_sight = beneath is None or any(layer is beneath for layer in layers)
    return layers if in_sight else [*layers, *walk(beneath)]


class ScoreProbe:
    """Follows every step and reset of an env. After each, its attributes say what that meant."""

    def __init__(self, env: Any, hooks: Hooks, beneath: object = None):
        """The score is taken no higher than at `beneath`, one of the env's layers."""
        self._env, self._meter_hooks = env, Hooks()
        layers = _layers(env, beneath)
        self._base_depth = next((d for d, layer in enumerate(layers) if layer is beneath), 0)
        self._playing = bool(self._place_meters(layers) or elapsed_steps(env))
        self._awaits_reset = self._lost_life = self._partial = False
        self._lives: Any = None
        self._ender: _Meter | None = None
        hooks.on_close(self._meter_hooks.close)
        hooks.add_outermost(env, {"step": self._step, "reset": self._reset})

        self.score = 0.0
        self.shaped = False  # Whether the score has ever differed from the bottom env's.
        self.partial = False  # Whether the step's game goes on from before a swallowed reset.
        self.idle = False  # Whether the step only reset the env.
        self.restarted = False  # Whether a wrapper reset the env within the step.
        # Whether a wrapper has made an ending that may be a lost life. The next reset tells: a
        # lives wrapper swallows it. If it does reach the game, `late_score` is set.
        self.in_doubt = False
        self.goes_on = False  # Whether the game is taken to go on past the ending.
        self.late_score: float | None = None

    @classmethod
    def needed(cls, env: Any, hooks: Hooks, beneath: object = None) -> "ScoreProbe | None":
        *wrappers, _ = _layers(env, beneath)
        return None if all(map(is_neutral, wrappers)) else cls(env, hooks, beneath)

    @property
    def reward(self) -> Reward:
        return "shaped" if self.shaped else self._label

    @property
    def surely_over(self) -> bool:
        """For an ending that no reset will follow: whether its wrapper's others were final."""
        return self.goes_on and self._ender in self._real_enders and not self._lost_life

    def _place_meters(self, layers: list[Any]) -> int:
        """Returns the steps that a recorder has seen of the game so far."""
        self._meter_hooks.close()
        recorders = [depth for depth, layer in enumerate(layers[:-1]) if is_recorder(layer)]
        mark = max([self._base_depth, *recorders])
        # The env may have been reset before it was watched, and a reset may pay.
        earned, length = recorded_so_far(layers[mark]) if mark in recorders else (0.0, 0)
        self._all: list[_Meter] = []
        self._links: list[tuple[dict[str, object], object]] = []
        self._above_mark = 0
        for depth, (wrapper, layer) in enumerate(itertools.pairwise(layers), 1):
            if not is_neutral(wrapper) and can_hook(layer) and can_hook(wrapper):
                self._all.append(_Meter(earned))
                self._watch(wrapper, layer, self._all[-1])
                self._above_mark += depth <= mark
        self._choose_meters(lambda meter: True)
        self._settled = False
        self._label: Reward = "record" if self._scored and mark in recorders else "seen"
        self._may_swallow = not all(passes_on(layer, "reset") for layer in layers[:-1])
        self._real_enders: set[_Meter | None] = set()
        return length

    def _watch(self, wrapper: object, layer: object, meter: _Meter) -> None:
        calls, own = {"step": meter.step, "reset": meter.reset}, vars(wrapper)
        # A wrapper may have kept the bound methods, which hooks on the layer would not reach.
        kept = {
            name: calls[method.__name__]
            for name, method in own.items()
            if isinstance(method, MethodType)
            and method.__self__ is layer
            and method.__name__ in calls
        }
        self._meter_hooks.add_outermost(layer, calls)
        self._meter_hooks.add_outermost(wrapper, kept)
        if own.get("env") is layer:
            self._links.append((own, layer))

    def _swapped(self) -> bool:
        """Whether a wrapper has put another env inside itself, as multi-task ones do."""
        for own, layer in self._links:  # noqa: SIM110 - At every step, `any` would be slow.
            if own["env"] is not layer:
                return True
        return False

    def _choose_meters(self, wanted: Callable[[_Meter], object]) -> None:
        self._meters = list(filter(wanted, self._all))
        above_mark = list(filter(wanted, self._all[: self._above_mark]))
        self._scored = above_mark[-1] if above_mark else None
        self._bottom = self._meters[-1] if self._meters else None

    def _step(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        result = step(*args, **options)
        self._note_step(result if len(result) == 5 else five_values(result))
        if self._swapped():
            self._partial = self._scored is not None and not self.restarted
            self._place_meters(list(walk(self._env)))
        return result

    def _note_step(self, result: tuple[object, Any, object, object, object]) -> None:
        _, reward, terminated, truncated, info = result
        if not self._settled:
            self._settle(reward)
        self.late_score, self.idle, self.restarted = None, False, False
        if self._awaits_reset and self._only_resets():
            self.score, self.idle, self.partial = 0.0, True, False
            return
        self.in_doubt = self.goes_on = False
        self._playing, self.partial, done = True, self._partial, bool(terminated or truncated)
        score = reward if type(reward) is float else as_reward(reward)
        if (bottom := self._bottom) is not None:
            self.shaped |= bottom.final is not None and not done  # Several games pass for one.
            paid, scored = bottom.take(done), self._scored
            score = score if scored is None else paid if scored is bottom else scored.take(done)
            if score != paid:
                self._compare(score, paid, bottom)
            bottom.gross = 0.0
        self.score = score
        before, self._lives = self._lives, info.get("lives") if isinstance(info, dict) else None
        if done:
            self._note_ending(bool(truncated), before)

    def _compare(self, score: float, paid: float, bottom: _Meter) -> None:
        self.shaped |= paid == paid and not abs(score - paid) <= ROUNDING * bottom.gross

    def _settle(self, reward: object) -> None:
        """Leave out meters that are never stepped, or lie where rewards are still vectors."""
        self._choose_meters(lambda meter: meter.usable)
        self._settled = all(meter.usable is not None for meter in self._all)
        if self._above_mark and self._all[self._above_mark - 1].usable is None:
            self.shaped |= bool(reward)  # It was paid past the place where the score is taken.

    def _only_resets(self) -> bool:
        """On a step that follows an ending with no reset: an autoreset wrapper may see to it."""
        inner = next((meter for meter in self._meters if meter.final is not None), None)
        self.restarted = inner is not None
        if inner is None:
            self._awaits_reset = False
            for meter in self._meters:
                meter.over = meter.frozen
            return False
        self._note_reset()
        return not inner.stepped

    def _note_ending(self, truncated: bool, lives_before: Any) -> None:
        bottom, scored = self._bottom, self._scored
        self._awaits_reset = True
        for meter in self._meters:
            meter.frozen = meter.frozen and meter.final is not None
        if bottom is None:
            return
        counted = isinstance(self._lives, Real) and isinstance(lives_before, Real)
        self._lost_life = counted and 0 < self._lives < lives_before
        self._ender = self._lowest_ended()
        self.in_doubt = not bottom.ended and not truncated and self._may_swallow
        self.goes_on = self.in_doubt and scored is not None and not scored.ended
        self.shaped |= self._lost_life and not (self.goes_on or bottom.ended or truncated)
        if any(meter.final is not None for meter in self._meters):
            self._note_reset()
            self.score += self.late_score or 0.0
            self.late_score, self.restarted = None, True

    def _lowest_ended(self) -> _Meter | None:
        return next((meter for meter in reversed(self._meters) if meter.ended), None)

    def _reset(self, reset: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        result, swapped = reset(*args, **options), self._swapped()
        for meter in self._all if swapped else ():
            meter.restart()
        self._note_reset()
        if swapped:
            self._place_meters(list(walk(self._env)))
        return result

    def _note_reset(self) -> None:
        bottom, scored = self._bottom, self._scored
        doubted, self.goes_on = self.goes_on and self._awaits_reset, False
        self._awaits_reset, self.in_doubt, self.late_score = False, False, None
        if scored is not None and scored.final is None and not scored.over:  # It was swallowed.
            self.goes_on = doubted
            self._partial |= self._playing and not doubted
        else:
            if bottom is not None and self._playing and not bottom.ended:
                # A lives wrapper's reset may play on into a limit, and then has to start afresh.
                at_a_death = doubted and self._lost_life and self._lowest_ended() is self._ender
                self.shaped |= bottom.final is None or at_a_death
            if bottom is not None and self._playing:  # A reset may play on before it restarts.
                self._compare((scored and scored.final) or 0.0, bottom.final or 0.0, bottom)
            if doubted and scored is not None:
                self.late_score = scored.final or 0.0
                self._real_enders.add(self._ender)
            self._partial = self._playing = False
        for meter in self._all:
            # A game that ended without a reset of its own has been restarted further down.
            meter.over = meter.over and (meter.final is not None or self.goes_on)
            meter.final = None
