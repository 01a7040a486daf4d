"""MLflow."""

import re

from rollbook.errors import require
from rollbook.sinks.points import TrackerPoints
from rollbook.sinks.update import About, Sink, Update

# MLflow's limits for one request, and for one parameter's text.
MAX_METRICS, MAX_PARAMS, MAX_TEXT = 1000, 100, 6000


class MlflowSink(Sink):
    """Joins the active MLflow run, or else starts one in `experiment`."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str = "rollbook",
        *,
        episodes: bool = False,
    ):
        self._mlflow = require("mlflow", "mlflow")
        self._uri, self._experiment = tracking_uri, experiment
        self._points = TrackerPoints(episodes)
        self._active = None if tracking_uri else self._mlflow.active_run()  # It is per thread.

    def open(self, about: About) -> None:
        self._client = client = self._mlflow.MlflowClient(self._uri)
        self._started = about.started
        if self._active:
            self._id = self._active.info.run_id
            return
        known = client.get_experiment_by_name(self._experiment)
        experiment = known.experiment_id if known else client.create_experiment(self._experiment)
        tags = {"rollbook.id": about.id, "rollbook.attempt": str(about.attempt)}
        self._id = client.create_run(experiment, tags=tags, run_name=about.title).info.run_id
        param = self._mlflow.entities.Param
        params = [param(_key(key), str(value)[:MAX_TEXT]) for key, value in about.config.items()]
        for start in range(0, len(params), MAX_PARAMS):
            client.log_batch(self._id, params=params[start : start + MAX_PARAMS])

    def write(self, update: Update) -> None:
        metrics = [
            self._mlflow.entities.Metric(_key(tag), value, int((self._started + time) * 1000), step)
            for step, time, values in self._points(update)
            for tag, value in values.items()
        ]
        for start in range(0, len(metrics), MAX_METRICS):
            self._client.log_batch(self._id, metrics[start : start + MAX_METRICS])

    def close(self) -> None:
        if not self._active:
            self._client.set_terminated(self._id)


def _key(tag: str) -> str:
    """MLflow refuses a whole batch for one name with other characters, such as skrl's brackets."""
    return re.sub(r"[^\w\-. /]", "_", tag)[:250]
