"""Keeping compiled programs between runs, in JAX's own cache."""

import importlib.util
import os
import platform
import zlib
from contextlib import suppress

import numpy as np

from rollbook.errors import require

MIN_SECONDS = 0.02  # Quicker programs are compiled again.


def keep_compiled_programs() -> None:
    """Unless the user has a cache, or has set JAX_ENABLE_COMPILATION_CACHE=false."""
    if not importlib.util.find_spec("jax"):  # That is reported once the user's input is checked.
        return
    config, platformdirs = require("jax", "train").config, require("platformdirs", "train")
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
