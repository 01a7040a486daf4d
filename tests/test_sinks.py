import json
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from toys import needs

import rollbook as rb
from rollbook.sinks import background
from rollbook.sinks.points import TrackerPoints, logged_points
from rollbook.sinks.update import Evaluation, Scalars, Update


def record(*sinks, mark=True):
    """Four episodes that end together, and one logged loss."""
    with rb.Run("run", {"env": "toy", "odd (key)": 1}, sinks=sinks) as run:
        tracker = run.tracker(4, columns={"cause": "last"})
        tracker.step([1, 2, 3, 6], [1] * 4, [0] * 4, {"cause": ["=1+1", "a,b", "-", None]})
        run.log({"loss (mean)": 0.5, "charts/episodic_return": -1})
        if mark:
            run.end_iteration()


def test_csv_keeps_every_episode_and_text_stays_text():
    record("csv")
    episodes = pd.read_csv("run/csv/episodes.csv")
    assert episodes.episode_return.tolist() == [1, 2, 3, 6]
    assert episodes.cause.tolist()[:3] == ["'=1+1", "a,b", "'-"]
    assert pd.read_csv("run/csv/scalars.csv").value.tolist() == [0.5, -1]


def test_csv_grows_a_column_that_comes_late():
    with rb.Run("run", sinks=["csv"]) as run:
        run.tracker(1).step(1, True, False)
        run.flush()
        run.tracker(1, columns={"cost": "sum"}).step(2, True, False, {"cost": 5})
    np.testing.assert_array_equal(pd.read_csv("run/csv/episodes.csv").cost, [np.nan, 5])


@needs("stable_baselines3")
def test_sb3_reads_the_monitor_layout():
    from stable_baselines3.common.monitor import load_results

    record("monitor")
    assert sorted(load_results("run").r) == [1, 2, 3, 6]


def wandb_history():
    from wandb.proto import wandb_internal_pb2

    (path,) = Path().glob("wandb/offline-run-*/*.wandb")
    data, offset, rows = path.read_bytes(), 7, []
    while offset < len(data):  # Small records, each after a header of 7 bytes.
        size = int.from_bytes(data[offset + 4 : offset + 6], "little")
        record = wandb_internal_pb2.Record.FromString(data[offset + 7 : offset + 7 + size])
        offset += 7 + size
        if record.HasField("history"):
            items = record.history.item
            rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
    return rows


def curve(rows, tag):
    return [(row["rollbook/step"], row[tag]) for row in rows if tag in row]


@needs("wandb")
def test_wandb_gets_exact_summaries_even_with_no_iterations():
    import wandb

    wandb.teardown()  # It keeps the folder of its first use.
    record("wandb", mark=False)
    rows = wandb_history()
    assert (curve(rows, "window/return_mean"), curve(rows, "window/episodes")) == (
        [(4, 3)],
        [(4, 4)],
    )
    assert not curve(rows, "charts/episodic_return")


@needs("wandb")
def test_wandb_joins_the_active_run_and_keeps_episodes_that_end_together():
    import wandb

    wandb.teardown()
    with wandb.init() as active:
        active.log({"theirs": 1}, step=1000)
        record("wandb:episodes")
        assert wandb.run is active
    rows = wandb_history()
    assert curve(rows, "charts/episodic_return") == [(0, 1), (1, 2), (2, 3), (3, 6)]
    assert curve(rows, "iteration/return_mean") == [(4, 3)]


@needs("wandb")
def test_two_open_runs_get_a_wandb_run_each():
    import wandb

    wandb.teardown()
    with rb.Run("a", sinks=["wandb"]), rb.Run("b", sinks=["wandb"]):
        pass
    assert len(list(Path().glob("wandb/offline-run-*"))) == 2


@needs("wandb")
def test_a_reopened_run_gets_a_wandb_run_of_its_own_from_the_resumed_step():
    import wandb

    wandb.teardown()
    record()
    with rb.Run("run", resume=True, sinks=["wandb:episodes"]) as run:
        run.tracker(1).step(7, True, False)
        names = wandb.run.name, wandb.run.tags
    assert names == ("run (attempt 1)", (f"rollbook:{rb.read('run').manifest['id']}",))
    assert curve(wandb_history(), "charts/episodic_return") == [(4, 7)]


@needs("mlflow")
def test_mlflow():
    import mlflow

    uri = f"sqlite:///{Path('mlflow.db').absolute()}"
    record(rb.MlflowSink(uri, episodes=True))
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("rollbook").experiment_id])
    history = client.get_metric_history(run.info.run_id, "charts/episodic_return")
    assert sorted((point.step, point.value) for point in history) == [
        (0, 1),
        (1, 2),
        (2, 3),
        (3, 6),
    ]
    assert (run.data.metrics["iteration/return_mean"], run.data.metrics["loss _mean_"]) == (3, 0.5)
    assert (run.data.params["env"], run.info.status) == ("toy", "FINISHED")

    with rb.Run("run", resume=True, sinks=[rb.MlflowSink(uri)]) as reopened:
        reopened.log({"loss": 1})
    same = f"tags.`rollbook.id` = '{run.data.tags['rollbook.id']}'"
    newest, _ = client.search_runs([run.info.experiment_id], same)
    assert (newest.info.run_name, newest.data.metrics) == ("run (attempt 1)", {"loss": 1})


@pytest.mark.parametrize("trouble", ["open", "write", "stall", "backlog"])
def test_a_sink_in_trouble_says_so_once_and_costs_no_row(trouble, monkeypatch):
    monkeypatch.setattr(background, "CLOSE_SECONDS", 0.05)
    monkeypatch.setattr(background, "MAX_WAITING_ROWS", 150 if trouble == "backlog" else 10**6)
    release = threading.Event()

    class Flaky:
        def open(self, about):
            assert trouble != "open"

        def write(self, update):
            assert trouble != "write"
            release.wait()

        def close(self):
            pass

    def train():
        with rb.Run("run", sinks=[Flaky()]) as run:
            tracker = run.tracker(1)
            for reward in range(5):
                tracker.step(reward, True, False)
                run.flush()

    with pytest.warns(UserWarning, match="Flaky failed and is turned off") as warned:
        train()
    release.set()
    assert len(warned) == 1
    assert rb.read("run").episodes.returns.tolist() == [0, 1, 2, 3, 4]


def test_an_unknown_sink_leaves_no_folder():
    with pytest.raises(rb.InputError, match="did you mean 'wandb'"):
        rb.Run("run", sinks=["wanb"])
    assert not Path("run").exists()


@pytest.mark.parametrize("shaped", [False, True])
def test_no_logged_tag_joins_a_curve_of_ours(shaped):
    tracker, none = rb.Tracker(2), Scalars([], [], [], [], [])
    tracker.step([1, np.nan], [1, 1], [0, 0])
    episodes = tracker.drain().with_context(shaped=shaped)
    update = Update(2, 0.0, episodes, [Evaluation(2, 0.0, episodes)], [], none, [])
    ours = {tag for point in TrackerPoints(episodes=True)(update) for tag in point.values}
    assert "eval/invalid_episodes" in ours
    for tag in ours:
        logged = update._replace(evaluations=[], scalars=Scalars([2], [tag], [0.5], [0], [0.0]))
        assert [point.values for point in logged_points(logged)] == [{f"trainer/{tag}": 0.5}]
