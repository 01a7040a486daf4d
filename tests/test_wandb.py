"""With the real library, offline, reading back the files that it would upload."""

import json
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from toys import eventually, needs

import rollbook as rb

pytestmark = needs("wandb")
BLOCK, HEADER = 32768, 7
TOKEN = "hf_" + "aB3" * 12


@pytest.fixture
def wandb(monkeypatch):
    import wandb

    # A running service keeps the folder of its first use.
    monkeypatch.setattr(wandb.setup().settings, "root_dir", str(Path.cwd()))
    monkeypatch.setattr(wandb.setup().settings, "x_disable_stats", True)
    # Writers that other tests have left open are not this script's.
    earlier, threads = set(threading.enumerate()[1:]), threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: [t for t in threads() if t not in earlier])
    yield wandb
    wandb.finish()
    wandb.tensorboard.unpatch()


class Stored:
    """One offline run, from its file in LevelDB's log format."""

    def __init__(self, path):
        from wandb.proto.wandb_internal_pb2 import Record

        self.bytes, at, held, records = path.read_bytes(), HEADER, b"", []
        while at + HEADER <= len(self.bytes):
            size, kind = int.from_bytes(self.bytes[at + 4 : at + 6], "little"), self.bytes[at + 6]
            held += self.bytes[at + HEADER : at + HEADER + size]
            at += HEADER + size
            at += -at % BLOCK if -at % BLOCK < HEADER else 0
            if kind in (1, 4):
                records, held = [*records, Record.FromString(held)], b""
        self.run = [each.run for each in records if each.HasField("run")][-1]
        (self.exit_code,) = (each.exit.exit_code for each in records if each.HasField("exit"))
        self.axes = {each.metric.name: each.metric.step_metric for each in records}
        self.rows = [
            {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in each.history.item}
            for each in records
            if each.HasField("history")
        ]

    def curve(self, key, axis="rollbook/step"):
        return [(row[axis], row[key]) for row in self.rows if key in row]


def stored():
    runs = map(Stored, Path().glob("wandb/offline-run-*/*.wandb"))
    return {each.run.display_name: each for each in runs}


def four_episodes(run):
    tracker = run.tracker(4, columns={"success": "last"})
    tracker.step([1, 2, 3, 6], [1] * 4, [0] * 4, {"success": [True, False, False, False]})
    return tracker


