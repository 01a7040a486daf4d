import io
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.wrappers import TimeLimit
from played import (
    COLUMNS,
    assert_same_curves,
    assert_same_rows,
    crashed_copy,
    curves,
    files,
    play,
    through_json,
)
from toys import Scripted, needs, vector

import rollbook as rb
from rollbook.runs import compact, trackers, writer
from rollbook.runs.folder import TABLES
from rollbook.runs.journal import read_commits
from rollbook.sinks.terminal import TerminalSink


def steps(tracker, count, length=100):
    """One env that is paid 1 a step."""
    for _ in range(count):
        tracker.step(1, tracker.open_lengths[0] == length - 1, False)


def excluded(path="run"):
    table = rb.read(path).excluded
    return list(zip(table["reason"], table.steps.tolist(), table.lengths.tolist(), strict=True))


def test_the_resume_case():
    with rb.Run("live") as run:
        tracker = run.tracker(1)
        steps(tracker, 200)
        state = through_json(run.state_dict())
        steps(tracker, 150)
        run.flush()
        crashed_copy("live", "run")
    with rb.Run("run", resume=state) as run:
        assert (run.step, run.attempt) == (200, 1)
        steps(run.tracker(1), 200)
    episodes = pd.read_parquet("run/episodes")
    assert episodes.step.tolist() == [99, 199, 299, 399]
    assert episodes.attempt.tolist() == [0, 0, 1, 1]
    assert episodes.episode.is_unique
    assert excluded() == [("superseded", 299, 100)]
    assert curves("run")["charts/episodic_return"] == [(step, 100) for step in episodes.step]
    assert rb.read("run").books == rb.Books(400, finished=400)
    assert sum(map(bool, files("run").values())) == len(TABLES) + 2


@pytest.mark.parametrize("seed", range(4))
def test_a_run_resumed_in_any_way_equals_one_never_stopped(seed, monkeypatch):
    monkeypatch.setattr(compact, "CHUNK_ROWS", [4, 1000][seed // 2])
    rng, form = np.random.default_rng(seed), (3, ["same_step", "next_step"][seed % 2], COLUMNS)
    with rb.Run("whole", sinks=["csv"]) as run:
        play(run, run.tracker(*form), 0, 120)
    saved, path = [(0, True)], "run"
    for attempt in range(5):
        del saved[rng.integers(max(1, len(saved) - 2), len(saved) + 1) + (attempt == 1) :]
        start, state = saved[-1]
        with rb.Run(path, resume=state, sinks=["csv"]) as run:
            tracker = run.tracker(*form, continues=True)
            stops = sorted(rng.integers(start, min(120, start + 50), 3).tolist())
            for stop in stops if attempt < 4 else [120]:
                play(run, tracker, start, stop)
                saved.append((start := stop, through_json(run.state_dict())))
            if attempt < 4 and rng.random() < 0.5:
                path = crashed_copy(path, f"crashed-{attempt}")
        assert rb.read(path).books.balanced
    assert_same_rows(path, "whole")
    assert_same_curves(path, "whole")
    for table in ("episodes", "evaluations", "scalars"):
        ours, theirs = (pd.read_csv(f"{each}/csv/{table}.csv") for each in (path, "whole"))
        ours, theirs = (
            each.drop(columns=["time", "attempt"], errors="ignore") for each in (ours, theirs)
        )
        pd.testing.assert_frame_equal(ours, theirs)
    assert len(rb.read(path).excluded.where(reason="superseded"))


def test_every_later_episode_is_kept_once_as_superseded():
    with rb.Run("run") as run:
        tracker = run.tracker(1)
        steps(tracker, 3, length=2)
        older = run.state_dict()
        steps(tracker, 2, length=2)
        newer = run.state_dict()
    for state, count in ((newer, 1), (newer, 2), (older, 1)):
        with rb.Run("run", resume=state) as run:
            steps(run.tracker(1, continues=True), count, length=2)
    data = rb.read("run")
    assert (data.episodes.steps.tolist(), data.books) == ([1, 3], rb.Books(4, finished=4))
    rows = pd.read_parquet("run/excluded")
    assert set(rows.reason) == {"superseded"}
    assert sorted(rows[["attempt", "step", "end"]].values.tolist()) == [
        [0, 3, "terminated"],
        [0, 4, "cut"],
        [1, 5, "terminated"],
        [2, 5, "terminated"],
        [2, 6, "cut"],
    ]


def test_later_evaluations_and_logged_values_are_kept_as_superseded():
    with rb.Run("run") as run:
        tracker = run.tracker(2)
        play(run, tracker, 0, 20)
        state = run.state_dict()
        play(run, tracker, 20, 40)
    with rb.Run("run", resume=state) as run:
        assert run.iterations == 2
    data = rb.read("run")
    assert data.evaluations.returns.tolist() == [18, 1]
    assert data.evaluations.excluded.where(reason="superseded", env=0).returns.tolist() == [37]
    assert data.scalars["loss"].values.tolist() == [6, 13]
    assert (len(data.table("iterations")), len(data.table("texts"))) == (2, 1)
    assert data.evaluations.summary().invalid == 1
    for _ in range(2):  # They also last through further attempts.
        kept = pd.read_parquet("run/superseded").groupby("table")
        assert kept.get_group("scalars")[["step", "value"]].values.tolist() == [
            [42, 20],
            [56, 27],
            [70, 34],
        ]
        assert kept.get_group("texts").text.tolist() == ["step 37"]
        assert kept.get_group("iterations").iteration.tolist() == [2, 3, 4]
        rb.Run("run", resume=state).close()


@needs("pettingzoo")
def test_agents_go_with_their_episodes():
    from counting_envs import team

    def episode(env):
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.agents, 0))

    with rb.Run("run") as run:
        episode(env := run.track(team([{"A": 1, "B": 10}])))
        state = through_json(run.state_dict())
        episode(env)
    with rb.Run("run", resume=state) as run:
        episode(run.track(team([{"A": 2, "B": 20}])))
    assert rb.read("run").episodes.agents["B"].returns.tolist() == [10, 20]
    assert len(pd.read_parquet("run/agents")) == 4
    assert pd.read_parquet("run/superseded").agent_return.tolist() == [1, 10]


