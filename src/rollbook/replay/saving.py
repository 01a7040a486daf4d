"""A replay buffer's live rows, in order and in pieces, so that saving needs little more memory.

Rows are placed by their numbers, so a buffer can be restored into a larger one.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollbook.episodes.table import Array
from rollbook.replay.buffer import Replay, Side
from rollbook.trees import tree_map

PIECE_BYTES = 1 << 26


def saved(replay: Replay) -> tuple[dict[str, Any], Iterator[tuple[str, Array]]]:
    """(what describes the buffer, its named pieces)"""
    about = {
        "added": replay.added,
        "oldest": replay.oldest,
        "open": replay.open,
        "frames": [[each.depth, each.oldest, each.written] for each in replay.frames],
        "rows": tree_map(lambda a: np.zeros((0, *a.shape[1:]), a.dtype), replay.storage),
    }
    pieces = (
        (name, _read(ring, rows))
        for number, ring in enumerate(_rings(replay))
        for name, rows in _pieces(about, number, replay)
    )
    return about, pieces


def restore(replay: Replay, about: Mapping[str, Any], pieces: Mapping[str, Array]) -> None:
    replay.added, replay.oldest, replay.open = about["added"], about["oldest"], about["open"]
    if about["rows"] is None:
        return
    replay.plan([depth for depth, _, _ in about["frames"]])
    for frames, (_, _, written) in zip(replay.frames, about["frames"], strict=True):
        frames.written = written
    start, end, images = about["rows"]
    replay.allocate(Side(*start), Side(*end), images)
    on_device, structure = jax.tree.flatten(replay.storage)
    for number, ring in enumerate(_rings(replay)):
        for name, rows in _pieces(about, number, replay):
            places = _places(ring, rows)
            if isinstance(ring, np.ndarray):
                ring[places] = pieces[name]
            else:
                on_device[number] = _write(on_device[number], places, pieces[name])
    replay.storage = jax.tree.unflatten(structure, on_device)


def _rings(replay: Replay) -> list[Any]:
    if replay.storage is None:
        return []
    tables = [table for each in replay.frames for table in (each.numbers, each.needs)]
    books = replay.rewards, replay.terminated, replay.successors
    return [*jax.tree.leaves(replay.storage), *books, *tables]


def _pieces(about: Mapping[str, Any], number: int, replay: Replay) -> Iterator[tuple[str, range]]:
    """The names of one ring's pieces, and the numbers of their rows."""
    ring, image = _rings(replay)[number], number - len(jax.tree.leaves(replay.storage[:2]))
    first, stop = about["oldest"], about["added"]
    if 0 <= image < len(replay.frames):
        _, first, stop = about["frames"][image]
    rows = max(1, PIECE_BYTES * len(ring) // ring.nbytes)
    for start in range(first, stop, rows):
        yield f"replay.{number}.{start}", range(start, min(stop, start + rows))


def _places(ring: Any, rows: range) -> Array:
    return np.arange(rows.start, rows.stop) % len(ring)


def _read(ring: Any, rows: range) -> Array:
    if not isinstance(ring, np.ndarray) and jax.default_backend() != "cpu":
        return np.asarray(jnp.take(ring, _places(ring, rows), axis=0))  # Only the piece may cross.
    view, start = np.asarray(ring), rows.start % len(ring)
    piece = view[start : start + len(rows)]
    wrapped = len(rows) - len(piece)
    return np.concatenate([piece, view[:wrapped]]) if wrapped else piece


@partial(jax.jit, donate_argnums=0)
def _write(ring: jax.Array, places: Array, rows: Array) -> jax.Array:
    return ring.at[places].set(rows)
