"""Building Gymnasium envs, by id or from a user's function."""

from collections.abc import Iterable
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rollbook.envs import wrappers as layers
from rollbook.envs.adapters.old_gym import OldGym
from rollbook.envs.config import EnvConfig, check_arguments, errors_explained
from rollbook.envs.scoring import RecordScorer, Scorer
from rollbook.envs.serial import SerialEnvs
from rollbook.envs.tap import Tap, TapScorer
from rollbook.episodes.scores import Reward
from rollbook.errors import InputError, unknown

MAX_SERIAL_ENVS = 16_384


def make_registered(config: EnvConfig) -> gymnasium.Env[Any, Any]:
    name, keywords = config.env, dict(config.env_kwargs)
    limit = config.limit(keywords.pop("max_episode_steps", None))
    with errors_explained(f"cannot make {name}"):
        try:
            spec = gymnasium.registry.get(name)
            if spec and isinstance(spec.entry_point, str):
                arguments = {**spec.kwargs, **keywords}
                arguments.pop("max_episode_steps", None)
                check_arguments(load_env_creator(spec.entry_point), **arguments)
            return gymnasium.make(name, max_episode_steps=limit, **keywords)
        except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
            raise InputError(f"cannot make {name}: {error}") from None
        except gymnasium.error.Error as error:
            if name in gymnasium.registry:
                raise InputError(f"cannot make {name}: {error}") from None
            raise unknown("env", name, gymnasium.registry) from None


def limited(env: gymnasium.Env[Any, Any], config: EnvConfig) -> gymnasium.Env[Any, Any]:
    """Under the configured time limit, unless it has that one already."""
    limit = config.limit(own := layers.time_limit(env))
    return gymnasium.wrappers.TimeLimit(env, limit) if limit and own is None else env


def serial_envs(bases: Iterable[Any], config: EnvConfig, *, ours: bool, owned: bool) -> SerialEnvs:
    """`ours` says that no user's wrapper lies inside the bases, so their reward is the raw one."""
    envs: list[gymnasium.Env[Any, Any]] = []
    scorers: list[Scorer | None] = []
    each: list[layers.Layers] = []
    for base in bases:
        env = base if ours else OldGym(base)
        scorer: Scorer | None
        scorer, inner = RecordScorer.of(base)
        each.append(inner)
        if config.wrappers:
            tap = Tap(env, scorer)
            env = config.wrap(tap)
            scorer = TapScorer(tap, layers.Layers.of(layers.wrapper_names(env)))
        envs.append(limited(env, config))
        scorers.append(scorer)
    own_repeat = layers.action_repeat(env)
    repeat = config.repeat(own_repeat)
    reward: Reward = "raw" if ours and inner.reward == "seen" else layers.weakest(each)
    added_repeat = 1 if own_repeat else repeat
    return SerialEnvs(envs, scorers, reward, config.columns, added_repeat, owned=owned)
