"""Feeding a run's sinks, and keeping them in line with its rows across attempts and ranks."""

import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Context, Episodes, Rows, Unseen, join_rows
from rollbook.runs.evaluations import CurveNames, each_evaluation
from rollbook.runs.folder import RunFolder
from rollbook.runs.journal import Chunk, JournalReader, read_chunks
from rollbook.runs.manifest import Manifest, is_writing, world_size_of, writers
from rollbook.runs.ranks import RANK_SCHEMA, Merge
from rollbook.runs.state import RunState
from rollbook.runs.tables import SCHEMAS, excluded_rows, live_rows, to_rows, without_values
from rollbook.sinks.background import bare
from rollbook.sinks.fanout import Fanout
from rollbook.sinks.tensorboard import TensorBoardSink, remove_events
from rollbook.sinks.update import About, FileSink, Iteration, Media, Scalars, Sink, Text, Update

POLL_SECONDS = 0.5
WAIT_SECONDS = 10.0
ADDED_BY_THE_RUN = {"iteration", "attempt", "evaluation", "mode", "eval_name", "eval_env"}
ADDED_BY_THE_RUN |= {"eval_policy", "eval_seed"}


class SinkFeed:
    """A lone writer feeds its sinks itself. Among ranks, rank 0's get all ranks' rows."""

    def __init__(
        self,
        folder: RunFolder,
        manifest: Manifest,
        rank: int,
        state: RunState,
        sinks: list[Sink],
        tensorboard: bool,
    ):
        self.own = Fanout()  # Those that take this process's commits as they are.
        self._folder, self._sinks, self._tensorboard = folder, sinks, tensorboard
        self._follower: RankFollower | None = None
        self._world_size, attempt = world_size_of(manifest), manifest["attempt"]
        self._about = About(
            folder.path,
            manifest["started"],
            manifest["config"],
            manifest["id"],
            attempt,
            state.step * self._world_size,
            state.time,
            locate=lambda: folder.path,
        )
        if rank:
            return
        remove_events(folder.tensorboard)  # They may show superseded rows.
        # TensorBoard's files share the journal's disk and thread, so that they never fall behind.
        outputs = Fanout([*sinks, *[TensorBoardSink()] * tensorboard])
        outputs.open(self._about)
        if self._world_size > 1:
            self._follower = RankFollower(folder, attempt, self._world_size, outputs)
            return
        self.own, updates = outputs, StoredUpdates()
        for chunk in read_chunks(folder.journal(attempt)) if outputs.recalling else ():
            outputs.recall(updates.update(chunk))

    def close(self, status: str) -> None:
        self.own.close(status)
        if self._follower:
            self._follower.close(status, wait=bool(self._sinks))

    def rebuild(self, manifest: Manifest, unseen: Mapping[str, Unseen] | None = None) -> None:
        """Write the files again, now that every row and step is final.

        A run of ranks always needs it. A lone writer's needs it only if the files are out of date,
        as when a column's key came late, and is then given the columns that are still `unseen`.
        """
        if self._world_size == 1 and unseen is None:
            return
        files: list[Sink] = [each for each in map(bare, self._sinks) if isinstance(each, FileSink)]
        tensorboard = writers(manifest)[0].get("tensorboard", self._tensorboard)
        outputs = Fanout([*files, *[TensorBoardSink()] * tensorboard])
        if not outputs.recalling:
            return
        paths = self._folder.journals_of(manifest)
        outputs.open(self._about._replace(path=self._folder.path))
        updates = StoredUpdates(len(paths))
        if unseen is not None and len(paths) == 1:
            for chunk in read_chunks(paths[0]):
                final = replace(chunk.state, unseen_columns=unseen)
                outputs.write(updates.update(chunk._replace(state=final)))
        else:
            for chunk in (merge := Merge({rank: read_chunks(p) for rank, p in paths.items()})):
                outputs.write(updates.update(chunk, last=merge.ended))
        outputs.close()


class RankFollower:
    """Passes on a row once every rank has got as far, for only then is its step certain."""

    def __init__(self, folder: RunFolder, attempt: int, world_size: int, sinks: Fanout):
        self._folder, self._attempt, self._sinks = folder, attempt, sinks
        self._merge = Merge({rank: self._feed(rank) for rank in range(world_size)})
        self._updates = StoredUpdates(world_size)
        self._recalling = attempt > 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="rollbook-ranks", daemon=True)
        self._thread.start()

    def close(self, status: str, wait: bool) -> None:
        """Pass on all that there is, if asked after a short wait for the other ranks to close."""
        deadline = time.monotonic() + WAIT_SECONDS * wait
        while time.monotonic() < deadline and self._others_are_writing():
            time.sleep(0.05)
        self._stop.set()
        self._thread.join()
        self._sinks.close(status)

    def _others_are_writing(self) -> bool:
        found = self._writers()
        with suppress(FileNotFoundError):
            return any(
                entry["writer"] != found[0]["writer"]
                and is_writing(entry, self._folder.journal(entry["attempt"], rank))
                for rank, entry in found.items()
            )
        return True  # A rank has just reopened, into a new journal.

    def _writers(self) -> dict[int, Manifest]:
        return writers(self._folder.read_manifest())

    def _follow(self) -> None:
        try:
            while not self._merge.ended:
                self._stop.wait(POLL_SECONDS)
                for chunk in self._merge:
                    self._show(chunk)
        except Exception as error:  # noqa: BLE001 - The journals hold the rows all the same.
            warnings.warn(f"the sinks no longer follow the ranks: {error!r}", stacklevel=1)

    def _show(self, chunk: Chunk) -> None:
        update = self._updates.update(chunk, last=self._merge.ended)
        self._recalling = self._recalling and not any(
            part["attempt"].to_numpy().max() >= self._attempt for part in chunk.tables.values()
        )
        (self._sinks.recall if self._recalling else self._sinks.write)(update)

    def _feed(self, rank: int) -> Iterator[Chunk | None]:
        """A rank's commits, with None whenever there is no more for now."""
        journal = None
        while True:
            stopping, entry = self._stop.is_set(), self._writers().get(rank)
            if entry and (stopping or entry["attempt"] >= self._attempt):
                path = partial(self._folder.journal, entry["attempt"], rank)
                journal = journal or JournalReader(path)
                try:
                    yield from journal.chunks()
                except FileNotFoundError:  # A rank that is only now joining drops its old journal.
                    if entry["attempt"] >= self._attempt:
                        raise
                stopping = stopping or entry["status"] != "running"
            if stopping:
                return
            yield None


