"""PufferLib's manner: `send` and `recv` over shared buffers, with a row for each agent."""

import numpy as np
import pytest
from gymnasium import spaces
from toys import pairs

import rollbook as rb


def driver(name, agents, **own):
    return type(name, (), {"__module__": "pufferlib.emulation", "num_agents": agents, **own})()


class Pool:
    """`lengths[e][a]` is how long agent a of env e lives, at 1 a step. Batches take turns."""

    single_observation_space = spaces.Box(0, 99, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, lengths, *, emulated, batches=1, teacher=False):
        self.lengths, self.emulated = np.array(lengths), emulated
        self.batches, self.teacher, self.logs = batches, teacher, []
        name = "PettingZooPufferEnv" if emulated else "PufferEnv"
        self.driver_env = driver(name, self.lengths.shape[1])
        self.num_agents = self.lengths.size
        self.num_envs = self.agents_per_batch = self.num_agents // batches
        self.ages = np.zeros_like(self.lengths)

    def async_reset(self, seed=None):
        self.turn, self.ages[:] = -1, 0
        self.rewards, self.terminals = np.zeros(self.ages.shape), np.zeros(self.ages.shape, bool)
        self.masks = ~self.terminals

    def recv(self):
        self.turn = (self.turn + 1) % self.batches
        self.envs = np.split(np.arange(len(self.ages)), self.batches)[self.turn]
        ids = np.arange(self.num_agents).reshape(self.ages.shape)
        buffers = self.ages.astype("f"), self.rewards, self.terminals, ids, self.masks
        obs, rewards, terminals, ids, masks = (each[self.envs].ravel() for each in buffers)
        extra = [None, self.logs] if self.teacher else [self.logs]
        return obs[:, None], rewards, terminals, terminals & False, *extra, ids, masks

    def send(self, actions):
        for env in self.envs:
            ages, lengths = self.ages[env], self.lengths[env]
            resets = self.emulated and self.terminals[env].all()
            ages[:] = 0 if resets else ages + 1
            self.terminals[env], self.masks[env] = ages >= lengths, ages <= lengths
            self.rewards[env] = self.masks[env] * (not resets)
            if not self.emulated:
                ages[self.terminals[env]] = 0

    def reset(self, seed=None):
        self.async_reset(seed)
        return self.recv()[0], []

    def step(self, actions):
        self.send(actions)
        return *self.recv()[:4], self.logs


def play(pool, steps, way="send", path="run", **options):
    with rb.Run(path) as run:
        env, actions = run.track(pool, **options), np.zeros(pool.num_envs, int)
        env.async_reset() if way == "send" else env.reset()
        for _ in range(steps * pool.batches):
            if way == "send":
                env.recv()
                env.send(actions)
            else:
                env.step(actions)
    return rb.read(path)


def by_agent(data):
    return {int(env): set(pairs(own)) for env, own in data.episodes.group_by("env").items()}


@pytest.mark.parametrize("way", ["send", "step"])
@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("emulated", [False, True])
def test_each_agents_episodes_are_counted(emulated, batches, way):
    pool = Pool([[1, 5], [4, 3]], emulated=emulated, batches=batches, teacher=batches == 2)
    data = play(pool, 31, way)
    assert by_agent(data) == {0: {(1, 1)}, 1: {(5, 5)}, 2: {(4, 4)}, 3: {(3, 3)}}
    assert (data.books.balanced, data.books.partial) == (True, 0)
    assert len(data.episodes.where(env=1)) == (5 if emulated else 6)


def test_an_agent_that_leaves_with_no_flag_of_its_own_ends_at_its_last_step():
    class Quiet(Pool):
        def send(self, actions):
            super().send(actions)
            self.terminals[0, 0] &= not self.masks[0, 0]

    assert by_agent(play(Quiet([[2, 5]], emulated=True), 20)) == {0: {(2, 2)}, 1: {(5, 5)}}


@pytest.mark.parametrize("emulated", [False, True])
def test_evaluation_plays_whole_episodes(emulated):
    def policy(obs):
        return np.zeros(len(obs), int)

    assert (
        rb.evaluate(policy, Pool([[2], [5]], emulated=emulated), 4).returns.tolist() == [2, 5] * 2
    )
    with pytest.raises(rb.InputError, match="batch_size=num_envs"):
        rb.evaluate(policy, Pool([[2], [5]], emulated=emulated, batches=2))


def test_an_unknown_way_of_resetting_is_refused_unless_it_is_given():
    pool = Pool([[3]], emulated=True)
    pool.driver_env = driver("Own", 1, done=False)
    with pytest.raises(rb.InputError, match="autoreset="):
        play(pool, 9, path="refused")
    assert by_agent(play(pool, 9, autoreset="next_step")) == {0: {(3, 3)}}


def test_an_env_that_only_logs_its_endings_is_refused():
    pool = Pool([[999]], emulated=False)
    pool.logs = [{"episode_length": 7.0}]
    with pytest.raises(rb.InputError, match="sets neither"):
        play(pool, 9)


def test_a_column_cannot_read_infos_that_name_no_env():
    with pytest.raises(rb.InputError, match="do not say which env"):
        play(Pool([[3]], emulated=False), 9, columns={"score": "last"})
