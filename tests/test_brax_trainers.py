"""Brax's own PPO and SAC, recorded through the hooks."""

from functools import partial
from pathlib import Path

import counting_envs
import numpy as np
import pytest
from test_compiled import brax_wrapper
from test_trainers import with_and_without
from toys import needs

import rollbook as rb

pytestmark = pytest.mark.filterwarnings("ignore")
BY_HOOKS = 'partial(ppo.train, **hooks(run := Run("runs/with_brax")))'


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
        # PPO goes through `resumable`, and SAC through `hooks`. The plain script has neither.
        changes += [(r"resumable\(ppo.train, .*|(?=\Z)", lambda match: match[0] and BY_HOOKS)]
        changes += [("import resumable", "import Run, hooks\nfrom functools import partial")]
    with_and_without(
        "with_brax", lambda s: jax.tree.leaves(s["weights"]), 8192, '"counter"', changes=changes
    )
    data = rb.read("runs/with_brax")
    # The env pays t / 4 at its step t, so an episode's length gives its return.
    lengths = data.episodes.lengths
    assert data.episodes.returns.tolist() == (lengths * (lengths + 1) / 8).tolist()
    assert (data.books.clock, data.books.balanced, set(lengths)) == (8192, True, set(range(1, 8)))
    assert data.scalars["brax/eval/episode_reward"].steps[[0, -1]].tolist() == [0, 8192]
    stored = {"algorithm": trainer.upper(), "total_timesteps": 8192, "batch_size": 64, "seed": 0}
    assert data.config.items() >= {**stored, "discounting": 0.9}.items()
    assert (data.status, len(data.identity.envs)) == ("finished", 1)


@needs("brax")
def test_brax_refuses_an_env_that_it_would_wrap_twice():
    from brax import envs
    from brax.training.agents.ppo.train import train

    from rollbook.integrations.brax import hooks

    with pytest.raises(rb.InputError, match=r"already wrapped in .*EpisodeWrapper.*halves"):
        train(envs.create("fast"), 100, episode_length=10, **hooks("run"))
    assert not Path("run").exists()


def stepped(env, steps, *, wrap_env_fn, action_repeat=1, episode_length=5, **options):
    """The run of an env that is wrapped and stepped as the trainers do it."""
    import jax

    from rollbook.integrations.brax import hooks

    with rb.Run("run") as run:
        wrap = hooks(run, wrap_env_fn, **options)["wrap_env_fn"]
        env = wrap(env, episode_length=episode_length, action_repeat=action_repeat)

        def play(keys):
            def step(state, _):
                return env.step(state, np.zeros((4, 1), np.float32)), None

            return jax.lax.scan(step, env.reset(keys), length=steps)[0].done

        keys = jax.random.split(jax.random.PRNGKey(0), 4)[None]
        jax.block_until_ready(jax.pmap(play, "i")(keys))
    return rb.read("run")


@needs("brax")
@pytest.mark.parametrize(("bonus", "label"), [(None, "raw"), (0, "seen"), (5, "shaped")])
def test_the_hooks_take_columns_and_label_the_reward_by_what_wrappers_do(bonus, label):
    from brax.envs.wrappers import training

    def wrap(env, **options):
        if bonus is not None:
            env = brax_wrapper("RewardLogger", lambda state: state.reward + bonus)(env)
        return training.wrap(env, **options)

    columns = {"term": "sum", "total": rb.Column(lambda step: step.obs[:, 1], "last")}
    data = stepped(counting_envs.brax_env(), 20, wrap_env_fn=wrap, columns=columns)
    episodes, own = data.episodes, data.episodes["total"]
    assert (len(episodes) > 10, data.state.sources[0].reward) == (True, label)
    assert episodes.returns.tolist() == (own + (bonus or 0) * episodes.lengths).tolist()
    assert episodes["term"].tolist() == (own / 2).tolist()


@needs("brax")
def test_a_column_cannot_be_summed_over_steps_that_brax_repeats():
    from brax.envs.wrappers import training

    options = {"wrap_env_fn": training.wrap, "action_repeat": 2, "columns": {"term": "sum"}}
    with pytest.raises(rb.InputError, match="reducer 'last'"):
        stepped(counting_envs.brax_env(), 1, **options)


@needs("mujoco_playground")
def test_playgrounds_full_reset_keeps_timeouts_truncated():
    from mujoco_playground import registry, wrapper

    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    wrap = partial(wrapper.wrap_for_brax_training, full_reset=True)
    columns = {"steps_by_brax": "steps:last"}
    data = stepped(env, 24, wrap_env_fn=wrap, episode_length=6, columns=columns)
    assert data.episodes["end"].tolist() == ["truncated"] * 16
    assert data.episodes.lengths.tolist() == data.episodes["steps_by_brax"].tolist() == [6] * 16
    assert (len(data.excluded), data.state.sources[0].reward) == (0, "raw")
