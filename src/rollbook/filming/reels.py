"""Frames kept on disk until they are encoded."""

import struct
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from rollbook.episodes.table import Array
from rollbook.runs.outputs import write_errors_explained

HEADER = struct.Struct("IIQ")  # Height, width and compressed size.


class Reels:
    """Episodes are played side by side but shown one after another, and a GIF is read twice."""

    def __init__(self, video: Path):
        self._video = video
        with write_errors_explained(video):
            video.parent.mkdir(parents=True, exist_ok=True)
            # Beside the video, as the system's temporary folder is often memory.
            self._file = tempfile.TemporaryFile(dir=video.parent)  # noqa: SIM115
        self._offsets: dict[int, list[int]] = {}

    def add(self, episode: int, frame: Array) -> None:
        data = zlib.compress(frame.tobytes(), 1)
        self._offsets.setdefault(episode, []).append(self._file.tell())
        with write_errors_explained(self._video):
            self._file.write(HEADER.pack(*frame.shape[:2], len(data)) + data)

    def discard(self, episode: int) -> None:
        self._offsets.pop(episode, None)

    def __len__(self) -> int:
        return sum(map(len, self._offsets.values()))

    def frames(self, every: int = 1) -> Iterator[Array]:
        """In order of episode, once all have been added."""
        offsets = [each for episode in sorted(self._offsets) for each in self._offsets[episode]]
        for offset in offsets[::every]:
            self._file.seek(offset)
            height, width, size = HEADER.unpack(self._file.read(HEADER.size))
            data = zlib.decompress(self._file.read(size))
            yield np.frombuffer(data, np.uint8).reshape(height, width, 3)

    def close(self) -> None:
        with suppress(OSError):  # On a full disk, flushing would fail again.
            self._file.close()
