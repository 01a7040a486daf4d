"""Each outside trainer, really trained: rows are the env's own count, and weights are unchanged."""

import gc
import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import gymnasium as gym
import loopback
import numpy as np
import pytest
from running_examples import EXAMPLES, run_example, source
from test_gymnasium import three_lives
from test_normalisers import Doubled
from toys import Counting, Scripted, needs, pairs, zeros

import rollbook as rb
from rollbook.episodes.devices import to_host

gym.register("Counting-v0", Counting, kwargs={"longest": 90})
pytestmark = pytest.mark.filterwarnings("ignore")


def with_and_without(name, weights_of, steps, env='"Counting-v0"', **options):
    """Runs the script without Rollbook and with it, and returns its variables."""
    expected = weights_of(run_example(name, env, steps, plain=True, **options))
    shutil.rmtree("runs", ignore_errors=True)
    Counting.truth.clear()
    variables = run_example(name, env, steps, **options)
    for ours, theirs in zip(weights_of(variables), expected, strict=True):
        np.testing.assert_array_equal(to_host(ours), to_host(theirs))
    if "run" in variables:
        variables["run"].close()
    return variables


def checked(name, truth=None):
    data = rb.read(f"runs/{name}")
    assert len(data.episodes) > 10
    assert pairs(data.episodes) == sorted(Counting.truth if truth is None else truth)
    assert data.books.balanced
    return data


@needs("torch")
def test_a_single_file_on_policy_script():
    with_and_without("single_file_ppo", lambda script: script["weights"], 1024)
    data = checked("single_file_ppo")
    assert data.scalars["losses/value_loss"].steps.tolist() == [512, 1024]
    assert data.table("texts")["tag"].to_pylist() == ["notes"]


@needs("torch", "jax")
def test_a_single_file_script_that_counts_vector_steps():
    with_and_without("single_file_dqn", lambda script: script["weights"], 800)
    assert checked("single_file_dqn").scalars["losses/td_loss"].steps.tolist() == [202, 402, 602]


@pytest.mark.parametrize(
    ("counts", "steps"),
    [
        ([[32], [64]], [32, 64]),
        ([[1], [2]], [32, 64]),
        ([[0, 1, 2, 3], [4, 5, 6, 7]], list(range(8, 65, 8))),
    ],
)
def test_values_reported_after_a_block_land_on_the_clock_whatever_the_script_counts(counts, steps):
    ends = np.ones((4, 8), bool)
    with rb.Run("run") as run:
        for block in counts:
            run.record(ends * 1.0, ends)
            for count in block:
                run.add_scalar("loss", 1, count)
        with pytest.raises(rb.InputError, match="record_seeds"):
            run.record(np.ones((2, 4, 8)), np.ones((2, 4, 8)))
        with pytest.raises(rb.InputError, match="must keep"):
            run.record(ends, ends, autoreset="next_step")
    assert rb.read("run").scalars["loss"].steps.tolist() == steps


def test_with_nothing_tracked_the_scripts_step_stands():
    with rb.Run("run") as run:
        run.add_scalar("loss", 1, 7)
    assert rb.read("run").scalars["loss"].steps.tolist() == [7]


@needs("gymnax")
def test_a_compiled_loop_gives_one_run_per_seed():
    counter = (
        r"env, params = .*",
        "import counting_envs\nenv = counting_envs.gymnax_env()\nparams = env.default_params",
    )
    script = with_and_without("compiled_loop", lambda s: s["weights"], 4096, changes=[counter])
    for seed, (rewards, *flags, _) in enumerate(zip(*script["raw"], strict=True)):
        data = rb.read(f"runs/compiled_loop/seed-{seed}")
        assert (data.config["seed"], data.books.clock, data.state.iterations) == (seed, 4096, 2)
        assert len(data.episodes) == np.sum(flags[0] | flags[1])
        assert data.episodes.returns.sum() + data.excluded.returns.sum() == rewards.sum()
        assert set(data.episodes.lengths) == {1, 2, 3, 4, 5}


