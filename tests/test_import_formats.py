"""Importing the files that SB3, the RL Zoo, RLlib, Spinning Up and W&B write."""

import csv
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toys import needs, pairs

import rollbook as rb


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def imported(path, out="run", **options):
    report = rb.import_run(path, out, **options)
    data = rb.read(out)
    assert (data.axis, data.books) == (report.axis, report.books)
    return report, data


def curve(report):
    series = rb.read(report.run).scalars[report.curve]
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def monitor(path, lengths, env="CartPole-v1"):
    """A step takes a hundredth of a second, and the nth episode's return is n."""
    rows = zip(range(len(lengths)), lengths, np.cumsum(lengths) / 100, strict=True)
    title = json.dumps({"t_start": 1.7e9, "env_id": env})
    write(path, f"#{title}\nr,l,t\n" + "".join(f"{r},{n},{t}\n" for r, n, t in rows))


def evaluations(folder, results=((1, 2), (3, 5)), **more):
    Path(folder).mkdir(parents=True, exist_ok=True)
    arrays = {"timesteps": [10, 20], "results": results, "ep_lengths": [[4, 5], [6, 7]]}
    np.savez(Path(folder, "evaluations.npz"), **arrays | more)


@needs("stable_baselines3")
def test_what_sb3_really_writes_is_one_run_with_its_evaluations():
    from stable_baselines3 import A2C
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import configure

    class Leaning(gym.Wrapper):
        def step(self, action):
            obs, *rest, info = self.env.step(action)
            return obs, *rest, info | {"is_success": bool(obs[2] > 0)}

    held_out = make_vec_env("CartPole-v1", wrapper_class=Leaning, seed=1, monitor_dir="other")
    callback = EvalCallback(held_out, None, None, 3, 32, "logs/eval", verbose=0)
    model = A2C(
        "MlpPolicy", make_vec_env("CartPole-v1", 2, 0, monitor_dir="logs"), 1e-3, 32, seed=0
    )
    model.set_logger(configure("logs", ["csv", "json"]))
    model.learn(128, callback, log_interval=1)
    Path("other/0.monitor.csv").rename("logs/monitor.csv")  # Its name does not give it away.

    report, data = imported("logs")
    assert data.episodes.returns.tolist() == [each["r"] for each in model.ep_info_buffer]
    assert data.evaluations.steps.tolist() == [64] * 3 + [128] * 3
    assert data.evaluations.returns.tolist() == np.ravel(callback.evaluations_results).tolist()
    assert data.evaluations["is_success"].tolist() == [*np.ravel(callback.evaluations_successes)]
    assert (report.evaluations, data.books.clock, data.books.balanced) == (2, 128, True)
    assert data.scalars["eval/mean_reward"].values[-1] == pytest.approx(callback.last_mean_reward)
    tables = [imported(f"logs/progress.{kind}", kind)[0] for kind in ("csv", "json")]
    assert curve(tables[0]) == curve(tables[1])
    assert curve(tables[0])[128] == pytest.approx(data.episodes.returns.mean())


def test_evaluations_alone_are_a_run_that_compares_with_a_new_one():
    evaluations("logs", [[1, np.nan], [3, 5]], successes=[[True, False], [True, True]])
    report, data = imported("logs/evaluations.npz", env="CartPole-v1", algorithm="sb3")
    assert pairs(data.evaluations) == [(1, 4), (3, 6), (5, 7)]
    assert data.evaluations["evaluation"].tolist() == [0, 1, 1]
    assert data.evaluations.excluded["reason"].tolist() == ["invalid"]
    assert (len(data.episodes), len(data.excluded), report.approximate_steps) == (0, 0, False)
    with rb.Run("ours", {"algorithm": "ours"}) as run:
        run.record(np.ones((20, 1)), np.ones((20, 1), bool), np.zeros((20, 1), bool))
        run.evaluate(lambda obs: np.zeros(len(obs), int), "CartPole-v1", episodes=2)
    scores = [each.score for each in rb.compare("run", "ours", evaluations=True).runs]
    assert sorted(scores) == [4, rb.read("ours").evaluations.returns.mean()]


