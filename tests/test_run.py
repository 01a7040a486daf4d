import argparse
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from toys import Scripted, eventually, needs, zeros

import rollbook as rb
from rollbook.runs import compact, writer
from rollbook.runs.folder import TABLES
from rollbook.runs.journal import JournalWriter


def test_a_closed_run_is_plain_parquet_and_a_naive_mean_is_right():
    with rb.Run("run", argparse.Namespace(seed=3, rate=math.inf, path=Path("a"))) as run:
        tracker = run.tracker(2)
        tracker.step([1, np.nan], [1, 1], [0, 0])
        tracker.step([3, 100], [0, 0], [1, 0])
        run.log({"loss": np.float32(0.5), "nothing": None})
        run.end_iteration()
    episodes = pd.read_parquet("run/episodes")
    assert list(episodes) == [
        *("episode", "step", "env", "episode_return", "length", "end"),
        *("iteration", "time", "attempt"),
    ]
    assert episodes.episode_return.mean() == 2
    assert episodes.end.tolist() == ["terminated", "truncated"]
    assert pd.read_parquet("run/excluded").reason.tolist() == ["invalid", "cut"]
    assert pd.read_parquet("run/scalars")[["step", "tag", "value"]].values.tolist() == [
        [4, "loss", 0.5]
    ]
    manifest = json.loads(Path("run/run.json").read_text())
    assert manifest["config"] == {"seed": 3, "rate": "inf", "path": "a"}
    assert (manifest["format"], manifest["seeds"], manifest["status"]) == (
        2,
        {"seed": 3},
        "finished",
    )
    assert manifest["versions"]["numpy"] == np.__version__
    assert rb.read("run").books == rb.Books(4, finished=2, cut=1, invalid=1)
    assert not Path("run/journal").exists()


def test_empty_tables_keep_their_schema():
    rb.Run("run").close()
    for table in TABLES:
        frame = pd.read_parquet(f"run/{table}")
        assert (len(frame), frame.step.dtype) == (0, np.int64)
    data = rb.read("run")
    assert (data.episodes.summary().mean, len(data.evaluations), data.scalars) == (None, 0, {})


@needs("duckdb")
def test_duckdb_reads_a_run_and_skips_missing_values():
    import duckdb

    with rb.Run("run") as run:
        run.tracker(2, columns={"cost": "max"}).step([1, 3], [1, 1], [0, 0], {"cost": [4, None]})
    query = "select avg(episode_return), avg(cost) from 'run/episodes/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(2, 4)]


def test_an_episode_reaches_the_disk_while_the_loop_is_busy_elsewhere():
    with rb.Run("run") as run:
        run.tracker(2).step([7, 1], [True, False], [0, 0])
        eventually(lambda: len(rb.read("run").episodes))
        live = rb.read("run")
        assert (live.status, live.episodes.returns.tolist()) == ("running", [7])
        assert live.books == rb.Books(2, finished=1, open=1)
        assert live.episodes.summary().open == 1


def test_a_column_widens_to_hold_all_its_values():
    with rb.Run("run") as run:
        tracker = run.tracker(1, columns={"level": "last", "note": "last"})
        for level, note in ((None, True), (True, 2), (2, "text"), (0.7, None)):
            tracker.step(1, True, False, {"level": level, "note": note})
            run.flush()
        live = rb.read("run").episodes
    for episodes in (live, rb.read("run").episodes):
        np.testing.assert_array_equal(episodes["level"], [np.nan, 1, 2, 0.7])
        assert episodes["note"].tolist() == ["true", "2", "text", None]


def test_a_column_that_never_has_a_value_is_named():
    run = rb.Run("run")
    run.tracker(1, columns={"success": "sucess:any"}).step(1, True, False, {"success": True})
    with pytest.warns(UserWarning, match="'success' never had a value.*sucess"):
        run.close()


def test_tracked_batches_share_one_clock():
    with rb.Run("run") as run:
        first, second = run.tracker(2), run.tracker(1)
        for _ in range(2):
            first.step([1, 2], [1, 1], [0, 0])
            second.step(3, True, False)
    episodes = rb.read("run").episodes
    assert episodes.steps.tolist() == list(range(6))
    assert episodes.envs.tolist() == [0, 1, 2] * 2
    assert len(set(episodes.ids)) == 6


def test_a_folder_in_use_is_refused_and_left_alone():
    with rb.Run("run") as run:
        run.tracker(1).step(5, True, False)
        second = [sys.executable, "-c", "import rollbook; rollbook.Run('run')"]
        assert (
            "already holds a run" in subprocess.run(second, capture_output=True, text=True).stderr
        )
    with pytest.raises(FileExistsError, match="already holds a run"):
        rb.Run("run")
    assert rb.read("run").episodes.returns.tolist() == [5]


