"""Which runs and evaluations `compare` pools, and which it keeps apart."""

import json
from pathlib import Path

import gymnasium as gym
import pytest
from made_runs import episodes_of, groups, imported, make_run, notes

import rollbook as rb
from rollbook.analysis.load import _short_names
from rollbook.envs.identity import identify
from rollbook.references import resolve


def pendulum(**arguments):
    return gym.make("Pendulum-v1", **arguments)


def run_on(path, made, evaluations=(), code=(), **config):
    """`evaluations` are the arguments of `add_evaluation`, with a return first."""
    with rb.Run(f"runs/{path}", config, tensorboard=False, code=code) as run:
        tracker = run.tracker(1, env=made and identify(made))
        tracker.step(2, True, False)
        for score, mode, about in evaluations:
            run.add_evaluation(episodes_of([score]), mode, **about)
    return run.path


def without_code(path):
    """As 0.3.0 left it."""
    manifest = json.loads((file := Path(path, "run.json")).read_text())
    manifest["attempts"][0].pop("code")
    file.write_text(json.dumps(manifest))


def places(*runs, **options):
    return [(g["panel"], g["label"], g["count"]) for g in groups(*runs or ["runs"], **options)]


def test_envs_get_panels_and_wrappers_get_groups():
    for seed in range(2):
        run_on(f"plain{seed}", pendulum(), algorithm="a", seed=seed)
    run_on("light", pendulum(g=2.0), algorithm="a")
    run_on("cart", gym.make("CartPole-v1"), algorithm="a")
    run_on("clipped", gym.wrappers.ClipAction(pendulum()), algorithm="a")
    assert places() == [
        ("CartPole-v1", "without ClipAction", 1),
        ("Pendulum-v1", "with ClipAction", 1),
        ("Pendulum-v1", "without ClipAction", 2),
        ("Pendulum-v1(g=2)", "without ClipAction", 1),
    ]
    assert ("Pendulum-v1", "a", 3) in places(group_by="algorithm")
    assert "differ in wrapper ClipAction are pooled" in notes("runs", group_by="algorithm")
    assert {panel for panel, *_ in places(group_by="env")} == {"all envs"}


def test_edited_envs_and_code_are_named_by_how_they_differ_and_never_by_their_folder(tmp_path):
    for index in range(2):
        source = (
            "import gymnasium as gym\n"
            "class Walk(gym.Env):\n"
            "    observation_space = action_space = gym.spaces.Discrete(2)\n"
            f"    def step(self, action): return 0, {index}, True, False, {{}}\n"
            f"def update(): return {index}\n"
        )
        (file := tmp_path / f"v{index}/mine.py").parent.mkdir()
        file.write_text(source)
        run_on(f"env/{index}", resolve(f"{file}:Walk")(), algorithm=f"{file}:update")
        run_on(f"code/{index}", pendulum(), code=[f"{file}:update"], seed=index)
    first, second = (panel for panel, *_ in places("runs/env"))
    assert first != second
    assert first.startswith("mine.py:Walk [code=")
    assert str(tmp_path) not in str(rb.compare("runs/env"))
    assert [label.partition("=")[0] for _, label, _ in places("runs/code")] == [
        "code of update"
    ] * 2
    assert "differ in their code stand in groups of one" in notes("runs/code")


@pytest.mark.filterwarnings("ignore:.*goes on with a change")
def test_a_run_that_changed_its_settings_is_no_settings_run():
    for name, rates in {"same": (2, 2), "changed": (1, 2)}.items():
        for rate in rates:
            with rb.Run(f"runs/{name}", {"algorithm": "a", "lr": rate}, resume=True) as run:
                run.tracker(1).step(rate, True, False)
    assert [label for _, label, _ in places()] == ["a", "a (changed lr from 1 to 2 at step 1)"]
    assert [count for *_, count in places(group_by="lr")] == [1, 1]


def test_a_run_that_knows_less_joins_its_one_match_and_otherwise_stands_apart():
    config = {"algorithm": "a", "env": "Pendulum-v1"}
    without_code(run_on("old", None, **config))
    run_on("new", pendulum(), clip=1, **config)
    assert places() == [("Pendulum-v1", "a", 2)]
    for part in ("so Pendulum-v1 is assumed: old.", "match in all else: old."):
        assert part in notes("runs")
    run_on("other", pendulum(), clip=2, **config)
    assert [label for _, label, _ in places()] == ["clip=1", "clip=2", "clip=unknown"]
    assert "so they stand apart: old." in notes("runs")