def test_open_episodes_are_cut_unless_continued_and_a_new_tracker_takes_the_old_place():
    with rb.Run("run") as run:
        first, second, third = run.tracker(2, "next_step"), run.tracker(1), run.tracker(1)
        for ends in ([1, 0], [0, 0]):
            first.step([1, 2], ends, [0, 0])
        second.step(3, False, False)
        third.step(4, False, False)
        state = run.state_dict()
    with rb.Run("run", resume=state) as run:
        run.tracker(2).step([5, 6], [1, 1], [0, 0])
        run.tracker(1, continues=True).step(7, True, False)
        run.flush()
        assert rb.read("run").books == rb.Books(9, finished=5, cut=2, open=1, reset_only=1)
    data = rb.read("run")
    assert data.episodes.returns.tolist() == [1, 5, 6, 10]
    assert data.episodes.envs.tolist() == [0, 0, 1, 2]
    cut = data.excluded.where(reason="cut")
    assert (cut.returns.tolist(), cut.envs.tolist()) == ([4, 4], [1, 3])
    assert len({*data.episodes.ids, *cut.ids}) == 6


def test_a_wider_tracker_keeps_clear_of_the_next_ones_envs():
    with rb.Run("run") as run:
        run.tracker(1), run.tracker(1)
        state = run.state_dict()
    with rb.Run("run", resume=state) as run:
        run.tracker(2).step([1, 1], [1, 1], [0, 0])
        run.tracker(1).step(1, True, False)
    assert rb.read("run").episodes.envs.tolist() == [2, 3, 1]


def test_a_continued_tracker_must_match_and_can_cut_what_was_not_restored():
    with rb.Run("run") as run:
        run.tracker(2).step([1, 2], [0, 0], [0, 0])
        state = run.state_dict()
    with rb.Run("run", resume=state) as run:
        with pytest.raises(rb.InputError, match="num_envs=2, not 3"):
            run.tracker(3, continues=True)
        tracker = run.tracker(2, continues=True)
        tracker.reset([False, True])
        assert (tracker.open_ids.tolist(), tracker.open_lengths.tolist()) == ([0, 2], [1, 0])
        assert (tracker.next_id, tracker.open_ids.flags.writeable) == (3, False)
        tracker.step([10, 20], [1, 1], [0, 0])
    episodes = rb.read("run").episodes
    assert (episodes.returns.tolist(), episodes.ids.tolist()) == ([11, 20], [0, 2])


def test_a_tracked_env_starts_afresh_and_the_open_iteration_goes_on():
    with rb.Run("run") as run:
        envs = run.track(vector([lambda: Scripted([[1, 1]])]))
        envs.reset()
        for _ in range(3):
            envs.step([0])
        state = run.state_dict()
    with rb.Run("run", resume=state) as run:
        envs = run.track(vector([lambda: Scripted([[6]])]))
        envs.reset()
        envs.step([0])
        summary = run.end_iteration()
    assert (summary.count, summary.mean) == (2, 4)
    assert excluded() == [("superseded", 2, 1), ("cut", 2, 1)]


