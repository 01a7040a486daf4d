"""`Run` in the place of a SummaryWriter, read back with TensorBoard's own loaders."""

import inspect
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from running_examples import run_example, source
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util.tensor_util import make_ndarray
from toys import eventually, needs

import rollbook as rb


def shown(folder):
    """By tag, each event's step, plugin, plugin data and tensor, as the server gets them."""
    found = {}
    for file in sorted(Path(folder).rglob("*tfevents*")):
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                plugin, tensor = value.metadata.plugin_data, value.HasField("tensor")
                array = make_ndarray(value.tensor) if tensor else None
                if plugin.plugin_name == "images":
                    array = np.asarray(Image.open(io.BytesIO(array[2])))
                row = event.step, plugin.plugin_name, plugin.content, array
                found.setdefault(value.tag, []).append(row)
    return found


def log_everything(writer):
    import torch
    from matplotlib.figure import Figure

    rng = torch.Generator().manual_seed(0)
    images, values = torch.rand(11, 3, 6, 5, generator=rng), torch.randn(999, generator=rng)
    figure = Figure(figsize=(1, 1))
    figure.add_artist(figure.text(0.5, 0.5, "x"))
    writer.add_histogram("histogram", values.requires_grad_(), 1)
    values = values.detach()
    writer.add_histogram("auto", values.numpy(), global_step=2, bins="auto", max_bins=7)
    writer.add_histogram("constant", torch.zeros(3), 2)
    writer.add_histogram_raw("raw", 0, 2, 3, 4, 6, [1.0, 2.0], [1, 2], 3)
    writer.add_image("image", images[0], 4)
    writer.add_image("grey", (images[0, 0] * 255).byte(), 4, dataformats="HW")
    writer.add_image("bright", images[0].permute(1, 2, 0).numpy() * 3 - 1, 4, None, "HWC")
    writer.add_images("grid", images, 5)
    writer.add_image_with_boxes(
        "boxes", torch.ones(3, 9, 9), torch.tensor([[1, 2, 6, 7]]), 5, rescale=2
    )
    writer.add_figure("figure", figure, 6)
    writer.add_audio("audio", values.clamp(-1, 1), 7, sample_rate=8000)
    writer.add_pr_curve("pr", values > 0.5, (values + values.flip(0)).sigmoid(), 8, 11)
    writer.add_pr_curve_raw("pr_raw", *np.arange(18.0).reshape(6, 3), 9, num_thresholds=3)
    points, faces = images[0, :1, :, :3], torch.tensor([[[0, 1, 2]]])
    writer.add_mesh("mesh", points, (points * 255).int(), faces, {"camera": {"fov": 75}}, 10)
    writer.add_tensor("tensor", torch.arange(6).reshape(2, 3), 11)
    writer.add_custom_scalars({"a": {"b": ["Multiline", ["x", "y"]], "c": ["Margin", list("xyz")]}})
    writer.add_hparams(
        {"lr": 0.5, "net": "mlp"}, {"score": 3}, {"net": ["mlp", "cnn"]}, "trial", 12
    )
    writer.add_embedding(images[:, 0, 0], list("abcdefghijk"), images, 13)
    writer.add_graph(torch.nn.Linear(5, 2), images[0, 0])
    images.zero_()


@needs("torch")
def test_tensorboard_shows_what_it_shows_for_a_summary_writer_also_after_a_resume():
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
    from torch.utils.tensorboard import SummaryWriter

    for writer in (SummaryWriter("real"), rb.Run("run")):
        with writer:
            log_everything(writer)
    theirs = shown("real")
    del theirs["step1"]  # The timings that torch puts beside a graph, which are always empty.
    for _ in range(2):
        ours = shown("run/tensorboard")
        assert ours.keys() == theirs.keys()
        for tag, ((step, plugin, content, array),) in theirs.items():
            assert len(ours[tag]) == 1 + (tag == "score")
            read = HParamsPluginData.FromString if plugin == "hparams" else bytes
            assert (*ours[tag][0][:2], read(ours[tag][0][2])) == (step, plugin, read(content)), tag
            if array is not None and array.dtype.kind == "f":
                np.testing.assert_allclose(ours[tag][0][3], array, rtol=1e-6, err_msg=tag)
            elif plugin != "hparams":
                np.testing.assert_array_equal(ours[tag][0][3], array, err_msg=tag)
        graphs = [EventAccumulator(each).Reload().Graph() for each in ("real", "run/tensorboard")]
        assert [node.op for node in graphs[0].node] == [node.op for node in graphs[1].node]
        for name, load in {"tensors.tsv": np.loadtxt, "metadata.tsv": Path.read_text}.items():
            (real,), (derived,) = Path("real").rglob(name), Path("run").rglob(f"*{name}")
            assert load(derived) == pytest.approx(load(real))
        rb.Run("run", resume=True).close()