def test_evaluations_join_the_one_run_beside_them_and_no_other():
    for seed in "ab":
        monitor(f"logs/{seed}/monitors/monitor.csv", [10, 10])
        evaluations(f"logs/{seed}/calm")
    evaluations("logs/b/windy", [[0, 0], [0, 0]])
    evaluations("logs/c")
    runs = {each.run.parts[-2:]: each for each in rb.import_runs("logs", "runs").imported}
    assert {name: each.evaluations for name, each in runs.items()} == {
        ("a", "monitors"): 2,
        ("b", "monitors"): 4,
        ("runs", "c"): 2,
    }
    named = rb.read("runs/b/monitors").evaluations.group_by("eval_name")
    assert {name: each.summary().mean for name, each in named.items()} == {"calm": 2.75, "windy": 0}


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_evaluations_are_never_unpickled():
    evaluations("bad", np.array([Touches(), Touches()]))
    with pytest.raises(rb.InputError, match=r"results is not a plain array.*never unpickles"):
        rb.import_run("bad", "run")
    evaluations("good", successes=np.array([Touches(), Touches()]))
    assert "left out `successes`" in imported("good")[0].notes[-1]
    assert not Path("unpickled").exists()


def test_evaluations_that_cannot_be_read_name_the_cause():
    evaluations("shapes", [1, 2])
    evaluations("steps", timesteps=[0.5, -1])
    write("text/evaluations.npz", "not a zip file")
    for folder, cause in {
        "shapes": "a row of episodes",
        "steps": "not counts",
        "text": "damaged",
    }.items():
        with pytest.raises(rb.InputError, match=cause):
            rb.import_run(folder, "run")


def test_atari_monitors_count_frames_unless_the_log_or_the_user_gives_env_steps():
    monitor("logs/monitor.csv", [4000] * 10, "PongNoFrameskip-v4")
    evaluations("logs")
    report, data = imported("logs", "frames")
    assert (report.axis, data.state.step, len(data.evaluations)) == ("frames", 40_000, 0)
    assert any("left out evaluations.npz" in note for note in report.notes)

    report, data = imported("logs", "told", step_scale=0.25)
    assert (report.axis, data.state.step, report.evaluations) == ("env steps", 10_000, 2)

    rows = "".join(f"{step},{step // 25},1\n" for step in range(1000, 10_001, 1000))
    write("logs/progress.csv", f"misc/total_timesteps,misc/time_elapsed,eprewmean\n{rows}")
    report, data = imported("logs", "timed")
    assert (report.axis, report.approximate_steps) == ("env steps", True)
    assert data.episodes.steps.tolist() == list(range(1000, 10_001, 1000))
    assert "lengths count frames" in data.state.notes[0]

    monitor("logs/monitor.csv", [4000] * 10, "None")  # The trainer's own count gives them away.
    assert imported("logs", "unnamed")[1].episodes.steps[-1] == 10_000


@pytest.mark.parametrize(
    ("logged", "given", "axis"),
    [
        ("Pong-v4", None, "logged steps"),
        ("ale_py:Breakout-ram-v0", None, "logged steps"),
        ("None", "PongNoFrameskip-v4", "frames"),
        ("Ant-v4", None, "env steps"),
        ("PingPong-v0", None, "env steps"),
    ],
)
def test_a_lone_monitor_of_any_atari_game_does_not_count_env_steps(logged, given, axis):
    monitor("monitor.csv", [4000] * 3, logged)
    assert imported("monitor.csv", env=given, tensorboard=False)[0].axis == axis


def test_the_zoos_settings_are_read_as_data():
    def ordered(**items):
        pairs = "".join(f"  - - {key}\n    - {value}\n" for key, value in items.items())
        return f"!!python/object/apply:collections.OrderedDict\n-{pairs[1:]}"

    monitor("Pong_1/0.monitor.csv", [4000] * 10, "PongNoFrameskip-v4")
    arguments = {"algo": "ppo", "env": "PongNoFrameskip-v4", "seed": 7, "log_folder": "logs"}
    write("Pong_1/Pong/args.yml", ordered(**arguments, env_kwargs="{api_key: hunter2hunter2}"))
    settings = {
        "env_wrapper": "[stable_baselines3.common.atari_wrappers.AtariWrapper]",
        "activation": "!!python/name:torch.nn.ReLU ''",
        "hook": "!!python/object/apply:os.mkdir [ran]",
    }
    write("Pong_1/Pong/config.yml", ordered(**settings, gamma=0.9))
    report, data = imported("Pong_1")
    assert (report.axis, data.state.step) == ("env steps", 10_000)
    expected = {"algorithm": "ppo", "seed": 7, "gamma": 0.9, "activation": "torch.nn.ReLU"}
    assert data.config.items() >= expected.items()
    assert report.config["env_kwargs"] == data.config["env_kwargs"] == {"api_key": "***"}
    assert "log_folder" not in data.config
    assert not Path("ran").exists()