def test_a_compiled_loop_continues():
    from rollbook.envs.raw import RawStep

    def block(*rows):
        rewards, ends, pauses = np.array(rows).T[..., None]
        return RawStep(rewards, ends > 0, ends < 0, pauses > 0)

    with rb.Run("run") as run:
        run.record(block((1, 0, 0), (2, 0, 1)))
        state = through_json(run.state_dict())
    with rb.Run("run", resume=state) as run:
        run.record(block((100, 0, 0), (4, 1, 0)), continues=True)
        run.add_scalar("loss", 1), run.add_scalar("loss", 2)
    data = rb.read("run")
    assert (data.episodes.returns.tolist(), data.scalars["loss"].steps.tolist()) == ([7], [3, 4])


@needs("torch")
def test_the_state_is_exact_in_a_torch_checkpoint():
    import torch

    rewards = [0.1 + 0.2, np.inf, -np.inf, np.nan]
    with rb.Run("run") as run:
        tracker = run.tracker(4, columns={"seen": "last"})
        tracker.step(rewards, [0] * 4, [0] * 4, {"seen": [np.float32(0.1), 2**70, "nan", None]})
        torch.save({"run": run.state_dict()}, "checkpoint.pt")
    rb.Run("run", resume=torch.load("checkpoint.pt", weights_only=True)["run"]).close()
    cut, before = (rb.read("run").excluded.where(reason=each) for each in ("cut", "superseded"))
    np.testing.assert_array_equal(cut.returns, rewards)
    assert cut["seen"].tolist() == before["seen"].tolist()


@pytest.mark.parametrize("listed", [True, False])
def test_resume_true_keeps_every_row_and_cuts_what_a_crash_left_open(listed, monkeypatch):
    monkeypatch.setattr(trackers, "MAX_LISTED_OPEN", 3 * listed)
    with rb.Run("live", resume=True) as run:
        run.tracker(3).step([1, 2, 3], [1, 0, 0], [0, 0, 0])
        run.flush()
        crashed_copy("live", "run")
    for _ in range(2):
        with rb.Run("run", resume=True) as run:
            with pytest.raises(rb.InputError, match="needs resume=state"):
                run.tracker(3, continues=True)
            run.tracker(3).step([4, 5, 6], [1, 1, 1], [0, 0, 0])
    data = rb.read("run")
    assert data.books == rb.Books(9, finished=7, cut=2)
    assert excluded() == ([("cut", 1, 1), ("cut", 2, 1)] if listed else [("cut", 2, 2)])
    np.testing.assert_array_equal(data.excluded.returns, [2, 3] if listed else [np.nan])
    assert len({*data.episodes.ids, *data.excluded.ids}) == 7 + len(data.excluded)


def test_restart_supersedes_everything_and_the_manifest_keeps_each_attempt(monkeypatch):
    for number, config in enumerate([{"seed": 1}, {"seed": 2}, None]):
        monkeypatch.setattr(sys, "argv", [f"script-{number}"])
        with rb.Run("run", config, resume="restart") as run:
            assert (run.step, run.iterations) == (0, 0)
            run.tracker(1).step(number, True, False)
            run.end_iteration()
    data = rb.read("run")
    assert (data.episodes.returns.tolist(), sorted(data.excluded.returns)) == ([2], [0, 1])
    assert data.config == data.manifest["seeds"] == {"seed": 2}
    attempts = data.manifest["attempts"]
    assert [each["command"] for each in attempts] == [[f"script-{n}"] for n in range(3)]
    assert all(each["versions"]["numpy"] for each in attempts)
    assert len({each["started"] for each in attempts}) == 3


def test_a_change_of_settings_on_reopening_is_on_record():
    def attempt(rate, resume=True):
        with rb.Run("run", {"lr": rate}, resume=resume) as run:
            run.add_config({"lr": 5, "gamma": 0.9})
            steps(run.tracker(1), 3)
        return rb.read("run").identity.changes

    assert (attempt(1), attempt(1), rb.read("run").config) == ((), (), {"lr": 1, "gamma": 0.9})
    with pytest.warns(UserWarning, match="lr from 1 to 2"):
        assert attempt(2) == ("lr from 1 to 2 at step 6",)
    assert attempt(3, "restart") == ()


