"""MLflow."""

import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from rollbook.errors import require
from rollbook.sinks.points import NOTES_TAG, TrackerPoints
from rollbook.sinks.update import About, Sink, Update

# MLflow's limits for one request, for a name, and for the text of a parameter or a tag.
MAX_METRICS, MAX_PARAMS, MAX_NAME, MAX_TEXT = 1000, 100, 250, 5000
RETRY_SECONDS = (0.1, 1.0, 3.0)
STATUSES = {"finished": "FINISHED", "interrupted": "KILLED"}  # Any other is FAILED.
Result = TypeVar("Result")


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
        self._uri, self._experiment, self._episodes = tracking_uri, experiment, episodes
        self._active = None if tracking_uri else self._mlflow.active_run()  # It is per thread.
        self._status = "finished"
        self.progress = 0

    def open(self, about: About) -> None:
        self._started, self._points = about.started, TrackerPoints(self._episodes)
        self._names, self._notes = _Names(), ""
        if self._active:
            self._client, self._id = self._mlflow.MlflowClient(), self._active.info.run_id
            return
        with _one_at_a_time(self._uri or self._mlflow.get_tracking_uri()):
            self._client = client = self._mlflow.MlflowClient(self._uri)
            # On a server, another job may create the experiment first. The next try finds it.
            experiment = self._retrying(self._experiment_id)
        tags = {"rollbook.id": about.id, "rollbook.attempt": str(about.attempt)}
        self._id = client.create_run(experiment, tags=tags, run_name=about.title).info.run_id
        names, param = _Names(), self._mlflow.entities.Param
        params = [param(names[key], str(value)[:MAX_TEXT]) for key, value in about.config.items()]
        self._log("params", params, MAX_PARAMS)

    def recall(self, update: Update) -> None:
        self._points.recall(update)

    def write(self, update: Update) -> None:
        metric, names = self._mlflow.entities.Metric, self._names
        metrics = [
            metric(names[tag], value, int((self._started + time) * 1000), step)
            for step, time, values in self._points(update)
            for tag, value in values.items()
        ]
        self._log("metrics", metrics, MAX_METRICS)
        if (notes := "\n".join(update.notes)[:MAX_TEXT]) and notes != self._notes:
            self._notes = notes
            self._retrying(self._client.set_tag, self._id, NOTES_TAG.replace("/", "."), notes)

    def set_status(self, status: str) -> None:
        self._status = status

    def close(self) -> None:
        self._retrying(self._client.set_tag, self._id, "rollbook.status", self._status)
        if not self._active:
            status = STATUSES.get(self._status, "FAILED")
            self._retrying(self._client.set_terminated, self._id, status)

    def _log(self, kind: str, items: list[object], at_once: int) -> None:
        for start in range(0, len(items), at_once):
            self._retrying(
                self._client.log_batch, self._id, **{kind: items[start : start + at_once]}
            )

    def _retrying(self, call: Callable[..., Result], *arguments: object, **options: Any) -> Result:
        """A database that a sweep's jobs share may be locked. MLflow stores a repeat only once."""
        self.progress += 1
        for seconds in RETRY_SECONDS:
            try:
                return call(*arguments, **options)
            except self._mlflow.MlflowException:
                time.sleep(seconds)
        return call(*arguments, **options)

    def _experiment_id(self) -> str:
        known = self._client.get_experiment_by_name(self._experiment)
        if known is None:
            return str(self._client.create_experiment(self._experiment))
        if known.lifecycle_stage == "deleted":
            self._restore_empty(known.experiment_id)
        return str(known.experiment_id)

    def _restore_empty(self, experiment: str) -> None:
        """A deleted experiment keeps its name. Restoring it also restores its runs, unwanted."""
        deleted, token, view = [], None, self._mlflow.entities.ViewType.DELETED_ONLY
        while True:
            page = self._client.search_runs([experiment], run_view_type=view, page_token=token)
            deleted += [run.info.run_id for run in page]
            if not (token := page.token):
                break
        self._client.restore_experiment(experiment)
        for run in deleted:
            self._retrying(self._client.delete_run, run)


def _one_at_a_time(uri: str) -> AbstractContextManager[object]:
    """Jobs that set up a new SQLite database at the same moment would damage it."""
    if not (found := re.fullmatch(r"sqlite[+\w]*:///([^?:][^?]*).*", uri)):
        return nullcontext()
    Path(found[1]).parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{found[1]}.lock")


class _Names(dict[str, str]):
    """A name that MLflow takes for each tag. It refuses a whole batch for one that it does not.

    It wants a plain relative path, of few kinds of characters. Different tags keep different names.
    """

    def __missing__(self, tag: str) -> str:
        parts = re.sub(r"[^\w\-. /]", "_", tag).split("/")
        path = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
        name = stem = path if len(path) < MAX_NAME - 5 else f"{path[: MAX_NAME - 6]}_"
        taken, count = set(self.values()), 1
        while name in taken:
            name = f"{stem} {(count := count + 1)}"
        self[tag] = name
        return name
