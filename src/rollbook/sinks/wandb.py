"""Weights & Biases.

W&B has one step counter for a run. Each row advances it, and a row whose `step=` is below it is
dropped. So Rollbook's rows have their step as a metric, and stay out of a run whose script
numbers its own rows.
"""

import io
import json
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rollbook.errors import require
from rollbook.masking import masked_command
from rollbook.sinks.points import NOTES_TAG, RETURN_TAG, SHAPED_RETURN_TAG, TrackerPoints
from rollbook.sinks.update import About, Sink, Update

AXIS, TENSORBOARD_AXIS, SCRIPT_AXIS = "rollbook/step", "global_step", "script_step"
WAIT_SECONDS = 30.0  # For the script's first row, which shows whether it numbers them.
MAX_BINS = 512  # W&B's limit for a histogram.
_STARTED: set[str] = set()


def syncs_tensorboard() -> bool:
    """Whether the script has an active W&B run with `sync_tensorboard=True`."""
    wandb = sys.modules.get("wandb")
    return bool(wandb and getattr(wandb, "run", None) and wandb.patched["tensorboard"])


class WandbSink(Sink):
    """Joins the active W&B run, or else starts one with `options` for `wandb.init`."""

    def __init__(self, *, episodes: bool = False, **options: Any):
        self._wandb = require("wandb", "wandb")
        self._episodes, self._options = episodes, options
        self._status = "finished"
        self.progress = 0

    def open(self, about: About) -> None:
        self._about, active = about, self._wandb.run
        self._waiting: list[tuple[int, dict[str, object]]] = []
        self._notes: list[str] = []
        self._started: list[Any] = []
        # One that another sink has started belongs to another run.
        joins = active is not None and active.id not in _STARTED
        self._as_tensorboard, self._prefix = joins and syncs_tensorboard(), ""
        self._points = TrackerPoints(self._episodes or self._as_tensorboard)
        self._wait_until = time.monotonic() + WAIT_SECONDS * (joins and not self._as_tensorboard)
        if joins:
            self._use(active)
        else:
            self._start({"reinit": "create_new"} if active else {})

    def recall(self, update: Update) -> None:
        self._points.recall(update)

    def write(self, update: Update) -> None:
        if self._as_tensorboard and _script_writes_events():
            self._prefix = "rollbook/"  # W&B gets that writer's curves too, under the same keys.
        for step, values in self._rows(update):
            # A row costs W&B far more than a value, and `add_scalar` gives one value at a time.
            last_step, last = self._waiting[-1] if self._waiting else (None, {})
            if step == last_step and last.keys().isdisjoint(values):
                last.update(values)
            else:
                self._waiting.append((step, values))
        self._notes = list(update.notes)
        if self._log.script_has_logged or time.monotonic() >= self._wait_until:
            self._send()

    def set_status(self, status: str) -> None:
        self._status = status

    def close(self) -> None:
        try:
            self._send()
            with suppress(self._wandb.errors.UsageError):  # The script has finished the run.
                notes = {NOTES_TAG: self._notes} if self._notes else {}
                self._run.summary.update({"rollbook/status": self._status, **notes})
        finally:
            for run in self._started:
                run.finish(exit_code=int(self._status != "finished"))

    def _use(self, run: Any) -> None:
        self._run, self._log = run, SharedLog.of(run)

    def _start(self, placement: Mapping[str, object]) -> None:
        about = self._about
        options = {"name": about.title, "config": about.config, "tags": [f"rollbook:{about.id}"]}
        if masked_command(sys.argv) != sys.argv:  # W&B's metadata has the command line.
            options["settings"] = self._wandb.Settings(x_disable_meta=True)
        run = self._wandb.init(**{**options, **self._options, **placement})
        _STARTED.add(run.id)
        # Otherwise the script's next `wandb.init` would return this run, or finish it.
        self._wandb.setup().remove_active_run(run)
        self._started.append(run)
        self._use(run)

    def _move_beside(self) -> None:
        """Go on in a new W&B run, in the same place as the one that the script now has."""
        settings = self._run.settings
        self._start(
            {
                "reinit": "create_new",
                "id": uuid.uuid4().hex[:8],
                "resume": "allow" if settings.resume else None,  # Not the script's "must".
                "name": f"{settings.run_name or self._about.title} (rollbook)",
                "entity": settings.entity,
                "project": settings.project,
                "group": settings.run_group,
                "mode": settings.mode,
                "dir": settings.root_dir,
            }
        )

    def _send(self) -> None:
        rows, self._waiting = self._waiting, []
        axis = TENSORBOARD_AXIS if self._as_tensorboard else AXIS
        for step, values in rows:
            row = {self._key(tag): value for tag, value in values.items()}
            if not self._log.add(row, axis, step):
                self._move_beside()
                self._log.add(row, axis, step)
            self.progress += 1

    def _key(self, tag: str) -> str:
        reserved = tag in (AXIS, "_step", "_runtime", "_timestamp") or (
            self._as_tensorboard and tag == TENSORBOARD_AXIS
        )
        return self._prefix + "trainer/" * reserved + tag

    def _rows(self, update: Update) -> Iterator[tuple[int, dict[str, object]]]:
        for step, _, values in self._points(update):
            if self._as_tensorboard and SHAPED_RETURN_TAG in values:
                values[RETURN_TAG] = values[SHAPED_RETURN_TAG]
            yield step, dict(values)
        for row in update.media:
            if (shown := self._media(row.kind, row.data)) is not None:
                yield row.step, {row.tag: shown}

    def _media(self, kind: str, data: bytes) -> object:
        from PIL import Image

        if kind == "image":
            return self._wandb.Image(Image.open(io.BytesIO(data)))
        if kind == "video":
            return self._wandb.Video(io.BytesIO(data), format="gif")
        if kind != "histogram" or not (stored := json.loads(data))["bucket"]:
            return None
        counts, limits = stored["bucket"], stored["bucket_limit"]
        starts = range(0, len(counts), size := -(-len(counts) // MAX_BINS))
        edges = [min(stored["min"], limits[0]), *limits]
        merged = [sum(counts[i : i + size]) for i in starts], [*edges[:-1:size], edges[-1]]
        return self._wandb.Histogram(np_histogram=merged)


class _OurRow(dict[str, object]):
    """Tells Rollbook's calls of `log` from the script's."""


class SharedLog:
    """A W&B run's rows, which the script may add to as well.

    It takes the place of the run's `_log`, through which every call of `log` passes. W&B offers no
    other way to learn that the script gives `step=`.
    """

    @classmethod
    def of(cls, run: Any) -> "SharedLog":
        if not isinstance(run._log, cls):
            run._log = cls(run)
        shared: SharedLog = run._log
        return shared

    def __init__(self, run: Any):
        self._run, self._log, self._lock = run, run._log, threading.RLock()
        self._defined: set[str] = set()
        self._added = 0
        self._shift: int | None = None  # Known once the script has numbered a row.
        self.script_has_logged = False

    def add(self, values: Mapping[str, object], axis: str, step: int) -> bool:
        """False if the script numbers this run's rows itself, or has finished the run."""
        with self._lock:
            if self._shift is not None:
                return False
            try:
                self._define(values, axis)
                self._run.log(_OurRow({axis: step, **values}))
            except sys.modules["wandb"].errors.UsageError:
                if self._run._is_finished:
                    return False
                raise
            self._added += 1
            return True

    def __call__(
        self, data: Mapping[str, object], step: int | None = None, commit: bool | None = None
    ) -> None:
        with self._lock:
            self.script_has_logged |= not isinstance(data, _OurRow)
            if step is not None:
                if self._shift is None:
                    self._shift = self._needed_shift(step)
                if self._shift:
                    self._define(data, SCRIPT_AXIS)
                    data, step = {**data, SCRIPT_AXIS: step}, step + self._shift
            self._log(data=data, step=step, commit=commit)

    def _needed_shift(self, first_step: int) -> int:
        """A script that starts numbering late finds its first steps taken by Rollbook's rows."""
        shift = self._added and min(self._added, max(0, self._run.step - first_step))
        if shift:
            warnings.warn(
                f"this W&B run already has Rollbook's rows, so the script's steps move up by "
                f"{shift}; its own are in {SCRIPT_AXIS!r}, which its charts use",
                stacklevel=1,
            )
        return shift

    def _define(self, values: Mapping[str, object], axis: str) -> None:
        for key in values.keys() - self._defined:
            self._defined.add(key)
            # W&B takes a star only at the end of a name, where it stands for the rest.
            before, star, _ = key.partition("*")
            if before:
                self._run.define_metric(before + star, step_metric=axis)


def _script_writes_events() -> bool:
    """Each open writer of TensorBoard or tensorboardX has a thread of this module's."""
    return any(
        type(each).__module__.endswith(".event_file_writer") for each in threading.enumerate()
    )