@needs("envpool", "jax")
def test_raw_step_finds_whole_raw_games_inside_a_compiled_atari_loop():
    import jax
    from test_pools import asterix_score, pool

    envs = pool("Asterix-v5", episodic_life=True, reward_clip=True)
    handle, _, _, step = envs.xla()
    envs.reset()

    def play(handle, action):
        handle, (_, reward, terminated, truncated, info) = step(handle, action)
        return handle, (rb.raw_step(reward, terminated, truncated, info), info)

    columns = {"on_screen": rb.Column(asterix_score, "last"), "own_length": "elapsed_step:last"}
    scan = jax.jit(lambda handle, actions: jax.lax.scan(play, handle, actions))
    with rb.Run("run") as run:
        for actions in np.random.default_rng(0).integers(9, size=(100, 7, 2), dtype=np.int32):
            handle, (raw, info) = scan(handle, actions)
            run.record(raw, info=jax.device_get(info), columns=columns)
    episodes = rb.read("run").episodes
    assert len(episodes) >= 3
    assert episodes.returns.tolist() == episodes["on_screen"].tolist()
    assert episodes.lengths.tolist() == episodes["own_length"].tolist()


def sb3_weights(script):
    policy = script["model"].policy
    if hasattr(policy, "actor_state"):
        return sys.modules["jax"].tree.leaves(policy.actor_state.params)
    return list(policy.parameters())


@needs("stable_baselines3")
@pytest.mark.parametrize("package", ["stable_baselines3", pytest.param("sbx", marks=needs("sbx"))])
def test_sb3_and_sbx_record_raw_episodes_losses_and_the_best_model(package):
    changes = [("stable_baselines3 import PPO", f"{package} import PPO")]
    script = with_and_without("with_sb3", sb3_weights, 1024, changes=changes)
    data = rb.read("runs/with_sb3")
    assert sorted(pairs(data.episodes) + pairs(data.evaluations)) == sorted(Counting.truth)
    assert (data.books.clock, data.books.partial, data.status) == (1024, 0, "finished")
    assert data.scalars["train/value_loss"].steps.tolist() == [1024, 1024]
    assert len(set(data.evaluations["evaluation"])) == 11
    assert script["PPO"].load("runs/with_sb3/checkpoints/best_model.zip").num_timesteps > 0


@needs("stable_baselines3")
@pytest.mark.parametrize("in_processes", [False, True])
def test_a_tracked_vec_env_gives_raw_whole_games_to_an_off_policy_learner(in_processes):
    from stable_baselines3 import DQN
    from stable_baselines3.common import vec_env

    from rollbook.integrations.sb3 import RollbookCallback

    makers = [three_lives] * 2
    inner = vec_env.SubprocVecEnv(makers, "fork") if in_processes else vec_env.DummyVecEnv(makers)
    with rb.Run("run") as run:
        env = run.track(vec_env.VecNormalize(inner), {"lives": "max"})
        model = DQN("MlpPolicy", env, learning_starts=10, buffer_size=100)
        judge = vec_env.VecNormalize(vec_env.DummyVecEnv(makers))
        model.learn(96, callback=RollbookCallback(run, judge, eval_every=48, eval_episodes=3))
    inner.close()
    data = rb.read("run")
    assert (data.episodes.returns.tolist(), set(data.episodes["lives"])) == ([80] * 16, {3})
    assert data.evaluations.returns.tolist() == [80] * 6
    np.testing.assert_array_equal(judge.obs_rms.mean, env.obs_rms.mean)


@needs("stable_baselines3")
def test_a_vec_env_tells_timeouts_and_gives_final_observations():
    from stable_baselines3.common.vec_env import DummyVecEnv

    envs = DummyVecEnv([lambda: Scripted(ending="truncated"), lambda: Scripted(ending="both")])
    rollout = rb.collect(zeros, envs, 6)
    assert rollout.episodes["end"].tolist() == ["truncated", "terminated"]
    assert rollout.next_obs[:, 1].tolist() == [1, 2, 3] * 2


