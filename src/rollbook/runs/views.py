"""Keeping a run's sinks in line with its rows, across attempts and ranks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rollbook.episodes.table import Unseen
from rollbook.runs.following import Follower
from rollbook.runs.journal import read_chunks
from rollbook.runs.manifest import journals, seats
from rollbook.runs.ranks import Merge
from rollbook.runs.replay import Replay
from rollbook.runs.seat import Seat
from rollbook.sinks.background import bare
from rollbook.sinks.fanout import Fanout
from rollbook.sinks.tensorboard import TensorBoardSink, remove_events
from rollbook.sinks.update import About, FileSink, Sink


class Views:
    """A lone writer feeds its sinks itself. Among ranks, rank 0's get all ranks' rows."""

    def __init__(self, seat: Seat, sinks: list[Sink], tensorboard: bool):
        manifest, state = seat.manifest, seat.past.state
        self.own = Fanout()  # Those that take this process's commits as they are.
        self._seat, self._sinks, self._tensorboard = seat, sinks, tensorboard
        self._follower: Follower | None = None
        self._about = About(
            seat.folder.path,
            manifest["started"],
            manifest["config"],
            manifest["id"],
            seat.attempt,
            state.step * seat.world_size,
            state.time,
        )
        if seat.rank:
            return
        remove_events(seat.folder.tensorboard)  # They may show superseded rows.
        # TensorBoard's files share the journal's disk and thread, so that they never fall behind.
        outputs = Fanout([*sinks, *[TensorBoardSink()] * tensorboard])
        outputs.open(self._about)
        if seat.world_size > 1:
            self._follower = Follower(seat.folder, seat.attempt, seat.world_size, outputs)
            return
        self.own, replay = outputs, Replay()
        for chunk in read_chunks(seat.journal.path) if outputs.recalling else ():
            outputs.recall(replay.update(chunk))

    def close(self) -> None:
        if self._follower:
            self._follower.close(wait=bool(self._sinks))

    def rebuild(self, manifest: dict[str, Any], unseen: Mapping[str, Unseen] | None = None) -> None:
        """Write the files again, now that every row and step is final.

        A run of ranks always needs it. A lone writer's needs it only if a column's key came
        late, and is then given the columns that are still `unseen`.
        """
        if self._seat.world_size == 1 and unseen is None:
            return
        files: list[Sink] = [each for each in map(bare, self._sinks) if isinstance(each, FileSink)]
        outputs = Fanout(
            [
                *files,
                *[TensorBoardSink()] * seats(manifest)[0].get("tensorboard", self._tensorboard),
            ]
        )
        if not outputs.recalling:
            return
        paths = journals(self._seat.folder, manifest)
        outputs.open(self._about)
        replay = Replay(len(paths))
        if unseen is not None and len(paths) == 1:
            for chunk in read_chunks(paths[0]):
                final = replace(chunk.state, unseen_columns=unseen)
                outputs.write(replay.update(chunk._replace(state=final)))
        else:
            for chunk in (merge := Merge({rank: read_chunks(p) for rank, p in paths.items()})):
                outputs.write(replay.update(chunk, last=merge.ended))
        outputs.close()
