"""From what a user calls an env to a batch that speaks the step protocol."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any, cast

from rollbook.envs.gym_single import MAX_SERIAL_ENVS, make_registered, serial_envs
from rollbook.envs.kinds import compiled_adapter, vector_convention
from rollbook.envs.layers import comes_from
from rollbook.envs.pettingzoo import Team
from rollbook.envs.protocol import Envs
from rollbook.envs.proxy import is_tracked, proxies_in, set_aside
from rollbook.envs.recipe import Recipe, agreed, checked_call
from rollbook.envs.references import is_reference, resolve
from rollbook.errors import InputError, require

# The prefix of a name: (the library's module, the extra that installs it, our adapter).
FAMILIES = {
    "ALE": ("ale_py", "atari", "ale"),
    "brax": ("brax", "brax", "brax"),
    "envpool": (None, "envpool", "envpool"),  # Its adapter must be the one to import it.
    "gymnax": ("gymnax", "gymnax", "gymnax"),
    "playground": ("mujoco_playground", "playground", "brax"),
}


def is_name(source: Any) -> bool:
    return isinstance(source, str) and not is_reference(source)


def is_ready(env: Any) -> bool:
    """Whether this is a live env, of which Rollbook cannot make a second."""
    return hasattr(env, "step") and not isinstance(env, type) and not compiled_adapter(env)


def open_envs(
    recipe: Recipe, num_envs: int | None, default_num_envs: int, *, for_training: bool = False
) -> Envs:
    """`num_envs` is a demand, which a ready env must meet. `default_num_envs` is only a wish.

    Training is seeded once, which lets some envs take a quicker way.
    """
    count = num_envs or default_num_envs
    if is_name(recipe.env):
        if family := family_envs(recipe, count):
            return family.seeded_once() if for_training else family
        bases = (make_registered(recipe) for _ in range(_serial_count(count)))
        return serial_envs(bases, recipe, ours=True, owned=True)

    env, make = built(recipe)
    if adapter := compiled_adapter(env):
        return cast(Envs, importlib.import_module(adapter).from_env(env, recipe, count))
    if comes_from(env, "pettingzoo"):
        recipe.refuse("a multi-agent env is used as it is", "max_episode_steps", "action_repeat")
        return Team(recipe.wrap(env), owned=make is not None)
    if convention := vector_convention(env):
        recipe.refuse("a vector env is used as it is", "wrappers", "action_repeat")
        recipe.add_no_limit(convention.time_limit(), "a vector env is used as it is")
        agreed("num_envs", num_envs, convention.num_envs, "a batch of")
        return convention.driver(recipe.columns, owned=make is not None)
    if make is None:
        if num_envs not in (None, 1):
            raise InputError(f"num_envs={num_envs} needs a function that makes envs, not one env")
        return serial_envs([env], recipe, ours=False, owned=False)
    others = (_another(make(), env) for _ in range(_serial_count(count) - 1))
    return serial_envs(itertools.chain([env], others), recipe, ours=False, owned=True)


def family_envs(recipe: Recipe, count: int) -> Envs | None:
    """A named env that is built as a batch. None for one that `gymnasium.make` builds."""
    if recipe.env.endswith(".py"):
        raise InputError(f"name the env in the file too, as in {recipe.env}:MyEnv")
    prefix, _, name = recipe.env.partition("/")
    if prefix == "ALE" or (not name and "NoFrameskip-v" in prefix):
        prefix, name = "ALE", recipe.env
    if prefix not in FAMILIES or not name:
        return None
    library, extra, adapter = FAMILIES[prefix]
    if library:
        require(library, extra)
    if prefix == "ALE" and (recipe.wrappers or "obs_type" in recipe.env_kwargs):
        return None  # The preprocessing is then the user's.
    return cast(Envs, require(f"rollbook.envs.{adapter}", extra).by_name(name, recipe, count))


def built(recipe: Recipe) -> tuple[Any, Callable[[], Any] | None]:
    """The user's own env object, and the function that makes more of them, if there is one."""
    source = recipe.env
    if isinstance(source, str | type) or (callable(source) and not hasattr(source, "step")):
        function = resolve(source) if isinstance(source, str) else source
        make = functools.partial(checked_call, function, **recipe.env_kwargs)
        env = make()
        if env is None:
            raise InputError("the function that makes the env returned None")
        # A function may hand back the one simulator, which is then not Rollbook's to close.
        return _untracked(env), None if proxies_in(env) else make
    recipe.refuse("the env is already built", "env_kwargs")
    return _untracked(source), None


def _serial_count(count: int) -> int:
    if count > MAX_SERIAL_ENVS:
        raise InputError(f"num_envs={count:,} is past the limit of {MAX_SERIAL_ENVS:,} Python envs")
    return count


def _another(env: Any, first: Any) -> Any:
    if getattr(env, "unwrapped", env) is getattr(first, "unwrapped", first):
        raise InputError("the function returns the same env each time; it must make a new one")
    return env


def _untracked(env: Any) -> Any:
    """Steps that Rollbook takes for an evaluation must not be counted as the user's training."""
    if is_tracked(env):
        return set_aside(env)
    if proxies_in(env):
        raise InputError(
            "this env is tracked beneath its wrappers, so these steps would count as training; "
            "track the outermost wrapper, or pass a function that makes a new env"
        )
    return env
