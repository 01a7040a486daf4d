"""One suite for every adapter: Rollbook's rows against a count taken inside the env."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import counting_envs
import gymnasium as gym
import numpy as np
import pytest
from toys import MODES, Scripted, needs, vector

import rollbook as rb
from rollbook.trees import tree_leaves


class Counter(Scripted):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.state = self.np_random.integers(1, 8), np.zeros(2, np.float32)
        return self.state.copy(), {}

    def step(self, action):
        reward = self.np_random.integers(-4, 12) / 4
        self.state += (1, reward)
        done = self.state[0] == self.length
        return self.state.copy(), reward, done and self.length < 5, done and self.length >= 5, {}


class OldCounter:
    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self):
        self.inner = Counter()

    def reset(self):
        return self.inner.reset()[0]

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.inner.step(action)
        return obs, reward, terminated or truncated, {"TimeLimit.truncated": truncated}


def observed(index):
    """A column that holds the env's own count, from its final observation."""
    return rb.Column(lambda step: tree_leaves(step.obs)[0][..., index], "last")


def pool(name, **options):
    import envpool

    return envpool.make(name, "gymnasium", num_envs=4, **options)


def brax_wrapped():
    from brax.envs.wrappers import training

    return training.wrap(counting_envs.brax_env(), episode_length=5)


class Case(NamedTuple):
    make: Callable
    actions: Callable = lambda count: np.zeros(count, np.int64)
    columns: dict = {"steps": observed(0), "total": observed(1)}  # noqa: RUF012


def still(count):
    return np.zeros((count, 1), np.float32)


# CartPole pays 1 a step, so EnvPool's own step counter is the return too.
ELAPSED = {"steps": "elapsed_step:last", "total": "elapsed_step:last"}
CASES = {
    "single": (Case(lambda: Counter), ()),
    "old gym": (Case(lambda: OldCounter), ()),
    **{f"sync {mode}": (Case(partial(vector, [Counter] * 4, mode)), ()) for mode in MODES},
    **{
        f"async {mode}": (Case(partial(vector, [Counter] * 4, mode, gym.vector.AsyncVectorEnv)), ())
        for mode in MODES
    },
    "envpool by name": (Case(lambda: "envpool/CartPole-v1", columns=ELAPSED), ("envpool",)),
    "envpool sync": (Case(partial(pool, "CartPole-v1"), columns=ELAPSED), ("envpool",)),
    "envpool async": (
        Case(partial(pool, "CartPole-v1", batch_size=2), columns=ELAPSED),
        ("envpool",),
    ),
    "gymnax": (Case(counting_envs.gymnax_env), ("gymnax",)),
    "brax bare": (Case(counting_envs.brax_env, still), ("brax",)),
    "brax wrapped": (Case(brax_wrapped, still), ("brax",)),
    "rsl_rl": (Case(counting_envs.simulator, still), ("rsl_rl",)),
    "isaac": (Case(partial(counting_envs.simulator, manner="isaac"), still), ("rsl_rl",)),
}
every_adapter = pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name, marks=needs(*used)) for name, (case, used) in CASES.items()],
)
pytestmark = pytest.mark.filterwarnings("ignore:.*(precision lowered|fork)")


@pytest.fixture
def env(case):
    made = case.make()
    yield made
    if isinstance(made, gym.vector.VectorEnv):
        made.close()


def policy_for(case):
    return lambda obs: case.actions(len(tree_leaves(obs)[0]))


def agree(episodes):
    assert len(episodes) > 2
    assert episodes.lengths.tolist() == episodes["steps"].tolist()
    assert episodes.returns.tolist() == episodes["total"].tolist()


@every_adapter
def test_evaluate(case, env):
    episodes = rb.evaluate(policy_for(case), env, 22, columns=case.columns)
    assert episodes.ids.tolist() == list(range(22))
    agree(episodes)


@every_adapter
@pytest.mark.parametrize("batch_mode", ["truncate_episodes", "complete_episodes"])
def test_collect(case, env, batch_mode):
    options = {"num_envs": 4, "batch_mode": batch_mode, "columns": case.columns}
    rollout = rb.collect(policy_for(case), env, 200, **options)
    agree(rollout.episodes)
    for number, total in zip(rollout.episodes.ids, rollout.episodes.returns, strict=True):
        own = rollout.episode == number
        assert rollout.rewards[own].sum() == total
        assert (rollout.terminated | rollout.truncated)[own].tolist() == [False] * (
            own.sum() - 1
        ) + [True]
        if case.columns is not ELAPSED:
            assert tree_leaves(rollout.next_obs)[0][own][-1, :2].tolist() == [own.sum(), total]


@needs("jax")
@every_adapter
@pytest.mark.parametrize("batch_mode", ["truncate_episodes", "complete_episodes"])
def test_train(case, env, batch_mode):
    settings = {"steps": 500, "num_envs": 4, "rollout_steps": 16, "epochs": 1, "hidden": 4}
    settings |= {"batch_mode": batch_mode, "columns": case.columns, "eval_every": 0}
    result = rb.train("ppo", env, progress=False, **settings)
    agree(result.episodes)
    assert result.run.books.balanced
    assert result.steps == 500 or (batch_mode == "complete_episodes" and result.steps > 496)
    if result.evaluation is not None:
        agree(result.evaluation)


@every_adapter
def test_track(case, env):
    if (
        isinstance(env, str)
        or type(env).__module__.startswith("brax")
        or not hasattr(env, "num_envs")
    ):
        env = env() if isinstance(env, type) else None
    with rb.Run("run") as run:
        if env is None:
            with pytest.raises(rb.InputError, match=r"takes an env|run\.record"):
                run.track(case.make())
            return
        tracked = run.track(env, case.columns)
        result = tracked.reset() if hasattr(env, "reset") else None
        for _ in range(120):
            result = step_any(tracked, case, result)
    data = rb.read("run")
    agree(data.episodes)
    assert data.books.balanced


def step_any(env, case, last):
    if not hasattr(env, "num_envs"):
        result = env.step(0)
        return env.reset() if any(result[2:-1]) else result
    if hasattr(env, "recv"):
        ids = last[-1]["env_id"]
        env.send(case.actions(len(ids)), ids)
        return env.recv()
    result = env.step(case.actions(env.num_envs))
    if "DISABLED" in str(getattr(env, "autoreset_mode", "")) and (result[2] | result[3]).any():
        env.reset(options={"reset_mask": result[2] | result[3]})
    return result
