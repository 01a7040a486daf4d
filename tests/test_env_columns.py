"""Columns whose keys are mistyped, rare or in a reset's info, and columns in evaluations."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_gymnasium import play_single
from toys import MODES, Scripted, needs, play, vector, zeros

import rollbook as rb

MISTYPED = {"won": "is_sucess:any", "wins": "is_sucess:sum"}
NAMED = pytest.mark.filterwarnings("ignore:column .* never had a value")


def winning():
    return Scripted([[1, 1]], [[{}, {"is_success": True}]])


def test_a_mistyped_key_has_no_value_and_the_nearest_is_named():
    for play_with in (rb.evaluate, lambda *given, **more: rb.collect(*given, **more).episodes):
        with pytest.warns(UserWarning, match="'is_sucess'; did you mean 'is_success'"):
            episodes = play_with(zeros, winning, 20, columns=MISTYPED)
        assert [episodes.summary(name).mean for name in MISTYPED] == [None, None]
        assert episodes.to_arrow()["won"].null_count == len(episodes) > 0


@NAMED
def test_a_mistyped_key_has_no_value_in_any_output_of_a_run(command):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with rb.Run("run", sinks=["csv"]) as run:
        play_single(run.track(winning(), MISTYPED), 8)
        run.evaluate(zeros, winning, episodes=2)
        run.flush()
        assert rb.read("run").episodes.summary("won").count == 0
    for table in ("episodes", "evaluations"):
        for stored in (pd.read_parquet(f"run/{table}"), pd.read_csv(f"run/csv/{table}.csv")):
            assert len(stored) > 0
            assert stored[list(MISTYPED)].isna().all(axis=None)
    assert "columns/won" not in EventAccumulator("run/tensorboard").Reload().Tags()["scalars"]
    assert "did you mean 'is_success'" in "".join(command("show", "run")[1:])
    with pytest.raises(rb.InputError, match="did you mean 'is_success'"):
        rb.compare("run", metric="won")


def test_a_key_that_comes_late_makes_the_episodes_before_it_false():
    def late():
        return Scripted([[1]] * 4, [[{}], [{}], [{}], [{"won": True}]])

    with rb.Run("run", sinks=["csv"]) as run:
        env = run.track(late(), {"won": "any"})
        run.evaluate(zeros, late, episodes=2, columns={"won": "any"})
        for _ in range(4):
            env.reset()
            env.step(0)
            run.flush()
    data, truth = rb.read("run"), [False, False, False, True]
    assert (
        data.episodes["won"].tolist() == pd.read_csv("run/csv/episodes.csv").won.tolist() == truth
    )
    assert data.evaluations["won"].tolist() == [False, False]
    assert rb.evaluate(zeros, late(), 4, columns={"won": "any"})["won"].tolist() == truth


class Levels(Scripted):
    def reset(self, **options):
        obs, _ = super().reset(**options)
        return obs, {"terrain": ["ice", "mud"][self.episode % 2], "level": self.episode, "cost": 9}


LEVELS = {"terrain": "first", "level": "max", "cost": "sum"}


def levels():
    return Levels([[1, 1]], [[{}, {"cost": 2}]])


def check_levels(episodes):
    assert len(episodes) >= 3
    assert episodes["terrain"].tolist() == (["ice", "mud"] * 9)[: len(episodes)]
    assert episodes["level"].tolist() == list(range(len(episodes)))
    assert set(episodes["cost"]) == {2}


@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_resets_info_stands_in_where_no_step_has_the_key(mode):
    def make():
        return levels() if mode is None else vector([levels], mode)

    with rb.Run("run") as run:
        env = run.track(make(), LEVELS)
        if mode is None:
            play_single(env, 9)
        else:
            env.reset()
            play(env, 10, mode)
        json.dumps(run.state_dict(), allow_nan=False)
    check_levels(rb.read("run").episodes)
    check_levels(rb.collect(zeros, make(), 9, columns=LEVELS).episodes)


@needs("stable_baselines3")
def test_a_vec_envs_resets_have_infos_too():
    from stable_baselines3.common.vec_env import DummyVecEnv

    check_levels(rb.collect(zeros, DummyVecEnv([levels]), 9, columns=LEVELS).episodes)


def test_an_evaluation_has_no_value_in_the_columns_that_its_env_lacks():
    columns = {"cost": rb.Column(lambda step: step.info["cost"], "sum"), "paid": "cost:any"}
    with rb.Run("run") as run:
        play_single(run.track(Scripted([[1]], [[{"cost": 2}]]), columns), 2)
        played = run.evaluate(zeros, "CartPole-v1", episodes=2)
    for table in (played, rb.read("run").evaluations):
        assert [table.summary(name).count for name in (*columns, "length")] == [0, 0, 2]
    assert rb.read("run").episodes["cost"].tolist() == [2, 2]


@pytest.mark.parametrize("tracked", ["single", "vector"])
@pytest.mark.parametrize("evaluated", ["single", "vector"])
def test_evaluations_have_the_tracked_envs_columns(tracked, evaluated):
    def make():
        return Scripted([[1, 1]], [[{"cost": 1.0}, {"cost": 2.0}]])

    def doubled(step):
        if tracked == "single":
            return float(step.obs[1] + step.info["cost"])
        return step.obs[:, 1] + step.info["cost"][:]

    with rb.Run("run") as run:
        columns = {"cost": "sum", "doubled": rb.Column(doubled, "last")}
        env = run.track(make() if tracked == "single" else vector([make]), columns)
        env.reset()
        env.step(0 if tracked == "single" else np.zeros(1, int))
        run.evaluate(zeros, make if evaluated == "single" else vector([make] * 2), episodes=2)
    played = rb.read(Path("run")).evaluations
    assert (played["cost"].tolist(), played["doubled"].tolist()) == ([3, 3], [4, 4])
