"""The final observations of a torch simulator's episodes, as its outermost wrapper would show them.

A layer's `final_obs` belongs with that layer's observations. It holds further out only for the
tensors that wrappers pass on as they are, and an entry left from an earlier step holds for none.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from rollbook.episodes.devices import is_torch
from rollbook.trees import tree_leaves, tree_map

if TYPE_CHECKING:
    from torch import Tensor

Tree = TypeVar("Tree")


class FinalObservations:
    def __init__(self) -> None:
        self._pair: tuple[object, object] | None = None  # A layer's observations, and its finals.
        self._discarded = False
        self._entry: list[object] = []  # The leaves of the entry that the layer beneath gave.
        self._earlier: list[Tensor] = []  # The finals of the last step that had any,
        self._copies: list[Tensor] = []  # and their values then.
        self._rewritten: Tensor | bool = False  # Whether those are a buffer that is kept fresh.

    @property
    def offered(self) -> bool:
        return self._pair is not None

    def clear(self) -> None:
        """A step begins."""
        self._pair, self._discarded = None, False

    def discard(self) -> None:
        """No layer's entry holds for this step."""
        self._pair, self._discarded = None, True

    def note_step(self, obs: object, info: object) -> None:
        """For each layer, innermost first."""
        if self._discarded or (final := _entry(info)) is None:
            return
        leaves = tree_leaves(final)
        if self._pair is None or not _same_objects(leaves, self._entry):
            self._pair, self._entry = (obs, final), leaves

    def note_reset(self, obs: object, final: object) -> None:
        """A wrapper has reset the core, whose step had given `final`."""
        self._pair, self._entry, self._discarded = (obs, final), [], False

    def put_into(self, obs: Any, restarted: Tensor) -> tuple[Any, Tensor]:
        """`obs` with the restarted envs' final observations, and the envs that have none."""
        by_address = {} if self._pair is None else _by_address(*self._pair)
        found = [by_address.get(_address(leaf)) for leaf in tree_leaves(obs)]
        finals = [final for final in found if final is not None]
        if len(finals) < len(found):
            return obs, restarted
        known, remaining = restarted & self._are_fresh(finals), iter(finals)
        final = tree_map(lambda leaf: next(remaining).reshape(leaf.shape), obs)
        return rows_from(known, final, obs), restarted & ~known

    def _are_fresh(self, finals: list[Tensor]) -> Tensor | bool:
        """Isaac Lab keeps one dict of extras, so an entry stays there until it is replaced."""
        replaced = not _same_objects(finals, self._earlier)
        if not replaced:
            for final, copy in zip(finals, self._copies, strict=True):
                changed = ~final.isclose(copy, 0, 0, equal_nan=True).all()
                self._rewritten = changed | self._rewritten
        self._earlier, self._copies = finals, [final.clone() for final in finals]
        return replaced or self._rewritten


def _entry(info: object) -> object:
    if not isinstance(info, Mapping):
        return None
    for key in ("final_obs", "final_observation"):
        if key in info:
            return info[key]
    # DirectMARLEnv has extras for each agent.
    by_agent = {
        agent: own["final_obs"]
        for agent, own in info.items()
        if isinstance(own, dict) and "final_obs" in own
    }
    return by_agent or None


def _by_address(obs: Any, final: Any) -> dict[object, Tensor]:
    """Each tensor of `final`, by where its counterpart in `obs` lies in memory."""
    if isinstance(obs, Mapping) and isinstance(final, Mapping):
        keys = set(obs.keys()) & set(final.keys())  # Iterating a TensorDict would give its rows.
        return {at: leaf for key in keys for at, leaf in _by_address(obs[key], final[key]).items()}
    if is_torch(obs) and isinstance(final, Mapping):  # rsl_rl 2's envs give only this group.
        final = final.get("policy")
    matches = is_torch(obs) and is_torch(final) and obs.shape == final.shape
    return {_address(obs): final} if matches else {}


def _address(leaf: Any) -> object:
    """The same for a tensor and for a reshaped view of it."""
    if not is_torch(leaf):
        return None
    return leaf.data_ptr(), leaf.numel(), leaf.is_contiguous() or leaf.stride()


def _same_objects(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def rows_from(mask: Tensor, chosen: Any, other: Any) -> Any:
    """Each env's row from `chosen` where `mask` holds, and otherwise from `other`."""

    def rows(ours: Tensor, theirs: Tensor) -> Tensor:
        return ours.where(mask.to(ours.device).view(-1, *[1] * (ours.ndim - 1)), theirs)

    return tree_map(rows, chosen, other)


def cloned(tree: Tree) -> Tree:
    """A TensorDict stays one, as rsl_rl's policies need."""
    clone = getattr(tree, "clone", None)
    copy: Tree = clone() if clone else tree_map(lambda x: x.clone() if is_torch(x) else x, tree)
    return copy
