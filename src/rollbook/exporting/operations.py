"""JAX's primitives as ONNX operations."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollbook.exporting.graph import BATCH, Node, apply, cast, constant, is_dynamic, transposed

END = np.iinfo(np.int64).max


class Call(NamedTuple):
    """One use of a primitive."""

    params: dict[str, Any]
    given: list[Any]  # The shape and dtype of each operand.
    result: Any  # Those of its first result.
    batch: Node  # The batch's size when the file is run.

    def number(self, value: float) -> Node:
        return constant(value, self.result.dtype)

    def lengths(self, shape: Sequence[int]) -> Node:
        """A shape in which the traced batch size gives way to the real one."""
        parts = [
            apply("Mul", self.batch, [n // BATCH]) if is_dynamic(n) else constant([n], np.int64)
            for n in shape
        ]
        return apply("Concat", *parts, axis=0)


class UnsupportedError(Exception):
    """The primitive has a rule, but not for this use, which the message names."""


def _only_if(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def _plain(op: str, **attributes: Any) -> Callable[..., Node]:
    return lambda call, *operands: apply(op, *operands, **attributes)


def _logical(op: str) -> Callable[..., Node]:
    def rule(call: Call, *operands: Node) -> Node:
        _only_if(call.result.dtype == bool, "on integers")
        return apply(op, *operands)

    return rule


def _unless_neutral(op: str, neutral: float, call: Call, x: Node, y: Node) -> Node:
    for kept, other, like in ((x, y, call.given[0]), (y, x, call.given[1])):
        if other.is_all(neutral) and like.shape == call.result.shape:
            return kept
    return apply(op, x, y)


def _multiply(call: Call, x: Node, y: Node) -> Node:
    test = y.inputs[0] if y.op == "Cast" else y
    if test.op == "Greater" and test.inputs[0] is x and test.inputs[1].is_all(0):
        return apply("Relu", x)  # Runtimes fuse this with the layer before it.
    return _unless_neutral("Mul", 1, call, x, y)


def _select(call: Call, which: Node, *cases: Node) -> Node:
    _only_if(call.given[0].dtype == bool and len(cases) == 2, "among numbered cases")
    known = which
    while known.op in ("Expand", "Unsqueeze"):
        known = known.inputs[0]
    if known.is_all(True) or known.is_all(False):
        return cases[known.is_all(True)]
    if call.result.dtype == bool:  # onnxruntime's Where takes no booleans.
        return cast(apply("Where", which, *(cast(x, np.int32) for x in reversed(cases))), bool)
    return apply("Where", which, *reversed(cases))


def _round(call: Call, x: Node) -> Node:
    _only_if(call.params["rounding_method"].name == "TO_NEAREST_EVEN", "away from zero")
    return apply("Round", x)


def _reduce(op: str, call: Call, x: Node) -> Node:
    flags = call.result.dtype == bool
    x = cast(x, np.int32) if flags else x
    x = apply(op, x, call.params["axes"], keepdims=0, noop_with_empty_axes=1)
    return cast(x, bool) if flags else x


def _position(op: str, call: Call, x: Node) -> Node:
    return cast(apply(op, x, axis=call.params["axes"][0], keepdims=0), call.result.dtype)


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
    _only_if(all(each.value is not None for each in starts), "at a computed position")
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
    _only_if(not any(between), "between elements")
    return apply("Pad", x, before + after, value)


def _gather(call: Call, x: Node, indices: Node) -> Node:
    """Whole slices along one axis, as in `x[:, indices]` and an embedding's `table[indices]`."""
    numbers, (source, where) = call.params["dimension_numbers"], call.given
    axis, rank = numbers.start_index_map[0], len(where.shape) - 1
    slices = tuple(1 if n == axis else length for n, length in enumerate(source.shape))
    offsets = tuple(n for n in range(len(call.result.shape)) if not axis <= n < axis + rank)
    found = numbers.start_index_map, numbers.collapsed_slice_dims, numbers.offset_dims
    _only_if(
        found == ((axis,), (axis,), offsets) and call.params["slice_sizes"] == slices,
        "other than of whole slices along one axis",
    )
    indices = cast(apply("Squeeze", indices, [-1]), np.int64)
    ends = (constant(end, np.int64) for end in (0, source.shape[axis] - 1))
    return apply("Gather", x, apply("Clip", indices, *ends), axis=axis)


def _product(call: Call, x: Node, y: Node) -> Node:
    (x_summed, y_summed), (x_shared, y_shared) = call.params["dimension_numbers"]
    x_rank, y_rank = (len(each.shape) for each in call.given)
    x, y = (
        each if like.dtype == call.result.dtype else cast(each, call.result.dtype)
        for each, like in zip((x, y), call.given, strict=True)
    )
    if (*x_summed, *y_summed, *x_shared) == (x_rank - 1, 0) and y_rank <= 2:
        return apply("MatMul", x, y)
    left = list(string.ascii_lowercase[:x_rank])
    right = list(string.ascii_lowercase[x_rank : x_rank + y_rank])
    for here, there in zip((*x_summed, *x_shared), (*y_summed, *y_shared), strict=True):
        right[there] = left[here]
    kept = [left[n] for n in x_shared] + [c for c in left + right if (c in left) != (c in right)]
    return apply("Einsum", x, y, equation=f"{''.join(left)},{''.join(right)}->{''.join(kept)}")


