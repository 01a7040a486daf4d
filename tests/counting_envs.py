"""For each library, an env that keeps its own count, and puts it where a test can read it.

Each observes (steps so far, return so far), so its last observation is the truth about an episode.
"""

import numpy as np
from gymnasium import spaces


def brax_env(longest=7):
    import jax
    import jax.numpy as jnp
    from brax.envs.base import Env, State

    class BraxCounter(Env):
        """With `longest=None` it pays 1 a step and never ends."""

        observation_size, action_size, backend = 3, 1, "none"

        def reset(self, key):
            length = jax.random.randint(key, (), 1, longest + 1) if longest else 10**6
            obs = jnp.array([0, 0, length + jax.random.uniform(key) / 2])
            return State(obs, obs, jnp.zeros(()), jnp.zeros(()), {"term": jnp.zeros(())})

        def step(self, state, action):
            t, total, length = state.pipeline_state
            reward = (t + 1) / 4 if longest else jnp.ones(())
            obs = jnp.array([t + 1, total + reward, length])
            state.metrics.update(term=reward / 2)
            done = (t + 1 >= jnp.floor(length)).astype(float)
            return state.replace(pipeline_state=obs, obs=obs, reward=reward, done=done)

    return BraxCounter()


def gymnax_env():
    import jax
    import jax.numpy as jnp
    from flax import struct
    from gymnax.environments import environment
    from gymnax.environments import spaces as gymnax_spaces

    @struct.dataclass
    class State:
        time: int
        total: float
        length: int

    class GymnaxCounter(environment.Environment):
        default_params = environment.EnvParams(max_steps_in_episode=5)

        def reset_env(self, key, params):
            return jnp.zeros(2), State(0, 0.0, jax.random.randint(key, (), 1, 8))

        def step_env(self, key, state, action, params):
            reward = jax.random.randint(key, (), -4, 12) / 4
            state = State(state.time + 1, state.total + reward, state.length)
            obs = jnp.array([state.time, state.total])
            return obs, state, reward, self.is_terminal(state, params), {}

        def is_terminal(self, state, params):
            folds_the_limit_in = not hasattr(self, "is_truncated")
            timed_out = folds_the_limit_in & (state.time >= params.max_steps_in_episode)
            return (state.time >= state.length) | timed_out

        def observation_space(self, params):
            return gymnax_spaces.Box(-100, 100, (2,))

        def action_space(self, params):
            return gymnax_spaces.Discrete(2)

    return GymnaxCounter()


def simulator(num_envs=4, limit=10, manner="rsl_rl", steady=False):
    """Like Isaac Lab's: reused buffers, resets within the step, and a counter open to others."""
    import gymnasium as gym
    import torch
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class Physics:
        def __init__(self):
            self.num_envs, self.num_actions, self.device, self.cfg = num_envs, 1, "cpu", {}
            self.max_episode_length, self.truth = limit, []
            self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
            self.state, self.rewards = torch.zeros(num_envs, 2), torch.zeros(num_envs)
            self.random = torch.Generator().manual_seed(0)

        def advance(self):
            draws = torch.randint(-4, 12, (num_envs,), generator=self.random)
            self.rewards[:] = 1 if steady else draws / 4
            self.episode_length_buf += 1
            self.state += torch.stack([torch.ones(num_envs), self.rewards], dim=1)
            fell, timed_out = (draws < -2) & (not steady), self.episode_length_buf >= limit
            done, final = fell | timed_out, self.state.clone()
            whole = done & (self.state[:, 0] == self.episode_length_buf)
            self.truth += [(total, int(t)) for t, total in final[whole].tolist()]
            self.state[done], self.episode_length_buf[done] = 0, 0
            return fell, timed_out & ~fell, final

    class RslRl(Physics, VecEnv):
        def get_observations(self):
            return TensorDict({"policy": self.state.clone()}, [num_envs])

        def step(self, actions):
            fell, timed_out, final = self.advance()
            extras = {
                "time_outs": timed_out,
                "final_obs": TensorDict({"policy": final}, [num_envs]),
            }
            return self.get_observations(), self.rewards, (fell | timed_out).long(), extras

    class IsaacLab(Physics, gym.Env):
        single_observation_space = spaces.Dict(policy=spaces.Box(-np.inf, np.inf, (2,)))
        single_action_space = spaces.Box(-np.inf, np.inf, (1,))

        def reset(self, seed=None, options=None):
            self.state[:] = 0
            self.episode_length_buf = torch.randint(limit, (num_envs,), generator=self.random)
            return {"policy": self.state}, {}

        def step(self, actions):
            fell, timed_out, final = self.advance()
            return (
                {"policy": self.state},
                self.rewards,
                fell,
                timed_out,
                {"final_obs": {"policy": final}},
            )

    return {"rsl_rl": RslRl, "isaac": IsaacLab}[manner]()


def team(script):
    """A PettingZoo env that pays script[t], a dict by agent. Agents stay while they are named."""
    from pettingzoo import ParallelEnv

    class Team(ParallelEnv):
        def observation_space(self, agent):
            return spaces.Discrete(99)

        def action_space(self, agent):
            return spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.t, self.agents = 0, list(script[0])
            return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

        def step(self, actions):
            assert set(actions) == set(self.agents)
            paid, self.t = script[self.t], self.t + 1
            self.agents = [
                agent for agent in paid if self.t < len(script) and agent in script[self.t]
            ]
            left = {agent: agent not in self.agents for agent in paid}
            infos = {agent: {} for agent in paid}
            return dict.fromkeys(paid, self.t), paid, left, dict.fromkeys(paid, False), infos

    return Team()
