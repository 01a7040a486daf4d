"""How much memory a replay buffer may take."""

from contextlib import suppress
from pathlib import Path

import jax
import psutil

CGROUPS = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """On the default device. On a CPU, a container's or a cluster job's limit counts too."""
    if stats := jax.devices()[0].memory_stats():
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    free = [psutil.virtual_memory().available]
    with suppress(OSError):
        own = CGROUPS / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # "max" is no limit.
                limit = int((group / "memory.max").read_text())
                free.append(limit - psutil.Process().memory_info().rss)
    return int(min(free))
