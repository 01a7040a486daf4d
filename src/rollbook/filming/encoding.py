"""Frames to an MP4 or a GIF, one at a time, through PyAV."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
import av.filter
import numpy as np

from rollbook.episodes.table import Array
from rollbook.filming.reels import Reels

SIDE = 480  # Smaller frames are enlarged towards this, since players would blur them.
GIF_TICK = Fraction(1, 100)
GIF_LEAST_TICKS = 2  # Browsers show a shorter frame for ten ticks.
PALETTE_FRAMES = 64


def write_mp4(reels: Reels, path: str, fps: float) -> None:
    """H.264 in 4:2:0, which browsers and slides play."""
    rate = Fraction(fps).limit_denominator(1001)
    with av.open(path, "w", "mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("h264", rate, {"crf": "20", "preset": "veryfast"})
        _encode(container, stream, "yuv420p", _timed(reels.frames(), 1 / rate, 1))


def write_gif(reels: Reels, path: str, fps: float) -> None:
    """With one palette, chosen from the whole video. Past 50 a second, frames are left out."""
    ticks = 1 / (Fraction(fps).limit_denominator(1001) * GIF_TICK)
    frames = _timed(reels.frames(), GIF_TICK, ticks, GIF_LEAST_TICKS)
    options = {"final_delay": str(max(round(ticks), GIF_LEAST_TICKS))}
    palette = _palette(_timed(reels.frames(1 + len(reels) // PALETTE_FRAMES), GIF_TICK, 1))
    with av.open(path, "w", "gif", options=options) as container:
        stream = container.add_stream("gif", int(1 / GIF_TICK))
        _encode(container, stream, "pal8", _in_palette(frames, palette))


WRITERS = {".mp4": write_mp4, ".gif": write_gif}


def _timed(
    images: Iterable[Array], tick: Fraction, ticks_each: Fraction | int, least_ticks: int = 1
) -> Iterator[av.VideoFrame]:
    """All at the size of the first."""
    size, shown = None, -least_ticks
    for number, image in enumerate(images):
        if (time := round(number * ticks_each)) - shown >= least_ticks:
            frame = av.VideoFrame.from_ndarray(_enlarged(image), "rgb24")
            size = size or (frame.width, frame.height)
            frame = frame.reformat(*size)
            frame.pts, frame.time_base, shown = time, tick, time
            yield frame


def _enlarged(image: Array) -> Array:
    """By a whole factor, and to the even sides that H.264 needs."""
    if (factor := SIDE // max(image.shape[:2])) > 1:
        image = image.repeat(factor, axis=1).repeat(factor, axis=0)
    return np.pad(image, [(0, image.shape[0] % 2), (0, image.shape[1] % 2), (0, 0)], "edge")


def _encode(container: Any, stream: Any, pixels: str, frames: Iterable[av.VideoFrame]) -> None:
    for number, frame in enumerate(frames):
        if number == 0:
            codec = stream.codec_context
            codec.width, codec.height, codec.pix_fmt = frame.width, frame.height, pixels
        container.mux(stream.encode(frame))
    container.mux(stream.encode())


def _palette(frames: Iterator[av.VideoFrame]) -> Any:
    graph = _filter("palettegen", "", first := next(frames))[0]
    graph.push(first)
    for frame in frames:
        graph.push(frame)
    graph.push(None)
    return graph.pull()


def _in_palette(frames: Iterator[av.VideoFrame], palette: Any) -> Iterator[Any]:
    first = next(frames)
    graph, (images, colours) = _filter("paletteuse", "dither=none", first, palette)
    colours.push(palette)
    colours.push(None)
    for frame in itertools.chain([first], frames, [None]):
        images.push(frame)
        with suppress(av.error.BlockingIOError, av.error.EOFError):
            while True:
                yield graph.pull()


def _filter(name: str, options: str, *examples: av.VideoFrame) -> tuple[Any, list[Any]]:
    """(a graph of one filter, its inputs)"""
    graph = av.filter.Graph()
    middle = graph.add(name, options)
    sources = [
        graph.add_buffer(width=x.width, height=x.height, format=x.format, time_base=GIF_TICK)
        for x in examples
    ]
    for number, source in enumerate(sources):
        source.link_to(middle, 0, number)
    middle.link_to(graph.add("buffersink"))
    graph.configure()
    return graph, sources
