"""No row is lost, and no status is false, whatever the disk, the script or the writer does."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from played import crashed_copy, curves
from toys import eventually, needs

import rollbook as rb
from rollbook.runs import folder, journal, lock, writer


def episodes(tracker, count):
    for _ in range(count):
        tracker.step(1, True, False)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0.01)


@pytest.fixture
def by_hand(monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 3600)


@pytest.mark.parametrize("moved", ["runs", "runs/a"])
def test_a_live_run_follows_its_folder(moved, monkeypatch):
    monkeypatch.setattr(journal, "MAX_TAIL_COMMITS", 1)
    with rb.Run("runs/a") as run:
        episodes(tracker := run.tracker(1), 10)
        run.flush()
        Path(moved).rename("january")
        with rb.Run("runs/a") as other:
            episodes(other.tracker(1), 3)
        for _ in range(4):
            episodes(tracker, 250)
            run.flush()
    assert run.path == Path("runs/a".replace(moved, "january")).resolve()
    assert (len(rb.read(run.path).episodes), len(rb.read("runs/a").episodes)) == (1010, 3)
    assert len(curves(run.path)["charts/episodic_return"]) == 1010


@pytest.mark.parametrize("taken", [False, True])
def test_a_live_run_whose_folder_is_deleted_writes_its_rows_again(taken, by_hand, monkeypatch):
    monkeypatch.setattr(journal, "MAX_TAIL_COMMITS", 2)
    run = rb.Run("run")
    tracker = run.tracker(1)
    for _ in range(4):
        episodes(tracker, 5)
        run.flush()
    shutil.rmtree("run")  # As a move to another disk ends.
    if taken:
        rb.Run("run").close()
    episodes(tracker, 5)
    with pytest.warns(UserWarning, match="moved to another disk"):
        run.close()
    assert (run.path.name == "run") != taken
    assert rb.read(run.path).episodes.steps.tolist() == list(range(25))
    assert len(curves(run.path)["charts/episodic_return"]) == 25


def test_a_forgotten_run_that_was_deleted_does_not_come_back(quick):
    forgotten = rb.Run("run")
    episodes(forgotten.tracker(1), 1)
    forgotten.flush()
    Path("run").rename("bin")
    eventually(lambda: forgotten.path.name == "bin")
    with forgotten._writer._flushing:
        shutil.rmtree("bin")
    with pytest.warns(UserWarning, match="was deleted"):
        forgotten.close()
    assert not list(Path().iterdir())


def test_a_column_name_that_is_not_utf_8_costs_no_row():
    with rb.Run("run") as run:
        tracker = run.tracker(1, columns={os.fsdecode(b"h\xf6he"): "h:last"})
        tracker.step(1.0, True, False, {"h": [7]})
    assert rb.read("run").episodes["h\\udcf6he"].tolist() == [7]


@pytest.mark.parametrize("lasting", [True, False])
def test_an_error_in_the_writing_thread_is_raised_in_the_loop(lasting, quick, monkeypatch):
    def broken(*_):
        raise MemoryError

    run = rb.Run("run")
    episodes(tracker := run.tracker(1), 3)
    run.flush()
    with monkeypatch.context() as patch:
        patch.setattr(journal, "encode", broken)
        episodes(tracker, 2)
        eventually(lambda: run._writer.error)
        for call in (lambda: run.log({"loss": 1}), run.end_iteration):
            with pytest.raises(rb.RollbookError, match=r"MemoryError.*up to step 3"):
                call()
        if not lasting:
            patch.undo()
        with pytest.raises(rb.RollbookError, match="MemoryError"):
            run.close()
    data = rb.read("run")
    assert (data.status, len(data.episodes)) == ("failed", 3 if lasting else 5)


@needs("torch")
def test_rows_on_a_gpu_are_copied_only_by_the_loops_own_thread(quick, monkeypatch):
    import torch

    from rollbook.episodes import devices

    threads, to_host = set(), devices.to_host
    monkeypatch.setattr(devices, "HOST_DEVICES", ())  # Now the CPU counts as a GPU.
    monkeypatch.setattr(
        devices, "to_host", lambda rows: threads.add(threading.current_thread()) or to_host(rows)
    )

    def step_and_look():
        tracker.step(torch.ones(2), torch.ones(2, dtype=bool), torch.zeros(2, dtype=bool))
        return len(rb.read("run").episodes)

    with rb.Run("run") as run:
        tracker = run.tracker(2)
        eventually(step_and_look)
    assert (threads, len(rb.read("run").episodes)) == ({threading.main_thread()}, run.step)


OPEN = "run = rb.Run(name); run.tracker(1).step(1., True, False)"
ENDINGS = {
    "end": (OPEN, "finished"),
    "zero": (f"{OPEN}; sys.exit(0)", "finished"),
    "message": (f"{OPEN}; sys.exit('diverged')", "interrupted"),
    "builtin": (f"{OPEN}; exit(1)", "interrupted"),
    "raised": (f"{OPEN}\nraise SystemExit(3)", "interrupted"),
    "caught": (f"{OPEN}\ntry: sys.exit(1)\nexcept SystemExit: pass", "finished"),
    "main": (f"def main(): {OPEN}\nsys.exit(main())", "finished"),
    "in_main": (f"def main(): {OPEN}; raise SystemExit(1)\nsys.exit(main())", "interrupted"),
    "error": (f"{OPEN}; 1 / 0", "failed"),
    "returns_1": (f"def main(): {OPEN}; return 1\nsys.exit(main())", "interrupted"),
    "returns_0": (f"def main(): {OPEN}; code = 0; return code\nsys.exit(main())", "finished"),
    "passed_on": (
        f"def train(): {OPEN}; code = 2; return code\ndef main(): return train()\n"
        "raise SystemExit(main())",
        "interrupted",
    ),
    "negated": (f"def main(): {OPEN}; return True\nsys.exit(not main())", "finished"),
    "survived": (f"def main(): {OPEN}; 1 / 0\ntry: main()\nexcept Exception: pass", "interrupted"),
    "thread": (f"def main(): {OPEN}\nThread(target=main).start()", "finished"),
    "in_thread": (f"def main(): {OPEN}; 1 / 0\nThread(target=main).start()", "interrupted"),
    "child": (f"def main(): {OPEN}\nProcess(target=main).start()", "finished"),
    # Newer Pythons have forgotten the child's exception by the time that its run is closed.
    "in_child": (
        f"def main(): {OPEN}; 1 / 0\nProcess(target=main).start()",
        "failed" if sys.version_info < (3, 13) else "interrupted",
    ),
}
EACH_IN_A_FORK = """
import atexit, os
atexit.register(os._exit, 0)  # It runs last, and saves the time of a tidy exit.
import multiprocessing, sys, pandas, rollbook as rb
from threading import Thread
Process = multiprocessing.get_context("fork").Process
rb.Run
for name, (script, _) in %r.items():
    if not os.fork():
        break
    os.wait()
