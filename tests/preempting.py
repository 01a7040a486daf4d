"""Kills a training at random moments, restarts it with `--resume auto`, and checks the result.

python tests/preempting.py KILLS [SEED]
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rollbook as rb
from rollbook.training import checkpoints

# Nearly all of this training's time goes on checkpoints, so that is where most kills land.
COMMAND = "train dqn CartPole-v1 --hidden 8 --batch-size 8 --learning-starts 64 --num-envs 2"
COMMAND += " --checkpoint-every 32 --eval-every 256 --eval-episodes 2 --no-progress --resume auto"
COLUMNS = ["episode", "step", "env", "episode_return", "length", "end", "iteration"]


def assert_same_run(found, expected):
    a, b = rb.read(found), rb.read(expected)
    for table in ("episodes", "evaluations"):
        assert a.table(table, COLUMNS).equals(b.table(table, COLUMNS)), table
    columns = ["step", "tag", "value", "iteration"]
    assert a.table("scalars", columns).equals(b.table("scalars", columns))
    assert (a.status, a.books) == ("finished", b.books)
    for name in ("latest", "best")[: 1 + bool(len(b.evaluations))]:
        ours, theirs = (checkpoints.load(run, name).arrays for run in (found, expected))
        np.testing.assert_equal(ours, theirs)


def rows_in(run):
    """Every finished training episode that the folder holds, superseded or not."""
    if not (run / "run.json").exists():
        return []
    data = rb.read(run)
    tables = data.episodes, data.excluded.where(reason="superseded")
    return [
        row for t in tables for row in zip(t["attempt"], t.steps, t["end"], strict=True) if row[2]
    ]


def survive(folder, kills, seed=0):
    """Returns how many kills left a checkpoint half written."""
    rng, run, calm, torn = random.Random(seed), folder / "killed", folder / "calm", 0
    arguments = [sys.executable, "-m", "rollbook", *COMMAND.split(), "--steps", str(1024 * kills)]
    for _ in range(kills):
        before, latest = set(rows_in(run)), run / "checkpoints/latest.safetensors"
        stamp = latest.stat().st_mtime_ns if latest.exists() else None
        with subprocess.Popen([*arguments, "--out", run], stdout=subprocess.DEVNULL) as process:
            if rng.random() < 0.8:  # Otherwise, while it starts.
                while process.poll() is None and (
                    not latest.exists() or latest.stat().st_mtime_ns == stamp
                ):
                    time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.7))
            process.kill()
        assert process.returncode in (0, -9)
        torn += any(run.glob("checkpoints/.*.tmp"))
        after = rows_in(run)
        assert len(after) == len(set(after)), "a row is doubled"
        assert before <= set(after), "a row is lost"
    for out in (run, calm):
        subprocess.run([*arguments, "--out", out], stdout=subprocess.DEVNULL, check=True)
    assert_same_run(run, calm)
    assert len(list(run.glob("checkpoints/*.npz"))) <= 2
    return torn


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("kills in the middle of a file:", survive(Path(scratch), *map(int, sys.argv[1:])))