def training_episodes(chunk: Chunk) -> Episodes:
    context = Context({}, chunk.state.early_until, chunk.state.shaped)
    return Episodes(join_rows([_rows(chunk, "episodes")]), _excluded(chunk, training=True), context)


class StoredUpdates:
    """Stored rows as the updates that sinks take.

    An iteration is summarised over all ranks, once each has ended it.
    """

    def __init__(self, world_size: int = 1):
        self._world_size, self._curves = world_size, CurveNames()
        self._summaries: dict[int, tuple[Summary, Summary]] = {}
        self._marks: dict[int, list[tuple[int, float]]] = {}

    def update(self, chunk: Chunk, *, last: bool = False) -> Update:
        """With the `last` chunk come the iterations that only some ranks ended."""
        scalars, texts, media = (self._logged(chunk, t) for t in ("scalars", "texts", "media"))
        if self._world_size > 1:
            tables = chunk.tables.items()
            chunk = chunk._replace(tables={n: t.drop_columns(RANK_SCHEMA.names) for n, t in tables})
        episodes = training_episodes(chunk)
        self._summarise(episodes)
        return Update(
            chunk.state.step,
            chunk.state.time,
            episodes,
            [
                self._curves.evaluation(e, chunk.state.main_evaluation)
                for e in evaluations_in(chunk)
            ],
            list(self._iterations(_rows(chunk, "iterations"), last)),
            Scalars(*(scalars[name] for name in Scalars._fields)),
            list(map(Text, *(texts[name] for name in Text._fields))),
            list(map(Media, *(media[name] for name in Media._fields))),
            chunk.state.notes,
        )

    def _logged(self, chunk: Chunk, table: str) -> dict[str, list[Any]]:
        """Ranks log the same tags at the same steps, so all but the first get curves apart."""
        columns = {name: values.tolist() for name, values in _rows(chunk, table).items()}
        if "rank" in columns:
            pairs = zip(columns["rank"], columns["tag"], strict=True)
            columns["tag"] = [f"rank-{rank}/{tag}" if rank else tag for rank, tag in pairs]
        return columns

    def _summarise(self, episodes: Episodes) -> None:
        def by_iteration(table: Episodes, *names: str) -> Rows:
            columns = {name: table[name] for name in names}
            return join_rows([{"step": table["iteration"], **columns}])

        # With iterations in place of steps, each range of steps is one iteration.
        ended = by_iteration(episodes, "episode_return", "length")
        excluded = by_iteration(episodes.excluded, "reason")
        numbers = np.union1d(ended["step"], excluded["step"])
        table = Episodes(ended, excluded, replace(episodes.context, early_until=0))
        late = set(episodes["iteration"][episodes.steps >= episodes.context.early_until].tolist())
        found = table.summaries(numbers[1:]), table.summaries(numbers[1:], "length")
        for number, returns, lengths in zip(numbers.tolist(), *found, strict=False):
            before = self._summaries.get(number)
            if number not in late and returns.count:
                returns = replace(returns, early=True)
            self._summaries[number] = (
                (before[0] + returns, before[1] + lengths) if before else (returns, lengths)
            )

    def _iterations(self, marks: Rows, last: bool) -> Iterator[Iteration]:
        columns = (marks[name].tolist() for name in ("iteration", "step", "time"))
        for number, step, seconds in zip(*columns, strict=True):
            self._marks.setdefault(number, []).append((step, seconds))
        for number in sorted(self._marks):
            if last or len(self._marks[number]) == self._world_size:
                summaries = self._summaries.pop(number, None) or (Summary(), Summary())
                yield Iteration(number, *max(self._marks.pop(number)), *summaries)


def evaluations_in(chunk: Chunk) -> list[Episodes]:
    if not chunk.tables.keys() & {"evaluations", "excluded"}:
        return []
    context = Context(shaped=chunk.state.evaluations_shaped)
    played = Episodes(_rows(chunk, "evaluations"), _excluded(chunk, training=False), context)
    return each_evaluation(played)


def _rows(chunk: Chunk, table: str) -> Rows:
    part = chunk.tables[table] if table in chunk.tables else SCHEMAS[table].empty_table()
    rows = to_rows(without_values(table, part, chunk.state.unseen_columns))
    # As in new rows, where the run's own columns follow the user's.
    return {name: rows[name] for name in sorted(rows, key=ADDED_BY_THE_RUN.__contains__)}


def _excluded(chunk: Chunk, training: bool) -> Rows | None:
    if (part := chunk.tables.get("excluded")) is None:
        return None
    return excluded_rows(to_rows(live_rows("excluded", part)), training)