else:
    os._exit(0)
exec(script)
"""


def test_a_run_that_is_open_at_exit_has_the_scripts_status():
    subprocess.run([sys.executable, "-c", EACH_IN_A_FORK % ENDINGS], capture_output=True)
    found = {name: (rb.read(name).status, len(rb.read(name).episodes)) for name in ENDINGS}
    assert found == {name: (status, 1) for name, (_, status) in ENDINGS.items()}


def test_sys_exit_is_left_as_it_was():
    before, first, second = sys.exit, rb.Run("first"), rb.Run("second")
    first.close()
    second.close()
    assert sys.exit is before


@pytest.mark.parametrize("status", ["crashed", "failed", "interrupted", "finished"])
def test_reopening_and_closing_a_run_keeps_its_status(status):
    run = rb.Run("run")
    episodes(run.tracker(1), 2)
    run.flush()
    path = crashed_copy("run", "copy") if status == "crashed" else "run"
    run.close(status)
    with rb.Run(path, resume=True) as run:
        run.log({"probe": 1})
    assert (rb.read(path).status, len(pd.read_parquet(f"{path}/episodes"))) == (status, 2)
    with rb.Run(path, resume=True) as run:
        episodes(run.tracker(1), 1)
    assert rb.read(path).status == "finished"


def test_another_script_is_warned_of_its_code_only_if_it_goes_on_training():
    with rb.Run("run", code=[lambda: 1]) as run:
        episodes(run.tracker(1), 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run = rb.Run("run", resume=True, code=[lambda: 2])
    with run, pytest.warns(UserWarning, match="a change of the code"):
        run.tracker(1)


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.01)


def test_a_disk_without_locks_has_one_writer_and_outlives_a_kill(no_locks, monkeypatch):
    with rb.Run("run") as run:
        episodes(run.tracker(1), 2)
        run.flush()
        with pytest.raises(FileExistsError, match="another process is writing"):
            rb.Run("run", resume=True)
        crashed_copy("run", "killed")
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.05)
    with rb.Run("killed", resume=True) as run:
        episodes(run.tracker(1), 1)
    assert (len(rb.read("killed").episodes), list(Path().glob("*/*.lease"))) == (3, [])


def test_a_writer_that_lost_its_lease_leaves_the_run_to_the_next(no_locks, by_hand):
    stalled = rb.Run("run")
    Path("run/.lock.lease").unlink()
    with rb.Run("run", resume=True) as run:
        episodes(run.tracker(1), 2)
        with pytest.raises(rb.RollbookError, match="another process has taken over"):
            stalled.close()
    assert (rb.read("run").status, len(rb.read("run").episodes)) == ("finished", 2)


def test_a_disk_that_syncs_no_folders_holds_runs(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    with rb.Run("run") as run:
        episodes(run.tracker(1), 2)
    assert len(rb.read("run").episodes) == 2


@pytest.mark.parametrize("method", ["unlink", "replace"])
def test_a_reader_on_windows_does_not_stop_a_run_from_closing(method, monkeypatch):
    real = getattr(Path, method)

    def shared(self, *target, **options):
        if (path := Path(*target or [self])).suffix in (".log", ".tail", ".json") and path.exists():
            raise PermissionError(errno.EACCES, "The process cannot access the file")
        return real(self, *target, **options)

    monkeypatch.setattr(folder, "SHARING_SECONDS", 0.05)
    with rb.Run("run") as run:
        episodes(run.tracker(1), 2)
        monkeypatch.setattr(Path, method, shared)
    assert (rb.read("run").status, len(pd.read_parquet("run/episodes"))) == ("finished", 2)


@pytest.mark.parametrize("seed", range(3))
def test_readers_get_each_row_once_while_tails_join_the_journal(seed, by_hand, monkeypatch):
    monkeypatch.setattr(journal, "MAX_TAIL_COMMITS", 3)
    rng, followed, views = np.random.default_rng(seed), [], []
    with rb.Run("run", tensorboard=False) as run:
        tracker = run.tracker(1)
        reader = journal.JournalReader(lambda: run.folder.journal(0))
        for commit in range(24):
            episodes(tracker, rng.integers(3))
            run.log({"loss": commit})
            run.flush()
            if rng.random() < 0.4 or commit == 23:
                followed += [chunk.tables for chunk in reader.chunks()]
                views.append((rb.read("run"), run.step, commit + 1))
        assert len(list(journal.read_commits(run.folder.journal(0)))) == 24 // 4
    steps = [
        s for each in followed if "episodes" in each for s in each["episodes"]["step"].to_pylist()
    ]
    assert steps == list(range(run.step))
    for data, count, commits in views:
        assert data.episodes.steps.tolist() == list(range(count))
        assert data.scalars["loss"].values.tolist() == list(range(commits))


def test_a_tail_that_a_kill_left_behind_is_not_read_twice(by_hand, monkeypatch):
    monkeypatch.setattr(journal, "MAX_TAIL_COMMITS", 1)
    with rb.Run("run") as run:
        episodes(tracker := run.tracker(1), 1)
        run.flush()
        (tail,) = Path("run/journal").glob("*.tail")
        left = tail.read_bytes()
        episodes(tracker, 1)
        run.flush()
        tail.write_bytes(left)
        assert len(rb.read(crashed_copy("run", "joined")).episodes) == 2
        log = Path(crashed_copy("run", "torn"), "journal/attempt-0-rank-0.log")
        log.write_bytes(log.read_bytes()[:-5])
        assert len(rb.read("torn").episodes) == 1