def test_time_and_the_terminal_go_on_from_the_state():
    with rb.Run("run") as run:
        run.tracker(1000).step(*np.ones((3, 1000)))
        state = run.state_dict()
    state["counters"]["time"] = 1e6
    screen = io.StringIO()
    with rb.Run("run", resume=state, sinks=[sink := TerminalSink("", 2000, screen)]) as run:
        run.tracker(1000).step(*np.full((3, 1000), 3))
    assert rb.read("run").episodes["time"][-1] > 1e6
    assert sink._recent[0] == (1000, 1e6)
    (line,) = screen.getvalue().splitlines()
    assert line.startswith("step 2,000/2,000")
    assert line.endswith("2 ± 1 over 2,000 episodes")


@pytest.mark.parametrize("ending", ["closed", "crashed"])
def test_a_state_that_does_not_fit_is_refused_and_nothing_changes(ending):
    with rb.Run("other") as run:
        foreign = run.state_dict()
    with rb.Run("live") as run:
        tracker = run.tracker(1)
        steps(tracker, 1)
        older = run.state_dict()
        steps(tracker, 1)
        newer = run.state_dict()
        crashed_copy("live", "copy")
    with rb.Run("copy", resume=True) as run:
        copied = run.state_dict()
    with rb.Run("live", resume=older) as run:
        steps(run.tracker(1, continues=True), 5)
        run.flush()
        path = crashed_copy("live", "run") if ending == "crashed" else "live"
    before = files(path)
    for state, message in [
        (foreign, "from another run"),
        (copied, "from another copy"),
        (newer, "step 2 is superseded: attempt 1 .* at step 1"),
        ({"model": 1, "run": older}, "takes a run's state_dict"),
        ("auto", "not 'auto'"),
        (older | {"trackers": []}, "damaged"),
        (older | {"position": None}, "damaged"),
        (older | {"format": 3}, "format version 3"),
    ]:
        with pytest.raises(rb.InputError, match=message):
            rb.Run(path, resume=state)
    with pytest.raises(rb.InputError, match="holds no run"):
        rb.Run("nowhere", resume=older)
    assert (files(path), Path("nowhere").exists()) == (before, False)
    rb.Run(path, resume=older).close()


def test_reopening_never_holds_many_rows_at_once(monkeypatch):
    monkeypatch.setattr(compact, "CHUNK_ROWS", 50)
    for _ in range(2):
        with rb.Run("run", resume="restart") as run:
            play(run, run.tracker(20), 0, 150)
    with rb.Run("run", resume=True):
        (journal,) = Path("run/journal").glob("*.log")
        sizes = [sum(map(len, each.chunk().tables.values())) for each in read_commits(journal)]
    assert max(sizes) < 4 * 50 < sum(sizes) / 5


def test_a_newer_format_is_not_reopened():
    rb.Run("run").close()
    manifest = Path("run/run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    before = files("run")
    for resume in (True, "restart"):
        with pytest.raises(rb.InputError, match="format version 3"):
            rb.Run("run", resume=resume)
    assert files("run") == before


def test_a_torn_journal_refuses_the_states_beyond_it_for_good(monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 3600)
    with rb.Run("live") as run:
        tracker, states = run.tracker(1), []
        for _ in range(2):
            steps(tracker, 3, length=2)
            states.append(run.state_dict())
        (journal,) = Path(crashed_copy("live", "run")).glob("journal/*.tail")
    journal.write_bytes(journal.read_bytes()[:-9])
    before = files("run")
    with pytest.raises(rb.InputError, match=r"step 6 is beyond .* damaged after step 3"):
        rb.Run("run", resume=states[1])
    assert files("run") == before
    with rb.Run("run", resume=True) as run:
        steps(run.tracker(1), 10, length=2)
    with pytest.raises(rb.InputError, match="superseded"):
        rb.Run("run", resume=states[1])
    rb.Run("run", resume=states[0]).close()
    assert rb.read("run").books == rb.Books(3, finished=2, cut=1)


def test_a_live_writer_is_never_disturbed():
    with rb.Run("run") as run:
        run.tracker(1).step(5, True, False)
        for resume in (True, "restart", run.state_dict()):
            with pytest.raises(FileExistsError, match="another process is writing"):
                rb.Run("run", resume=resume)
    data = rb.read("run")
    assert (data.episodes.returns.tolist(), data.manifest["attempt"]) == ([5], 0)


def test_a_view_from_before_a_reopening_says_so():
    rb.Run("run").close()
    data = rb.read("run")
    with rb.Run("run", resume=True), pytest.raises(rb.InputError, match="read it again"):
        data.table("episodes")


def test_a_writer_killed_before_its_manifest_leaves_a_usable_folder():
    Path("run/journal").mkdir(parents=True)
    Path("run/journal/attempt-0-rank-0.log").touch()
    rb.Run("run", resume=True).close()
    assert rb.read("run").status == "finished"


ORPHAN = """
import os, sys, rollbook as rb
run = rb.Run("run")
if os.fork():
    os.kill(os.getpid(), 9)
print(flush=True)
sys.stdin.read()
"""


def test_an_env_worker_that_outlives_a_killed_job_holds_no_lock():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ORPHAN], **pipes) as job:
        job.stdout.readline()
        assert job.wait() == -9
        rb.Run("run", resume=True).close()


