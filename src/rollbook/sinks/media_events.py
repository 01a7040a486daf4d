"""Rows of `media/` in the forms that TensorBoard's plugins read."""

import json
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata

from rollbook.episodes.table import Array
from rollbook.sinks.events import as_records, new_event_file, opening_event
from rollbook.sinks.media import read_arrays
from rollbook.sinks.update import Media

EMBEDDINGS = "rollbook-embeddings"
Values = list[Summary.Value]


class MediaEvents:
    """Most rows become events. Hyperparameters and embeddings need folders of their own."""

    def __init__(self, folder: Callable[[], Path], started: float):
        self._folder, self._started = folder, started
        self._last_steps: dict[tuple[str, str], int] = {}
        self._sessions: dict[str, int] = {}
        self._embeddings = 0

    def __call__(self, row: Media) -> list[bytes]:
        # A second value at one step would hide the first, so it moves on by a step.
        key = row.kind, row.tag
        self._last_steps[key] = step = max(row.step, self._last_steps.get(key, -1) + 1)
        row = row._replace(step=step, time=self._started + row.time)
        try:
            return self._events(row)
        except (TypeError, ValueError, KeyError) as error:  # One row must not end every curve.
            warnings.warn(f"TensorBoard cannot show {row.tag!r}: {error}", stacklevel=1)
            return []

    def _events(self, row: Media) -> list[bytes]:
        if row.kind in _SUMMARIES:
            return [_event(row, _SUMMARIES[row.kind](row))]
        if row.kind == "graph":
            return [Event(wall_time=row.time, graph_def=row.data).SerializeToString()]
        if row.kind == "hparams":
            self._write_session(row)
        elif row.kind == "embedding":
            self._write_embedding(row)
        return []

    def _write_session(self, row: Media) -> None:
        """TensorBoard's table has one row for each folder."""
        name = re.sub(r"[^\w=,+-]", "_", row.tag)[:60] or "hparams"
        self._sessions[name] = count = self._sessions.get(name, 0) + 1
        events = [_event(row, [value]) for value in _hparams(row)]
        self._write_events(name if count == 1 else f"{name}.{count}", events)

    def _write_events(self, name: str, events: list[bytes]) -> None:
        with new_event_file(self._folder() / name) as file:
            file.write(as_records([opening_event(self._started), *events]))

    def _write_embedding(self, row: Media) -> None:
        from google.protobuf import text_format
        from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

        if not self._embeddings:  # TensorBoard looks only into folders that have events.
            self._write_events(EMBEDDINGS, [])
        self._embeddings += 1
        folder, stem = self._folder() / EMBEDDINGS, f"{self._embeddings:05}"
        arrays, metadata, config = (
            read_arrays(row.data),
            json.loads(row.metadata),
            ProjectorConfig(),
        )
        info = config.embeddings.add(
            tensor_name=f"{row.tag}:{row.step:05}", tensor_path=f"{stem}-tensors.tsv"
        )
        np.savetxt(folder / info.tensor_path, arrays["vectors"], "%.9g", "\t")
        if "labels" in metadata:
            info.metadata_path = f"{stem}-metadata.tsv"
            # The projector takes the first line for a header only where there are several columns.
            lines = [metadata["header"]] * (len(metadata["header"]) > 1) + metadata["labels"]
            cells = ([re.sub(r"[\t\r\n]", " ", cell) for cell in line] for line in lines)
            text = "".join("\t".join(line) + "\n" for line in cells)
            (folder / info.metadata_path).write_bytes(text.encode(errors="replace"))
        if "sprite" in arrays:
            info.sprite.image_path = f"{stem}-sprite.png"
            info.sprite.single_image_dim.extend(metadata["image_size"])
            (folder / info.sprite.image_path).write_bytes(arrays["sprite"].tobytes())
        with (folder / "projector_config.pbtxt").open("a", encoding="utf-8") as file:
            file.write(text_format.MessageToString(config))


def _event(row: Media, values: Values) -> bytes:
    event = Event(step=row.step, wall_time=row.time, summary=Summary(value=values))
    return bytes(event.SerializeToString())


def _tensor_value(tag: str, array: Array, metadata: SummaryMetadata) -> Summary.Value:
    from tensorboard.util.tensor_util import make_tensor_proto

    return Summary.Value(tag=tag, tensor=make_tensor_proto(array), metadata=metadata)


def _for_plugin(name: str, content: bytes = b"") -> SummaryMetadata:
    return SummaryMetadata(plugin_data={"plugin_name": name, "content": content})


