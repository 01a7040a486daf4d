"""Importing CSV files and monitors, and what an import leaves behind."""

import errno
import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
from toys import needs, pairs

import rollbook as rb
from rollbook.importers.tensorboard import read_events
from rollbook.importers.write import unique_steps

CLEAN = "step,return,length,level,won\n999,1234.5,1000,a b,true\n1019,-0.25,20,é,false\n"
SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "german thousands": SEMICOLONS.replace(".", ",")
    .replace("1234", "1.234")
    .replace("1000", "1.000"),
    "french thousands": SEMICOLONS.replace(".", ",").replace("1234", "1\u202f234"),
    "english thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("1000", '"1,000"'),
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bom": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "other case": CLEAN.replace("step,return,length", "Global Step,Episode Return,LENGTH"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": "Return, by level\nReward\n\n" + CLEAN,
    "excel's sep line": "sep=;\n" + SEMICOLONS,
    "spaces": CLEAN.replace(",", " , "),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "header again": CLEAN.replace("1019", "step,return,length,level,won\n1019"),
    "comment": CLEAN.replace("1019", "# resumed\n1019"),
    "joined monitors": CLEAN.replace("1019", '#{"t_start": 1, "env_id": "A"}\n1019'),
    "units": CLEAN.replace("999", "steps,-,steps,,\n999"),
    "pasted from a chat": f"```csv\n{CLEAN}```\n",
    "totals": CLEAN + "Total,1234.25,1020,,\nMean,617.125,510,,\n",
    "other spellings": CLEAN.replace("-0.25", "\u22122.5E-1").replace("1000", "1000.0"),
    "flags in capitals": CLEAN.replace("true", "TRUE").replace("false", "False"),
}