def _convolution(call: Call, x: Node, weight: Node) -> Node:
    params = call.params
    _only_if({*params["lhs_dilation"], params["batch_group_count"]} == {1}, "that is transposed")
    x_order, weight_order, result_order = params["dimension_numbers"]
    convolved = apply(
        "Conv",
        transposed(x, x_order),
        transposed(weight, weight_order),
        strides=params["window_strides"],
        pads=_pads(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return transposed(convolved, np.argsort(result_order).tolist())


def _pooled(op: str, call: Call, x: Node, **attributes: Any) -> Node:
    params = call.params
    window, strides, padding = (
        params[name] for name in ("window_dimensions", "window_strides", "padding")
    )
    _only_if({*params["base_dilation"], *params["window_dilation"]} == {1}, "with dilation")
    axes = range(len(window))
    still = [n for n in axes if (window[n], strides[n], *padding[n]) == (1, 1, 0, 0)]
    _only_if(len(axes) > 2 and len(still) >= 2, "without axes for the batch and the channels")
    moving = [n for n in axes if n not in (still[0], still[-1])]
    order = [still[0], still[-1], *moving]
    pooled = apply(
        op,
        transposed(x, order),
        kernel_shape=[window[n] for n in moving],
        strides=[strides[n] for n in moving],
        pads=_pads([padding[n] for n in moving]),
        **attributes,
    )
    return transposed(pooled, np.argsort(order).tolist())


def _window_sum(call: Call, x: Node) -> Node:
    mean = _pooled("AveragePool", call, x, count_include_pad=1)
    return apply("Mul", mean, call.number(np.prod(call.params["window_dimensions"])))


def _pads(pairs: Sequence[tuple[int, int]]) -> list[int]:
    return [int(pair[side]) for side in (0, 1) for pair in pairs]


_NAMESAKES = "Abs Acos Asin Atan Ceil Cos Cosh Div Erf Exp Floor Log Max Min Neg Sign Sin Sinh Sqrt"
_RENAMED = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "logistic": "Sigmoid",
}
_REDUCTIONS = {"sum": "Sum", "max": "Max", "min": "Min", "prod": "Prod", "or": "Max", "and": "Min"}

RULES: dict[str, Callable[..., Node | list[Node]]] = {
    **{op.lower(): _plain(op) for op in (*_NAMESAKES.split(), "Pow", "Sub", "Tan", "Tanh")},
    **{name: _plain(op) for name, op in _RENAMED.items()},
    **{op.lower(): _logical(op) for op in ("And", "Not", "Or", "Xor")},
    **{f"reduce_{k}": functools.partial(_reduce, f"Reduce{op}") for k, op in _REDUCTIONS.items()},
    **dict.fromkeys(("copy", "name", "stop_gradient"), lambda call, x: x),
    "add": functools.partial(_unless_neutral, "Add", 0),
    "argmax": functools.partial(_position, "ArgMax"),
    "argmin": functools.partial(_position, "ArgMin"),
    "broadcast_in_dim": _broadcast,
    "clamp": lambda call, low, x, high: apply("Min", apply("Max", x, low), high),
    "concatenate": lambda call, *parts: apply("Concat", *parts, axis=call.params["dimension"]),
    "conv_general_dilated": _convolution,
    "convert_element_type": lambda call, x: cast(x, call.result.dtype),
    "cumsum": lambda call, x: apply(
        "CumSum", x, constant(call.params["axis"], np.int64), reverse=int(call.params["reverse"])
    ),
    "dot_general": _product,
    "dynamic_slice": _dynamic_slice,
    "erfc": lambda call, x: apply("Sub", call.number(1), apply("Erf", x)),
    "expm1": lambda call, x: apply("Sub", apply("Exp", x), call.number(1)),
    "gather": _gather,
    "integer_pow": lambda call, x: apply("Pow", x, call.number(call.params["y"])),
    "iota": _iota,
    "is_finite": lambda call, x: apply("Not", apply("Or", apply("IsInf", x), apply("IsNaN", x))),
    "log1p": lambda call, x: apply("Log", apply("Add", x, call.number(1))),
    "mul": _multiply,
    "ne": lambda call, x, y: apply("Not", apply("Equal", x, y)),
    "pad": _pad,
    "reduce_window_max": functools.partial(_pooled, "MaxPool"),
    "reduce_window_sum": _window_sum,
    "rem": _plain("Mod", fmod=1),
    "reshape": _reshape,
    "rev": _reverse,
    "round": _round,
    "rsqrt": lambda call, x: apply("Reciprocal", apply("Sqrt", x)),
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "square": lambda call, x: apply("Mul", x, x),
    "squeeze": lambda call, x: apply("Squeeze", x, call.params["dimensions"]),
    "stack": _stack,
    "tile": lambda call, x: apply("Tile", x, call.params["reps"]),
    "transpose": lambda call, x: transposed(x, call.params["permutation"]),
    "unstack": _unstack,
}