def test_two_writers_racing_for_a_new_folder_cannot_both_have_it():
    from rollbook.runs.folder import RunFolder

    lock = RunFolder("run").claim()
    with pytest.raises(FileExistsError, match="another process is writing"):
        rb.Run("run")
    lock.release()


def test_other_peoples_files_are_safe():
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/checkpoints/model.pt").touch()
    with pytest.raises(rb.InputError, match="checkpoints is already in use"):
        rb.Run("run")
    assert [path.name for path in Path("run").iterdir()] == ["checkpoints"]


def test_bad_input_is_named():
    with pytest.raises(rb.InputError, match="config must be a mapping"):
        rb.Run("run", config=[1])
    assert not Path("run").exists()
    with rb.Run("runs/one") as run, pytest.raises(rb.InputError, match=r"'loss' has shape \(2,\)"):
        run.log({"loss": np.zeros(2)})
    with pytest.raises(rb.InputError, match="the run is closed"):
        run.log({"loss": 1})
    with pytest.raises(FileNotFoundError, match=r"did you mean .*runs/one"):
        rb.read("runs")


def test_a_newer_format_is_refused():
    rb.Run("run").close()
    manifest = Path("run/run.json")
    manifest.write_text(manifest.read_text().replace('"format": 2', '"format": 99'))
    with pytest.raises(rb.InputError, match="format version 99"):
        rb.read("run")


def test_an_error_in_the_loop_still_closes_the_run():
    def fail():
        with rb.Run("run") as run:
            run.tracker(1).step(5, True, False)
            raise RuntimeError

    with pytest.raises(RuntimeError):
        fail()
    assert (rb.read("run").status, len(pd.read_parquet("run/episodes"))) == ("failed", 1)


def test_a_run_that_is_never_closed_closes_at_exit():
    script = "import rollbook; rollbook.Run('run').tracker(1).step(5, True, False)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert pd.read_parquet("run/episodes").episode_return.tolist() == [5]


def test_evaluations_are_kept_apart_at_the_current_step():
    with rb.Run("run") as run:
        run.tracker(3).step([1, 1, 1], [1, 1, 1], [0, 0, 0])
        scripts = iter([[2, 2], [np.nan], [4]])
        run.evaluate(zeros, lambda: Scripted([next(scripts)]), episodes=3)
    data = rb.read("run")
    assert data.evaluations.returns.tolist() == [4, 4]
    assert data.evaluations.steps.tolist() == [3, 3]
    assert data.evaluations["mode"].tolist() == ["custom"] * 2
    assert (data.evaluations.summary().invalid, data.episodes.summary().invalid) == (1, 0)
    assert data.books == rb.Books(3, finished=3)


WRITER = """
import itertools, numpy as np, rollbook as rb
run = rb.Run("run")
tracker = run.tracker(3)
for step in itertools.count():
    ends = np.array([step % 2 == 1, step % 3 == 2, False])
    tracker.step(np.ones(3), ends, ends)
    if step % 50 == 49:
        run.flush()
        print(run.step, flush=True)
"""


@pytest.mark.parametrize("flushes", [1, 7, 40])
def test_a_killed_run_opens_with_every_flushed_row_once(flushes):
    with subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) as job:
        flushed = [int(job.stdout.readline()) for _ in range(flushes)][-1]
        os.kill(job.pid, signal.SIGKILL)
    data = rb.read("run")
    rows = data.books.clock // 3
    assert (data.status, data.books.balanced) == ("crashed", True)
    assert data.books.clock >= flushed
    assert sorted(data.episodes.returns) == [2] * (rows // 2) + [3] * (rows // 3)


@pytest.fixture
def three_commits(monkeypatch):
    """A live run's journal, its bytes, and where each one-episode commit ends."""
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 3600)
    with rb.Run("run") as run:
        tracker, ends = run.tracker(1), []
        for _ in range(3):
            tracker.step(1, True, False)
            run.flush()
            (journal,) = Path("run/journal").glob("*.tail")
            ends.append(journal.stat().st_size)
        whole = journal.read_bytes()
        yield journal, whole, ends
        journal.write_bytes(whole)


@pytest.mark.filterwarnings("ignore:.*is damaged at byte")
def test_a_journal_torn_at_any_byte_opens_and_balances(three_commits):
    journal, whole, ends = three_commits
    for size in [*range(0, len(whole), 37), *ends, *(end - 1 for end in ends)]:
        for tail in (b"", bytes(5000)):
            journal.write_bytes(whole[:size] + tail)
            expected = sum(whole[:end] == (whole[:size] + tail)[:end] for end in ends)
            data = rb.read("run")
            assert (len(data.episodes), data.books.clock) == (expected, expected)


