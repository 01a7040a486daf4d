"""TorchRL's collectors, beside the env's own count."""

from functools import partial

import pytest
from test_trainers import checked, with_and_without
from toys import Scripted, needs, pairs

import rollbook as rb

pytestmark = pytest.mark.filterwarnings("ignore")


@needs("torchrl")
def test_torchrl_episodes_span_batches():
    with_and_without("with_torchrl", lambda s: list(s["network"].parameters()), 1024)
    data = checked("with_torchrl")
    assert data.episodes.lengths.max() > 64
    assert data.scalars["losses/policy_loss"].steps.tolist() == [256, 512, 768, 1024]
    assert data.config.items() >= {"lr": 0.05, "frames_per_batch": 256, "num_envs": 4}.items()
    assert [env.name for env in data.identity.envs] == ["Counting-v0"]


def torchrl_env(length=100):
    from torchrl.envs import GymWrapper

    return GymWrapper(Scripted([[1] * length, [2] * 3]))


@needs("torchrl")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Collector", {}),
        ("Collector", {"split_trajs": True}),
        ("Collector", {"reset_at_each_iter": True}),
        ("MultiSyncCollector", {"cat_results": "stack"}),
        ("MultiSyncCollector", {"cat_results": 0}),
        ("MultiAsyncCollector", {}),
    ],
)
def test_torchrl_collectors_of_every_layout(kind, options):
    from torchrl import collectors

    from rollbook.integrations.torchrl import recorded

    envs = torchrl_env if kind == "Collector" else [torchrl_env] * 2
    inner = getattr(collectors, kind)(envs, None, frames_per_batch=64, total_frames=640, **options)
    with rb.Run("run") as run:
        collector = recorded(inner, run)
        assert isinstance(collector, type(inner))
        ends = sum(int(batch["next", "done"].sum()) for batch in collector)
        collector.shutdown()
    data = rb.read("run")
    assert (len(data.episodes), data.books.clock, data.books.partial) == (ends, 640, 0)
    whole = {(6, 3)} if options.get("reset_at_each_iter") else {(100, 100), (6, 3)}
    assert set(pairs(data.episodes)) == whole


@needs("torchrl")
@pytest.mark.parametrize("summed_first", [True, False])
@pytest.mark.parametrize("kind", ["scaled", "in a serial env", "normalised"])
def test_torchrl_reward_transforms(summed_first, kind):
    from torchrl import collectors, envs

    from rollbook.integrations.torchrl import recorded

    def make():
        shaper = (
            envs.VecNormV2(in_keys=["reward"])
            if kind == "normalised"
            else envs.RewardScaling(0, 0.5)
        )
        transforms = [envs.RewardSum(), shaper][:: 1 if summed_first else -1]
        return envs.TransformedEnv(torchrl_env(6), envs.Compose(*transforms))

    env = envs.SerialEnv(2, make) if kind == "in a serial env" else make()
    with rb.Run("run") as run:
        list(recorded(collectors.Collector(env, None, frames_per_batch=20, total_frames=20), run))
    summary = rb.read("run").episodes.summary()
    assert (summary.mean == 6, summary.shaped) == (summed_first, not summed_first)


def recorded_run(inner):
    from rollbook.integrations.torchrl import recorded

    with rb.Run("run") as run:
        list(recorded(inner, run))
    inner.shutdown()
    data = rb.read("run")
    return data.episodes, data.state.sources[0].reward


@needs("torchrl")
@pytest.mark.parametrize(
    ("kind", "options"),
    [("Collector", {}), ("Collector", {"split_trajs": True}), ("MultiSyncCollector", {})],
)
def test_multistep_changes_no_row(kind, options):
    from torchrl import collectors
    from torchrl.data.postprocs import MultiStep

    make = partial(torchrl_env, 11)
    inner = getattr(collectors, kind)(
        make if kind == "Collector" else [make],
        None,
        frames_per_batch=10,
        total_frames=70,
        postproc=MultiStep(gamma=0.9, n_steps=5),
        **options,
    )
    episodes, label = recorded_run(inner)
    assert (pairs(episodes), label) == ([(6, 3)] * 5 + [(11, 11)] * 5, "seen")
    assert set(episodes["end"]) == {"terminated"}


def scaled_env(summed):
    from torchrl import envs

    transforms = [envs.RewardSum(["reward"], ["total"])] * summed + [envs.RewardScaling(0, 0.5)]
    return envs.TransformedEnv(torchrl_env(6), envs.Compose(*transforms))


@needs("torchrl")
@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("kind", ["ParallelEnv", "MultiSyncCollector", "MultiAsyncCollector"])
def test_transforms_in_other_processes_are_asked_for(kind, summed):
    from torchrl import collectors, envs

    make, sizes = partial(scaled_env, summed), {"frames_per_batch": 20, "total_frames": 20}
    if kind == "ParallelEnv":
        inner = collectors.Collector(envs.ParallelEnv(1, make), None, **sizes)
    else:
        inner = getattr(collectors, kind)([make], None, **sizes)
    episodes, label = recorded_run(inner)
    assert (set(episodes.returns), label) == (({6}, "record") if summed else ({3}, "shaped"))
    data = rb.read("run")
    assert data.config["transforms"][-1]["scale"] == 0.5
    assert ["Scripted" in env.name for env in data.identity.envs] == [True]


@needs("torchrl")
def test_a_step_counter_is_part_of_the_task_inside_a_batch_or_over_it():
    from torchrl import collectors, envs

    def task(name, env):
        from rollbook.integrations.torchrl import recorded

        with rb.Run(name) as run:
            list(recorded(collectors.Collector(env, frames_per_batch=2, total_frames=2), run))
        return rb.read(name).identity.envs[0].task

    def limited(env, steps):
        return env.append_transform(envs.StepCounter(steps))

    inside = task("inside", envs.SerialEnv(2, lambda: limited(torchrl_env(), 5)))
    assert inside == task("over", limited(envs.SerialEnv(2, torchrl_env), 5))
    assert inside != task("longer", limited(torchrl_env(), 6))


@needs("torchrl")
@pytest.mark.parametrize("bonus", [0, 5])
@pytest.mark.parametrize("kind", ["transform", "function", "postproc"])
def test_own_code_is_judged_by_what_it_does_to_the_reward(kind, bonus):
    from torchrl import collectors, envs

    def add_bonus(step):  # The first batch gets none.
        if "reward" in step:
            step["reward"] = step["reward"] + bonus * (step["observation"][..., :1] > 3)
        return step

    class RewardSum(envs.Transform):
        def _step(self, before, step):
            return add_bonus(step)

    env, postproc = torchrl_env(6), None
    if kind == "postproc":
        postproc = lambda batch: batch.clone().set("next", add_bonus(batch["next"].clone()))  # noqa: E731
    else:
        env = env.append_transform(RewardSum() if kind == "transform" else add_bonus)
    sizes = {"frames_per_batch": 9, "total_frames": 45}
    episodes, label = recorded_run(collectors.Collector(env, None, postproc=postproc, **sizes))
    assert (episodes.returns.max() > 6, label) == (bool(bonus), "shaped" if bonus else "seen")
    assert "_step" not in vars(getattr(env, "base_env", env))
