"""With the real library, on one SQLite database, which takes seconds to set up."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from toys import needs

import rollbook as rb
from rollbook.sinks import background
from rollbook.sinks.update import About

pytestmark = [needs("mlflow"), pytest.mark.filterwarnings("error:.*turned off")]


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    """Of a database that three jobs have begun to use at the same moment."""
    folder = tmp_path_factory.mktemp("mlflow")
    uri = f"sqlite:///{folder}/new/mlflow.db"
    sinks = {f"job{number}": rb.MlflowSink(uri, "sweep") for number in range(3)}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: sinks[name].open(About(folder / name, 0.0, {})), sinks))
    return uri


@pytest.fixture
def client(uri):
    import mlflow

    return mlflow.MlflowClient(uri)


def runs(client, experiment):
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return {run.info.run_name: run for run in found}


def history(client, run, key):
    return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key))


def test_every_job_of_a_first_sweep_gets_its_run(client):
    assert sorted(runs(client, "sweep")) == ["job0", "job1", "job2"]


def test_curves_settings_and_notes_arrive_for_each_attempt(uri, client):
    config = {"env": "toy", "odd (key)": 1, "odd [key]": 2, "password": "hunter2hunter2"}
    with rb.Run("run", config, sinks=[rb.MlflowSink(uri, episodes=True)]) as run:
        tracker = run.tracker(2, columns={"success": "last"})
        tracker.step([1, 5], [1, 1], [0, 0], {"success": [True, False]})
        run.end_iteration()
        run.add_note("A remark.")
    with rb.Run("run", resume=True, sinks=[rb.MlflowSink(uri)]) as run:
        run.log({"loss": 1})
    first, second = map(runs(client, "rollbook").get, ["run", "run (attempt 1)"])
    assert history(client, first, "charts/episodic_return") == [(0, 1), (1, 5)]
    assert history(client, first, "iteration/success_mean") == [(2, 0.5)]
    assert sorted(first.data.params.values()) == ["***", "1", "2", "toy"]
    assert (first.info.status, first.data.tags["rollbook.notes"]) == ("FINISHED", "A remark.")
    assert second.data.metrics == {"loss": 1}
    assert second.data.tags["rollbook.id"] == first.data.tags["rollbook.id"]


@pytest.mark.parametrize(("status", "shown"), [("failed", "FAILED"), ("interrupted", "KILLED")])
def test_a_run_that_did_not_finish_is_not_shown_as_finished(uri, client, status, shown):
    rb.Run("run", sinks=[rb.MlflowSink(uri, status)]).close(status)
    assert runs(client, status)["run"].info.status == shown


def test_every_tag_gets_a_curve_of_its_own(uri, client):
    tags = ["a/b", "a//b", "/a", "a/", "", ".", "..a", "a/../b", "a (b)", "a [b]"]
    tags += ["x" * 300, "x" * 301, "x/" * 200, "x" * 242 + "/.." + "y" * 9]
    with rb.Run("run", sinks=[rb.MlflowSink(uri, "tags")]) as run:
        run.log({tag: number for number, tag in enumerate(tags)})
    metrics = runs(client, "tags")["run"].data.metrics
    assert sorted(metrics.values()) == list(range(len(tags)))
    assert (metrics["a/b"], metrics["a/_/b"], metrics["a _b_"]) == (0, 1, 8)


def test_a_deleted_experiment_comes_back_without_its_old_runs(uri, client):
    rb.Run("old", sinks=[rb.MlflowSink(uri, "gone")]).close()
    client.delete_experiment(client.get_experiment_by_name("gone").experiment_id)
    rb.Run("new", sinks=[rb.MlflowSink(uri, "gone")]).close()
    assert list(runs(client, "gone")) == ["new"]


def test_closing_waits_for_a_last_update_that_takes_many_requests(uri, client, monkeypatch):
    """Each wait for the sink's thread is made to end after one more request."""
    sink = background.Background(rb.MlflowSink(uri, "burst", episodes=True))
    with rb.Run("run", sinks=[sink]) as run:
        join = sink._thread.join

        def one_request(seconds):
            before = sink.sink.progress
            while sink._thread.is_alive() and sink.sink.progress == before:
                join(0.001)

        monkeypatch.setattr(sink._thread, "join", one_request)
        run.record(np.ones((20, 100)), np.ones((20, 100), bool))
    assert len(history(client, runs(client, "burst")["run"], "charts/episodic_return")) == 2000
