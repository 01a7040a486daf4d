"""Keeping a run's state inside an outside trainer's checkpoint, and reopening the run from it.

The weights and the state are then written together, so they are always of the same moment.
"""

import json
from collections.abc import Mapping
from typing import Any

from rollbook.errors import RunExistsError
from rollbook.runs.folder import PathLike, RunFolder, replacing
from rollbook.runs.read import read
from rollbook.runs.run import Run
from rollbook.text import listed

KEY = "rollbook"  # The state's name in a checkpoint.
SAVED = "trainer_checkpoint.json"  # In a run's folder, once a checkpoint holds its state.

# Plain data: "run" is `Run.state_dict()`, "step" is its step, and the rest is the integration's.
TrainerState = Mapping[str, Any]


def trainer_state(run: Run, *, saved: bool = True, **own: object) -> dict[str, Any]:
    """`saved` is False where no checkpoint is being written that the user would resume from."""
    state = {"run": run.state_dict(), "id": run.id, "step": run.step, **own}
    if saved and not (run.path / SAVED).exists():
        with replacing(run.path / SAVED) as file:
            file.write(json.dumps({"first_step": run.step}).encode())
    return state


def is_state_of(path: PathLike, state: TrainerState | None) -> bool:
    folder = RunFolder(path)
    return bool(state and folder.manifest.exists() and folder.read_manifest()["id"] == state["id"])


def reopen(path: PathLike, config: object, state: TrainerState | None, **options: Any) -> Run:
    """The run in `path` at the checkpoint's state, or a new one.

    Without a state, a run starts again only if it was stopped before its first checkpoint. Any
    other would lose its curve to a mistyped path.
    """
    folder = RunFolder(path)
    if state and is_state_of(path, state):
        return Run(path, config, resume=state["run"], **options)
    if not folder.manifest.exists():
        return Run(path, config, **options)
    data = read(path)
    is_old = data.identity.code is None  # Older versions put no state in checkpoints.
    if data.status == "finished" or is_old or (folder.path / SAVED).exists():
        advice = (
            "reopen it with Run(path, resume=True)" if is_old else "load one of its checkpoints"
        )
        found = "a checkpoint of another run" if state else "no checkpoint with the run's state"
        raise RunExistsError(
            f"cannot resume {folder.path}, which has {data.state.step:,} steps, from {found}; "
            f"{advice}, or choose another folder"
        )
    return Run(path, config, resume="restart", **options)


def goes_on_from(run: Run, state: TrainerState | None) -> bool:
    """Whether the run stands where the trainer's checkpoint was saved. If not, the run says so."""
    if not state:
        return False
    if state["id"] == run.id and state["step"] == run.step:
        return True
    whose = "this" if state["id"] == run.id else "another"
    run.add_note(
        f"At step {run.step:,}, training went on from a checkpoint of {whose} run's step "
        f"{state['step']:,}."
    )
    return False


def note_lost(run: Run, *lost: str) -> None:
    if lost:
        run.add_note(f"The resume at step {run.step:,} did not restore {listed(lost)}.")