def test_a_full_disk_costs_no_flushed_row():
    import resource

    @contextmanager
    def full():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    run = rb.Run("run", tensorboard=False)
    tracker = run.tracker(1)
    steps(tracker, 4, length=2)
    state = run.state_dict()
    with full():
        steps(tracker, 4, length=2)
        for call in (run.state_dict, run.close):
            with pytest.raises(OSError, match="too large"):
                call()
    for _ in ("crashed", "closed"):
        before = files("run")
        with full(), pytest.raises(rb.InputError, match=r"cannot write a run .* too large"):
            rb.Run("run", resume=state)
        assert files("run") == before
        rb.Run("run", resume=state).close()
        assert pd.read_parquet("run/episodes").step.tolist() == [1, 3]


def test_file_sinks_are_rebuilt_but_never_over_other_files():
    def attempt(path, resume, reward):
        with rb.Run(path, resume=resume, sinks=["monitor", rb.CsvSink("out")]) as run:
            tracker = run.tracker(1)
            tracker.step(reward, True, False)
            state = run.state_dict()
            tracker.step(-1, True, False)
        return state

    attempt("run", attempt("run", None, 1), 2)
    Path("other").mkdir()
    Path("other/monitor.csv").write_text('#{"t_start": 1.0, "env_id": null}\n')
    for _ in range(2):
        with pytest.warns(UserWarning, match="is turned off") as warned:
            attempt("other", True, 3)
        assert len(warned) == 2
    assert pd.read_csv("out/episodes.csv").episode_return.tolist() == [1, 2, -1]
    assert pd.read_csv("run/monitor.csv", skiprows=1).r.tolist() == [1, 2, -1]


@pytest.mark.parametrize("closed", [True, False])
def test_a_table_can_be_read_by_columns(closed):
    with rb.Run("run") as run:
        run.tracker(1, columns={"cost": "sum"}).step(5, True, False, {"cost": 2})
        run.flush()
        data = rb.read("run")
    data = rb.read("run") if closed else data
    table = data.table("episodes", ["cost", "step"])
    assert (table.column_names, table.to_pylist()) == (["cost", "step"], [{"cost": 2, "step": 0}])
    assert data.table("texts", ["tag"]).column_names == ["tag"]
    with pytest.raises(rb.InputError, match="did you mean 'cost'"):
        data.table("episodes", ["cots"])


@needs("stable_baselines3")
def test_sb3_goes_on_in_a_reopened_run_and_keeps_its_best_model():
    from stable_baselines3 import PPO

    from rollbook.integrations.sb3 import RollbookCallback

    def learn(model, resume, score):
        with rb.Run("run", resume=resume) as run:
            callback = RollbookCallback(run, lambda: Scripted([[score]]), eval_every=99)
            model.learn(8, callback=callback, reset_num_timesteps=False)
            model.save("model")
            return run.state_dict()

    state = learn(PPO("MlpPolicy", Scripted(), n_steps=8, batch_size=8, n_epochs=1), None, 5)
    best = Path("run/checkpoints/best_model.zip").stat().st_ino
    learn(PPO.load("model", TimeLimit(Scripted(), 9)), state, 1)
    data = rb.read("run")
    assert (data.episodes.steps.tolist(), data.books.balanced) == ([2, 5, 10, 13], True)
    assert Path("run/checkpoints/best_model.zip").stat().st_ino == best


@pytest.mark.parametrize("ranks", [1, 2])
def test_kill_9_while_reopening_playing_or_closing_loses_and_doubles_nothing(ranks):
    script = Path(__file__).with_name("killing.py")
    subprocess.run([sys.executable, script, ".", "--kills=6", f"--ranks={ranks}"], check=True)


def test_texts_of_format_1_are_masked_when_read_and_when_reopened():
    shutil.copytree(Path(__file__).parent / "stored/format-1/token", "run")
    assert "FAKE0TOKEN" in str(pd.read_parquet("run/texts").text.tolist())
    assert "FAKE0TOKEN" not in str(rb.read("run").table("texts").to_pylist())
    rb.Run("run", resume=True).close()
    assert not [name for name, data in files("run").items() if data and b"FAKE0TOKEN" in data]
    assert "***" in str(pd.read_parquet("run/texts").text.tolist())