TRIAL = "results/PPO_CartPole-v1_1a2b3_00000_0"


def results(*rows, tail=""):
    config = {"env": "CartPole-v1", "seed": 5, "evaluation_interval": 2, "f": "<f at 0x7f01>"}
    write(f"{TRIAL}/params.json", json.dumps(config))
    lines = (json.dumps(row | {"config": config, "trial_id": "1a2b3"}) + "\n" for row in rows)
    write(f"{TRIAL}/result.json", "".join(lines) + tail)


def test_rllibs_new_stack_gives_a_curve_without_what_a_restart_took_back():
    def result(iteration, mean):
        steps = {"num_env_steps_sampled_lifetime": 4000.0 * iteration}
        runners = {"episode_return_mean": mean, "num_env_steps_sampled": 4000, **steps}
        held_out = {"env_runners": {"episode_return_mean": 9, "num_env_steps_sampled_lifetime": 7}}
        return {
            "training_iteration": iteration,
            "env_runners": runners,
            "evaluation": held_out,
            **steps,
        }

    results(*map(result, [1, 2, 3, 3, 4], [np.nan, 20, 99, 30, 40]), tail='{"env_runners": {"ep')
    report, data = imported("results")
    assert curve(report) == {8000: 20, 12_000: 30, 16_000: 40}
    held_out = data.scalars["ray/tune/evaluation/env_runners/episode_return_mean"]
    assert held_out.steps.tolist() == [8000, 16_000]
    expected = {"algorithm": "ppo", "env": "CartPole-v1", "seed": 5, "f": "<f>"}
    assert data.config.items() >= expected.items()
    assert (report.axis, report.approximate_steps) == ("env steps", False)
    assert "cut short" in report.notes[1]


@pytest.mark.parametrize("listed", [[2, 3, 4, 5], [4, 5, 2, 3]], ids=["new last", "new first"])
def test_rllibs_old_stack_gives_each_episode_once(listed):
    def lists(returns, new):
        stats = {"episode_reward": returns, "episode_lengths": [10] * len(returns)}
        return {"hist_stats": stats, "episodes_this_iter": new, "episode_reward_mean": 1}

    first = {"training_iteration": 1, "timesteps_total": 30, **lists([1, 2, 3], 3)}
    second = {"training_iteration": 2, "timesteps_total": 55, "env_runners": lists(listed, 2)}
    results(first, second | {"evaluation": {"env_runners": lists([7, 9], 2)}})
    _, data = imported(f"{TRIAL}/result.json")
    assert data.episodes.returns.tolist() == [1, 2, 3, 4, 5]
    assert data.episodes.steps.tolist() == [9, 19, 29, 41, 54]
    assert data.books == rb.Books(55, finished=50, open=5)
    assert (data.evaluations.steps.tolist(), data.evaluations.summary().mean) == ([55, 55], 8)


def test_json_that_is_not_a_line_for_each_row_is_refused_by_its_line():
    write("result.json", '{"step": 1, "return": 1}\n[1, 2]\n')
    with pytest.raises(rb.InputError, match="line 2 is not a JSON object"):
        rb.import_run("result.json", "run")


def test_spinning_ups_seeds_need_no_flags_and_pool():
    header = "Epoch\tAverageEpRet\tStdEpRet\tAverageTestEpRet\tEpLen\tTotalEnvInteracts\tTime\n"
    for seed in (0, 10):
        folder = f"data/sac/sac_s{seed}"
        rows = "".join(f"{n}\t{n + seed}\t1\t99\t17.5\t{4000 * n}\t{n}.5\n" for n in (1, 2))
        write(f"{folder}/progress.txt", header + rows)
        config = {"exp_name": "sac", "seed": seed, "gamma": 0.99, "env_fn": f"<f at 0x{seed}>"}
        write(f"{folder}/config.json", json.dumps(config | {"logger_kwargs": {"dir": folder}}))
    write("data/progress.txt", "Notes on my progress\n")
    done = rb.import_runs("data", "runs")
    assert list(map(curve, done.imported)) == [{4000: 1, 8000: 2}, {4000: 11, 8000: 12}]
    assert done.imported[0].config.keys() == {"algorithm", "seed", "gamma", "imported"}
    assert [(each["count"], each["mean"]) for each in rb.compare(done).to_dict()["groups"]] == [
        (2, 7)
    ]