def _image(row: Media) -> Values:
    size = json.loads(row.metadata)
    image = Summary.Image(
        height=size["height"],
        width=size["width"],
        colorspace=size["channels"],
        encoded_image_string=row.data,
    )
    return [Summary.Value(tag=row.tag, image=image)]


def _audio(row: Media) -> Values:
    form = json.loads(row.metadata)
    audio = Summary.Audio(
        sample_rate=form["sample_rate"],
        num_channels=form["channels"],
        length_frames=form["frames"],
        encoded_audio_string=row.data,
        content_type="audio/wav",
    )
    return [Summary.Value(tag=row.tag, audio=audio)]


def _histogram(row: Media) -> Values:
    return [Summary.Value(tag=row.tag, histo=HistogramProto(**json.loads(row.data)))]


def _tensor(row: Media) -> Values:
    return [_tensor_value(row.tag, read_arrays(row.data)["tensor"], _for_plugin("tensor"))]


def _pr_curve(row: Media) -> Values:
    from tensorboard.plugins.pr_curve.plugin_data_pb2 import PrCurvePluginData

    plugin = _for_plugin(
        "pr_curves", PrCurvePluginData(**json.loads(row.metadata)).SerializeToString()
    )
    return [_tensor_value(row.tag, read_arrays(row.data)["curve"].astype(np.float32), plugin)]


def _mesh(row: Media) -> Values:
    from tensorboard.plugins.mesh import metadata
    from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData as Part

    codes = {"vertices": Part.VERTEX, "faces": Part.FACE, "colors": Part.COLOR}
    parts = {codes[name]: array for name, array in read_arrays(row.data).items()}
    present = metadata.get_components_bitmask(list(parts))
    config = json.dumps(json.loads(row.metadata)["config"], sort_keys=True)
    return [
        _tensor_value(
            metadata.get_instance_name(row.tag, code),
            array.astype(np.float32),
            metadata.create_summary_metadata(
                row.tag, None, code, present, array.shape, json_config=config
            ),
        )
        for code, array in parts.items()
    ]


def _custom_scalars(row: Media) -> Values:
    from tensorboard.plugins.custom_scalar import layout_pb2

    layout = layout_pb2.Layout()
    for name, charts in json.loads(row.data).items():
        category = layout.category.add(title=name)
        for title, (style, tags) in charts.items():
            chart = category.chart.add(title=title)
            if style == "Margin":
                chart.margin.series.add(value=tags[0], lower=tags[1], upper=tags[2])
            else:
                chart.multiline.tag.extend(tags)
    tensor = {"dtype": "DT_STRING", "string_val": [layout.SerializeToString()], "tensor_shape": {}}
    plugin = _for_plugin("custom_scalars")
    return [Summary.Value(tag="custom_scalars__config__", tensor=tensor, metadata=plugin)]


def _hparams(row: Media) -> Values:
    from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

    session = json.loads(row.data)
    experiment, start = api_pb2.Experiment(), plugin_data_pb2.SessionStartInfo()
    for name, value in session["hparams"].items():
        info = experiment.hparam_infos.add(name=name)
        if isinstance(value, str):
            info.type, start.hparams[name].string_value = api_pb2.DATA_TYPE_STRING, value
        else:
            info.type, start.hparams[name].number_value = api_pb2.DATA_TYPE_FLOAT64, value
        for choice in session["domains"].get(name, ()):
            info.domain_discrete.append(choice if isinstance(choice, str) else float(choice))
    for tag in session["metrics"]:
        experiment.metric_infos.add().name.tag = tag
    parts = {
        metadata.EXPERIMENT_TAG: {"experiment": experiment},
        metadata.SESSION_START_INFO_TAG: {"session_start_info": start},
        metadata.SESSION_END_INFO_TAG: {"session_end_info": {"status": api_pb2.STATUS_SUCCESS}},
    }
    described = [
        Summary.Value(
            tag=tag,
            metadata=metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**part)),
        )
        for tag, part in parts.items()
    ]
    metrics = session["metrics"].items()
    return described + [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics]


_SUMMARIES: Mapping[str, Callable[[Media], Values]] = {
    "image": _image,
    "video": _image,
    "audio": _audio,
    "histogram": _histogram,
    "tensor": _tensor,
    "pr_curve": _pr_curve,
    "mesh": _mesh,
    "custom_scalars": _custom_scalars,
}
