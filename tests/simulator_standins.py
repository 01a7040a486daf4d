"""Small envs that behave as torch simulators and their wrappers do. Each step pays 1."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch.overrides import TorchFunctionMode

BOX = spaces.Box(-np.inf, np.inf, (1,))


class Waits(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        waits = ("cpu", "numpy", "item", "__bool__", "__array__", "nonzero", "__float__", "__int__")
        self.count += function.__name__ in waits
        return function(*arguments, **(keywords or {}))


class Physics:
    """The observation is the true age of the episode, whatever the counter says."""

    single_observation_space, single_action_space = spaces.Dict(policy=BOX), BOX

    def __init__(self, num_envs, limit=50, *, spread=False, finals=False):
        self.num_envs, self.max_episode_length, self.device = num_envs, limit, "cpu"
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(BOX, num_envs)
        self.spread, self.finals, self.extras, self.steps = spread, finals, {}, 0
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.age, self.rewards = torch.zeros(num_envs, 1), torch.ones(num_envs)
        self.random = torch.Generator().manual_seed(0)

    def observe(self):
        return {"policy": self.age.clone()}

    def restart(self, mask):
        self.age.masked_fill_(mask[:, None], 0)
        self.episode_length_buf.masked_fill_(mask, 0)
        if self.spread and mask.all():
            self.episode_length_buf.random_(1, self.max_episode_length, generator=self.random)

    def advance(self):
        self.steps += 1
        self.age += 1
        self.episode_length_buf += 1
        self.rewards.fill_(1)
        return self.episode_length_buf >= self.max_episode_length


class Direct(Physics, gym.Env):
    """Isaac Lab's. Its extras are one dict, in which `final_obs` stays until it is replaced."""

    def reset(self, seed=None, options=None):
        self.restart(torch.ones(self.num_envs, dtype=torch.bool))
        return self.observe(), self.extras

    def step(self, actions):
        timed_out = self.advance()
        if self.finals and timed_out.any():
            self.extras["final_obs"] = self.observe()
        self.restart(timed_out)
        return self.observe(), self.rewards, timed_out & False, timed_out, self.extras


class Warp(Direct):
    episode_length_buf = property(lambda env: env._buf, lambda env, new: vars(env).update(_buf=new))


class Marl(Direct):
    """Agent "a" is paid 1 and "b" 2. Only "a" ever terminates, which ends nothing."""

    possible_agents = ("a", "b")
    observation_spaces = action_spaces = dict.fromkeys(possible_agents, BOX)

    def observe(self):
        return {agent: self.age.clone() for agent in self.possible_agents}

    def step(self, actions):
        assert set(actions) == {"a", "b"}
        obs, rewards, never, timed_out, _ = super().step(actions)
        finals = self.extras.get("final_obs", {})
        extras = {agent: {"final_obs": final} for agent, final in finals.items()}
        flags = {"a": self.age[:, 0] == 2, "b": never}, dict.fromkeys(obs, timed_out)
        return obs, {"a": rewards, "b": 2 * rewards}, *flags, extras


class Mjlab(Physics):
    """Not a Gymnasium env, and with spaces of its own."""

    def __init__(self, num_envs, limit, *, auto_reset=True):
        super().__init__(num_envs, limit)
        self.cfg = SimpleNamespace(auto_reset=auto_reset)
        self.single_action_space = SimpleNamespace(shape=(1,), low=-np.inf, high=np.inf)

    def get_observations(self):
        return {"actor": self.age.clone(), "critic": self.age.repeat(1, 2)}

    def reset(self, *, seed=None, env_ids=None, options=None):
        everyone = torch.arange(self.num_envs)
        self.restart(torch.isin(everyone, everyone if env_ids is None else env_ids))
        return self.get_observations(), {}

    def step(self, actions):
        timed_out = self.advance()
        self.restart(timed_out & self.cfg.auto_reset)
        return self.get_observations(), self.rewards, timed_out & False, timed_out, {}


class LeggedGym(Physics):
    """rsl_rl 1's: five values of another meaning, and a reset that takes a step."""

    num_actions = 1

    def __init__(self, num_envs, limit, privileged):
        super().__init__(num_envs, limit)
        self.privileged = torch.zeros(num_envs, privileged) if privileged else None

    def get_observations(self):
        return self.age

    def reset(self):
        self.restart(torch.ones(self.num_envs, dtype=torch.bool))
        return self.step(None)[:2]

    def step(self, actions):
        self.restart(timed_out := self.advance())
        return self.age, self.privileged, self.rewards, timed_out, {"time_outs": timed_out}


