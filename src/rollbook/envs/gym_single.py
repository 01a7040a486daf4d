"""Building Gymnasium envs, by id or from a user's function."""

from collections.abc import Iterable
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rollbook.envs import layers
from rollbook.envs.old_gym import OldGym
from rollbook.envs.recipe import Recipe, check_arguments, failed
from rollbook.envs.scoring import RecordScorer, Scorer, Tap, TapScorer
from rollbook.envs.serial import SerialEnvs
from rollbook.episodes.scores import Reward
from rollbook.errors import InputError, RollbookError, unknown

MAX_SERIAL_ENVS = 16_384


def make_registered(recipe: Recipe) -> gymnasium.Env[Any, Any]:
    name = recipe.env
    try:
        spec = gymnasium.registry.get(name)
        if spec and isinstance(spec.entry_point, str):
            keywords = {**spec.kwargs, **recipe.env_kwargs}
            keywords.pop("max_episode_steps", None)
            check_arguments(load_env_creator(spec.entry_point), **keywords)
        limit = recipe.limit(recipe.env_kwargs.get("max_episode_steps"))
        return gymnasium.make(name, **{**recipe.env_kwargs, "max_episode_steps": limit})
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        raise InputError(f"cannot make {name}: {error}") from None
    except gymnasium.error.Error as error:
        if name in gymnasium.registry:
            raise InputError(f"cannot make {name}: {error}") from None
        raise unknown("env", name, gymnasium.registry) from None
    except RollbookError:
        raise
    except Exception as error:
        raise failed(f"cannot make {name}", error) from error


def serial_envs(bases: Iterable[Any], recipe: Recipe, *, ours: bool, owned: bool) -> SerialEnvs:
    """`ours` says that no user's wrapper lies inside the bases, so their reward is the raw one."""
    envs: list[gymnasium.Env[Any, Any]] = []
    scorers: list[Scorer | None] = []
    each: list[layers.Layers] = []
    for base in bases:
        env = base if ours else OldGym(base)
        own_limit = layers.time_limit(env)
        scorer: Scorer | None
        scorer, inner = RecordScorer.of(base)
        each.append(inner)
        if recipe.wrappers:
            tap = Tap(env, scorer)
            env = recipe.wrap(tap)
            scorer = TapScorer(tap, layers.Layers.of(layers.wrapper_names(env)))
            own_limit = layers.time_limit(env)
        limit = recipe.limit(own_limit)
        if limit is not None and own_limit is None:
            env = gymnasium.wrappers.TimeLimit(env, limit)
        envs.append(env)
        scorers.append(scorer)
    own_repeat = layers.action_repeat(env)
    repeat = recipe.repeat(own_repeat)
    reward: Reward = "raw" if ours and inner.reward == "seen" else layers.weakest(each)
    return SerialEnvs(
        envs, scorers, reward, recipe.columns, 1 if own_repeat else repeat, owned=owned
    )