def small_a2c(env):
    from stable_baselines3 import A2C

    return A2C("MlpPolicy", env, n_steps=5, policy_kwargs={"net_arch": [4]})


def normalised(reward):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    return VecNormalize(DummyVecEnv([lambda: Scripted([[reward, 0, 0] * 5])]))


@needs("stable_baselines3")
def test_sb3_over_several_calls_of_learn_with_new_callbacks_and_a_new_env():
    from stable_baselines3 import A2C

    from rollbook.integrations.sb3 import RollbookCallback

    with rb.Run("earlier") as earlier:
        model = small_a2c(earlier.track(normalised(1)))
    with rb.Run("run") as run:
        for score in (9, 1, 2):
            judge = RollbookCallback(run, lambda s=score: Scripted([[s]]), eval_every=999)
            model.learn(10, callback=judge, reset_num_timesteps=False)
        model.set_env(normalised(2))
        model.learn(30, callback=RollbookCallback(run))
    assert rb.read("run").episodes.returns.tolist() == [5, 5, 10, 10]
    assert A2C.load("run/checkpoints/best_model.zip").num_timesteps == 10


@needs("stable_baselines3")
def test_sb3_keeps_nothing_of_a_run_that_it_has_closed():
    from rollbook.integrations.sb3 import RollbookCallback

    env = normalised(1)
    small_a2c(env).learn(10, callback=RollbookCallback("run"))
    kept, env = weakref.ref(env), None
    gc.collect()
    assert kept() is None


@needs("stable_baselines3")
@pytest.mark.parametrize("setting", ["eval_every", "eval_episodes"])
def test_sb3_refuses_a_count_of_zero_at_once(setting):
    from rollbook.integrations.sb3 import RollbookCallback

    with pytest.raises(rb.InputError, match=setting):
        RollbookCallback("run", Scripted, **{setting: 0})


@needs("stable_baselines3")
def test_sb3_evaluation_envs_are_checked_at_the_start_and_normalised_once():
    from stable_baselines3.common.vec_env import VecFrameStack

    from rollbook.integrations.sb3 import RollbookCallback

    for env, message in (
        (VecFrameStack(normalised(1), 4), "wrapped like the training one"),
        (Doubled(gym.wrappers.NormalizeObservation(gym.make("Counting-v0"))), "with that wrapper"),
    ):
        with pytest.raises(rb.InputError, match=message):
            small_a2c(env).learn(10, callback=RollbookCallback("run", "Counting-v0"))
    assert not Path("run").exists()

    model, seen = small_a2c(normalised(1)), []
    predict = model.predict
    model.predict = lambda obs, *rest, **options: seen.append(obs) or predict(obs, *rest, **options)
    model.save = lambda _: None
    model.learn(
        10, callback=RollbookCallback("run", lambda: normalised(1), eval_every=99, eval_episodes=1)
    )
    np.testing.assert_allclose(seen[1], model.env.normalize_obs(np.array([[0, 1]])), rtol=1e-5)


@needs("skrl")
def test_skrl_shows_true_means_and_picks_its_best_agent_by_them():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    changes = [('"write_interval": 128', '"write_interval": 128, "checkpoint_interval": 128')]
    changes += [('"headless": True', '"headless": True, "close_environment_at_exit": False')]
    script = with_and_without(
        "with_skrl", lambda s: list(s["models"]["policy"].parameters()), 2048, changes=changes
    )
    data, agent = checked("with_skrl"), script["agent"]
    means = [data.episodes.iteration(number).summary().mean for number in range(4)]
    events = EventAccumulator(agent.experiment_dir).Reload().Scalars("Reward / Total reward (mean)")
    assert [event.value for event in events] == pytest.approx(means)
    assert agent.checkpoint_best_modules["reward"] == pytest.approx(max(means))
    assert data.scalars["Loss / Value loss"].steps.tolist() == [512, 1024, 1536, 2048]
    stored = {"algorithm": "PPO", "rollouts": 128, "discount_factor": 0.99, "total_timesteps": 2048}
    assert data.config.items() >= {**stored, "seed": 0}.items()
    assert "out_features=64" in data.config["models"]["policy"]["layers"][0]


