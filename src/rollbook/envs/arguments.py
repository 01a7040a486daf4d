"""The arguments that an env or a wrapper was made with, even if nothing kept a record of them.

Only what differs from the defaults is listed, so that an argument which a later version of a
library adds makes no difference. The env is only looked at, and may be in mid-episode.
"""

import functools
import inspect
import json
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rollbook.digests import JSON, code_digest, compared_value, is_users_class, json_digest
from rollbook.envs.wrappers import comes_from
from rollbook.masking import MASK
from rollbook.mutations import (
    FILE,
    Effects,
    Names,
    construction_of,
    draws,
    handed_out,
    is_seed,
    methods_of,
    reached_effects,
)

MAX_SHOWN = 200  # A value with more characters is kept as a digest.
# What Gymnasium and the vector libraries call how an env is batched, drawn, placed or seeded.
PLUMBING = {
    *("render_mode", "render_modes", "render_fps", "screen_width", "screen_height", "viewer"),
    *("num_envs", "batch_size", "num_threads", "thread_affinity_offset", "autoreset_mode"),
    *("vectorization_mode", "vector_kwargs", "disable_env_checker", "device", "sim_device"),
    *("spec", "metadata", "base_path", "gym_reset_return_info", "reward_threshold", "log_dir"),
    *("env", "venv", "verbose"),
}
_CALLS = frozenset(
    {"step", "reset", "render", "close", "seed", "step_async", "step_wait", "send", "recv"}
    | {"observation", "action", "reward", "observe", "action_masks", "_step", "_reset"}
)
_PHYSICS = ("opt.gravity", "opt.wind", "opt.timestep", "body_mass", "geom_friction", "geom_size")
_PHYSICS += ("dof_damping", "actuator_gear")  # type: ignore[assignment]
_SCALARS = bool, int, float, str, type(None), np.generic
_HIGHWAY_DISPLAY = {
    "offscreen_rendering",
    "real_time_rendering",
    "render_agent",
    "show_trajectories",
}
_first_seen: dict[int, dict[str, object]] = {}  # By the id of a live env or wrapper.


class Arguments(NamedTuple):
    given: dict[str, JSON]  # By parameter, and attributes that were set afterwards.
    derived: dict[str, JSON]  # Attributes that stand in for parameters which were not kept.
    unknown: frozenset[str]  # Parameters that have left no trace.
    inherited: frozenset[str]  # Those that the class gives to its base, and the user did not.


def effects_of_stepping(layer: object, called: Names = frozenset()) -> Effects:
    """`called` has the names that the wrappers around it mention."""
    kind: type = layer.__class__
    return reached_effects(kind, _CALLS | called)


def arguments_of(layer: Any, above: Effects, declared: Mapping[str, object] | None) -> Arguments:
    """`declared` are the keywords of its constructor, where a record says what they were."""
    kind: type = layer.__class__
    own = getattr(layer, "__dict__", {})
    made, effects = construction_of(kind), effects_of_stepping(layer, above.mentions)
    # The user's classes are always read the same way, so that a record makes no difference.
    declared = _recorded(layer, declared)
    trusted = None if is_users_class(kind) else declared
    state = effects.own | above.others
    names = [name for name in own if name not in state and not _is_plumbing(name)]
    kept = {made.kept[name]: own[name] for name in names if name in made.kept}
    if declared is None and is_users_class(kind):
        kept = _before_play(layer, effects.own - above.others) | kept
    lost = {name for name in made.defaults.keys() - kept.keys() if not _is_plumbing(name)}
    if trusted is not None:  # A function that a library hands to its own base class is no argument.
        kept = {name: each for name, each in kept.items() if not callable(each)}
    given = _unusual(kind, {**(trusted or {}), **kept})
    if comes_from(layer, "highway_env") and "config" in own:  # Its users edit this in place.
        edits = changed_from(layer.default_config(), own["config"])
        edits = {key: edits[key] for key in sorted(edits.keys() - _HIGHWAY_DISPLAY)}
        given.pop("config", None)
        given |= edits
    derived: dict[str, JSON] = {}
    if is_users_class(kind) and isinstance(layer, gymnasium.Env) and "num_envs" not in own:
        # In a single env, such as a factory, this is no number of envs.
        derived |= {n: _brief(own[n], n) for n in {"batch_size"} & own.keys() - state}
    unknown = set() if trusted is not None else set(lost)
    sets_anything = "setattr" in above.mentions | effects.mentions
    for name in names:
        value, sources = own[name], made.sources.get(name)
        if name in made.kept or made.is_volatile(name):
            continue
        if type(value).__name__ == "MjModel":
            derived |= _physics(value, above.others | effects.others)
        elif (
            sources
            and trusted is None
            and (sources & lost or (FILE in sources and name in made.by_user))
        ):
            if _is_data(value):
                derived[name] = _brief(value, name)
                unknown -= sources
        elif sources is None and name in methods_of(kind).keys() - _CALLS:  # It was replaced.
            code = code_digest(getattr(value, "__func__", value))
            given |= {name: f"@{code.digest[:8]}"} if code else {}
        elif sets_anything:
            continue
        elif name in made.literals or (sources is None and name in effects.mentions):
            usual = made.literals.get(name, getattr(kind, name, inspect.Parameter.empty))
            is_setting = _is_constant(value) and (_is_constant(usual) or is_users_class(kind))
            # One that begins empty is a cache or a log.
            is_table = isinstance(usual, dict | list) and usual and name in effects.mentions
            if (is_setting or (is_table and name not in handed_out(kind))) and not _same(
                value, usual
            ):
                given[name] = _brief(value, name)
        elif name in made.by_user and not sources and _is_constant(value):  # From a variable.
            derived[name] = _brief(value, name)
    takes_any = unknown & made.catch_alls
    unseen = {
        k: v for k, v in (declared or {}).items() if k in unknown or (takes_any and k not in kept)
    }
    given |= _unusual(kind, unseen)
    if declared is not None:
        unknown.clear()
    inherited = (made.defaults.keys() - _parameters(kind).keys()) | made.rebound
    inherited -= set(declared or ())
    return Arguments(dict(sorted(given.items())), derived, frozenset(unknown), frozenset(inherited))


