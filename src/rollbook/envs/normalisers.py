"""Observation normalisers that live in a user's wrappers.

A policy must be evaluated on the statistics that it was trained with, frozen, and applied at the
same place among the wrappers.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rollbook.envs.hooks import Hooks
from rollbook.envs.subenvs import SubEnvs
from rollbook.envs.wrappers import (
    is_from_gym,
    is_instance,
    keeps_observations,
    walk,
    walk_with_sub_envs,
)
from rollbook.errors import InputError


@dataclass(frozen=True)
class Normaliser:
    """A copy of one wrapper's statistics."""

    name: str
    moments: Any  # Its `obs_rms`: running moments, or a dict of them by observation key.
    epsilon: float | None  # None for a class whose formula is not known.
    clip: float
    above: tuple[str, ...]  # The wrappers that may change its output, outermost first.

    @property
    def shapes(self) -> dict[object, tuple[int, ...]]:
        by_key = self.moments if isinstance(self.moments, dict) else {None: self.moments}
        return {key: np.shape(each.mean) for key, each in by_key.items()}

    def fits(self, space: Any) -> bool:
        parts = getattr(space, "spaces", None)
        shapes = {k: v.shape for k, v in parts.items()} if isinstance(parts, dict) else {}
        return self.shapes.items() <= {None: space.shape, **shapes}.items()

    def __call__(self, obs: Any) -> Any:
        def scaled(values: Any, moments: Any) -> Any:
            standard = (np.asarray(values) - moments.mean) / np.sqrt(moments.var + self.epsilon)
            return np.clip(standard, -self.clip, self.clip).astype(np.float32)

        if isinstance(self.moments, dict):
            return {**obs, **{key: scaled(obs[key], each) for key, each in self.moments.items()}}
        return scaled(obs, self.moments)


@dataclass(frozen=True)
class Statistics:
    """Those of a training env, as they stand."""

    normalisers: list[Normaliser]
    env: Any
    asked_for: bool  # Whether they are known to be wanted, even in an env with no normaliser.

    @classmethod
    def of(cls, env: Any, *, asked_for: bool) -> "Statistics | None":
        return cls(found, env, asked_for) if (found := normalisers_in(env)) else None

    def suit(self, env: Any) -> bool:
        """Whether the env has normalisers of its own that can take these."""
        return [each.shapes for each in normalisers_in(env)] == [e.shapes for e in self.normalisers]

    def given_to(self, env: Any) -> AbstractContextManager[None]:
        own = any(layer is self.env for layer in walk(env))
        return _frozen(env, None if own else self.normalisers)

    @contextmanager
    def watched(self) -> Iterator[list[str]]:
        """Yields a list that grows whenever somebody looks at the live statistics."""
        reads: list[str] = []

        def look(moments: object, name: str) -> object:
            reads.append(name)
            return object.__getattribute__(moments, name)

        def ask(
            call: Callable[..., object], /, name: str, *args: object, **options: object
        ) -> object:
            reads.extend([name] if "obs_rms" in (name, *args) else [])
            return call(name, *args, **options)

        layers = list(walk_with_sub_envs(self.env))
        live = {
            id(each): each for layer in filter(_normalises, layers) for each in _each(layer.obs_rms)
        }
        with ExitStack() as stack:
            hooks = stack.enter_context(closing(Hooks()))
            for layer in filter(SubEnvs.of, layers):
                hooks.add_to_all(layer, ("call", "get_attr"), ask)
            for moments in live.values():
                stack.callback(setattr, moments, "__class__", kind := type(moments))
                moments.__class__ = type(kind.__name__, (kind,), {"__getattribute__": look})
            yield reads


def _normalises(layer: object) -> bool:
    own = getattr(layer, "__dict__", {})
    return "obs_rms" in own and own.get("norm_obs", True)


def normalising_layers(env: Any) -> list[Any]:
    """The wrappers that keep running statistics, outermost first."""
    return list(filter(_normalises, walk(env)))


