"""Each adapter beside its env stepped bare, in microseconds per call of `step`.

"track" rows step the env through `run.track`, with full logging. "play" rows step it through the
adapter that `train`, `collect` and `evaluate` use. Atari gets one thread: with two, its time
varies by more than any adapter costs.
"""

import sys
import tempfile
import time
from functools import partial

import numpy as np

from benchmarks.row import Row

SECONDS = 1.5


def rate(step, steps_a_call=1):
    step()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        for _ in range(5):
            step()
        count += 5
    return {"rate": count * steps_a_call / elapsed}


def gym_single():
    import gymnasium

    return gymnasium.make("CartPole-v1")


def gym_vector(mode):
    import gymnasium

    return gymnasium.make_vec("CartPole-v1", 8, mode)


def gym_watched():
    """Rewards are changed outside a recorder, so that each env is watched from inside."""
    import gymnasium
    from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward

    wrappers = [RecordEpisodeStatistics, partial(TransformReward, func=np.sign)]
    return gymnasium.make_vec("CartPole-v1", 8, "sync", wrappers=wrappers)


def sb3_normalised():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    return VecNormalize(make_vec_env("CartPole-v1", 8))


def envpool(name, **options):
    import envpool

    return envpool.make(name, "gymnasium", num_envs=8, **options)


def ale():
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("pong", 8, reward_clipping=False, num_threads=1)


def from_tests(name, *arguments):
    sys.path.append("tests")
    import counting_envs

    return getattr(counting_envs, name)(*arguments)


def stepper(env):
    """A function that takes one step of any host env."""
    if hasattr(env, "episode_length_buf"):
        return partial(env.step, None)
    result = env.reset()
    if hasattr(env, "agents"):
        return lambda: env.step(dict.fromkeys(env.agents, 0)) if env.agents else env.reset()
    if not hasattr(env, "num_envs"):
        return lambda: any(env.step(0)[2:4]) and env.reset()
    if not getattr(env, "is_async", False):
        return partial(env.step, np.zeros(env.num_envs, np.int64))
    ids = result[1]["env_id"]

    def step():
        ids[:] = env.step(np.zeros(len(ids), np.int64), ids)[-1]["env_id"]

    return step


def bare(make):
    return rate(stepper(make()))


def tracked(make):
    import rollbook as rb

    with tempfile.TemporaryDirectory() as folder, rb.Run(folder) as run:
        return rate(stepper(run.track(make())))


def opened(name, num_envs):
    from rollbook.envs.config import EnvConfig
    from rollbook.envs.make import open_envs

    return open_envs(
        EnvConfig(name, {"num_threads": 1} if name.startswith("ALE") else {}), num_envs, num_envs
    )


def played(name):
    envs = opened(name, 8)
    envs.reset(0)
    return rate(partial(envs.step, np.zeros(8, np.int64)))


def scanned(step, state):
    import jax

    scan = jax.jit(lambda state: jax.lax.scan(lambda s, _: step(s), state, length=20))
    states = [scan(state)[0]]

    def call():
        states[0] = jax.block_until_ready(scan(states[0]))[0]

    return rate(call, 20)


def compiled(name, actions):
    envs = opened(name, len(actions))
    return scanned(lambda state: envs.step(state, actions), envs.reset(0)[0])


def gymnax_bare(actions):
    import gymnax
    import jax

    env, params = gymnax.make("CartPole-v1")

    def step(carry):
        keys = jax.random.split(carry[0], len(actions) + 1)
        obs, state, *rest = jax.vmap(env.step, (0, 0, 0, None))(keys[1:], carry[1], actions, params)
        return (keys[0], state), (obs, rest)

    keys = jax.random.split(jax.random.PRNGKey(0), len(actions))
    return scanned(step, (keys[0], jax.vmap(env.reset, (0, None))(keys, params)[1]))


def brax_bare(actions):
    import jax
    from brax import envs

    env = envs.create("hopper", batch_size=len(actions))

    def step(state):
        state = env.step(state, actions)
        return state, (state.obs, state.reward, state.done)

    return scanned(step, jax.jit(env.reset)(jax.random.PRNGKey(0)))


def row(name, ours, theirs, environment="latest"):
    return Row(name, "µs", None, {"Rollbook": ours, "bare": theirs}, environment)


HOSTED = {
    "gymnasium-single": gym_single,
    "gymnasium-sync-8": partial(gym_vector, "sync"),
    "gymnasium-sync-8-watched": gym_watched,
    "sb3-normalised-8": sb3_normalised,
    "gymnasium-async-8": partial(gym_vector, "async"),
    "gymnasium-native-8": partial(gym_vector, "vector_entry_point"),
    "envpool-8": partial(envpool, "CartPole-v1"),
    "envpool-async-4-of-8": partial(envpool, "CartPole-v1", batch_size=4),
    "envpool-pong-8": partial(envpool, "Pong-v5", num_threads=1),
    "ale-pong-8": ale,
    "torch-4096": partial(from_tests, "simulator", 4096, 1000, "rsl_rl", True),
    "pettingzoo-2": partial(from_tests, "team", [{"A": 1, "B": 2}] * 100),
}
PLAYED = {
    "gymnasium-sync-8": "CartPole-v1",
    "envpool-8": "envpool/CartPole-v1",
    "ale-pong-8": "ALE/Pong-v5",
}
CHOICES, TORQUES = np.zeros(64, np.int32), np.zeros((64, 3), np.float32)
ROWS = [
    *(row(f"track-{k}", partial(tracked, make), partial(bare, make)) for k, make in HOSTED.items()),
    *(
        row(f"play-{k}", partial(played, name), partial(bare, HOSTED[k]))
        for k, name in PLAYED.items()
    ),
    row(
        "play-gymnax-64",
        partial(compiled, "gymnax/CartPole-v1", CHOICES),
        partial(gymnax_bare, CHOICES),
    ),
    row(
        "play-brax-hopper-64",
        partial(compiled, "brax/hopper", TORQUES),
        partial(brax_bare, TORQUES),
        "pinned",
    ),
]