@pytest.mark.parametrize(
    "module",
    [
        pytest.param("torch.utils.tensorboard", marks=needs("torch")),
        pytest.param("tensorboardX", marks=needs("tensorboardX")),
    ],
)
def test_every_method_takes_the_real_writers_arguments(module):
    real = pytest.importorskip(module).SummaryWriter
    rare = {"add_openvino_graph", "use_metadata"}
    for name in {name for name in vars(real) if name[0] != "_"} - rare:
        ours, theirs = (inspect.signature(getattr(each, name)) for each in (rb.Run, real))
        named = [p for p in theirs.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        ours.bind(**{each.name: None for each in named})
        if module.startswith("torch") and name not in ("add_scalar", "add_text"):
            first = list(ours.parameters.values())[: len(named)]
            assert [each.name for each in first] == [each.name for each in named]
            defaults = [(a.default, b.default) for a, b in zip(first, named, strict=True)]
            assert all(a == b for a, b in defaults if b is not inspect.Parameter.empty)


def test_the_projector_finds_an_embedding():
    from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
    from werkzeug.test import Client

    with rb.Run("run") as run:
        labels, images = [["a\tb", 1], ["c", 2]], np.ones((2, 1, 3, 4))
        run.add_embedding(np.eye(2), labels, images, 5, "../points", ["name", "number"])
    provider = MultiplexerDataProvider(
        EventMultiplexer().AddRunsFromDirectory("run").Reload(), "run"
    )
    routes = ProjectorPlugin(TBContext(logdir="run", data_provider=provider)).get_plugin_apps()
    (name,) = Client(routes["/runs"]).get().json

    def get(route):
        return Client(routes[route]).get(query_string={"run": name, "name": "../points:00005"}).data

    assert np.frombuffer(get("/tensor"), np.float32).tolist() == [1, 0, 0, 1]
    assert get("/metadata") == b"name\tnumber\na b\t1\nc\t2\n"
    assert Image.open(io.BytesIO(get("/sprite_image"))).size == (8, 6)


def test_media_are_plain_rows_on_the_runs_clock_and_a_resume_takes_later_ones_back():
    frames = np.arange(0, 240, 60, np.uint8).reshape(1, 4, 1, 1, 1).repeat(2, 3)
    with rb.Run("run") as run:
        run.tracker(3).step([0] * 3, [0] * 3, [0] * 3)
        run.add_video("clip", frames, 1, fps=10)
        run.add_histogram("values", [1, 2, np.nan], 1)
        run.add_scalars("loss", {"actor": 1, "critic": 2}, 1)
        run.export_scalars_to_json("scalars.json")
        state = run.state_dict()
        run.add_hparams({"lr": 1}, {})
        run.add_embedding(np.eye(2))
        run.add_image("later", np.zeros((1, 2, 2)))
    rb.Run("run", resume=state).close()
    clip, histogram = rb.read("run").table("media").to_pylist()
    video = Image.open(io.BytesIO(clip["data"]))
    assert (clip["step"], video.format, video.n_frames, video.info["duration"]) == (
        3,
        "GIF",
        4,
        100,
    )
    assert json.loads(histogram["data"])["num"] == 2
    assert json.loads(histogram["metadata"]) == {"not_finite": 1}
    assert json.loads(Path("scalars.json").read_text())["loss/critic"][0][1:] == [3, 2]
    assert {"clip", "loss/actor"} <= shown("run/tensorboard").keys()
    assert "later" not in shown("run")
    assert len(list(Path("run/tensorboard").iterdir())) == 1


def test_hparams_are_masked_and_their_name_stays_inside_the_run():
    secret = "hunter2hunter2"
    hparams = {"api_key": secret, "db": {"url": f"postgres://me:{secret}@db"}, "size": np.int8(3)}
    hparams |= {"cap": np.inf, "label": (own := "swordfish9swordfish")}
    with rb.Run("run", {"password": own}) as run:
        for name in ("../..", f"lr-{secret}"):
            run.add_hparams(hparams, {"score": 1}, {"api_key": [secret]}, name)
    session = json.loads(rb.read("run").table("media")["data"][0].as_py())
    assert (session["hparams"]["api_key"], session["hparams"]["size"]) == ("***", 3)
    stored = str(rb.read("run").table("media").to_pylist())
    assert (secret in stored, own in stored) == (False, False)
    assert len(list(Path("run/tensorboard").glob("*/*tfevents*"))) == 2


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_image", [np.zeros((8, 9, 3))], "9.* has 8 channels .* dataformats='HWC'"),
        ("add_image", [np.zeros((8, 9))], r"\(8, 9\) does not fit dataformats='CHW'"),
        ("add_histogram", [[]], "at least one finite value"),
        ("add_tensor", [[object()]], "must be an array of numbers"),
        ("add_mesh", [np.zeros((4, 3))], r"vertices must have shape \[batch, count, 3\]"),
        ("add_pr_curve", [[1, 0], [0.5]], "labels have shape"),
        ("add_graph", [], "takes a torch.nn.Module, not a str"),
    ],
)
def test_bad_input_is_refused_in_the_call(method, arguments, message):
    with rb.Run("run", tensorboard=False) as run, pytest.raises(rb.InputError, match=message):
        getattr(run, method)("tag", *arguments)


