"""Showing all ranks' rows as their journals grow."""

import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

from rollbook.errors import InputError
from rollbook.runs.folder import RunFolder
from rollbook.runs.journal import Chunk, read_commits
from rollbook.runs.manifest import is_writing, seats
from rollbook.runs.ranks import Merge
from rollbook.runs.replay import Replay
from rollbook.sinks.fanout import Fanout

POLL_SECONDS = 0.5
WAIT_SECONDS = 10.0


class Follower:
    """Passes on a row once every rank has got as far, for only then is its step certain."""

    def __init__(self, folder: RunFolder, attempt: int, world_size: int, sinks: Fanout):
        self._folder, self._attempt, self._sinks = folder, attempt, sinks
        self._merge = Merge({rank: self._feed(rank) for rank in range(world_size)})
        self._replay = Replay(world_size)
        self._recalling = attempt > 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="rollbook-ranks", daemon=True)
        self._thread.start()

    def close(self, wait: bool) -> None:
        """Pass on all that there is, if asked after a short wait for the other ranks to close."""
        deadline = time.monotonic() + WAIT_SECONDS * wait
        while time.monotonic() < deadline and self._others_are_writing():
            time.sleep(0.05)
        self._stop.set()
        self._thread.join()
        self._sinks.close()

    def _others_are_writing(self) -> bool:
        found = self._seats()
        return any(
            seat["writer"] != found[0]["writer"]
            and is_writing(seat, self._folder.journal(seat["attempt"], rank))
            for rank, seat in found.items()
        )

    def _seats(self) -> dict[int, dict[str, Any]]:
        return seats(self._folder.read_manifest())

    def _follow(self) -> None:
        try:
            while not self._merge.ended:
                self._stop.wait(POLL_SECONDS)
                for chunk in self._merge:
                    self._show(chunk)
        except (OSError, InputError) as error:
            warnings.warn(f"the sinks no longer follow the ranks: {error}", stacklevel=1)

    def _show(self, chunk: Chunk) -> None:
        update = self._replay.update(chunk, last=self._merge.ended)
        self._recalling = self._recalling and not any(
            part["attempt"].to_numpy().max() >= self._attempt for part in chunk.tables.values()
        )
        (self._sinks.recall if self._recalling else self._sinks.write)(update)

    def _feed(self, rank: int) -> Iterator[Chunk | None]:
        """A rank's commits, with None whenever there is no more for now."""
        position, followed = 0, None
        while True:
            stopping, seat = self._stop.is_set(), self._seats().get(rank)
            if seat and (stopping or seat["attempt"] >= self._attempt):
                followed = followed or self._folder.journal(seat["attempt"], rank)
                for commit in read_commits(followed, position):
                    position = commit.end
                    yield commit.chunk()
                stopping = stopping or seat["status"] != "running"
            if stopping:
                return
            yield None
