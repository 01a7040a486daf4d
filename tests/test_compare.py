import json
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
from made_runs import groups, imported, make_run, make_smoothed_run, notes, rewrite

import rollbook as rb


def labelled(*configs, **options):
    for index, config in enumerate(configs):
        make_run(f"runs/{index}", [1.0], **config)
    return [(group["label"], group["count"]) for group in groups("runs", **options)]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Final scores are 0, 1 for slow and 3, 4 for fast in A, and -10 times those in B."""
    folder = tmp_path_factory.mktemp("sweep")
    for env, scale in {"A": 1, "B": -10}.items():
        for name, base in {"slow": 0, "fast": 3}.items():
            for seed in range(2):
                returns = [0] * 18 + [(base + seed) * scale] * 2
                config = {"env": env, "algorithm": name, "seed": seed}
                make_run(folder / env / name / str(seed), returns, **config)
    return folder


def test_bookkeeping_does_not_split_groups():
    def ours(i):
        own = {"seed": i, "out": f"x{i}", "progress": i, "tensorboard": i, "sinks": ["csv"] * i}
        own |= {"checkpoint_every": i, "env_literals": {"g": str(i)}, "eval_every": i}
        return own | {"algorithm": "ppo", "gamma": [1, 1.0][i]}

    def theirs(i):
        own = {"run_name": f"r{i}", "start_time": i, "wandb_entity": i, "trainer": {"seed": i}}
        return own | {"algorithm": "other", "imported": imported(source=str(i))}

    assert labelled(ours(0), ours(1), theirs(0), theirs(1)) == [("other", 2), ("ppo", 2)]


@pytest.mark.parametrize("key", ["track", "rank", "output", "lora.rank", "data.workers"])
def test_a_setting_with_the_name_of_some_bookkeeping_splits_groups(key):
    assert labelled({key: 2}, {key: 3}) == [(f"{key}=2", 1), (f"{key}=3", 1)]


def test_workers_are_a_setting_only_against_time():
    for workers in (0, 4):
        run = make_run(f"runs/{workers}", [1, 2], workers=workers, env_literals={})
        rewrite(run, "time", [1.0, 2.0])
    assert [group["count"] for group in groups("runs")] == [2]
    assert [group["label"] for group in groups("runs", x="time")] == ["workers=0", "workers=4"]


def test_an_import_is_told_from_our_run_by_its_format():
    ours = {"algorithm": "ppo", "num_envs": 8, "activation": "tanh"}
    theirs = {"algorithm": "ppo", "imported": imported()}
    assert labelled(ours, ours, theirs) == [("ppo", 2), ("ppo, imported=tensorboard", 1)]


@pytest.mark.parametrize("key", ["init_from", "teacher"])
def test_repeats_that_each_start_from_their_own_run_get_a_hint(key):
    labelled(*({"algorithm": "ppo", "seed": seed, key: f"old/{seed}"} for seed in range(2)))
    assert f"differ in {key} stand in groups of one" in notes("runs")
    assert "groups of one" not in notes("runs", group_by=key)
    assert groups("runs", group_by="algorithm")[0]["count"] == 2


def test_a_run_that_was_extended_is_named():
    for name, first, resume in [("longer", 1, True), ("same", 2, True), ("anew", 1, "restart")]:
        make_run(f"runs/{name}", [1], steps=first)
        with rb.Run(f"runs/{name}", {"steps": 2}, resume=resume) as run:
            run.tracker(1).step(1, True, False)
    assert "differ from a fresh run's: longer." in notes("runs")


def test_a_count_of_episodes_is_labelled_and_never_set_against_steps():
    Path("logs").mkdir()
    for name, header in {"a": "episode", "b": "step"}.items():
        rows = "".join(f"{number},{number}\n" for number in range(1, 21))
        Path(f"logs/{name}.csv").write_text(f"{header},reward\n{rows}")
    done = rb.import_runs("logs", "runs")
    (group,) = groups(done)
    assert (group["count"], group["mean"], group["window"]) == (2, 19.5, "episodes 18 to 20")
    alone = rb.compare(done.imported[0])
    assert alone.to_dict()["x"] == alone.figure("curves").axes[0].get_xlabel() == "episodes"
    with pytest.raises(rb.InputError, match="episodes in runs/a and runs/b; env steps in ours"):
        rb.compare("runs", make_run("ours", [1] * 20))


def test_a_label_holds_only_what_the_rest_of_it_does_not_determine():
    ppo, dqn = {"algorithm": "ppo", "clip": 0.2}, {"algorithm": "dqn", "lr": 5, "buffer": 9}
    configs = ppo | {"lr": 10, "steps": 1}, ppo | {"lr": 2, "steps": 2}, dqn, dqn
    assert labelled(*configs) == [("dqn", 2), ("ppo, lr=2", 1), ("ppo, lr=10", 1)]


def test_a_name_is_preferred_to_the_numbers_that_go_with_it():
    configs = ({"lr": lr, "net": {"kind": kind}} for lr, kind in [(1, "a"), (2, "b"), (3, "b")])
    expected = ["net.kind=a", "net.kind=b, lr=2", "net.kind=b, lr=3"]
    assert [label for label, _ in labelled(*configs)] == expected


def test_presets_of_envs_do_not_split_groups():
    configs = [
        {"env_id": env, "epochs": epochs, "lr": lr}
        for env, epochs in [("A", 4), ("B", 10)]
        for lr in (1, 2)
    ]
    assert labelled(*configs) == [("lr=1", 1), ("lr=2", 1)] * 2


def test_one_value_against_each_envs_own_is_two_groups():
    pairs = [("A", 64), ("A", 128), ("B", 64), ("B", 256)]
    found = labelled(*({"env": env, "rollout": rollout} for env, rollout in pairs))
    assert found == [("rollout=64", 1), ("rollout=128/256 by env", 1)] * 2


def test_long_values_are_shortened_but_never_merged():
    found = labelled(*({"teacher": "a" * 50 + middle + "z" * 50} for middle in "12"))
    assert len(set(found)) == 2
    assert all(len(label) < 70 for label, _ in found)


def test_group_by_takes_keys_or_folders_and_says_what_it_pools():
    for path, lr, gamma in [("x/0", 1, 1), ("x/1", 2, 1), ("y/0", 2, 0)]:
        make_run(path, [1], learning_rate=lr, gamma=gamma)
    by_rate = groups("x", "y", group_by="learning-rate")
    assert [(g["label"], g["count"]) for g in by_rate] == [
        ("learning_rate=1", 1),
        ("learning_rate=2", 2),
    ]
    assert "differ in gamma are pooled" in notes("x", "y", group_by="learning_rate")
    assert [g["label"] for g in groups("x", "y", group_by="folder")] == ["x", "y"]
    assert [g["label"] for g in groups("x", "y", group_by="run")] == ["x/0", "x/1", "y/0"]


def test_a_run_counts_once_however_it_is_named_and_a_copy_is_pointed_out():
    make_run("runs/deep/down/a", [1], seed=3)
    Path("runs/deep/circle").symlink_to(Path("runs").absolute())
    found = groups("runs", ["runs/deep/../deep/down/a", rb.read("runs/deep/down/a")])
    assert found[0]["count"] == 1
    shutil.copytree("runs/deep/down/a", "runs/b")
    assert "share both settings and seed: b and deep/down/a" in notes("runs")


def test_episodes_weigh_once_in_a_run_and_runs_weigh_once_in_a_group():
    # The last tenth is steps 90 to 100: nine episodes of 10 and one of 100, or one episode of 1.
    make_run("a", [0] + [10] * 9 + [100], [90] + [1] * 10, seed=0)
    make_run("b", [0, 1], [90, 10], seed=1)
    (group,) = groups("a", "b")
    assert [(run["score"], run["episodes"]) for run in group["runs"]] == [(19, 10), (1, 1)]
    assert (group["mean"], group["episodes"]) == (10, 11)
    assert (group["low"], group["high"]) == pytest.approx((10 - 114.356, 10 + 114.356), abs=1e-3)
    assert (group["curve"]["x"], group["curve"]["mean"]) == ([85, 95], [0, 10])
    assert "Too few seeds: 2 runs" in notes("a", "b")
    assert [run["score"] for run in groups("a", "b", last=2)[0]["runs"]] == [55, 0.5]


def test_curves_equal_a_plain_query_of_the_rows():
    rng = np.random.default_rng(0)
    for seed in range(3):
        make_run(
            f"runs/{seed}", rng.normal(size=200), rng.permutation([1, 2, 3, 4] * 50), seed=seed
        )
    frames = [rb.read(f"runs/{seed}").episodes.to_pandas() for seed in range(3)]
    means = [frame.groupby(frame.step // 25).episode_return.mean() for frame in frames]
    assert groups("runs")[0]["curve"]["mean"] == pytest.approx(np.mean(means, axis=0))


def test_unequal_runs_are_compared_on_their_common_range():
    make_run("runs/long", np.arange(40), lr=1)
    make_run("runs/short", np.arange(20), lr=2)
    make_run("runs/empty", [], lr=3)
    assert [(g["mean"], g["end"]) for g in groups("runs")] == [(18.5, 20)] * 2
    assert "common range, up to step 20, where short ends" in notes("runs")
    assert "Left out empty: no training episodes" in notes("runs")
    assert [g["mean"] for g in groups("runs", until=30)] == [28]
    assert "Left out short: ended before step 30" in notes("runs", until=30)


def test_a_run_with_long_episodes_is_not_dropped():
    make_run("long", [7, 9], [50, 100], seed=0)
    make_run("short", [1] * 100, seed=1)
    assert groups("long", "short")[0]["mean"] == 4
    assert "the last one before it stands in: long" in notes("long", "short")


def test_wall_time_cuts_runs_where_the_quickest_ends():
    for name, seconds in {"quick": 1.0, "slow": 2.0}.items():
        rewrite(make_run(name, np.arange(20), algorithm=name), "time", seconds * np.arange(1, 21))
    # From 18 to 20 seconds, one ends episodes 17, 18 and 19, and the other 8 and 9.
    found = groups("quick", "slow", x="time")
    assert [(group["end"], group["mean"]) for group in found] == [(20, 18), (20, 8.5)]


def test_any_column_is_a_metric_and_missing_values_are_counted():
    make_run("a", [0] * 40, info={"won": [False] * 37 + [True] * 3, "cause": ["fell"] * 40})
    make_run("b", [1] * 37 + [np.nan, 2, 3])
    assert groups("a", "b", metric="won")[0]["mean"] == 0.75
    assert "Left out b: unknown column" in notes("a", "b", metric="won")
    assert groups("a", metric="length")[0]["mean"] == 1
    assert (groups("b")[0]["mean"], groups("b")[0]["runs"][0]["invalid"]) == (2, 1)
    assert "leave out 1 episode with no finite return" in notes("b")
    with pytest.raises(rb.InputError, match="holds text"):
        rb.compare("a", metric="cause")


def test_evaluations_are_scored_whole_at_their_own_steps():
    make_run("a", [0] * 30, evaluations={10: [1, 3], 20: [5, 7, 9], 30: [99]}, seed=0)
    make_run("b", [0] * 20, evaluations={10: [4], 20: [1]}, seed=1)
    (group,) = groups("a", "b", evaluations=True)
    assert (group["mean"], group["episodes"], group["window"]) == (4, 4, "evaluation at step 20")
    assert (group["curve"]["x"], group["curve"]["mean"]) == ([10, 20], [3, 4])
    make_run("c", [0] * 15, evaluations={15: [4]})
    assert "scored as early as step 10" in notes("a", "c", evaluations=True)


def test_ends_a_few_steps_apart_are_the_same_end():
    make_run("a", [0] * 200, evaluations={100: [1], 200: [9]}, lr=1)
    make_run("b", [0] * 198, evaluations={100: [1], 198: [7]}, lr=2)
    make_run("c", [0] * 300, evaluations={100: [1], 201: [5], 300: [99]}, lr=3)
    for until in (None, 200):
        found = groups("a", "b", "c", evaluations=True, until=until)
        assert [group["mean"] for group in found] == [9, 7, 5]
    assert len(groups("a", "b", until=200)) == 2
    assert "Left out a and b" in notes("a", "b", "c", evaluations=True, until=210)


def test_evaluations_stand_under_the_env_that_they_were_played_in():
    for name, envs in enumerate([("A", "B"), ("A", "C"), ("B", None)]):
        make_run(f"runs/{name}", [1], evaluations={1: [1]}, env=envs[0], eval_env=envs[1])
    found = [(group["env"], group["label"]) for group in groups("runs", evaluations=True)]
    assert [env for env, _ in found] == ["B", "B", "C"]
    assert [label for _, label in found[:2]] == ["train_env=A", "train_env=B"]
    assert [(group["env"], group["count"]) for group in groups("runs")] == [("A", 2), ("B", 1)]


def test_shaped_smoothed_and_approximate_runs_are_named():
    make_run("runs/raw", [1] * 20, algorithm="ppo")
    make_run("runs/rough", [3] * 20, algorithm="ppo", imported=imported(approximate_steps=True))
    make_run("runs/shaped", [50] * 20, algorithm="ppo", reward="shaped")
    make_smoothed_run("runs/means", {10: 5, 19: 6, 20: 7, 30: 8}, algorithm="ppo")
    found = groups("runs", out="report.html")
    assert [(g["label"], g["mean"], g["episodes"]) for g in found] == [
        ("ppo", 1, 2),
        ("ppo (shaped reward)", 50, 2),
        ("ppo, imported=tensorboard", 3, 2),
        ("ppo, imported=tensorboard (smoothed means)", 7, 0),
    ]
    assert found[3]["curve"]["mean"] == [5, 6, 7, 8]
    page = Path("report.html").read_text("utf-8")
    for part in ("steps (approximate)", "no episodes", "(smoothed means) (1 run)"):
        assert part in page
    assert "only smoothed mean returns" in notes("runs", metric="length")
    alone = rb.compare("runs/means")
    assert alone.figure("curves").axes[0].get_ylabel() == "smoothed mean return"
    with pytest.raises(rb.InputError, match="no figure 'distributions'"):
        alone.figure("distributions")


def test_what_an_imported_log_lacks_is_not_made_up():
    for name in "ab":
        rewrite(make_run(name, [1, 2], imported=imported()), "length", pa.nulls(2, pa.int64()))
    assert "name no seed are taken as repeats: a and b" in notes("a", "b")
    with pytest.raises(rb.InputError, match="no training episodes with a finite length"):
        rb.compare("a", metric="length")


def test_a_live_run_is_compared_and_named():
    with rb.Run("live") as run:
        run.tracker(1).step(5, True, False)
        run.flush()
        assert groups("live")[0]["mean"] == 5
        assert "Not finished: live (running)" in notes("live")


def test_scores_across_envs_are_normalised_by_the_runs_or_by_a_reference(sweep, command):
    def across(*flags):
        return json.loads(command("compare", sweep, "--json", *flags)[1])["aggregate"]

    own = across()
    assert own["reference"] == {"A": [0, 4], "B": [-40, 0]}
    assert own["probability_of_improvement"][0]["value"] == 0.5
    # Fast has 3, 4, 3, 4 and slow 0, 1, 0, 1, since in B lower is now better.
    given = across("--reference", "A=0:1", "B=0:-10")
    assert [each["value"] for each in given["iqm"].values()] == pytest.approx([3.5, 0.5])
    (pair,) = given["probability_of_improvement"]
    assert (pair["first"], pair["second"], pair["value"]) == ("fast", "slow", 1)
    Path("scores.json").write_text('{"A": [0, 1],\r\n"B": [0, -10], "C": [1, 2]}', "utf-8-sig")
    assert across("--reference", "scores.json") == given


def test_groups_that_lack_an_env_are_left_out_of_the_aggregate(sweep):
    comparison = rb.compare(sweep / "A", sweep / "B/fast")
    assert list(comparison.aggregate.iqm) == ["fast"]
    assert "leave out groups that lack some env: slow" in str(comparison)
    assert rb.compare(sweep / "A/slow", sweep / "B/fast").aggregate is None


def test_the_command_prints_tables_and_draws_the_same_numbers(sweep, command):
    status, out, _ = command("compare", sweep, "--out", "new/figures.pdf")
    assert status == 0
    assert "fast 2 4 3.500 -2.853 to 9.853 3.000 4.000" in " ".join(out.split())
    for part in ("A: episodes of steps 18 to 20", "Across 2 envs", "Too few seeds"):
        assert part in out
    pdf = Path("new/figures.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    comparison = rb.compare(sweep / "A")
    assert comparison.save("one.PNG", "scores").read_bytes().startswith(b"\x89PNG")
    lines = comparison.figure("scores").axes[0].lines
    assert [line.get_xdata()[0] for line in lines if line.get_marker() == "D"] == [3.5, 0.5]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_text_as_text(command):
    nasty = '_<script>"&</svg>$\\x$ id="'
    for index, (env, name) in enumerate([(e, n) for e in (nasty, "B") for n in (nasty, "\x1b[2J")]):
        make_run(f"runs/<img src={index}>", [index], env=env, algorithm=name, **{nasty: index})
    out = command("compare", "runs", "--out", "report.html")[1]
    assert "\x1b" not in out
    assert nasty in out
    source = Path("report.html").read_text("utf-8")
    page = Page(source)
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert "://" not in source
    assert f"{nasty} (1 run)" in page.text
    ids = [value for name, value in page.attributes if name == "id"]
    links = {value[1:] for name, value in page.attributes if name.endswith("href")}
    assert len(ids) == len(set(ids))
    assert links <= set(ids)
    comparison = rb.compare("runs")
    assert Page(comparison._repr_html_()).tags == {"iframe"}
    assert nasty in ElementTree.parse(comparison.save("a.svg", "scores")).getroot().itertext()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("nowhere",), "holds no run"),
        (("--out", "a.docx"), "ends in .html or .pdf"),
        (("--metric", "lenght"), "did you mean 'length'"),
        (("--group-by", "algoritm"), "did you mean 'algorithm'"),
        (("--x", "step"), "did you mean 'steps'"),
        (("--until", "soon"), "until must be a number"),
        (("--until", "1m"), "ended before step 1,000,000"),
        (("--last", "0"), "count of 1 or more"),
        (("--evaluations",), "no evaluation episodes"),
        (("--evaluations", "--last", "3"), "cannot take effect"),
        (("--figure", "curves"), "cannot take effect"),
        (("--figure", "curve", "--out", "a.svg"), "did you mean 'curves'"),
        (("--reference", "A=0:1"), "no scores for B"),
        (("--reference", "A=1:1"), "two different numbers"),
        (("--reference", "A=0,1"), "two different numbers"),
        (("--reference", "absent.json"), "cannot read absent.json"),
    ],
)
def test_bad_input_gets_one_line_and_no_file(flags, message, sweep, command):
    status, out, err = command("compare", sweep, *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(Path().iterdir())


def test_other_versions_of_a_task_get_their_own_panels_unless_grouped_by():
    for size in (6, 8):
        make_run(f"runs/{size}", [1.0], env="Maze", env_kwargs={"size": size})
    assert [group["env"] for group in groups("runs")] == ["Maze(size=6)", "Maze(size=8)"]
    found = [(g["env"], g["label"]) for g in groups("runs", group_by="env_kwargs")]
    assert found == [("Maze", "env_kwargs.size=6"), ("Maze", "env_kwargs.size=8")]


def test_a_bare_file_name_joins_its_one_full_path_and_two_paths_are_noted():
    for seed, folder in enumerate(["", "/a/", "/b/"]):
        make_run(f"runs/{seed}", [1.0], env=f"{folder}maze.py:Maze", seed=seed)
    assert [group["count"] for group in groups("runs/0", "runs/1")] == [2]
    found = [group["env"] for group in groups("runs/1", "runs/2")]
    assert found == ["maze.py:Maze [in a]", "maze.py:Maze [in b]"]
    assert "maze.py:Maze was loaded from several folders" in notes("runs/1", "runs/2")
    assert groups("runs", group_by="env_name")[0]["count"] == 3


def test_the_stretch_in_which_only_short_episodes_can_end_is_marked():
    ends = np.zeros((100, 2), bool)
    ends[:, 0], ends[49::50, 1] = True, True
    with rb.Run("run", tensorboard=False) as run:
        run.tracker(2).step_block(np.ones(ends.shape), ends, np.zeros_like(ends))
    make_run("plain", [1.0] * 100)
    for path, patches in {"run": 1, "plain": 0}.items():
        assert len(rb.compare(path).figure("curves").axes[0].patches) == patches
