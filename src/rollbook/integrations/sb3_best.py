"""The best model of a Stable-Baselines3 run, which a resume may take back to an earlier one."""

import filecmp
import math
import shutil
from pathlib import Path

import pyarrow.compute as pc
from stable_baselines3.common.base_class import BaseAlgorithm

from rollbook.episodes.table import Episodes
from rollbook.runs.folder import replacing
from rollbook.runs.read import read
from rollbook.runs.run import Run
from rollbook.runs.tables import to_rows

MODEL, NORMALISER = "best_model.zip", "best_vecnormalize.pkl"


class BestModel:
    """Each best is also kept in `bests/`, for as long as a checkpoint could lead back to it."""

    def __init__(self, run: Run):
        self._run = run
        self._score = -math.inf
        self._spare: str | None = None  # A best that no checkpoint was saved under.
        if run.attempt and (run.folder.checkpoints / MODEL).exists():
            self._take_back()

    def offer(self, model: BaseAlgorithm, played: Episodes) -> None:
        if not -math.inf < (score := _score(played)) >= self._score:
            return
        spare, name = self._spare, f"{self._run.attempt}-{played['evaluation'][0]}"
        self._kept(name).mkdir(parents=True, exist_ok=True)
        if normaliser := model.get_vec_normalize_env():
            normaliser.save(str(self._kept(name) / NORMALISER))
        with replacing(self._kept(name) / MODEL) as file:
            model.save(file)
        self._show(name)
        self._score, self._spare = score, name
        if spare:
            shutil.rmtree(self._kept(spare), ignore_errors=True)

    def keep(self) -> None:
        """A checkpoint is being saved, and resuming from it would make this the best again."""
        self._spare = None

    def _kept(self, name: str) -> Path:
        return self._run.folder.checkpoints / "bests" / name

    def _show(self, name: str) -> None:
        for file in (NORMALISER, MODEL):
            kept, shown = self._kept(name) / file, self._run.folder.checkpoints / file
            if not kept.exists():
                shown.unlink(missing_ok=True)
            elif not (shown.exists() and filecmp.cmp(kept, shown, shallow=False)):
                with replacing(shown) as copy:
                    copy.write(kept.read_bytes())

    def _take_back(self) -> None:
        """Go back to the best evaluation that stands."""
        data = read(self._run.path)
        standing = _scores(data.evaluations)
        if not self._kept("").exists() and standing:
            superseded = (pc.field("reason") == "superseded") & pc.field("evaluation").is_valid()
            rows = to_rows(data.table("excluded").filter(superseded))
            self._adopt(standing | _scores(Episodes(rows)))
        kept = {
            name: score for name, score in standing.items() if (self._kept(name) / MODEL).exists()
        }
        best = max(reversed(kept), key=kept.__getitem__, default="none")
        self._score = kept.get(best, -math.inf)
        self._show(best)

    def _adopt(self, scores: dict[str, float]) -> None:
        """Older versions kept only the best of all evaluations, which may not stand."""
        folder = self._kept(max(reversed(scores), key=scores.__getitem__))
        folder.mkdir(parents=True)
        for file in (NORMALISER, MODEL):
            if (shown := self._run.folder.checkpoints / file).exists():
                shutil.copy(shown, folder)


def _scores(rows: Episodes) -> dict[str, float]:
    """By the name that each evaluation's model would be kept under, earliest first."""
    return {
        f"{attempt}-{number}": _score(played)
        for attempt, own in rows.group_by("attempt").items()
        for number, played in own.group_by("evaluation").items()
    }


def _score(played: Episodes) -> float:
    summary = played.summary()
    return -math.inf if summary.mean is None or summary.invalid else summary.mean