def test_another_writer_in_the_folder_neither_freezes_our_curves_nor_is_deleted():
    with rb.Run("run") as run:
        tracker = run.tracker(1)
        EventFileWriter("run/tensorboard").close()
        (theirs,) = Path("run/tensorboard").glob("events.out.tfevents.[0-9]*")
        theirs = theirs.rename(theirs.with_name("events.out.tfevents.9999999999.host"))
        live = EventAccumulator("run/tensorboard").Reload()
        for _ in range(100):
            tracker.step(1, True, False)
    assert len(live.Reload().Scalars("charts/episodic_return")) == 100
    rb.Run("run", resume="restart").close()
    assert theirs.exists()


def test_a_row_that_tensorboard_cannot_show_is_stored_and_ends_no_curve():
    def log():
        with rb.Run("run") as run:
            run._add_media("odd", "image", b"", "{}", 0)
            run.add_tensor("big-endian", np.ones(2, ">f4"))

    with pytest.warns(UserWarning, match="cannot show 'odd'"):
        log()
    assert (list(shown("run")), len(rb.read("run").table("media"))) == (["big-endian"], 2)


def test_a_runs_notes_are_shown_as_text():
    with rb.Run("run") as run:
        run.add_note("A remark.")
    ((*_, text),) = shown("run")["rollbook/notes/text_summary"]
    assert text.item() == b"A remark."


@needs("torch")
def test_the_resuming_example_goes_on_after_a_kill():
    # The script stops itself between two checkpoints, with rows on the disk that must be redone.
    wait = "writer.flush(); Path('paused').touch(); __import__('time').sleep(600)"
    pause = rf"\g<0>\n    if iteration == 7: {wait}"
    script = source(
        "single_file_resuming", steps=12 * 256, changes=[(r"writer\.end_iteration\(\)", pause)]
    )
    with subprocess.Popen([sys.executable, "-c", script]) as job:
        try:
            eventually(lambda: Path("paused").exists() or job.poll() is not None, 120)
        finally:
            os.kill(job.pid, signal.SIGKILL)
    path = "runs/single_file_resuming"
    killed = rb.read(path)
    assert (killed.status, killed.books.clock) == ("crashed", 8 * 256)
    assert run_example("single_file_resuming", steps=12 * 256)["first"] == 5
    data, steps = rb.read(path), list(range(256, 13 * 256, 256))
    assert (data.status, data.books.clock, data.books.balanced) == ("finished", 12 * 256, True)
    kept = killed.episodes.between(0, 5 * 256).returns.tolist()
    assert data.episodes.between(0, 5 * 256).returns.tolist() == kept
    assert data.scalars["losses/policy_loss"].steps.tolist() == steps
    assert [step for step, *_ in shown(path)["weights"]] == steps