@pytest.mark.parametrize("moment", ["_RowGroups.add", "RunFolder.write_manifest", "Path.unlink"])
def test_a_crash_while_closing_neither_loses_nor_doubles_a_row(moment, monkeypatch):
    run = rb.Run("run")
    run.tracker(2).step([1, 2], [1, 1], [0, 0])
    owner, name = moment.split(".")
    original = getattr(Path if owner == "Path" else getattr(compact, owner), name)

    def crash(self, *arguments, **keywords):
        if owner == "Path" and self.suffix != ".log":
            return original(self, *arguments, **keywords)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path if owner == "Path" else getattr(compact, owner), name, crash)
        with pytest.raises(KeyboardInterrupt):
            run.close()
    assert rb.read("run").episodes.returns.tolist() == [1, 2]


def test_rows_survive_a_write_that_fails(monkeypatch):
    def full(self, commit):
        raise OSError(28, "No space left on device")

    with rb.Run("run") as run:
        tracker = run.tracker(1)
        with monkeypatch.context() as patch:
            patch.setattr(JournalWriter, "append", full)
            tracker.step(1, True, False)
            with pytest.raises(OSError, match="No space"):
                run.flush()
        tracker.step(2, True, False)
    assert rb.read("run").episodes.returns.tolist() == [1, 2]


def test_a_quick_loop_waits_for_the_disk_rather_than_filling_memory(monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 3600)
    monkeypatch.setattr(writer, "MAX_WAITING_EPISODES", 1000)
    with rb.Run("run", tensorboard=False) as run:
        tracker, ends = run.tracker(4), np.ones(4, bool)
        for _ in range(5000):
            tracker.step(np.ones(4), ends, ends)
        assert len(rb.read("run").episodes) >= 20_000 - 4 * 1024


def test_the_base_install_imports_no_learning_framework():
    script = (
        "import sys, rollbook as rb; rb.Run('run').close(); rb.read('run').episodes;"
        "rb.load_policy; assert not {'jax', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_ctrl_c_while_a_block_is_settled_waits_for_the_books(monkeypatch):
    from rollbook.episodes.segments import Segments

    reduce = Segments.reduce

    def interrupted(*arguments):
        monkeypatch.setattr(Segments, "reduce", reduce)
        signal.raise_signal(signal.SIGINT)
        return reduce(*arguments)

    def train():
        with rb.Run("run") as run:
            tracker = run.tracker(1)
            monkeypatch.setattr(Segments, "reduce", interrupted)
            for step in range(10**6):
                tracker.step(1, step % 5 == 4, False)

    monkeypatch.setattr(writer, "FLUSH_SECONDS", 3600)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    data = rb.read("run")
    assert (data.status, data.books) == ("interrupted", rb.Books(1024, finished=1020, cut=4))


def test_values_that_arrow_cannot_hold_are_kept_as_text():
    with rb.Run("run") as run:
        tracker = run.tracker(1, columns={"seed": "first"})
        for seed in (2**100, 7, "\udcff"):
            tracker.step(1, True, False, {"seed": seed})
    assert rb.read("run").episodes["seed"].tolist() == [str(2**100), "7", "\\udcff"]


def test_what_a_commit_could_not_hold_never_reaches_it():
    with rb.Run("run") as run:
        with pytest.raises(rb.InputError, match="did you mean 'shaped'"):
            run.tracker(1, reward="shapped")
        for step in ("3", [1, 2], np.arange(2), np.nan, np.inf, -1, 0.5, 2**63):
            with pytest.raises(rb.InputError, match="step must be a whole number"):
                run.log({"loss": 1.0}, step)
        played = rb.Tracker(1)
        for tracker in (run.tracker(1), played):
            tracker.step(1, True, False)
        run.add_evaluation(played.drain(), 0.05)
    data = rb.read("run")
    assert (len(data.episodes), data.evaluations["mode"].tolist()) == (1, ["0.05"])


@pytest.mark.parametrize("spoilt", [bytes(8), b"\xff" * 8])
def test_a_damaged_length_is_not_taken_for_a_torn_tail(spoilt, three_commits):
    journal, whole, ends = three_commits
    journal.write_bytes(whole[: ends[0]] + spoilt + whole[ends[0] + 8 :])
    with pytest.warns(UserWarning, match=f"damaged at byte {ends[0]:,}"):
        assert len(rb.read("run").episodes) == 1