def table(path, header, rows):
    """As W&B's page saves one: all quoted, with no line break at the end."""
    with Path(path).open("w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows([header, *rows])
    Path(path).write_text(Path(path).read_text().rstrip())


@pytest.mark.parametrize(
    ("counter", "options", "axis", "last"),
    [
        ("global_step", {}, "env steps", 35_389_440),
        ("training/envsteps", {}, "env steps", 35_389_440),
        ("trainer/global_step", {}, "log rows", 255),
        ("samples", {}, "log rows", 255),
        ("samples", {"steps": "samples"}, "env steps", 35_389_440),
        ("samples", {"step_scale": 138_240}, "env steps", 255 * 138_240),
    ],
)
def test_a_wandb_history_has_env_steps_only_where_a_column_counts_them(
    counter, options, axis, last
):
    rows = [(n, n, (n + 1) * 138_240, n / 2) for n in range(256)]
    table("history.csv", ["", "_step", counter, "mean_reward"], rows)
    report, _ = imported("history.csv", **options)
    assert (report.format, report.axis, max(curve(report))) == ("wandb", axis, last)
    assert report.approximate_steps == (last != 35_389_440)


def test_a_wandb_historys_blank_rows_are_no_episodes():
    header = ["_step", "global_step", "charts/episodic_return", "charts/episodic_length", "loss"]
    rows = [(0, 10, 1, 10, ""), (1, 16, "", "", 0.5), (2, 30, 2, 20, "")]
    table("whole.csv", header, rows)
    _, data = imported("whole.csv")
    assert (pairs(data.episodes), len(data.excluded)) == ([(1, 10), (2, 20)], 0)
    assert ({*data.scalars}, data.state.notes) == ({"loss"}, ())
    table("sample.csv", header, [*rows, (9, 500, 3, 20, "")])
    assert "may be a sample" in imported("sample.csv", "sample")[1].state.notes[0]
    table("rows.csv", np.delete(header, 1), np.delete(rows, 1, axis=1))
    assert imported("rows.csv", "rows")[0].axis == "log rows"
    assert imported("rows.csv", "summed", lengths=header[3])[1].episodes.steps.tolist() == [9, 29]


def chart(x, runs, metric="charts/episodic_return", spread=0):
    names = [f"{run} - {name}" for run in runs for name in ("_step", metric)]
    header = [x, *(name + end for name in names for end in ("", "__MIN", "__MAX"))]
    rows = []
    for step in (1000, 2000, 3000):
        values = [step / 100 + n for n in range(len(runs))]
        cells = [[1, 1, 1, each, each - spread, each + spread] for each in values]
        cells[0] = [""] * 6 if step == 2000 else cells[0]
        rows.append([step, *(cell for run in cells for cell in run)])
    table("export.csv", header, rows)


def test_a_wandb_chart_gives_a_curve_for_each_run(command):
    runs = ["CartPole-v1__ppo__1__1700000000", "../lively - sun/2"]
    chart("global_step", runs)
    status, _, error = command("import", "export.csv", "--out", "one")
    assert (status, "2 runs" in error, "--where run=NAME" in error) == (2, True, True)
    first, second = rb.import_runs("export.csv", "runs").imported
    assert (curve(first), curve(second)) == ({1000: 10, 3000: 30}, {1000: 11, 2000: 21, 3000: 31})
    assert first.config.items() >= {"algorithm": "ppo", "env": "CartPole-v1", "seed": 1}.items()
    assert (first.axis, second.run) == ("env steps", Path("runs/lively_-_sun_2").absolute())
    assert command("import", "export.csv", "--out", "one", "--where", f"run={runs[1]}")[0] == 0
    by_column, _ = imported("export.csv", curve=f"{runs[0]} - charts/episodic_return")
    assert curve(by_column) == curve(first)


@pytest.mark.parametrize(
    ("x", "axis"), [("Step", "logged steps"), ("Relative Time (Process)", "seconds")]
)
def test_a_wandb_chart_names_its_axis_and_says_that_it_merged_values(x, axis):
    chart(x, ["Group: ppo"], spread=2)
    report, data = imported("export.csv")
    assert (report.axis, list(curve(report))) == (axis, [1000, 3000])
    assert "merged several values" in data.state.notes[0]