class RslRl2:
    num_actions = 1

    def __init__(self, env):
        self.env, self.num_envs = env, env.unwrapped.num_envs
        env.reset()

    @property
    def episode_length_buf(self):
        return self.env.unwrapped.episode_length_buf

    @episode_length_buf.setter
    def episode_length_buf(self, counts):
        self.env.unwrapped.episode_length_buf = counts

    def get_observations(self):
        obs = self.env.unwrapped.observe()
        return obs["policy"], {"observations": obs}

    def reset(self):
        obs, _ = self.env.reset()
        return obs["policy"], {"observations": obs}

    def step(self, actions):
        obs, rewards, terminated, truncated, extras = self.env.step(actions)
        extras.update(time_outs=truncated, observations=obs)
        return obs["policy"], rewards, (terminated | truncated).long(), extras


def for_sb3(env):
    """As in Isaac Lab's wrapper, the reset's observation stands in for a missing final one."""
    from stable_baselines3.common.vec_env import VecEnv

    class OnHost(VecEnv):
        def __init__(self):
            self.env = env
            super().__init__(env.num_envs, BOX, spaces.Box(-1, 1, (1,)))

        def reset(self):
            return env.reset()[0]["policy"].numpy()

        def step_async(self, actions):
            self.actions = torch.as_tensor(actions)

        def step_wait(self):
            obs, rewards, terminated, truncated, extras = env.step(self.actions)
            dones, finals = (terminated | truncated).numpy(), extras.get("final_obs", obs)["policy"]
            infos = [
                {"TimeLimit.truncated": True, "terminal_observation": final} if done else {}
                for done, final in zip(dones, finals.numpy(), strict=True)
            ]
            return obs["policy"].numpy(), rewards.numpy(), dones, infos

        def get_attr(self, *arguments):
            return [None] * self.num_envs

        close = set_attr = env_method = env_is_wrapped = get_attr

    return OnHost()


class OnDevice(torch.Tensor):
    """Like a tensor on a GPU, it cannot be read by NumPy until it has been moved."""

    def __array__(self, *arguments, **keywords):
        raise TypeError("can't convert this tensor to numpy")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


class Tabletop(gym.Env):
    """ManiSkill's. Env i succeeds from step `lengths[i]` on, and is never reset unasked."""

    single_observation_space = single_action_space = BOX

    def __init__(self, lengths):
        self.lengths, self.num_envs = torch.tensor(lengths), len(lengths)
        self.observation_space = self.action_space = batch_space(BOX, self.num_envs)
        self._steps = torch.zeros(self.num_envs, dtype=torch.int32)

    @property
    def elapsed_steps(self):
        return self._steps

    def _observe(self):
        info = {"elapsed_steps": self._steps, "success": self._steps >= self.lengths}
        return self._steps[:, None].float(), info

    def reset(self, *, seed=None, options=None):
        self._steps[(options or {}).get("env_idx", slice(None))] = 0
        return self._observe()

    def step(self, actions):
        self._steps += 1
        obs, info = self._observe()
        values = torch.ones(self.num_envs), info["success"].clone(), self._steps >= 12
        return obs, *(each.as_subclass(OnDevice) for each in values), info


class TabletopVector(gym.vector.VectorEnv):
    def __init__(self, env, *, auto_reset=True, ignore_terminations=False):
        self._env, self.num_envs, self.metadata = env, env.num_envs, {"autoreset_mode": "SameStep"}
        self.single_observation_space = self.single_action_space = BOX
        self.auto_reset, self.ignore_terminations = auto_reset, ignore_terminations

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, actions):
        obs, rewards, terminated, truncated, info = self._env.step(actions)
        terminated &= not self.ignore_terminations
        if self.auto_reset and (done := terminated | truncated).any():
            final_info = {key: values.clone() for key, values in info.items()}
            finals = {"final_observation": obs.clone(), "final_info": final_info}
            obs, info = self.reset(options={"env_idx": done.nonzero()[:, 0]})
            info |= finals | {"_final_info": done, "_elapsed_steps": done}
        return obs, rewards, terminated, truncated, info

    def close_extras(self):
        pass


class Unbatched(gym.Wrapper):
    """ManiSkill's wrapper for one env on a CPU."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = self.action_space = BOX

    def reset(self, **options):
        return self.env.reset(**options)[0][0].numpy(), {}

    def step(self, action):
        obs, *values, _ = self.env.step(action)
        return obs[0].numpy(), *(each.item() for each in values), {}
