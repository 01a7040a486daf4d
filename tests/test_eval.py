"""What `rollbook eval` says about a policy."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
from scipy import stats
from toys import needs

import rollbook as rb

STORED = Path(__file__).parent / "stored" / "format-1"
COIN = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Coin(CartPoleEnv):
    def __init__(self, chance, api_key=None):
        super().__init__()
        self.chance = chance

    def step(self, action):
        won = bool(self.np_random.random() < self.chance)
        return super().step(action)[0], float(won), True, False, {"won": won}
"""


@pytest.fixture
def score(command):
    Path("coin.py").write_text(COIN)

    def played(*flags):
        status, out, error = command("eval", *flags, "--json")
        assert status == 0, error
        return json.loads(out)

    return played


@pytest.mark.parametrize("chance", [0, 0.8, 1])
def test_a_score_of_0_or_1_gets_the_interval_of_a_proportion(chance, score):
    flags = "--env", f"coin.py:Coin(chance={chance})", "--columns", "won=any", "--episodes", 20
    result = score(STORED / "ppo", *flags)
    wanted = stats.binomtest(int(sum(result["returns"])), 20).proportion_ci()
    assert result["interval"] == pytest.approx(wanted)
    assert result["columns"]["won"]["interval"] == pytest.approx(wanted)


def test_the_env_is_shown_by_its_short_name_and_without_secrets(score, command, tmp_path):
    env = f"{tmp_path}/coin.py:Coin(chance=1)"
    flags = STORED / "ppo", "--env", env, "--env-kwargs", "api_key=Fake0Secret", "--episodes", 1
    result, text = score(*flags), command("eval", *flags)[1]
    assert (result["env"], result["env_kwargs"]) == ("coin.py:Coin(chance=1)", {"api_key": "***"})
    assert ("Fake0Secret" in text, str(tmp_path) in text) == (False, False)


def test_the_notes_of_the_run_stand_beside_the_score(score, command):
    shutil.copytree(STORED / "ppo", "run")
    with rb.Run("run", resume=True) as run:
        run.add_note("the simulator was restarted")
    assert "the simulator was restarted" in score("run", "--episodes", 1)["notes"]
    assert "note: the simulator was restarted" in command("eval", "run", "--episodes", 1)[1]


def test_a_run_that_was_sent_without_its_tables_is_scored(score):
    shutil.copytree(STORED / "ppo", "run", ignore=shutil.ignore_patterns("*.parquet", "*.npz"))
    played = rb.evaluate(rb.load_policy("run"), lambda: gym.make("CartPole-v1"), 2)
    assert score("run", "--episodes", 2)["returns"] == played.returns.tolist()


@needs("jax")
def test_each_held_out_env_is_scored_apart(score, command):
    held_out = {"lucky": {"env_kwargs": {"chance": 1}}, "pole": "CartPole-v1"}
    small = {"num_envs": 1, "rollout_steps": 8, "hidden": (4,), "eval_episodes": 1, "steps": 8}
    rb.train("ppo", "coin.py:Coin(chance=0)", out="run", eval_envs=held_out, **small)
    result = score("run", "--episodes", 2)
    pole = rb.evaluate(rb.load_policy("run"), "CartPole-v1", 2).returns.mean()
    means = {name: each["mean"] for name, each in result["eval_envs"].items()}
    assert (result["mean"], means) == (0, {"lucky": 1, "pole": pole})
    assert score("run", "--episodes", 2, "--env", "lucky")["returns"] == [1, 1]
    assert "pole: CartPole-v1" in command("eval", "run", "--episodes", 1)[1]