def test_an_older_runs_settings_tell_which_version_of_an_env_it_had():
    for g in (2.0, 10.0):
        run_on(g, pendulum(g=g), env="Pendulum-v1", g=g)
    without_code(run_on("old", None, env="Pendulum-v1", g=2.0))
    assert [(panel, count) for panel, _, count in places()] == [
        ("Pendulum-v1", 1),
        ("Pendulum-v1(g=2)", 2),
    ]
    run_on("nameless", None)
    assert places()[-1][0] == "unnamed env"


def test_an_import_repeats_a_run_only_if_it_has_the_settings_to_show_it():
    config = {"algorithm": "a", "env": "Pendulum-v1"}
    run_on("new", pendulum(), lr=1, **config)
    without_code(make_run("runs/full", [2], lr=1, imported=imported(), **config))
    without_code(make_run("runs/bare", [2], imported=imported(), **config))
    assert places() == [("Pendulum-v1", "a", 2), ("Pendulum-v1", "a, imported=tensorboard", 1)]
    assert "stand apart: bare. If they do, use --group-by algorithm." in notes("runs")
    assert places(group_by="algorithm") == [("Pendulum-v1", "a", 3)]


def test_another_trainers_log_never_repeats_a_run_that_rollbook_trained():
    config = {"algorithm": "ppo", "env": "Pendulum-v1", "num_envs": 8, "gamma": 0.9}
    run_on("ours", pendulum(), env_literals=[], **config)
    without_code(make_run("runs/theirs", [2], imported=imported(), **config))
    assert [label for _, label, _ in places()] == ["ppo", "ppo, imported=tensorboard"]


def test_a_path_inside_a_setting_is_shown_by_its_short_name():
    for name in "ab":
        stages = [{"load": f"file:///home/alice/{name}.pt", "from": "https://example.org/x/y"}]
        make_run(f"runs/{name}", [1], stages=stages)
    comparison = rb.compare("runs")
    assert "alice" not in str(comparison) + str(comparison.settings)
    assert '"https://example.org/x/y", "load": "a.pt"' in str(comparison.settings)


def test_folders_that_are_pooled_by_their_names_alone_are_named():
    for kind in ("expert", "random"):
        make_run(f"runs/{kind}", [1], data=f"/data/{kind}/episodes")
    assert "If they do not, use --group-by data." in notes("runs")
    assert len(groups("runs", group_by="data")) == 2


def test_runs_that_share_no_folder_are_not_named_by_their_whole_paths():
    runs = [Path("/home/me/runs/a"), Path("/scratch/me/runs/b"), Path("/scratch/me/old/b")]
    assert _short_names(runs) == ["runs/a", "runs/b", "old/b"]


def test_each_evaluation_curve_has_its_own_panel(command):
    plain, windy = identify(pendulum()), identify(pendulum(g=12.0))
    for seed in range(2):
        played = [
            (10 + seed, "greedy", {"env": plain}),
            (20 + seed, "sampled", {"env": plain}),
            (30 + seed, "greedy", {"env": windy, "name": "windy", "policy": "student"}),
            (40 + seed, "greedy", {"env": windy, "name": "windy", "policy": "teacher"}),
        ]
        run_on(seed, pendulum(), played, seed=seed)
    comparison = rb.compare("runs", evaluations=True)
    expected = {
        "Pendulum-v1, greedy": 10.5,
        "Pendulum-v1, sampled": 20.5,
        "windy in Pendulum-v1(g=12), student": 30.5,
        "windy in Pendulum-v1(g=12), teacher": 40.5,
    }
    assert {g["panel"]: g["mean"] for g in comparison.to_dict()["groups"]} == expected
    assert comparison.aggregate is None
    titles = [ax.get_title("left").replace("\n", " ") for ax in comparison.figure("curves").axes]
    assert titles == list(expected)
    picked = json.loads(command("compare", "runs", "--eval-name", "windy", "--json")[1])
    assert [group["policy"] for group in picked["groups"]] == ["student", "teacher"]
    assert "did you mean 'windy'" in command("compare", "runs", "--eval-name", "wind")[2]


def test_runs_that_each_evaluate_in_another_mode_share_a_panel_but_no_group():
    for mode in ("greedy", "sampled"):
        run_on(mode, pendulum(), [(5, mode, {})], algorithm="a")
    assert places(evaluations=True) == [
        ("Pendulum-v1", "a, mode=greedy", 1),
        ("Pendulum-v1", "a, mode=sampled", 1),
    ]


def test_one_name_on_different_envs_is_not_one_curve():
    for g in (2.0, 12.0):
        run_on(g, pendulum(), [(g, "a", {"env": identify(pendulum(g=g)), "name": "test"})])
    assert [group["mean"] for group in groups("runs", eval_name="test")] == [2, 12]
