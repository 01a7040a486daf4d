"""A ring of transitions. Transition n lies in slot n % capacity."""

import bisect
import math
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.networks.encoder import Encoder
from rollbook.networks.policy import PolicyNetwork
from rollbook.replay.frames import Frames, depth_of, likely_depth, shifted
from rollbook.replay.memory import free_bytes
from rollbook.rollouts.batch import Batch, Transitions

NONE = -1
HOST_BYTES = 13  # A transition's reward, flag and link.


class Side(NamedTuple):
    """The start of transitions, or their end. `obs` has an item per part of an observation."""

    obs: tuple[Any, ...]
    masks: Any
    actions: Any = None
    extras: Any = None


class Storage(NamedTuple):
    """What lies on the device. An image is None in the sides, and has a ring of frames instead."""

    start: Side
    end: Side
    frames: tuple[Any, ...]


class Draws(NamedTuple):
    """Sampled runs of up to n steps."""

    first: Array  # Slots.
    last: Array
    rewards: Array
    discounts: Array
    frames: tuple[Array, ...]  # For each image, the rows of its ring: [..., 2, depth].


class Replay:
    def __init__(
        self,
        network: PolicyNetwork,
        observations: gymnasium.Space[Any],
        capacity: int,
        iteration: int,
    ):
        """`iteration` is the most transitions in one batch."""
        self.capacity, self.added, self.oldest = capacity, 0, 0
        self.storage: Any = None
        self._encoder, self._iteration = network.encoder, iteration
        self._itemsizes = {
            part: min(4, part.of(observations).dtype.itemsize) for part in network.encoder.parts
        }
        vectors = [part for part in network.encoder.parts if not part.channels]
        self._row_bytes = HOST_BYTES + 4 * int(np.prod(getattr(network.head, "shape", ())))
        self._row_bytes += sum(2 * self._itemsizes[p] * (len(p.choices) or p.size) for p in vectors)
        self.frames: list[Frames] = []
        self._check_fits()
        self.plan([likely_depth(part.planes[0]) for part in network.encoder.images])
        self.rewards = np.zeros(capacity, np.float32)
        self.terminated = np.zeros(capacity, bool)
        self.successors = np.zeros(capacity, np.int64)  # The episode's next transition, or NONE.
        self.open = np.full(1, NONE)  # Each env's last transition, if its episode goes on.

    def __len__(self) -> int:
        return self.added - self.oldest

    @property
    def nbytes(self) -> int:
        return self.capacity * self._row_bytes + sum(frames.nbytes for frames in self.frames)

    def plan(self, depths: list[int]) -> None:
        self.frames = [
            Frames(part.planes, self._itemsizes[part], depth, self.capacity, self._iteration)
            for part, depth in zip(self._encoder.images, depths, strict=True)
        ]
        self._check_fits()

    def add(self, batch: Batch, extras: Any = None) -> Any:
        """Keep the valid rows. Each has its own final observation, so none reaches past a reset.

        Returns whether their observations are finite. Reading that waits for the device.
        """
        moves, capacity = batch.transitions, self.capacity
        valid, terminated = moves.valid, np.asarray(moves.terminated)
        if self.storage is None and not valid.any():
            return True
        if self.storage is None:
            self._prepare_for(moves, extras)
        numbers = self.added - 1 + valid.cumsum().reshape(valid.shape)
        goes_on = np.where(valid & ~(terminated | np.asarray(moves.truncated)), numbers, NONE)
        before = np.vstack([np.broadcast_to(self.open, valid.shape[1]), goes_on[:-1]])
        follows = valid & (batch.labels.t > 0) & (before != NONE)
        self.added, self.open = int(numbers[-1, -1]) + 1, goes_on[-1]
        slots, before_slots = numbers % capacity, np.where(follows, before % capacity, NONE)

        kept = slots[valid]
        self.rewards[kept], self.terminated[kept] = (
            np.asarray(moves.rewards)[valid],
            terminated[valid],
        )
        self.successors[kept] = NONE
        self.oldest = max(self.oldest, self.added - capacity)
        linked = follows & (before >= self.oldest)
        self.successors[before_slots[linked]] = numbers[linked]

        rows, depths = [], tuple(frames.depth for frames in self.frames)
        shifts = _shifts(self._encoder, depths, moves.obs, moves.next_obs) if depths else ()
        for frames, shift in zip(self.frames, shifts, strict=True):
            rows.append(frames.add(slots, before_slots, valid, np.reshape(shift, valid.shape)))
            self.oldest += bisect.bisect_left(
                range(self.oldest, self.added), frames.oldest, key=partial(_needed, frames)
            )
        places = np.where(valid, slots, capacity).ravel(), rows
        # What the host keeps need not travel.
        moves = moves._replace(rewards=None, terminated=None, truncated=None, valid=None)
        self.storage, finite = _written(self._encoder, self.storage, moves, extras, *places)
        return finite

    def draw(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        n_step: int,
        gamma: float,
        reward_bounds: tuple[float, float] | None = None,
    ) -> Draws:
        """Uniformly. A run stops short at an episode's end, and at the newest transition."""

        def rewards_at(slots: Array) -> Array:
            rewards: Array = self.rewards[slots]
            return rewards.clip(*reward_bounds) if reward_bounds else rewards

        first = last = rng.integers(self.oldest, self.added, shape) % self.capacity
        rewards, discounts = rewards_at(first), np.full(shape, gamma, np.float32)
        for _ in range(n_step - 1):
            following = self.successors[last]
            more = following != NONE
            last = np.where(more, following % self.capacity, last)
            rewards += more * discounts * rewards_at(last)
            discounts = np.where(more, discounts * np.float32(gamma), discounts)
        frames = tuple(
            np.stack([each.numbers[first, 0], each.numbers[last, 1]], axis=-2) % each.room
            for each in self.frames
        )
        return Draws(first, last, rewards, discounts * ~self.terminated[last], frames)

    def _prepare_for(self, moves: Transitions, extras: Any) -> None:
        """Only the first transitions tell which images are stacks, and whether there are masks."""
        valid = moves.valid.ravel()
        self.plan(
            [
                depth_of(*(part.rows(obs, np)[valid] for obs in (moves.obs, moves.next_obs)))
                for part in self._encoder.images
            ]
        )
        self.allocate(*jax.eval_shape(partial(_sides, self._encoder), moves, extras))

    def allocate(self, start: Side, end: Side, images: Any) -> None:
        """Storage for rows like these."""
        sides = start, end
        sizes = (a.dtype.itemsize * math.prod(a.shape[1:]) for a in jax.tree.leaves(sides))
        self._row_bytes = HOST_BYTES + sum(sizes)
        self._check_fits()
        start, end = jax.tree.map(
            lambda a: jnp.zeros((self.capacity, *a.shape[1:]), a.dtype), sides
        )
        rings = (
            jnp.zeros((frames.room, *frames.shape), image.dtype)
            for frames, image in zip(self.frames, images, strict=True)
        )
        self.storage = Storage(start, end, tuple(rings))

    def _check_fits(self) -> None:
        if self.nbytes > (free := free_bytes()):
            raise InputError(
                f"a replay buffer of {self.capacity:,} transitions needs {self.nbytes / 1e9:,.1f} "
                f"GB, but {free / 1e9:,.1f} GB are free; lower buffer_size"
            )