@needs("skrl")
def test_skrl_agents_load_without_rollbook_and_a_finished_run_needs_its_checkpoint():
    changes = [('"headless": True', '"headless": True, "close_environment_at_exit": False')]
    run_example("with_skrl", '"Counting-v0"', 80, changes=changes)["run"].close()
    script = run_example("with_skrl", '"Counting-v0"', 8, plain=True, changes=changes)
    assert script["last"].name == "agent_20.pt"
    shutil.rmtree("runs/skrl")
    with pytest.raises(rb.InputError, match="80 steps, from no checkpoint"):
        run_example("with_skrl", '"Counting-v0"', 80, changes=changes)


RLLIB_ENV = """
import json, os, toys
class Noted(toys.Counting):
    def __init__(self, config=None):
        super().__init__(90)
    def step(self, action):
        result = super().step(action)
        if any(result[2:4]):
            with open(os.environ["TRUTH"], "a") as file:
                print(json.dumps(self.truth[-1]), file=file)
        return result
"""
RLLIB_END = """
import json, pathlib
weights = [array.tolist() for array in algorithm.get_module().get_state().values()]
report = {"weights": weights, "results": [result.get("rollbook") for result in results]}
report["sampled"] = int(results[-1]["env_runners"]["num_env_steps_sampled_lifetime"])
pathlib.Path("report.json").write_text(json.dumps(report))
"""


