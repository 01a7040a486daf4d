"""ManiSkill's manner: batches of tensors that only a wrapper or the loop resets."""

import pytest

pytest.importorskip("torch")

import torch
from simulator_standins import Tabletop, TabletopVector, Unbatched
from toys import needs, pairs

import rollbook as rb

COLUMNS = {
    "success": "last",
    "steps": "elapsed_steps:sum",
    "last_obs": rb.Column(lambda step: step.obs[:, 0], "last"),
}
KINDS = {
    "autoreset": TabletopVector,
    "no_autoreset": lambda env: TabletopVector(env, auto_reset=False),
    "bare": lambda env: env,
}


def still(obs):
    return obs * 0


def rows(episodes):
    names = "env", "episode_return", "length", *COLUMNS
    return set(zip(*(episodes[name].tolist() for name in names), strict=True))


def track(env, steps, *, loop_resets):
    with rb.Run("run") as run:
        env = run.track(env, COLUMNS)
        env.reset()
        for _ in range(steps):
            _, _, terminated, truncated, _ = env.step(torch.zeros(2, 1))
            if loop_resets and (done := terminated | truncated).any():
                env.reset(options={"env_idx": done.nonzero()[:, 0]})
    return rb.read("run")


TRUE_ROWS = {(0, 3, 3, True, 6, 3), (1, 10, 10, True, 55, 10)}


@pytest.mark.parametrize("kind", KINDS)
def test_resetting_some_envs_leaves_the_others_episodes_whole(kind):
    data = track(KINDS[kind](Tabletop([3, 10])), 30, loop_resets=kind != "autoreset")
    assert (rows(data.episodes), len(data.episodes), len(data.excluded)) == (TRUE_ROWS, 13, 0)


def test_steps_past_an_end_with_no_reset_do_not_score():
    data = track(KINDS["no_autoreset"](Tabletop([3, 10])), 12, loop_resets=False)
    assert (rows(data.episodes), len(data.episodes)) == (TRUE_ROWS, 2)


def test_ignored_terminations_end_nothing():
    env = TabletopVector(Tabletop([3, 10]), ignore_terminations=True)
    for episodes in (track(env, 24, loop_resets=False).episodes, rb.evaluate(still, env, 4)):
        assert (pairs(episodes), set(episodes["end"])) == ([(12, 12)] * 4, {"truncated"})


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_and_collection_have_the_final_observations_and_infos(kind):
    env = KINDS[kind](Tabletop([3, 10]))
    assert rows(rb.evaluate(still, env, 2, columns=COLUMNS)) == TRUE_ROWS
    rollout = rb.collect(still, env, 60, columns=COLUMNS)
    assert (rollout.next_obs == rollout.obs + 1).all()
    assert (rows(rollout.episodes), len(rollout.episodes)) == (TRUE_ROWS, 13)


@needs("skrl")
def test_skrls_wrapper_resets_within_the_step_and_drops_the_finals():
    from skrl.envs.wrappers.torch.mani_skill_envs import ManiSkillWrapper

    data = track(ManiSkillWrapper(Tabletop([3, 10])), 30, loop_resets=False)
    assert (rows(data.episodes), len(data.episodes)) == (TRUE_ROWS, 13)


@needs("jax")
def test_training_counts_whole_episodes():
    env = TabletopVector(Tabletop([3, 10]))
    settings = {"rollout_steps": 10, "epochs": 1, "hidden": 4, "progress": False}
    result = rb.train("ppo", env, steps=60, **settings)
    assert pairs(result.episodes) == [(3, 3)] * 10 + [(10, 10)] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_the_doctor_finds_no_fault(kind):
    assert rb.diagnose(KINDS[kind](Tabletop([3, 10])), steps=100).healthy


def test_the_wrapper_for_one_env_on_a_cpu_is_a_single_env():
    episodes = rb.evaluate(still, lambda: Unbatched(Tabletop([3])), 4, num_envs=2)
    assert (pairs(episodes), episodes.context.shaped) == ([(3, 3)] * 4, False)
