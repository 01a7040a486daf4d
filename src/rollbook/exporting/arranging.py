"""The primitives that reshape, slice, join and index arrays, as ONNX operations."""

from typing import Any

import numpy as np

from rollbook.exporting.calls import Call, Rule, only_if
from rollbook.exporting.graph import Node, apply, cast, constant, is_dynamic, transposed

END = np.iinfo(np.int64).max


def _reshape(call: Call, x: Node) -> Node:
    shape = call.result.shape
    if order := call.params["dimensions"]:
        x = transposed(x, order)
    if sum(map(is_dynamic, shape)) > 1:
        return apply("Reshape", x, call.lengths(shape))
    return apply("Reshape", x, [-1 if is_dynamic(n) else n for n in shape])


def _broadcast(call: Call, x: Node) -> Node:
    shape, before = call.result.shape, call.given[0].shape
    if new := sorted(set(range(len(shape))) - set(call.params["broadcast_dimensions"])):
        x = apply("Unsqueeze", x, new)
    if [n for n in shape if n != 1] == [n for n in before if n != 1]:
        return x
    return apply("Expand", x, call.lengths(shape))


def _iota(call: Call) -> Node:
    shape, axis = call.result.shape, call.params["dimension"]
    stop = apply("Squeeze", call.lengths([shape[axis]]))
    counts = apply("Range", constant(0, np.int64), stop, constant(1, np.int64))
    counts = apply("Reshape", counts, [-1] + [1] * (len(shape) - axis - 1))
    return apply("Expand", cast(counts, call.result.dtype), call.lengths(shape))


def _sliced(x: Node, starts: Any, stops: Any, steps: Any = None) -> Node:
    stops = [END if is_dynamic(stop) else stop for stop in stops]
    return apply("Slice", x, starts, stops, range(len(starts)), steps or [1] * len(starts))


def _slice(call: Call, x: Node) -> Node:
    return _sliced(x, *(call.params[k] for k in ("start_indices", "limit_indices", "strides")))


def _dynamic_slice(call: Call, x: Node, *starts: Node) -> Node:
    only_if(all(each.value is not None for each in starts), "at a computed position")
    sizes = np.array(call.result.shape)
    first = np.clip([each.value for each in starts], 0, call.given[0].shape - sizes)
    return _sliced(x, first, first + sizes)


def _split(call: Call, x: Node) -> list[Node]:
    stops, axis = np.cumsum(call.params["sizes"]), call.params["axis"]
    return [apply("Slice", x, [a], [b], [axis]) for a, b in zip([0, *stops], stops, strict=False)]


def _stack(call: Call, *parts: Node) -> Node:
    axis = call.params["axis"]
    return apply("Concat", *(apply("Unsqueeze", x, [axis]) for x in parts), axis=axis)


def _unstack(call: Call, x: Node) -> list[Node]:
    axis = call.params["axis"]
    count = call.given[0].shape[axis]
    return [apply("Gather", x, constant(n, np.int64), axis=axis) for n in range(count)]


def _reverse(call: Call, x: Node) -> Node:
    count = len(axes := call.params["dimensions"])
    return apply("Slice", x, [-1] * count, [-END] * count, axes, [-1] * count)


def _pad(call: Call, x: Node, value: Node) -> Node:
    before, after, between = zip(*call.params["padding_config"], strict=True)
    only_if(not any(between), "between elements")
    return apply("Pad", x, before + after, value)


def _gather(call: Call, x: Node, indices: Node) -> Node:
    """Whole slices along one axis, as in `x[:, indices]` and an embedding's `table[indices]`."""
    numbers, (source, where) = call.params["dimension_numbers"], call.given
    axis, rank = numbers.start_index_map[0], len(where.shape) - 1
    slices = tuple(1 if n == axis else length for n, length in enumerate(source.shape))
    offsets = tuple(n for n in range(len(call.result.shape)) if not axis <= n < axis + rank)
    found = numbers.start_index_map, numbers.collapsed_slice_dims, numbers.offset_dims
    only_if(
        found == ((axis,), (axis,), offsets) and call.params["slice_sizes"] == slices,
        "other than of whole slices along one axis",
    )
    indices = cast(apply("Squeeze", indices, [-1]), np.int64)
    ends = (constant(end, np.int64) for end in (0, source.shape[axis] - 1))
    return apply("Gather", x, apply("Clip", indices, *ends), axis=axis)


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda call, *parts: apply("Concat", *parts, axis=call.params["dimension"]),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda call, x: apply("Squeeze", x, call.params["dimensions"]),
    "stack": _stack,
    "tile": lambda call, x: apply("Tile", x, call.params["reps"]),
    "transpose": lambda call, x: transposed(x, call.params["permutation"]),
    "unstack": _unstack,
}