def normalisers_in(env: Any, above: tuple[str, ...] = ()) -> list[Normaliser]:
    """Outermost first. Of a vector env's sub-envs, those of the first."""
    found = []
    *wrappers, core = walk(env)
    for layer in (*wrappers, core):
        if _normalises(layer):
            known = is_from_gym(layer, "NormalizeObservation") or _is_vec_normalize(layer)
            epsilon, clip = layer.epsilon if known else None, vars(layer).get("clip_obs", np.inf)
            moments = copy.deepcopy(layer.obs_rms)
            found.append(Normaliser(layer.__class__.__name__, moments, epsilon, clip, above))
        elif layer is not core and not keeps_observations(layer):
            above += (layer.__class__.__name__,)
    if sub_envs := SubEnvs.of(core):
        found += sub_envs.call_first(partial(normalisers_in, above=above))
    return found


def _is_vec_normalize(layer: object) -> bool:
    return is_instance(layer, "stable_baselines3", "VecNormalize")


def refuse_normalisers(envs: Sequence[Any]) -> None:
    if found := [each for env in envs for each in normalisers_in(env)]:
        raise InputError(
            f"{found[0].name} keeps statistics that evaluations and saved policies would "
            "lack; remove it, and normalise_obs will do its job"
        )


@contextmanager
def _frozen(env: Any, trained: Sequence[Normaliser] | None) -> Iterator[None]:
    """Stop the env's own normalisers from learning, after giving them the `trained` statistics."""
    *_, core = walk(env)
    outer = len(normalising_layers(env))
    with ExitStack() as stack:
        _freeze(trained and trained[:outer], env)
        stack.callback(_thaw, env)
        if sub_envs := SubEnvs.of(core):
            sub_envs.call(partial(_freeze, trained and trained[outer:]))
            stack.callback(sub_envs.call, _thaw)
        yield


def _freeze(trained: Sequence[Normaliser] | None, env: Any) -> None:
    for number, layer in enumerate(normalising_layers(env)):
        if trained:
            layer.obs_rms = copy.deepcopy(trained[number].moments)
            if _is_vec_normalize(layer) and trained[number].epsilon is not None:
                layer.epsilon, layer.clip_obs = trained[number].epsilon, trained[number].clip
        for moments in _each(layer.obs_rms):
            moments.update = _ignore


def _thaw(env: Any) -> None:
    for layer in normalising_layers(env):
        for moments in _each(layer.obs_rms):
            vars(moments).pop("update", None)


def _ignore(batch: object) -> None:
    pass


def _each(moments: Any) -> list[Any]:
    return list(moments.values()) if isinstance(moments, dict) else [moments]


@contextmanager
def with_normaliser(
    env: Any, space: Any, trained: Sequence[Normaliser]
) -> Iterator[Normaliser | None]:
    """Put the normaliser into an env that has none, beneath the wrappers that followed it.

    If there were none, it is yielded instead, to be applied to what the env returns.
    """
    first = trained[0]
    unknown = len(trained) > 1 or first.epsilon is None or normalisers_in(env)
    if unknown or not (first.above or first.fits(space)):
        raise _not_wrapped_alike(first)
    if not first.above:
        yield first
        return
    changing = [layer for layer in list(walk(env))[:-1] if not keeps_observations(layer)]
    if tuple(layer.__class__.__name__ for layer in changing[: len(first.above)]) != first.above:
        raise _not_wrapped_alike(first)
    _, beneath, *_ = walk(changing[len(first.above) - 1])
    hooks = Hooks()
    for methods in ("step_wait",) if hasattr(type(beneath), "step_wait") else ("step",), ("reset",):
        hooks.add_to_all(beneath, methods, partial(_with_normalised_obs, first))
    try:
        yield None
    finally:
        hooks.close()


def _not_wrapped_alike(trained: Normaliser) -> InputError:
    return InputError(
        f"training normalised its observations with {trained.name}, so evaluation needs an env "
        "with that wrapper in the same place; pass a function that makes one"
    )


def _with_normalised_obs(
    normaliser: Normaliser, call: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    result = call(*args, **options)
    if not isinstance(result, tuple):
        return normaliser(result)
    for info in result[-1] if isinstance(result[-1], list | tuple) else ():
        if (final := info.get("terminal_observation")) is not None:
            info["terminal_observation"] = normaliser(final)
    return normaliser(result[0]), *result[1:]
