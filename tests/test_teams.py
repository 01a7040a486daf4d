import numpy as np
import pandas as pd
import pytest
from counting_envs import team
from toys import needs, zeros

import rollbook as rb

pytestmark = needs("pettingzoo")
# C joins on the second step, and is paid before it has acted. A leaves on that step.
COMING_AND_GOING = [{"A": 1, "B": 10}, {"A": 2, "B": 20, "C": 100}, {"B": 30, "C": 200}]


def figures(episodes):
    return {name: (own.returns[0], own.lengths[0]) for name, own in episodes.agents.items()}


def test_returns_add_up_across_iterations_per_agent_and_for_the_team(command):
    with rb.Run("run") as run:
        env = run.track(team([{"A": 1, "B": 10}, {"A": 2, "B": 20}]))
        for _ in range(2):
            env.reset()
            while env.agents:
                env.step(dict.fromkeys(env.agents, 0))
                run.end_iteration()
        env.reset()
        env.step({"A": 0, "B": 0})
    episodes = rb.read("run").episodes
    assert episodes.returns.tolist() == [33, 33]
    assert figures(episodes.last(1)) == {"A": (3, 2), "B": (30, 2)}
    table = pd.read_parquet("run/agents")[["episode", "agent", "agent_return"]]
    assert table.values.tolist() == [[0, "A", 3], [0, "B", 30], [1, "A", 3], [1, "B", 30]]
    assert "agent B" in command("show", "run")[1]


@pytest.mark.parametrize("policy", [zeros, dict.fromkeys("ABC", zeros)])
def test_agents_join_and_leave_in_an_evaluation(policy):
    with rb.Run("run") as run:
        played = run.evaluate(policy, lambda: team(COMING_AND_GOING), episodes=2)
    for episodes in (played, rb.read("run").evaluations):
        assert (episodes.returns.tolist(), episodes.lengths.tolist()) == ([363] * 2, [3] * 2)
        assert figures(episodes) == {"A": (3, 2), "B": (60, 3), "C": (300, 1)}


@needs("pygame")
def test_one_of_pettingzoos_own_envs():
    from pettingzoo.classic import rps_v2

    policies = {"player_0": zeros, "player_1": lambda obs: np.ones(len(obs), int)}
    episodes = rb.evaluate(policies, rps_v2.parallel_env, 2, env_kwargs={"max_cycles": 5})
    assert figures(episodes) == {"player_0": (-5, 5), "player_1": (5, 5)}
    assert set(episodes["end"]) == {"truncated"}
    assert rb.diagnose(rps_v2.parallel_env).findings == []
    with pytest.raises(rb.InputError, match="use parallel_env"):
        rb.evaluate(zeros, rps_v2.env)


def test_what_is_not_supported_is_named():
    with pytest.raises(rb.InputError, match="not trained or collected"):
        rb.collect(zeros, team(COMING_AND_GOING), 5)
    with pytest.raises(rb.InputError, match="no policy for agent 'C'"):
        rb.evaluate(dict.fromkeys("AB", zeros), team(COMING_AND_GOING))


def test_a_step_that_fails_scores_no_short_episode():
    with rb.Run("run") as run:
        env = run.track(team([{"A": 1}, {"A": 2}]))
        env.reset()
        with pytest.raises(AssertionError):
            env.step({})
        while env.agents:
            env.step({"A": 0})
    assert rb.read("run").episodes.excluded["reason"].tolist() == ["partial"]
