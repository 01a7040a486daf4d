"""Images, histograms and the like as the plain bytes that `media/` stores.

| Kind                                 | Encoding                          |
|--------------------------------------|-----------------------------------|
| image, video, audio                  | PNG, GIF, WAV                     |
| histogram, hparams, custom_scalars   | JSON                              |
| tensor, pr_curve, mesh, embedding    | NumPy's .npz, of numbers only     |
| graph                                | TensorFlow's GraphDef protobuf    |

Pillow, which encodes the pictures, comes with both matplotlib and TensorBoard.
"""

import io
import json
import math
import wave
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rollbook.episodes.devices import is_torch, to_host
from rollbook.episodes.table import Array
from rollbook.errors import InputError, require

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

IMAGES_PER_ROW = 8
MAX_THRESHOLDS = 127  # TensorBoard's limit for a precision-recall curve.


class Encoded(NamedTuple):
    kind: str
    data: bytes
    metadata: Mapping[str, object] = {}


def numbers(values: ArrayLike, name: str) -> Array:
    """A NumPy, torch or JAX array, or a list of them, as a NumPy array."""
    try:
        if isinstance(values, list | tuple) and any(map(is_torch, values)):
            values = [to_host(each) for each in values]
        array = to_host(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers ({error})") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} must be an array of numbers, not of {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def as_json(kind: str, value: object) -> Encoded:
    return Encoded(kind, json.dumps(value).encode())


def as_arrays(
    kind: str, arrays: Mapping[str, Array], metadata: Mapping[str, object] = {}
) -> Encoded:
    file = io.BytesIO()
    np.savez(file, **arrays)  # type: ignore[arg-type]
    return Encoded(kind, file.getvalue(), metadata)


def read_arrays(data: bytes) -> dict[str, Array]:
    return dict(np.load(io.BytesIO(data), allow_pickle=False))


def histogram(values: ArrayLike, bins: str | int | ArrayLike, max_bins: int | None) -> Encoded:
    """Of the finite values. The metadata counts the others."""
    given = numbers(values, "values").astype(float).ravel()
    finite = given[np.isfinite(given)]
    if not len(finite):
        raise InputError("a histogram needs at least one finite value")
    if isinstance(bins, str) and bins == "tensorflow":
        bins = _tensorflow_edges()
    counts, edges = np.histogram(finite, bins)
    if max_bins and len(counts) > max_bins:
        starts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    used = np.flatnonzero(counts)
    first, last = (used[0], used[-1]) if len(used) else (0, len(counts) - 1)
    # TensorBoard knows a bucket by its right edge, so an empty one in front gives the left edge.
    buckets = edges[first : last + 2], np.append(0, counts[first : last + 1])
    figures = finite.min(), finite.max(), len(finite), finite.sum(), np.square(finite).sum()
    encoded = raw_histogram(figures, *buckets)
    return encoded._replace(metadata={"not_finite": len(given) - len(finite)})


def raw_histogram(figures: Sequence[ArrayLike], limits: ArrayLike, counts: ArrayLike) -> Encoded:
    """`figures` are the minimum, maximum, count, sum and sum of squares."""
    buckets = {
        "bucket_limit": numbers(limits, "bucket_limits").astype(float).ravel().tolist(),
        "bucket": numbers(counts, "bucket_counts").astype(float).ravel().tolist(),
    }
    if len(buckets["bucket_limit"]) != len(buckets["bucket"]):
        raise InputError("bucket_limits and bucket_counts must have the same length")
    named = zip(("min", "max", "num", "sum", "sum_squares"), figures, strict=True)
    totals = {name: float(numbers(value, name).item()) for name, value in named}
    return as_json("histogram", totals | buckets)


@cache
def _tensorflow_edges() -> Array:
    """SummaryWriter's default: from 1e-12 to 1e20 in each direction, each 10% above the last."""
    positive = np.cumprod([1e-12, *[1.1] * int(math.log(1e32, 1.1))])
    return np.concatenate([-positive[::-1], [0], positive])


def pixels(images: ArrayLike, dataformats: str, axes: str = "NHWC") -> Array:
    """As RGB or RGBA bytes along `axes`. Anything but uint8 is taken to run from 0 to 1."""
    array, layout = numbers(images, "an image"), dataformats.upper()
    if len(set(layout)) != len(layout) or not {"H", "W"} <= set(layout) <= set(axes):
        raise InputError(f"dataformats must have H and W, and only letters of {axes}: {layout!r}")
    if array.ndim != len(layout) or not array.size:
        raise InputError(f"an image of shape {array.shape} does not fit dataformats={layout!r}")
    shape, missing = array.shape, [axis for axis in axes if axis not in layout]
    array = array.reshape(*shape, *[1] * len(missing))
    array = array.transpose([[*layout, *missing].index(axis) for axis in axes])
    if array.shape[-1] > 4:
        raise InputError(
            f"an image of shape {shape} has {array.shape[-1]} channels under "
            f"dataformats={layout!r}; give the order of its axes, such as dataformats='HWC'"
        )
    if array.dtype != np.uint8:
        array = (np.nan_to_num(array.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)
    grey = {1: [0, 0, 0], 2: [0, 0, 0, 1]}.get(array.shape[-1])
    return array[..., grey] if grey else array


def tiled(images: Array, columns: int, rows: int | None = None) -> "Image":
    """[N, H, W, C] images as one, row by row."""
    from PIL import Image

    count, height, width, channels = images.shape
    rows = rows or math.ceil(count / columns)
    cells = np.zeros((rows * columns, height, width, channels), np.uint8)
    cells[:count] = images
    grid = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return Image.fromarray(grid.reshape(rows * height, columns * width, channels))


def picture(images: ArrayLike, dataformats: str) -> "Image":
    batch = pixels(images, dataformats)
    return tiled(batch, min(len(batch), IMAGES_PER_ROW))


def png(image: "Image") -> Encoded:
    file = io.BytesIO()
    image.save(file, "PNG")
    return Encoded("image", file.getvalue(), _size_of(image))


def _size_of(image: "Image") -> dict[str, object]:
    return {"height": image.height, "width": image.width, "channels": len(image.getbands())}


def with_boxes(
    image: "Image", boxes: ArrayLike, labels: Sequence[str] | str | None, rescale: float
) -> "Image":
    """Each box is (left, top, right, bottom), in pixels."""
    from PIL import Image, ImageDraw

    corners = numbers(boxes, "box_tensor")
    if corners.size and (corners.ndim != 2 or corners.shape[1] < 4):
        raise InputError(f"box_tensor must have shape [boxes, 4], not {corners.shape}")
    names = [labels] if isinstance(labels, str) else list(() if labels is None else labels)
    draw = ImageDraw.Draw(image)
    for index, (left, top, right, bottom, *_) in enumerate(corners.tolist()):
        outline = [(left, top), (left, bottom), (right, bottom), (right, top), (left, top)]
        draw.line(outline, fill="red", width=2)
        if len(names) == len(corners):
            text, corner = str(names[index]), (left, bottom - draw.textbbox((0, 0), "Ag")[3])
            draw.rectangle(draw.textbbox(corner, text), fill="red")
            draw.text(corner, text, fill="black")
    size = int(image.width * rescale), int(image.height * rescale)
    return image.resize(size, Image.Resampling.LANCZOS)


def rendered(figure: "Figure", close: bool) -> Array:
    """A matplotlib figure as [H, W, 3] bytes."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    own = figure.canvas
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    image = np.array(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]
    figure.set_canvas(own)
    if close:
        pyplot.close(figure)
    return image


def gif(videos: ArrayLike, fps: float, dataformats: str) -> Encoded:
    """A batch of videos plays side by side."""
    if not fps > 0:
        raise InputError(f"fps must be above 0, not {fps!r}")
    frames = pixels(videos, dataformats, "TNHWC")[..., :3]
    first, *rest = (tiled(frame, math.ceil(math.sqrt(len(frame)))) for frame in frames)
    file = io.BytesIO()
    # Browsers play frames of under 20 ms at 100 ms.
    first.save(file, "GIF", save_all=True, append_images=rest, duration=max(20, 1000 / fps), loop=0)
    return Encoded("video", file.getvalue(), _size_of(first) | {"fps": float(fps)})


def wav(sound: ArrayLike, sample_rate: int) -> Encoded:
    """Amplitudes are clipped to the range from -1 to 1."""
    samples = np.atleast_1d(numbers(sound, "snd_tensor").squeeze())
    if samples.ndim > 2 or samples.shape[1:] not in ((), (2,)):
        raise InputError(f"snd_tensor must have shape [length] or [length, 2], not {samples.shape}")
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples.ndim, 2, int(sample_rate), len(samples), "NONE", ""))
        writer.writeframes((np.nan_to_num(samples).clip(-1, 1) * 32767.0).astype("<i2").tobytes())
    metadata = {"sample_rate": int(sample_rate), "channels": samples.ndim, "frames": len(samples)}
    return Encoded("audio", file.getvalue(), metadata)


def pr_curve(
    labels: ArrayLike, predictions: ArrayLike, num_thresholds: int, weights: ArrayLike | None
) -> Encoded:
    count = min(num_thresholds, MAX_THRESHOLDS)
    truth, scores = numbers(labels, "labels").astype(float), numbers(predictions, "predictions")
    if truth.shape != scores.shape:
        raise InputError(f"labels have shape {truth.shape}, but predictions have {scores.shape}")
    weight = 1.0 if weights is None else numbers(weights, "weights")
    levels = np.floor(scores * (count - 1))

    def from_each_threshold_up(share: Array) -> Array:
        at_level, _ = np.histogram(levels, count, (0, count - 1), weights=share * weight)
        return at_level[::-1].cumsum()[::-1]

    tp, fp = from_each_threshold_up(truth), from_each_threshold_up(1 - truth)
    precision, recall = tp / np.maximum(tp + fp, 1e-7), tp / max(tp[0], 1e-7)
    return raw_pr_curve([tp, fp, fp[0] - fp, tp[0] - tp, precision, recall], count)


def raw_pr_curve(rows: Sequence[ArrayLike], num_thresholds: int) -> Encoded:
    """`rows` are the true and false positives, true and false negatives, precision and recall."""
    arrays = [numbers(row, "each row of a curve") for row in rows]
    if len({each.shape for each in arrays}) > 1 or arrays[0].ndim != 1:
        raise InputError("the counts, precision and recall must be lists of the same length")
    thresholds = min(int(num_thresholds), MAX_THRESHOLDS)
    return as_arrays("pr_curve", {"curve": np.stack(arrays)}, {"num_thresholds": thresholds})


def mesh(parts: Mapping[str, ArrayLike | None], config: Mapping[str, object] | None) -> Encoded:
    arrays = {name: numbers(part, name) for name, part in parts.items() if part is not None}
    for name, array in arrays.items():
        if array.ndim != 3:
            raise InputError(f"{name} must have shape [batch, count, 3], not {array.shape}")
    return as_arrays("mesh", arrays, {"config": config or {}})


def embedding(
    vectors: ArrayLike,
    labels: Sequence[object] | None,
    images: ArrayLike | None,
    header: Sequence[str] | None,
) -> Encoded:
    """The labels become rows of text, and the images one square sprite."""
    arrays = {"vectors": numbers(vectors, "mat")}
    if arrays["vectors"].ndim != 2:
        raise InputError(f"mat must have shape [points, features], not {arrays['vectors'].shape}")
    count, metadata = len(arrays["vectors"]), dict[str, object]()
    if labels is not None:
        items: list[Any] = labels.tolist() if hasattr(labels, "tolist") else list(labels)
        rows = [list(map(str, item)) if header else [str(item)] for item in items]
        if len(rows) != count or any(len(row) != len(header or row) for row in rows):
            raise InputError(f"metadata must have {count} rows, as wide as any metadata_header")
        metadata |= {"labels": rows, "header": list(map(str, header or ()))}
    if images is not None:
        batch, side = pixels(images, "NCHW"), math.ceil(math.sqrt(count))
        if len(batch) != count:
            raise InputError(f"label_img has {len(batch)} images for {count} points")
        arrays["sprite"] = np.frombuffer(png(tiled(batch, side, side)).data, np.uint8)
        metadata["image_size"] = [batch.shape[2], batch.shape[1]]
    return as_arrays("embedding", arrays, metadata)


def onnx_graph(path: str) -> Encoded:
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    source, graph = require("onnx", "onnx").load(path).graph, GraphDef()
    for value in [*source.input, *source.initializer]:
        graph.node.add(name=value.name, op="Variable")
    for node in source.node:
        for output in node.output:
            graph.node.add(name=output, op=node.op_type, input=node.input)
    return Encoded("graph", graph.SerializeToString())
