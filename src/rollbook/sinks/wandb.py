"""Weights & Biases."""

from typing import Any

from rollbook.errors import require
from rollbook.sinks.points import TrackerPoints
from rollbook.sinks.update import About, Sink, Update

AXIS = "rollbook/step"
_STARTED: set[str] = set()


class WandbSink(Sink):
    """Joins the active W&B run, or else starts one with `options` for `wandb.init`."""

    def __init__(self, *, episodes: bool = False, **options: Any):
        self._wandb = require("wandb", "wandb")
        self._points, self._options = TrackerPoints(episodes), options
        self._defined: set[str] = set()

    def open(self, about: About) -> None:
        active = self._wandb.run
        # One that another sink has started belongs to another run.
        self._joined = active is not None and active.id not in _STARTED
        if self._joined:
            self._run = active
            return
        beside = {"reinit": "create_new"} if active else {}
        ours = {"name": about.title, "config": about.config, "tags": [f"rollbook:{about.id}"]}
        self._run = self._wandb.init(**{**ours, **beside, **self._options})
        _STARTED.add(self._run.id)

    def write(self, update: Update) -> None:
        # W&B merges rows that share its own step and drops lower ones, so ours is a metric instead.
        for step, _, values in self._points(update):
            for tag in values.keys() - self._defined:
                self._run.define_metric(tag, step_metric=AXIS)
                self._defined.add(tag)
            self._run.log({AXIS: step, **values})

    def close(self) -> None:
        if not self._joined:
            self._run.finish()