def imported(text, **options):
    Path("log.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    report = rb.import_run("log.csv", "deep/run", **options)
    data = rb.read("deep/run")
    assert data.books == report.books
    return report, data


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(how):
    report, data = imported(SAVED[how])
    names = ["step", "episode_return", "length", "level", "won"]
    assert data.table("episodes").column_names[9:] == ["level", "won"]
    assert [data.episodes[name].tolist() for name in names] == [
        [999, 1019],
        [1234.5, -0.25],
        [1000, 20],
        ["a b", "é"],
        [True, False],
    ]
    assert data.books == rb.Books(1020, finished=1020)
    assert not report.approximate_steps


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("return,length\n", "no finished episodes"),
        ("x,y\n1,2\n", "--returns.*'x' and 'y'"),
        ("1,2\n3,4\n", "--returns"),
        ('title\n\nreturn,note\n1,"a\nb"\n\nabc,7\n', "line 7: return is 'abc', which is not a n"),
        ("return;length\n1,5;2\n2.5;3\n", "line 3: return is '2.5'"),
        ("return,length\n1,-2\n", "line 2: length is '-2', which is not a count"),
        ("return,length\n1,2.5\n", "not a count"),
        ("return,step\n1,1e300\n", "not a count"),
        ("return;length\n1.234;5\n", "two ways; give --decimal"),
        ("return,length\n1,5,20\n", "line 2: 3 cells under a header of 2"),
        ('return,note\n1,"open\n2,b\n', "stray quote"),
        ("return,return\n1,2\n", "two columns named"),
        ("reward,score\n1,2\n", "could each be the returns"),
        ("step,reward,done\n0,1,False\n1,1,True\n", "a row for each step"),
        ("episode,reward\n0,1\n0,1\n0,1\n1,1\n1,1\n", "a row for each step"),
        ("seed,step,return\n0,5,1\n0,9,1\n1,4,1\n1,8,1\n", "several runs, which differ in seed"),
        ("step,reward,terminated,truncated\n0,1,0,0\n1,1,0,1\n", "a row for each step"),
        ("reward,is_terminal\n1,false\n1,false\n1,true\n", "a row for each step"),
        ("steps,reward,terminal\n" + "1,1,0\n2,1,0\n3,1,1\n" * 2, "a row for each step"),
        ("env,episode,return\nA,0,1\nA,1,1\nB,0,1\nB,1,1\n", "differ in env"),
        ("env_id,step,return\nA,5,1\nB,5,1\nA,9,1\nB,9,1\n", "differ in env_id"),
        ("method,episode,return\na,0,1\na,1,1\nb,0,1\nb,1,1\n", "differ in method"),
        ("method,return\na,1\nb,1\na,1\nb,1\n", "differ in method"),
        ("lr,episode,return\n1,0,1\n1,1,1\n2,0,1\n2,1,1\n", "begins again.*--one-run"),
        ("seed,return,length\n0,1,5\n0,1,5\n1,1,5\n1,1,5\n", "differ in seed"),
        ("step,return\n50,1\n10,2\n90,3\n30,4\n", "'step' does not keep rising.*--lengths"),
        ("mean_reward\n1\n", "means but no steps"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        ("return" + ",x" * 2000, "over 2,000 columns"),
        pytest.param("return,x\n" + "1\n" * 200_000 + "," * 1999, "300,000,000 cells", id="cells"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause_and_leaves_nothing(text, cause):
    with pytest.raises(rb.InputError, match=cause):
        imported(text)
    assert [path.name for path in Path().iterdir()] == ["log.csv"]


@pytest.mark.parametrize(("decimal", "value"), [(".", 1.234), (",", 1234)])
def test_the_decimal_mark_can_be_given(decimal, value):
    assert imported("return;length\n1.234;5\n", decimal=decimal)[0].episodes.mean == value


@pytest.mark.parametrize(
    ("text", "steps", "lengths", "balanced"),
    [
        ("reward,length\n1,10\n2,5\n3,7\n", [9, 14, 21], [10, 5, 7], True),
        ("reward,steps\n1,10\n2,5\n3,7\n", [9, 14, 21], [10, 5, 7], True),
        ("episode,reward,l\n3,3,7\n1,1,10\n2,2,5\n", [9, 14, 21], [10, 5, 7], True),
        ("r,l,t\n3,7,0.9\n2,5,0.5\n1,10,0.1\n", [9, 14, 21], [10, 5, 7], True),
        ("reward,steps\n1,7\n2,7\n3,7\n", [6, 13, 20], [7, 7, 7], True),
        ("reward,timesteps,l\n1,8,4\n2,8,4\n3,12,2\n", [7, 8, 12], [4, 4, 2], True),
        ("reward,step,l\n1,9,10\n2,,10\n3,29,10\n", [9, 19, 29], [10, 10, 10], True),
        ("reward,env_steps\n1,10\n2,10\n3,22\n", [9, 10, 22], [None] * 3, False),
        ("reward\n1\n2\n3\n", [0, 1, 2], [None] * 3, False),
    ],
)
def test_what_a_file_lacks_is_worked_out_or_said(text, steps, lengths, balanced):
    report, data = imported(text)
    assert data.episodes.returns.tolist() == [1, 2, 3]
    assert data.episodes.steps.tolist() == steps
    assert data.table("episodes")["length"].to_pylist() == lengths
    assert data.config["imported"]["approximate_steps"]
    assert data.books.balanced == balanced
    assert balanced or "cannot balance" in report.notes[-1]


@pytest.mark.parametrize(
    "text",
    [
        '#{"t_start": 1}\nr,l,t,task\n1,5,1,A\n2,5,2,A\n3,5,3,B\n4,5,4,B\n',
        "seed,episode,return\n0,0,1\n0,1,2\n1,2,3\n1,3,4\n",
        "env,episode,return\n0,0,1\n1,0,2\n0,1,3\n1,1,4\n",
        "task,global_step,return\nA,8,1\nB,8,2\nA,16,3\nB,24,4\n",
        "episode,step,return,done\n0,9,1,0\n1,5,2,1\n2,9,3,0\n3,5,4,1\n",
        "step,return,terminated\n9,1,0\n19,2,0\n29,3,0\n35,4,1\n",
        "return,terminated,truncated\n1,0,1\n2,0,1\n3,0,1\n4,1,0\n",
    ],
)
def test_the_episodes_of_one_run_are_not_taken_for_steps_or_for_several_runs(text):
    assert imported(text)[1].episodes.returns.tolist() == [1, 2, 3, 4]


NUMBERS = np.arange(300)
LENGTHS = np.random.default_rng(0).integers(10, 200, 300)
TOTALS = LENGTHS.cumsum()
ORDERS = {
    "as written": NUMBERS,
    "newest first": NUMBERS[::-1],
    "by length": LENGTHS.argsort(),
}


def table(rows=NUMBERS, **columns):
    """Each episode's return is its number."""
    columns = {"reward": NUMBERS, **columns}
    lines = zip(*(values[rows] for values in columns.values()), strict=True)
    return "\n".join(",".join(map(str, line)) for line in [columns, *lines])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", ["step", "total_steps", "timesteps"])
@pytest.mark.parametrize("role", ["lengths", "steps"])
def test_values_and_not_names_tell_steps_from_lengths(role, name, order):
    values = {"lengths": LENGTHS, "steps": TOTALS - 1}[role]
    report, data = imported(table(ORDERS[order], episode=NUMBERS, **{name: values}))
    assert report.read_from == {"returns": "reward", role: name}
    assert data.episodes.returns.tolist() == NUMBERS.tolist()
    assert data.episodes.steps.tolist() == (TOTALS - 1).tolist()


@pytest.mark.parametrize(
    ("values", "role"),
    [
        (LENGTHS, "lengths"),
        ((NUMBERS * 10 + 10).clip(max=200), "lengths"),
        (TOTALS - 5000 * (NUMBERS > 200), "steps"),
        ((NUMBERS // 50 + 1) * 2048, "steps"),
        (TOTALS + np.roll(LENGTHS, 7) * 3, "steps"),
    ],
    ids=["noisy", "limited", "resumed", "batched", "out of turn"],
)
def test_a_column_that_could_be_steps_or_lengths_must_be_named(values, role):
    with pytest.raises(rb.InputError, match=r"does not keep rising.*--lengths or --steps"):
        imported(table(timesteps=values))
    report, _ = imported(table(timesteps=values), **{role: "timesteps"})
    assert (report.read_from[role], report.axis) == ("timesteps", "env steps")


def test_a_length_and_a_clock_may_both_have_a_name_of_steps():
    report, data = imported(table(step=LENGTHS, total_steps=TOTALS - 1))
    assert report.read_from == {"returns": "reward", "lengths": "step", "steps": "total_steps"}
    assert data.books == rb.Books(TOTALS[-1], finished=TOTALS[-1])


def test_steps_that_begin_again_under_rising_episodes_are_added_up():
    steps = TOTALS - TOTALS[199] * (NUMBERS >= 200)
    report, data = imported(table(episode=NUMBERS, global_step=steps))
    assert data.episodes.returns.tolist() == NUMBERS.tolist()
    assert data.episodes.steps.tolist() == TOTALS.tolist()
    assert "begin again 1 time" in report.notes[0]


@pytest.mark.parametrize(
    ("order", "columns", "kept_as"),
    [
        ("as written", {"time": LENGTHS / 4}, "source_time"),
        ("by length", {"time": LENGTHS / 4, "episode": NUMBERS}, "source_time"),
        ("by length", {"time": TOTALS / 4, "episode": NUMBERS}, "time"),
        ("by length", {"time": TOTALS / 4, "step": TOTALS}, "time"),
        ("by length", {"time": 1.7e9 + TOTALS / 4}, "time"),
        ("newest first", {"time": TOTALS / 4}, "time"),
    ],
)
def test_only_a_time_that_is_a_clock_orders_a_run(order, columns, kept_as):
    episodes = imported(table(ORDERS[order], length=LENGTHS, **columns))[1].episodes
    assert episodes.returns.tolist() == NUMBERS.tolist()
    assert np.diff(episodes[kept_as]).tolist() == np.diff(columns["time"]).tolist()
    assert np.isnan(episodes["time"]).all() == (kept_as != "time")


def test_no_reader_averages_an_unknown_length(command):
    _, data = imported("reward,length\n1,100\n2,\n,\n3,50\nnan,\n")
    (file,), (events,) = data.path.glob("episodes/*"), data.path.glob("tensorboard/*")
    assert pq.ParquetFile(file).read()["length"].to_pylist() == [100, None, 50]
    assert data.table("excluded")["length"].to_pylist() == [None]
    assert data.episodes.summary("length").mean == 75
    assert data.episodes.to_arrow()["length"].to_pylist() == [100, None, 50]
    assert (data.books.finished, data.books.invalid) == (150, 0)
    assert "mean 75, 50 to 100" in command("show", data.path)[1]
    assert rb.compare(data, metric="length", last=9).runs[0].score == 75
    curves = {tag: each.values.tolist() for tag, each in read_events(events, []).scalars.items()}
    assert curves == {"charts/episodic_return": [1, 2, 3], "charts/episodic_length": [100, 50]}
    rb.Run(data.path, resume=True).close()
    assert rb.read(data.path).table("episodes")["length"].to_pylist() == [100, None, 50]


def test_steps_become_unique_and_move_no_further_than_they_must():
    random = np.random.default_rng(0)
    for _ in range(200):
        logged = np.sort(random.integers(0, 30, random.integers(1, 20)))
        expected = logged.tolist()
        for index in reversed(range(len(logged) - 1)):
            expected[index] = min(expected[index], expected[index + 1] - 1)
        assert unique_steps(logged).tolist() == [max(i, step) for i, step in enumerate(expected)]


def test_blank_and_non_finite_returns_are_invalid():
    _, data = imported("return,length\n1,1\nNaN,2\n,3\n-inf,4\n#N/A,5\n3,6\n")
    assert pairs(data.episodes) == [(1, 1), (3, 6)]
    assert data.books == rb.Books(21, finished=7, invalid=14)


def test_other_columns_are_the_users_and_constant_settings_reach_the_config():
    text = "return;id;rate;mode;env;seed;time;sparse\n"
    text += "1;007;0,5;=a;Pong;3;noon;\n2;8;1;b;Pong;3;night;4\n"
    report, data = imported(text, algorithm="mine", config={"lr": 1})
    assert data.table("episodes").select(range(9, 16)).to_pydict() == {
        "id": ["007", "8"],
        "rate": [0.5, 1],
        "source_mode": ["=a", "b"],
        "source_env": ["Pong", "Pong"],
        "seed": [3, 3],
        "source_time": ["noon", "night"],
        "sparse": [None, 4],
    }
    assert report.config.items() >= {"env": "Pong", "seed": 3, "algorithm": "mine", "lr": 1}.items()


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("return;x\n1;1.250\n", ["1.250"]),
        ("return;x\n0,5;1.250\n", [1250]),
        ("return;x\n0.5;1.250\n", [1.25]),
        ('return,x\n0.5,"1,2"\n', ["1,2"]),
        ("return,x\n1,12345678901234567\n", ["12345678901234567"]),
        ("return;x\n" + "1;2\n" * 300 + "1;0,5\n", [2] * 300 + [0.5]),
    ],
    ids=range(6),
)
def test_a_users_column_is_numbers_only_where_it_has_one_reading(text, values):
    assert imported(text)[1].episodes["x"].tolist() == values


def test_columns_can_be_named(command):
    Path("log.csv").write_text("Wall time,Step,Value,n\n1700000000.5,9,2,10\n1700000002,19,4,10\n")
    flags = "--returns", "value", "--lengths", "n", "--seed", "0", "--json"
    result = json.loads(command("import", "log.csv", "--out", "run", *flags)[1])
    assert (result["episodes"]["mean"], result["books"]["balanced"]) == (3, True)
    assert result["config"]["seed"] == 0
    assert rb.read("run").episodes["time"].tolist() == [0, 1.5]


@pytest.mark.parametrize(
    ("steps", "means"),
    [
        ("time/total_timesteps", "rollout/ep_rew_mean"),
        ("num_env_steps_sampled_lifetime", "env_runners/episode_return_mean"),
        ("Steps", "Avg Reward"),
    ],
)
def test_a_table_of_means_is_a_curve(steps, means):
    report, data = imported(f"{steps},{means},loss\n64,,1\n128,2.5,\n")
    assert (len(data.episodes), report.curve, data.state.step) == (0, means, 128)
    found = {tag: (*series.steps, *series.values) for tag, series in data.scalars.items()}
    assert found == {means: (128, 2.5), "loss": (64, 1)}


def test_a_runs_own_csv_comes_back_the_same():
    random = np.random.default_rng(0)
    with rb.Run("first", sinks=["csv"]) as run:
        run.record(random.normal(size=(99, 4)), *random.random((2, 99, 4)) < 0.1)
    rb.import_run("first/csv/episodes.csv", "second")
    first, second = (rb.read(name).table("episodes") for name in ("first", "second"))
    assert second.select(first.column_names).equals(first)
    with pytest.raises(rb.InputError, match="already a Rollbook run"):
        rb.import_run("first", "third")


def monitor(name, start, *rows):
    title = json.dumps({"t_start": 1.7e9 + start, "env_id": "None"})
    Path("logs").mkdir(exist_ok=True)
    Path("logs", name).write_text(f"#{title}\nr,l,t\n" + "\n".join(rows))


def test_monitors_that_were_not_stepped_together_go_by_time():
    monitor("a.monitor.csv", 100, "3,5,1.0", "4,5,2.0", "5,1")
    monitor("b.monitor.csv", 0, "1,20,1.0", "2,20,2.0")
    monitor("c.monitor.csv", 50)
    monitor("eval.monitor.csv", 0, "99,5,1.0")
    report = rb.import_run("logs", "run")
    data = rb.read("run")
    assert data.episodes.returns.tolist() == [1, 2, 3, 4]
    assert data.episodes.steps.tolist() == [19, 39, 44, 49]
    assert data.episodes["time"].tolist() == [1, 2, 101, 102]
    assert data.books.balanced
    assert "env" not in data.config
    for note, cause in zip(report.notes, ["cut short", "eval.monitor.csv", "by time"], strict=True):
        assert cause in note


@needs("stable_baselines3")
def test_a_real_monitor_that_was_appended_to():
    from stable_baselines3.common.monitor import Monitor

    truth = []
    for episodes, anew in [(30, True), (3, False)]:
        env = Monitor(
            gym.make("CartPole-v1"), ".", reset_keywords=("seed",), override_existing=anew
        )
        for seed in range(episodes):
            env.reset(seed=seed)
            while not env.step(0)[2]:
                pass
        env.close()
        truth += env.get_episode_rewards()
    report = rb.import_run("monitor.csv", "run")
    episodes = rb.read("run").episodes
    assert episodes.returns.tolist() == truth
    assert episodes["seed"].tolist() == [*range(30), *range(3)]
    assert (np.diff(episodes["time"]) >= 0).all()
    assert (report.format, report.config["env"]) == ("monitor", "CartPole-v1")


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_things_as_they_were(fault, monkeypatch, command):
    def fail(*_):
        raise fault

    monkeypatch.setattr("rollbook.runs.folder.RunFolder.write_manifest", fail)
    Path("log.csv").write_text(CLEAN)
    Path("empty").mkdir()
    for out in ("deep/er/run", "empty", "."):
        status, _, error = command("import", "log.csv", "--out", out)
        assert (status, error.count("\n")) == (2 if isinstance(fault, OSError) else 130, 1)
        assert sorted(map(str, Path().rglob("*"))) == ["empty", "log.csv"]


def test_a_run_is_never_written_over():
    imported(CLEAN)
    with pytest.raises(rb.InputError, match="already holds a run"):
        imported("return\n7\n")
    assert len(rb.read("deep/run").episodes) == 2


def test_paths_that_hold_nothing_or_too_much_are_refused():
    Path("empty").mkdir()
    with Path("huge.csv").open("wb") as file:
        file.truncate(10**9 + 1)
    causes = {"nowhere": "does not exist", "empty": "holds no", "huge.csv": "limit.* 1 GB"}
    for path, cause in causes.items():
        with pytest.raises(rb.InputError, match=cause):
            rb.import_run(path, "run")
    with pytest.raises(rb.InputError, match="did you mean 'algorithm'"):
        rb.import_run("huge.csv", "run", algoritm="ppo")


def test_a_folder_of_tables_gives_a_run_for_each():
    Path("logs").mkdir()
    for seed in range(2):
        Path(f"logs/seed{seed}.csv").write_text(f"return\n{seed}\n")
    done = rb.import_runs("logs", "runs", algorithm="mine")
    assert [(each.run.name, each.episodes.mean) for each in done.imported] == [
        ("seed0", 0),
        ("seed1", 1),
    ]


def test_a_logs_text_cannot_drive_the_terminal(command):
    Path("log.csv").write_text("return,env\n1,\x1b[2Jx\n")
    assert "env \\x1b[2Jx" in command("import", "log.csv", "--out", "run")[1]


def test_a_mangled_file_imports_or_is_refused_without_a_trace():
    random = np.random.default_rng(0)
    pieces = [*',;"\n\t.-#0 \0', "", "nan", "1e400", "99999999999999999999", "time", "env", "steps"]
    for trial in range(80):
        text = CLEAN
        for _ in range(random.integers(1, 4)):
            at = random.integers(len(text) + 1)
            piece = pieces[random.integers(len(pieces))]
            text = text[:at] + piece + text[at + random.integers(7) :]
        Path("log.csv").write_bytes(text.encode())
        try:
            report = rb.import_run("log.csv", f"run-{trial}")
        except rb.InputError:
            assert not Path(f"run-{trial}").exists()
        else:
            assert rb.read(report.run).episodes.summary() == report.episodes
