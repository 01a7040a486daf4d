"""Keeping compiled programs between runs, in JAX's own cache."""

import importlib.util
import os
import platform
import re
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np

from rollbook.errors import require

MIN_SECONDS = 0.02  # Quicker programs are compiled again.
# What JAX 0.9 logs for each sound program that it loads. The two "features" are hints to the
# compiler, which no CPU has, so a warning about any real feature still shows.
FALSE_ALARMS = re.compile(
    rb"^[WE]\d{4} .*(Assume version compatibility\. PjRt-IFRT"
    rb"|Target machine feature \+prefer-no-(gather|scatter) +is +not +supported).*\n",
    re.MULTILINE,
)
_STDERR_LOCK = threading.Lock()


def keep_compiled_programs() -> None:
    """Unless the user has a cache, or has set JAX_ENABLE_COMPILATION_CACHE=false."""
    if not importlib.util.find_spec("jax"):  # That is reported once the user's input is checked.
        return
    jax, platformdirs = require("jax", "train"), require("platformdirs", "train")
    config = jax.config
    if jax.__version_info__ < (0, 10):
        _load_programs_quietly()
    if config.jax_compilation_cache_dir or not config.jax_enable_compilation_cache:
        return
    # A cluster's nodes share a home folder, but not always an instruction set.
    cpu = repr((platform.machine(), np.show_config("dicts").get("SIMD Extensions")))
    folder = platformdirs.user_cache_path("rollbook") / f"jax-{zlib.crc32(cpu.encode()):08x}"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        config.update("jax_compilation_cache_dir", str(folder))
        config.update("jax_persistent_cache_min_compile_time_secs", MIN_SECONDS)


@cache
def _load_programs_quietly() -> None:
    """XLA logs from C++, and its only setting would hide every error."""
    loader = importlib.import_module("jax._src.compilation_cache")
    vars(loader)["get_executable_and_time"] = without_false_alarms()(loader.get_executable_and_time)


@contextmanager
def without_false_alarms() -> Iterator[None]:
    """Hold back what is written to stderr, and then pass on the rest of it."""
    with _STDERR_LOCK, tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.write(FALSE_ALARMS.sub(b"", held.read()))
