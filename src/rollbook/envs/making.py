"""From what a user calls an env to a batch that speaks the step protocol."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

from rollbook.envs.driver import VectorDriver
from rollbook.envs.gym_single import MAX_SERIAL_ENVS, make_registered, serial_envs
from rollbook.envs.kinds import comes_from, vector_convention
from rollbook.envs.protocol import Envs
from rollbook.envs.proxy import Proxy, proxies_in
from rollbook.envs.recipe import Recipe, agreed, checked_call
from rollbook.envs.references import is_reference, resolve
from rollbook.errors import InputError, require

# The prefix of a name: (the library's module, its extra, our adapter's module).
FAMILIES = {"gymnax": ("gymnax", "gymnax", "rollbook.envs.gymnax")}


def is_ready(env: Any) -> bool:
    """Whether this is a live env, of which Rollbook cannot make a second."""
    stateless = comes_from(env, *(library for library, _, _ in FAMILIES.values()))
    return hasattr(env, "step") and not isinstance(env, type) and not stateless


def open_envs(recipe: Recipe, num_envs: int | None, default_num_envs: int) -> Envs:
    """`num_envs` is a demand, which a ready env must meet. `default_num_envs` is only a wish."""
    source, count = recipe.env, num_envs or default_num_envs
    if isinstance(source, str) and not is_reference(source):
        family, slash, name = source.partition("/")
        if slash and family in FAMILIES:
            return cast(Envs, _adapter(family).by_name(name, recipe, count))
        if source.endswith(".py"):
            raise InputError(f"name the env in the file too, as in {source}:MyEnv")
        bases = (make_registered(recipe) for _ in range(_serial_count(count)))
        return serial_envs(bases, recipe, ours=True, owned=True)

    make: Callable[[], Any] | None = None
    if isinstance(source, str | type) or (callable(source) and not hasattr(source, "step")):
        function = resolve(source) if isinstance(source, str) else source
        make = functools.partial(checked_call, function, **recipe.env_kwargs)
        env = make()
    else:
        recipe.refuse("the env is already built", "env_kwargs")
        env = _untracked(source)

    for family, (library, _, _) in FAMILIES.items():
        if comes_from(env[0] if isinstance(env, tuple) and env else env, library):
            return cast(Envs, _adapter(family).from_env(env, recipe, count))
    if convention := vector_convention(env):
        recipe.refuse("a vector env is used as it is", "wrappers", "action_repeat")
        if recipe.limit(own_limit := convention.time_limit()) != own_limit:
            recipe.refuse("a vector env is used as it is", "max_episode_steps")
        agreed("num_envs", num_envs, convention.num_envs, "a batch of")
        return VectorDriver(convention, recipe.columns, owned=make is not None)
    if make is None:
        if num_envs not in (None, 1):
            raise InputError(
                f"num_envs={num_envs} needs a function that makes the env, not one env"
            )
        return serial_envs([env], recipe, ours=False, owned=False)
    others = (_another(make(), env) for _ in range(_serial_count(count) - 1))
    return serial_envs(itertools.chain([env], others), recipe, ours=False, owned=True)


def _adapter(family: str) -> Any:
    library, extra, adapter = FAMILIES[family]
    require(library, extra)
    return require(adapter, extra)


def _serial_count(count: int) -> int:
    if count > MAX_SERIAL_ENVS:
        raise InputError(f"num_envs={count:,} is past the limit of {MAX_SERIAL_ENVS:,} Python envs")
    return count


def _another(env: Any, first: Any) -> Any:
    if getattr(env, "unwrapped", env) is getattr(first, "unwrapped", first):
        raise InputError(
            "the function returns the same env each time; make a new one, or num_envs=1"
        )
    return env


def _untracked(env: Any) -> Any:
    """Steps that Rollbook takes for an evaluation must not be counted as the user's training."""
    if issubclass(type(env), Proxy):
        env = env._set_aside()
    if proxies_in(env):
        raise InputError(
            "this env is tracked beneath its wrappers, so these steps would count as training; "
            "pass a function that makes a new env"
        )
    return env
