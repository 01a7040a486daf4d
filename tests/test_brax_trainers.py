"""Brax's own PPO and SAC, recorded through the hooks."""

from pathlib import Path

import counting_envs
import pytest
from test_trainers import with_and_without
from toys import needs

import rollbook as rb

pytestmark = pytest.mark.filterwarnings("ignore")


@needs("brax")
@pytest.mark.parametrize("trainer", ["ppo", "sac"])
def test_brax_trainers_record_from_inside_their_compiled_loop(trainer):
    import jax
    from brax import envs

    envs.register_environment("counter", counting_envs.brax_env)
    changes = [('"num_evals": 5', '"num_evals": 3, "num_resets_per_eval": 2')]
    if trainer == "sac":
        changes = [
            ("agents.ppo", "agents.sac"),
            ('"num_minibatches": 4, "unroll_length": 8', '"max_replay_size": 999'),
        ]
    changes += [("STEPS = .*", r'\g<0>\nimport rollbook\nrun = rollbook.Run("runs/with_brax")')]
    changes += [(r'hooks\("runs/with_brax"\)|(?=\Z)', lambda match: match[0] and "hooks(run)")]
    with_and_without(
        "with_brax", lambda s: jax.tree.leaves(s["weights"]), 8192, '"counter"', changes=changes
    )
    data = rb.read("runs/with_brax")
    # The env pays t / 4 at its step t, so an episode's length gives its return.
    lengths = data.episodes.lengths
    assert data.episodes.returns.tolist() == (lengths * (lengths + 1) / 8).tolist()
    assert (data.books.clock, data.books.balanced, set(lengths)) == (8192, True, set(range(1, 8)))
    assert data.scalars["brax/eval/episode_reward"].steps[[0, -1]].tolist() == [0, 8192]


@needs("brax")
def test_brax_refuses_an_env_that_it_would_wrap_twice():
    from brax import envs
    from brax.training.agents.ppo.train import train

    from rollbook.integrations.brax import hooks

    with pytest.raises(rb.InputError, match=r"already wrapped in .*EpisodeWrapper.*halves"):
        train(envs.create("fast"), 100, episode_length=10, **hooks("run"))
    assert not Path("run").exists()