def _before_play(layer: object, state: Names) -> dict[str, object]:
    """The arguments that it changes as it plays, if it had not played when it was first seen."""
    kind: type = layer.__class__
    made, own = construction_of(kind), getattr(layer, "__dict__", {})
    resets = reached_effects(kind, frozenset(["reset"]))
    redrawn = resets.own if draws(resets.mentions - {"seed"}) else frozenset()
    names = (state - redrawn) & made.kept.keys() & own.keys()
    if names and id(layer) not in _first_seen:
        has_played = any(
            not _same(own[name], made.literals[name])
            if name in made.literals
            else name not in made.sources and name not in made.kept
            for name in (state | {"_np_random"}) & own.keys()
        )
        weakref.finalize(layer, _first_seen.pop, id(layer), None)
        values = {made.kept[name]: own[name] for name in names if _is_constant(own[name])}
        _first_seen[id(layer)] = {} if has_played else values
    return _first_seen.get(id(layer), {})


def is_reached_into(env: Any, mentions: Names) -> bool:
    """Whether code with these names may have changed what the env's arguments do not show."""
    own = getattr(env, "__dict__", {})
    parts = {name for name in mentions & own.keys() if not _is_constant(own[name])}
    setters = (mentions & methods_of(env.__class__).keys()) - _CALLS
    return any(not (_is_plumbing(name) or name.endswith("_space")) for name in parts | setters)


def _recorded(layer: Any, declared: Mapping[str, object] | None) -> dict[str, object] | None:
    """Gymnasium's wrappers and `EzPickle` keep their arguments."""
    own = getattr(layer, "__dict__", {})
    if declared is not None:
        return dict(declared)
    if "_ezpickle_kwargs" in own:
        positional = zip(_parameters(layer.__class__), own["_ezpickle_args"], strict=False)
        return {**dict(positional), **own["_ezpickle_kwargs"]}
    return own.get("_saved_kwargs")


@functools.lru_cache(1024)
def _parameters(kind: type) -> dict[str, object]:
    found = {}
    with suppress(ValueError, TypeError):  # Compiled classes have no signature.
        parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
        found = {each.name: each.default for each in parameters}
    return found


def _unusual(kind: type, values: Mapping[str, object]) -> dict[str, JSON]:
    return changed_from(construction_of(kind).defaults | _parameters(kind), values)


def changed_from(usual: Mapping[str, object], values: Mapping[str, object]) -> dict[str, JSON]:
    found = {
        name: _brief(value, name)
        for name, value in values.items()
        if not _is_plumbing(name) and _is_data(value)
        if not _same(value, usual.get(name, inspect.Parameter.empty))
    }
    return {name: value for name, value in found.items() if value != MASK}


def _same(value: object, usual: object) -> bool:
    if value is usual or usual is inspect.Parameter.empty:
        return value is usual
    if type(value) in (int, float, str) and type(usual) in (int, float, str):
        return value == usual
    return bool(compared_value(value) == compared_value(usual))


@functools.lru_cache(4096)
def _is_plumbing(name: str) -> bool:
    return name.lstrip("_") in PLUMBING or is_seed(name) or name.startswith(("__", "_ezpickle"))


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, _SCALARS)


def _is_data(value: object) -> bool:
    """Anything but the env beneath a wrapper, or a physics engine's own objects."""
    kind = value.__class__
    engine = kind.__module__.partition(".")[0] in ("mujoco", "brax", "Box2D", "pygame")
    return not engine and not (hasattr(kind, "step") and hasattr(kind, "reset"))


def _brief(value: object, name: str) -> JSON:
    plain = _without_plumbing(compared_value({name: value})[name])  # Masking goes by the name.
    return plain if len(json.dumps(plain)) <= MAX_SHOWN else f"@{json_digest(plain)[:8]}"


def _without_plumbing(value: JSON) -> JSON:
    """A simulator's config has its seed, its width and its device at any depth."""
    if not isinstance(value, dict):
        return value
    return {key: _without_plumbing(each) for key, each in value.items() if not _is_plumbing(key)}


def _physics(model: Any, changed: Names) -> dict[str, JSON]:
    """People make variants of MuJoCo's tasks by writing into the model."""
    paths = (path.split(".") for path in _PHYSICS)
    arrays = (functools.reduce(getattr, path, model) for path in paths if path[-1] not in changed)
    return {"physics": json_digest([f"{x:.5g}" for array in arrays for x in np.ravel(array)])[:8]}
