"""Putting a log's episodes on one clock, and accounting for its steps."""

from typing import NamedTuple

import numpy as np

from rollbook.episodes.books import Books
from rollbook.episodes.table import Array, Rows, join_rows, take_rows
from rollbook.importers.log import Log
from rollbook.text import counted


class Placed(NamedTuple):
    episodes: Rows
    excluded: Rows
    books: Books
    num_envs: int
    approximate: bool
    counts_episodes: bool = False  # The log says nothing of env steps, so `step` is the row.


def place(log: Log) -> Placed:
    """What had to be assumed, and why the books do not balance, is added to the log's notes."""
    if log.episodes is None:
        none = _completed({"step": np.empty(0, np.int64), "length": np.empty(0, np.int64)})
        none["episode_return"] = np.empty(0)
        log.notes.insert(0, "the log holds only means, so no episode accounts for its steps")
        envs = int(log.num_envs or 1)
        return Placed(none, _excluded(none, ""), Books(log.clock), envs, not log.exact_steps)

    rows, exact = _in_order(log), log.exact_steps and "step" in log.episodes
    counts_episodes = bool(not rows["length"].any() and rows["step"][-1] <= len(rows["step"]))
    if counts_episodes:
        rows["step"], exact, log.clock = np.arange(len(rows["step"])), False, 0
        log.notes.append("the log has no env steps and no lengths, so its steps count episodes")
    envs = int(log.num_envs or _likely_envs(rows))
    logged, rows["step"] = rows["step"], unique_steps(rows["step"])
    exact = exact and np.array_equal(logged, rows["step"])
    if log.num_envs == 1 and logged[-1] > len(logged) and not rows["length"].any():
        rows["length"] = np.diff(rows["step"], prepend=-1)
        log.notes.append("the log has no lengths; with one env, they are the gaps between steps")
    rows = _completed(rows)
    finite = np.isfinite(rows["episode_return"])
    excluded = [_excluded(take_rows(rows, ~finite), "invalid")]
    if log.superseded:
        excluded.append(_excluded(_completed(log.superseded, len(finite)), "superseded"))
    episodes = rows if finite.all() else take_rows(rows, finite)
    books = _books(log, rows, finite, envs)
    return Placed(episodes, join_rows(excluded), books, envs, not exact, counts_episodes)


def unique_steps(steps: Array) -> Array:
    """Episodes that share a tick take the ticks just before it, as the envs of one batch do."""
    places = np.arange(len(steps))
    slack = np.minimum.accumulate((steps - places)[::-1])[::-1]
    return np.asarray(slack.clip(0) + places)


def _in_order(log: Log) -> Rows:
    assert log.episodes is not None
    rows, lengths = log.episodes, log.episodes["length"]
    if "step" in rows and rows["step"].max() <= len(lengths) < lengths.sum() / 2 and lengths.all():
        del rows["step"]
        log.clock = 0
        log.notes.append("the log's steps do not count env steps, so they were taken from lengths")
    if "step" not in rows:
        return rows | {"step": lengths.clip(1).cumsum() - 1}
    if falls := int((np.diff(rows["step"]) < 0).sum()):
        log.notes.append(f"steps go back {counted(falls, 'time')}; all rows were kept, by step")
    return dict(join_rows([rows]))


def _likely_envs(rows: Rows) -> int:
    if "env" in rows:
        return len(np.unique(rows["env"]))
    together = int(np.unique(rows["step"], return_counts=True)[1].max())
    # Batches end on multiples of their size, and the first episode has run in all envs at once.
    batch = max(np.gcd.reduce(rows["step"]), np.gcd.reduce(rows["step"] + 1))
    first = (rows["step"][0] + 1) // rows["length"][0] if rows["length"][0] else 1
    return max(together, int(min(batch, first)))


def _books(log: Log, rows: Rows, finite: Array, envs: int) -> Books:
    lengths = rows["length"]
    clock, total = max(log.clock, int(rows["step"][-1]) + 1), int(lengths.sum())
    left, room = clock - total, envs * int(lengths.max())
    open_steps = reset_only = 0
    if unknown := int((lengths == 0).sum()):
        log.notes.append(
            f"the log gives no length for {counted(unknown, 'episode')}, "
            "so the books cannot balance"
        )
    elif 0 <= left <= room:
        open_steps = left
    elif 0 <= left - (len(lengths) - envs) <= room + envs:
        reset_only = min(left, len(lengths))
        open_steps = left - reset_only
        log.notes.append("one step for each episode is in none, as under next-step autoreset")
    elif left > 0:
        log.notes.append(
            f"{counted(left, 'step')} are in no logged episode, more than {counted(envs, 'env')} "
            "would have had open, so the trainer probably did not log every episode"
        )
    else:
        log.notes.append(
            f"lengths add up to {total / clock:.3g} times the steps; they may count frames, or "
            "the steps may be vector steps or have started again"
        )
    finished = int(lengths[finite].sum())
    return Books(clock, finished, invalid=total - finished, open=open_steps, reset_only=reset_only)


def _completed(rows: Rows, first_id: int = 0) -> Rows:
    count = len(rows["step"])
    zeros = np.zeros(count, np.int64)
    defaults = {
        "episode": first_id + np.arange(count),
        "env": zeros,
        "time": np.full(count, np.nan),
    }
    return defaults | rows | {"iteration": zeros, "attempt": zeros}


def _excluded(rows: Rows, reason: str) -> Rows:
    return rows | {"reason": np.full(len(rows["step"]), reason, object)}
