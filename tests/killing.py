"""Kills an own-loop job at random moments, resumes it, and checks the folder each time.

python tests/killing.py FOLDER --kills 100 [--ranks 2]
"""

import argparse
import json
import os
import random
import signal
import time
import traceback
from collections import Counter
from pathlib import Path

from played import COLUMNS, assert_same_curves, assert_same_rows, play

import rollbook as rb
from rollbook.runs import journal
from rollbook.runs.folder import TABLES, replacing

PHASES = ("opening", "playing", "closing")
STRIDE, EVERY = 60, 20  # Vector steps per job, and between checkpoints.


def job(path, rank, ranks, start, stop, announce=lambda phase: None):
    def checkpoint(step):
        return Path(f"{path}-checkpoints", f"{rank}-{step}.json")

    resume = json.loads(checkpoint(start).read_text()) if start else "restart"
    journal.MAX_TAIL_COMMITS = 2  # So that kills also land while a tail joins its journal.
    announce("opening")
    run = rb.Run(path, resume=resume, rank=rank, world_size=ranks)
    announce("playing")
    tracker = run.tracker(3, "next_step", COLUMNS, continues=True)
    for step in range(start, stop, EVERY):
        play(run, tracker, step, step + EVERY, seed=rank)
        with replacing(checkpoint(step + EVERY)) as file:
            file.write(json.dumps(run.state_dict()).encode())
    announce("closing")
    run.close()
    announce("done")


def started(path, rank, *arguments):
    """The pid of a forked job, which saves its imports, and the phases that it announces."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            job(path, rank, *arguments, lambda phase: os.write(writer, f"{phase}\n".encode()))
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writer)
    return pid, os.fdopen(reader)


def attempt(path, ranks, start, stop, phase=None, delay=0):
    """When each phase of the last rank began. With a `phase`, all are killed `delay` into it."""
    jobs, began = [started(path, rank, ranks, start, stop) for rank in range(ranks)], {}
    for line in jobs[-1][1]:
        began[line.strip()] = time.monotonic()
        if line.strip() == phase:
            time.sleep(delay)
            for pid, _ in jobs:
                os.kill(pid, signal.SIGKILL)
    for pid, phases in jobs:
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (0, -signal.SIGKILL)
        phases.close()
    return began


def last_checkpoint(path, ranks):
    """The newest that every rank has. Newer ones of single ranks go."""
    found = {
        file: int(file.stem.split("-")[1]) for file in Path(f"{path}-checkpoints").glob("*.json")
    }
    step = max((s for s, count in Counter(found.values()).items() if count == ranks), default=0)
    for file in found:
        if found[file] > step:
            file.unlink()
    return step


def rows_on_disk(path):
    """Every episode and logged value, live or not, by what no reopening changes."""
    data, rows = rb.read(path), Counter()
    assert data.books.balanced
    for table in ("episodes", "evaluations", "excluded"):
        for row in data.table(table).to_pylist():
            rows[row.get("rank"), row["attempt"], row["episode"], row["time"]] += 1
    for table in ("scalars", "texts", "iterations", "superseded"):
        for row in data.table(table).to_pylist():
            rows[row.get("rank"), row["attempt"], row.get("table", table), row["time"]] += 1
    return rows


def main(folder, kills, ranks, seed):
    rng, path, hits = random.Random(seed), Path(folder, "killed"), Counter()
    rb.Run(Path(folder, "warm-up")).close()
    began = attempt(path, ranks, 0, EVERY)
    spans = {a: began[b] - began[a] for a, b in zip(began, list(began)[1:], strict=False)}
    rows = rows_on_disk(path)
    while hits.total() < kills:
        start, phase = last_checkpoint(path, ranks), PHASES[hits.total() % 3]
        began = attempt(path, ranks, start, start + STRIDE, phase, rng.random() * spans[phase])
        spans[phase] *= 1.2 if list(began)[-1] == phase else 0.7  # To cover it as the run grows.
        hits.update({list(began)[-1]} - {"done"})
        before, rows = rows, rows_on_disk(path)
        assert before.keys() <= rows.keys(), "a row was lost"
        assert set(rows.values()) == {1}, "a row was doubled"
        assert len(list(path.glob("journal/*.log"))) <= 3 * ranks
    start = last_checkpoint(path, ranks)
    attempt(path, ranks, start, start + EVERY)
    attempt(Path(folder, "whole"), ranks, 0, start + EVERY)
    assert_same_rows(path, Path(folder, "whole"))
    assert_same_curves(path, Path(folder, "whole"))
    assert len([each for each in path.rglob("[!.]*.*") if each.is_file()]) == len(TABLES) + 2
    print(f"{dict(hits)} kills; {start + EVERY} vector steps equal a run never stopped")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    for name, default in (("--kills", 6), ("--ranks", 1), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    main(**vars(parser.parse_args()))
