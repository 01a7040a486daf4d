"""Stored rows as the updates that sinks take."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Context, Episodes, Rows, join_rows
from rollbook.runs.journal import Chunk
from rollbook.runs.ranks import RANK_SCHEMA
from rollbook.runs.tables import SCHEMAS, excluded_rows, live_rows, to_rows, without_values
from rollbook.sinks.update import Evaluation, Iteration, Scalars, Text, Update

ADDED_BY_THE_RUN = {"iteration", "attempt", "evaluation", "mode"}


def training_episodes(chunk: Chunk) -> Episodes:
    context = Context({}, chunk.state.early_until, chunk.state.shaped)
    return Episodes(join_rows([_rows(chunk, "episodes")]), _excluded(chunk, training=True), context)


class Replay:
    """An iteration is summarised over all ranks, once each has ended it."""

    def __init__(self, world_size: int = 1):
        self._world_size = world_size
        self._summaries: dict[int, tuple[Summary, Summary]] = {}
        self._marks: dict[int, list[tuple[int, float]]] = {}

    def update(self, chunk: Chunk, *, last: bool = False) -> Update:
        """With the `last` chunk come the iterations that only some ranks ended."""
        scalars, texts = self._logged(chunk, "scalars"), self._logged(chunk, "texts")
        if self._world_size > 1:
            tables = chunk.tables.items()
            chunk = chunk._replace(tables={n: t.drop_columns(RANK_SCHEMA.names) for n, t in tables})
        episodes = training_episodes(chunk)
        self._summarise(episodes)
        return Update(
            chunk.state.step,
            chunk.state.time,
            episodes,
            list(_evaluations(chunk)),
            list(self._iterations(_rows(chunk, "iterations"), last)),
            Scalars(*(scalars[name] for name in Scalars._fields)),
            list(map(Text, *(texts[name] for name in Text._fields))),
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
        for number, step, time in zip(*columns, strict=True):
            self._marks.setdefault(number, []).append((step, time))
        for number in sorted(self._marks):
            if last or len(self._marks[number]) == self._world_size:
                summaries = self._summaries.pop(number, None) or (Summary(), Summary())
                yield Iteration(number, *max(self._marks.pop(number)), *summaries)


def _evaluations(chunk: Chunk) -> Iterator[Evaluation]:
    context = Context(shaped=chunk.state.evaluations_shaped)
    played = Episodes(_rows(chunk, "evaluations"), _excluded(chunk, training=False), context)
    if not len(played) and not len(played.excluded):
        return
    found = []
    for episodes in played.group_by("evaluation").values():
        rows = episodes.rows if len(episodes) else episodes.excluded.rows
        found.append(Evaluation(int(rows["step"][0]), float(rows["time"][0]), episodes))
    yield from sorted(found, key=lambda each: each[:2])


def _rows(chunk: Chunk, table: str) -> Rows:
    part = chunk.tables[table] if table in chunk.tables else SCHEMAS[table].empty_table()
    rows = to_rows(without_values(table, part, chunk.state.unseen_columns))
    # As in new rows, where the run's own columns follow the user's.
    return {name: rows[name] for name in sorted(rows, key=ADDED_BY_THE_RUN.__contains__)}


def _excluded(chunk: Chunk, training: bool) -> Rows | None:
    if (part := chunk.tables.get("excluded")) is None:
        return None
    return excluded_rows(to_rows(live_rows("excluded", part)), training)