def in_loopback(script):
    Path("script.py").write_text(script)
    Path("noted.py").write_text(RLLIB_ENV)
    Path("truth").write_text("")
    paths = [Path.cwd(), EXAMPLES, Path(__file__).parent, Path(rb.__file__).parents[1]]
    settings = [
        f"PYTHONPATH={os.pathsep.join(map(str, paths))}",
        f"TRUTH={Path('truth').absolute()}",
    ]
    done = loopback.run(
        ["env", *settings, sys.executable, "script.py"], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return [tuple(json.loads(line)) for line in Path("truth").read_text().splitlines()]


@needs("ray")
def test_rllib_ships_every_episode_from_remote_runners_once():
    def train(plain):
        shutil.rmtree("runs", ignore_errors=True)
        changes = [
            ("print\\(result.*", "results.append(result)"),
            ("\nwhile", "\nresults = []\nwhile"),
        ]
        script = source(
            "with_rllib", '__import__("noted").Noted', 4000, plain=plain, changes=changes
        )
        truth = in_loopback(script + RLLIB_END)
        return truth, json.loads(Path("report.json").read_text())

    (_, plain), (truth, report) = train(True), train(False)
    assert report["weights"] == plain["weights"]
    data = rb.read("runs/with_rllib")
    assert sorted(pairs(data.episodes) + pairs(data.evaluations)) == sorted(truth)
    assert (data.books.balanced, set(data.episodes.envs)) == (True, {0, 1, 2, 3})
    assert data.books.clock == report["sampled"]
    assert set(data.evaluations.steps) == set(data.table("iterations")["step"].to_pylist()[1::2])
    for number, result in enumerate(report["results"]):
        own = data.episodes.iteration(number).summary()
        assert [result[name] for name in ("count", "mean", "min", "max")] == pytest.approx(
            [own.count, own.mean, own.min, own.max]
        )
    assert any(tag.endswith("policy_loss") for tag in data.scalars)
    assert (data.config["num_epochs"], data.manifest["seeds"]) == (4, {"seed": 0})
    (env,) = data.identity.envs
    assert ("Noted" in env.name, set(data.evaluations["eval_env"])) == (True, {env.digest})


RLLIB_TEAMS = """
import loopback
loopback.start_ray()
import time
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from rollbook.integrations.rllib import callbacks, run_of
config = PPOConfig().environment(MultiAgentCartPole, env_config={"num_agents": 1})
config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")
config.callbacks(callbacks("teams"))
config.env_runners(num_env_runners=1).training(train_batch_size_per_learner=200, num_epochs=1)
algorithm = config.debugging(seed=0).build_algo()
for _ in range(2):
    algorithm.train()
ray.kill(algorithm.env_runner_group._worker_manager.actors()[1], no_restart=False)
for _ in range(90):  # Iterations are empty until the runner is back.
    algorithm.train()
    if run_of(algorithm).step >= 600:
        break
    time.sleep(1)
"""
RLLIB_CHECKPOINTS = """
algorithm.stop()
from pathlib import Path
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from rollbook.integrations.rllib import callbacks
config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
config.training(train_batch_size_per_learner=200, num_epochs=1).evaluation(evaluation_interval=9)
algorithm = config.callbacks(callbacks("run")).build_algo()
algorithm.train()
saved = algorithm.save_to_path(Path("saved").absolute())
algorithm.train()
algorithm.stop()

before = Path("run/run.json").read_text()
algorithm = Algorithm.from_checkpoint(saved)
algorithm.evaluate()
assert Path("run/run.json").read_text() == before
algorithm.train()
algorithm.train()
algorithm.stop()

where = tune.RunConfig(storage_path=Path("tune").absolute(), stop={"training_iteration": 2})
tune.Tuner("PPO", param_space=config.callbacks(callbacks()), run_config=where).fit()
"""


@pytest.fixture(scope="module")
def on_one_ray(tmp_path_factory):
    """The folder of both scripts, which share a Ray, since that is slow to start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("rllib"))
        in_loopback(RLLIB_TEAMS + RLLIB_CHECKPOINTS)
    return folder


@needs("ray")
def test_rllib_teams_and_a_runner_that_is_killed(on_one_ray):
    data = rb.read(on_one_ray / "teams")
    assert data.episodes.returns.tolist() == data.episodes.lengths.tolist()
    assert data.books.balanced
    assert data.books.clock >= 600
    assert data.excluded.steps.tolist()[0] == 399
    assert ["MultiEnv" in env.name for env in data.identity.envs] == [True], data.identity.envs


@needs("ray")
def test_rllib_resumes_from_a_checkpoint_and_closes_its_run_under_tune(on_one_ray):
    data = rb.read(on_one_ray / "run")
    assert data.table("iterations")["step"].to_pylist() == [200, 400, 600]
    assert (data.status, data.books.balanced, data.identity.changes) == ("finished", True, ())
    assert (set(data.episodes["attempt"]), set(data.evaluations.steps)) == ({0, 1}, {200})
    (trial,) = map(rb.read, on_one_ray.glob("tune/*/PPO_*/rollbook"))
    assert (trial.status, trial.books.clock) == ("finished", 400)
    assert trial.identity.differences(data.identity) == []


@needs("stable_baselines3", "skrl", "torchrl")
def test_the_examples_go_on_after_a_kill():
    """`killing_trainers.py` also has SBX, RLlib and Brax, which take minutes."""
    script = Path(__file__).with_name("killing_trainers.py")
    subprocess.run([sys.executable, script, ".", "sb3", "skrl", "torchrl"], check=True, timeout=400)


@needs("ray", "brax", "skrl", "stable_baselines3")
def test_the_readme_shows_what_the_founding_cases_print():
    command = [sys.executable, EXAMPLES / "founding_cases.py"]
    done = loopback.run(command, capture_output=True, text=True, timeout=400)
    table = "\n".join(line for line in done.stdout.splitlines() if line.startswith("|"))
    assert table.count("\n") == 6, done.stderr[-3000:]
    assert table in (EXAMPLES.parent / "README.md").read_text()
