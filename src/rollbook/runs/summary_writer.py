"""The methods of TensorBoard's `SummaryWriter`, so that a run can take its place.

They have torch's signatures, and also take tensorboardX's keywords. Each encodes its arrays at
once, in the caller's thread, since the caller may overwrite them.
"""

import json
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, cast

from numpy.typing import ArrayLike

from rollbook.digests import stored_value
from rollbook.episodes.columns import encodable
from rollbook.errors import InputError
from rollbook.masking import masked, masked_text, secrets_in
from rollbook.runs.folder import PathLike
from rollbook.runs.manifest import plain_config
from rollbook.runs.read import read
from rollbook.sinks import media

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Step = int | None
Time = float | None


class SummaryWriterMethods(ABC):
    """The base class of `Run`. Rows get the run's own step and time, as with `add_scalar`."""

    _secrets: frozenset[str]  # Those of the run's config and command line.

    @property
    @abstractmethod
    def path(self) -> Path:
        """The run's folder."""

    @abstractmethod
    def add_scalar(self, tag: str, scalar_value: SupportsFloat, global_step: Step = None) -> None:
        """Record one number."""

    @abstractmethod
    def flush(self) -> object:
        """Sync everything so far to the disk."""

    @abstractmethod
    def _add_media(
        self, tag: str, kind: str, data: bytes, metadata: str, global_step: Step
    ) -> None:
        """Record one row of `media/`."""

    def _add(self, tag: str, encoded: media.Encoded, global_step: Step = None) -> None:
        metadata = json.dumps(encoded.metadata)
        self._add_media(encodable(tag), encoded.kind, encoded.data, metadata, global_step)

    def get_logdir(self) -> str:
        """The run's folder, where a script may keep files of its own."""
        return str(self.path)

    log_dir = logdir = property(get_logdir)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, SupportsFloat],
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        """Record each number under `main_tag/KEY`."""
        for key, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{key}", value, global_step)

    def export_scalars_to_json(self, path: PathLike) -> None:
        """Write every logged number as `{tag: [[Unix time, step, value], ...]}`."""
        self.flush()
        data, series = read(self.path), dict[str, list[list[float]]]()
        for row in data.table("scalars").to_pylist():
            point = [data.manifest["started"] + row["time"], row["step"], row["value"]]
            series.setdefault(row["tag"], []).append(point)
        Path(path).write_text(json.dumps(series), encoding="utf-8")

    def add_hparams(
        self,
        hparam_dict: Mapping[str, object],
        metric_dict: Mapping[str, SupportsFloat],
        hparam_domain_discrete: Mapping[str, Sequence[object]] | None = None,
        run_name: str | None = None,
        global_step: Step = None,
        *,
        name: str | None = None,
    ) -> None:
        """Record one row of TensorBoard's HParams table, with any secrets masked.

        The metrics are recorded as scalars too.
        """
        if isinstance(hparam_domain_discrete, str):  # tensorboardX has the name in third place.
            name, hparam_domain_discrete = hparam_domain_discrete, None
        if not (isinstance(hparam_dict, Mapping) and isinstance(metric_dict, Mapping)):
            raise InputError("add_hparams takes a dict of hyperparameters and a dict of metrics")
        for tag, value in metric_dict.items():
            self.add_scalar(tag, value, global_step)  # It refuses what is no number.
        session = {
            "hparams": _stored_hparams(hparam_dict),
            "metrics": {tag: float(value) for tag, value in _plain(metric_dict).items()},
            "domains": {
                key: [each for value in values for each in _stored_hparams({key: value}).values()]
                for key, values in (hparam_domain_discrete or {}).items()
            },
        }
        # A name is often made of the settings, secrets included.
        known = self._secrets | secrets_in(plain_config(hparam_dict))
        tag, session = masked_text(run_name or name or "hparams", known), masked(session, known)
        self._add(tag, media.as_json("hparams", session), global_step)

    def add_histogram(
        self,
        tag: str,
        values: ArrayLike,
        global_step: Step = None,
        bins: str | int | ArrayLike = "tensorflow",
        walltime: Time = None,
        max_bins: int | None = None,
    ) -> None:
        """Record a histogram of the finite values. `bins` may be anything that NumPy takes."""
        self._add(tag, media.histogram(values, bins, max_bins), global_step)

    def add_histogram_raw(
        self,
        tag: str,
        min: float,
        max: float,
        num: int,
        sum: float,
        sum_squares: float,
        bucket_limits: ArrayLike,
        bucket_counts: ArrayLike,
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        """Record a histogram from the right edge and the count of each bucket."""
        figures = min, max, num, sum, sum_squares
        self._add(tag, media.raw_histogram(figures, bucket_limits, bucket_counts), global_step)

    def add_image(
        self,
        tag: str,
        img_tensor: ArrayLike,
        global_step: Step = None,
        walltime: Time = None,
        dataformats: str = "CHW",
    ) -> None:
        """Record an image of uint8, or of numbers from 0 to 1."""
        self._add(tag, media.png(media.picture(img_tensor, dataformats)), global_step)

    def add_images(
        self,
        tag: str,
        img_tensor: ArrayLike,
        global_step: Step = None,
        walltime: Time = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Record a batch of images as one grid."""
        if isinstance(img_tensor, list) and "N" not in dataformats.upper():  # As in tensorboardX.
            dataformats = f"N{dataformats}"
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: ArrayLike,
        box_tensor: ArrayLike,
        global_step: Step = None,
        walltime: Time = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Sequence[str] | str | None = None,
    ) -> None:
        """Record an image with boxes drawn on it, each given as (left, top, right, bottom)."""
        image = media.with_boxes(
            media.picture(img_tensor, dataformats), box_tensor, labels, rescale
        )
        self._add(tag, media.png(image), global_step)

    def add_figure(
        self,
        tag: str,
        figure: "Figure | list[Figure]",
        global_step: Step = None,
        close: bool = True,
        walltime: Time = None,
    ) -> None:
        """Record a matplotlib figure, or a list of figures of one size, as an image."""
        figures = figure if isinstance(figure, list) else [figure]
        images = [media.rendered(each, close) for each in figures]
        self.add_image(tag, images, global_step, walltime, "NHWC")

    def add_video(
        self,
        tag: str,
        vid_tensor: ArrayLike,
        global_step: Step = None,
        fps: float = 4,
        walltime: Time = None,
        dataformats: str = "NTCHW",
    ) -> None:
        """Record a batch of videos as one animated GIF."""
        self._add(tag, media.gif(vid_tensor, fps, dataformats), global_step)

    def add_audio(
        self,
        tag: str,
        snd_tensor: ArrayLike,
        global_step: Step = None,
        sample_rate: int = 44100,
        walltime: Time = None,
    ) -> None:
        """Record a sound with amplitudes from -1 to 1."""
        self._add(tag, media.wav(snd_tensor, sample_rate), global_step)

    def add_pr_curve(
        self,
        tag: str,
        labels: ArrayLike,
        predictions: ArrayLike,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: ArrayLike | None = None,
        walltime: Time = None,
    ) -> None:
        """Record the precision-recall curve of probabilities against true labels."""
        self._add(tag, media.pr_curve(labels, predictions, num_thresholds, weights), global_step)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: ArrayLike,
        false_positive_counts: ArrayLike,
        true_negative_counts: ArrayLike,
        false_negative_counts: ArrayLike,
        precision: ArrayLike,
        recall: ArrayLike,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: ArrayLike | None = None,
        walltime: Time = None,
    ) -> None:
        """Record a precision-recall curve from its figures at each threshold."""
        positives = true_positive_counts, false_positive_counts
        rows = *positives, true_negative_counts, false_negative_counts, precision, recall
        self._add(tag, media.raw_pr_curve(rows, num_thresholds), global_step)

    def add_mesh(
        self,
        tag: str,
        vertices: ArrayLike,
        colors: ArrayLike | None = None,
        faces: ArrayLike | None = None,
        config_dict: Mapping[str, object] | None = None,
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        """Record meshes or point clouds, from arrays of shape [batch, count, 3]."""
        parts = {"vertices": vertices, "faces": faces, "colors": colors}
        self._add(tag, media.mesh(parts, config_dict), global_step)

    def add_tensor(
        self, tag: str, tensor: ArrayLike, global_step: Step = None, walltime: Time = None
    ) -> None:
        """Record an array as it is."""
        arrays = {"tensor": media.numbers(tensor, "tensor")}
        self._add(tag, media.as_arrays("tensor", arrays), global_step)

    def add_embedding(
        self,
        mat: ArrayLike,
        metadata: Sequence[object] | None = None,
        label_img: ArrayLike | None = None,
        global_step: Step = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """Record points for TensorBoard's projector, with a label and an image for each."""
        self._add(tag, media.embedding(mat, metadata, label_img, metadata_header), global_step)

    def add_graph(
        self,
        model: object,
        input_to_model: object = None,
        verbose: bool = False,
        use_strict_trace: bool = True,
    ) -> None:
        """Trace a torch model on an input, and record its graph."""
        if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
            raise InputError(f"add_graph takes a torch.nn.Module, not a {type(model).__name__}")
        from torch.utils.tensorboard._pytorch_graph import graph

        definition, _ = graph(model, input_to_model, verbose, use_strict_trace)
        self._add("graph", media.Encoded("graph", definition.SerializeToString()))

    def add_onnx_graph(
        self, prototxt: PathLike | None = None, *, onnx_model_file: PathLike | None = None
    ) -> None:
        """Record the graph of an ONNX file."""
        self._add("graph", media.onnx_graph(str(prototxt or onnx_model_file)))

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        """Lay out charts, given as `{category: {title: ["Multiline" or "Margin", tags]}}`."""
        plain: dict[str, dict[str, tuple[str, list[str]]]] = {}
        for category, charts in layout.items():
            for title, (style, tags) in charts.items():
                if style == "Margin" and len(tags) != 3:
                    raise InputError("a margin chart takes three tags: value, lower and upper")
                chart = str(style), list(map(encodable, tags))
                plain.setdefault(encodable(category), {})[encodable(title)] = chart
        self._add("custom_scalars", media.as_json("custom_scalars", plain))

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Draw several tags in one chart."""
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Draw the first of three tags with a band between the other two."""
        self.add_custom_scalars({category: {title: ["Margin", tags]}})


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """With arrays of one number as numbers, and without None, which TensorBoard cannot show."""
    return {
        encodable(key): value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
        for key, value in values.items()
        if value is not None
    }


def _stored_hparams(hparams: Mapping[str, object]) -> dict[str, float | str]:
    """Masked, as the numbers and text that TensorBoard takes."""
    stored = cast(dict[str, object], stored_value(_plain(hparams)))
    return {
        key: value if isinstance(value, int | float) else encodable(value)
        for key, value in stored.items()
    }
