"""What envs remember comes back with a resume, or else the run says that it did not."""

import argparse
import warnings
from collections import deque
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from toys import Counting, needs, vector

import rollbook as rb
from rollbook.envs.state import Attributes, EnvState
from rollbook.training import snapshots

SMALL = {"progress": False, "num_envs": 2, "rollout_steps": 16, "hidden": 8, "steps": 192}
SMALL |= {"epochs": 2, "eval_episodes": 2, "eval_every": 64, "resume": "auto"}


class Curriculum(Counting):
    """Each episode is a step longer than the one before."""

    level = 2

    def reset(self, **options):
        self.level += 1
        result = super().reset(**options)
        self.length = self.level
        return result


class Offering(Curriculum):
    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


def interrupted_and_resumed(env, **settings):
    def interrupt(iteration):
        if iteration.step >= 64:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rb.train("ppo", env, out="run", callback=interrupt, **SMALL | settings)
    return rb.train("ppo", env, out="run", **SMALL | settings)


@needs("jax")
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Offering, {"wrappers": ["gymnasium.wrappers:NormalizeReward"]}),
        (Offering, {"batch_mode": "complete_episodes", "rollout_steps": 4}),
    ],
)
def test_state_that_is_offered_comes_back_exactly(env, settings):
    from preempting import assert_same_run

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not exact")
        result = interrupted_and_resumed(env, **settings)
    assert (0 < result.resumed_at < 192, result.run.state.notes) == (True, ())
    assert_same_run("run", rb.train("ppo", env, out="calm", **SMALL | settings).path)


@needs("jax")
@pytest.mark.parametrize("settings", [{}, {"batch_mode": "complete_episodes", "rollout_steps": 4}])
def test_state_that_is_lost_is_warned_of_and_on_record(settings):
    class Slow(Counting):
        """Replay cannot see what it has lost."""

        level = 0

        def reset(self, **options):
            self.level += 1
            return super().reset(**options)

    with pytest.warns(UserWarning, match=r"not exact: the envs lost Slow\.level\."):
        result = interrupted_and_resumed(Slow, **settings)
    (note,) = result.run.state.notes
    assert note.startswith(f"The resume at step {result.resumed_at} was not exact")


@needs("jax")
def test_envs_that_begin_anew_keep_their_state_and_the_report_says_so(capsys):
    from rollbook.cli.train import report

    with pytest.warns(UserWarning, match="2 of 2 envs could not be brought back"):
        result = interrupted_and_resumed(lambda: vector([Offering] * 2))
    # Of 3, 4, 5, 6, 7 and 8 steps, the last is cut at step 32 of its env.
    assert result.episodes.where(env=0).lengths.tolist()[:7] == [3, 4, 5, 6, 7, 9, 10]
    report(result, as_json=False)
    assert "note: The resume at step 64 was not exact" in capsys.readouterr().out


class Keeper(gym.Wrapper):
    kept = None

    def state_dict(self):
        return self.kept

    def load_state_dict(self, state):
        self.kept = state


def test_plain_data_comes_back_as_it_was_and_as_a_copy(tmp_path):
    first, second = (Keeper(Keeper(Counting())) for _ in range(2))
    first.kept = {1: [1.5, (2, None)], "1": {3}, (0, 1): deque([b"x"], 4), "$array": float("inf")}
    first.env.kept = {"array": np.arange(3, dtype=np.int8), "scalar": np.float32(2)}
    state, expected = EnvState(first).save(), repr((first.kept, first.env.kept))
    first.env.kept["array"] += 1
    snapshots.write(tmp_path / "state.npz", state, ())
    EnvState(second).load(snapshots.read(tmp_path / "state.npz").data)
    assert repr((second.kept, second.env.kept)) == expected


def test_state_that_is_not_plain_data_is_never_pickled():
    env = Keeper(Counting())
    env.kept = {"helper": SimpleNamespace()}
    with pytest.warns(UserWarning, match="Keeper is not saved.*not a SimpleNamespace"):
        state = EnvState(env).save(warn=True)
    env.kept = "as it was"
    EnvState(env).load(state)
    assert env.kept == "as it was"


class Teacher:
    def __init__(self):
        self.wins = {"easy": [0]}


def test_what_is_remembered_is_seen_in_the_users_own_objects_but_not_in_a_librarys():
    env = Counting()
    env.teacher, env.parser, env.file = Teacher(), argparse.ArgumentParser(), "/tmp/1234.xml"
    wrapped = gym.wrappers.RecordEpisodeStatistics(env)
    wrapped.reset(seed=0)
    attributes = Attributes([wrapped])
    env.teacher.wins["easy"][0], env.parser.prog, wrapped.episode_count = 1, "another", 1
    assert list(attributes.changed()) == ["Counting.teacher"]