def test_a_failed_run_has_its_curves_and_no_secret_and_is_not_finished(wandb, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--hf-token", TOKEN])
    run = rb.Run("run", {"hf_token": TOKEN}, sinks=["wandb"])
    four_episodes(run)
    run.log({"Q*/mean": 0.5, "_step": 9})
    run.close("failed")
    ours = stored()["run"]
    assert ours.curve("window/return_mean") == [(4, 3)]
    assert ours.curve("window/success_mean") == [(4, 0.25)]
    assert (ours.curve("Q*/mean"), ours.curve("trainer/_step")) == ([(4, 0.5)], [(4, 9)])
    assert (ours.curve("charts/episodic_return"), ours.exit_code) == ([], 1)
    assert not any(
        TOKEN.encode() in f.read_bytes() for f in Path("wandb").rglob("*") if f.is_file()
    )


def test_it_joins_the_active_run_and_keeps_episodes_that_end_together(wandb):
    with wandb.init(name="theirs") as active:
        active.log({"theirs": 1}, step=1000)
        with rb.Run("run", sinks=["wandb:episodes"]) as run:
            four_episodes(run)
            run.end_iteration()
        assert wandb.run is active
    (joined,) = stored().values()
    assert joined.curve("charts/episodic_return") == [(0, 1), (1, 2), (2, 3), (3, 6)]
    assert joined.curve("iteration/return_mean") == [(4, 3)]


def numbering_loop(run, wandb, after_first=lambda: None):
    """As rsl_rl's, whose first row comes after Rollbook's."""
    tracker = run.tracker(1)
    for iteration in range(20):
        tracker.step(iteration, True, False)
        run.end_iteration()
        run.flush()
        after_first()
        wandb.log({"reward": iteration}, step=iteration)


def test_a_script_that_numbers_its_rows_keeps_them_all_at_their_steps(wandb):
    with wandb.init(name="theirs", project="mine"), rb.Run("run", sinks=["wandb"]) as run:
        numbering_loop(run, wandb)
    found = stored()
    assert found["theirs"].curve("reward", "_step") == [(i, i) for i in range(20)]
    beside = found["theirs (rollbook)"]
    assert beside.curve("iteration/return_mean") == [(i + 1, i) for i in range(20)]
    assert (beside.run.project, beside.exit_code) == ("mine", 0)


def test_a_script_that_starts_numbering_after_our_rows_loses_none(wandb):
    sink = rb.WandbSink()
    with pytest.warns(UserWarning, match="move up by 1"), rb.Run("run", sinks=[sink]) as run:
        numbering_loop(run, wandb, lambda: eventually(lambda: sink.progress))
    found = stored()
    assert found["run"].curve("reward", "script_step") == [(i, i) for i in range(20)]
    assert found["run"].axes["reward"] == "script_step"
    assert sum(len(each.curve("iteration/return_mean")) for each in found.values()) == 20


def test_a_later_init_and_a_second_run_each_get_a_run_of_their_own(wandb):
    with rb.Run("a", sinks=["wandb"]) as first, rb.Run("b", sinks=["wandb"]):
        wandb.init(name="theirs", project="mine")
        wandb.log({"reward": 1}, step=0)
        wandb.finish()
        first.log({"last": 1})
    found = stored()
    assert (sorted(found), found["theirs"].run.project) == (["a", "b", "theirs"], "mine")
    assert found["theirs"].curve("reward", "_step") == found["a"].curve("last") == [(0, 1)]


def test_rows_that_come_after_the_script_has_finished_its_run_still_arrive(wandb):
    wandb.init(name="theirs")
    with rb.Run("run", sinks=["wandb"]) as run:
        wandb.finish()
        run.log({"last": 1})
    assert stored()["theirs (rollbook)"].curve("last") == [(0, 1)]


def test_a_reopened_run_sends_new_rows_and_the_whole_open_iteration(wandb):
    with rb.Run("run") as run:
        four_episodes(run)
    with rb.Run("run", resume=True, sinks=["wandb:episodes"]) as run:
        tracker = run.tracker(4, columns={"success": "last"})
        tracker.step([7] * 4, [1, 0, 0, 0], [0] * 4, {"success": [True] * 4})
        run.end_iteration()
    ours = stored()["run (attempt 1)"]
    assert list(ours.run.tags) == [f"rollbook:{rb.read('run').manifest['id']}"]
    assert ours.curve("charts/episodic_return") == [(4, 7)]
    assert ours.curve("iteration/success_mean") == [(8, 0.4)]


@pytest.mark.parametrize("sinks", [[], ["wandb"]])
def test_a_script_that_syncs_tensorboard_gets_its_curves_under_the_keys_it_had(wandb, sinks):
    with wandb.init(name="theirs", sync_tensorboard=True), rb.Run("run", sinks=sinks) as writer:
        four_episodes(writer)
        writer.add_scalar("losses/value_loss", 0.5, 4)
        writer.add_histogram("weights", np.geomspace(1e-30, 1e19, 2000), 4)
        writer.add_image("frame", np.zeros((3, 4, 5)), 4)
        writer.add_video("clip", np.zeros((1, 2, 3, 4, 5)), 4)
    (joined,) = stored().values()

    def curve(key):
        return joined.curve(key, "global_step")

    assert curve("charts/episodic_return") == [(0, 1), (1, 2), (2, 3), (3, 6)]
    assert (curve("losses/value_loss"), curve("frame.width")) == ([(4, 0.5)], [(4, 5)])
    assert (sum(curve("weights.values")[0][1]), curve("clip._type")) == (2000, [(4, "video-file")])
    assert joined.axes["losses/value_loss"] == "global_step"


def test_beside_a_synced_writer_of_the_scripts_own_our_keys_keep_apart(wandb):
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    theirs = EventFileWriter("events")
    with wandb.init(name="theirs", sync_tensorboard=True), rb.Run("run") as run:
        run.log({"loss": 0.5})
    theirs.close()
    assert stored()["theirs"].curve("rollbook/loss", "global_step") == [(0, 0.5)]
