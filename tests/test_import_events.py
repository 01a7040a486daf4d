"""Importing TensorBoard logs, as torch, SB3, skrl and Tune really write them."""

import itertools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Counting, needs, pairs

import rollbook as rb

RETURN, LENGTH = "charts/episodic_return", "charts/episodic_length"
pytestmark = [needs("torch"), pytest.mark.filterwarnings("ignore")]


def writer(folder="log", **options):
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(folder, max_queue=10_000, **options)


def cleanrl(episodes, folder="log", settings=None, scalars=(), **options):
    """One event file of (step, return, length), with None for what is not logged."""
    before = set(Path(folder).glob("events*"))
    with writer(folder, **options) as log:
        if settings:
            rows = "\n".join(f"|{key}|{value}|" for key, value in settings.items())
            log.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}")
        for step, *values in episodes:
            for tag, value in zip((RETURN, LENGTH), values, strict=True):
                if value is not None:
                    log.add_scalar(tag, value, step)
        for tag, step, value in scalars:
            log.add_scalar(tag, value, step)
    (file,) = set(Path(folder).glob("events*")) - before
    return file


def imported(path="log", **options):
    report = rb.import_run(path, "run", **options)
    data = rb.read("run")
    assert data.status == "finished"
    assert data.books == report.books
    assert (np.diff(data.episodes.steps) > 0).all()
    return report, data