def gathered(storage: Storage, draws: Draws) -> tuple[Side, Side]:
    """The start and the end of one batch of draws. Traceable."""

    def side(stored: Side, slots: Any, which: int) -> Side:
        rows = jax.tree.map(lambda array: array.at[slots].get(mode="promise_in_bounds"), stored)
        images = (
            ring.at[at[:, which]]
            .get(mode="promise_in_bounds")
            .reshape(len(at), -1, *ring.shape[2:])
            for ring, at in zip(storage.frames, draws.frames, strict=True)
        )
        obs = tuple(next(images) if part is None else part for part in rows.obs)
        return Side(obs, *rows[1:])

    return side(storage.start, draws.first, 0), side(storage.end, draws.last, 1)


def _needed(frames: Frames, number: int) -> int:
    return int(frames.needs[number % len(frames.needs)])


def _sides(encoder: Encoder, moves: Transitions, extras: Any) -> tuple[Side, Side, list[Any]]:
    """Flat rows, with each image apart as [row, 2, channels, height, width]."""
    masks, next_masks, actions, extras = jax.tree.map(
        lambda a: a.reshape(-1, *a.shape[2:]),
        (moves.action_masks, moves.next_action_masks, moves.actions, extras),
    )
    obs, next_obs = (
        tuple(None if part.channels else part.rows(each, jnp) for part in encoder.parts)
        for each in (moves.obs, moves.next_obs)
    )
    images = [
        jnp.stack([part.rows(moves.obs, jnp), part.rows(moves.next_obs, jnp)], axis=1)
        for part in encoder.images
    ]
    return Side(obs, masks, actions, extras), Side(next_obs, next_masks), images


@partial(jax.jit, static_argnums=(0, 1))
def _shifts(encoder: Encoder, depths: tuple[int, ...], obs: Any, next_obs: Any) -> list[Any]:
    return [
        shifted(part.rows(obs, jnp), part.rows(next_obs, jnp), depth)
        for part, depth in zip(encoder.images, depths, strict=True)
    ]


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _written(
    encoder: Encoder, storage: Storage, moves: Transitions, extras: Any, slots: Any, rows: Any
) -> tuple[Storage, jax.Array]:
    """In place. A row whose place is past the end is dropped, and may hold anything."""
    *sides, images = _sides(encoder, moves, extras)
    start, end = jax.tree.map(
        lambda ring, new: ring.at[slots].set(new, mode="drop"), [storage.start, storage.end], sides
    )
    rings = (
        ring.at[at.ravel()].set(image.reshape(-1, *ring.shape[1:]), mode="drop")
        for ring, at, image in zip(storage.frames, rows, images, strict=True)
    )
    dropped = slots >= len(storage.start.actions)
    finite = [
        jnp.isfinite(part).reshape(len(part), -1).all(axis=1) | dropped
        for part in jax.tree.leaves(([side.obs for side in sides], images))
    ]
    return Storage(start, end, tuple(rings)), jnp.array(finite).all()
