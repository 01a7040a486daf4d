"""Envs in the old Gym manner: four values from `step`, and only an observation from `reset`."""

import inspect
from typing import Any

import gymnasium
from gymnasium import spaces

from rollbook.envs.config import takes_any_keyword
from rollbook.envs.wrappers import walk
from rollbook.errors import InputError


def two_values(result: Any) -> tuple[Any, dict[str, Any]]:
    """Either manner's reset as (obs, info)."""
    with_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    return result if with_info else (result, {})


def five_values(result: Any) -> Any:
    """Either manner's step as (obs, reward, terminated, truncated, info)."""
    if len(result) == 5:
        return result
    if len(result) != 4:
        raise InputError(f"the env's step() returned {len(result)} values; it must return 5 (or 4)")
    obs, reward, done, info = result
    timed_out = bool(done and info and info.get("TimeLimit.truncated"))
    return obs, reward, bool(done) and not timed_out, timed_out, info or {}


def final_values(result: Any) -> Any:
    """The ending step's own observation and info, which 0.29's `AutoResetWrapper` sets aside."""
    if (info := result[4]) and "final_info" in info:
        obs = info.get("final_observation", info.get("final_obs", result[0]))
        return obs, *result[1:4], info["final_info"]
    return result


class OldGym(gymnasium.Env[Any, Any]):
    """Gives any single env Gymnasium's manner. One that has it already passes through."""

    def __init__(self, env: Any):
        for name in ("reset", "step", "observation_space", "action_space"):
            if getattr(env, name, None) is None:
                raise InputError(f"{type(env).__name__} is not an env: it has no {name}")
        self.env = env
        self.observation_space = as_gymnasium_space(env.observation_space)
        self.action_space = as_gymnasium_space(env.action_space)
        # Wrappers pass any keyword on, so the first layer that names its own decides.
        signatures = (inspect.signature(layer.reset) for layer in walk(env))
        named = (each.parameters for each in signatures if not takes_any_keyword(each))
        self._takes_seed = "seed" in next(named, ["seed"])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self._takes_seed:
            result = self.env.reset(seed=seed, **({"options": options} if options else {}))
        else:
            if seed is not None and callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            result = self.env.reset()
        return two_values(result)

    def step(self, action: Any) -> Any:
        return final_values(five_values(self.env.step(action)))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)


def as_gymnasium_space(space: Any) -> gymnasium.Space[Any]:
    """Gymnasium's twin of a space from the `gym` package."""
    if isinstance(space, gymnasium.Space):
        return space
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Tuple":
            return spaces.Tuple([as_gymnasium_space(each) for each in space.spaces])
        case "Dict":
            parts = {key: as_gymnasium_space(each) for key, each in space.spaces.items()}
            return spaces.Dict(parts)
    raise InputError(f"{space!r} is not a Gymnasium space")