def played(envs, steps, autoreset="same_step", ending=0.1):
    """A tracker's rows, and the same episodes as an on-policy script would log them."""
    random, tracker = np.random.default_rng(envs), rb.Tracker(envs, autoreset)
    done = np.zeros(envs, bool)
    for _ in range(steps):
        done = (random.random(envs) < ending) & ~(done & (autoreset == "next_step"))
        tracker.step(random.integers(-3, 4, envs), done, np.zeros(envs, bool))
    truth = tracker.drain()
    logged = (truth.steps // envs + 1) * envs
    rows = list(zip(logged, truth.returns, truth.lengths, strict=True))
    return truth, tracker.books(), rows


def every(step, *returns, start=0):
    return [(start + step * (1 + index), value, step) for index, value in enumerate(returns)]


def test_episodes_that_shared_a_step_are_recovered_and_counted(command):
    settings = {"exp_name": "ppo", "seed": 3, "env_id": "A|B-v1", "num_envs": 4, "lr": 2.5e-4}
    settings |= {"cuda": True, "target_kl": None}
    cleanrl([(1000, value, 250) for value in (1, 0, -3, 4)], settings=settings)
    status, out, _ = command("import", "log", "--out", "run")
    data = rb.read("run")
    assert status == 0
    assert "3 episodes that TensorBoard hid" in out
    assert data.episodes.steps.tolist() == [996, 997, 998, 999]
    assert pd.read_parquet("run/episodes").episode_return.tolist() == [1, 0, -3, 4]
    assert data.books == rb.Books(1000, finished=1000)
    source = str(Path("log").resolve())
    about = {"source": source, "format": "cleanrl", "approximate_steps": True, "curve": None}
    del settings["exp_name"], settings["env_id"]
    assert data.config == settings | {"algorithm": "ppo", "env": "A|B-v1", "imported": about}
    drawn = EventAccumulator("run/tensorboard").Reload().Scalars(RETURN)
    assert [(point.step, point.value) for point in drawn] == [
        (996, 1),
        (997, 0),
        (998, -3),
        (999, 4),
    ]
    assert command("show", "run")[0] == 0


@pytest.mark.parametrize("envs", [1, 4, 32])
@pytest.mark.parametrize("settings", [True, False])
def test_a_log_gives_the_trackers_episodes_and_books(envs, settings):
    truth, books, rows = played(envs, 150)
    scalars = [("charts/SPS", envs * 150, 9.5), ("losses/value_loss", envs * 64, 0)]
    cleanrl(rows, settings=settings and {"num_envs": envs}, scalars=scalars)
    report, data = imported()
    assert data.episodes.returns.tolist() == truth.returns.tolist()
    assert data.episodes.lengths.tolist() == truth.lengths.tolist()
    assert (data.episodes.steps // envs).tolist() == (truth.steps // envs).tolist()
    assert data.books == books
    assert report.approximate_steps == (envs > 1)
    assert report.recovered == len(rows) - len({step for step, *_ in rows})
    assert {tag: (*s.steps, *s.values) for tag, s in data.scalars.items()} == {
        tag: (step, value) for tag, step, value in scalars
    }


def test_next_step_autoreset_balances_with_its_reset_only_rows():
    _, books, rows = played(4, 1500, "next_step", ending=0.3)
    cleanrl(rows, settings={"num_envs": 4}, scalars=[("charts/SPS", 6000, 1)])
    _, data = imported()
    assert data.books.balanced
    assert data.books.reset_only == pytest.approx(books.reset_only, abs=4)


def test_an_off_policy_script_logs_the_index_of_the_step():
    cleanrl([(9, 1, 10), (14, 2, 5)])
    report, data = imported()
    assert data.episodes.steps.tolist() == [9, 14]
    assert not report.approximate_steps


def test_a_script_that_counts_vector_steps_and_drops_episodes_is_found_out():
    # Four envs end together every ten steps, and only the first is logged.
    rows = [(step, 1, 10) for step in range(9, 100, 10)]
    cleanrl(rows, settings={"num_envs": 4}, scalars=[("losses/qf1_loss", 99, 1)])
    report, data = imported()
    assert data.episodes.steps.tolist() == list(range(39, 400, 40))
    assert data.scalars["losses/qf1_loss"].steps.tolist() == [400]
    assert not data.books.balanced
    assert "300 steps are in no logged episode" in report.notes[-1]


def test_lengths_in_frames_are_said_not_to_balance():
    cleanrl([(100, 1, 400), (200, 2, 400)])
    report, data = imported()
    assert not data.books.balanced
    assert "4 times the steps" in report.notes[-1]


def test_non_finite_returns_are_excluded_and_spoil_no_other():
    cleanrl(every(10, 1, np.nan, np.inf, 3))
    report, data = imported()
    assert (report.episodes.mean, report.episodes.count, report.episodes.invalid) == (2, 2, 2)
    assert data.excluded["reason"].tolist() == ["invalid"] * 2
    assert data.books == rb.Books(40, finished=20, invalid=20)


def test_a_missing_length_shifts_no_other():
    cleanrl([(8, 1, 4), (8, 2, 3), (12, 3, None), (14, None, 9), (20, 4, 6), (20, 5, None)])
    report, data = imported()
    assert data.table("episodes")["length"].to_pylist() == [4, 3, None, 6, None]
    assert "no length for 2 episodes" in report.notes[0]


def test_one_envs_lengths_are_the_gaps_between_its_steps():
    cleanrl([(10, 1, None), (25, 2, None)], settings={"num_envs": 1})
    assert imported()[1].episodes.lengths.tolist() == [10, 15]


@pytest.mark.parametrize("steps", [(0, 1, 2), (1, 2, 3), (None, None, None)])
def test_steps_that_are_not_env_steps_give_way_to_lengths(steps):
    cleanrl([(step, 1, 10) for step in steps])
    assert imported()[1].episodes.steps.tolist() == [9, 19, 29]


def test_steps_out_of_order_lose_no_episode():
    cleanrl([(step * 10, step, 5) for step in (1, 5, 9, 4, 6)])
    assert imported()[1].episodes.returns.tolist() == [1, 4, 5, 6, 9]


@pytest.mark.parametrize(
    ("second", "options", "kept", "superseded"),
    [
        (every(100, 4, 5, start=300), {}, [1, 2, 3, 4, 5], []),
        (every(100, 4, 5, start=200), {}, [1, 2, 4, 5], [3]),
        (every(150, 4, 5), {}, [4, 5], [1, 2, 3]),
        (every(400, 4), {}, [4], [1, 2, 3]),
        (every(250, 4, start=150), {"purge_step": 150}, [1, 4], [2, 3]),
        ([], {}, [1, 2, 3], []),
    ],
    ids=["goes on", "rolls back", "starts anew", "anew and long", "purges", "logs nothing"],
)
def test_restarts_give_one_curve(second, options, kept, superseded):
    for name, rows, extra in [("z", every(100, 1, 2, 3), {}), ("a", second, options)]:
        losses = [("loss", step, value) for step, value, _ in rows]
        # Names sort the wrong way, as they may after a move to another host.
        cleanrl(rows, scalars=losses, **extra).rename(f"log/events.out.tfevents.{name}")
    report, data = imported()
    assert data.episodes.returns.tolist() == data.scalars["loss"].values.tolist() == kept
    assert data.excluded.where(reason="superseded").returns.tolist() == superseded
    assert (report.superseded, report.recovered) == (len(superseded), 0)
    assert data.books.balanced


def test_two_runs_in_one_folder_are_refused_but_each_file_imports():
    cleanrl(every(10, 1), settings={"seed": 1})
    second = cleanrl(every(10, 2), settings={"seed": 2})
    with pytest.raises(rb.InputError, match="differ in seed"):
        rb.import_run("log", "run")
    assert imported(second)[1].config["seed"] == 2
    with writer("both") as one, writer("both") as other:
        for step, log in itertools.product((10, 20), (one, other)):
            log.add_scalar(RETURN, 1, step)
    with pytest.raises(rb.InputError, match="at the same time"):
        rb.import_run("both", "refused")


def test_a_file_cut_anywhere_gives_its_whole_episodes(monkeypatch):
    monkeypatch.setattr("rollbook.importers.tensorboard.BATCH_BYTES", 37)
    file = cleanrl(every(10, 1, 2, 3))
    whole = file.read_bytes()
    for cut, zeros in itertools.product(range(1, 170, 13), (0, 4096)):
        file.write_bytes(whole[:-cut] + bytes(zeros))
        report = rb.import_run("log", f"run-{cut}-{zeros}", tensorboard=False)
        file.write_bytes(whole[:-cut])
        expected = [point.value for point in EventAccumulator(str(file)).Reload().Scalars(RETURN)]
        assert rb.read(report.run).episodes.returns.tolist() == expected
        assert "torn tail" in report.notes[0] or "damaged" in report.notes[0]


def test_a_damaged_record_is_left_out_and_said():
    file = cleanrl(every(10, 1, 2, 3))
    file.write_bytes(file.read_bytes().replace(np.float32(2).tobytes(), np.float32(7).tobytes()))
    report, data = imported()
    assert pairs(data.episodes) == [(1, 10), (3, 10)]
    assert "1 damaged record" in report.notes[0]
    file.write_text("step,return\n1,2\n")
    with pytest.raises(rb.InputError, match="not a TensorBoard event file"):
        rb.import_run("log", "other")


def test_tensors_and_text_come_along_and_images_do_not():
    with writer() as log:
        log.add_scalar(RETURN, 0.1, 5, new_style=True, double_precision=True)
        log.add_scalar(LENGTH, 5, 5, new_style=True)
        log.add_histogram("weights", np.arange(9), 5)
        log.add_image("frame", np.zeros((3, 4, 4)), 5)
        log.add_text("notes", "<b>é</b>", 5)
        log.add_scalars("apart", {"a": 1}, 5)
    report, data = imported()
    assert pairs(data.episodes) == [(0.1, 5)]
    assert report.notes == ["did not read the logs in the folders 'apart_a'"]
    assert not data.scalars
    assert data.table("texts")["text"].to_pylist() == ["<b>é</b>"]


def test_unknown_tags_are_never_guessed_at():
    cleanrl([], scalars=[("loss", 5, 1), ("train/reward", 5, 2), ("train/avgReward", 5, 3)])
    with pytest.raises(rb.InputError, match=r"--returns.*--curve.*'train/reward'"):
        rb.import_run("log", "run")
    with pytest.raises(rb.InputError, match="did you mean 'train/reward'"):
        rb.import_run("log", "run", returns="train/rewards")
    with pytest.raises(rb.InputError, match="holds means"):
        rb.import_run("log", "run", returns="train/avgReward")
    assert rb.import_run("log", "a", returns="train/reward").episodes.mean == 2
    assert rb.import_run("log", "b", curve="train/avgReward").episodes.count == 0


def curve_of(path, format, **options):
    report, data = imported(path, **options)
    assert len(data.episodes) == 0
    assert data.episodes.summary().mean is None
    assert data.config["imported"]["format"] == format
    return report, data.scalars[data.config["imported"]["curve"]]


def test_means_under_the_tags_of_episodes_are_a_curve():
    cleanrl([(128, 20.5, 20.5), (256, 30, 30)])
    report, curve = curve_of("log", "cleanrl")
    assert (report.curve, curve.values.tolist()) == (RETURN, [20.5, 30])


def test_cleanrls_compiled_scripts_log_only_means(command):
    cleanrl([], scalars=[("charts/avg_episodic_return", 128, 2)])
    assert "curve of smoothed means" in command("import", "log", "--out", "shown")[1]
    assert curve_of("log", "cleanrl")[1].steps.tolist() == [128]


def test_a_folder_of_runs_imports_each_whatever_becomes_of_the_others(command):
    for seed in (2, 10):
        cleanrl(every(10, seed), f"logs/ppo/{seed}", {"seed": seed})
    cleanrl([], "logs/crashed")
    cleanrl([], "logs")
    status, _, error = command("import", "logs", "--out", "runs")
    assert (status, Path("runs").exists()) == (2, False)
    assert "3 runs ('crashed', 'ppo/2' and 'ppo/10')" in error
    status, out, error = command(
        "import", "logs", "--out", "runs", "--each", "--json", "--env", "E"
    )
    assert status == 1
    assert "holds no scalars" in error
    assert [each["episodes"]["mean"] for each in json.loads(out)["imported"]] == [2, 10]
    assert rb.read("runs/ppo/10").config.items() >= {"seed": 10, "env": "E"}.items()
    assert not Path("runs/crashed").exists()


@needs("stable_baselines3")
def test_sb3s_events_give_a_curve_and_its_monitors_give_the_episodes():
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import HParam

    tracker = rb.Tracker(12, "same_step")

    class Witness(BaseCallback):
        def _on_training_start(self):
            self.logger.record(
                "hparams", HParam({"gamma": 0.9, "seed": 4, "clip": np.inf}, {"x": 0}), "stdout"
            )

        def _on_step(self):
            tracker.step(self.locals["rewards"], self.locals["dones"], np.zeros(12, bool))
            return True

    envs = make_vec_env("CartPole-v1", 12, seed=0, monitor_dir="logs")
    model = PPO("MlpPolicy", envs, n_steps=64, batch_size=768, n_epochs=1, tensorboard_log="logs")
    model.learn(1536, Witness())
    model.logger.close()
    truth = tracker.drain()

    report = rb.import_run("logs", "both")
    data = rb.read("both")
    for column in ("step", "env", "episode_return", "length"):
        assert data.episodes[column].tolist() == truth[column].tolist()
    assert data.books == tracker.books()
    assert (report.format, report.curve) == ("monitor", None)
    expected = {"algorithm": "ppo", "env": "CartPole-v1", "gamma": 0.9, "seed": 4, "clip": "inf"}
    assert data.config.items() >= expected.items()
    assert "train/value_loss" in data.scalars

    report, curve = curve_of("logs/PPO_1", "sb3")
    assert report.curve == "rollout/ep_rew_mean"
    assert curve.steps.tolist() == [768, 1536]
    assert curve.values[-1] == pytest.approx(truth.last(100).summary().mean)


@needs("skrl")
def test_skrl_gives_a_curve_in_env_steps_once_told_its_envs():
    from running_examples import run_example

    if "ImportCounting-v0" not in gym.registry:
        gym.register("ImportCounting-v0", Counting, kwargs={"longest": 30})
    changes = [('"headless": True', '"headless": True, "close_environment_at_exit": False')]
    script = run_example("with_skrl", '"ImportCounting-v0"', 1024, plain=True, changes=changes)
    script["agent"].writer.close()
    logged = EventAccumulator(script["agent"].experiment_dir).Reload()
    report, curve = curve_of("runs/skrl", "skrl", num_envs=np.int64(4))
    assert curve.values.tolist() == [
        p.value for p in logged.Scalars("Reward / Total reward (mean)")
    ]
    assert curve.steps.tolist() == [512, 1024]
    assert (report.config["algorithm"], report.approximate_steps) == ("ppo", False)
    untold = rb.import_run("runs/skrl", "untold")
    assert untold.approximate_steps
    assert "--num-envs" in untold.notes[-1]


@needs("ray", "tensorboardX")
@pytest.mark.parametrize("old_stack", [False, True])
def test_rllib_gives_a_curve_in_env_steps(old_stack):
    from ray.rllib.utils import metrics
    from ray.tune.logger import JsonLoggerCallback, TBXLoggerCallback

    class Trial:
        local_path = "results/PPO_CartPole-v1_1a2b3_00000_0"
        config = evaluated_params = {"env": "CartPole-v1", "seed": 5, "hook": lambda: None}  # noqa: RUF012

        def init_local_path(self):
            Path(self.local_path).mkdir(parents=True, exist_ok=True)

    trial, logger = Trial(), TBXLoggerCallback()
    logger.log_trial_start(trial)
    JsonLoggerCallback().update_config(trial, trial.config)
    for iteration, mean in enumerate([np.nan, 20.0, 45.5], 1):
        steps = {metrics.NUM_ENV_STEPS_SAMPLED_LIFETIME: 4000 * iteration}
        result = {metrics.ENV_RUNNER_RESULTS: {metrics.EPISODE_RETURN_MEAN: mean, **steps}, **steps}
        result |= {"timesteps_total": 4000 * iteration} if old_stack else {}
        logger.log_trial_result(iteration, trial, result | {"training_iteration": iteration})
    logger.log_trial_end(trial)
    report, curve = curve_of("results", "rllib")
    assert (curve.steps.tolist(), curve.values.tolist()) == ([8000, 12000], [20, 45.5])
    assert report.config.items() >= {"algorithm": "ppo", "env": "CartPole-v1", "seed": 5}.items()
    assert "0x" not in report.config["hook"]
