from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

jax = pytest.importorskip("jax")

from gymnasium import spaces
from toys import MODES, Scripted, vector

import rollbook as rb
from rollbook.algorithms import dqn
from rollbook.envs.config import EnvConfig
from rollbook.envs.make import open_envs
from rollbook.replay import buffer, frames, memory
from rollbook.rollouts.collector import Collector, player_for


class Numbered(gym.Env):
    """Every frame has a number of its own, from which the test knows all that follows it."""

    action_space = spaces.Discrete(2)

    def __init__(self, depth, log):
        image = spaces.Box(0, 255, (4, 6, 6), np.uint8)
        self.observation_space = spaces.Dict(image=image, number=spaces.Box(0, np.inf, (1,)))
        self.depth, self.log = depth, log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 12)
        return self.observe(4), {}

    def step(self, action):
        before, self.left = self.log[self.number], self.left - 1
        # Now and then, a stack does not shift as stacks do.
        obs = self.observe(4 if self.np_random.random() < 0.1 else 4 // self.depth)
        reward, ending = float(self.np_random.integers(9)), self.np_random.integers(1, 4)
        flags = bool(not self.left and ending & 1), bool(not self.left and ending & 2)
        before.update(action=action, reward=reward, next=self.number, flags=flags)
        return obs, reward, *flags, {}

    def observe(self, new):
        fresh = self.np_random.integers(0, 256, (new, 6, 6), np.uint8)
        self.image = fresh if new == 4 else np.concatenate([self.image[new:], fresh])
        self.number = len(self.log)
        self.log.append({"image": self.image})
        return {"image": self.image, "number": np.float32([self.number])}


def filled(env, num_envs, batches, rows, capacity):
    envs = open_envs(EnvConfig(env), num_envs, 1)
    settings = rb.Settings(buffer_size=capacity, num_envs=num_envs, rollout_steps=rows, hidden=())
    learner = dqn.create(settings, envs.observation_space, envs.action_space)
    actor = learner.policy(learner.init(np.random.default_rng(0), num_envs))
    collector = Collector(player_for(envs, actor), rb.Tracker(num_envs), np.random.default_rng(0))
    collector.reset(actor, 0)
    for _ in range(batches):
        learner.replay.add(collector.collect(actor, rows))
    return learner.replay


def drawn(replay, n_step, count=3000):
    draws = replay.draw(np.random.default_rng(0), (count,), n_step, 0.5)
    return draws, *jax.device_get(buffer.gathered(replay.storage, draws))


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize(("depth", "rows", "capacity"), [(4, 5, 200), (1, 1, 40), (4, 6, 18)])
def test_every_sample_is_what_the_env_did(mode, depth, rows, capacity, monkeypatch):
    monkeypatch.setattr(frames, "ROOMY_BYTES", 0)  # So frames run out before transitions do.
    log = []

    def make():
        return Numbered(depth, log)

    replay = filled(make if mode is None else vector([make] * 3, mode), 3, 50, rows, capacity)
    assert replay.frames[0].depth == depth
    assert replay.added == sum("next" in entry for entry in log) > capacity >= len(replay)
    draws, start, end = drawn(replay, 3)
    numbers = start.obs[1][:, 0].astype(int)
    assert len(set(numbers)) == len(replay) > capacity / 3
    for row in np.unique(numbers, return_index=True)[1]:
        at, total, discount = numbers[row], 0, 1
        assert start.actions[row] == log[at]["action"]
        np.testing.assert_array_equal(start.obs[0][row], log[at]["image"])
        for _ in range(3):
            if "next" in log[at]:  # A final observation has none, and nor has the newest.
                total += discount * log[at]["reward"]
                discount, at = discount * 0.5 * (not log[at]["flags"][0]), log[at]["next"]
        assert (draws.rewards[row], draws.discounts[row], end.obs[1][row]) == (total, discount, at)
        np.testing.assert_array_equal(end.obs[0][row], log[at]["image"])


def test_two_three_step_episodes_are_six_transitions_under_next_step_autoreset():
    replay = filled(
        vector([lambda: Scripted([[1, 2, 4]], ending="truncated")], "next_step"), 1, 1, 7, 9
    )
    draws, start, end = drawn(replay, 2)
    rows = np.column_stack([start.obs[0], end.obs[0], draws.rewards, draws.discounts])
    steps = [[0, 2, 2, 0.25], [1, 3, 4, 0.25], [2, 3, 4, 0.5]]
    expected = [[episode, t, episode, *rest] for episode in (0, 1) for t, *rest in steps]
    assert np.unique(rows, axis=0).tolist() == expected


def test_a_million_atari_transitions_take_under_8_gb(monkeypatch):
    monkeypatch.setattr(buffer, "free_bytes", lambda: 8e9)
    atari = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    replay = dqn.create(rb.Settings(steps=10**7), atari, spaces.Discrete(18)).replay
    assert replay.capacity == 1_000_000
    assert 84 * 84 * 1e6 < replay.nbytes < 8e9


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/slurm/job/step", "memory/slurm/job/memory.limit_in_bytes"),
        ("4:cpu,memory:/docker/abc", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_jobs_memory_limit_counts_in_either_version_of_cgroups(line, file, monkeypatch):
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text("1000\n")
    Path("own").write_text(f"5:pids:/other\n{line}\n")
    monkeypatch.setattr(memory, "CGROUPS", Path())
    monkeypatch.setattr(memory, "OWN_CGROUPS", Path("own"))
    assert memory.free_bytes() < 1000


def test_a_buffer_that_cannot_fit_is_refused_with_its_size(tmp_path):
    class Wide(Scripted):
        observation_space = spaces.Box(0, 1, (100_000,))

    with pytest.raises(rb.InputError, match=r"100,000,000 transitions needs 80,001\.7 GB, but"):
        rb.train("dqn", Wide, steps="1b", buffer_size="100m")
    with pytest.raises(rb.InputError, match="buffer_size=9 cannot hold one iteration"):
        rb.train("dqn", Scripted, buffer_size=9)
    assert not any(tmp_path.iterdir())


def test_still_images_do_not_decide_the_depth_of_a_stack():
    black = np.zeros((9, 12, 5, 5), np.uint8)
    assert frames.depth_of(black, black) == 4
    lit = black.copy()
    lit[0, -3:] = 1
    assert frames.depth_of(black, lit) == 4
