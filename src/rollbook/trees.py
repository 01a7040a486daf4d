"""Nested dicts and tuples of arrays, as Dict and Tuple spaces give them."""

from collections.abc import Callable, Mapping
from typing import Any


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to matching leaves. Lists are leaves, and None stays None."""
    if tree is None:
        return None
    if isinstance(tree, Mapping):
        keys = list(tree.keys())  # Iterating a TensorDict would give its rows.
        return {key: tree_map(function, tree[key], *(o[key] for o in others)) for key in keys}
    if isinstance(tree, tuple):
        items = [tree_map(function, *leaves) for leaves in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return function(tree, *others)


def tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(leaves.append, tree)
    return leaves
